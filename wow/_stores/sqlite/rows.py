"""The table of rows: values under ordered keys."""

from collections.abc import Sequence
from typing import Final
from zlib import crc32

import msgspec

from wow._stores.protocol import MAX_KEY_BYTES, RowKey
from wow._stores.sqlite.database import SEPARATOR, Database, joined, to_json

_MAX_KEYS: Final = 4096

# A damaged key in the index that hides a row from a search is next to where that search ends. So
# the entries on both sides of a key are compared with the rows that they point to.
_NEIGHBOURS_AGREE: Final = " AND ".join(
    f"""coalesce((
        SELECT EXISTS (
            SELECT 1 FROM rows AS t NOT INDEXED
            WHERE t.rowid = i.rowid AND t.space = i.space AND t.key = i.key
        ) FROM rows AS i WHERE (i.space, i.key) {side} ({{space}}, {{key}})
        ORDER BY i.space {order}, i.key {order} LIMIT 1
    ), 1)"""
    for side, order in (("<", "DESC"), (">=", "ASC"))
)
_SPACE: Final = "json_extract(j.value, '$[0]')"
_KEY: Final = "substr(?2, json_extract(j.value, '$[1]'), json_extract(j.value, '$[2]'))"
_GET: Final = f"""
    SELECT json_group_array(CASE
        WHEN r.rowid IS NOT NULL THEN coalesce(r.checksum + 0, -1)
        WHEN NOT ({_NEIGHBOURS_AGREE.format(space=_SPACE, key=_KEY)}) THEN -1
    END), {joined("'.' || coalesce(r.value, '')")}
    FROM json_each(?1) AS j LEFT JOIN rows AS r ON r.space = {_SPACE} AND r.key = {_KEY}
"""
_SCAN: Final = f"""
    SELECT keys, bodies, {_NEIGHBOURS_AGREE.format(space="?1", key="?2")}
        AND {_NEIGHBOURS_AGREE.format(space="?1", key="?3")}
        AND {_NEIGHBOURS_AGREE.format(space="?1", key="least")}
        AND {_NEIGHBOURS_AGREE.format(space="?1", key="CAST(greatest || x'00' AS BLOB)")}
    FROM (
        SELECT json_group_array(json_array(hex(key), checksum + 0)) AS keys,
            {joined("'.' || coalesce(value, '')")} AS bodies,
            min(key) AS least, max(key) AS greatest
        FROM (
            SELECT key, checksum, value FROM rows WHERE space = ?1 AND key >= ?2 AND key < ?3
            ORDER BY key {{order}} LIMIT ?4
        )
    )
"""
_SCANS: Final = {False: _SCAN.format(order="ASC"), True: _SCAN.format(order="DESC")}
_SPACES: Final = """
    WITH RECURSIVE spaces (name) AS (
        SELECT min(space) FROM rows UNION ALL
        SELECT (SELECT min(space) FROM rows WHERE space > name) FROM spaces WHERE name IS NOT NULL
    )
    SELECT json_group_array(name) FROM spaces WHERE name IS NOT NULL
"""
_PAST_EVERY_KEY: Final = b"\xff" * (MAX_KEY_BYTES + 1)

_checksums: Final = msgspec.json.Decoder(list[int | None])
_keys: Final = msgspec.json.Decoder(list[tuple[str, int]])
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
    return [
        None if stored is None else _check(database, space, key, value, stored)
        for (space, key), stored, value in zip(
            keys, _checksums.decode(row[0]), _values(row[1]), strict=False
        )
    ]


def scan(
    database: Database, space: str, start: bytes, stop: bytes | None, limit: int, reverse: bool
) -> list[tuple[bytes, bytes]]:
    stop = _PAST_EVERY_KEY if stop is None else stop
    read = database.row if limit <= 1 else database.bounded_row
    if (row := read(_SCANS[reverse], space, start, stop, limit)) is None:
        return scan(database, space, start, stop, limit // 2, reverse)
    page = []
    for (digits, stored), value in zip(_keys.decode(row[0]), _values(row[1]), strict=False):
        key = bytes.fromhex(digits)
        page.append((key, _check(database, space, key, value, stored)))
    keys = [key for key, _ in page]
    if not row[2] or keys != sorted(set(keys), reverse=reverse):
        raise database.damaged(f"the index of the rows in space {space!r} does not match them")
    return page


def spaces(database: Database) -> list[str]:
    names = database.decoded(_names, _SPACES)
    for name in names:
        scan(database, name, b"", None, 1, reverse=False)  # a checksum vouches for the name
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
    # Each value has a dot in front, because `group_concat` puts no separator after empty ones.
    return blob[1:].split(SEPARATOR + b".")


def _check(database: Database, space: str, key: bytes, value: bytes, stored: int) -> bytes:
    if row_checksum(space, key, value) != stored:
        raise database.damaged(f"row {key!r} in space {space!r} fails its checksum")
    return value
