"""Resident threads for blocking calls, which end with the runtime.

`trio.to_thread` would do but for three things: its threads outlive their callers, it cannot serve
many callers with one call, and a mock clock jumps while it works.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Final, Generic, TypeVar, cast

import msgspec
import outcome
import trio
from trio.lowlevel import Abort, RaiseCancelT, Task, reschedule

from .._errors import ClosedError

K = TypeVar("K")
T = TypeVar("T")

_GIVE_WAY_SECONDS: Final = 0.00005
_IDLE_SECONDS: Final = 1.0
_CLOSED: Final = "The runtime is closed. Use its handles inside its `async with`."


class Job(msgspec.Struct, Generic[T]):
    function: Callable[[list[Any]], Sequence[T]]
    item: Any
    afterwards: Callable[[], None] | None = None
    waiter: Task | None = None
    early_result: "outcome.Outcome[T] | None" = None  # if it came before anybody waited
    is_abandoned: bool = False

    def abandon(self, _: RaiseCancelT) -> Abort:
        self.waiter, self.is_abandoned = None, True
        return Abort.SUCCEEDED


class Threads:
    """Up to `count` threads that share one queue. With `inline`, calls are made on the spot."""

    def __init__(self, name: str, *, inline: bool, count: int = 1, batch: int = 1) -> None:
        self._name = name
        self._inline = inline
        self._count = count
        self._batch = batch
        self._token = trio.lowlevel.current_trio_token()
        self._jobs: SimpleQueue[Job[Any] | None] = SimpleQueue()
        self._threads: dict[threading.Thread, trio.Event] = {}
        self._closed = False
        self._closing = threading.Lock()  # so that no job gets in line behind the end
        self._once_idle: Callable[[], None] | None = None
        self._taken = threading.Lock()  # released whenever a thread takes a job

    async def run(self, call: Callable[[], T]) -> T:
        """If cancelled, return at once, and leave the call to finish unheard."""
        return await self.batched(_call_each, call)

    async def batched(self, function: Callable[[list[K]], Sequence[T]], item: K) -> T:
        """`function([item])[0]`, in one call with other tasks' items for the same function."""
        if self._inline:
            await trio.lowlevel.checkpoint()
            self._check_open()
            return function([item])[0]
        self._check_open()
        job = Job(function, item, waiter=trio.lowlevel.current_task())
        self._submit(job)
        return cast(T, await trio.lowlevel.wait_task_rescheduled(job.abandon))

    async def finish(self, call: Callable[[], T]) -> T:
        """Wait for the call even if cancelled."""
        return await self.wait(self.begin(call))

    def begin(self, call: Callable[[], T], afterwards: Callable[[], None] | None = None) -> Job[T]:
        """Put a call in line, which a running call may do too. The job must then be waited for.

        `afterwards` follows it, and is called once more when the thread has been idle for a second.
        """
        job: Job[T] = Job(_call_each, call, afterwards)
        if not self._inline:
            with self._closing:
                if self._closed:
                    job.early_result = outcome.Error(ClosedError(_CLOSED))
                else:
                    self._submit(job)
        return job

    async def wait(
        self,
        job: Job[T],
        *,
        loop_is_busy: bool = False,
        on_cancel: Callable[[], None] | None = None,
    ) -> T:
        """Wait for a job's call even if cancelled, but not for what follows it."""
        if self._inline:
            self._check_open()
            job.early_result = outcome.capture(job.item)
            if job.afterwards is not None:
                job.afterwards()
        if job.early_result is not None:
            await trio.lowlevel.cancel_shielded_checkpoint()
            return job.early_result.unwrap()

        def go_on_waiting(_: RaiseCancelT) -> Abort:
            if on_cancel is not None:
                on_cancel()
            return Abort.FAILED

        job.waiter = trio.lowlevel.current_task()
        if loop_is_busy:
            self._give_way()
        return cast(T, await trio.lowlevel.wait_task_rescheduled(go_on_waiting))

    async def aclose(self) -> None:
        """Finish the calls already made, and end the threads, even if cancelled."""
        with self._closing:
            self._closed = True
            self._jobs.put(None)
        with trio.CancelScope(shield=True):
            for thread, ending in self._threads.items():
                await ending.wait()
                thread.join()

    def _give_way(self) -> None:
        """If a call is waiting to start, let go of the GIL for a moment so that it can.

        A busy event loop would keep the GIL for milliseconds, and the disk would idle meanwhile.
        """
        if not self._jobs.empty():
            self._taken.acquire(blocking=False)
            self._taken.acquire(timeout=_GIVE_WAY_SECONDS)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(_CLOSED)

    def _submit(self, job: Job[Any]) -> None:
        if len(self._threads) < self._count:
            ending = trio.Event()
            thread = threading.Thread(
                target=self._serve, args=(ending,), name=f"wow {self._name}", daemon=True
            )
            thread.start()
            self._threads[thread] = ending
        self._jobs.put(job)

    def _serve(self, ending: trio.Event) -> None:
        while jobs := self._take():
            with suppress(RuntimeError):
                self._taken.release()
            results = _perform([job for job in jobs if not job.is_abandoned])
            self._token.run_sync_soon(_deliver, results)
            for job in jobs:
                if job.afterwards is not None:
                    job.afterwards()
                    self._once_idle = job.afterwards
            del jobs, job, results
        self._token.run_sync_soon(ending.set)

    def _take(self) -> list[Job[Any]]:
        jobs: list[Job[Any]] = []
        with suppress(Empty):
            while len(jobs) < self._batch:
                job = self._jobs.get_nowait() if jobs else self._wait_for_job()
                if job is None:
                    self._jobs.put(None)  # for the next thread, or this one's next turn
                    break
                jobs.append(job)
        return jobs

    def _wait_for_job(self) -> Job[Any] | None:
        if self._once_idle is not None:
            with suppress(Empty):
                return self._jobs.get(timeout=_IDLE_SECONDS)
            self._once_idle()
            self._once_idle = None
        return self._jobs.get()


def _call_each(calls: list[Callable[[], T]]) -> list[T]:
    return [call() for call in calls]


def for_each(function: Callable[[list[K]], Sequence[T]], items: list[K]) -> list[T | BaseException]:
    """`function(items)`, except that one item's damage fails no other: its result is the error."""
    try:
        return list(function(items))
    except BaseException as error:
        if len(items) == 1:
            return [error]
    return [result for item in items for result in for_each(function, [item])]


def _perform(jobs: list[Job[Any]]) -> list[tuple[Job[Any], object]]:
    groups: dict[object, list[Job[Any]]] = {}
    for job in jobs:
        groups.setdefault(job.function, []).append(job)
    results: list[tuple[Job[Any], object]] = []
    for group in groups.values():
        results += zip(group, for_each(group[0].function, [job.item for job in group]), strict=True)
    return results


def _deliver(results: list[tuple[Job[Any], object]]) -> None:
    for job, result in results:
        sent = outcome.Error(result) if isinstance(result, BaseException) else outcome.Value(result)
        if job.waiter is None:
            job.early_result = sent
        else:
            reschedule(job.waiter, sent)
