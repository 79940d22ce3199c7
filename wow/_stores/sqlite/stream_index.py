"""The positions of each stream's events, in chunks keyed by their first version."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Final, TypeAlias

import msgspec

from ..protocol import StreamRange
from .database import Database, checksum, to_json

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
_TABLE: Final = "stream_index AS s INDEXED BY sqlite_autoindex_stream_index_1"
_WITNESS: Final = "stream_index AS s INDEXED BY stream_witness"
_LAST: Final = f"WHERE (log, s.id) = {_KEY} ORDER BY first DESC LIMIT 1"
# For each range: its chunks, the stream's last chunk, and where the witness says that one begins.
_LOOK_UP: Final = f"""
    SELECT '[' || group_concat('[[' || coalesce((
        SELECT group_concat({_CHUNK}) FROM {_TABLE}
        WHERE (log, s.id) = {_KEY}
            AND first > json_extract(value, '$[2]') + 1 - {_CHUNK_POSITIONS}
            AND first <= json_extract(value, '$[2]') + json_extract(value, '$[3]')
    ), '') || '],' || coalesce((SELECT {_CHUNK} FROM {_TABLE} {_LAST}), 'null')
    || ',' || coalesce((SELECT first FROM {_WITNESS} {_LAST}), 0) || ']') || ']'
    FROM json_each(?)
"""
_INSERT: Final = """
    INSERT OR REPLACE INTO stream_index SELECT
        json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'),
        json_extract(value, '$[3]'), json_extract(value, '$[4]')
    FROM json_each(?)
"""
_NEXT_IDS: Final = """
    WITH RECURSIVE ids (name) AS (
        SELECT ?2 UNION ALL
        SELECT (SELECT min(id) FROM {source} WHERE log = ?1 AND id >= name || char(1))
        FROM ids WHERE name IS NOT NULL LIMIT ?3 + 1
    )
    SELECT json_group_array(name) FROM ids WHERE name > ?2
"""
_found: Final = msgspec.json.Decoder(list[tuple[list[_Chunk], _Chunk | None, int]])
_ids: Final = msgspec.json.Decoder(list[str])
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
    for (log, id, after, limit), (chunks, last, witnessed) in zip(ranges, found, strict=True):
        length = 0
        if last is not None or witnessed:
            if last is None or last[:3] != (log, id, witnessed):
                raise database.damaged(f"the indexes differ on the end of {id!r} in log {log}")
            if last not in chunks[-1:]:
                _check(database, last)
            length = witnessed + len(last[3]) - 1
        positions: list[int] = []
        for chunk in chunks:
            _check(database, chunk)
            if chunk[:2] == (log, id) and (skip := after + len(positions) + 1 - chunk[2]) >= 0:
                positions += chunk[3][skip:]
        if len(positions) < min(limit, length - after):
            version = after + len(positions) + 1
            raise database.damaged(f"the index lacks version {version} of {id!r} in log {log}")
        results.append((positions[:limit], length))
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
    for (text,) in database.execute(f"SELECT '[' || {_CHUNK} || ']' FROM stream_index AS s"):
        log, id, first, positions, _ = _check(database, *_chunks.decode(text or "null"))
        for version, position in enumerate(positions, first):
            yield position, log, id, version


def _check(database: Database, chunk: _Chunk) -> _Chunk:
    if checksum(*chunk[:4]) != chunk[4]:
        raise database.damaged(f"the index of {chunk[1]!r} in log {chunk[0]} fails its checksum")
    return chunk
