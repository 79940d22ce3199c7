"""What a client raises. The server raises the same, to have a failure reported."""

from .._errors import NotFound, WowError


class QueryError(WowError):
    """A call failed. ``error`` is a code for programs, and ``message`` is for people."""

    def __init__(self, error: str, message: str) -> None:
        super().__init__(error, message)
        self.error = error
        self.message = message

    def __str__(self) -> str:
        return self.message


class RequestError(QueryError):
    """One request failed. The connection and its other requests go on."""


class UnknownKey(RequestError, NotFound):
    """Nothing is stored under this id."""


class DisconnectedError(QueryError):
    """The connection could not be made, was refused or broke. The next call makes a new one."""
