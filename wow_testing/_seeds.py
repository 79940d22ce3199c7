"""What the pytest plugin tells `simulate`."""

from contextvars import ContextVar
from typing import Final, NamedTuple


class Choice(NamedTuple):
    test: str | None = None
    seeds: range | None = None  # in place of the test's own


CHOICE: Final[ContextVar[Choice]] = ContextVar("wow_seeds")
