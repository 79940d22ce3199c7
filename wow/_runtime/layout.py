"""Where a program's rows are kept in the store, and what is in them."""

from datetime import datetime, timedelta
from typing import Final

import msgspec

from .._model.ledger import ABSENT, AT_ONCE, Ledger, Standing
from .._model.program import AnyProgram, Entity
from .._model.step import Step
from .._stores.protocol import RowWrite

PRESENT: Final = b"1"
_TIME_BYTES: Final = 8
_MICROSECOND: Final = timedelta(microseconds=1)


class Head(msgspec.Struct, gc=False, omit_defaults=True):
    """An id's ledger and, for an entity, its state. An aggregate has one only if it needs one."""

    version: int
    ledger: Ledger
    schema: int = 0
    state: msgspec.Raw = ABSENT


class Snapshot(msgspec.Struct, gc=False):
    code: str
    version: int
    state: msgspec.Raw


encode: Final = msgspec.json.Encoder().encode
decode_head: Final = msgspec.json.Decoder(Head).decode
decode_snapshot: Final = msgspec.json.Decoder(Snapshot).decode


class Spaces:
    """The spaces of the program with a given number. All are keyed by id, except `due`."""

    def __init__(self, number: int) -> None:
        self.heads = f"{number}/heads"
        self.snapshots = f"{number}/snapshots"
        self.due = f"{number}/due"  # keyed by `due_key`
        self.under_way = f"{number}/under_way"
        self.suspended = f"{number}/suspended"

    def rows_for(
        self, program: AnyProgram, id: str, before: Standing, step: Step
    ) -> list[RowWrite]:
        """The rows that change in a step."""
        key, after = id.encode(), step.after
        old, new = before.ledger, after.ledger
        head = Head(after.version, new, program.schema)
        if isinstance(program, Entity) and after.version:
            head.state = msgspec.Raw(step.state_json or program.states.encode(after.state))
        rows: list[RowWrite] = [(self.heads, key, encode(head))]
        if old.due != new.due:
            if old.due is not None:
                rows.append((self.due, due_key(old.due, id), None))
            if new.due is not None:
                rows.append((self.due, due_key(new.due, id), PRESENT))
        if old.under_way != new.under_way:
            rows.append((self.under_way, key, PRESENT if new.under_way else None))
        if old.defect is not new.defect:
            rows.append((self.suspended, key, PRESENT if new.defect else None))
        return rows


def due_key(at: datetime, id: str = "") -> bytes:
    return ((at - AT_ONCE) // _MICROSECOND).to_bytes(_TIME_BYTES) + id.encode()


def due_time(key: bytes) -> datetime:
    return AT_ONCE + int.from_bytes(key[:_TIME_BYTES]) * _MICROSECOND


def due_id(key: bytes) -> str:
    return key[_TIME_BYTES:].decode()
