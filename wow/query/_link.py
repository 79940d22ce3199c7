"""The client's side of one connection, from the first request until it breaks.

Only this object's own tasks touch the stream. A caller leaves a whole frame and waits, so
cancelling it can never cut a frame short or leave a reply for the wrong caller.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Final, TypeAlias

import attrs
import msgspec
import trio

from .._errors import WowError
from .._nursery import open_service_nursery
from ._errors import DisconnectedError, RequestError, UnknownKey
from ._frames import (
    BAD_JSON,
    MAX_REQUEST_BYTES,
    OVERHEAD_BYTES,
    REQUEST,
    RESULT,
    SERVER_FAILURE,
    Failure,
    FrameParser,
    frame,
    to_json,
)
from ._requests import Hello, Request
from ._statistics import Tally

Reply: TypeAlias = bytearray | WowError  # a result's JSON, or why there is none

_decode_failure: Final = msgspec.json.Decoder(Failure).decode


@attrs.frozen
class Endpoint:
    host: str
    port: int
    ssl_context: ssl.SSLContext | None
    hello: Hello | None = attrs.field(repr=False)
    connect_timeout: float

    def __str__(self) -> str:
        return f"The query server at {self.host} port {self.port}"


class Link:
    def __init__(self, endpoint: Endpoint, tally: Tally) -> None:
        self.is_broken = False
        self._endpoint = endpoint
        self._tally = tally
        self._last_number = 0
        self._unsent: dict[int, bytes] = {}
        self._listeners: dict[int, Callable[[Reply], None]] = {}
        self._writer = trio.lowlevel.ParkingLot()
        if endpoint.hello is not None:
            self.post(endpoint.hello, None)  # A refusal is fatal, so it reaches every caller.

    def post(self, request: Request, listener: Callable[[Reply], None] | None) -> int:
        """`listener` gets each reply to the request, until `forget` is given its number."""
        try:
            json = to_json(request)
        except (TypeError, UnicodeError, OverflowError) as error:
            raise RequestError("bad_request", f"The request cannot be sent: {error}.") from None
        if len(json) > MAX_REQUEST_BYTES - OVERHEAD_BYTES:
            problem = f"The request is over {MAX_REQUEST_BYTES:,} bytes. Ask for less at a time."
            raise RequestError("too_large", problem)
        number = self._last_number = self._last_number + 1
        if not self._unsent:
            self._writer.unpark()
        self._unsent[number] = frame(REQUEST, number, json)
        if listener is not None:
            self._listeners[number] = listener
        return number

    def forget(self, number: int) -> bool:
        """Gives whether the request may have reached the server."""
        self._listeners.pop(number, None)
        return self._unsent.pop(number, None) is None

    def fail(self, make_error: Callable[[], WowError]) -> None:
        """Each caller gets an error of its own, since raising one changes its traceback."""
        self.is_broken = True
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener(make_error())

    async def run(self) -> None:
        try:
            stream = await self._connect()
            self._tally.connected()
            try:
                async with open_service_nursery() as nursery:
                    nursery.start_soon(self._write, stream)
                    await self._read(stream)
            finally:
                self._tally.disconnected()
                await trio.aclose_forcefully(stream)
        except DisconnectedError as error:
            code, message = error.error, f"{self._endpoint}: {error}"
            self.fail(lambda: DisconnectedError(code, message))

    async def _connect(self) -> trio.abc.Stream:
        endpoint = self._endpoint
        try:
            with trio.fail_after(endpoint.connect_timeout):
                plain = await trio.open_tcp_stream(endpoint.host, endpoint.port)
                if endpoint.ssl_context is None:
                    return plain
                try:
                    secure = trio.SSLStream(
                        plain,
                        endpoint.ssl_context,
                        server_hostname=endpoint.host,
                        https_compatible=True,
                    )
                    await secure.do_handshake()
                except BaseException:
                    plain.socket.close()
                    raise
                return secure
        except trio.TooSlowError:
            why = f"no answer in {endpoint.connect_timeout} s"
        except trio.BrokenResourceError as error:
            why = f"the TLS handshake failed: {error.__cause__}"
        except (OSError, ValueError) as error:
            why = str(error)
        raise DisconnectedError("unreachable", f"It cannot be reached ({why}). Nothing was sent.")

    async def _write(self, stream: trio.abc.Stream) -> None:
        # If the stream breaks, the reader finds that too, and may first find the server's reason.
        with suppress(trio.BrokenResourceError):
            while True:
                while not self._unsent:
                    await self._writer.park()
                sending = b"".join(self._unsent.values())
                self._unsent.clear()
                await stream.send_all(sending)

    async def _read(self, stream: trio.abc.Stream) -> None:
        parser = FrameParser.of_replies()
        with suppress(trio.BrokenResourceError):
            async for data in stream:
                parser.receive(data)
                for kind, number, json in iter(parser.next_frame, None):
                    if kind == SERVER_FAILURE:
                        failure = _failure(json)
                        raise DisconnectedError(failure.error, failure.message)
                    if (listener := self._listeners.get(number)) is not None:
                        listener(json if kind == RESULT else _request_error(json))
        raise DisconnectedError(
            "connection_lost",
            "The connection was lost before the answer came. Call again to reconnect.",
        )


def _failure(json: bytearray) -> Failure:
    try:
        return _decode_failure(json)
    except BAD_JSON as error:
        return Failure("bad_reply", f"The server reported a failure that is unreadable: {error}.")


def _request_error(json: bytearray) -> RequestError:
    failure = _failure(json)
    kind = UnknownKey if failure.error == "unknown_key" else RequestError
    return kind(failure.error, failure.message)
