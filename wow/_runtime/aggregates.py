"""The handle of a deployed aggregate."""

from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from math import inf
from typing import Any, Generic, TypeVar, overload

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._errors import NotFound, WowError
from .._limits import check_count, check_seconds
from .._model.answers import FirstAnswer
from .._model.faults import not_found
from .._model.records import Committed, Recorded
from .._model.step import fold
from . import loading
from .handle import Handle
from .reading.consumers import BATCH_SIZE, consume
from .reading.reader import Batch
from .reading.readers import Start

S = TypeVar("S")
C = TypeVar("C")
E = TypeVar("E")


class Aggregates(Handle[S, C], Generic[S, C, E]):
    """All the aggregates of one program. `Runtime.deploy` gives it, and any task may use it."""

    @trio.lowlevel.enable_ki_protection
    async def send(
        self,
        id: str,
        command: C,
        *,
        request_id: str | None = None,
        sender: str | None = None,
        expected_version: int | None = None,
        within: float = inf,
        keep_receipt: float | None = None,
        correlation_id: str | None = None,
    ) -> Committed[E]:
        """Have the aggregate decide on a command, and return once the outcome is durable.

        If this raises `trio.Cancelled`, `Withdrawn` or `Busy`, the command had no effect and never
        will. Once its change is staged it waits for the commit and returns, and a cancellation
        arrives at the next checkpoint.

        Args:
            request_id: Makes it safe to retry: the same request gets its first answer again.
            sender: Who is asking. Each sender has request ids of its own.
            expected_version: Refuse the command unless the aggregate has this many events.
            within: Seconds that the command may wait for its turn.
            keep_receipt: Seconds for which a retry is recognised, if not the runtime's
                ``keep_receipts``; `math.inf` is for ever.
            correlation_id: Recorded with all that follows from the command, in place of its
                request id.

        Raises:
            Rejected: The program refused it.
            NotFound, AlreadyExists: By the program's ``creates``.
            VersionConflict: By ``expected_version``.
            Busy, Withdrawn, Suspended, ClosedError: It was not run.
            RequestReusedError: The request id was used for another command.
            InvalidValueError: The command, or what it caused, cannot be stored.
            DefectError: The program raised.
            StoreError: The store has failed, and nothing was stored.
            OutcomeUnknown: The store failed as it wrote. Retry with the same request id.
        """
        if within is not inf:
            await checkpoint_if_cancelled()
            check_seconds("within", within)
        try:
            letter = self._deployment.post_message(
                id,
                command,
                False,
                request_id,
                sender,
                correlation_id,
                keep_receipt,
                expected_version,
            )
        except WowError:
            await checkpoint_if_cancelled()  # If it is taken, the wait is the check.
            raise
        await (letter.answered() if within is inf else self._wait_within(letter, within))
        if letter.error is not None:
            await letter.raise_error()
        if letter.committed is not None:
            return letter.committed
        assert letter.first_answer is not None
        return await self._committed_before(id, letter.first_answer)

    async def read(self, id: str, *, version: int | None = None, at: datetime | None = None) -> S:
        """The committed state: now, after ``version`` events, or at a time.

        It does not wait for commands that are in flight.

        Raises:
            NotFound: The aggregate has no events, fewer than ``version``, or had none by ``at``.
        """
        if version is not None and at is not None:
            raise TypeError("read takes a version or a time, not both")
        if version is not None:
            return await self._read_version(id, version)
        if at is not None:
            return await self._read_at(id, at)
        state: S = (await self._existing(id)).state
        return state

    async def history(
        self, id: str, *, after: int = 0, limit: int | float = inf
    ) -> list[Recorded[E]]:
        """The aggregate's events past the version ``after``, oldest first, up to ``limit``.

        Raises:
            NotFound: The aggregate has no events at all.
        """
        check_count("after", after, least=0)
        check_count("limit", limit, least=0, unbounded=True)
        id = self._deployment.check_id(id)
        records, length = await loading.read_records(self._deployment, id, after, max(limit, 1))
        if not length:
            raise not_found(self._deployment.program, id)
        wanted = max(0, int(min(limit, length - after)))
        while records and len(records) < wanted:
            page, _ = await loading.read_records(
                self._deployment, id, after + len(records), wanted - len(records)
            )
            if not page:
                raise not_found(self._deployment.program, id)  # It has just been erased.
            records += page
        return records[:wanted]

    @overload
    def consume(
        self,
        name: str,
        *,
        topic: None = ...,
        start: Start = ...,
        batch_size: int = ...,
        partitions: Collection[int] | None = ...,
    ) -> AbstractAsyncContextManager[AsyncIterator[Batch[E]]]: ...
    @overload
    def consume(
        self,
        name: str,
        *,
        topic: str,
        start: Start = ...,
        batch_size: int = ...,
        partitions: Collection[int] | None = ...,
    ) -> AbstractAsyncContextManager[AsyncIterator[Batch[Any]]]: ...
    def consume(
        self,
        name: str,
        *,
        topic: str | None = None,
        start: Start = "beginning",
        batch_size: int = BATCH_SIZE,
        partitions: Collection[int] | None = None,
    ) -> AbstractAsyncContextManager[AsyncIterator[Batch[Any]]]:
        """Read the events, or a topic, in batches, from where the consumer of this name last acked.

        The iterator waits for new commits and never ends. What is not acked comes again.

        Args:
            start: Where a consumer begins if its name is new.
            partitions: Read only these, so that several readers can share a name.

        Raises:
            trio.BusyResourceError: Another reader of this name has some of the partitions.
            DefinitionError: The name is stored for another topic, or another kind of consumer.
        """
        return consume(self._deployment, name, topic, start, batch_size, partitions)

    async def _committed_before(self, id: str, first: FirstAnswer) -> Committed[E]:
        count, records, kernel = first.event_count, [], self._deployment.kernel
        if count:
            kernel.in_flight += 1  # so that a drain waits for this too
            try:
                records = await self.history(id, after=first.version - count, limit=count)
            finally:
                kernel.in_flight -= 1
                kernel.progress.ring()
        return Committed(first.version, tuple(record.event for record in records), duplicate=True)

    async def _read_version(self, id: str, version: int) -> S:
        check_count("version", version, least=0)
        program, id = self._deployment.program, self._deployment.check_id(id)
        memory = await loading.load(loading.Fetch(self._deployment, id), until=version)
        reached = memory.standing.version
        if not reached:
            await self._existing(id)
        if reached < version:
            raise NotFound(f"{program.at(id)} has no version {version}. Its last is {reached}.")
        state: S = memory.standing.state
        return state

    async def _read_at(self, id: str, at: datetime) -> S:
        if not isinstance(at, datetime) or at.utcoffset() is None:
            raise TypeError(f"at must be a datetime with a time zone, got {at!r}")
        program, id = self._deployment.aggregate, self._deployment.check_id(id)
        state: S = program.initial
        version = 0
        while True:
            page, _ = await loading.read_records(self._deployment, id, version, inf)
            count = next((n for n, record in enumerate(page) if record.at > at), len(page))
            state = fold(program, id, state, [record.event for record in page[:count]])
            version += count
            if count < len(page) or not page:
                break
        if not version:
            raise NotFound(f"{program.at(id)} had no events at {at}. Check the id and the time.")
        return state
