"""A consumer that the runtime runs, in a task that outlasts its failures."""

import logging
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Protocol

import attrs
import trio

from ..._limits import check_count, check_seconds
from ..backoff import delay
from .reader import Reader

if TYPE_CHECKING:
    from ..kernel import Kernel

logger = logging.getLogger("wow")


@attrs.frozen(kw_only=True)
class Retry:
    """What a consumer does about a record that fails.

    Args:
        attempts: Tries after which the record's id is parked. May be `math.inf`.
        backoff: Seconds to wait after the first failure. It doubles with each one.
        max_backoff: The longest wait.
        time_limit: Seconds after which a try is cancelled, and counts as failed.
        max_parked: With this many ids parked, the next is retried until it succeeds.
    """

    attempts: int | float = 5
    backoff: float = 0.1
    max_backoff: float = 60
    time_limit: float = 300
    max_parked: int = 10_000

    def __attrs_post_init__(self) -> None:
        check_count("attempts", self.attempts, unbounded=True)
        check_count("max_parked", self.max_parked, least=0)
        for name in ("backoff", "max_backoff", "time_limit"):
            check_seconds(name, getattr(self, name), zero=False)


class Follower(Protocol):
    reader: Reader

    async def take_turn(self) -> None:
        """Wait for something to do, and do it. After a failure, the next turn tries again."""


class Subscription:
    """A consumer that is running. It stops with the runtime, or by `stop`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.error: Exception | None = None
        """Why the whole consumer is held up, while it is. A parked id does not count."""
        self._scope = trio.CancelScope()
        self._stopped = trio.Event()

    def __repr__(self) -> str:
        return f"<wow.{type(self).__name__} {self.name!r}>"

    async def stop(self) -> None:
        """Cancel it, and wait until it has ended. What it had not committed comes again."""
        self._scope.cancel()
        await self._stopped.wait()

    async def _start(
        self, kernel: "Kernel", opening: AbstractAsyncContextManager[Follower], retry: Retry
    ) -> None:
        async def run(task_status: trio.TaskStatus[None]) -> None:
            try:
                with self._scope:
                    async with opening as follower:
                        task_status.started()
                        await self._follow(follower, retry)
            finally:
                self._stopped.set()

        if not kernel.is_open:
            raise kernel.why_closed(f"consumer {self.name!r}")
        await kernel.services.start(run, name=f"wow consumer {self.name!r}")

    async def _follow(self, follower: Follower, retry: Retry) -> None:
        reader, failures = follower.reader, 0
        while reader.kernel.is_open and reader.is_open:
            try:
                await follower.take_turn()
                failures, self.error = 0, None
            except Exception as error:
                failures, self.error = failures + 1, error
                if not reader.is_open:
                    logger.error("%s has stopped. See its `error`.", reader)
                elif reader.kernel.is_open:
                    # The exception's text may hold a payload, so it is not logged.
                    problem = "%s is held up by %s, and will try again. See its `error`."
                    logger.error(problem, reader, type(error).__name__)
                    await trio.sleep(delay(retry, failures))
