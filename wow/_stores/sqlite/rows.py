"""The table of rows: values under ordered keys.

A row's checksum is `xxh32(value, xxh32(key, xxh32(space)))`.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Final

import msgspec
from xxhash import xxh32_intdigest as xxh32

from ..protocol import MAX_KEY_BYTES, RowKey
from .database import SEPARATOR, Database, high, joined, low, to_json

_MAX_KEYS: Final = 4096

# The keys that are asked for are in a blob, and each item of `j` is `start << 32 | length: space`.
_ASKED: Final = f"(j.value, substr(?2, {high('j.key')} + 1, {low('j.key')}))"
# Each value has a dot in front, because `group_concat` puts no separator after empty ones.
_VALUES: Final = joined("'.' || coalesce(r.value, '')")
_GET: Final = f"""
    SELECT json_group_array(CASE
        WHEN r.rowid IS NOT NULL THEN coalesce(r.checksum + 0, -1)
        ELSE (SELECT -1 FROM rows AS w INDEXED BY row_witness WHERE (w.space, w.key) = {_ASKED})
    END), {_VALUES}
    FROM json_each(?1) AS j LEFT JOIN rows AS r INDEXED BY rows_by_key
    ON (r.space, r.key) = {_ASKED}
"""
_RANGE: Final = "WHERE space = ?1 AND key >= ?2 AND key < ?3 ORDER BY key {order} LIMIT ?4"
_KEYS: Final = "group_concat('.' || hex(key), '')"
# Both indexes must have the same keys, or a write may have missed a row.
_SCAN: Final = f"""
    SELECT {_KEYS} IS (SELECT {_KEYS} FROM (SELECT key FROM rows INDEXED BY row_witness {_RANGE})),
        {_KEYS}, count(*), coalesce(sum(checksum), 0), {_VALUES}
    FROM (SELECT key, checksum, value FROM rows INDEXED BY rows_by_key {_RANGE}) AS r
"""
_SCANS: Final = {False: _SCAN.format(order="ASC"), True: _SCAN.format(order="DESC")}
_SPACES_IN: Final = """(
    WITH RECURSIVE spaces (name) AS (
        SELECT min(space) FROM rows INDEXED BY {index} UNION
        SELECT (SELECT min(space) FROM rows INDEXED BY {index} WHERE space > name)
        FROM spaces WHERE name IS NOT NULL
    )
    SELECT json_group_array(name) FROM spaces WHERE name IS NOT NULL
)"""
_SPACES: Final = f"""
    SELECT {_SPACES_IN.format(index="rows_by_key")}, {_SPACES_IN.format(index="row_witness")}
"""
_PAST_EVERY_KEY: Final = b"\xff" * (MAX_KEY_BYTES + 1)

_checksums: Final = msgspec.json.Decoder(list[int | None])
_names: Final = msgspec.json.Decoder(list[str])


def get(database: Database, keys: Sequence[RowKey]) -> list[bytes | None]:
    if not keys:
        return []
    blob, places = bytearray(), {}
    for space, key in keys:
        blob += b"."  # so that no two keys start alike, and the blob is not empty
        places[len(blob) << 32 | len(key)] = space
        blob += key
    read = database.row if len(keys) == 1 else database.bounded_row
    if len(keys) > _MAX_KEYS or (row := read(_GET, to_json(places), blob)) is None:
        return get(database, keys[: len(keys) // 2]) + get(database, keys[len(keys) // 2 :])
    checksums, values = _checksums.decode(row[0]), _values(row[1])
    if not len(keys) == len(checksums) == len(values):
        raise database.damaged(f"a row near {keys[0][1]!r} in space {keys[0][0]!r} is malformed")
    return [
        None if stored is None else _check(database, space, key, value, stored)
        for (space, key), stored, value in zip(keys, checksums, values, strict=True)
    ]


def scan(
    database: Database, space: str, start: bytes, stop: bytes | None, limit: int, reverse: bool
) -> list[tuple[bytes, bytes]]:
    stop = _PAST_EVERY_KEY if stop is None else stop
    read = database.row if limit <= 1 else database.bounded_row
    if (row := read(_SCANS[reverse], space, start, stop, limit)) is None:
        return scan(database, space, start, stop, limit // 2, reverse)
    is_witnessed, digits, count, total, blob = row
    keys = list(map(bytes.fromhex, (digits or "").split(".")[1:]))
    values = _values(blob) if count else []
    seeds = map(xxh32, keys, repeat(xxh32(space.encode())))
    if not is_witnessed or len(keys) != len(values) or total != sum(map(xxh32, values, seeds)):
        get(database, [(space, key) for key in keys])  # which names the row, if one is to blame
        raise database.damaged(f"the index of the rows in space {space!r} does not match them")
    return list(zip(keys, values, strict=True))


def spaces(database: Database) -> list[str]:
    # In one statement, since another process may commit between two.
    names, witnessed = database.row(_SPACES)
    if names != witnessed:
        raise database.damaged("the indexes of the rows differ in their spaces")
    return _names.decode(names)


def verify(database: Database) -> None:
    query = "SELECT space, key, CAST(value AS BLOB), checksum FROM rows NOT INDEXED"
    for row in database.execute(query):
        match row:
            case str(space), bytes(key), bytes(value), stored:
                _check(database, space, key, value, stored)
            case _:
                raise database.damaged(f"row {row[1]!r} in space {row[0]!r} has the wrong types")


def _values(blob: bytes) -> list[bytes]:
    return blob[1:].split(SEPARATOR + b".")


def _check(database: Database, space: str, key: bytes, value: bytes, stored: int) -> bytes:
    if xxh32(value, xxh32(key, xxh32(space.encode()))) != stored:
        raise database.damaged(f"row {key!r} in space {space!r} fails its checksum")
    return value
