"""The positions of each stream's events, in chunks keyed by their first version."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Final, TypeAlias

import msgspec
from xxhash import xxh32_intdigest as xxh32

from ..protocol import StreamRange
from .database import Database, encode_lines, numbers, pack, to_json

# A version, followed by the positions of that event and the next ones.
Run: TypeAlias = list[int]
# A short run, followed by the checksum of its log, its id and itself.
_Chunk: TypeAlias = list[int]

_CHUNK_POSITIONS: Final = 80  # few enough that a chunk needs no overflow page
_TABLE: Final = "stream_index INDEXED BY sqlite_autoindex_stream_index_1"
_WITNESS: Final = "stream_index INDEXED BY stream_witness"
_ASKED: Final = "WHERE log = asked_log AND id = asked_id"
# For each range: its chunks and the next one, and where the witness says that the last one begins.
_LOOK_UP: Final = f"""
    WITH ranges (asked_log, asked_id, after, size) AS MATERIALIZED (
        SELECT {", ".join(f"json_extract(value, '$[{n}]')" for n in range(4))} FROM json_each(?)
    )
    SELECT '[' || group_concat(printf(
        '[[%s],%d]',
        (
            SELECT group_concat(chunk) FROM {_TABLE} {_ASKED}
            AND first > after + 1 - {_CHUNK_POSITIONS}
            AND first <= after + size + {_CHUNK_POSITIONS}
        ),
        (SELECT first FROM {_WITNESS} {_ASKED} ORDER BY first DESC LIMIT 1)
    )) || ']' FROM ranges
"""
# Each item is `chunk: id`, and a cast reads the number that a text starts with.
_INSERT: Final = """
    INSERT OR REPLACE INTO stream_index
    SELECT ?, value, CAST(substr(key, 2) AS INTEGER), key FROM json_each(?)
"""
_NEXT_IDS: Final = """
    WITH RECURSIVE ids (name) AS (
        SELECT ?2 UNION ALL
        SELECT (SELECT min(id) FROM {source} WHERE log = ?1 AND id >= name || char(1))
        FROM ids WHERE name IS NOT NULL LIMIT ?3 + 1
    )
    SELECT json_group_array(name) FROM ids WHERE name > ?2
"""
_found: Final = msgspec.json.Decoder(list[tuple[list[_Chunk], Annotated[int, msgspec.Meta(ge=0)]]])
_ids: Final = msgspec.json.Decoder(list[str])


def write(database: Database, log: int, runs: Iterable[tuple[str, Run]]) -> None:
    """Index runs. After a crash a run is written again, as long or longer, over its own chunks."""
    ids, chunks = [], []
    for id, run in runs:
        for short in (run,) if len(run) <= 1 + _CHUNK_POSITIONS else _split(run):
            ids.append(id)
            chunks.append([*short, xxh32(pack((log, id, short)))])
    texts = encode_lines(chunks).decode().splitlines()
    database.execute(_INSERT, (log, to_json(dict(zip(texts, ids, strict=True)))))


def _split(run: Run) -> Iterator[Run]:
    for start in range(0, len(run) - 1, _CHUNK_POSITIONS):
        yield [run[0] + start, *run[1 + start : 1 + start + _CHUNK_POSITIONS]]


def look_up(database: Database, ranges: Sequence[StreamRange]) -> list[tuple[list[int], int]]:
    """For each range, the positions that are indexed, and the indexed length of the stream."""
    results: list[tuple[list[int], int]] = []
    ends: dict[int, StreamRange] = {}  # of the streams whose last chunk is outside their range
    found = database.decoded(_found, _LOOK_UP, to_json(ranges)) if ranges else []
    for (log, id, after, limit), (chunks, witnessed) in zip(ranges, found, strict=True):
        first = length = 0
        positions: list[int] = []
        for chunk in chunks:
            _strip_checksum(database, log, id, chunk)
            first = chunk[0]
            length = first + len(chunk) - 2
            if (start := after + len(positions) + 2 - first) > 0:
                positions += chunk[start:]
        if not after + 1 - _CHUNK_POSITIONS < witnessed <= after + limit:
            ends[len(results)] = log, id, max(0, witnessed - 1), 1
            length = witnessed
        elif first != witnessed:
            raise database.damaged(f"the indexes differ on the end of {id!r} in log {log}")
        if len(positions) > limit:
            del positions[limit:]
        elif after + len(positions) < length and len(positions) < limit:
            version = after + len(positions) + 1
            raise database.damaged(f"the index lacks version {version} of {id!r} in log {log}")
        results.append((positions, length))
    if ends:
        for index, (_, length) in zip(ends, look_up(database, [*ends.values()]), strict=True):
            results[index] = results[index][0], length
    return results


def next_ids(database: Database, log: int, after: str, limit: int) -> list[str]:
    ids, witnessed = (
        database.decoded(_ids, _NEXT_IDS.format(source=source), log, after, limit)
        for source in (_TABLE, _WITNESS)
    )
    if ids != witnessed:
        raise database.damaged(f"the indexes differ on the ids after {after!r} in log {log}")
    return ids


def remove(database: Database, log: int, id: str) -> None:
    database.execute("DELETE FROM stream_index WHERE log = ? AND id = ?", (log, id))


def entries(database: Database) -> Iterator[tuple[int, int, str, int]]:
    """The position, log, id and version of every indexed event."""
    query = f"SELECT log, id, first, CAST(coalesce(chunk, '') AS BLOB) FROM {_TABLE}"
    for log, id, first, text in database.execute(query):
        _strip_checksum(database, log, id, run := numbers.decode(text))
        if first != run[0]:
            raise database.damaged(f"the index of {id!r} in log {log} has a wrong key")
        for version, position in enumerate(run[1:], first):
            yield position, log, id, version


def _strip_checksum(database: Database, log: int, id: str, chunk: _Chunk) -> None:
    if len(chunk) < 2 or chunk.pop() != xxh32(pack((log, id, chunk))):
        raise database.damaged(f"the index of {id!r} in log {log} fails its checksum")
