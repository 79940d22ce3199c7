"""Setting the date, and waiting for a runtime to settle."""

from datetime import UTC, datetime, timedelta
from typing import Final

import trio
import trio.testing

from wow import Runtime
from wow._runtime.clock import MOCK_ORIGIN, current_clock
from wow._runtime.threads import Threads

START: Final = datetime(2025, 1, 1, tzinfo=UTC)  # as on a mock clock

_STORE_CALLS: Final = (Threads.batched.__code__, Threads.wait.__code__)
_POLL_SECONDS: Final = 0.001


def in_utc(at: datetime) -> datetime:
    if not isinstance(at, datetime):
        raise TypeError(f"a date must be a datetime, got {at!r}")
    if at.utcoffset() is None:
        raise ValueError(f"{at} has no time zone. Give it one, such as tzinfo=datetime.UTC")
    return at.astimezone(UTC)


def set_date(at: datetime) -> None:
    """Make ``at`` the present for every runtime of this Trio run, which must be on a mock clock.

    A later date makes the clock jump, so timers and timeouts on the way expire.
    """
    at, clock = in_utc(at), trio.lowlevel.current_clock()
    if not isinstance(clock, trio.testing.MockClock):
        raise RuntimeError(
            "set_date needs a mock clock. Add autojump_clock or mock_clock to the test's arguments."
        )
    # An open runtime sleeps until a time on Trio's clock. If the calendar alone went forward it
    # would oversleep. When the calendar goes back, it wakes early and sleeps again.
    clock.jump(max(0.0, (at - current_clock().now()).total_seconds()))
    MOCK_ORIGIN.set(at - timedelta(seconds=clock.current_time()))


async def settle(runtime: Runtime) -> None:
    """Wait until every task is blocked, and none is waiting for the store.

    Due timers have then fired, and operations have reported unless their runners are waiting for
    time to pass or for something outside. A mock clock does not move.
    """
    kernel = runtime._kernel
    # The waker's deadline is a float, and can fall just after a timer that is already due.
    for deployment in kernel.deployments.values():
        kernel.waker.arm(deployment)
    await trio.testing.wait_all_tasks_blocked()
    root = trio.lowlevel.current_root_task()
    assert root is not None
    while not kernel.clock.is_mock and _waits_for_a_store(root):
        await trio.sleep(_POLL_SECONDS)
        await trio.testing.wait_all_tasks_blocked()


def _waits_for_a_store(task: trio.lowlevel.Task) -> bool:
    return any(frame.f_code in _STORE_CALLS for frame, _ in task.iter_await_frames()) or any(
        _waits_for_a_store(child) for it in task.child_nurseries for child in it.child_tasks
    )
