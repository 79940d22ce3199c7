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
from .watchdog import Watchdog

Scenario: TypeAlias = Callable[[Simulation], Awaitable[object]]


@attrs.frozen
class Result:
    error: BaseException | None
    faults: Plan
    passed: Counter[Site]
    timeline: Timeline
    turns: int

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
        watchdog = Watchdog(self.max_turns)
        with _seeded(self.seed), timeline.taking_the_log():
            error = trio.run(
                self._main, machine, watchdog, clock=machine.clock, instruments=[watchdog]
            )
        error = watchdog.verdict or error
        return Result(error, machine.faults, machine.passed, timeline, watchdog.turns)

    async def _main(self, machine: Machine, watchdog: Watchdog) -> BaseException | None:
        watchdog.task = trio.lowlevel.current_task()
        try:
            with watchdog.scope:
                await self.scenario(Simulation(self.seed, machine))
        except BaseException as error:  # which is what `pytest.fail` raises
            if any(isinstance(it, KeyboardInterrupt | SystemExit) for it in leaves(error)):
                raise
            return error
        return None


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
