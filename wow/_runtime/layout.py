"""Where a program's rows are kept in the store, and what is in them."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any, Final

import msgspec

from .._model.ledger import ABSENT, AT_ONCE, Ledger, Standing
from .._model.program import AnyProgram, Entity
from .._model.step import Step
from .._stores.protocol import RowWrite, Store

SETTINGS: Final = "settings"
PROGRAMS: Final = "programs"  # by name
RENAMED: Final = "renamed"  # by old name

PRESENT: Final = b"1"
_TIME_BYTES: Final = 8
_MICROSECOND: Final = timedelta(microseconds=1)


class Settings(msgspec.Struct, frozen=True):
    format: int
    partitions: int
    next_log: int = 1
    revision: int = 0  # counts the changes to the catalog


class Listing(msgspec.Struct, frozen=True):
    """A program in the catalog."""

    number: int  # of its spaces, and of its log of events
    kind: str
    erasures: int  # the log of the ids that were erased, until every consumer has been told
    topics: dict[str, int] = {}  # the log of each topic that it has ever had
    index_code: str | None = None  # what its indexes were built by; None during a rebuild
    schema: int = 0  # how many migrations it was last deployed with
    shapes: dict[str, Any] = {}  # of its types then, by role
    index_target: str | None = None  # its index code then

    @property
    def code(self) -> object:
        """What the nodes that step a program must agree on."""
        return self.number, self.schema, self.shapes, self.index_target


class Head(msgspec.Struct, gc=False, omit_defaults=True):
    """An id's ledger and, for an entity, its state. An aggregate has one only if it needs one."""

    version: int
    ledger: Ledger
    schema: int = 0
    state: msgspec.Raw = ABSENT


class Snapshot(msgspec.Struct, gc=False):
    code: str
    version: int
    schema: int
    state: msgspec.Raw


encode: Final = msgspec.json.Encoder().encode
decode_head: Final = msgspec.json.Decoder(Head).decode
decode_snapshot: Final = msgspec.json.Decoder(Snapshot).decode


class Spaces:
    """The spaces of the program with a given number. They are keyed by id unless they say so."""

    def __init__(self, number: int) -> None:
        self.heads = f"{number}/heads"
        self.snapshots = f"{number}/snapshots"
        self.due = f"{number}/due"  # keyed by `due_key`
        self.under_way = f"{number}/under_way"
        self.suspended = f"{number}/suspended"
        self._indexes = f"{number}/index/"

    def index(self, name: str) -> str:
        """Keyed by sort key and then id, and holding `[id, value]`."""
        return self._indexes + name

    def rows_for(
        self, program: AnyProgram, id: str, before: Standing, step: Step
    ) -> list[RowWrite]:
        """The rows that change in a step."""
        head = Head(step.version, step.ledger, program.schema)
        if isinstance(program, Entity) and step.version:
            head.state = msgspec.Raw(step.state_json or program.states.encode(step.state))
        rows: list[RowWrite] = [(self.heads, id.encode(), encode(head))]
        if step.ledger is not before.ledger:
            rows += self._rows_from_ledger(id, before.ledger, step.ledger, step.index_values or {})
        return rows

    def rows_to_erase(self, id: str, ledger: Ledger) -> list[RowWrite]:
        rows: list[RowWrite] = [
            (space, id.encode(), None) for space in (self.heads, self.snapshots)
        ]
        return rows + self._rows_from_ledger(id, ledger, Ledger(""), {})

    def _rows_from_ledger(
        self, id: str, old: Ledger, new: Ledger, index_values: Mapping[str, bytes]
    ) -> list[RowWrite]:
        key = id.encode()
        rows: list[RowWrite] = []
        if old.due != new.due:
            if old.due is not None:
                rows.append((self.due, due_key(old.due, id), None))
            if new.due is not None:
                rows.append((self.due, due_key(new.due, id), PRESENT))
        if old.under_way != new.under_way:
            rows.append((self.under_way, key, PRESENT if new.under_way else None))
        if old.defect is not new.defect:
            rows.append((self.suspended, key, PRESENT if new.defect else None))
        for name, sort_key in old.indexed.items():
            if new.indexed.get(name) != sort_key:
                rows.append((self.index(name), sort_key + key, None))
        for name, value in index_values.items():
            rows.append(
                (self.index(name), new.indexed[name] + key, encode((id, msgspec.Raw(value))))
            )
        return rows


def row_pages(
    store: Store, space: str, start: bytes = b"", stop: bytes | None = None, size: int = 1000
) -> Iterator[list[tuple[bytes, bytes]]]:
    """The rows of a space. It blocks."""
    while page := store.scan(space, start, stop, size):
        yield page
        start = page[-1][0] + b"\0"


def id_pages(
    store: Store, listing: Listing, after: str = "", size: int = 256
) -> Iterator[list[str]]:
    """A program's ids that exist, in order. It blocks, and a page may be empty."""
    if listing.kind == "aggregate":
        while ids := store.stream_ids(listing.number, after, size):
            yield ids
            after = ids[-1]
    else:
        start = after.encode() + b"\0"
        for rows in row_pages(store, Spaces(listing.number).heads, start, size=size):
            yield [key.decode() for key, head in rows if decode_head(head).version]


def due_key(at: datetime, id: str = "") -> bytes:
    return ((at - AT_ONCE) // _MICROSECOND).to_bytes(_TIME_BYTES) + id.encode()


def due_time(key: bytes) -> datetime:
    return AT_ONCE + int.from_bytes(key[:_TIME_BYTES]) * _MICROSECOND


def due_id(key: bytes) -> str:
    return key[_TIME_BYTES:].decode()
