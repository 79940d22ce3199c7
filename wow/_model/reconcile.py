"""Comparing the work that a state holds with the work in its ledger, key by key."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Final

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from .._codec import Codec
from .._errors import DefinitionError, InvalidValueError
from .._limits import encode_name
from .context import Context
from .ledger import AT_ONCE, Entry, Ledger
from .program import AnyProgram, Entity, Program
from .work import Create, Delivery, Run, RunOnce, Timer, Work

_OPERATIONS: Final = (Run, RunOnce)


class BrokenRule(Exception):
    """`work` returned something that the rules of work forbid."""


def reconcile(
    program: AnyProgram, ledger: Ledger, wanted: Mapping[str, Work], ctx: Context, version: int
) -> Ledger:
    """A new key starts, an equal one goes on, a missing one ends, and a changed one does both."""
    if type(wanted) is not dict and not isinstance(wanted, Mapping):
        raise BrokenRule(f"work must return a mapping, got {type(wanted).__name__}")
    incarnations = ledger.incarnations
    entries = {}
    for key, work in wanted.items():
        try:
            key = encode_name("its key", key).decode()
            entry = _describe(program, work)
        except (InvalidValueError, DefinitionError) as error:
            raise InvalidValueError(f"work {key!r}: {error}") from None
        except BrokenRule as error:
            raise BrokenRule(f"work {key!r}: {error}") from None
        stored = ledger.work.get(key)
        if stored is not None and _is_same(program, stored, entry, work):
            entries[key] = stored
            continue
        incarnations += 1
        cause = f"{program.name}/{ctx.id}/{version}"
        entries[key] = replace(
            entry,
            incarnation=incarnations,
            correlation_id=ctx.correlation_id or cause,
            causation_id=cause,
            traceparent=ctx.traceparent,
        )

    if incarnations == ledger.incarnations and len(entries) == len(ledger.work):
        return ledger
    for key, stored in ledger.work.items():
        if entries.get(key) is not stored and _must_report(stored):
            raise BrokenRule(
                f"work {key!r} was {'changed' if key in entries else 'dropped'} before it "
                "reported, which would lose its outcome. Keep it until it reports, or make it a "
                "Run with droppable=True"
            )
    return ledger.revise(work=entries, incarnations=incarnations)


def load_stored(codec: Codec[Any], value: Raw, schema: int) -> Any:
    return codec.load(msgspec.json.decode(value), schema)


def _must_report(entry: Entry) -> bool:
    return entry.status != "finished" and entry.kind != "timer" and not entry.droppable


def _payload(program: AnyProgram, work: Work) -> tuple[Codec[Any], object]:
    # Not a `match`, whose class patterns take several times as long.
    if isinstance(work, Timer):
        return program.reports, work.message
    if isinstance(work, _OPERATIONS):
        return program.operation_codec(type(work.operation)), work.operation
    if not isinstance(work, Delivery):
        kind = type(work).__name__
        raise BrokenRule(f"expected a Timer, Run, RunOnce, Send or Create, got {kind}")
    creating = isinstance(work, Create)
    if creating and not isinstance(work.program, Entity):
        raise BrokenRule(f"Create takes a wow.Entity, got {work.program!r}")
    if not isinstance(work.program, Program):
        raise BrokenRule(f"Send takes a wow.Aggregate or a wow.Entity, got {work.program!r}")
    return work.program.codec_for(creating=creating), work.message


def _describe(program: AnyProgram, work: Work) -> Entry:
    codec, payload = _payload(program, work)
    value = Raw(codec.check(payload)[0])
    if isinstance(work, Timer):
        return Entry("timer", value, program.schema, _in_utc(work.at))
    if isinstance(work, Run):
        return Entry("run", value, program.schema, droppable=bool(work.droppable))
    if isinstance(work, RunOnce):
        unknown = Raw(program.reports.check(work.unknown)[0])
        return Entry("run_once", value, program.schema, unknown=unknown)
    assert isinstance(work, Delivery)
    # A mistake in these would otherwise show only after the receiver had applied the message.
    program.reports.check(work.accepted)
    if not callable(work.rejected):
        raise BrokenRule("rejected must be a function from a wow.Rejected to a report")
    return Entry(
        "create" if isinstance(work, Create) else "send",
        value,
        work.program.schema,
        receiver=(work.program.name, encode_name("the receiver's id", work.id).decode()),
    )


def _in_utc(at: datetime) -> datetime:
    """Unlike `astimezone`, this gives a plain datetime for a subclass too."""
    try:
        return AT_ONCE + datetime.__sub__(at, AT_ONCE)
    except OverflowError:
        raise InvalidValueError(f"{at} is outside the years 1 to 9999 in UTC") from None


def _is_same(program: AnyProgram, stored: Entry, entry: Entry, work: Work) -> bool:
    if (stored.kind, stored.at, stored.droppable, stored.receiver) != (
        entry.kind,
        entry.at,
        entry.droppable,
        entry.receiver,
    ):
        return False
    if (stored.value, stored.unknown, stored.schema) == (entry.value, entry.unknown, entry.schema):
        return True
    # Equal values may have been written differently: before a migration, or before a new field.
    codec, payload = _payload(program, work)
    try:
        return bool(load_stored(codec, stored.value, stored.schema) == payload) and (
            not isinstance(work, RunOnce)
            or load_stored(program.reports, stored.unknown, stored.schema) == work.unknown
        )
    except InvalidValueError:
        return False
