"""A program's consumers, as its users start, watch and repair them."""

import builtins
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import trio

from ..._errors import DefinitionError, Suspended
from ..._limits import check_count
from ..._model.functions import is_async
from ..._model.records import Recorded
from .crew import Turn
from .cursors import Kind
from .handling import Begin, open_handling
from .read_models import ReadModel, Recipe
from .reader import Batch, Reader
from .readers import Start
from .sagas import Compensate, Plan, Saga
from .status import Backlog, ConsumerStatus, list_consumers
from .subscription import Retry, Subscription

if TYPE_CHECKING:
    from sqlite_utils import Database

    from ..deployment import Deployment

BATCH_SIZE: Final = 1000
_RETRY: Final = Retry()


@asynccontextmanager
async def consume(
    deployment: "Deployment",
    name: str,
    topic: str | None,
    start: Start,
    batch_size: int,
    partitions: Collection[int] | None,
) -> AsyncIterator[AsyncIterator[Batch[Any]]]:
    readers, storage = deployment.kernel.readers, deployment.kernel.storage
    async with readers.open(
        deployment, name, "consumer", topic, start, batch_size, partitions
    ) as it:
        if await storage.read(it.rows.parked, storage.store):
            raise DefinitionError(
                f"{it} has parked ids, which consume would pass over. Subscribe with this name, "
                "and resume or skip them."
            )
        yield it


class Consumers:
    """The consumers of one program. Each has a name, and reads the events or one ``topic``.

    Those that are started here run until the runtime's block is left. ``start`` counts only the
    first time that a name is used; after that its stored cursor does.
    """

    def __init__(self, deployment: "Deployment") -> None:
        self._deployment = deployment
        self._kernel = deployment.kernel
        self._readers = deployment.kernel.readers

    async def subscribe(
        self,
        name: str,
        handler: Callable[[Recorded[Any]], Awaitable[object]],
        *,
        topic: str | None = None,
        start: Start = "beginning",
        erased: Callable[[str], Awaitable[object]] | None = None,
        retry: Retry = _RETRY,
        concurrency: int = 16,
        batch_size: int = BATCH_SIZE,
    ) -> Subscription:
        """Have the runtime await ``handler`` with each record, at least once.

        An id's records come one at a time and in order. If one keeps failing, that id is parked.

        Args:
            erased: Is awaited with each id that has been erased.
            concurrency: How many ids may be in hand at once.
        """
        _check_functions(awaited=True, handler=handler)
        if erased is not None:
            _check_functions(awaited=True, erased=erased)

        telemetry, program = self._kernel.telemetry, self._deployment.program.name

        async def handle(record: Recorded[Any]) -> None:
            await trio.lowlevel.checkpoint()  # The handler may have none of its own.
            if telemetry is None:
                await handler(record)
            else:
                id, parent = record.id, record.traceparent
                await telemetry.call(
                    handler, record, program=program, id=id, name=name, traceparent=parent
                )

        async def begin(reader: Reader, batch: Batch[Any]) -> Turn:
            return Turn(handle, erased)

        return await self._run(
            name, "consumer", topic, start, batch_size, begin, retry, concurrency
        )

    async def saga(
        self,
        name: str,
        commands: Plan,
        *,
        topic: str | None = None,
        start: Start = "end",
        rejected: Compensate | None = None,
        retry: Retry = _RETRY,
        concurrency: int = 256,
        batch_size: int = BATCH_SIZE,
    ) -> Subscription:
        """Have the runtime send the `Command`s that each record calls for, in order, once each.

        Args:
            commands: A pure function from a record to a list of commands.
            rejected: A pure function from (record, command, `Rejected`) to commands to send in
                its place. Without it, or if one of those is rejected, the record's id is parked.
        """
        _check_functions(awaited=False, commands=commands)
        if rejected is not None:
            _check_functions(awaited=False, rejected=rejected)
        begin = Saga(commands, rejected).begin
        return await self._run(name, "saga", topic, start, batch_size, begin, retry, concurrency)

    async def read_model(
        self,
        name: str,
        path: str | os.PathLike[str],
        handler: Callable[["Database", Batch[Any]], object],
        *,
        topic: str | None = None,
        start: Start = "beginning",
        setup: Callable[["Database"], object] = lambda _: None,
        version: int | str = 0,
        batch_size: int = BATCH_SIZE,
    ) -> ReadModel:
        """Keep tables in a SQLite file up to date, with each record taking effect exactly once.

        Args:
            path: A file for this read model alone. It is created if need be.
            handler: Is called with (database, batch) on a thread, inside a transaction. If it
                raises, nothing of the batch stays, and the batch is tried again with backoff.
            setup: Is called with the empty database, to create its tables.
            version: Change it to have the model rebuilt. The old tables are served meanwhile.

        Raises:
            DefinitionError: The file holds something else, or the topic has been pruned.
        """
        _check_functions(awaited=False, handler=handler, setup=setup)
        if os.fspath(path) in ("", ":memory:", "memory:"):
            raise ValueError(f"a read model needs the path of a file, got {path!r}")
        if type(version) not in (int, str):
            raise TypeError(f"version must be an int or a str, got {version!r}")
        deployment = self._deployment
        model = ReadModel(self._readers.rows_of(deployment, name).name)
        opening = self._readers.open(deployment, name, "read model", topic, start, batch_size)
        recipe = Recipe(Path(path).absolute(), handler, setup, version, start)  # noqa: ASYNC240
        await model._start(self._kernel, model._open(deployment, opening, recipe), _RETRY)
        return model

    async def wait_for(self, name: str, id: str | None = None) -> None:
        """Return once the consumer has handled all that was committed before this call.

        Call it after ``send`` to read your own write. It waits for a consumer that is not running.

        Args:
            id: Wait for this id's records, whatever has become of other ids.

        Raises:
            NotFound: No consumer has this name.
            Suspended: The consumer has parked this id or, with no ``id``, any.
        """
        await self._kernel.cluster.catch_up()
        deployment, end = self._deployment, self._kernel.committer.position
        id = id if id is None else deployment.check_id(id)
        storage, partitions = self._kernel.storage, self._kernel.options.partitions
        backlog = Backlog(storage.store, deployment.listing, partitions, id, end)
        while True:
            news, rows = self._readers.news, self._readers.rows_of(deployment, name)
            registration = await self._readers.registration(deployment, rows)
            is_cleared, stuck = await storage.read(backlog.look, rows, registration)
            if stuck is not None:
                raise Suspended(
                    f"{deployment.program.at(stuck)} is parked by {registration.kind} {name!r}. "
                    "List the consumers to see why, then resume or skip it."
                )
            if is_cleared:
                return
            await news.wait()

    async def list(self) -> builtins.list[ConsumerStatus]:
        """Every stored consumer, with its lag and its parked ids, by name."""
        storage = self._kernel.storage
        return await storage.read(list_consumers, storage.store, self._deployment.program.name)

    async def resume(self, name: str, id: str | None = None) -> int:
        """Have a parked id, or all, tried again from the record that failed. Say how many."""
        id = id if id is None else self._deployment.check_id(id)
        return await self._readers.resume(self._deployment, name, id, skip=False)

    async def skip(self, name: str, id: str) -> bool:
        """Drop the record that parked an id, and go on with its later ones. False if none did."""
        id = self._deployment.check_id(id)
        return bool(await self._readers.resume(self._deployment, name, id, skip=True))

    async def reset(self, name: str, *, to: Start = "beginning") -> None:
        """Make a consumer that is not running as new. A saga will then send its commands again.

        Raises:
            NotFound: No consumer has this name.
            DefinitionError: Its topic has been pruned, and has no beginning to go back to.
            trio.BusyResourceError: It is running.
        """
        await self._readers.reset(self._deployment, name, to)

    async def remove(self, name: str) -> None:
        """Forget a consumer that is not running, so that it no longer holds back the sweep."""
        await self._readers.remove(self._deployment, name)

    async def _run(
        self,
        name: str,
        kind: Kind,
        topic: str | None,
        start: Start,
        batch_size: int,
        begin: Begin,
        retry: Retry,
        concurrency: int,
    ) -> Subscription:
        check_count("concurrency", concurrency)
        if not isinstance(retry, Retry):
            raise TypeError(f"retry must be a wow.Retry, got {retry!r}")
        opening = self._readers.open(self._deployment, name, kind, topic, start, batch_size)
        subscription = Subscription(name)
        handling = open_handling(opening, begin, retry, concurrency)
        await subscription._start(self._kernel, handling, retry)
        return subscription


def _check_functions(*, awaited: bool, **functions: Callable[..., object]) -> None:
    for role, function in functions.items():
        if not callable(function) or (not awaited and is_async(function)):
            kind = "an async function" if awaited else "a function that is not async"
            raise TypeError(f"{role} must be {kind}, got {function!r}")
