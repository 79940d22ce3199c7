"""Store calls that take their time, as they do on threads, and that a crash cuts off."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn, TypeVar

import outcome
import trio

from wow import ClosedError, OutcomeUnknown, StoreError
from wow._runtime.threads import Job, Threads

from ..disk import Crash

if TYPE_CHECKING:
    from .process import Process

K = TypeVar("K")
T = TypeVar("T")


class _Died(OutcomeUnknown, ClosedError):
    """The runtime turns a `ClosedError` into `trio.Cancelled`. Only a shielded caller sees this."""


class SimulatedThreads(Threads):
    """Other tasks run before and after each call, so lanes decide ahead and reads go stale."""

    def __init__(
        self, process: "Process", name: str, *, inline: bool, count: int = 1, batch: int = 1
    ) -> None:
        super().__init__(name, inline=inline)
        self._process = process

    async def batched(self, function: Callable[[list[K]], Sequence[T]], item: K) -> T:
        await trio.lowlevel.checkpoint()
        self._check_open()
        result = self._call(lambda: function([item])[0])
        await self._process.linger("after read")
        await trio.lowlevel.checkpoint_if_cancelled()
        return self._unwrap(result)

    async def wait(
        self,
        job: Job[T],
        *,
        loop_is_busy: bool = False,
        on_cancel: Callable[[], None] | None = None,
    ) -> T:
        self._check_open()
        process, is_commit = self._process, job.afterwards is not None
        if is_commit:
            await process.linger("before commit", shield=True)
        result: outcome.Outcome[T] = self._call(job.item)
        if isinstance(result, outcome.Error):
            if isinstance(result.error, StoreError | OutcomeUnknown):
                process.notice_store_failure()
        elif job.afterwards is not None:
            process.check_invariants()
            self._call(job.afterwards)
            await process.linger("after commit", shield=True)
        await trio.lowlevel.cancel_shielded_checkpoint()
        if process.is_dead and not is_commit:  # The committer has its group to dispose of first.
            await trio.lowlevel.checkpoint_if_cancelled()
        return self._unwrap(result)

    def _call(self, call: Callable[[], T]) -> outcome.Outcome[T]:
        return outcome.Error(Crash()) if self._process.is_dead else outcome.capture(call)

    def _unwrap(self, result: outcome.Outcome[T]) -> T:
        return _raise_died() if self._process.is_dead else result.unwrap()


def _raise_died() -> NoReturn:
    raise _Died("the simulated machine has crashed.")
