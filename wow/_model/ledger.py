"""Where one id stands: its state, and the ledger of the work that the state holds.

These values are immutable, and are stored as JSON just as they are declared here.
"""

import hashlib
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Final, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

AT_ONCE: Final = datetime.min.replace(tzinfo=UTC)
ABSENT: Final = msgspec.Raw()

Kind: TypeAlias = Literal["timer", "run", "run_once", "send", "create"]


class Entry(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """One incarnation of the work under a key."""

    kind: Kind
    value: msgspec.Raw  # a timer's message, an operation, or a message to another id
    schema: int = 0
    at: datetime | None = None  # of a timer
    droppable: bool = False
    unknown: msgspec.Raw = ABSENT
    receiver: tuple[str, str] | None = None  # program name, id

    incarnation: int = 0
    correlation_id: str = ""
    causation_id: str = ""
    traceparent: str | None = None
    # "claimed" is committed just before a RunOnce runs, so that it is never run again.
    status: Literal["pending", "claimed", "held", "finished"] = "pending"
    failures: int = 0
    last_error: str | None = None
    retry_at: datetime | None = None


class Held(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """A report, or another id's message, that waits behind a suspension."""

    value: msgspec.Raw = ABSENT  # absent if the report could not be stored
    schema: int = 0
    key: str | None = None  # the work that reported, or None for a message
    incarnation: int = 0
    request_id: str | None = None
    sender: str | None = None
    correlation_id: str | None = None
    causation_id: str | None = None
    creating: bool = False


class Defect(msgspec.Struct, frozen=True, gc=False):
    """Why an id is suspended."""

    at: datetime
    error: str
    traceback: str


class Ledger(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    # Random, and new for each life of each id. Idempotency keys derive from it alone, so that
    # they outlast a rename or an export, and differ after an erase or in another store.
    life: str
    incarnations: int = 0
    work: Mapping[str, Entry] = {}
    indexed: Mapping[str, bytes] = {}  # the id's sort key in each index
    held: tuple[Held, ...] = ()
    defect: Defect | None = None  # caused by the first of `held`
    # These two follow from the rest. They are kept because every message asks for them.
    due: datetime | None = None  # when the lane next has something to do with no caller
    under_way: bool = False  # an operation or a send has yet to report

    def idempotency_key(self, entry: Entry) -> str:
        text = f"{self.life}:{entry.incarnation}"
        return hashlib.blake2b(text.encode(), digest_size=20).hexdigest()

    def current(self, key: str, incarnation: int) -> Entry | None:
        """The entry, unless that incarnation has ended or finished."""
        entry = self.work.get(key)
        if entry is None or entry.incarnation != incarnation or entry.status == "finished":
            return None
        return entry

    def revise(self, **changes: Any) -> "Ledger":
        """A copy with these changes, and with what follows from them."""
        ledger = replace(self, **changes)
        due, under_way = AT_ONCE if ledger.held else None, False
        for entry in ledger.work.values():
            if entry.status != "finished":
                under_way = under_way or entry.kind != "timer"
                time = entry.at or entry.retry_at
                if time is not None and (due is None or time < due):
                    due = time
        return replace(ledger, due=None if ledger.defect else due, under_way=under_way)

    def amend(self, key: str, **changes: Any) -> "Ledger":
        return self.revise(work={**self.work, key: replace(self.work[key], **changes)})


class Standing(msgspec.Struct, frozen=True, gc=False):
    version: int  # an aggregate's count of events, or an entity's of steps; 0 until it exists
    state: Any
    ledger: Ledger
