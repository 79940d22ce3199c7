"""Arrays in PostgreSQL's binary form. psycopg's own dumper would cost more than the commit."""

import struct
from collections.abc import Sequence
from typing import Any, Final

from psycopg.adapt import Dumper
from psycopg.pq import Format

_BYTEA, _INT8, _FLOAT8 = 17, 20, 701
_header: Final = struct.Struct(">iiiii").pack  # dimensions, has nulls, type, length, first index
_length: Final = struct.Struct(">i").pack


class Array(bytes):
    """It is sent with no type, so the statement must say which it is."""


class ArrayDumper(Dumper):
    format = Format.BINARY

    def dump(self, array: Array) -> bytes:
        return array


def integers(items: Sequence[int]) -> Array:
    return _numbers(_INT8, "q", items)


def floats(items: Sequence[float]) -> Array:
    return _numbers(_FLOAT8, "d", items)


def blobs(items: Sequence[bytes]) -> Array:
    parts = [_header(1, 0, _BYTEA, len(items), 1)] * (2 * len(items) + 1)
    parts[1::2] = map(_length, map(len, items))
    parts[2::2] = items
    return Array(b"".join(parts))


def columns(kinds: str, rows: Sequence[Sequence[Any]]) -> list[Array]:
    """An array for each column of the rows. A kind is i, f or b: integer, float or blob."""
    if not rows:
        return [_EMPTY[kind] for kind in kinds]
    return [_KINDS[kind](it) for kind, it in zip(kinds, zip(*rows, strict=True), strict=True)]


def _numbers(element: int, code: str, items: Sequence[float]) -> Array:
    fields: list[float] = [8] * (2 * len(items))
    fields[1::2] = items
    packed = struct.Struct(">" + f"i{code}" * len(items)).pack(*fields)
    return Array(_header(1, 0, element, len(items), 1) + packed)


_KINDS: Final[dict[str, Any]] = {"i": integers, "f": floats, "b": blobs}
_EMPTY: Final = {kind: encode(()) for kind, encode in _KINDS.items()}
