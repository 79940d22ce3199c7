"""Which job the store does next, and how much of it after each commit."""

from typing import Final

from .contents import Contents
from .jobs import Job

_EFFORT_A_SLICE: Final = 512
_LEAST_EFFORT_A_STEP: Final = 64
# A commit earns upkeep by its size, so that upkeep keeps pace. A slice takes only so much of that,
# unless upkeep has fallen far behind.
_BYTES_AN_EFFORT: Final = 24
_MOST_EARNED_A_SLICE: Final = 1536
_MOST_OWED: Final = 100_000
# Jobs start afresh at each opening, so short ones finish none. Then the first slice catches up.
_OVERDUE_BACKLOG: Final = 1.25
_CATCHING_UP: Final = 2_000_000  # a second or two


class Upkeep:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._checkpoint: Job | None = None
        self._for_receipts: Job | None = None  # short, and every commit is slower meanwhile
        # The newest goes first, so that small runs do not pile up behind a long merge.
        self._merges: list[Job] = []
        self._owed = _CATCHING_UP if contents.backlog >= _OVERDUE_BACKLOG else 0
        self.census = contents.receipts.take_census()  # for a follower, which does no slices
        self.survey()

    def survey(self) -> None:
        """A job may have become worth doing. Until then, a slice spends no time on looking."""
        self._is_surveyed = False

    def earn(self, committed_bytes: int) -> None:
        self._owed += committed_bytes // _BYTES_AN_EFFORT

    def do_slice(self) -> None:
        if self._contents.library.unsynced:
            self._contents.library.sync()
        owed = self._owed
        effort = _EFFORT_A_SLICE + max(min(owed, _MOST_EARNED_A_SLICE), owed - _MOST_OWED)
        self._owed = owed + _EFFORT_A_SLICE - effort
        while effort > 0:
            if (job := self._next_job()) is None:
                self._owed = 0
                return
            if (spent := next(job, None)) is None:
                self._end(job)
            effort -= max(spent or 0, _LEAST_EFFORT_A_STEP)

    def _next_job(self) -> Job | None:
        contents = self._contents
        if contents.library.full:
            return next(iter(contents.library.full)).spill()
        if self._checkpoint is None and contents.needs_checkpoint:
            self._checkpoint = contents.checkpoint()
        if self._checkpoint is not None:
            return self._checkpoint
        receipts = contents.receipts
        if self._for_receipts is None and (not self._is_surveyed or receipts.locator.needs_census):
            self._for_receipts = receipts.upkeep()
        if not self._is_surveyed:
            self._merges += filter(None, [table.upkeep() for table in contents.tables()])
            self._is_surveyed = True
        return self._for_receipts or (self._merges[-1] if self._merges else None)

    def _end(self, job: Job) -> None:
        if job is self._checkpoint:
            self._checkpoint = None
        elif job is self._for_receipts:
            self._for_receipts = None
        elif job in self._merges:
            self._merges.remove(job)
        else:
            return
        self.survey()

    def purge(self) -> Job:
        """End the jobs under way, and then leave nothing that was removed in the live records."""
        for job in self._checkpoint, self._for_receipts, *reversed(self._merges):
            yield from job or ()
        self._checkpoint, self._for_receipts, self._merges = None, None, []
        yield from self._contents.purge()
