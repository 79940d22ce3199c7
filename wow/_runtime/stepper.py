"""The one task in which a program's loaded lanes take their turns.

Stepping many letters in a row is a fifth faster than stepping each in its sender's task, because
the processor then runs the same code again and again. A lane that has to await something leaves for
a task of its own, so it holds up no other.
"""

from typing import TYPE_CHECKING, Final

from .letter import Letter
from .station import Station

if TYPE_CHECKING:
    from .lane import Lane

_STEPS_IN_A_ROUND: Final = 256


class Stepper(Station):
    def step_now(self, lane: "Lane") -> None:
        """Give a lane its turn early. It keeps its place in the line."""
        decided: list[Letter] = []
        self._deployment.decider.read_clock()
        try:
            lane.take_turn(decided)
        finally:
            self._stage(decided)

    async def _serve(self) -> None:
        line = self._line
        decided: list[Letter] = []
        # No message can arrive during a round, so one reading serves all of it.
        self._deployment.decider.read_clock()
        try:
            while line and len(decided) < _STEPS_IN_A_ROUND:
                line[0].take_turn(decided)
                line.popleft().go_on()
        finally:
            self._stage(decided)

    def _stage(self, decided: list[Letter]) -> None:
        self._deployment.kernel.committer.stage(*decided)
        decided.clear()  # One caller's error would keep them all alive, through its traceback.
