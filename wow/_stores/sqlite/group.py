"""A group of changes, laid out as the arguments of the one statement that commits it."""

from collections.abc import Sequence
from math import inf
from typing import Final
from zlib import crc32

from ..protocol import Change, RowKey
from .database import Procedure, to_json
from .receipts import Entry, commit_row
from .records import NewRecord
from .request_index import ANY_INDEXED, request_hash
from .rows import row_checksum

ALREADY_ASKED: Final = "a request may have a receipt"


def _item(index: int) -> str:
    return f"json_extract(value, '$[{index}]')"


def _bytes(start: int, length: int) -> str:
    return f"substr(NEW.blob, {_item(start)}, {_item(length)})"


_PARAMETERS: Final = """
    asked, blob, first, records,
    number, position, expires, checksum, hashes, receipts_checksum, receipts
"""
_RECORDS: Final = f"""
    SELECT RAISE(ROLLBACK, '{ALREADY_ASKED}') WHERE {ANY_INDEXED};
    INSERT INTO commits VALUES (
        NEW.number, NEW.position, NEW.expires, NEW.checksum, NEW.hashes, NEW.receipts_checksum,
        NEW.receipts
    );
    INSERT INTO records SELECT
        NEW.first + key, {_item(0)}, {_item(1)}, {_item(2)}, CAST({_bytes(4, 5)} AS TEXT),
        {_item(3)}
    FROM json_each(NEW.records);
"""
_ROWS: Final = f"""
    INSERT INTO rows SELECT {_item(0)}, {_bytes(1, 2)}, {_item(3)}, CAST({_bytes(4, 5)} AS TEXT)
    FROM json_each(NEW.puts) WHERE true
    ON CONFLICT (space, key) DO UPDATE SET checksum = excluded.checksum, value = excluded.value;
    -- Last: SQLite stages an insert in a temporary table if its table was read before.
    DELETE FROM rows WHERE NEW.deletes != '[]' AND rowid IN (
        SELECT r.rowid FROM json_each(NEW.deletes) AS j CROSS JOIN rows AS r INDEXED BY rows_by_key
        ON r.space = {_item(0).replace("value", "j.value")}
            AND r.key = {_bytes(1, 2).replace("value", "j.value")}
    );
"""
_APPEND: Final = Procedure("append", _PARAMETERS, _RECORDS)
_APPEND_WITH_ROWS: Final = Procedure(
    "append_with_rows", f"{_PARAMETERS}, puts, deletes", _RECORDS + _ROWS
)


class Group:
    """Every key and body goes into one blob, and JSON arrays say where each one is."""

    def __init__(self, changes: Sequence[Change], position: int) -> None:
        self.first_position = position + 1
        # Whether the group only adds, and each request that it asks about is one that it stores.
        self.plain = True
        blob = bytearray(b".")  # `substr` of an empty blob is NULL
        records: list[NewRecord] = []
        hashes: list[int] = []
        entries: list[Entry] = []
        rows: dict[RowKey, bytes | None] = {}
        expires = inf
        for change in changes:
            log, id, events = change.program, change.id, change.events
            id_bytes = id.encode()
            version = change.version - len(events)
            for body in events:
                position += 1
                version += 1
                check = crc32(body, crc32(id_bytes, position)) + version * position + log
                records.append((log, id, version, check, len(blob) + 1, len(body)))
                blob += body
            if (request := change.request) is not None:
                if (receipt := change.receipt) is None:
                    self.plain = False
                else:
                    hashes.append(request_hash(log, id_bytes, request))
                    entries.append((log, id, request, receipt))
                    if receipt.expires < expires:
                        expires = receipt.expires
            if change.rows:
                for space, key, value in change.rows:
                    rows[space, key] = value
            if change.records:
                for log, body in change.records:
                    position += 1
                    check = crc32(body, crc32(id_bytes, position)) + log
                    records.append((log, id, 0, check, len(blob) + 1, len(body)))
                    blob += body
            if change.releases or change.erases:
                self.plain = False
        self.position = position
        self.records = records
        self.hashes = hashes
        self.empty = not (records or entries or rows)
        self._blob, self._entries, self._expires = blob, entries, expires
        self.procedure = _APPEND_WITH_ROWS if rows else _APPEND
        self._rows = self._lay_out(rows) if rows else ()

    def _lay_out(self, rows: dict[RowKey, bytes | None]) -> tuple[str, str]:
        blob = self._blob
        puts, deletes = [], []
        for (space, key), value in rows.items():
            start = len(blob) + 1
            blob += key
            if value is None:
                deletes.append((space, start, len(key)))
            else:
                check = row_checksum(space, key, value)
                puts.append((space, start, len(key), check, len(blob) + 1, len(value)))
                blob += value
        return to_json(puts), to_json(deletes)

    def arguments(self, number: int, *, ask: bool) -> tuple[object, ...]:
        """For `procedure`. With `ask`, it stores nothing if one of the hashes is indexed."""
        hashes = to_json(self.hashes)
        return (
            hashes if ask else "[]",
            self._blob,
            self.first_position,
            to_json(self.records),
            *commit_row(number, self.position, self._expires, hashes, self._entries),
            *self._rows,
        )
