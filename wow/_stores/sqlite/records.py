"""The table of records: events and topic records, by position."""

from collections.abc import Iterator
from typing import Final, TypeAlias
from zlib import crc32

from .database import SEPARATOR, Database, joined, to_json

# Log, id, version (0 in a topic), checksum, and where the body starts in a blob and its length.
NewRecord: TypeAlias = tuple[int, str, int, int, int, int]

MAX_PAGE_RECORDS: Final = 4096  # a commit may have to wait for one page

# A checksum is `crc32(body, crc32(id, position)) + version * position + log`. SQLite can take the
# last two terms off again and add up the rest, so a read fetches no column of numbers.
_SELECT: Final = f"""
    SELECT count(*), sum(checksum - version * position - log), {joined("r.id")}, {joined("body")}
"""
_LISTED: Final = f"{_SELECT} FROM json_each(?) CROSS JOIN records AS r ON position = value"
_ADJACENT: Final = f"{_SELECT} FROM records AS r WHERE position BETWEEN ? AND ?"


def fetch(database: Database, positions: list[int]) -> list[bytes] | None:
    """The checked bodies at these positions, or None if there are several and they pass a page."""
    if not positions:
        return []
    read = database.row if len(positions) == 1 else database.bounded_row
    if positions == list(range(positions[0], positions[0] + len(positions))):
        row = read(_ADJACENT, positions[0], positions[-1])  # a third of the cost of seeking each
    else:
        row = read(_LISTED, to_json(positions))
    if row is None:
        return None
    count, total, ids, blob = row
    bodies: list[bytes] = blob.split(SEPARATOR)
    seeds = map(crc32, ids.split(SEPARATOR), positions)
    if count == len(positions) == len(bodies) and total == sum(map(crc32, bodies, seeds)):
        return bodies
    if len(positions) == 1:
        fault = "fails its checksum" if count else "is missing"
        raise database.damaged(f"the record at position {positions[0]} {fault}")
    for half in positions[: len(positions) // 2], positions[len(positions) // 2 :]:
        fetch(database, half)
    raise database.damaged(f"the records near position {positions[0]} are out of order")


def fetch_page(database: Database, positions: list[int]) -> list[bytes]:
    """The bodies of as many of the first positions as fit a page, and of at least one."""
    while (bodies := fetch(database, positions)) is None:
        positions = positions[: len(positions) // 2]
    return bodies


def checked_keys(database: Database, after: int) -> Iterator[tuple[int, int, str, int, int]]:
    """The position, log, id, version and size of each record past a position."""
    query = """
        SELECT position, log, CAST(id AS BLOB), version, CAST(body AS BLOB),
            checksum - version * position - log
        FROM records WHERE position > ? ORDER BY position
    """
    for position, log, id, version, body, stored in database.execute(query, (after,)):
        if id is None or body is None or crc32(body, crc32(id, position)) != stored:
            raise database.damaged(f"the record at position {position} fails its checksum")
        if position <= after:
            raise database.damaged(f"the record at position {position} is out of order")
        after = position
        yield position, log, id.decode(), version, len(body)
