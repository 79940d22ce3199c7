"""How long to wait before trying again what has failed."""

from typing import Final, Protocol

_CENTURY_SECONDS: Final = 100 * 365 * 24 * 60 * 60  # so that the end of a wait is still a date


class Backoff(Protocol):
    @property
    def backoff(self) -> float: ...
    @property
    def max_backoff(self) -> float: ...


def delay(policy: Backoff, failures: int) -> float:
    """In seconds. It doubles with each failure."""
    doubled = policy.backoff * 2.0 ** min(failures - 1, 64)
    return min(doubled, policy.max_backoff, _CENTURY_SECONDS)
