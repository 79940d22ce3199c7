"""The table of records: events and topic records, by position.

A record's *head* says whose it is. Its checksum is `xxh32(body, xxh32(head, position))`.
"""

from collections.abc import Iterator
from typing import Final, NamedTuple, TypeAlias

import msgspec
from xxhash import xxh32_intdigest as xxh32

from ..protocol import PAGE_BYTES
from .database import SEPARATOR, Database, joined, numbers, to_json

Head: TypeAlias = tuple[int, str, int]  # log, id, and version or 0 in a topic

MAX_PAGE_RECORDS: Final = 4096  # a commit may have to wait for one page

_SELECT: Final = f"SELECT count(*), sum(checksum), {joined('head')}, {joined('body')}"
_LISTED: Final = f"{_SELECT} FROM json_each(?) CROSS JOIN records ON position = value"
_ADJACENT: Final = f"{_SELECT} FROM records WHERE position BETWEEN ? AND ?"
_NEXT: Final = """
    SELECT json_group_array(position)
    FROM (SELECT position FROM records WHERE position > ? ORDER BY position LIMIT ?)
"""
_heads: Final = msgspec.json.Decoder(Head)


class Page(NamedTuple):
    positions: list[int]
    raw_heads: list[bytes]
    bodies: list[bytes]

    def heads(self) -> Iterator[tuple[int, Head]]:
        """Each with its position."""
        return zip(self.positions, _heads.decode_lines(b"\n".join(self.raw_heads)), strict=True)

    def size_bytes(self) -> int:
        return sum(map(len, self.raw_heads)) + sum(map(len, self.bodies))


def fetch(database: Database, positions: list[int]) -> Page | None:
    """The checked records at these positions, or None if there are several and they pass a page."""
    if not positions:
        return Page([], [], [])
    read = database.row if len(positions) == 1 else database.bounded_row
    first, last = positions[0], positions[-1]
    if last - first + 1 == len(positions) and positions == list(range(first, last + 1)):
        row = read(_ADJACENT, first, last)  # a third of the cost of seeking each
    else:
        row = read(_LISTED, to_json(positions))
    if row is None:
        return None
    count, total = row[:2]
    heads, bodies = row[2].split(SEPARATOR), row[3].split(SEPARATOR)
    checksums = map(xxh32, bodies, map(xxh32, heads, positions))
    if count == len(positions) == len(heads) == len(bodies) and total == sum(checksums):
        return Page(positions, heads, bodies)
    if len(positions) == 1:
        fault = "fails its checksum" if count else "is missing"
        raise database.damaged(f"the record at position {first} {fault}")
    for half in positions[: len(positions) // 2], positions[len(positions) // 2 :]:
        fetch(database, half)
    raise database.damaged(f"the records near position {first} are out of order")


def fetch_page(database: Database, positions: list[int]) -> Page:
    """As many of the first positions as fit a page, and at least one."""
    while (page := fetch(database, positions)) is None:
        positions = positions[: len(positions) // 2]
    return page


def scan(database: Database, after: int) -> Iterator[Page]:
    """All the records past a position."""
    limit = MAX_PAGE_RECORDS
    while positions := database.decoded(numbers, _NEXT, after, limit):
        if positions[0] <= after or positions != sorted(set(positions)):
            raise database.damaged(f"the records after position {after} are out of order")
        page = fetch_page(database, positions)
        yield page
        after = page.positions[-1]
        # Ask for what would fill half a page, since a page that overflows is read in vain.
        fitting = len(page.bodies) * PAGE_BYTES // (2 * page.size_bytes() + 1)
        limit = min(fitting + 1, MAX_PAGE_RECORDS)
