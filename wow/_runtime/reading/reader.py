"""A reader takes one consumer through some partitions of a log, a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import trio

from ..._codec import Codec
from ..._errors import ClosedError, InvalidValueError, Withdrawn
from ..._model.records import Recorded, open_records
from ..._stores.protocol import Change, RequestKey, RowWrite
from ..cluster.solo import Share
from ..letter import Letter
from .cursors import ConsumerRows, Cursor, Mark, Registration
from .pages import read_stretch

if TYPE_CHECKING:
    from ..deployment import Deployment

E = TypeVar("E", covariant=True)


class Batch(Generic[E]):
    """Records of a log, in the order of their commits. It may hold erasures alone."""

    def __init__(
        self,
        reader: "Reader",
        records: Sequence[Recorded[E]],
        positions: Sequence[int],
        erased: Sequence[str],
        through: int,
    ) -> None:
        self._reader = reader
        self._records = records
        self._positions = positions
        self._through = through
        self._cursor = reader.cursor
        self.erased = tuple(erased)
        """Ids to forget first. Any records of theirs in this batch are of a later life."""

    def __repr__(self) -> str:
        return f"<wow.Batch of {len(self)} records and {len(self.erased)} erasures>"

    def __iter__(self) -> Iterator[Recorded[E]]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def __bool__(self) -> bool:
        return bool(self._records or self.erased)

    async def ack(self) -> None:
        """Move the cursor past this batch and all before it, and return once that is durable.

        If this raises `trio.Cancelled`, the cursor has not moved.

        Raises:
            ClosedError: The ``async with`` that gave the batch has ended.
            Withdrawn: Its partitions have moved between nodes, and the batch will come again.
        """
        if self._cursor is not self._reader.cursor:
            raise Withdrawn(f"{self._reader} has other partitions now. The batch will come again.")
        await self._reader.ack(self._through)


class Reader:
    def __init__(
        self,
        deployment: "Deployment",
        rows: ConsumerRows,
        registration: Registration,
        cursor: Cursor,
        partitions: frozenset[int],
        limit: int,
        share: Share,
        assigned: frozenset[int],
    ) -> None:
        self.deployment = deployment
        self.kernel = deployment.kernel
        self.rows = rows
        self.registration = registration
        self.partitions = partitions  # those asked for
        self._assigned = assigned  # those of them that are this node's
        self._share = share
        self._is_current = True  # It has dealt with the last change of its share,
        self._is_placed = True  # and has read the cursor of its partitions.
        self.is_open = True
        self.handles_parked_ids = False
        self.has_resumed_ids = False
        self._limit = limit
        self._codec: Codec[Any] = (
            deployment.aggregate.events
            if registration.topic is None
            else deployment.program.topics[registration.topic][1]
        )
        self._reading = trio.Lock()
        self.start_from(cursor)

    def __str__(self) -> str:
        return f"{self.deployment.program.name}'s {self.registration.kind} {self.rows.name!r}"

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch[Any]:
        async with self._reading:
            while True:
                await self.wait()
                if batch := await self.poll():
                    return batch

    def start_from(self, cursor: Cursor) -> None:
        self.cursor = cursor  # as it was at the start
        self._mask = None
        if len(self._assigned) < len(cursor.positions):
            self._mask = f"{sum(1 << partition for partition in self._assigned):x}"
        self.acked = min((cursor.positions[it] for it in self._assigned), default=0)
        self.position = self.acked  # all up to here has been handed out

    def check_open(self) -> None:
        if self.kernel.closed or self.kernel.committer.failure is not None:
            raise self.kernel.why_closed(str(self))
        if not self.is_open:
            raise ClosedError(f"{self} is no longer being read here. Start it again to go on.")

    def has_read(self, id: str, position: int) -> bool:
        return position <= self.position or self.cursor.has_passed(id, position)

    def owns(self, id: str) -> bool:
        return self.deployment.partition_of(id) in self._assigned

    async def wait(self) -> None:
        """Until there may be something to do."""
        committer = self.kernel.committer
        await trio.lowlevel.checkpoint()
        while True:
            self.check_open()
            if self._share.has_changed or not self._is_current:
                await self._follow_share()
            elif self._assigned and (committer.position > self.position or self.has_resumed_ids):
                return
            else:
                await committer.next_commit()

    async def poll(self) -> Batch[Any]:
        """The next batch, which may be empty."""
        takes_all = self._mask is None and self.position >= self.cursor.ceiling
        end = self.kernel.committer.position
        batch = await self.read(self.position, end, None if takes_all else self._is_news)
        self.position = batch._through
        return batch

    async def read(
        self, after: int, end: int, wanted: Callable[[str, int], bool] | None = None
    ) -> Batch[Any]:
        """A batch from anywhere in the log. `wanted` is asked of each id and position."""
        storage, listing = self.kernel.storage, self.deployment.listing
        log = self.registration.log_in(listing)
        stretch = await storage.read(
            read_stretch, storage.store, listing, log, after, end, self._limit, wanted
        )
        page = stretch.records
        try:
            records = open_records(self._codec, page.bodies)
        except InvalidValueError as error:
            raise InvalidValueError(f"{self} cannot read a stored record: {error}") from None
        return Batch(self, records, page.positions, stretch.erased, page.through)

    async def ack(
        self, position: int, rows: Sequence[RowWrite] = (), spent: Sequence[RequestKey] = ()
    ) -> None:
        """Commit the cursor, with other rows, and let the `spent` receipts expire as others do."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self.check_open()
        self.acked = max(self.acked, position)
        rows = [self.rows.to_mark(Mark(self.acked, self._mask)), *rows]
        expires = self.kernel.clock.seconds() + self.kernel.options.keep_receipts
        releases = [(request, expires) for request in spent]
        letter = Letter(None, change=Change(0, "", self._share.lease, rows=rows, releases=releases))
        self.kernel.committer.stage(letter)
        await letter.wait()
        self.kernel.readers.announce()

    async def _follow_share(self) -> None:
        """If this is cancelled or fails, the next call does what is left."""
        storage = self.kernel.storage
        self._is_current = False
        if self._share.has_changed and (assigned := await self._share.accept()) is not None:
            self._assigned, self._is_placed = assigned, False
            self.cursor = Cursor([], self.kernel.options.partitions)  # Older batches are void.
        # A node that was taken for dead did not count as reading.
        if await storage.read(self.rows.registration, storage.store) != self.registration:
            self.is_open = False
            raise ClosedError(f"{self} was reset or removed by another node. Start it again.")
        if not self._is_placed:
            self.start_from(await self.kernel.readers.take_cursor(self.rows, self._assigned))
            self._is_placed, self.has_resumed_ids = True, self.handles_parked_ids
        self._is_current = True

    def _is_news(self, id: str, position: int) -> bool:
        return self.owns(id) and not self.cursor.has_passed(id, position)
