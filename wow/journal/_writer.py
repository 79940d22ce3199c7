"""Everything that changes a journal's files: appends, new segments, the mark and upkeep."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import Final

from ._appender import Appender
from ._compaction import compact, is_overdue, is_worth_compacting, reclaimable
from ._directory import SLICE_BYTES, Directory
from ._format import Segment
from ._index import Index
from ._recovery import Tail, repair
from ._summary import summarize

_MARK_INTERVAL_SECONDS: Final = 1.0
_STAGES: Final = 4  # how often upkeep looks while a slice of the segment fills
_MAX_UNSYNCED_BYTES: Final = 4 * 1024 * 1024


class Writer:
    def __init__(
        self, directory: Directory, index: Index, tail: Tail | None, resources: ExitStack
    ) -> None:
        self._directory = directory
        self._index = index
        self._compaction: Generator[None] | None = None
        self._surveyed: object = None
        self._settled: object = None
        self.pauses = 0
        self.syncs = 0
        self.compactions = 0
        self.reclaimed = 0
        disk = directory.disk
        directory.remove_leftovers()
        if tail is None:
            self._appender = self._new_appender()
        else:
            last = directory.segments[-1]
            self._appender = Appender(last, disk.open(last.path, "write"), is_filled=False)
        resources.callback(self._release)
        if tail is not None:
            repair(directory, self._appender.file, tail)
            # Zeros over it might reach only the cache, and its records then follow a later write.
            if tail.torn:
                self.roll()
        self._is_behind = is_overdue(directory)
        mark = directory.path / "mark"
        is_new = not disk.exists(mark)
        self._mark = resources.enter_context(
            closing(disk.open(mark, "create" if is_new else "write"))
        )
        self._marked: tuple[int, int] | None = None
        self.advance_mark()
        if is_new:
            disk.sync_directory(directory.path)

    def _release(self) -> None:
        self._appender.file.close()
        if self._compaction is not None:
            self._compaction.close()

    @property
    def is_compacting(self) -> bool:
        return self._compaction is not None

    def append(self, kind: int, type: int, id: int, transaction: int, body: bytes) -> None:
        """Earlier records may be written now, but this one surely is not."""
        if not self._appender.fits(body):
            self.roll()
        elif self._appender.unsynced_bytes > _MAX_UNSYNCED_BYTES:
            self.flush()
        self._index.apply(self._appender.append(kind, type, id, transaction, body), transaction)

    def flush(self) -> None:
        if self._appender.unsynced_bytes:
            self._appender.flush()
            self.syncs += 1

    def _new_appender(self) -> Appender:
        directory = self._directory
        appender = Appender(*directory.new_segment(directory.options.segment_bytes, reuse=True))
        try:
            segments = [*directory.segments, appender.segment]
            directory.commit(segments, summarize(self._index, segments))
        except BaseException:
            appender.file.close()
            raise
        return appender

    def _commit(self, segments: list[Segment]) -> None:
        self.flush()  # what made the other segments needless, and all that the summary describes
        self._directory.commit(segments, summarize(self._index, segments))

    def roll(self) -> None:
        self.flush()
        sealed, self._appender = self._appender, self._new_appender()
        sealed.file.close()

    def advance_mark(self) -> None:
        segment = self._appender.segment
        if self._marked != (segment.id, segment.end):
            self._directory.write_mark(self._mark)
            self._marked = segment.id, segment.end
            self._mark_due = self._directory.disk.seconds() + _MARK_INTERVAL_SECONDS

    def start_compaction(self) -> None:
        self.roll()
        self._index.replaced = 0
        sources = self._directory.segments[:-1]
        needed = self._index.needed()
        self._compaction = compact(self._directory, self._index, sources, needed, self._commit)

    def maintain(self) -> bool:
        # A compaction starts afresh at each opening, so short ones would never see its end.
        while self._is_behind and not self.pauses:
            self._is_behind = self._free_space()
        if self._directory.disk.seconds() >= self._mark_due:
            self.advance_mark()
        appender, segment = self._appender, self._appender.segment
        # This runs after every commit, and most of them change nothing that matters here.
        progress = _STAGES * appender.offset // min(segment.size, SLICE_BYTES)
        situation = segment, progress, self._marked, self._index.deleted, self.pauses
        if situation == self._settled and self._compaction is None:
            return False
        has_more = self._fill()
        has_more |= not self.pauses and self._free_space()
        self._settled = None if has_more else situation
        return has_more

    def _fill(self) -> bool:
        appender = self._appender
        if appender.is_busy:
            appender.is_busy = False  # If nothing is written before the next call, there is time.
            return True
        is_half_full = 2 * appender.offset > appender.segment.size
        return appender.fill_ahead() or self._directory.fill_spare(one_is_needed=is_half_full)

    def _free_space(self) -> bool:
        if self._compaction is not None:
            try:
                next(self._compaction)
            except StopIteration:
                self._compaction = None
                self.compactions += 1
            return True
        # A survey looks at every segment, so it is made only when its answer may have changed.
        situation = self._appender.segment, self._marked, self._index.deleted
        if situation == self._surveyed:
            return False
        if dead := reclaimable(self._directory.segments)[:1]:
            self._commit([it for it in self._directory.segments if it is not dead[0]])
            self._directory.retire(dead[0])
            self.reclaimed += 1
            return True
        self._surveyed = situation
        if is_worth_compacting(self._directory, self._index):
            self.start_compaction()
        return self.is_compacting
