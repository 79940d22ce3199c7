"""The live readers of one runtime, and every change to a consumer other than its progress."""

import logging
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import ExitStack, asynccontextmanager, closing
from typing import TYPE_CHECKING, Literal, TypeAlias

import trio
from msgspec.structs import replace

from ..._errors import DefinitionError, NotFound
from ..._limits import check_count, encode_name
from ..._model.program import Aggregate
from ..._stores.protocol import Role
from ..cluster.solo import Mutex, Share
from .cursors import ConsumerRows, Cursor, Kind, Mark, Registration, is_pruned, resumed
from .reader import Reader

if TYPE_CHECKING:
    from ..deployment import Deployment
    from ..kernel import Kernel

logger = logging.getLogger("wow")

Start: TypeAlias = Literal["beginning", "end"]


class Readers:
    def __init__(self, kernel: "Kernel") -> None:
        self._kernel = kernel
        self._live: dict[Reader, None] = {}
        # Held to change who consumes or what is parked, and to prune by what those say.
        self.lock = Mutex(kernel, "consumers")
        self._pruning: defaultdict[int, trio.Lock] = defaultdict(trio.Lock)  # by program
        self.news = trio.Event()

    def announce(self) -> None:
        """Wake whoever waits for a consumer to move on, or for a program to be deployed."""
        self.news.set()
        self.news = trio.Event()
        self._kernel.monitor.recount.ring()

    def look_for_resumed_ids(self) -> None:
        for reader in self._live:
            reader.has_resumed_ids = reader.handles_parked_ids
        self._kernel.committer.observe(0)

    @asynccontextmanager
    async def open(
        self,
        deployment: "Deployment",
        name: str,
        kind: Kind,
        topic: str | None,
        start: Start,
        limit: int,
        partitions: Collection[int] | None = None,
    ) -> AsyncIterator[Reader]:
        """Store the consumer if it is new, and read these partitions of its log, or all."""
        kernel, rows = self._kernel, self.rows_of(deployment, name)
        _check_topic(deployment, topic)
        _check_start(start)
        check_count("batch_size", limit)
        owned = _check_partitions(partitions, kernel.options.partitions)
        with ExitStack() as leases:
            async with self.lock:
                self._check_not_read(deployment, rows, owned)
                # A read model's file is on one node, and needs every partition.
                if partitions is None and kind != "read model":
                    share = await kernel.cluster.share(_role(deployment, rows))
                else:
                    share = await self._hold(deployment, rows, owned)
                leases.callback(share.close)
                registration = await self._find_or_register(deployment, rows, kind, topic, start)
                if (assigned := await share.accept()) is None:
                    assigned = owned
                cursor = await self.take_cursor(rows, assigned)
                await kernel.cluster.catch_up()
                reader = Reader(
                    deployment, rows, registration, cursor, owned, limit, share, assigned
                )
                self._live[reader] = None
            try:
                yield reader
            finally:
                reader.is_open = False
                del self._live[reader]
                self.announce()

    @asynccontextmanager
    async def excluding_sweeps(self, program: int, *, wait: bool) -> AsyncIterator[bool]:
        """Keep every other task and node from pruning a program. Give whether that was achieved."""
        here, role = self._pruning[program], (program, "sweep")
        if here.locked() and not wait:
            yield False
            return
        async with here:
            share = await self._kernel.cluster.hold(role, leases=math.inf if wait else 0)
            with closing(share or Share()):
                yield share is not None

    async def start_over(self, reader: Reader, start: Start) -> None:
        """Reset the consumer of a reader that has all the partitions."""
        async with self.lock:
            if start == "beginning":
                await self.check_whole(reader.deployment, reader.registration.topic)
            reader.registration, cursor = await self._register(
                reader.rows, reader.registration, start
            )
            reader.start_from(cursor)

    async def reset(self, deployment: "Deployment", name: str, start: Start) -> None:
        rows = self.rows_of(deployment, name)
        _check_start(start)
        async with self.lock:
            await self._check_stopped(deployment, rows)
            registration = await self.registration(deployment, rows)
            if start == "beginning":
                await self.check_whole(deployment, registration.topic)
            await self._register(rows, registration, start)

    async def remove(self, deployment: "Deployment", name: str) -> None:
        storage, rows = self._kernel.storage, self.rows_of(deployment, name)
        async with self.lock:
            await self._check_stopped(deployment, rows)
            await self.registration(deployment, rows)
            removals = await storage.read(rows.to_remove, storage.store)
            await self._kernel.committer.write(removals, self.lock.lease)
        self.announce()

    async def resume(self, deployment: "Deployment", name: str, id: str | None, skip: bool) -> int:
        storage, rows = self._kernel.storage, self.rows_of(deployment, name)
        async with self.lock:
            await self.registration(deployment, rows)
            parked = await storage.read(rows.parked, storage.store, id)
            changes = resumed(parked, skip=skip)
            # The commit wakes them, and they take the lock before they look.
            for reader in self._reading(deployment, rows) if changes else ():
                reader.has_resumed_ids = True
            await self._kernel.committer.write(rows.to_park(changes), self.lock.lease)
        self._kernel.cluster.announce_resumption()
        return len(changes)

    def rows_of(self, deployment: "Deployment", name: str) -> ConsumerRows:
        rows = ConsumerRows(deployment.number, encode_name("a consumer's name", name).decode())
        if not self._kernel.is_open:
            raise self._kernel.why_closed(_subject(deployment, rows))
        return rows

    async def registration(self, deployment: "Deployment", rows: ConsumerRows) -> Registration:
        storage = self._kernel.storage
        registration = await storage.read(rows.registration, storage.store)
        if registration is None:
            raise NotFound(f"{_subject(deployment, rows)} does not exist. Start it first.")
        return registration

    async def check_whole(self, deployment: "Deployment", topic: str | None) -> None:
        if await self._is_pruned(deployment, topic):
            raise DefinitionError(
                f"{deployment.program.name}'s topic {topic!r} has been pruned, so it cannot be "
                "read again from its beginning. Nothing was changed. Start at the end, and open "
                "the runtime with prune_topics=False to keep topics whole."
            )

    async def _find_or_register(
        self,
        deployment: "Deployment",
        rows: ConsumerRows,
        kind: Kind,
        topic: str | None,
        start: Start,
    ) -> Registration:
        kernel, name = self._kernel, rows.name
        registration = await kernel.storage.read(rows.registration, kernel.storage.store)
        if registration is None:
            registration = Registration(kind, topic, "")
            if start == "beginning" and kind == "read model":
                await self.check_whole(deployment, topic)
            elif start == "beginning" and await self._is_pruned(deployment, topic):
                problem = "%s's new %s %r starts on a topic that has been pruned."
                logger.warning(problem, deployment.program.name, kind, name)
            registration, _ = await self._register(rows, registration, start)
        elif (registration.kind, registration.topic) != (kind, topic):
            source = "events" if registration.topic is None else f"topic {registration.topic!r}"
            raise DefinitionError(
                f"{_subject(deployment, rows)} is stored as a {registration.kind} of the "
                f"{source}. Choose another name, or remove that one first."
            )
        return registration

    async def _is_pruned(self, deployment: "Deployment", topic: str | None) -> bool:
        storage = self._kernel.storage
        return await storage.read(is_pruned, storage.store, deployment.number, topic)

    async def _register(
        self, rows: ConsumerRows, registration: Registration, start: Start
    ) -> tuple[Registration, Cursor]:
        kernel = self._kernel
        registration = replace(registration, life=kernel.new_life())
        await kernel.cluster.catch_up()
        position = 0 if start == "beginning" else kernel.committer.position
        await kernel.committer.flush()  # An earlier reader's last ack may be on its way.
        storage = kernel.storage
        afresh = await storage.read(rows.to_start_afresh, storage.store, registration, position)
        await kernel.committer.write(afresh, self.lock.lease)
        self.announce()
        return registration, Cursor([Mark(position)], kernel.options.partitions)

    async def take_cursor(self, rows: ConsumerRows, owned: frozenset[int]) -> Cursor:
        """Read the cursor, and drop the marks touching these partitions that others have passed."""
        kernel, count = self._kernel, self._kernel.options.partitions
        await kernel.committer.flush()
        marks = await kernel.storage.read(rows.marks, kernel.storage.store)
        cursor = Cursor(marks, count)
        if overtaken := [
            rows.to_mark(mark, remove=True)
            for mark in marks
            if not owned.isdisjoint(mark.covered(count))
            and all(mark.position < cursor.positions[it] for it in mark.covered(count))
        ]:
            await kernel.committer.write(overtaken)
        return cursor

    async def _hold(
        self, deployment: "Deployment", rows: ConsumerRows, partitions: Collection[int]
    ) -> Share:
        # A node that has died with them loses them within this time.
        share = await self._kernel.cluster.hold(_role(deployment, rows), partitions, leases=1.25)
        if share is None:
            raise trio.BusyResourceError(
                f"{_subject(deployment, rows)} is being read on another node. Stop that first."
            )
        return share

    async def _check_stopped(self, deployment: "Deployment", rows: ConsumerRows) -> None:
        """No reader can start meanwhile, since the caller has the lock."""
        partitions = range(self._kernel.options.partitions)
        self._check_not_read(deployment, rows, partitions)
        (await self._hold(deployment, rows, partitions)).close()

    def _reading(self, deployment: "Deployment", rows: ConsumerRows) -> list[Reader]:
        return [
            it for it in self._live if it.deployment is deployment and it.rows.name == rows.name
        ]

    def _check_not_read(
        self, deployment: "Deployment", rows: ConsumerRows, partitions: Collection[int]
    ) -> None:
        if any(not it.partitions.isdisjoint(partitions) for it in self._reading(deployment, rows)):
            raise trio.BusyResourceError(
                f"{_subject(deployment, rows)} is being read. Stop that reader first."
            )


def _role(deployment: "Deployment", rows: ConsumerRows) -> Role:
    return deployment.number, f"consumer {rows.name}"


def _subject(deployment: "Deployment", rows: ConsumerRows) -> str:
    return f"{deployment.program.name}'s consumer {rows.name!r}"


def _check_topic(deployment: "Deployment", topic: str | None) -> None:
    program = deployment.program
    if topic not in program.topics and not (topic is None and isinstance(program, Aggregate)):
        lacks = "is an entity, and has no events" if topic is None else f"has no topic {topic!r}"
        raise ValueError(f"{program.name} {lacks}. Its topics are {list(program.topics)}")


def _check_start(start: Start) -> None:
    if start not in ("beginning", "end"):
        raise ValueError(f"a consumer starts at 'beginning' or 'end', got {start!r}")


def _check_partitions(partitions: Collection[int] | None, count: int) -> frozenset[int]:
    if partitions is None:
        return frozenset(range(count))
    if not partitions or not all(type(it) is int and 0 <= it < count for it in partitions):
        raise ValueError(f"partitions must be some of range({count}), got {partitions!r}")
    return frozenset(partitions)
