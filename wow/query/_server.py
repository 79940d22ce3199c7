"""Listening, and the checks that keep a server safe by default."""

import socket
import ssl
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, Final

import trio

from .._limits import check_count, check_seconds
from .._nursery import open_service_nursery
from .._runtime.aggregates import Aggregates
from .._runtime.handle import Handle
from ._access import Tokens, check_port, is_loopback
from ._connection import Connection, Service, report
from ._errors import DisconnectedError
from ._exposure import AnyHandle, Exposure, logger
from ._statistics import Statistics, Tally

_MIN_REMOTE_TOKEN_CHARACTERS: Final = 16
_MAX_REFUSALS: Final = 32  # connections being told that they are past the limit. More are closed.


class Server:
    """A running query server. See `open_server`."""

    port: int
    """The port that it listens on, which the system chose if 0 was asked for."""

    def __init__(
        self, service: Service, port: int, ssl_context: ssl.SSLContext | None, max_connections: int
    ) -> None:
        self.port = port
        self._service = service
        self._ssl_context = ssl_context
        self._connections = trio.CapacityLimiter(max_connections)
        self._refusals = trio.CapacityLimiter(_MAX_REFUSALS)

    def __repr__(self) -> str:
        return f"<wow.query.Server on port {self.port}>"

    def statistics(self) -> Statistics:
        return self._service.tally.statistics()

    async def _accept(self, stream: trio.abc.Stream) -> None:
        if self._ssl_context is not None:
            # Frames carry their lengths, so a close without TLS's own farewell hides nothing.
            stream = trio.SSLStream(
                stream, self._ssl_context, server_side=True, https_compatible=True
            )
        try:
            if self._connections.available_tokens:
                await self._serve(stream)
            elif self._refusals.available_tokens:
                await self._refuse(stream)
        except* trio.BrokenResourceError:
            pass  # The client is gone, and there is no one to tell.
        except* Exception:
            logger.exception("A query connection failed, and was closed. This is a bug in wow.")

    async def _serve(self, stream: trio.abc.Stream) -> None:
        self._connections.acquire_nowait()
        self._service.tally.connected()
        try:
            if isinstance(stream, trio.SSLStream):
                with trio.move_on_after(self._service.timeout) as patience:
                    await stream.do_handshake()
                if patience.cancelled_caught:
                    return
            await Connection(self._service, stream).serve()
        finally:
            self._service.tally.disconnected()
            self._connections.release()

    async def _refuse(self, stream: trio.abc.Stream) -> None:
        self._refusals.acquire_nowait()
        self._service.tally.failed()
        try:
            count = self._connections.total_tokens
            problem = f"The server has {count:,} connections (max_connections). Try again later."
            await report(stream, DisconnectedError("too_many_connections", problem))
        finally:
            self._refusals.release()


@asynccontextmanager
async def open_server(
    handles: Sequence[AnyHandle],
    *,
    host: str = "127.0.0.1",
    port: int,
    token: str | None = None,
    operator_token: str | None = None,
    ssl_context: ssl.SSLContext | None = None,
    expose_history: Collection[Aggregates[Any, Any, Any]] = (),
    max_connections: int = 512,
    max_in_flight: int = 128,
    max_watches: int = 1024,
    timeout: float = 30,  # noqa: ASYNC109
    statistics: bool = True,
) -> AsyncIterator[Server]:
    """Let other processes read these programs' committed state, until the block ends.

    Args:
        handles: The only programs that clients can see.
        host: Any address but loopback needs ``token`` and ``ssl_context``.
        port: 0 lets the system choose; see `Server.port`.
        token: What a client must present before it can read.
        operator_token: What a client must present to act. Without it, no client can.
        ssl_context: A server's context, with its certificate loaded.
        expose_history: Aggregates whose events may be read although they have a ``view``.
        max_connections: More are refused.
        max_in_flight: A connection is not read while this many of its requests are under way.
        max_watches: For each connection. More are refused.
        timeout: Seconds in which a TLS handshake, the token, or the rest of a frame must arrive.
        statistics: Whether to keep any.

    Raises:
        ValueError: The options would be unsafe. Nothing has listened.
        OSError: The address is in use, or is not this machine's.
    """
    tokens = Tokens(token, operator_token)
    _check_safety(host, tokens, ssl_context)
    check_port(port)
    check_count("max_connections", max_connections)
    check_count("max_in_flight", max_in_flight)
    check_count("max_watches", max_watches, least=0)
    check_seconds("timeout", timeout, zero=False)
    exposures = _expose(handles, expose_history)
    service = Service(exposures, tokens, Tally(statistics), max_in_flight, max_watches, timeout)

    # "localhost" may have two addresses, and with port 0 each would get a port of its own.
    address = "127.0.0.1" if host == "localhost" else host
    listeners = await trio.open_tcp_listeners(port, host=address)
    async with AsyncExitStack() as stack:
        for listener in listeners:
            stack.enter_context(listener.socket)
            # Connections inherit this, so a peer that vanishes gives its place back in the end.
            listener.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        server = Server(service, listeners[0].socket.getsockname()[1], ssl_context, max_connections)
        nursery = await stack.enter_async_context(open_service_nursery())
        nursery.start_soon(
            partial(trio.serve_listeners, server._accept, listeners), name="wow query server"
        )
        yield server


def _check_safety(host: str, tokens: Tokens, ssl_context: ssl.SSLContext | None) -> None:
    if ssl_context is not None and (
        not isinstance(ssl_context, ssl.SSLContext)
        or ssl_context.protocol == ssl.PROTOCOL_TLS_CLIENT
    ):
        raise ValueError(
            "ssl_context must be a server's: ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)."
        )
    if tokens.token is not None and tokens.token == tokens.operator_token:
        raise ValueError("operator_token must differ from token, or every reader could act.")
    if is_loopback(host):
        return
    if tokens.token is None or ssl_context is None:
        raise ValueError(
            f"{host!r} is not a loopback address, so it needs a token and TLS. Pass both token "
            "and ssl_context."
        )
    given = filter(None, (tokens.token, tokens.operator_token))
    if min(map(len, given)) < _MIN_REMOTE_TOKEN_CHARACTERS:
        raise ValueError(
            f"On {host!r}, a token needs at least {_MIN_REMOTE_TOKEN_CHARACTERS} characters. "
            "Make one with secrets.token_urlsafe()."
        )


def _expose(handles: Sequence[AnyHandle], histories: Collection[AnyHandle]) -> dict[str, Exposure]:
    if isinstance(handles, Handle):
        raise TypeError(f"handles must be a list, such as [handle], got {handles!r}")
    exposures: dict[str, Exposure] = {}
    for handle in handles:
        if not isinstance(handle, Handle):
            raise TypeError(f"handles must be what runtime.deploy returns, got {handle!r}")
        if handle.name in exposures:
            raise ValueError(f"two handles are named {handle.name!r}. Serve only one of them.")
        exposures[handle.name] = Exposure(handle, history=handle in histories)
    for handle in histories:
        if not isinstance(handle, Aggregates) or handle not in handles:
            raise ValueError(f"expose_history takes aggregates among the handles, got {handle!r}")
    return exposures
