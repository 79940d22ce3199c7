"""The Trio tasks that run asyncio's calls.

A task and a cancel scope would cost a call as much as its whole step does. So a task that has
finished one call waits for the next, in the same scope, until that scope has been cancelled.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any, Final

import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from .._errors import ClosedError
from .._runtime.bell import WOKEN
from ._callbacks import Job

_MAX_IDLE: Final = 1024


class Call:
    """Its outcome is written on the Trio thread, and read on asyncio's once it is `done`."""

    __slots__ = ("done", "error", "on_done", "scope", "value", "waiter", "was_cancelled")

    def __init__(self) -> None:
        self.scope: trio.CancelScope | None = None  # while it runs
        self.value: Any = None
        self.error: BaseException | None = None
        self.was_cancelled = False
        self.done = False
        self.waiter: asyncio.Future[None] | None = None
        self.on_done: Callable[[], None] | None = None

    def cancel(self) -> None:
        """For the Trio thread."""
        if self.scope is not None:
            self.scope.cancel()

    def finish(self) -> None:
        """For asyncio's."""
        self.done = True
        if self.waiter is not None and not self.waiter.done():
            self.waiter.set_result(None)
        if self.on_done is not None:
            self.on_done()


class Workers:
    """For the Trio thread. `post` sends a callback to asyncio's."""

    def __init__(self, nursery: trio.Nursery, post: Callable[[Callable[[], None]], None]) -> None:
        self._nursery = nursery
        self._post = post
        self._idle: dict[Task, trio.CancelScope] = {}
        self._jobs: dict[trio.CancelScope, tuple[Call, Job]] = {}  # by the scope of their task
        self._no_context = Context()  # so that an idle task keeps nothing of a caller's alive

    def start(self, call: Call, job: Job, context: Context) -> None:
        if self._idle:
            task, scope = self._idle.popitem()
            task.context = context
            reschedule(task, WOKEN)
        else:
            scope = trio.CancelScope()
            context.run(self._nursery.start_soon, self._work, scope)
        call.scope, self._jobs[scope] = scope, (call, job)

    def stop(self) -> None:
        self._nursery.cancel_scope.cancel()

    async def _work(self, scope: trio.CancelScope) -> None:
        task = current_task()
        error: BaseException | None = None

        def abort(_: object) -> Abort:
            del self._idle[task]
            return Abort.SUCCEEDED

        try:
            with scope:
                while True:
                    await self._run(scope)
                    if scope.cancel_called or len(self._idle) >= _MAX_IDLE:
                        return
                    task.context, self._idle[task] = self._no_context, scope
                    await wait_task_rescheduled(abort)
        except trio.Cancelled:
            error = closed()
        except BaseException as unusual:
            error = unusual
        if scope in self._jobs:
            call, _ = self._jobs[scope]
            call.error, call.was_cancelled = error, scope.cancelled_caught
            self._end(scope, call)

    async def _run(self, scope: trio.CancelScope) -> None:
        call, job = self._jobs[scope]
        try:
            call.value = await job()
        except Exception as error:
            call.error = error
        self._end(scope, call)

    def _end(self, scope: trio.CancelScope, call: Call) -> None:
        del self._jobs[scope]
        call.scope = None
        self._post(call.finish)


def closed() -> ClosedError:
    return ClosedError("the runtime is closed. Use it inside `async with wow.aio.open_runtime()`.")
