"""A group of changes, laid out as the arguments of the one statement that commits it.

All bytes go into one blob, and JSON objects say where they are. An item of such an object stands
for two byte strings, one after the other: its key is `start << 32 | checksum`, and its value is
`second length << 32 | first length`. Shifts cost SQLite a fraction of what `json_extract` does.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import repeat
from math import inf
from typing import Final

from xxhash import xxh32_intdigest as xxh32

from ..protocol import Change
from .database import Procedure, encode_lines, high, low, pack, to_json
from .receipts import Entry, commit_row
from .records import Head
from .request_index import ANY_INDEXED, request_hashes

ALREADY_ASKED: Final = "a request may have a receipt"

_START: Final = high("j.key")
_CHECKSUM: Final = low("j.key")
_FIRST: Final = f"substr(NEW.blob, {_START} + 1, {low('j.value')})"
_SECOND: Final = f"substr(NEW.blob, {_START} + 1 + {low('j.value')}, {high('j.value')})"

_PARAMETERS: Final = """
    ask, blob, first, records,
    number, position, expires, checksum, hashes, receipts_checksum, receipts
"""
_RECORDS: Final = f"""
    SELECT RAISE(ROLLBACK, '{ALREADY_ASKED}') WHERE NEW.ask AND {ANY_INDEXED};
    INSERT INTO commits VALUES (
        NEW.number, NEW.position, NEW.expires, NEW.checksum, NEW.hashes, NEW.receipts_checksum,
        NEW.receipts
    );
    -- The first record starts the blob. SQLite gives each of the others the next position.
    INSERT INTO records SELECT
        iif({_START} = 1, NEW.first, NULL), {_CHECKSUM},
        CAST({_FIRST} AS TEXT), CAST({_SECOND} AS TEXT)
    FROM json_each(NEW.records) AS j;
"""
_ROWS: Final = f"""
    INSERT INTO rows SELECT spaces.key, {_FIRST}, {_CHECKSUM}, CAST({_SECOND} AS TEXT)
    FROM json_each(NEW.puts) AS spaces CROSS JOIN json_each(spaces.value) AS j WHERE true
    ON CONFLICT (space, key) DO UPDATE SET checksum = excluded.checksum, value = excluded.value;
    -- Last: SQLite stages an insert in a temporary table if its table was read before.
    DELETE FROM rows WHERE NEW.deletes != '{{}}' AND rowid IN (
        SELECT r.rowid FROM json_each(NEW.deletes) AS spaces CROSS JOIN json_each(spaces.value) AS j
        CROSS JOIN rows AS r INDEXED BY rows_by_key ON r.space = spaces.key AND r.key = {_FIRST}
    );
"""
_APPEND: Final = Procedure("append", _PARAMETERS, _RECORDS)
_APPEND_WITH_ROWS: Final = Procedure(
    "append_with_rows", f"{_PARAMETERS}, puts, deletes", _RECORDS + _ROWS
)


class Group:
    def __init__(self, changes: Sequence[Change], position: int) -> None:
        self.first_position = position + 1
        # Whether the group only adds, and each request that it asks about is one that it stores.
        self.plain = True
        heads: list[Head] = []
        bodies: list[bytes] = []
        entries: list[Entry] = []
        rows: defaultdict[str, dict[bytes, bytes | None]] = defaultdict(dict)
        expires = inf
        for change in changes:
            program, id, events = change.program, change.id, change.events
            if len(events) == 1:
                heads.append((program, id, change.version))
            elif events:
                first = change.version - len(events) + 1
                heads += zip(repeat(program), repeat(id), range(first, change.version + 1))
            bodies += events
            for request, receipt in change.receipts.items():
                if receipt is None:
                    self.plain = False
                else:
                    entries.append((program, id, request, receipt))
                    if receipt.expires < expires:
                        expires = receipt.expires
            if change.rows:
                for space, key, value in change.rows:
                    rows[space][key] = value
            if change.records:
                for log, body in change.records:
                    heads.append((log, id, 0))
                    bodies.append(body)
            if change.releases or change.erases:
                self.plain = False
        self.position = position + len(heads)
        self.heads = heads
        self.hashes = request_hashes(entries)
        self.empty = not (heads or entries or rows)
        self._entries, self._expires = pack(entries), expires
        self._blob = bytearray(b".")  # `substr` of an empty blob is NULL
        self._records = _lay_out_records(heads, bodies, position, self._blob)
        self.records_bytes = len(self._blob)
        self._rows = _lay_out_rows(rows, self._blob) if rows else ()
        self.size_bytes = len(self._blob) + len(self._entries)
        self.procedure = _APPEND_WITH_ROWS if rows else _APPEND

    def arguments(self, number: int, *, ask: bool) -> tuple[object, ...]:
        """For `procedure`. With `ask`, it stores nothing if one of the hashes is indexed."""
        return (
            int(ask),
            self._blob,
            self.first_position,
            self._records,
            *commit_row(number, self.position, self._expires, self.hashes, self._entries),
            *self._rows,
        )


def _lay_out_records(heads: list[Head], bodies: list[bytes], position: int, blob: bytearray) -> str:
    """Add the records that follow a position to the blob, and give their places."""
    places = {}
    for head, body in zip(encode_lines(heads).split(b"\n"), bodies, strict=False):
        position += 1
        places[len(blob) << 32 | xxh32(body, xxh32(head, position))] = len(body) << 32 | len(head)
        blob += head
        blob += body
    return to_json(places)


def _lay_out_rows(
    rows: Mapping[str, Mapping[bytes, bytes | None]], blob: bytearray
) -> tuple[str, str]:
    """Add rows to the blob, and give the places of those to put and to delete, by space."""
    puts: defaultdict[str, dict[int, int]] = defaultdict(dict)
    deletes: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for space, values in rows.items():
        seed = xxh32(space.encode())
        for key, value in values.items():
            if value is None:
                # In place of a checksum, what tells an empty key from the one that follows it.
                deletes[space][len(blob) << 32 | len(key)] = len(key)
                blob += key
            else:
                check = xxh32(value, xxh32(key, seed))
                puts[space][len(blob) << 32 | check] = len(value) << 32 | len(key)
                blob += key
                blob += value
    return to_json(puts), to_json(deletes)
