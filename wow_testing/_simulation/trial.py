"""One run of a scenario, in a Trio run of its own in which nothing is left to chance."""

import random
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import attrs
import trio

# Trio has no public way to seed its scheduler. Its own Hypothesis plugin sets these two names.
from trio._core import _run as scheduler

from .faults import Chooser, Plan, Site
from .machine import Machine
from .process import leaves
from .simulation import Simulation
from .timeline import Timeline

Scenario: TypeAlias = Callable[[Simulation], Awaitable[object]]


class Stuck(AssertionError):
    """The scenario would never have finished."""


@attrs.frozen
class Result:
    error: BaseException | None
    faults: Plan
    passed: Counter[Site]
    timeline: Timeline

    @property
    def symptom(self) -> object:
        """What two runs share if they fail in the same way."""
        if self.error is None:
            return None
        error = leaves(self.error)[0]
        frames = list(traceback.walk_tb(error.__traceback__))
        return type(error), [(frame.f_code, line) for frame, line in frames[-1:]]


@attrs.frozen
class Trial:
    scenario: Scenario
    seed: int
    max_downtime: float | None
    max_turns: int

    def run(self, choose: Chooser, *, keep_timeline: bool = False) -> Result:
        timeline = Timeline(is_kept=keep_timeline)
        machine = Machine(self.seed, choose, timeline, self.max_downtime)
        watchdog = _Watchdog(self.max_turns)
        with _seeded(self.seed), timeline.taking_the_log():
            error = trio.run(
                self._main, machine, watchdog, clock=machine.clock, instruments=[watchdog]
            )
        return Result(watchdog.verdict or error, machine.faults, machine.passed, timeline)

    async def _main(self, machine: Machine, watchdog: "_Watchdog") -> BaseException | None:
        try:
            with watchdog.scope:
                await self.scenario(Simulation(self.seed, machine))
        except BaseException as error:  # which is what `pytest.fail` raises
            if any(isinstance(it, KeyboardInterrupt | SystemExit) for it in leaves(error)):
                raise
            return error
        return None


class _Watchdog(trio.abc.Instrument):
    def __init__(self, max_turns: int) -> None:
        self.scope = trio.CancelScope()
        self.verdict: Stuck | None = None
        self._max_turns = max_turns
        self._turns = 0
        self._idle_turns = 0

    def task_scheduled(self, task: trio.lowlevel.Task) -> None:
        self._idle_turns = 0

    def before_io_wait(self, timeout: float) -> None:
        self._turns += 1
        self._idle_turns += 1
        if self._turns > self._max_turns:
            self._stop(f"it was still running after {self._max_turns:,} turns (max_turns)")
        elif self._idle_turns > 8:  # By now the clock would have jumped to any deadline.
            self._stop("every task is waiting, and no time will wake one")

    def _stop(self, why: str) -> None:
        if self.verdict is None:
            root = trio.lowlevel.current_root_task()
            assert root is not None
            places = sorted(set(_waiting_places(root)))
            self.verdict = Stuck("\n  waiting at ".join([f"the scenario is stuck: {why}", *places]))
            self.scope.cancel()


def _waiting_places(task: trio.lowlevel.Task) -> Iterator[str]:
    """The innermost line of the user's code in each task."""
    yield from [
        f"{frame.f_code.co_filename}:{line}, in {frame.f_code.co_name}"
        for frame, line in task.iter_await_frames()
        if frame.f_globals.get("__name__", "").partition(".")[0]
        not in ("trio", "wow", "wow_testing", "contextlib")
    ][-1:]
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from _waiting_places(child)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    names = vars(scheduler)
    before = {name: names[name] for name in ("_r", "_ALLOW_DETERMINISTIC_SCHEDULING")}
    state = random.getstate()
    names.update(_r=random.Random(f"scheduler {seed}"), _ALLOW_DETERMINISTIC_SCHEDULING=True)
    random.seed(f"global {seed}")
    try:
        yield
    finally:
        names.update(before)
        random.setstate(state)
