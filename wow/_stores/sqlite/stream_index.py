"""The positions of each stream's events, in chunks keyed by their first version."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Final, TypeAlias

import msgspec

from wow._stores.protocol import StreamRange
from wow._stores.sqlite.database import Database, checksum, to_json

StreamKey: TypeAlias = tuple[int, str]
# A version, followed by the positions of that event and the next ones.
Run: TypeAlias = list[int]
_Chunk: TypeAlias = tuple[int, str, int, list[int], int]  # log, id, first, positions, checksum

_CHUNK_POSITIONS: Final = 80  # few enough that a chunk needs no overflow page
_CHUNK: Final = """
    '[' || log || ',' || json_quote(s.id) || ',' || first || ',' || positions || ','
    || checksum || ']'
"""
_KEY: Final = "(json_extract(value, '$[0]'), json_extract(value, '$[1]'))"
# For each range: its chunks, and those on both sides of the stream's end. A damaged key that hides
# a chunk from a search is next to where that search ends, so it is read, and fails its checksum.
_LOOK_UP: Final = f"""
    SELECT '[' || group_concat('[[' || coalesce((
        SELECT group_concat({_CHUNK}) FROM stream_index AS s
        WHERE (log, s.id) = {_KEY}
            AND first > json_extract(value, '$[2]') + 1 - {_CHUNK_POSITIONS}
            AND first <= json_extract(value, '$[2]') + json_extract(value, '$[3]')
    ), '') || '],' || coalesce((
        SELECT {_CHUNK} FROM stream_index AS s WHERE (log, s.id) <= {_KEY}
        ORDER BY log DESC, s.id DESC, first DESC LIMIT 1
    ), 'null') || ',' || coalesce((
        SELECT {_CHUNK} FROM stream_index AS s
        WHERE (log, s.id) >= (json_extract(value, '$[0]'), json_extract(value, '$[1]') || char(1))
        ORDER BY log, s.id, first LIMIT 1
    ), 'null') || ']') || ']'
    FROM json_each(?)
"""
_INSERT: Final = """
    INSERT OR REPLACE INTO stream_index SELECT
        json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'),
        json_extract(value, '$[3]'), json_extract(value, '$[4]')
    FROM json_each(?)
"""
_NEXT_IDS: Final = f"""
    WITH RECURSIVE ids (name) AS (
        SELECT ?2 UNION ALL
        SELECT (SELECT min(id) FROM stream_index WHERE log = ?1 AND id >= name || char(1))
        FROM ids WHERE name IS NOT NULL LIMIT ?3 + 1
    )
    SELECT '[' || coalesce(group_concat((
        SELECT {_CHUNK} FROM stream_index AS s WHERE log = ?1 AND id = name LIMIT 1
    )), '') || ']' FROM ids WHERE name > ?2
"""
_found: Final = msgspec.json.Decoder(list[tuple[list[_Chunk], _Chunk | None, _Chunk | None]])
_chunks: Final = msgspec.json.Decoder(list[_Chunk])


def write(database: Database, runs: Iterable[tuple[StreamKey, Run]]) -> None:
    """Index runs. After a crash a run is written again, as long or longer, over its own chunks."""
    chunks = []
    for (log, id), run in runs:
        for start in range(1, len(run), _CHUNK_POSITIONS):
            chunk = log, id, run[0] + start - 1, run[start : start + _CHUNK_POSITIONS]
            chunks.append((*chunk, checksum(*chunk)))
    database.execute(_INSERT, (to_json(chunks),))


def look_up(database: Database, ranges: Sequence[StreamRange]) -> list[tuple[list[int], int]]:
    """For each range, the positions that are indexed, and the indexed length of the stream."""
    results = []
    found = database.decoded(_found, _LOOK_UP, to_json(ranges)) if ranges else []
    for (log, id, after, limit), (chunks, last, following) in zip(ranges, found, strict=True):
        for chunk in *chunks, last, following:
            if chunk and (chunk is not last or chunk not in chunks[-1:]):
                _check(database, chunk)
        length = last[2] + len(last[3]) - 1 if last and last[:2] == (log, id) else 0
        positions: list[int] = []
        for _, _, first, held, _ in chunks:
            if (skip := after + len(positions) + 1 - first) >= 0:
                positions += held[skip:]
        if len(positions) < min(limit, length - after):
            version = after + len(positions) + 1
            raise database.damaged(f"the index lacks version {version} of {id!r} in log {log}")
        results.append((positions[:limit], length))
    return results


def next_ids(database: Database, log: int, after: str, limit: int) -> list[str]:
    chunks = database.decoded(_chunks, _NEXT_IDS, log, after, limit)
    return [_check(database, chunk)[1] for chunk in chunks]


def remove(database: Database, log: int, id: str) -> None:
    database.execute("DELETE FROM stream_index WHERE log = ? AND id = ?", (log, id))


def entries(database: Database) -> Iterator[tuple[int, int, str, int]]:
    """The position, log, id and version of every indexed event."""
    for (text,) in database.execute(f"SELECT '[' || {_CHUNK} || ']' FROM stream_index AS s"):
        log, id, first, positions, _ = _check(database, *_chunks.decode(text or "null"))
        for version, position in enumerate(positions, first):
            yield position, log, id, version


def _check(database: Database, chunk: _Chunk) -> _Chunk:
    if checksum(*chunk[:4]) != chunk[4]:
        raise database.damaged(f"the index of {chunk[1]!r} in log {chunk[0]} fails its checksum")
    return chunk
