"""The handle of a deployed entity."""

from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager
from math import inf
from typing import Any, Generic, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._errors import WowError
from .._limits import check_seconds
from .handle import Handle
from .reading.consumers import BATCH_SIZE, consume
from .reading.reader import Batch
from .reading.readers import Start

S = TypeVar("S")
F = TypeVar("F")
C = TypeVar("C")


class Entities(Handle[S, C], Generic[S, F, C]):
    """All the entities of one program. `Runtime.deploy` gives it, and any task may use it."""

    async def create(
        self,
        id: str,
        flags: F,
        *,
        request_id: str | None = None,
        sender: str | None = None,
        within: float = inf,
        keep_receipt: float | None = None,
        correlation_id: str | None = None,
    ) -> None:
        """Give ``flags`` to ``init``, and return once the new entity is durable.

        Options, errors and cancellation are those of `Aggregates.send`. A retry of the request
        that created the entity succeeds again, and any other raises `AlreadyExists`.
        """
        await self._send(id, flags, True, request_id, sender, within, keep_receipt, correlation_id)

    async def send(
        self,
        id: str,
        message: C,
        *,
        request_id: str | None = None,
        sender: str | None = None,
        within: float = inf,
        keep_receipt: float | None = None,
        correlation_id: str | None = None,
    ) -> None:
        """Give a message to ``update``, and return once the new state is durable.

        Options, errors and cancellation are those of `Aggregates.send`. It raises `NotFound` if
        the entity has not been created.
        """
        await self._send(
            id, message, False, request_id, sender, within, keep_receipt, correlation_id
        )

    async def read(self, id: str) -> S:
        """The committed state. It does not wait for messages that are in flight.

        Raises:
            NotFound: The entity has not been created.
        """
        state: S = (await self._existing(id)).state
        return state

    def consume(
        self,
        name: str,
        *,
        topic: str,
        start: Start = "beginning",
        batch_size: int = BATCH_SIZE,
        partitions: Collection[int] | None = None,
    ) -> AbstractAsyncContextManager[AsyncIterator[Batch[Any]]]:
        """Read a topic, in batches, from where the consumer of this name last acked.

        The iterator waits for new commits and never ends. What is not acked comes again.

        Args:
            start: Where a consumer begins if its name is new.
            partitions: Read only these, so that several readers can share a name.

        Raises:
            trio.BusyResourceError: Another reader of this name has some of the partitions.
            DefinitionError: The name is stored for another topic, or another kind of consumer.
        """
        return consume(self._deployment, name, topic, start, batch_size, partitions)

    @trio.lowlevel.enable_ki_protection
    async def _send(
        self,
        id: str,
        message: object,
        creating: bool,
        request_id: str | None,
        sender: str | None,
        within: float,
        keep_receipt: float | None,
        correlation_id: str | None,
    ) -> None:
        if within is not inf:
            await checkpoint_if_cancelled()
            check_seconds("within", within)
        try:
            letter = self._deployment.post_message(
                id, message, creating, request_id, sender, correlation_id, keep_receipt, None
            )
        except WowError:
            await checkpoint_if_cancelled()  # If it is taken, the wait is the check.
            raise
        await (letter.answered() if within is inf else self._wait_within(letter, within))
        if letter.error is not None:
            await letter.raise_error()
