"""What a client's calls give, and how it is read from a result's JSON."""

from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, Generic, TypeVar

import msgspec

from .._codec import Codec
from .._errors import WowError
from ._errors import RequestError
from ._frames import BAD_JSON
from ._link import Reply

T = TypeVar("T")
V = TypeVar("V", covariant=True)


class Versioned(msgspec.Struct, Generic[V], frozen=True):
    """An id's view, or its state if the program has none, as committed."""

    version: int
    value: V


class Match(msgspec.Struct, Generic[V], frozen=True):
    id: str
    version: int
    value: V


class Page(msgspec.Struct, Generic[V], frozen=True):
    matches: tuple[Match[V], ...]
    next: str | None
    """Pass it as ``after`` to go on. None if there is no more."""


class Many(msgspec.Struct):
    results: list[Versioned[Any]]


class Event(msgspec.Struct):
    version: int
    at: datetime
    event: Any


class Events(msgspec.Struct):
    version: int
    events: list[Event]


class Outcome(msgspec.Struct):
    outcome: Any


def read_reply(reply: Reply, shape: type[T]) -> T:
    if isinstance(reply, WowError):
        raise reply
    try:
        return msgspec.json.decode(reply, type=shape)
    except BAD_JSON as error:
        raise RequestError("bad_reply", f"The server's result is unreadable: {error}.") from None


_codec_of: Callable[[Any], Codec[Any]] = lru_cache(maxsize=256)(Codec)


def loader(as_type: object) -> Callable[[Any], Any]:
    return (lambda plain: plain) if as_type is None else _codec_of(as_type).from_public
