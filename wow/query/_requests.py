"""The JSON of each request, which the client writes and the server checks."""

import enum
from typing import Annotated, Any, Final, Literal, TypeAlias

import msgspec
from msgspec import UNSET

MAX_ITEMS: Final = 1000  # ids, events or matches in one request

Limit = Annotated[int, msgspec.Meta(ge=1, le=MAX_ITEMS)]


class Request(msgspec.Struct, tag_field="op", forbid_unknown_fields=True, gc=False):
    pass


class Hello(Request, tag="hello"):
    token: str | None = None
    operator_token: str | None = None


class Unwatch(Request, tag="unwatch"):
    request: int


class ProgramRequest(Request):
    program: str


class IdRequest(ProgramRequest):
    id: str


class Get(IdRequest, tag="get"):
    pass


class GetMany(ProgramRequest, tag="get_many"):
    ids: Annotated[list[str], msgspec.Meta(max_length=MAX_ITEMS)]


class History(IdRequest, tag="history"):
    after: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0
    limit: Limit = MAX_ITEMS


class Query(ProgramRequest, tag="query"):
    index: str
    # Index values, in the self-describing form. None is one of them, so absence is UNSET.
    equal: Any = UNSET
    at_least: Any = UNSET
    above: Any = UNSET
    at_most: Any = UNSET
    below: Any = UNSET
    starts_with: Any = UNSET
    descending: bool = False
    limit: Limit = 100
    after: str | None = None


class Watch(IdRequest, tag="watch"):
    pass


class Resume(IdRequest, tag="resume"):
    pass


class Discard(IdRequest, tag="discard"):
    pass


class Erase(IdRequest, tag="erase"):
    compact: bool = True


class ConsumerRequest(ProgramRequest):
    consumer: str


class ResumeParked(ConsumerRequest, tag="resume_parked"):
    id: str | None = None


class SkipParked(ConsumerRequest, tag="skip_parked"):
    id: str


class ResetConsumer(ConsumerRequest, tag="reset_consumer"):
    to: Literal["beginning", "end"] = "beginning"


class RemoveConsumer(ConsumerRequest, tag="remove_consumer"):
    pass


class RuntimeRequest(Request):
    program: str | None = None  # picks the runtime, if the server's handles are of several


class Sweep(RuntimeRequest, tag="sweep"):
    pass


class Compact(RuntimeRequest, tag="compact"):
    pass


class Health(RuntimeRequest, tag="health"):
    pass


Addressed: TypeAlias = ProgramRequest | RuntimeRequest


def index_value(value: object) -> object:
    """The value as an index holds it, in terms that a process without our classes has too."""
    if isinstance(value, enum.Enum):
        return index_value(value.value)
    return tuple(map(index_value, value)) if isinstance(value, tuple | list) else value
