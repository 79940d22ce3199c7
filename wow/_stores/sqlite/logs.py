"""Logs and streams: the records, found through the two indexes and their tail in memory."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Final

from ..protocol import LogPage, Stream, StreamRange
from . import log_index, records, stream_index
from .database import Database, to_json
from .progress import Progress
from .records import MAX_PAGE_RECORDS, Head
from .stream_index import Run

_TAIL_BYTES: Final = 16 * 1024 * 1024  # opening reads the tail's bodies, to check them
_SLICE_STREAMS: Final = 400
_SLICE_POSITIONS: Final = 3000

_DELETE: Final = "DELETE FROM records WHERE position IN (SELECT value FROM json_each(?))"


class _Tail:
    """Where a stretch of records is, that the indexes do not cover yet."""

    def __init__(self) -> None:
        self.logs: defaultdict[int, list[int]] = defaultdict(list)
        self.streams: defaultdict[int, dict[str, Run]] = defaultdict(dict)  # by log, then by id
        self.size_bytes = 0
        self._sorted_ids: defaultdict[int, list[str]] = defaultdict(list)

    def __len__(self) -> int:
        return sum(map(len, self.logs.values()))

    def add(self, placed: Iterable[tuple[int, Head]], size_bytes: int) -> None:
        current = None
        for position, (log, id, version) in placed:
            if log != current:
                current, positions, streams = log, self.logs[log], self.streams[log]
            positions.append(position)
            if id in streams:
                streams[id].append(position)
            elif version:
                streams[id] = [version, position]
        self.size_bytes += size_bytes

    def ids(self, log: int) -> list[str]:
        """In order. Code points sort as their UTF-8 does."""
        ids, streams = self._sorted_ids[log], self.streams[log]
        if len(ids) < len(streams):
            ids += islice(streams, len(ids), None)
            ids.sort()
        return ids

    def erase(self, log: int, id: str) -> None:
        if self.streams[log].pop(id, None):
            self._sorted_ids[log] = []

    def slices(self) -> Iterator[tuple[int, list[str]]]:
        """A log and a few of its ids at a time, in the index's order."""
        for log in sorted(self.streams):
            streams = self.streams[log]
            ids: list[str] = []
            count = 0
            for id in self.ids(log):
                ids.append(id)
                count += len(streams.get(id, ()))
                if len(ids) == _SLICE_STREAMS or count >= _SLICE_POSITIONS:
                    yield log, ids
                    ids, count = [], 0
            if ids:
                yield log, ids


class Logs:
    def __init__(self, database: Database, progress: Progress, tail_limit: int) -> None:
        self._database = database
        self._progress = progress
        self._tail_limit = tail_limit
        # A full tail is frozen, and indexed a slice at a time while a new one grows.
        self._growing = _Tail()
        self._frozen = _Tail()
        self._frozen_through = progress.indexed
        self._unwritten = self._frozen.slices()
        for page in records.scan(database, progress.indexed):
            self._growing.add(page.heads(), page.size_bytes())
        if len(self._growing) + progress.removed != progress.position - progress.indexed:
            absent = set(range(progress.indexed + 1, progress.position + 1))
            absent.difference_update(*self._growing.logs.values())
            raise database.damaged(f"a record is missing, at a position in {sorted(absent)[:20]}")

    def add(self, first_position: int, heads: Sequence[Head], size_bytes: int) -> None:
        self._growing.add(enumerate(heads, first_position), size_bytes)

    def backlog(self) -> float:
        """The size of the growing tail, as a share of its limit."""
        count = self._progress.position - self._frozen_through
        return max(count / self._tail_limit, self._growing.size_bytes / _TAIL_BYTES)

    def is_indexing(self) -> bool:
        """Whether a frozen tail is left to index. A full tail is frozen here."""
        if self._frozen_through == self._progress.indexed:
            if self.backlog() < 1:
                return False
            self._frozen, self._growing = self._growing, _Tail()
            self._frozen_through = self._progress.position
            self._unwritten = self._frozen.slices()
        return True

    def write_streams(self) -> int:
        """Index a slice of the frozen streams, and say how many. After none, `finish` is due."""
        log, ids = next(self._unwritten, (0, []))
        if ids:
            streams = self._frozen.streams[log]  # which lacks those that have been erased
            stream_index.write(
                self._database, log, [(id, streams[id]) for id in ids if id in streams]
            )
        return len(ids)

    def finish(self) -> None:
        """Index the frozen tail's logs, and drop it. Progress must be saved along with this."""
        progress = self._progress
        for log, positions in self._frozen.logs.items():
            log_index.write(self._database, log, positions)
        self._frozen = _Tail()
        progress.indexed = self._frozen_through
        progress.removed = progress.position - progress.indexed - len(self._growing)

    def streams(self, ranges: Sequence[StreamRange]) -> list[Stream]:
        located = self._locate(ranges)
        database = self._database
        page = records.fetch(database, [each for held, _ in located for each in held])
        if page is None:
            return [Stream(records.fetch_page(database, held).bodies, n) for held, n in located]
        bodies, end = page.bodies, 0
        return [Stream(bodies[end : (end := end + len(held))], n) for held, n in located]

    def _locate(self, ranges: Sequence[StreamRange]) -> list[tuple[list[int], int]]:
        """The positions of a page of each range, and the length of its stream."""
        ranges = [it if it[3] <= MAX_PAGE_RECORDS else (*it[:3], MAX_PAGE_RECORDS) for it in ranges]
        if self._progress.indexed:
            located = stream_index.look_up(self._database, ranges)
        else:
            located = [([], 0) for _ in ranges]
        for streams in filter(None, (self._frozen.streams, self._growing.streams)):
            for index, (log, id, after, limit) in enumerate(ranges):
                if run := streams[log].get(id):
                    positions, length = located[index]
                    if run[0] > length + 1:
                        raise self._database.damaged(
                            f"version {length + 1} of {id!r} in log {log} is missing"
                        )
                    if wanted := limit - len(positions):
                        start = after + len(positions) + 2 - run[0]
                        positions += run[start : start + wanted]
                    located[index] = positions, run[0] + len(run) - 2
        return located

    def stream_ids(self, program: int, after: str, limit: int) -> list[str]:
        ids = set(stream_index.next_ids(self._database, program, after, limit))
        for recent in self._frozen.ids(program), self._growing.ids(program):
            start = bisect_right(recent, after)
            ids.update(recent[start : start + limit])
        return sorted(ids)[:limit]

    def read(self, log: int, after: int, limit: int) -> LogPage:
        limit = min(limit, MAX_PAGE_RECORDS)
        positions = self._next_positions(log, after, limit)
        bodies = records.fetch_page(self._database, positions).bodies
        if len(bodies) == len(positions) < limit:
            return LogPage(positions, bodies, max(after, self._progress.position))
        del positions[len(bodies) :]
        return LogPage(positions, bodies, positions[-1] if positions else after)

    def _next_positions(self, log: int, after: int, limit: int) -> list[int]:
        positions = []
        if after < self._progress.indexed:
            positions = log_index.look_up(self._database, log, after, limit)
        for held in self._tail_positions(log):
            start = bisect_right(held, after)
            positions += held[start : start + limit - len(positions)]
        return positions

    def _tail_positions(self, log: int) -> list[list[int]]:
        return [tail.logs[log] for tail in (self._frozen, self._growing) if log in tail.logs]

    def count(self, log: int, after: int) -> int:
        unindexed = sum(len(held) - bisect_right(held, after) for held in self._tail_positions(log))
        return unindexed + log_index.count(self._database, log, after)

    def remove(self, log: int, positions: set[int]) -> None:
        """Delete those of the positions that are in the log."""
        removed = log_index.remove(self._database, log, positions)
        for held in self._tail_positions(log):
            if present := positions.intersection(held):
                held[:] = [each for each in held if each not in present]
                self._progress.removed += len(present)
                removed += present
        self._database.execute(_DELETE, (to_json(removed),))

    def erase(self, log: int, id: str) -> None:
        doomed: set[int] = set()
        while page := self._locate([(log, id, len(doomed), MAX_PAGE_RECORDS)])[0][0]:
            doomed.update(page)
        if not doomed and not self.stream_ids(log, "", 1):
            # A topic has no index by id, so all of it is searched.
            after = 0
            while positions := self._next_positions(log, after, MAX_PAGE_RECORDS):
                for after, (_, owner, _) in records.fetch_page(self._database, positions).heads():
                    if owner == id:
                        doomed.add(after)
        self.remove(log, doomed)
        stream_index.remove(self._database, log, id)
        for tail in self._frozen, self._growing:
            tail.erase(log, id)

    def verify(self) -> None:
        """Check each record, and that both indexes list the same ones as the table holds."""
        database, indexed = self._database, self._progress.indexed
        in_logs = in_streams = 0
        for page in records.scan(database, 0):
            for position, (log, id, version) in page.heads():
                if position <= indexed:
                    in_logs += hash((position, log))
                    in_streams += hash((position, log, id, version)) if version else 0
        if in_logs != sum(map(hash, log_index.entries(database))):
            for position, _ in log_index.entries(database):
                records.fetch(database, [position])
            raise database.damaged("table log_index does not match the records")
        if in_streams != sum(hash(e) for e in stream_index.entries(database) if e[0] <= indexed):
            raise database.damaged("table stream_index does not match the records")
