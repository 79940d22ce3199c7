"""Noticing a `when` with no `then`, which would pass whatever the program did."""

import warnings
import weakref
from contextvars import ContextVar
from typing import Final

# The pytest plugin sets this for the length of each test.
OWED: Final[ContextVar[list["OwedCheck"]]] = ContextVar("wow_owed_checks")


class OwedCheck:
    """Until it is paid, it fails the test that made it. Outside pytest, it warns when dropped."""

    def __init__(self, case: str) -> None:
        self.complaint = f"{case}: the outcome was never checked. Follow when() with a then."
        self._warning = weakref.finalize(self, warnings.warn, self.complaint, RuntimeWarning)
        OWED.get([]).append(self)

    def pay(self) -> bool:
        """Whether it was still owed."""
        return self._warning.detach() is not None
