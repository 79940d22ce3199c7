"""The operations that have one answer, as a table.

To add one, give it a class in `_requests`, a row in `OPERATIONS`, and a method on the client.
"""

import reprlib
from collections.abc import Awaitable, Callable, Mapping
from functools import reduce
from operator import or_
from typing import Any, Final, Generic, TypeVar

import attrs
import msgspec

from .._codec import load_any
from .._errors import ClosedError, InvalidValueError, NotFound
from .._model.ledger import Standing
from .._model.program import Aggregate
from .._model.records import Recorded
from .._runtime import loading
from .._runtime.queries import Filter, Page
from . import _actions as actions
from . import _requests as requests
from ._errors import RequestError
from ._exposure import Exposure, encode_each
from ._frames import BAD_JSON, to_json

R = TypeVar("R", bound=requests.Addressed)
T = TypeVar("T")

# More than any index value needs. Building a far longer one would stall the event loop.
_MAX_CONDITION_BYTES: Final = 16 * 1024


def _as_outcome(exposure: Exposure, outcome: object) -> object:
    return {"outcome": outcome}


@attrs.frozen
class Operation(Generic[R, T]):
    run: Callable[[Exposure, R], Awaitable[T]]
    show: Callable[[Exposure, T], object] = _as_outcome
    """Makes the result's JSON values. It is called only once the connection has room for them."""
    needs_operator: bool = True


async def _get(exposure: Exposure, request: requests.Get) -> Standing:
    return await exposure.deployment.standing(exposure.check_id(request.id))


async def _get_many(exposure: Exposure, request: requests.GetMany) -> list[Standing]:
    if exposure.deployment.kernel.closed:
        raise ClosedError
    return await exposure.deployment.standings([exposure.check_id(id) for id in request.ids])


def _show_many(exposure: Exposure, standings: list[Standing]) -> object:
    return {"results": encode_each(map(exposure.show, standings))}


async def _history(
    exposure: Exposure, request: requests.History
) -> tuple[list[Recorded[Any]], int]:
    if not isinstance(exposure.program, Aggregate):
        raise exposure.bad_request("an entity keeps no history. Get its state instead")
    if not exposure.shows_history:
        problem = f"{exposure.program.name} has a view, and is not in the server's expose_history."
        raise RequestError("forbidden", problem)
    id = exposure.check_id(request.id)
    exposure.deployment.check_readable(id)
    records, version = await loading.read_records(
        exposure.deployment, id, request.after, request.limit
    )
    if not version:
        raise NotFound
    return records, version


def _show_history(exposure: Exposure, page: tuple[list[Recorded[Any]], int]) -> object:
    (records, version), public = page, exposure.deployment.aggregate.events.public
    events = ({"version": it.version, "at": it.at, "event": public(it.event)} for it in records)
    return {"version": version, "events": encode_each(events)}


async def _query(exposure: Exposure, request: requests.Query) -> Page[Any]:
    if request.index not in exposure.program.indexes:
        problem = f"{exposure.program.name} has no index {reprlib.repr(request.index)}."
        raise RequestError("unknown_index", problem)
    try:
        filter: Any = {
            name: _load_condition(name, plain)
            for name in Filter.__annotations__
            if (plain := getattr(request, name)) is not msgspec.UNSET
        }
        return await exposure.handle.query(
            request.index,
            descending=request.descending,
            limit=request.limit,
            after=request.after,
            **filter,
        )
    except (InvalidValueError, TypeError, ValueError) as error:  # how it refuses its arguments
        raise exposure.bad_request(str(error).removeprefix(f"{exposure.program.name}, ")) from None


def _load_condition(name: str, plain: object) -> object:
    if len(to_json(plain)) > _MAX_CONDITION_BYTES:
        raise ValueError(f"{name} is too long to be an index value")
    return requests.index_value(load_any(plain, {}))


def _show_page(exposure: Exposure, page: Page[Any]) -> object:
    matches = (
        {"id": it.id, "version": it.version, "value": exposure.value(it.state)}
        for it in page.matches
    )
    return {"matches": encode_each(matches), "next": page.next}


OPERATIONS: Final[Mapping[type[requests.Addressed], Operation[Any, Any]]] = {
    requests.Get: Operation(_get, Exposure.show_existing, needs_operator=False),
    requests.GetMany: Operation(_get_many, _show_many, needs_operator=False),
    requests.History: Operation(_history, _show_history, needs_operator=False),
    requests.Query: Operation(_query, _show_page, needs_operator=False),
    requests.Resume: Operation(actions.resume),
    requests.Discard: Operation(actions.discard),
    requests.Erase: Operation(actions.erase),
    requests.ResumeParked: Operation(actions.resume_parked),
    requests.SkipParked: Operation(actions.skip_parked),
    requests.ResetConsumer: Operation(actions.reset_consumer),
    requests.RemoveConsumer: Operation(actions.remove_consumer),
    requests.Sweep: Operation(actions.sweep),
    requests.Compact: Operation(actions.compact),
    # It names programs that are not served, and holds the text of errors.
    requests.Health: Operation(actions.health, lambda _, health: health),
}

# The first three act on the connection itself, which handles them.
_KINDS: Final[tuple[Any, ...]] = (requests.Hello, requests.Watch, requests.Unwatch, *OPERATIONS)
_NAMES: Final = [kind.__struct_config__.tag for kind in _KINDS]
_decode: Final[Callable[[bytearray], Any]] = msgspec.json.Decoder(reduce(or_, _KINDS)).decode


class _Named(msgspec.Struct):
    op: str


def decode_request(json: bytearray) -> requests.Hello | requests.Unwatch | requests.Addressed:
    try:
        return _decode(json)  # type: ignore[no-any-return]
    except BAD_JSON as error:
        problem = str(error)
    try:
        op = msgspec.json.decode(json, type=_Named).op
    except BAD_JSON:
        pass
    else:
        if op not in _NAMES:
            problem = f"There is no operation {reprlib.repr(op)}. The operations are {_NAMES}."
            raise RequestError("unknown_operation", problem)
    raise RequestError("bad_request", f"The request is not valid: {problem:.200}.")
