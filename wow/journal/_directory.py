"""A journal's directory: its control file, mark, attic, spare files and open descriptors."""

import logging
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Final

from .._errors import ClosedError, CorruptStoreError, StoreError
from ._disk import Disk, File
from ._format import (
    CONTROL_HEAD_BYTES,
    RECORD_HEADER_BYTES,
    SEGMENT_HEADER_BYTES,
    Control,
    Entry,
    Segment,
    checksum,
    damaged,
    decode_control,
    decode_mark,
    encode_mark,
)
from ._options import Options

logger: Final = logging.getLogger("wow.journal")

SLICE_BYTES: Final = 512 * 1024
ZEROS: Final = bytes(SLICE_BYTES)  # fresh ones would cost a page fault for every 4 KiB
_OPEN_FILES: Final = 128
_ATTIC_FILES: Final = 4
_OURS: Final = re.compile(r"lock|mark|control(\.new)?|\d{12}\.(segment|spare|torn)|\..*")


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"{path}: {error}.") from error


def write_file(disk: Disk, path: Path, data: bytes) -> None:
    with closing(disk.open(path, "create")) as file:
        file.write(0, data)


class Directory:
    def __init__(self, disk: Disk, path: Path, options: Options) -> None:
        self.disk = disk
        self.path = path
        self.options = options
        self.control = Control(options.user_version, b"")
        self.segments: list[Segment] = []  # in the order of replay; the last takes the appends
        self.spares: dict[Path, int] = {}  # how much of each is known to hold zeros
        self.is_closed = False
        self._loaded_head = b""
        self._readers: OrderedDict[Segment, File] = OrderedDict()

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError(f"{self.path} is closed.")

    def check_names(self) -> list[str]:
        names = [name for name in self.disk.names(self.path) if name != "lost+found"]
        foreign = [name for name in names if not _OURS.fullmatch(name)]
        if "control" in names:
            if foreign:
                raise self._foreign(foreign[0])
        elif any(name.endswith(".segment") or name == "mark" for name in names):
            raise damaged(self.path / "control", 0, "the file is missing")
        elif foreign:
            raise StoreError(
                f"{self.path} is not a journal, and was left untouched: it holds {foreign[0]!r}. "
                "Name a new or empty directory."
            )
        return names

    def _foreign(self, name: str) -> CorruptStoreError:
        return CorruptStoreError(
            f"{self.path} holds {name!r}, which is not the journal's. Move it away."
        )

    def read_file(self, name: str, size: int | None = None) -> bytes:
        with closing(self.disk.open(self.path / name, "read")) as file:
            return file.read(0, size or file.size())

    def load_control(self) -> bytes:
        """Give its summary of the index, which may be empty."""
        data = self.read_file("control")
        self._loaded_head = data[:CONTROL_HEAD_BYTES]
        self.control, self.segments, summary = decode_control(self.path / "control", data)
        if self.control.user_version != self.options.user_version:
            raise StoreError(
                f"{self.path} has user version {self.control.user_version}, and not "
                f"{self.options.user_version}. It was left untouched. Open it with the program, "
                "and the version, that wrote it."
            )
        return summary

    def has_new_control(self) -> bool:
        return self.read_file("control", CONTROL_HEAD_BYTES) != self._loaded_head

    def commit(self, segments: list[Segment], summary: bytes) -> None:
        """Make these the journal's segments. Their files must be synced, names and all."""
        write_file(self.disk, self.path / "control.new", self.control.encode(segments, summary))
        self.disk.rename(self.path / "control.new", self.path / "control")
        self.disk.sync_directory(self.path)
        self.segments = segments

    def parse_mark(self, data: bytes) -> tuple[int, int]:
        mark = decode_mark(self.control, data)
        if mark is None and data:
            logger.warning(
                "%s is damaged, so a loss of the last write would go unseen", self.path / "mark"
            )
        return mark or (0, 0)

    def write_mark(self, file: File) -> None:
        file.write(0, encode_mark(self.control, self.segments[-1]))

    def keep_in_attic(self, data: bytes) -> Path:
        kept = [self.path / name for name in self._named(".torn")]
        path = self.path / f"{int(kept[-1].stem) + 1 if kept else 1:012}.torn"
        for old in kept[: 1 - _ATTIC_FILES]:
            self.disk.remove(old)
        write_file(self.disk, path, data)
        self.disk.sync_directory(self.path)
        return path

    def _named(self, *suffixes: str) -> list[str]:
        names = self.disk.names(self.path)
        return [name for name in names if name.endswith(suffixes) and name[0] != "."]

    def remove_leftovers(self) -> None:
        """Remove spares, whose zeros are not to be trusted, and what a crash left unlisted."""
        listed = {segment.path.name for segment in self.segments}
        leftovers = [name for name in self._named(".segment", ".spare") if name not in listed]
        for name in leftovers:
            if self.control.is_foreign(self.read_file(name, SEGMENT_HEADER_BYTES)):
                raise self._foreign(name)
        # A kill may have left the control file's name unsynced, and the one before needs these.
        self.disk.sync_directory(self.path)
        for name in leftovers:
            self.disk.remove(self.path / name)

    def purge(self) -> None:
        """Remove the files that may hold the bytes of deleted records."""
        for name in self._named(".torn", ".spare"):
            self.disk.remove(self.path / name)
        self.spares.clear()
        self.disk.sync_directory(self.path)

    def _new_file_id(self) -> int:
        self.control.next_file_id += 1
        return self.control.next_file_id - 1

    def new_segment(self, size: int, *, reuse: bool) -> tuple[Segment, File, bool]:
        """A segment that is not listed yet, its open file, and whether that is filled."""
        segment = Segment(self.path, self.control, self._new_file_id(), size)
        spare = next((it for it, zeros in self.spares.items() if reuse and zeros == size), None)
        if spare is not None:
            del self.spares[spare]
            self.disk.rename(spare, segment.path)
        file = self.disk.open(segment.path, "create" if spare is None else "write")
        try:
            file.resize(size)
            file.write(0, segment.header)
            self.disk.sync_directory(self.path)
        except BaseException:
            file.close()
            raise
        return segment, file, spare is not None

    def retire(self, segment: Segment) -> None:
        """Pool or remove the file of a segment that is no longer listed."""
        if reader := self._readers.pop(segment, None):
            reader.close()
        if len(self.spares) < self.options.pool_size:
            spare = segment.path.with_suffix(".spare")
            self.disk.rename(segment.path, spare)
            self.spares[spare] = 0
        else:
            self.disk.remove(segment.path)

    def fill_spare(self, *, one_is_needed: bool) -> bool:
        """Write a slice of zeros to a spare file, if any is wanted."""
        size = self.options.segment_bytes
        wanted = max(one_is_needed, self.options.min_files - len(self.segments))
        if list(self.spares.values()).count(size) >= wanted:
            return False
        path = next((path for path, zeros in self.spares.items() if zeros < size), None)
        is_new = path is None
        path = path or self.path / f"{self._new_file_id():012}.spare"
        zeros = self.spares.get(path, 0)
        with closing(self.disk.open(path, "create" if is_new else "write")) as file:
            file.write(zeros, ZEROS[: (count := min(SLICE_BYTES, size - zeros))])
        self.spares[path] = zeros + count
        return True

    def reader(self, segment: Segment) -> File:
        if (file := self._readers.get(segment)) is not None:
            self._readers.move_to_end(segment)
            return file
        self.check_open()
        if len(self._readers) == _OPEN_FILES:
            self._readers.popitem(last=False)[1].close()
        try:
            file = self._readers[segment] = self.disk.open(segment.path, "read")
        except FileNotFoundError:
            raise damaged(segment.path, 0, "the file is missing") from None
        return file

    def read_body(self, entry: Entry) -> bytes:
        data = self.reader(entry.segment).read(entry.offset, entry.size)
        header = entry.segment.decode(data[:RECORD_HEADER_BYTES], entry.offset)
        body = data[RECORD_HEADER_BYTES:]
        if header is None or header.body_checksum != checksum(body):
            raise damaged(entry.segment.path, entry.offset, "a record's checksum is wrong")
        return body

    def close(self) -> None:
        self.is_closed = True
        while self._readers:
            self._readers.popitem()[1].close()
