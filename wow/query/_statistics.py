"""What each end counts."""

import attrs
import trio


@attrs.frozen
class Statistics:
    """Counts since a server or a client was opened. They are all 0 if it keeps none.

    A watch is one request, which succeeds with its first value. A request that is still under way,
    or was cancelled, is neither a success nor a failure.
    """

    connections: int
    open_connections: int
    requests: int
    successes: int
    failures: int
    success_seconds: float
    """The durations of all the successes, added up."""
    longest_success_seconds: float


class Tally:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._connections = self._open_connections = 0
        self._requests = self._successes = self._failures = 0
        self._seconds = self._longest_seconds = 0.0

    def connected(self) -> None:
        if self._enabled:
            self._connections += 1
            self._open_connections += 1

    def disconnected(self) -> None:
        if self._enabled:
            self._open_connections -= 1

    def requested(self) -> float:
        """Gives the time to pass to `succeeded`."""
        if not self._enabled:
            return 0.0
        self._requests += 1
        return trio.current_time()

    def succeeded(self, began: float) -> None:
        if self._enabled:
            seconds = trio.current_time() - began
            self._successes += 1
            self._seconds += seconds
            if seconds > self._longest_seconds:
                self._longest_seconds = seconds

    def failed(self) -> None:
        if self._enabled:
            self._failures += 1

    def statistics(self) -> Statistics:
        return Statistics(
            self._connections,
            self._open_connections,
            self._requests,
            self._successes,
            self._failures,
            self._seconds,
            self._longest_seconds,
        )
