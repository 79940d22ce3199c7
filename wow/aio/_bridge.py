"""A Trio thread beside an asyncio loop, and calls that cross between them.

Neither side abandons a call. A cancellation is sent across, and the caller waits to hear whether
it took effect, which is what lets "cancelled" go on meaning "it never happened".
"""

import asyncio
import concurrent.futures
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from typing import Any

import trio

from .._errors import ClosedError
from ._callbacks import RUN_ON_LOOP, Job, perform


class Mailbox:
    """Callbacks for the other thread, which is woken once for all that have gathered."""

    def __init__(self, wake: Callable[[Callable[[], None]], object]) -> None:
        self._wake = wake
        self._callbacks: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._woken = False

    def post(self, callback: Callable[..., object], *args: object) -> None:
        self._callbacks.append((callback, args))
        if not self._woken:
            self._woken = True
            self._wake(self._deliver)

    def _deliver(self) -> None:
        self._woken = False
        for _ in range(len(self._callbacks)):
            callback, args = self._callbacks.popleft()
            callback(*args)


class Call:
    """A job on the Trio thread, as asyncio sees it."""

    __slots__ = ("done", "error", "on_done", "scope", "value", "waiter")

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self.value: Any = None
        self.error: BaseException | None = None
        self.done = False
        self.waiter: asyncio.Future[None] | None = None
        self.on_done: Callable[[], None] | None = None

    def finish(self) -> None:
        self.done = True
        if self.waiter is not None and not self.waiter.done():
            self.waiter.set_result(None)
        if self.on_done is not None:
            self.on_done()


class Bridge:
    """`run_on_loop` and what it starts are for the Trio thread; the rest is for asyncio's."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, token: trio.lowlevel.TrioToken, nursery: trio.Nursery
    ) -> None:
        self._loop = loop
        self._token = token
        self._nursery = nursery
        self._closed = False
        self._owed_a_cancellation: set[asyncio.Task[Any]] = set()
        # Each side wakes the other after its own ready tasks have run, so that their calls cross
        # together, and are committed together.
        self.to_trio = Mailbox(lambda deliver: loop.call_soon(self._wake_trio, deliver))
        self.to_asyncio = Mailbox(
            lambda deliver: token.run_sync_soon(loop.call_soon_threadsafe, deliver)
        )

    def start(self, job: Job) -> Call:
        """Start a Trio task, in a copy of the caller's context."""
        self._check_caller()
        call = Call()
        self.to_trio.post(copy_context().run, self._nursery.start_soon, self._run, call, job)
        return call

    async def call(self, job: Job) -> Any:
        if self._owed_a_cancellation and asyncio.current_task() in self._owed_a_cancellation:
            await asyncio.sleep(0)  # or a task that sends in a loop could outrun it for ever
        return await self.result(self.start(job))

    def call_sync(self, function: Callable[[], Any]) -> Any:
        """Block for one turn of the Trio thread, which itself never blocks on the loop."""
        self._check_caller()
        return trio.from_thread.run_sync(function, trio_token=self._token)

    def tell(self, callback: Callable[[], object]) -> None:
        """Run a callback on the Trio thread, unless that is stopping anyway."""
        if not self._closed:
            self.to_trio.post(callback)

    async def result(self, call: Call) -> Any:
        """Wait for the call to end. A cancellation that it outran arrives at the next await."""
        task = asyncio.current_task()
        assert task is not None
        earlier_requests = task.cancelling()
        cancellation = None
        while not call.done:
            call.waiter = self._loop.create_future()
            try:
                await call.waiter
            except asyncio.CancelledError as error:
                cancellation = error
                earlier_requests = min(earlier_requests, task.cancelling() - 1)
                self.tell(call.scope.cancel)
        if cancellation is not None:
            if call.scope.cancelled_caught:
                raise cancellation
            self._owed_a_cancellation.add(task)
            self._loop.call_soon(self._cancel_again, task, earlier_requests, cancellation.args[:1])
        if call.error is None:
            return call.value
        try:
            raise call.error
        finally:
            call.error = None  # Its traceback holds this frame, which holds the call.

    def close(self) -> None:
        self.tell(self._nursery.cancel_scope.cancel)
        self._closed = True

    async def run_on_loop(self, job: Job) -> Any:
        """Run an asyncio task, in a copy of the caller's context, and wait for it to end."""
        context, ended = copy_context(), trio.Event()
        task: asyncio.Task[Any]

        def start() -> None:
            nonlocal task
            task = self._loop.create_task(perform(job), context=context)
            task.add_done_callback(lambda _: self.to_trio.post(ended.set))

        self.to_asyncio.post(start)
        try:
            await ended.wait()
        except trio.Cancelled:
            self.to_asyncio.post(lambda: task.cancel())
            with trio.CancelScope(shield=True):
                await ended.wait()
        return task.result()

    async def _run(self, call: Call, job: Job) -> None:
        RUN_ON_LOOP.set(self.run_on_loop)
        try:
            with call.scope:
                call.value = await job()
        except trio.Cancelled:
            call.error = _closed()
        except BaseException as error:
            call.error = error
        self.to_asyncio.post(call.finish)

    def _wake_trio(self, deliver: Callable[[], None]) -> None:
        with suppress(trio.RunFinishedError):  # An earlier delivery took the request to stop.
            self._token.run_sync_soon(deliver)

    def _cancel_again(
        self, task: asyncio.Task[Any], earlier_requests: int, message: tuple[object, ...]
    ) -> None:
        # This waits until the task has suspended, because a timeout that it left meanwhile has
        # taken its request back. Before Python 3.13, `uncancel` would not undo a `cancel`.
        self._owed_a_cancellation.discard(task)
        if not task.done() and task.cancelling() > earlier_requests:
            task.uncancel()
            task.cancel(*message)

    def _check_caller(self) -> None:
        if self._closed:
            raise _closed()
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError(
                "this runtime belongs to another event loop. Use it on the loop that opened it."
            )


def _closed() -> ClosedError:
    return ClosedError("the runtime is closed. Use it inside `async with wow.aio.open_runtime()`.")


@asynccontextmanager
async def open_bridge() -> AsyncIterator[Bridge]:
    loop = asyncio.get_running_loop()
    started: concurrent.futures.Future[Bridge] = concurrent.futures.Future()
    life = Call()

    async def serve() -> None:
        async with trio.open_nursery() as nursery:
            started.set_result(Bridge(loop, trio.lowlevel.current_trio_token(), nursery))
            await trio.sleep_forever()

    def run() -> None:
        try:
            trio.run(serve)
        except BaseException as error:
            life.error = error
        if started.done():
            loop.call_soon_threadsafe(life.finish)
        else:
            started.set_exception(life.error)

    # A daemon, so that a loop that is stopped without leaving the block cannot hang the process.
    thread = threading.Thread(target=run, name="wow-trio", daemon=True)
    thread.start()
    bridge = started.result()
    try:
        yield bridge
    finally:
        bridge.close()
        try:
            await bridge.result(life)
        finally:
            thread.join()
