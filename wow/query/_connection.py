"""The server's side of one connection.

One task reads and one writes. A get whose state is in memory is answered by the reader on the spot,
and any other request gets a task. When too many are in flight, or too many replies are unsent, the
reader stops reading, and TCP holds that client back.
"""

import math
import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

import attrs
import trio

from ._access import Role, Tokens, refused_token
from ._errors import DisconnectedError, RequestError
from ._exposure import Exposure, too_large
from ._frames import (
    MAX_REPLY_BYTES,
    OVERHEAD_BYTES,
    RESULT,
    FrameParser,
    frame,
    request_failure,
    server_failure,
    to_json,
)
from ._operations import OPERATIONS, Operation, decode_request
from ._outbox import Outbox
from ._requests import Addressed, Get, Hello, Unwatch, Watch
from ._statistics import Tally

_REQUESTS_PER_TURN: Final = 256  # before other tasks get to run
_LINGER_SECONDS: Final = 2


@attrs.frozen
class Service:
    """What all the connections of a server share."""

    exposures: Mapping[str, Exposure]
    tokens: Tokens
    tally: Tally
    max_in_flight: int
    max_watches: int
    timeout: float

    def only_runtime(self) -> Exposure:
        """Any of the exposures, provided that it makes no difference which."""
        by_runtime = {it.deployment.kernel: it for it in self.exposures.values()}
        if len(by_runtime) != 1:
            problem = f"This server has {len(by_runtime)} runtimes. Name a program of one."
            raise RequestError("bad_request", problem)
        return by_runtime.popitem()[1]


class Connection:
    def __init__(self, service: Service, stream: trio.abc.Stream) -> None:
        self._service = service
        self._tally = service.tally
        self._stream = stream
        self._outbox = Outbox()
        self._role = service.tokens.first_role
        self._slots = trio.Semaphore(service.max_in_flight)
        self._watches: dict[int, trio.CancelScope] = {}

    async def serve(self) -> None:
        fatal = None
        async with trio.open_nursery() as writer:
            writer.start_soon(self._outbox.write_to, self._stream)
            async with trio.open_nursery() as self._tasks:
                try:
                    await self._read()
                except DisconnectedError as error:
                    fatal = error
                    self._tally.failed()
                # What was asked for before the end is still answered, but not for ever.
                writer.cancel_scope.relative_deadline = self._service.timeout
                for watch in self._watches.values():
                    watch.cancel()
            self._outbox.close()
        if fatal is not None and not writer.cancel_scope.cancelled_caught:
            await report(self._stream, fatal)

    async def _read(self) -> None:
        parser, outbox, timeout = FrameParser.of_requests(), self._outbox, self._service.timeout
        waited = 0.0  # for this frame. The time that we hold the client back is not its fault.
        while True:
            is_owed = parser.buffered_bytes > 0 or self._role is Role.STRANGER
            began = trio.current_time()
            with trio.move_on_after(max(0, timeout - waited) if is_owed else math.inf) as patience:
                data = await self._stream.receive_some()
            if patience.cancelled_caught:
                problem = f"A frame or the token took more than {timeout} s to arrive."
                raise DisconnectedError("timeout", problem)
            if not data:
                return
            if is_owed:
                waited += trio.current_time() - began
            parser.receive(data)
            for count, (_, number, json) in enumerate(iter(parser.next_frame, None), 1):
                waited = 0.0
                if not count % _REQUESTS_PER_TURN:
                    await trio.lowlevel.checkpoint()
                if outbox.is_full:
                    await outbox.wait_for_room()
                await self._take(number, json)

    async def _take(self, number: int, json: bytearray) -> None:
        began = self._tally.requested()
        try:
            request = decode_request(json)
            if isinstance(request, Hello):
                self._role = self._service.tokens.admit(request)
                self._succeed(number, began, {})
            elif self._role is Role.STRANGER:
                raise _hello_first()
            elif isinstance(request, Unwatch):
                if (watch := self._watches.pop(request.request, None)) is not None:
                    watch.cancel()
                self._succeed(number, began, {})
            elif request.program is None:
                await self._start(number, began, self._service.only_runtime(), request)
            elif (exposure := self._service.exposures.get(request.program)) is None:
                problem = f"No program named {reprlib.repr(request.program)} is served here."
                raise RequestError("unknown_program", problem)
            elif isinstance(request, Watch):
                self._start_watch(number, began, exposure, request)
            elif type(request) is not Get or not self._get_warm(number, began, exposure, request):
                await self._start(number, began, exposure, request)
        except RequestError as error:
            if self._role is Role.STRANGER:
                raise _hello_first() from None
            self._fail(number, error)

    def _get_warm(self, number: int, began: float, exposure: Exposure, request: Get) -> bool:
        try:
            exposure.deployment.check_readable(request.id)
            standing = exposure.deployment.standing_in_memory(request.id)
            if standing is None:
                return False
            self._succeed(number, began, exposure.show_existing(standing))
        except Exception as error:
            self._fail(number, exposure.failure(error, request.id))
        return True

    async def _start(
        self, number: int, began: float, exposure: Exposure, request: Addressed
    ) -> None:
        operation = OPERATIONS[type(request)]
        if operation.needs_operator and self._role is not Role.OPERATOR:
            raise RequestError("forbidden", "This action needs the operator's token.")
        try:
            self._slots.acquire_nowait()  # Requests that start in one turn share their loads.
        except trio.WouldBlock:
            await self._slots.acquire()
        self._tasks.start_soon(self._perform, number, began, exposure, request, operation)

    async def _perform(
        self,
        number: int,
        began: float,
        exposure: Exposure,
        request: Addressed,
        operation: Operation[Any, Any],
    ) -> None:
        try:
            outcome = await operation.run(exposure, request)
            await self._outbox.wait_for_room()
            self._succeed(number, began, operation.show(exposure, outcome))
        except Exception as error:
            self._fail(number, exposure.failure(error, getattr(request, "id", None)))
        finally:
            self._slots.release()

    def _start_watch(self, number: int, began: float, exposure: Exposure, request: Watch) -> None:
        id = exposure.check_id(request.id)
        if number in self._watches:
            raise exposure.bad_request(f"request {number} is already a watch. Use another number")
        if len(self._watches) >= self._service.max_watches:
            problem = f"The connection has {len(self._watches):,} watches (max_watches). End one."
            raise RequestError("too_many_watches", problem)
        scope = self._watches[number] = trio.CancelScope()
        self._tasks.start_soon(self._watch, number, began, exposure, id, scope)

    async def _watch(
        self, number: int, began: float, exposure: Exposure, id: str, scope: trio.CancelScope
    ) -> None:
        reply: Callable[[object], None] = partial(self._succeed, number, began)
        try:
            with scope:
                async for standing in exposure.deployment.watch(id):
                    await self._outbox.wait_for_room()
                    if scope.cancel_called:  # Nothing may follow the answer to an unwatch.
                        return
                    reply(exposure.show(standing))
                    reply = partial(self._send_result, number)
        except Exception as error:
            if not scope.cancel_called:
                del self._watches[number]
                self._fail(number, exposure.failure(error, id))

    def _send_result(self, number: int, result: object) -> None:
        json = to_json(result)
        if len(json) > MAX_REPLY_BYTES - OVERHEAD_BYTES:
            raise too_large()
        self._outbox.put(frame(RESULT, number, json))

    def _succeed(self, number: int, began: float, result: object) -> None:
        self._send_result(number, result)
        self._tally.succeeded(began)

    def _fail(self, number: int, error: RequestError) -> None:
        self._outbox.put(request_failure(number, error))
        self._tally.failed()


async def report(stream: trio.abc.Stream, fatal: DisconnectedError) -> None:
    """Closing with bytes unread resets a connection, which can destroy the report. So read on."""
    with trio.move_on_after(_LINGER_SECONDS):
        await stream.send_all(server_failure(fatal))
        if isinstance(stream, trio.abc.HalfCloseableStream):
            await stream.send_eof()
        async for _ in stream:
            pass


def _hello_first() -> DisconnectedError:
    return refused_token("This server needs a token, in a hello before any other request.")
