"""Sending a long stream of messages from one task, with backpressure and group commit."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar

import attrs
import trio

from .._model.program import Entity
from .deployment import Deployment
from .letter import Letter

C = TypeVar("C")


@attrs.frozen
class Failure:
    """A message of a pipeline that was rejected, or that failed."""

    id: str
    message: Any
    request_id: str | None
    error: BaseException


class Pipeline(Generic[C]):
    """Takes messages in order from one task. ``open_pipeline`` on a handle gives it."""

    def __init__(
        self, deployment: Deployment, window: int, on_failure: Callable[[Failure], object] | None
    ) -> None:
        self._deployment = deployment
        self._window = window
        self._on_failure = on_failure
        self._unanswered: deque[Letter] = deque()
        self._sent = 0
        self._closed = False
        self.applied = 0
        """How many of the messages answered so far took effect."""
        self.duplicates = 0
        """How many had been applied by an earlier try of their request."""
        self.failed = 0

    async def send(
        self,
        id: str,
        message: C,
        *,
        request_id: str | None = None,
        sender: str | None = None,
        expected_version: int | None = None,
        keep_receipt: float | None = None,
        correlation_id: str | None = None,
    ) -> None:
        """Return once the message has been taken, which is before it is durable.

        It waits for room where a handle's ``send`` would raise `Busy`.
        """
        await self._wait_for_room(id)
        self._unanswered.append(
            self._deployment.post_message(
                id,
                message,
                False,
                request_id,
                sender,
                correlation_id,
                keep_receipt,
                expected_version,
            )
        )

    async def create(
        self,
        id: str,
        flags: Any,
        *,
        request_id: str | None = None,
        sender: str | None = None,
        keep_receipt: float | None = None,
        correlation_id: str | None = None,
    ) -> None:
        """`send`, for creating an entity."""
        if not isinstance(self._deployment.program, Entity):
            raise TypeError("create is for entities. An aggregate begins with a command: use send")
        await self._wait_for_room(id)
        self._unanswered.append(
            self._deployment.post_message(
                id, flags, True, request_id, sender, correlation_id, keep_receipt, None
            )
        )

    async def flush(self) -> None:
        """Wait until every message taken so far has been answered."""
        await trio.lowlevel.checkpoint()
        while self._unanswered:
            await self._collect()

    async def _wait_for_room(self, id: str) -> None:
        if self._closed:
            raise trio.ClosedResourceError("the pipeline is closed. Use it inside its `async with`")
        kernel, options = self._deployment.kernel, self._deployment.kernel.options
        self._sent += 1
        if self._sent % (4 * options.max_batch):
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()
        while kernel.is_open:
            lane = self._deployment.lanes.get(id)
            if (
                len(self._unanswered) < self._window
                and kernel.in_flight < options.max_in_flight
                and (lane is None or lane.unanswered < options.lane_capacity)
            ):
                return
            if self._unanswered:
                await self._collect()
            else:
                await trio.sleep(options.retry)

    async def _collect(self) -> None:
        """Wait for the oldest answer, and count it and all that are ready behind it."""
        unanswered = self._unanswered
        await unanswered[0].watch()
        while unanswered and unanswered[0].done:
            letter = unanswered.popleft()
            if letter.error is None:
                self.applied += letter.first_answer is None
                self.duplicates += letter.first_answer is not None
                continue
            self.failed += 1
            if self._on_failure is None:
                raise letter.error
            assert letter.lane is not None
            self._on_failure(
                Failure(letter.lane.id, letter.message, letter.request_id, letter.error)
            )

    async def _abandon(self) -> None:
        """Withdraw what can be, and wait for the rest, so that nothing lands after the block."""
        self._closed = True
        staged = [it for it in self._unanswered if not (it.lane and it.lane.withdraw(it))]
        self._unanswered.clear()
        with trio.CancelScope(shield=True):
            for letter in staged:
                await letter.watch()
                self.failed += letter.error is not None
                self.duplicates += letter.first_answer is not None
                self.applied += letter.error is None and letter.first_answer is None


@asynccontextmanager
async def open_pipeline(
    deployment: Deployment, window: int, on_failure: Callable[[Failure], object] | None
) -> AsyncIterator[Pipeline[Any]]:
    pipeline: Pipeline[Any] = Pipeline(deployment, window, on_failure)
    try:
        yield pipeline
        await pipeline.flush()
    finally:
        await pipeline._abandon()
