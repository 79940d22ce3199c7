"""The high-water mark: how far the store is known to have come, kept outside the database.

SQLite takes a damaged or missing WAL for the end of the data, and opens an older state without a
word. Only a record kept elsewhere can tell.
"""

import logging
import os
import struct
from pathlib import Path
from typing import Final
from zlib import crc32

from ..._errors import CorruptStoreError
from .database import Database
from .progress import Progress, read_progress

_MAGIC: Final = b"wowmark1"
_LAYOUT: Final = struct.Struct(">8s32sQ")  # far smaller than a sector, so it is written whole

logger: Final = logging.getLogger("wow.store")


def _sealed(body: bytes) -> bytes:
    return body + crc32(body).to_bytes(4)


def sync_directory(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Mark:
    """The mark as it was when this was made, which must be before the database is read."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self.path = Path(f"{store}-mark")
        self.identity = ""
        self.number = 0
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return
        body = content[: _LAYOUT.size]
        if len(body) == _LAYOUT.size and body.startswith(_MAGIC) and content == _sealed(body):
            _, identity, self.number = _LAYOUT.unpack(body)
            self.identity = identity.decode()
        else:
            logger.warning("%s is damaged, so a loss of recent commits would go unseen", self.path)

    def check(self, database: Database) -> None:
        # In this order, since a running store saves its progress when it removes a commit.
        last = database.value("SELECT coalesce(max(number), 0) FROM commits")
        progress = read_progress(database)
        last = max(last, progress.number)
        if progress.identity == self.identity and last < self.number:
            raise self.lost(f"it ends at commit {last}")

    def lost(self, finding: str) -> CorruptStoreError:
        return CorruptStoreError(
            f"{self._store} has lost data: {finding}, but commit {self.number} was stored. The "
            f"file or its -wal was damaged, cut or replaced. Restore a backup, or delete "
            f"{self.path} to accept the store as it is."
        )

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        sync_directory(self.path.parent)
        self.identity, self.number = "", 0

    def advance(self, progress: Progress) -> None:
        if (progress.identity, progress.number) == (self.identity, self.number):
            return
        new = progress.identity != self.identity
        with self.path.open("wb" if new or not self.path.exists() else "r+b") as file:
            file.write(_sealed(_LAYOUT.pack(_MAGIC, progress.identity.encode(), progress.number)))
            file.flush()
            os.fsync(file.fileno())
        if new:
            sync_directory(self.path.parent)
        self.identity, self.number = progress.identity, progress.number
