"""What the handles of aggregates and of entities have in common."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Literal, TypeVar, Unpack

import trio

from .._errors import Withdrawn
from .._limits import check_count
from .._model.faults import not_found
from .._model.ledger import Standing
from . import errands, queries
from .awaiting import is_inside_a_lane
from .deployment import Deployment
from .inspection import Inspection, inspect_ledger
from .letter import Letter
from .pipeline import Failure, Pipeline, open_pipeline
from .queries import Filter, Page
from .reading import sweep
from .reading.consumers import Consumers
from .watching import StateWatch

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

    @property
    def consumers(self) -> Consumers:
        """Handlers, sagas and read models that follow this program, and their upkeep."""
        return Consumers(self._deployment)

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

    async def version(self, id: str) -> int:
        """An aggregate's count of events, or an entity's of steps. It is 0 if the id is new."""
        return (await self._deployment.standing(id)).version

    def watch(self, id: str) -> AsyncIterator[S]:
        """The committed state, and then each different one. A slow reader skips to the latest.

        It waits for an id that does not exist yet, and needs no closing.

        Raises:
            NotFound: The id was erased.
            ClosedError: The runtime was closed.
        """
        return StateWatch(self._deployment.watch(id))

    async def ids(self, *, after: str = "", limit: int = 1000) -> list[str]:
        """The ids that follow ``after``, in order."""
        check_count("limit", limit)
        ids: list[str] = []
        async for page in self._deployment.id_pages(after, min(limit, 1000)):
            ids += page
            if len(ids) >= limit:
                break
        return ids[:limit]

    async def query(
        self,
        index: str,
        *,
        descending: bool = False,
        limit: int = 100,
        after: str | None = None,
        **filter: Unpack[Filter],
    ) -> Page[S]:
        """A page of the ids whose value in an index passes a `Filter`, by value and then by id.

        While the index is being rebuilt, this waits.
        """
        return await queries.query(self._deployment, index, filter, descending, limit, after)

    async def count(self, index: str, **filter: Unpack[Filter]) -> int:
        """How many ids pass a `Filter`."""
        return await queries.count(self._deployment, index, filter)

    async def sum(self, index: str, **filter: Unpack[Filter]) -> Any:
        """The sum of the values that pass a `Filter`, or of their last items if they are tuples."""
        return await queries.total(self._deployment, index, filter)

    async def erase(self, id: str, *, compact: bool = True) -> bool:
        """Remove an id for good, with all that is stored for it, and say whether it existed.

        Its running operations are cancelled, and consumers are told. The id can be used afresh.

        Args:
            compact: Also rewrite the store's files, so that its bytes are gone. That is slow, so
                to erase many, pass False and call `Runtime.compact` once.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        id, deployment = self._check_chore(id), self._deployment
        letter = errands.post(deployment, id, "erase")
        await letter.wait()
        if compact:
            with trio.CancelScope(shield=True):  # The erasure has happened.
                await sweep.compact(deployment.kernel)
        return errands.verdict(letter)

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
        outcome = await self._lift(id, "resume")
        return "resumed" if outcome == "lifted" else outcome

    async def discard(self, id: str) -> Literal["discarded", "suspended again", "not suspended"]:
        """Drop the message that suspended the id, and go on with those queued behind it.

        The work that reported it is finished. An entity that sent it gets
        ``Rejected("discarded")``.
        """
        outcome = await self._lift(id, "discard")
        return "discarded" if outcome == "lifted" else outcome

    async def _lift(
        self, id: str, errand: str
    ) -> Literal["lifted", "suspended again", "not suspended"]:
        await trio.lowlevel.checkpoint_if_cancelled()
        id = self._check_chore(id)
        lifting = errands.post(self._deployment, id, errand)
        catching_up = errands.post(self._deployment, id, "is suspended")
        await lifting.wait()
        if not errands.verdict(lifting):
            return "not suspended"
        with trio.CancelScope(shield=True):
            await catching_up.wait()
        return "suspended again" if errands.verdict(catching_up) else "lifted"

    def _check_chore(self, id: str) -> str:
        deployment = self._deployment
        if not deployment.kernel.is_open:
            raise deployment.kernel.why_closed(deployment.program.at(id))
        if is_inside_a_lane():
            raise deployment.would_deadlock(id)
        return deployment.check_id(id)

    async def _existing(self, id: str) -> Standing:
        standing = await self._deployment.standing(id)
        if not standing.version:
            raise not_found(self._deployment.program, id)
        return standing

    async def _wait_within(self, letter: Letter, within: float) -> None:
        assert letter.lane is not None
        letter.lane.hurry()
        with trio.move_on_after(within) as letter.patience:
            await letter.answered()
            return
        raise Withdrawn(
            f"{letter.lane}: the message waited for more than {within} s (within), and never ran. "
            "Send it again if it still matters."
        )
