"""Gathering records into one write to a segment."""

from ._directory import SLICE_BYTES, ZEROS
from ._disk import File
from ._format import RECORD_HEADER_BYTES, Entry, Segment, checksum


class Appender:
    def __init__(self, segment: Segment, file: File, is_filled: bool) -> None:
        self.segment = segment
        self.file = file
        self.offset = segment.end  # of the next record
        self._filled = segment.size if is_filled else 0
        self._parts: list[bytes] = []

    @property
    def unsynced_bytes(self) -> int:
        return self.offset - self.segment.end

    def fits(self, body: bytes) -> bool:
        return self.offset + RECORD_HEADER_BYTES + len(body) <= self.segment.size

    def append(self, kind: int, type: int, id: int, transaction: int, body: bytes) -> Entry:
        entry = Entry(self.segment, self.offset, len(body), kind, type, id)
        self._parts += self.segment.encode(entry, transaction, checksum(body)), body
        self.offset += RECORD_HEADER_BYTES + len(body)
        return entry

    def flush(self) -> None:
        if self._parts:
            self.file.write(self.segment.end, b"".join(self._parts))
            self._parts.clear()
            self.segment.end = self.offset

    def fill_ahead(self) -> bool:
        """Write zeros past the records, since a sync that must allocate blocks is slower."""
        start = max(self._filled, self.offset)
        if start >= min(self.segment.size, self.offset + SLICE_BYTES // 2):
            return False
        self._filled = min(start + SLICE_BYTES, self.segment.size)
        self.file.write(start, ZEROS[: self._filled - start])
        return True
