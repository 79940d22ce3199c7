"""Reading a part of a long record, for an owner that keeps finer checksums of its own."""

from bisect import bisect_right
from itertools import accumulate

from .._errors import CorruptStoreError, StoreError
from ._directory import Directory
from ._format import RECORD_HEADER_BYTES, Entry, damaged


class Joined:
    """The bodies of an id's add and updates, end to end. It is good until the id is deleted."""

    def __init__(self, directory: Directory, id: int, entries: list[Entry]) -> None:
        self._directory = directory
        self._id = id
        self._entries = entries
        self._starts = list(accumulate([entry.length for entry in entries], initial=0))
        self.size = self._starts[-1]

    def read(self, start: int, stop: int) -> bytes:
        """These bytes of it, unchecked."""
        place, parts = bisect_right(self._starts, start) - 1, []
        while start < stop:
            entry, end = self._entries[place], min(stop, self._starts[place + 1])
            offset = entry.offset + RECORD_HEADER_BYTES + start - self._starts[place]
            try:
                parts.append(self._directory.reader(entry.segment).read(offset, end - start))
            except OSError as error:
                raise StoreError(f"{entry.segment.path}: {error}.") from error
            start, place = end, place + 1
        return b"".join(parts)

    def damaged(self, start: int) -> CorruptStoreError:
        """The error for wrong bytes from here on."""
        if not self._entries:
            path = self._directory.path
            return CorruptStoreError(f"{path} lacks record {self._id}. Restore a backup.")
        place = bisect_right(self._starts, start) - 1
        for entry in self._entries[place:]:
            try:
                self._directory.read_body(entry)
            except CorruptStoreError as error:
                return error
        entry = self._entries[place]
        return damaged(entry.segment.path, entry.offset, "a page's checksum is wrong")
