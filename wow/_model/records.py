"""Records: the stored form of an event, and the forms in which users get it back."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Generic, TypeVar
from zlib import crc32

import msgspec

from .._codec import Codec
from .context import Context

E = TypeVar("E", covariant=True)
T = TypeVar("T")


class Committed(msgspec.Struct, Generic[E], frozen=True, gc=False):
    """The answer to a command that was accepted."""

    version: int
    """The aggregate's count of events, these included."""
    events: tuple[E, ...]
    duplicate: bool = False
    """An earlier try of this request did the work."""


class Recorded(msgspec.Struct, Generic[E], frozen=True, gc=False):
    """An event, or a topic's value, as it was stored."""

    id: str
    version: int
    at: datetime
    event: E
    request_id: str | None = None
    sender: str | None = None
    correlation_id: str | None = None
    """Shared by all that follows from one request. None if this began it and had no request id."""
    causation_id: str | None = None
    """The step that caused this one, as ``"program/id/version"``. None for a caller's message."""
    traceparent: str | None = None
    """The step's OpenTelemetry span, in W3C form, if the runtime had ``otel`` on."""


class Envelope(msgspec.Struct, gc=False, array_like=True):
    id: str
    version: int
    at: datetime
    schema: int  # how many migrations the program had
    data: Any
    request_id: str | None
    # These four are left out if all are None, as they are for most commands.
    sender: str | None = None
    correlation_id: str | None = None  # None if it is the request id
    causation_id: str | None = None
    traceparent: str | None = None


class Payload(msgspec.Struct, gc=False, array_like=True):
    """As much of an envelope as a replay needs. The rest is skipped, not built."""

    id: msgspec.Raw
    version: int
    at: msgspec.Raw
    schema: int
    data: Any


class Address(msgspec.Struct, gc=False, array_like=True):
    """As much of an envelope as says whose it is."""

    id: str


_encode = msgspec.json.Encoder().encode
_addresses = msgspec.json.Decoder(list[Address])
_erasures = msgspec.json.Decoder(list[str])


def partition_of(id: str, partitions: int) -> int:
    return crc32(id.encode()) % partitions


def seal(ctx: Context, version: int, schema: int, plain: object) -> bytes:
    """An `Envelope`, from a tuple, which is faster to make."""
    fields = ctx.id, version, ctx.now, schema, plain, ctx.request_id
    correlation_id = None if ctx.correlation_id == ctx.request_id else ctx.correlation_id
    if ctx.sender or correlation_id or ctx.causation_id or ctx.traceparent:
        return _encode((*fields, ctx.sender, correlation_id, ctx.causation_id, ctx.traceparent))
    return _encode(fields)


def open_records(codec: Codec[T], bodies: Sequence[bytes]) -> list[Recorded[T]]:
    envelopes, events = codec.load_all(Envelope, _as_array(bodies))
    return [
        Recorded(
            it.id,
            it.version,
            it.at,
            event,
            it.request_id,
            it.sender,
            it.correlation_id or it.request_id,
            it.causation_id,
            it.traceparent,
        )
        for it, event in zip(envelopes, events, strict=True)
    ]


def open_events(codec: Codec[T], bodies: Sequence[bytes]) -> list[T]:
    return codec.load_all(Payload, _as_array(bodies))[1]


def open_ids(bodies: Sequence[bytes]) -> list[str]:
    return [it.id for it in _addresses.decode(_as_array(bodies))]


def open_erasures(bodies: Sequence[bytes]) -> list[str]:
    return _erasures.decode(_as_array(bodies))


def _as_array(bodies: Sequence[bytes]) -> bytes:
    return b"[%b]" % b",".join(bodies)
