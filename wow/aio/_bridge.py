"""A Trio thread beside an asyncio loop, and calls that cross between them.

Neither side abandons a call. A cancellation is sent across, and the caller waits to hear whether
it took effect, which is what lets "cancelled" go on meaning "it never happened".
"""

import asyncio
import concurrent.futures
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any

import trio

from .._runtime.bell import Bell
from ._callbacks import RUN_ON_HOST, Job, perform
from ._workers import Call, Workers, closed


class Mailbox:
    """Callbacks for the other thread, which is woken once for all that have gathered."""

    def __init__(self, wake: Callable[[], object]) -> None:
        self._wake = wake
        self._callbacks: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._woken = False

    def post(self, callback: Callable[..., object], *args: object) -> None:
        self._callbacks.append((callback, args))
        if not self._woken:
            self._woken = True
            self._wake()

    def deliver(self) -> None:
        self._woken = False
        for _ in range(len(self._callbacks)):
            callback, args = self._callbacks.popleft()
            callback(*args)


class Bridge:
    """It is made on the Trio thread, which awaits `run_on_loop` and `keep_waking_asyncio`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, nursery: trio.Nursery) -> None:
        self._loop = loop
        self._token = trio.lowlevel.current_trio_token()
        self._closed = False
        self._owed_a_cancellation: set[asyncio.Task[Any]] = set()
        self._has_mail = Bell()
        # Each side wakes the other after its own ready tasks have run, so that their calls cross
        # together, and are committed together.
        self.to_trio = Mailbox(partial(loop.call_soon, self._wake_trio))
        self.to_asyncio = Mailbox(self._has_mail.ring)
        self._workers = Workers(nursery, self.to_asyncio.post)

    def start(self, job: Job) -> Call:
        """Start a job on the Trio thread, in a copy of the caller's context."""
        self._check_caller()
        call = Call()
        self.to_trio.post(self._workers.start, call, job, copy_context())
        return call

    def call(self, job: Job) -> Awaitable[Any]:
        """Await it at once. It is no coroutine itself, which spares every call a frame."""
        if self._owed_a_cancellation and asyncio.current_task() in self._owed_a_cancellation:
            return self._call_after_cancellation(job)
        return self.result(self.start(job))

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
                self.tell(call.cancel)
        if cancellation is not None:
            if call.was_cancelled:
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
        self.tell(self._workers.stop)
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

    async def keep_waking_asyncio(self) -> None:
        while True:
            await self._has_mail.wait()
            self._loop.call_soon_threadsafe(self.to_asyncio.deliver)

    async def _call_after_cancellation(self, job: Job) -> Any:
        await asyncio.sleep(0)  # or a task that sends in a loop could outrun it for ever
        return await self.result(self.start(job))

    def _wake_trio(self) -> None:
        with suppress(trio.RunFinishedError):  # An earlier delivery took the request to stop.
            self._token.run_sync_soon(self.to_trio.deliver)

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
            raise closed()
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError(
                "this runtime belongs to another event loop. Use it on the loop that opened it."
            )


@asynccontextmanager
async def open_bridge() -> AsyncIterator[Bridge]:
    loop = asyncio.get_running_loop()
    started: concurrent.futures.Future[Bridge] = concurrent.futures.Future()
    life = Call()

    async def serve() -> None:
        async with trio.open_nursery() as waker:  # A job that is being cancelled still needs it.
            async with trio.open_nursery() as workers:
                bridge = Bridge(loop, workers)
                RUN_ON_HOST.set(bridge.run_on_loop)
                waker.start_soon(bridge.keep_waking_asyncio)
                started.set_result(bridge)
                await trio.sleep_forever()
            waker.cancel_scope.cancel()

    def run() -> None:
        try:
            trio.run(serve)
        except BaseException as error:
            life.error = error
        if started.done():
            loop.call_soon_threadsafe(started.result().to_asyncio.deliver)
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
