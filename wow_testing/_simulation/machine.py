"""What outlasts a process: the disk, the clock, and the record of the faults so far."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Final

import trio
import trio.testing

from wow._runtime.clock import MOCK_ORIGIN
from wow._runtime.options import Options
from wow._stores.journal import JournalStore
from wow._stores.protocol import Change, Commit, Store

from ..disk import FakeDisk
from .faults import Chooser, Fault, Point, Site
from .process import App, Process
from .timeline import Timeline

_DIRECTORY: Final = Path("/store")
_MAX_DOWNTIME_SECONDS: Final = 365 * 24 * 60 * 60


class Machine:
    def __init__(
        self, seed: int, choose: Chooser, timeline: Timeline, max_downtime: float | None
    ) -> None:
        self.timeline = timeline
        self.clock = trio.testing.MockClock(autojump_threshold=0)
        self.disk = FakeDisk(seed)
        self.disk.clock = self.clock.current_time
        self.entropy = random.Random(f"entropy {seed}")
        self.invariants: list[Callable[[], object]] = []
        self.faults: dict[Point, Fault] = {}
        self.passed: Counter[Site] = Counter()
        self.crashes = 0
        self._choose = choose
        self._max_downtime = max_downtime
        self._downtime_limit = self._downtime = 0.0
        self._is_running = False
        self._store: Store | None = None
        self._random = dice = random.Random(f"machine {seed}")
        self._latencies = dice.choice([(0,), (0, 0, 0, 1), (0, 0, 0, 1, 2, 6)])
        # Tiny, so that a short run meets new segments, checkpoints and compaction.
        self._segment_bytes = dice.choice([4096, 16384, 65536])
        self._compact_min_files = dice.choice([2, 10])
        self._tail_limit = dice.choice([8, 64, 4096])

    async def run(self, app: App, options: Options, *, faults: bool) -> None:
        if self._is_running:
            raise trio.BusyResourceError("the machine is running an app. Await one run at a time")
        self._downtime_limit = min(
            options.keep_receipts / 2 if self._max_downtime is None else self._max_downtime,
            _MAX_DOWNTIME_SECONDS,
        )
        self._is_running = True
        try:
            while not await self._run_process(Process(self, faults=faults), app, options):
                pass
        finally:
            self._is_running = False

    async def _run_process(self, process: Process, app: App, options: Options) -> bool:
        self.timeline.note("the app starts")
        try:
            await process.run(app, options)
        finally:
            self._store = self.disk.capacity_bytes = None
            # A clean exit must leave nothing that a power loss could take.
            self.disk.restart(power_loss=process.death.power_loss or not process.is_dead)
        if process.is_dead:
            self.crashes += 1
            await trio.sleep(process.death.downtime)
        return process.has_returned

    def open_store(self) -> Store:
        self._store = _NotingStore(
            _DIRECTORY,
            disk=self.disk,
            segment_bytes=self._segment_bytes,
            compact_min_files=self._compact_min_files,
            tail_limit=self._tail_limit,
        )
        self._store.timeline = self.timeline
        return self._store

    @property
    def has_store(self) -> bool:
        return self.disk.exists(_DIRECTORY)

    @contextmanager
    def reading(self) -> Iterator[Store]:
        """The app's store while it is up, and otherwise what the next one will find."""
        if self._store is not None:
            yield self._store
        else:
            with closing(JournalStore(_DIRECTORY, read_only=True, disk=self.disk)) as store:
                yield store

    def fault_at(self, site: Site) -> Fault | None:
        self.passed[site] += 1
        point = site, self.passed[site]
        fault = self._choose(point, self._downtime_limit - self._downtime)
        if fault is not None:
            self.faults[point] = fault
            self._downtime += abs(fault.seconds) if fault.kind == "clock jump" else fault.downtime
            self.timeline.note("FAULT %s %d: %s", *point, fault)
        return fault

    def latency(self) -> int:
        """How many turns other tasks get while a store call is under way."""
        return self._random.choice(self._latencies)

    def jump(self, seconds: float) -> None:
        """Trio's clock cannot go back, so then only the calendar does."""
        if seconds > 0:
            self.clock.jump(seconds)
        else:
            MOCK_ORIGIN.set(MOCK_ORIGIN.get() + timedelta(seconds=seconds))


class _NotingStore(JournalStore):
    timeline: Timeline

    def commit(self, changes: Sequence[Change], now: float) -> Commit:
        lines = self.timeline.describe(self, changes)
        try:
            commit = super().commit(changes, now)
        except BaseException:
            for line in lines.values():
                self.timeline.note("commit %s (cut short, and perhaps stored)", line)
            raise
        for index, line in lines.items():
            is_stored = index not in commit.conflicts
            self.timeline.note("commit %s" if is_stored else "undo %s (met a receipt)", line)
        return commit
