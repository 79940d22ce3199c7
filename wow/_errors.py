"""Everything that wow raises. Outcomes are named bare and faults end in Error, as in Trio."""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType


class WowError(Exception):
    """The base of everything that wow raises."""


class Rejected(WowError):
    """Raised by a program to refuse a message, and by ``send`` to report it.

    The details are stored with the request's receipt, so they must be values that wow can store.
    Only they and the reason are kept: a subclass reaches the caller as a plain ``Rejected``.
    """

    reason: str
    details: Mapping[str, object]

    def __init__(self, reason: str, **details: object) -> None:
        super().__init__(reason)
        self.reason = reason
        self.details = MappingProxyType(details)

    def __repr__(self) -> str:
        details = "".join(f", {name}={value!r}" for name, value in self.details.items())
        return f"{type(self).__name__}({self.reason!r}{details})"

    def __reduce__(self) -> tuple[object, ...]:
        return partial(type(self), self.reason, **self.details), ()


class NotFound(WowError):
    """Nothing is stored under this id, or not at the version or time asked for."""


class AlreadyExists(WowError):
    """The message creates, and another request has already created this id."""


class VersionConflict(WowError):
    """The aggregate was not at ``expected_version``. Nothing was stored."""


class Busy(WowError):
    """The message was not taken, because its lane or the runtime is full."""


class Withdrawn(WowError):
    """The message waited past ``within`` or the drain. It had no effect and never will."""


class Suspended(WowError):
    """A defect has stopped this id until an operator resumes it."""


class OutcomeUnknown(WowError):
    """The message may or may not have applied. Retry it with the same request id."""


class RequestReusedError(WowError):
    """This request id was already used for a different message."""


class InvalidValueError(WowError, ValueError):
    """A value could not be stored and read back unchanged, or is past a limit."""


class DefectError(WowError):
    """The program raised, or broke a rule of work. Its exception is the ``__cause__``."""


class DefinitionError(WowError):
    """A program is defined in a way that wow cannot run, or that its stored data forbids."""


class ClosedError(WowError):
    """The runtime is closing or closed. The message had no effect."""


class StoreError(WowError):
    """The store could not be opened, read or written."""


class StoreLockedError(StoreError):
    """Another runtime has this store open."""


class CorruptStoreError(StoreError):
    """Stored data is damaged or missing."""
