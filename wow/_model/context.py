"""What a program is told about the message in hand."""

from datetime import datetime

import msgspec


class Context(msgspec.Struct, frozen=True, gc=False):
    """The circumstances of one step. Take the time from here, never from the system's clock."""

    id: str
    now: datetime
    """In UTC, from the runtime's clock. Steps that are taken in a row share one reading."""
    request_id: str | None = None
    sender: str | None = None
    """What the caller passed, or ``"program/id"`` for a `Send`."""
    correlation_id: str | None = None
    """Shared by all that follows from one request. By default, that request's id."""
    causation_id: str | None = None
    """The step that caused this one, as ``"program/id/version"``. None for a caller's message."""
    traceparent: str | None = None
    """The step's OpenTelemetry span, in W3C form, if the runtime has ``otel`` on."""
