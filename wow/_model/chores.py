"""The steps that no caller sends: timers, reports, failures, and an operator's decisions.

Nobody waits to be told of a defect in one of these, so it suspends the id instead of raising.
Each function gives the standing back unchanged if what it was meant for has since ended.
"""

import traceback
from collections.abc import Callable
from datetime import datetime
from typing import Any, Final

from msgspec import Raw
from msgspec.structs import replace

from .._errors import DefectError, InvalidValueError, Rejected, WowError
from .answers import REFUSALS, delivery_key, record_acceptance, record_refusal
from .context import Context
from .faults import call, invalid
from .ledger import ABSENT, Defect, Entry, Held, Ledger, Standing
from .program import AnyProgram
from .reconcile import load_stored
from .step import Step, react
from .work import Delivery

_MAX_ERROR_CHARS: Final = 2000
_MAX_TRACEBACK_CHARS: Final = 16000


def with_ledger(before: Standing, ledger: Ledger) -> Step:
    step = Step(before)
    step.ledger = ledger
    return step


def handle_due(program: AnyProgram, before: Standing, ctx: Context) -> Step:
    """Do the first thing that is due: something that was held, a timer, or the end of a backoff."""
    ledger = before.ledger
    if ledger.due is None or ledger.due > ctx.now:
        return Step(before)
    if ledger.held:
        held, before = _pop_held(before)
        if held.key is None:
            return _release_message(program, before, ctx, held)
        return _release_report(program, before, ctx, held.key, held)
    _, key = min(
        (entry.incarnation, key)
        for key, entry in ledger.work.items()
        if entry.status != "finished" and ledger.due in (entry.at, entry.retry_at)
    )
    entry = ledger.work[key]
    if entry.kind != "timer":
        return with_ledger(before, ledger.amend(key, retry_at=None))
    return _react_or_suspend(
        program, before, ctx, key, _held(key, entry, entry.value, entry.schema)
    )


def report(
    program: AnyProgram, before: Standing, ctx: Context, key: str, incarnation: int, value: object
) -> Step:
    """Take what an operation's runner returned."""
    return _report(program, before, ctx, key, incarnation, lambda entry: value)


def report_unknown(
    program: AnyProgram, before: Standing, ctx: Context, key: str, incarnation: int
) -> Step:
    def unknown(entry: Entry) -> object:
        return load_stored(program.reports, entry.unknown, entry.schema)

    return _report(program, before, ctx, key, incarnation, unknown)


def report_delivery(
    program: AnyProgram,
    before: Standing,
    ctx: Context,
    key: str,
    incarnation: int,
    rejection: Rejected | None,
) -> Step:
    """Take the receiver's answer to a `Send` or a `Create`."""

    def outcome(entry: Entry) -> object:
        work = call(program, ctx.id, "work", program.work or dict, before.state).get(key)
        if not isinstance(work, Delivery):
            raise DefectError(
                f"{program.at(ctx.id)}: work {key!r} was answered, but work(state) no longer "
                "holds it. Restore it and resume, or discard the answer."
            )
        if rejection is None:
            return work.accepted
        return call(program, ctx.id, "rejected", work.rejected, rejection)

    return _report(program, before, ctx, key, incarnation, outcome)


def claim(before: Standing, key: str, incarnation: int) -> Step:
    """Mark a `RunOnce` as begun. It may run only if this changes the ledger."""
    entry = before.ledger.current(key, incarnation)
    if entry is None or entry.status != "pending" or before.ledger.defect:
        return Step(before)
    return with_ledger(before, before.ledger.amend(key, status="claimed"))


def note_failure(
    before: Standing, key: str, incarnation: int, error: Exception, retry_at: datetime | None
) -> Step:
    entry = before.ledger.current(key, incarnation)
    if entry is None:
        return Step(before)
    ledger = before.ledger.amend(
        key, failures=entry.failures + 1, last_error=describe(error), retry_at=retry_at
    )
    return with_ledger(before, ledger)


def note_obstacle(before: Standing, key: str, incarnation: int, error: Exception) -> Step:
    """Record why work cannot be attempted, which does not count as a failure."""
    entry = before.ledger.current(key, incarnation)
    if entry is None or entry.last_error == describe(error):
        return Step(before)
    return with_ledger(before, before.ledger.amend(key, last_error=describe(error)))


def end_backoffs(before: Standing) -> Step:
    ledger = before.ledger
    for key, entry in ledger.work.items():
        if entry.retry_at is not None and entry.status != "finished":
            ledger = ledger.amend(key, retry_at=None)
    return with_ledger(before, ledger)


def resume(before: Standing) -> Step:
    """Lift a suspension. What was held is then due, in order."""
    if before.ledger.defect is None:
        return Step(before)
    return with_ledger(before, before.ledger.revise(defect=None))


def hold_message(
    program: AnyProgram,
    before: Standing,
    message: object,
    ctx: Context,
    creating: bool,
    error: Exception,
) -> Step:
    """Suspend the receiver of a `Send` or a `Create` that it crashed on."""
    held = Held(
        Raw(program.codec_for(creating=creating).encode(message)),
        program.schema,
        request_id=ctx.request_id,
        sender=ctx.sender,
        correlation_id=ctx.correlation_id,
        causation_id=ctx.causation_id,
        creating=creating,
    )
    return _suspend(before, held, error, ctx.now)


def discard(program: AnyProgram, before: Standing, ctx: Context) -> Step:
    """Lift a suspension without its message. A report's work finishes; a sender is rejected."""
    if before.ledger.defect is None:
        return Step(before)
    held, after = _pop_held(before)
    if held.key is None:
        return _refuse_held(program, after, ctx, held, Rejected("discarded"))
    return with_ledger(after, after.ledger.amend(held.key, status="finished"))


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "<its __str__ failed>"
    return _storable(f"{type(error).__name__}: {text}"[:_MAX_ERROR_CHARS])


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _held(key: str, entry: Entry, value: Raw, schema: int) -> Held:
    return Held(value, schema, key, entry.incarnation)


def _report(
    program: AnyProgram,
    before: Standing,
    ctx: Context,
    key: str,
    incarnation: int,
    make_report: Callable[[Entry], object],
) -> Step:
    ledger = before.ledger
    entry = ledger.current(key, incarnation)
    if entry is None or entry.status == "held":
        return Step(before)
    try:
        data, value = program.reports.check(make_report(entry))
    except (DefectError, InvalidValueError) as error:
        held = _held(key, entry, ABSENT, program.schema)
        if not ledger.held:
            if isinstance(error, InvalidValueError):
                error = invalid(program, ctx.id, f"what work {key!r} reported: {error}")
            return _suspend(before, held, error, ctx.now)
    else:
        held = _held(key, entry, Raw(data), program.schema)
        if not ledger.held:
            return _react_or_suspend(program, before, ctx, key, held, value)
    return with_ledger(before, ledger.amend(key, status="held").revise(held=(*ledger.held, held)))


def _suspend(before: Standing, held: Held, error: Exception, now: datetime) -> Step:
    text = _storable("".join(traceback.format_exception(error))[-_MAX_TRACEBACK_CHARS:])
    ledger = before.ledger
    if held.key is not None:
        ledger = ledger.amend(held.key, status="held")
    defect = Defect(now, describe(error), text)
    return with_ledger(before, ledger.revise(held=(held, *ledger.held), defect=defect))


def _pop_held(before: Standing) -> tuple[Held, Standing]:
    first, *rest = before.ledger.held
    ledger = before.ledger.revise(held=tuple(rest), defect=None)
    return first, Standing(before.version, before.state, ledger)


def _release_report(
    program: AnyProgram, before: Standing, ctx: Context, key: str, held: Held
) -> Step:
    entry = before.ledger.current(key, held.incarnation)
    if entry is None:
        return Step(before)
    if held.value:
        return _react_or_suspend(program, before, ctx, key, held)
    # The report was lost, as in a crash: a RunOnce reports unknown, and other work is done again.
    status = "claimed" if entry.kind == "run_once" else "pending"
    return with_ledger(before, before.ledger.amend(key, status=status))


def _release_message(program: AnyProgram, before: Standing, ctx: Context, held: Held) -> Step:
    """The sender learns the outcome from the receipt, when it delivers the message again."""
    assert held.request_id is not None
    if program.awaits:
        return Step(before)  # A chore cannot await, so that delivery will do the step too.
    ctx = Context(
        ctx.id, ctx.now, held.request_id, held.sender, held.correlation_id, held.causation_id
    )
    try:
        try:
            codec = program.codec_for(creating=held.creating)
            message = load_stored(codec, held.value, held.schema)
            step = Step(before).take(program, message, ctx, held.creating)
        except REFUSALS as refusal:
            return _refuse_held(program, before, ctx, held, refusal)
    except WowError as error:
        return _suspend(before, held, error, ctx.now)
    body = record_acceptance((0, step.version, len(step.events)))
    step.receipt = delivery_key(held.request_id), body
    return step


def _refuse_held(
    program: AnyProgram, before: Standing, ctx: Context, held: Held, refusal: WowError
) -> Step:
    assert held.request_id is not None
    body, _ = record_refusal(program, ctx.id, 0, refusal)
    step = Step(before)
    step.receipt = delivery_key(held.request_id), body
    return step


def _react_or_suspend(
    program: AnyProgram, before: Standing, ctx: Context, key: str, held: Held, value: Any = ABSENT
) -> Step:
    entry = before.ledger.work[key]
    ctx = replace(
        ctx,
        correlation_id=entry.correlation_id,
        causation_id=entry.causation_id,
        traceparent=entry.traceparent,
    )
    try:
        if value is ABSENT:
            value = load_stored(program.reports, held.value, held.schema)
        return react(program, before, key, value, ctx)
    except WowError as error:
        return _suspend(before, held, error, ctx.now)
