"""The positions of each log's records, in chunks keyed by their last position."""

from collections.abc import Iterator, Set
from typing import Final, TypeAlias

import msgspec

from .database import Database, checksum, numbers, to_json

# A chunk's positions, followed by the checksum of its log and them.
_Chunk: TypeAlias = list[int]

_CHUNK_POSITIONS: Final = 80  # few enough that a chunk needs no overflow page
_TABLE: Final = "log_index INDEXED BY sqlite_autoindex_log_index_1 WHERE log = ?1 AND last > ?2"
_WITNESS: Final = "log_index INDEXED BY log_witness WHERE log = ?1 AND last > ?2"
_NEXT: Final = f"""
    SELECT printf(
        '[[%s],%s]',
        (SELECT group_concat(chunk) FROM (SELECT chunk FROM {_TABLE} ORDER BY last LIMIT ?3)),
        (SELECT json_group_array(last) FROM (SELECT last FROM {_WITNESS} ORDER BY last LIMIT ?3))
    )
"""
_INSERT: Final = """
    INSERT INTO log_index SELECT ?, key, json_array_length(value) - 1, value FROM json_each(?)
"""
_COUNT: Final = f"SELECT (SELECT total(size) FROM {_TABLE}), (SELECT total(size) FROM {_WITNESS})"
_next: Final = msgspec.json.Decoder(tuple[list[_Chunk], list[int]])


def write(database: Database, log: int, positions: list[int]) -> None:
    chunks = {}
    for start in range(0, len(positions), _CHUNK_POSITIONS):
        held = positions[start : start + _CHUNK_POSITIONS]
        chunks[held[-1]] = to_json([*held, checksum(log, held)])
    database.execute(_INSERT, (log, to_json(chunks)))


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
    rest, witnessed = database.row(_COUNT, log, held[-1])
    if rest != witnessed:
        raise database.damaged(f"the indexes differ on the length of log {log}")
    return sum(each > after for each in held) + int(rest)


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
        write(database, log, [each for each in held if each not in positions])
    return removed


def entries(database: Database) -> Iterator[tuple[int, int]]:
    """The position and log of every indexed record."""
    query = """
        SELECT log, last, size, CAST(coalesce(chunk, '') AS BLOB)
        FROM log_index INDEXED BY sqlite_autoindex_log_index_1
    """
    for log, last, size, text in database.execute(query):
        positions = _checked(database, log, last, numbers.decode(text))
        if size != len(positions):
            raise database.damaged(f"the index of log {log} miscounts before position {last}")
        for position in positions:
            yield position, log


def _read(database: Database, log: int, after: int, at_once: int) -> Iterator[list[int]]:
    """The positions in each of the log's chunks that end past `after`."""
    while True:
        chunks, witnessed = database.decoded(_next, _NEXT, log, after, at_once)
        if len(chunks) != len(witnessed):
            raise database.damaged(f"the indexes differ on log {log} after position {after}")
        ahead = [_checked(database, log, *each) for each in zip(witnessed, chunks, strict=True)]
        yield from ahead
        if len(ahead) < at_once:
            return
        after = ahead[-1][-1]


def _checked(database: Database, log: int, last: int, chunk: _Chunk) -> list[int]:
    positions = chunk[:-1]
    if positions[-1:] != [last] or checksum(log, positions) != chunk[-1]:
        raise database.damaged(f"the index of log {log} fails its checksum before position {last}")
    return positions
