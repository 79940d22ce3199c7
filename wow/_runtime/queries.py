"""Finding ids by an index. Every query is a scan of one range of rows, in key order."""

import base64
import binascii
import decimal
import math
from collections.abc import AsyncIterator
from typing import Any, Final, Generic, TypedDict, TypeVar

import attrs
import msgspec

from .._codec import load_any, sort_key
from .._codec.ordering import AFTER, tuple_prefix
from .._errors import InvalidValueError
from .._limits import check_count
from .._model.derived import plain_index_value
from .deployment import Deployment

S = TypeVar("S", covariant=True)

_PAGE: Final = 1000
_decode_row = msgspec.json.Decoder(tuple[str, Any]).decode


class Filter(TypedDict, total=False):
    """Conditions on an index's value, all of which must hold.

    A bound matches only values of its own kind, so ``below=5`` does not match None.
    """

    equal: object
    at_least: object
    above: object
    at_most: object
    below: object
    starts_with: tuple[object, ...]
    """For an index of tuples: their first items."""


@attrs.frozen
class Match(Generic[S]):
    id: str
    value: Any
    """In the index. An enum is given as its value."""
    version: int
    state: S


@attrs.frozen
class Page(Generic[S]):
    matches: tuple[Match[S], ...]
    next: str | None
    """Pass it as ``after`` to go on. None if there is no more."""


async def query(
    deployment: Deployment,
    index: str,
    filter: Filter,
    descending: bool,
    limit: int,
    after: str | None,
) -> Page[Any]:
    check_count("limit", limit)
    space, start, stop = await _range(deployment, index, filter)
    low, high = start, stop
    if after is not None:
        key = _decode_cursor(after)
        low, high = (low, min(high, key)) if descending else (max(low, key + b"\0"), high)
    storage = deployment.kernel.storage
    rows: list[tuple[bytes, bytes]] = []
    while len(rows) <= limit and low < high:
        size = min(limit + 1 - len(rows), _PAGE)
        page = await storage.read(storage.store.scan, space, low, high, size, reverse=descending)
        if not page:
            break
        rows += page
        low, high = (low, page[-1][0]) if descending else (page[-1][0] + b"\0", high)

    # An id may have changed, or been erased, since its row was read. Its standing is the truth.
    found = {id: (key, value) for key, row in rows[:limit] for id, value in [_decode_row(row)]}
    matches: dict[bytes, Match[Any]] = {}
    for id, standing in zip(found, await deployment.standings(list(found)), strict=True):
        if (key := standing.ledger.indexed.get(index, b"")) and start <= key < stop:
            key += id.encode()
            if key == found[id][0]:
                value = load_any(found[id][1], {})
            else:
                value = plain_index_value(deployment.program.indexes[index](standing.state))
            matches[key] = Match(id, value, standing.version, standing.state)
    in_order = tuple(matches[key] for key in sorted(matches, reverse=descending))
    more = len(rows) > limit
    return Page(in_order, base64.urlsafe_b64encode(rows[limit - 1][0]).decode() if more else None)


async def count(deployment: Deployment, index: str, filter: Filter) -> int:
    return sum([len(page) async for page in await _pages(deployment, index, filter)])


async def total(deployment: Deployment, index: str, filter: Filter) -> Any:
    exact: Any = 0
    floats: list[float] = []
    async for page in await _pages(deployment, index, filter):
        with decimal.localcontext(prec=decimal.MAX_PREC):
            for _, row in page:
                id, stored = _decode_row(row)
                value = stored if type(stored) is int else load_any(stored, {})
                value = value[-1] if isinstance(value, tuple) and value else value
                if isinstance(value, float):
                    floats.append(value)
                elif isinstance(value, int | decimal.Decimal):
                    exact += value
                elif value is not None:
                    raise TypeError(
                        f"{deployment.program.at(id)}: index {index!r} holds a "
                        f"{type(value).__name__}, which cannot be summed. Sum an index of numbers."
                    )
        floats = [math.fsum(floats)] if floats else floats
    return math.fsum([*floats, exact]) if floats else exact


async def _pages(
    deployment: Deployment, index: str, filter: Filter
) -> AsyncIterator[list[tuple[bytes, bytes]]]:
    space, start, stop = await _range(deployment, index, filter)
    return deployment.kernel.storage.pages(space, start, max(start, stop), size=_PAGE)


async def _range(deployment: Deployment, index: str, filter: Filter) -> tuple[str, bytes, bytes]:
    program = deployment.program
    if index not in program.indexes:
        raise ValueError(
            f"{program.name} has no index {index!r}. Its indexes are {list(program.indexes)}."
        )
    start, stop = b"", AFTER
    for condition, value in filter.items():
        try:
            low, high = _bounds(condition, value)
        except InvalidValueError as error:
            raise InvalidValueError(f"{program.name}, {condition}: {error}.") from None
        start, stop = max(start, low), min(stop, high)
    await deployment.indexes.wait_until_whole()
    return deployment.spaces.index(index), start, stop


def _bounds(condition: str, value: object) -> tuple[bytes, bytes]:
    if condition == "starts_with":
        if not isinstance(value, tuple):
            raise TypeError(f"starts_with must be a tuple, got {type(value).__name__}")
        return tuple_prefix(value), tuple_prefix(value) + AFTER
    key = sort_key(value)
    least_of_kind, past_kind = key[:1], bytes([key[0] + 1])
    bounds = {
        "equal": (key, key + AFTER),
        "at_least": (key, past_kind),
        "above": (key + AFTER, past_kind),
        "at_most": (least_of_kind, key + AFTER),
        "below": (least_of_kind, key),
    }
    if condition not in bounds:
        raise TypeError(f"a query takes {', '.join(bounds)} or starts_with, not {condition!r}")
    return bounds[condition]


def _decode_cursor(after: str) -> bytes:
    try:
        return base64.b64decode(after, altchars=b"-_", validate=True)
    except (binascii.Error, TypeError, ValueError):
        raise ValueError("after must be the `next` of an earlier page of this query") from None
