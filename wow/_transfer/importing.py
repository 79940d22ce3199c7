"""From the lines of an export to an empty store.

The store gives records new positions. The rows that hold old ones come before the records, so they
are kept back, a commit ends at each position that they mention, and they are written last.
"""

import math
from collections import deque
from collections.abc import Callable
from secrets import token_hex
from typing import IO, Annotated, Final

import attrs
import msgspec
from msgspec.structs import replace

from .._errors import StoreError
from .._runtime.catalog import FORMAT
from .._runtime.layout import PROGRAMS, SETTINGS, Listing, Settings, encode
from .._runtime.reading.cursors import Mark, Parked, Registration, is_pruned
from .._stores import protocol
from .._stores.protocol import MAX_KEY_BYTES, PAGE_BYTES, Change, RowKey, Store
from .exporting import Counts
from .lines import BadExportError, Receipt, Record, Row, read_lines

_GROUP: Final = 2048


class _Place(msgspec.Struct, gc=False, array_like=True):
    """As much of an envelope as says where it belongs."""

    id: str
    version: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


_decode_place: Final = msgspec.json.Decoder(_Place).decode


@attrs.define
class Imported(Counts):
    stranded_read_models: list[str] = attrs.Factory(list)
    """Those that must be rebuilt, as all must, but whose topic has been pruned."""


def import_store(
    store: Store, file: IO[bytes], on_progress: Callable[[Counts], object]
) -> Imported:
    """If this raises, the store holds a part, and the caller must throw it away."""
    importer, lines = _Importer(store, on_progress), read_lines(file)
    for number, item in lines:
        try:
            if type(item) is Record:
                importer.add_record(item)
            elif type(item) is Receipt:
                importer.add_receipt(item)
            elif type(item) is Row:
                importer.add_row(item)
        except ValueError as error:
            raise BadExportError(number, f"{error!s:.200}") from None
        except StoreError:
            deque(lines, maxlen=0)  # Damage in the export may be the cause, and shows at its end.
            raise
    return importer.finish()


class _Importer:
    def __init__(self, store: Store, on_progress: Callable[[Counts], object]) -> None:
        self._store = store
        self._on_progress = on_progress
        self._counts = Imported()
        self._group: list[Change] = []
        self._group_bytes = 0
        self._listings: dict[int, Listing] = {}  # by each of their logs
        self._read_models: list[tuple[int, str, str | None]] = []  # program, name, topic
        self._kept_back: dict[RowKey, Mark | Parked] = {}
        self._old_position = 0
        self._awaited: list[int] = []  # old positions, the lowest last
        self._new_positions: dict[int, int] = {}

    def add_row(self, row: Row) -> None:
        key = row.key_base64 if row.key is None else row.key.encode()
        if key is None or len(key) > MAX_KEY_BYTES:
            raise ValueError(f"a row needs a key, of at most {MAX_KEY_BYTES:,} bytes")
        if self._old_position:
            raise ValueError("a row follows the records. Keep the lines in their order")
        self._counts.rows += 1
        value = bytes(row.value)
        number, _, table = row.space.partition("/")
        if table == "cursors":
            self._kept_back[row.space, key] = msgspec.json.decode(value, type=Mark)
        elif table == "parked":
            self._kept_back[row.space, key] = msgspec.json.decode(value, type=Parked)
        else:
            if table == "consumers":
                value = self._renew(int(number), key.decode(), value)
            elif row.space == PROGRAMS:
                it = msgspec.json.decode(value, type=Listing)
                self._listings |= dict.fromkeys((it.number, it.erasures, *it.topics.values()), it)
            elif (row.space, key) == (SETTINGS, b"store"):
                found = msgspec.json.decode(value, type=Settings).format
                if found > FORMAT:
                    raise ValueError(f"the records have the newer format {found}. Upgrade wow")
            self._stage(Change(0, "", rows=[(row.space, key, value)]), len(value))

    def add_record(self, record: Record) -> None:
        log, body = record.log, bytes(record.body)
        if record.position <= self._old_position:
            raise ValueError("this record is repeated, or out of order")
        if (listing := self._listings.get(log)) is None:
            raise ValueError(f"no program above has log {log}")
        if not self._old_position:
            self._awaited = sorted(set(map(_last_passed, self._kept_back.values())), reverse=True)
        while self._awaited and self._awaited[-1] < record.position:
            self._flush()
            self._new_positions[self._awaited.pop()] = self._store.last_position()
        self._old_position = record.position
        if log == listing.number:
            place = _decode_place(body)
            change = Change(log, place.id, version=place.version, events=[body])
        elif log == listing.erasures:
            id = msgspec.json.decode(body, type=str)
            change = Change(listing.number, id, records=((log, body),))
        else:
            change = Change(listing.number, _decode_place(body).id, records=((log, body),))
        self._counts.records += 1
        self._stage(change, len(body))

    def add_receipt(self, it: Receipt) -> None:
        receipt = protocol.Receipt(bytes(it.body), math.inf if it.expires is None else it.expires)
        self._counts.receipts += 1
        change = Change(it.program, it.id, receipts={it.request.encode(): receipt})
        self._stage(change, len(receipt.body))

    def finish(self) -> Imported:
        self._flush()
        end = self._store.last_position()
        for (space, key), old in self._kept_back.items():
            passed = _last_passed(old)
            position = self._new_positions.get(passed, end) + old.position - passed
            value = encode(replace(old, position=position))
            self._stage(Change(0, "", rows=[(space, key, value)]), len(value))
        self._flush()
        self._counts.stranded_read_models = [
            name
            for number, name, topic in self._read_models
            if is_pruned(self._store, number, topic)
        ]
        return self._counts

    def _renew(self, number: int, name: str, value: bytes) -> bytes:
        """A read model's own file holds old positions, so a new life has it rebuilt."""
        registration = msgspec.json.decode(value, type=Registration)
        if registration.kind != "read model":
            return value
        self._read_models.append((number, name, registration.topic))
        return encode(replace(registration, life=token_hex(12)))

    def _stage(self, change: Change, size_bytes: int) -> None:
        self._group.append(change)
        self._group_bytes += size_bytes
        if len(self._group) >= _GROUP or self._group_bytes >= PAGE_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._group:
            self._store.commit(self._group, now=0)
            self._store.tidy()
            self._group, self._group_bytes = [], 0
            self._on_progress(self._counts)


def _last_passed(row: Mark | Parked) -> int:
    """A mark is at the last record that was handled, and a parked id at the first that was not."""
    return row.position - isinstance(row, Parked)
