"""Noticing that a run will never finish, saying where it waits, and ending it."""

import math
from collections.abc import Iterator
from typing import Final

import outcome
import trio
from trio.lowlevel import Task

_LIBRARIES: Final = ("trio", "wow", "wow_testing", "contextlib")
_LOOK_EVERY: Final = 64
_PATIENCE_TURNS: Final = 4  # A task in `wait_all_tasks_blocked` wakes a turn after all is quiet.


class Stuck(AssertionError):
    """The scenario would never have finished."""


class Watchdog(trio.abc.Instrument):
    def __init__(self, max_turns: int) -> None:
        self.scope = trio.CancelScope()  # around the scenario
        self.task: Task | None = None  # the scenario's
        self.verdict: Stuck | None = None
        self._max_turns = max_turns
        self.turns = 0
        self._idle_turns = 0

    def before_io_wait(self, timeout: float) -> None:
        self.turns += 1
        if self.turns % _LOOK_EVERY and not self._idle_turns:
            return
        trio_now = trio.lowlevel.current_statistics()
        is_quiet = not trio_now.tasks_runnable and trio_now.seconds_to_next_deadline == math.inf
        self._idle_turns = self._idle_turns + 1 if is_quiet else 0
        is_idle = self._idle_turns > _PATIENCE_TURNS
        if self.task is None or not (is_idle or self.turns > self._max_turns):
            return
        if self.verdict is None:
            why = f"it was still running after {self._max_turns:,} turns (max_turns)"
            why = "every task is waiting, and no time will wake one" if is_idle else why
            places = sorted({place for task in _tree(self.task) for place in _place_of(task)})
            self.verdict = Stuck("\n  waiting at ".join([f"the scenario is stuck: {why}", *places]))
            self.scope.cancel()
        elif is_idle:  # What is left cannot be cancelled.
            for task in _tree(self.task):
                if not any(nursery.child_tasks for nursery in task.child_nurseries):
                    trio.lowlevel.reschedule(task, outcome.Error(Stuck()))


def _tree(task: Task) -> Iterator[Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from _tree(child)


def _place_of(task: Task) -> list[str]:
    """The innermost line of the user's code, if the task has any."""
    return [
        f"{frame.f_code.co_filename}:{line}, in {frame.f_code.co_name}"
        for frame, line in task.iter_await_frames()
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ][-1:]
