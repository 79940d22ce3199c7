"""The client: any number of tasks over one connection, which is made when it is needed."""

import math
import ssl
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

import msgspec
import outcome
import trio

from .._codec import dump_any
from .._errors import ClosedError, WowError
from .._limits import check_count, check_seconds
from .._model.records import Recorded
from .._nursery import open_service_nursery
from .._runtime.health import Health
from .._runtime.queries import Filter
from . import _requests as requests
from ._access import Tokens, check_port, is_loopback
from ._link import Endpoint, Link, Reply
from ._results import Events, Many, Match, Outcome, Page, Versioned, loader, read_reply
from ._statistics import Statistics, Tally
from ._watching import LatestValues

if TYPE_CHECKING:
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=Any)  # Any, when no as_type is given
else:
    T = TypeVar("T")


class Client:
    """Reads from a query server. See `open_client`.

    A value comes as plain JSON values, or as ``as_type`` if that is given: any annotation that wow
    can store, unions included. Every call can be cancelled without disturbing the others.

    Raises:
        RequestError: The server refused or failed the request.
        DisconnectedError: There is no answer. The next call connects again.
        InvalidValueError: The value does not fit ``as_type``.
    """

    def __init__(self, endpoint: Endpoint, tally: Tally, nursery: trio.Nursery) -> None:
        self._endpoint = endpoint
        self._tally = tally
        self._nursery = nursery
        self._link: Link | None = None
        self._closed = False

    def __repr__(self) -> str:
        return f"<wow.query.Client of {self._endpoint.host} port {self._endpoint.port}>"

    def statistics(self) -> Statistics:
        return self._tally.statistics()

    async def get(self, program: str, id: str, *, as_type: type[T] | Any = None) -> Versioned[T]:
        """The id's committed value. Raises `UnknownKey`, a `wow.NotFound`, if it has none."""
        result = await self._call(requests.Get(program, id), Versioned)
        if as_type is None:
            return result
        return Versioned(result.version, loader(as_type)(result.value))

    async def get_many(
        self, program: str, ids: Iterable[str], *, as_type: type[T] | Any = None
    ) -> dict[str, Versioned[T]]:
        """The values of those of up to 1,000 ids that exist."""
        if isinstance(ids, str):
            raise TypeError("ids must be a collection of ids, not one str")
        request, load = requests.GetMany(program, list(ids)), loader(as_type)
        results = (await self._call(request, Many)).results
        return {
            id: Versioned(it.version, load(it.value))
            for id, it in zip(request.ids, results, strict=True)
            if it.version
        }

    async def history(
        self,
        program: str,
        id: str,
        *,
        after: int = 0,
        limit: int | float = math.inf,
        as_type: type[T] | Any = None,
    ) -> list[Recorded[T]]:
        """An aggregate's events past the version ``after``, oldest first, up to ``limit``."""
        check_count("after", after, least=0)
        check_count("limit", limit, unbounded=True)
        load, last = loader(as_type), after + limit
        records: list[Recorded[T]] = []
        while after < last:
            count = int(min(last - after, requests.MAX_ITEMS))
            page = await self._call(requests.History(program, id, after, count), Events)
            records += [Recorded(id, it.version, it.at, load(it.event)) for it in page.events]
            after, last = after + len(page.events), min(last, page.version)
            if not page.events:
                break
        return records

    async def query(
        self,
        program: str,
        index: str,
        *,
        descending: bool = False,
        limit: int = 100,
        after: str | None = None,
        as_type: type[T] | Any = None,
        **filter: Unpack[Filter],
    ) -> Page[T]:
        """A page of the ids whose value in an index passes the filter, as a handle's ``query``."""
        conditions = {
            name: msgspec.Raw(dump_any(requests.index_value(value)))
            for name, value in filter.items()
        }
        request = requests.Query(
            program, index, descending=descending, limit=limit, after=after, **conditions
        )
        load, page = loader(as_type), await self._call(request, Page)
        matches = tuple(Match(it.id, it.version, load(it.value)) for it in page.matches)
        return Page(matches, page.next)

    @asynccontextmanager
    async def watch(
        self, program: str, id: str, *, as_type: type[T] | Any = None
    ) -> AsyncIterator[AsyncIterator[Versioned[T | None]]]:
        """The id's value now, and then its latest after each change. A slow reader skips some.

        While the id is absent or erased, the version is 0 and the value None. A watch ends with
        its connection, raising `DisconnectedError`.
        """
        await trio.lowlevel.checkpoint()
        link, began = self._current_link(), self._tally.requested()
        watch: LatestValues[T] = LatestValues(loader(as_type), self._tally, began)
        number = link.post(requests.Watch(program, id), watch.deliver)
        try:
            yield watch
        finally:
            watch.end(ClosedError("The watch has ended. Use it inside its `async with`."))
            if link.forget(number):
                link.post(requests.Unwatch(number), None)

    async def resume(
        self, program: str, id: str
    ) -> Literal["resumed", "suspended again", "not suspended"]:
        """As a handle's ``resume``. It needs the operator's token."""
        return await self._act(requests.Resume(program, id))  # type: ignore[no-any-return]

    async def discard(
        self, program: str, id: str
    ) -> Literal["discarded", "suspended again", "not suspended"]:
        """As a handle's ``discard``. It needs the operator's token."""
        return await self._act(requests.Discard(program, id))  # type: ignore[no-any-return]

    async def erase(self, program: str, id: str, *, compact: bool = True) -> bool:
        """As a handle's ``erase``. It needs the operator's token."""
        return bool(await self._act(requests.Erase(program, id, compact)))

    async def resume_parked(self, program: str, consumer: str, id: str | None = None) -> int:
        """As `wow.Consumers.resume`. It needs the operator's token."""
        return int(await self._act(requests.ResumeParked(program, consumer, id)))

    async def skip_parked(self, program: str, consumer: str, id: str) -> bool:
        """As `wow.Consumers.skip`. It needs the operator's token."""
        return bool(await self._act(requests.SkipParked(program, consumer, id)))

    async def reset_consumer(
        self, program: str, consumer: str, *, to: Literal["beginning", "end"] = "beginning"
    ) -> None:
        """As `wow.Consumers.reset`. It needs the operator's token."""
        await self._act(requests.ResetConsumer(program, consumer, to))

    async def remove_consumer(self, program: str, consumer: str) -> None:
        """As `wow.Consumers.remove`. It needs the operator's token."""
        await self._act(requests.RemoveConsumer(program, consumer))

    async def sweep(self, program: str | None = None) -> None:
        """As `wow.Runtime.sweep`. It needs the operator's token.

        If the server's handles are of several runtimes, ``program`` picks one.
        """
        await self._act(requests.Sweep(program))

    async def compact(self, program: str | None = None) -> None:
        """As `wow.Runtime.compact`, and otherwise like `sweep`."""
        await self._act(requests.Compact(program))

    async def health(self, program: str | None = None) -> Health:
        """As `wow.Runtime.health`, and otherwise like `sweep`."""
        return await self._call(requests.Health(program), Health)

    async def _act(self, request: requests.Request) -> Any:
        return (await self._call(request, Outcome)).outcome

    async def _call(self, request: requests.Request, shape: type[T]) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        link, task = self._current_link(), trio.lowlevel.current_task()

        def answer(reply: Reply) -> None:
            link.forget(number)
            trio.lowlevel.reschedule(task, outcome.Value(reply))

        def abort(raise_cancel: object) -> trio.lowlevel.Abort:
            link.forget(number)
            return trio.lowlevel.Abort.SUCCEEDED

        began = self._tally.requested()
        try:
            number = link.post(request, answer)
            result = read_reply(await trio.lowlevel.wait_task_rescheduled(abort), shape)
        except WowError:
            self._tally.failed()
            raise
        self._tally.succeeded(began)
        return result

    def _current_link(self) -> Link:
        if self._closed:
            raise _closed()
        if self._link is None or self._link.is_broken:
            self._link = Link(self._endpoint, self._tally)
            self._nursery.start_soon(self._link.run, name="wow query client")
        return self._link

    def _close(self) -> None:
        self._closed = True
        if self._link is not None:
            self._link.fail(_closed)


def _closed() -> ClosedError:
    return ClosedError("The query client is closed. Use it inside its `async with`.")


@asynccontextmanager
async def open_client(
    host: str = "127.0.0.1",
    *,
    port: int,
    token: str | None = None,
    operator_token: str | None = None,
    ssl_context: ssl.SSLContext | None = None,
    connect_timeout: float = 10,
    statistics: bool = True,
) -> AsyncIterator[Client]:
    """A client for any number of tasks. It connects at its first call, and after any break.

    Args:
        host: Any address but loopback needs ``ssl_context``.
        token: The server's, if it has one.
        operator_token: The server's. It allows actions, and reads too.
        ssl_context: A client's context, which trusts the server's certificate.
        connect_timeout: Seconds for connecting and the TLS handshake.
        statistics: Whether to keep any.
    """
    check_port(port)
    check_seconds("connect_timeout", connect_timeout, zero=False)
    tokens = Tokens(token, operator_token)
    if ssl_context is None and not is_loopback(host):
        raise ValueError(f"{host!r} is not a loopback address, so it needs TLS. Pass ssl_context.")
    if ssl_context is not None and (
        not isinstance(ssl_context, ssl.SSLContext)
        or ssl_context.protocol == ssl.PROTOCOL_TLS_SERVER
    ):
        raise ValueError("ssl_context must be a client's: ssl.create_default_context().")
    hello = requests.Hello(token, operator_token) if tokens != Tokens(None, None) else None
    endpoint = Endpoint(host, port, ssl_context, hello, connect_timeout)
    async with open_service_nursery() as nursery:
        client = Client(endpoint, Tally(statistics), nursery)
        try:
            yield client
        finally:
            client._close()
