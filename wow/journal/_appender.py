"""Gathering records into one write to a segment."""

from typing import Final

from ._directory import SLICE_BYTES, ZEROS
from ._disk import File
from ._format import RECORD_HEADER_BYTES, Entry, Segment, checksum

_LARGE_WRITE_BYTES: Final = 8 * 1024


class Appender:
    def __init__(self, segment: Segment, file: File, is_filled: bool) -> None:
        self.segment = segment
        self.file = file
        self.offset = segment.end  # of the next record
        self._filled = segment.size if is_filled else 0
        self._parts: list[bytes] = []
        # After a large write the next is never far, and a write of zeros would stand in its way.
        self.is_busy = False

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
            self.is_busy = self.unsynced_bytes >= _LARGE_WRITE_BYTES
            if self.is_busy and self.offset > self._filled:  # It must allocate blocks anyway.
                self._parts.append(self._zeros(self.offset, self.segment.end + SLICE_BYTES))
            self.file.write(self.segment.end, b"".join(self._parts))
            self._parts.clear()
            self.segment.end = self.offset

    def fill_ahead(self) -> bool:
        """Write zeros past the records, since a sync that must allocate blocks is slower."""
        start = max(self._filled, self.offset)
        if start >= min(self.segment.size, self.offset + SLICE_BYTES // 2):
            return False
        self.file.write(start, self._zeros(start, start + SLICE_BYTES))
        return True

    def _zeros(self, start: int, stop: int) -> bytes:
        self._filled = max(start, min(stop, self.segment.size))
        return ZEROS[: self._filled - start]
