"""Sending a long stream of messages from one task, with backpressure and group commit."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Final, Generic, TypeVar

import attrs
import trio

from .._errors import InvalidValueError
from .._model.faults import invalid
from .._model.program import Entity
from .deployment import Deployment
from .letter import Letter

C = TypeVar("C")

_MESSAGES_IN_A_TURN: Final = 128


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
        await self._post(
            id, message, False, request_id, sender, correlation_id, keep_receipt, expected_version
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
        await self._post(id, flags, True, request_id, sender, correlation_id, keep_receipt, None)

    async def flush(self) -> None:
        """Wait until every message taken so far has been answered."""
        await trio.lowlevel.checkpoint()
        while self._unanswered:
            await self._collect()

    async def _post(self, id: str, message: object, creating: bool, *options: Any) -> None:
        if self._closed:
            raise trio.ClosedResourceError("the pipeline is closed. Use it inside its `async with`")
        deployment = self._deployment
        kernel, limits = deployment.kernel, deployment.kernel.options
        try:
            # The sender goes on before the step, and may change a list that the message holds.
            _, message = deployment.program.codec_for(creating=creating).check(message)
        except InvalidValueError as error:
            raise invalid(deployment.program, id, error) from None
        self._sent += 1
        if self._sent % _MESSAGES_IN_A_TURN:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()
        while kernel.is_open:
            lane = deployment.lanes.get(id) if isinstance(id, str) else None
            if (
                len(self._unanswered) < self._window
                and kernel.in_flight < limits.max_in_flight
                and (lane is None or lane.unanswered < limits.lane_capacity)
            ):
                break
            if self._unanswered:
                await self._collect()
            else:
                await trio.sleep(limits.retry)
        self._unanswered.append(deployment.post_message(id, message, creating, *options))

    async def _collect(self) -> None:
        """Wait for the oldest answer, and count it and all that are ready behind it."""
        unanswered = self._unanswered
        await unanswered[0].watch()
        while unanswered and unanswered[0].done:
            if (failure := self._count(unanswered.popleft())) is None:
                continue
            if self._on_failure is None:
                failure.error.add_note(f"In a pipeline, for the request {failure.request_id!r}.")
                raise failure.error
            self._on_failure(failure)

    def _count(self, letter: Letter) -> Failure | None:
        if letter.error is not None:
            assert letter.lane is not None
            self.failed += 1
            return Failure(letter.lane.id, letter.message, letter.request_id, letter.error)
        if letter.first_answer is None:
            self.applied += 1
        else:
            self.duplicates += 1
        return None

    async def _finish_quietly(self) -> None:
        while self._unanswered:
            await self._unanswered[0].watch()
            failure = self._count(self._unanswered.popleft())
            if failure is not None and self._on_failure is not None:
                self._on_failure(failure)

    async def _close(self) -> None:
        """Withdraw what can be, and wait for the rest, so that nothing lands after the block."""
        self._closed = True
        self._unanswered = deque(
            letter
            for letter in self._unanswered
            if not (letter.lane and letter.lane.withdraw(letter))
        )
        with trio.CancelScope(shield=True):
            await self._finish_quietly()


@asynccontextmanager
async def open_pipeline(
    deployment: Deployment, window: int, on_failure: Callable[[Failure], object] | None
) -> AsyncIterator[Pipeline[Any]]:
    pipeline: Pipeline[Any] = Pipeline(deployment, window, on_failure)
    try:
        yield pipeline
        await pipeline.flush()
    except Exception:
        await pipeline._finish_quietly()
        raise
    finally:
        await pipeline._close()
