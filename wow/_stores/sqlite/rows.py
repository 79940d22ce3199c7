"""The table of rows: values under ordered keys."""

from collections.abc import Sequence
from itertools import repeat
from typing import Final
from zlib import crc32

import msgspec

from ..protocol import MAX_KEY_BYTES, RowKey
from .database import SEPARATOR, Database, joined, to_json

_MAX_KEYS: Final = 4096

_SPACE: Final = "json_extract(j.value, '$[0]')"
_KEY: Final = "substr(?2, json_extract(j.value, '$[1]'), json_extract(j.value, '$[2]'))"
# Each value has a dot in front, because `group_concat` puts no separator after empty ones.
_VALUES: Final = joined("'.' || coalesce(r.value, '')")
_GET: Final = f"""
    SELECT json_group_array(CASE
        WHEN r.rowid IS NOT NULL THEN coalesce(r.checksum + 0, -1)
        ELSE (SELECT -1 FROM rows INDEXED BY row_witness WHERE space = {_SPACE} AND key = {_KEY})
    END), {_VALUES}
    FROM json_each(?1) AS j LEFT JOIN rows AS r INDEXED BY rows_by_key
    ON r.space = {_SPACE} AND r.key = {_KEY}
"""
_RANGE: Final = "WHERE space = ?1 AND key >= ?2 AND key < ?3 ORDER BY key {order} LIMIT ?4"
# The keys come from one index and the values through the other, and the checksums tie them.
_SCAN: Final = f"""
    SELECT (
        SELECT group_concat('.' || hex(key), '')
        FROM (SELECT key FROM rows INDEXED BY row_witness {_RANGE})
    ), count(*), coalesce(sum(checksum), 0), {_VALUES}
    FROM (SELECT checksum, value FROM rows INDEXED BY rows_by_key {_RANGE}) AS r
"""
_SCANS: Final = {False: _SCAN.format(order="ASC"), True: _SCAN.format(order="DESC")}
_SPACES: Final = """
    WITH RECURSIVE spaces (name) AS (
        SELECT min(space) FROM rows INDEXED BY {index} UNION
        SELECT (SELECT min(space) FROM rows INDEXED BY {index} WHERE space > name)
        FROM spaces WHERE name IS NOT NULL
    )
    SELECT json_group_array(name) FROM spaces WHERE name IS NOT NULL
"""
_PAST_EVERY_KEY: Final = b"\xff" * (MAX_KEY_BYTES + 1)

_checksums: Final = msgspec.json.Decoder(list[int | None])
_names: Final = msgspec.json.Decoder(list[str])


def row_checksum(space: str, key: bytes, value: bytes) -> int:
    return crc32(value, crc32(key, crc32(space.encode(), len(key))))


def get(database: Database, keys: Sequence[RowKey]) -> list[bytes | None]:
    if not keys:
        return []
    blob = bytearray(b".")  # `substr` of an empty blob is NULL
    places = []
    for space, key in keys:
        places.append((space, len(blob) + 1, len(key)))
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
    digits, count, total, blob = row
    keys = list(map(bytes.fromhex, (digits or "").split(".")[1:]))
    values = _values(blob) if count else []
    # `row_checksum` of each row, with no loop in Python.
    seeds = map(crc32, keys, map(crc32, repeat(space.encode()), map(len, keys)))
    if len(keys) != len(values) or total != sum(map(crc32, values, seeds)):
        get(database, [(space, key) for key in keys])  # which names the row, if one is to blame
        raise database.damaged(f"the index of the rows in space {space!r} does not match them")
    return list(zip(keys, values, strict=True))


def spaces(database: Database) -> list[str]:
    names = database.decoded(_names, _SPACES.format(index="rows_by_key"))
    if names != database.decoded(_names, _SPACES.format(index="row_witness")):
        raise database.damaged("the indexes of the rows differ in their spaces")
    return names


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
    if row_checksum(space, key, value) != stored:
        raise database.damaged(f"row {key!r} in space {space!r} fails its checksum")
    return value
