"""Keeping the WAL short, between commits instead of inside one."""

from typing import Final

from ..._errors import StoreError
from .database import Database
from .schema import FORMAT, PAGE_SIZE

# A short WAL is soon written over instead of grown, which syncs several times faster.
_TARGET_PAGES: Final = 600
_MAX_PAGES: Final = 4000
_MAX_INTERVAL: Final = 200
_PATIENCE_MS: Final = 5000
_BRIEF_PATIENCE_MS: Final = 50

PRAGMAS: Final[dict[str, int | str]] = {
    "journal_mode": "wal",
    "wal_autocheckpoint": _MAX_PAGES,
    "journal_size_limit": 2 * _MAX_PAGES * PAGE_SIZE,
    "busy_timeout": _PATIENCE_MS,
}


def checkpoint(database: Database) -> int:
    """Copy the WAL into the main file, as far as readers allow, and say how many pages it has."""
    return int(database.row("PRAGMA wal_checkpoint(PASSIVE)")[1])


def start_wal_over(database: Database) -> None:
    """Void a WAL that has been copied, by a write that changes nothing.

    If it were damaged after a crash, SQLite would lay its first part over the newer main file.
    """
    database.execute(f"PRAGMA user_version = {FORMAT}")


class Checkpoints:
    def __init__(self, database: Database) -> None:
        self._database = database
        # SQLite tells the WAL's length only at a checkpoint, so the last one times the next.
        self._interval = 8
        self._ticks = self._streams = 0
        self._overdue_pages = _MAX_PAGES

    def tick(self, streams: int) -> None:
        """Count one commit, and the streams indexed after it, which may each dirty a page."""
        self._ticks += 1
        self._streams += streams
        if self._ticks < self._interval and self._streams < _TARGET_PAGES:
            return
        database = self._database
        pages = checkpoint(database)
        fitting = self._ticks * _TARGET_PAGES // max(pages, 1)
        self._interval = max(1, min(fitting, 2 * self._interval, _MAX_INTERVAL))
        self._ticks = self._streams = 0
        if pages > self._overdue_pages:
            # Overlapping readers keep the WAL from starting over. Wait for them, but briefly, and
            # not again for a while if one is in a long transaction.
            database.set("busy_timeout", _BRIEF_PATIENCE_MS)
            busy, _, _ = database.row("PRAGMA wal_checkpoint(RESTART)")
            database.set("busy_timeout", _PATIENCE_MS)
            self._overdue_pages = pages + _MAX_PAGES // 4 if busy else _MAX_PAGES
        elif pages < _MAX_PAGES:
            self._overdue_pages = _MAX_PAGES
        start_wal_over(database)

    def empty_wal(self) -> None:
        busy, _, _ = self._database.row("PRAGMA wal_checkpoint(TRUNCATE)")
        if busy:
            raise StoreError(
                f"{self._database.name}: a reader's open transaction keeps removed data in the "
                f"files. End it, and compact again."
            )
