"""The reading half of the store. Each read is one statement, so it sees only whole commits."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Final

import msgspec

from ..protocol import (
    MAX_KEY_BYTES,
    PAGE_BYTES,
    LogPage,
    Receipt,
    RequestKey,
    RowKey,
    Stream,
    StreamRange,
)
from .arrays import columns
from .group import locate
from .link import Link, Row, Server
from .sums import (
    receipt_checksum,
    record_checksum,
    request_hashes,
    row_checksum,
    space_hash,
)

_MAX_PAGE: Final = 16_384
_PAST_ALL_KEYS: Final = b"\xff" * (MAX_KEY_BYTES + 1)


def _page(query: str, column: str) -> str:
    """The rows of an ordered query, up to the one with which `column` has filled a page."""
    return f"""
        SELECT * FROM (
            SELECT *, sum(octet_length({column})) OVER (ROWS UNBOUNDED PRECEDING) AS bytes
            FROM ({query}) AS found
        ) AS sized WHERE bytes - octet_length({column}) < {PAGE_BYTES}
    """


_GET: Final = """
    SELECT n, value, checksum
    FROM unnest(%b::bigint[], %b::bytea[]) WITH ORDINALITY AS a (space_hash, key, n),
    LATERAL (SELECT * FROM rows WHERE (space_hash, key) = (a.space_hash, a.key) OFFSET 0) AS r
"""
_SCAN: Final = _page(
    """SELECT key, value, checksum FROM rows WHERE space_hash = %s AND key >= %s AND key < %s
    ORDER BY key {} LIMIT %s""",
    "value",
)
_SPACES: Final = """
    WITH RECURSIVE found AS (
        (SELECT space_hash, space FROM rows ORDER BY space_hash LIMIT 1)
        UNION ALL SELECT next.* FROM found, LATERAL (
            SELECT space_hash, space FROM rows WHERE space_hash > found.space_hash
            ORDER BY space_hash LIMIT 1
        ) AS next
    ) SELECT space FROM found ORDER BY space
"""
_STREAM: Final = _page(
    """SELECT version, checksum, body FROM records
    WHERE id = a.id AND log = a.log AND version > a.after ORDER BY version LIMIT a.most""",
    "body",
)
_STREAMS: Final = f"""
    SELECT (SELECT version FROM records WHERE id = a.id AND log = a.log AND version IS NOT NULL
        ORDER BY version DESC LIMIT 1), page.*
    FROM unnest(%b::bigint[], %b::bytea[], %b::bigint[], %b::bigint[])
        WITH ORDINALITY AS a (log, id, after, most, n),
    LATERAL (SELECT array_agg(checksum), array_agg(body) FROM ({_STREAM}) AS p) AS page
    ORDER BY n
"""
_STREAM_IDS: Final = """
    SELECT id FROM records WHERE log = %s AND version = 1 AND id > %s ORDER BY id LIMIT %s
"""
_LOG_PAGE: Final = _page(
    """SELECT position, id, coalesce(version, 0) AS version, checksum, body FROM records
    WHERE log = %s AND position > %s ORDER BY position LIMIT %s""",
    "body",
)
_LOG: Final = f"""
    SELECT (SELECT position FROM counter), max(bytes), array_agg(position), array_agg(id),
        array_agg(version), array_agg(checksum), array_agg(body)
    FROM ({_LOG_PAGE}) AS page
"""
_RECEIPT: Final = "program, id, request, body, expires, checksum"
_RECEIPTS: Final = f"""
    SELECT n, r.*
    FROM unnest(%b::bigint[], %b::bigint[], %b::bigint[], %b::bytea[], %b::bytea[])
        WITH ORDINALITY AS a (owner_hash, request_hash, program, id, request, n),
    LATERAL (
        SELECT {_RECEIPT} FROM receipts WHERE (owner_hash, request_hash, program, id, request)
            = (a.owner_hash, a.request_hash, a.program, a.id, a.request) OFFSET 0
    ) AS r
"""
_ALL_RECEIPTS: Final = f"""
    SELECT owner_hash, request_hash, {_RECEIPT} FROM receipts
    WHERE (owner_hash, request_hash) > (%s, %s) ORDER BY owner_hash, request_hash
    FETCH FIRST (%s) ROWS WITH TIES
"""
_GAP: Final = """
    SELECT id, version - 1 FROM records AS r
    WHERE log = %s AND position > %s AND position <= %s AND version > 1 AND NOT EXISTS (
        SELECT FROM records WHERE id = r.id AND log = r.log AND version = r.version - 1 OFFSET 0
    ) LIMIT 1
"""
_NEXT_LOG: Final = "SELECT min(log) FROM records WHERE log > %s"


class Reads:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: list[Link] = []  # as many as have ever been in use at once

    def get(self, keys: Sequence[RowKey]) -> list[bytes | None]:
        values: list[bytes | None] = [None] * len(keys)
        wanted = columns("ib", [(space_hash(space), key) for space, key in keys])
        for number, value, checksum in self._read(_GET, *wanted):
            space, key = keys[number - 1]
            values[number - 1] = self._checked_row(space, key, value, checksum)
        return values

    def scan(
        self, space: str, start: bytes, stop: bytes | None, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        query = _SCAN.format("DESC" if reverse else "ASC")
        stop = _PAST_ALL_KEYS if stop is None else stop
        rows = self._read(query, space_hash(space), start, stop, min(limit, _MAX_PAGE))
        return [(key, self._checked_row(space, key, value, check)) for key, value, check, _ in rows]

    def spaces(self) -> list[str]:
        return [space.decode() for (space,) in self._read(_SPACES)]

    def streams(self, ranges: Sequence[StreamRange]) -> list[Stream]:
        wanted = [(log, id.encode(), after, min(n, _MAX_PAGE)) for log, id, after, n in ranges]
        streams = []
        found = self._read(_STREAMS, *columns("ibii", wanted))
        for (log, id, version, _), (length, checksums, bodies) in zip(wanted, found, strict=True):
            for body, checksum in zip(bodies or (), checksums or (), strict=True):
                version += 1
                if record_checksum(log, id, version, body) != checksum:
                    raise self._server.damaged(
                        f"event {version} of {id.decode()!r} in log {log} is missing, or fails "
                        "its checksum"
                    )
            streams.append(Stream(bodies or [], length or 0))
        return streams

    def stream_ids(self, program: int, after: str, limit: int) -> list[str]:
        rows = self._read(_STREAM_IDS, program, after.encode(), min(limit, _MAX_PAGE))
        return [id.decode() for (id,) in rows]

    def read_log(self, log: int, after: int, limit: int) -> LogPage:
        limit = min(limit, _MAX_PAGE)
        [(end, size, *found)] = self._read(_LOG, log, after, limit)
        if size is None:
            return LogPage([], [], max(after, end))
        for position, id, version, checksum, body in zip(*found, strict=True):
            if record_checksum(log, id, version, body) != checksum:
                raise self._server.damaged(f"the record at position {position} fails its checksum")
        positions, bodies = found[0], found[-1]
        is_full = len(positions) == limit or size >= PAGE_BYTES
        return LogPage(positions, bodies, positions[-1] if is_full else end)

    def count_log(self, log: int, after: int) -> int:
        query = "SELECT count(*) FROM records WHERE log = %s AND position > %s"
        return int(self._read(query, log, after)[0][0])

    def last_position(self) -> int:
        return int(self._read("SELECT position FROM counter")[0][0])

    def receipts(self, keys: Sequence[RequestKey], now: float) -> list[Receipt | None]:
        receipts: list[Receipt | None] = [None] * len(keys)
        for number, *row in self._read(_RECEIPTS, *columns("iiibb", [locate(*it) for it in keys])):
            _, receipt = self._checked_receipt(*row)
            if now < receipt.expires:
                receipts[number - 1] = receipt
        return receipts

    def scan_receipts(
        self, token: bytes, limit: int
    ) -> tuple[list[tuple[RequestKey, Receipt]], bytes | None]:
        after = msgspec.json.decode(token, type=tuple[int, int]) if token else (-1, -1)
        rows = self._read(_ALL_RECEIPTS, *after, min(limit, _MAX_PAGE))
        page = [self._checked_receipt(*row[2:]) for row in rows]
        return page, msgspec.json.encode(rows[-1][:2]) if rows else None

    def verify(self) -> None:
        log = -1
        while (log := self._read(_NEXT_LOG, log)[0][0]) is not None:
            after = 0
            while (page := self.read_log(log, after, _MAX_PAGE)).positions:
                for id, version in self._read(_GAP, log, after, page.through):
                    missing = f"event {version} of {id.decode()!r} in log {log} is missing"
                    raise self._server.damaged(missing)
                after = page.through
        for space in self.spaces():
            start = b""
            while rows := self.scan(space, start, None, _MAX_PAGE):
                start = rows[-1][0] + b"\0"
        token: bytes | None = b""
        while token is not None:
            _, token = self.scan_receipts(token, _MAX_PAGE)

    def close(self) -> None:
        for link in self._idle:
            link.close()

    def _read(self, query: str, *arguments: object) -> list[Row]:
        link = Link(self._server)
        with suppress(IndexError):
            link = self._idle.pop()
        try:
            return link.rows(query, *arguments)
        finally:
            self._idle.append(link)

    def _checked_row(self, space: str, key: bytes, value: bytes, checksum: int) -> bytes:
        if row_checksum(space.encode(), key, value) != checksum:
            raise self._server.damaged(f"a row of the space {space!r} fails its checksum")
        return value

    def _checked_receipt(
        self, program: int, id: bytes, request: bytes, body: bytes, expires: float, checksum: int
    ) -> tuple[RequestKey, Receipt]:
        if receipt_checksum(request_hashes(program, id, request)[1], body) != checksum:
            raise self._server.damaged(f"a receipt of program {program} fails its checksum")
        return (program, id.decode(), request), Receipt(body, expires)
