"""The date and time: the wall clock's, unless Trio runs on a mock clock."""

import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Final

import attrs
import trio

# The date at which a mock clock reads zero. It belongs to the run, so all of its runtimes agree.
MOCK_ORIGIN: Final = trio.lowlevel.RunVar("wow_origin", default=datetime(2025, 1, 1, tzinfo=UTC))

# Trio's clock does not notice the wall clock being set, or the machine sleeping.
_WALL_CLOCK_CHECK_SECONDS: Final = 1.0


@attrs.frozen
class Clock:
    now: Callable[[], datetime]
    seconds: Callable[[], float]  # `now`, since the epoch
    is_mock: bool

    def deadline(self, at: datetime) -> float:
        """The time on Trio's clock at which to look again whether `at` has come."""
        delay = (at - self.now()).total_seconds()
        if not self.is_mock:
            delay = min(delay, _WALL_CLOCK_CHECK_SECONDS)
        return trio.current_time() + delay


def current_clock() -> Clock:
    mock = trio.lowlevel.current_clock()
    # Importing `trio.testing` would import pytest. Whoever made a mock clock has done so already.
    testing = sys.modules.get("trio.testing")
    if testing is None or not isinstance(mock, testing.MockClock):
        return Clock(partial(datetime.now, UTC), time.time, is_mock=False)

    def now() -> datetime:
        return MOCK_ORIGIN.get() + timedelta(seconds=mock.current_time())

    return Clock(now, lambda: now().timestamp(), is_mock=True)
