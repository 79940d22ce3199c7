"""The positions of each log's records, in chunks keyed by their last position."""

from collections.abc import Iterator, Mapping, Set
from itertools import pairwise
from typing import Final, TypeAlias

import msgspec

from wow._stores.sqlite.database import Database, checksum, to_json

_Chunk: TypeAlias = tuple[int, int, list[int], int]  # log, last, positions, checksum

_CHUNK_POSITIONS: Final = 80  # few enough that a chunk needs no overflow page
_CHUNK: Final = "'[' || log || ',' || last || ',' || positions || ',' || checksum || ']'"
# The chunk before the first is read too, and the read runs on into the next log, so that a chunk
# with a damaged key fails its checksum instead of going unseen.
_AROUND: Final = f"""
    SELECT '[' || coalesce(group_concat({_CHUNK}), '') || ']' FROM (
        SELECT * FROM (
            SELECT * FROM log_index WHERE (log, last) <= (?1, ?2)
            ORDER BY log DESC, last DESC LIMIT 1
        ) UNION ALL SELECT * FROM (
            SELECT * FROM log_index WHERE (log, last) > (?1, ?2) ORDER BY log, last LIMIT ?3
        )
    )
"""
_INSERT: Final = """
    INSERT INTO log_index SELECT
        json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'),
        json_extract(value, '$[3]')
    FROM json_each(?)
"""
_COUNT: Final = """
    SELECT coalesce(sum(json_array_length(positions)), 0) FROM log_index WHERE log = ? AND last > ?
"""
_chunks: Final = msgspec.json.Decoder(list[_Chunk])


def write(database: Database, logs: Mapping[int, list[int]]) -> None:
    chunks = []
    for log, positions in logs.items():
        for start in range(0, len(positions), _CHUNK_POSITIONS):
            held = positions[start : start + _CHUNK_POSITIONS]
            chunks.append((log, held[-1], held, checksum(log, held[-1], held)))
    database.execute(_INSERT, (to_json(chunks),))


def look_up(database: Database, log: int, after: int, limit: int) -> list[int]:
    """The log's next `limit` indexed positions, or all that there are."""
    positions: list[int] = []
    for held in _read(database, log, after, limit // _CHUNK_POSITIONS + 2):
        positions += held if held[0] > after else [each for each in held if each > after]
        if len(positions) >= limit:
            break
    return positions[:limit]


def count(database: Database, log: int, after: int) -> int:
    if (held := next(_read(database, log, after, 1), None)) is None:
        return 0
    return sum(each > after for each in held) + int(database.value(_COUNT, log, held[-1]))


def remove(database: Database, log: int, positions: Set[int]) -> list[int]:
    """Take positions out of a log, and return those that were in it."""
    removed: list[int] = []
    through = 0
    for position in sorted(positions):
        if position <= through:
            continue
        if (held := next(_read(database, log, position - 1, 1), None)) is None:
            break
        through = held[-1]
        removed += positions & set(held)
        database.execute("DELETE FROM log_index WHERE log = ? AND last = ?", (log, through))
        write(database, {log: [each for each in held if each not in positions]})
    return removed


def entries(database: Database) -> Iterator[tuple[int, int]]:
    """The position and log of every indexed record."""
    for (text,) in database.execute(f"SELECT '[' || {_CHUNK} || ']' FROM log_index"):
        log, _, positions, _ = _check(database, *_chunks.decode(text or "null"))
        for position in positions:
            yield position, log


def _read(database: Database, log: int, after: int, at_once: int) -> Iterator[list[int]]:
    """The positions in each of the log's chunks that end past `after`."""
    while True:
        chunks = [
            _check(database, c) for c in database.decoded(_chunks, _AROUND, log, after, at_once)
        ]
        ahead = [held for owner, last, held, _ in chunks if owner == log and last > after]
        if any(earlier[:2] >= later[:2] for earlier, later in pairwise(chunks)):
            raise database.damaged(f"the index of log {log} is out of order after position {after}")
        yield from ahead
        if len(ahead) < at_once:
            return
        after = ahead[-1][-1]


def _check(database: Database, chunk: _Chunk) -> _Chunk:
    if checksum(*chunk[:3]) != chunk[3]:
        raise database.damaged(
            f"the index of log {chunk[0]} fails its checksum before position {chunk[1]}"
        )
    return chunk
