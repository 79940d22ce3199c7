"""What the handles of aggregates and of entities have in common."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Generic, Literal, TypeVar

import trio

from .._errors import Withdrawn
from .._limits import check_count
from .._model import chores
from .._model.ledger import Standing
from .._model.step import not_found
from .deployment import Deployment
from .inspection import Inspection, inspect_ledger
from .lane import INSIDE_A_LANE
from .letter import Chore, Letter
from .pipeline import Failure, Pipeline, open_pipeline

S = TypeVar("S")
C = TypeVar("C")


class Handle(Generic[S, C]):
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    def __repr__(self) -> str:
        return f"<wow.{type(self).__name__} {self.name!r}>"

    @property
    def name(self) -> str:
        """The program's name."""
        return self._deployment.program.name

    def open_pipeline(
        self, *, window: int = 1024, on_failure: Callable[[Failure], object] | None = None
    ) -> AbstractAsyncContextManager[Pipeline[C]]:
        """Let one task send a long stream of messages, without waiting for each commit.

        Leaving the block waits for every answer. If it is cancelled, the messages that were not
        yet staged are withdrawn.

        Args:
            window: How many messages may be unanswered before the next one has to wait.
            on_failure: Is told of each message that is rejected or fails. Without it, the first
                such error is raised, by a later call or on leaving the block.
        """
        check_count("window", window)
        return open_pipeline(self._deployment, window, on_failure)

    async def inspect(self, id: str) -> Inspection:
        """The id's work, with its failures, and its suspension if it has one."""
        standing = await self._deployment.standing(id)
        if not standing.version and not standing.ledger.held:
            raise not_found(self._deployment.program, id)
        return inspect_ledger(id, standing.version, standing.ledger)

    async def suspended(self, *, after: str = "", limit: int = 1000) -> list[str]:
        """The suspended ids that follow ``after``, in order."""
        check_count("limit", limit)
        storage, space = self._deployment.kernel.storage, self._deployment.spaces.suspended
        rows = await storage.read(storage.store.scan, space, after.encode() + b"\0", None, limit)
        return [key.decode() for key, _ in rows]

    async def resume(self, id: str) -> Literal["resumed", "suspended again", "not suspended"]:
        """Try again the message that suspended the id, and then those queued behind it."""
        outcome = await self._lift(id, lambda before, _: chores.resume(before))
        return "resumed" if outcome == "lifted" else outcome

    async def discard(self, id: str) -> Literal["discarded", "suspended again", "not suspended"]:
        """Drop the message that suspended the id, and go on with those queued behind it.

        The work that reported it is finished. An entity that sent it gets
        ``Rejected("discarded")``.
        """
        outcome = await self._lift(id, partial(chores.discard, self._deployment.program))
        return "discarded" if outcome == "lifted" else outcome

    async def _lift(
        self, id: str, chore: Chore
    ) -> Literal["lifted", "suspended again", "not suspended"]:
        await trio.lowlevel.checkpoint_if_cancelled()
        id = self._check_chore(id)
        lifting, catching_up = self._deployment.nudge(id, chore), self._deployment.nudge(id)
        await lifting.wait()
        if not lifting.changed_ledger:
            return "not suspended"
        with trio.CancelScope(shield=True):
            await catching_up.wait()
        assert catching_up.step is not None
        return "suspended again" if catching_up.step.after.ledger.defect else "lifted"

    def _check_chore(self, id: str) -> str:
        deployment = self._deployment
        if not deployment.kernel.is_open:
            raise deployment.kernel.why_closed(deployment.program.at(id))
        if INSIDE_A_LANE.get():
            raise deployment.would_deadlock(id)
        return deployment.check_id(id)

    async def _existing(self, id: str) -> Standing:
        standing = await self._deployment.standing(id)
        if not standing.version:
            raise not_found(self._deployment.program, id)
        return standing

    async def _wait_within(self, letter: Letter, within: float) -> None:
        with trio.move_on_after(within) as letter.patience:
            await letter.answered()
            return
        raise Withdrawn(
            f"{letter.lane}: the message waited for more than {within} s (within), and never ran. "
            "Send it again if it still matters."
        )
