"""From a letter to its answer and its change: the step, with the rules of requests around it."""

import math
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import trio

from .._errors import Suspended, VersionConflict, WowError
from .._model import answers, chores
from .._model.context import Context
from .._model.ledger import Standing
from .._model.step import Step, take, take_async
from .._stores.protocol import Change, Receipt, RowWrite
from .layout import encode
from .letter import Letter

if TYPE_CHECKING:
    from .lane import Lane

# The kernel is shielded from Ctrl-C, but a program that loops must still give way to it.
trio.lowlevel.disable_ki_protection(take)
trio.lowlevel.disable_ki_protection(take_async)


def decide(lane: "Lane", letter: Letter, before: Standing, now: datetime) -> None:
    """Fill in the letter, ready to be staged, and move the lane's decided standing on."""
    ctx = _admit(lane, letter, before, now)
    if ctx is None:
        return
    try:
        if letter.chore is None:
            step = take(lane.deployment.program, before, letter.message, ctx, letter.creating)
            _accept(lane, letter, before, step)
        else:
            _do_chore(lane, letter, before, letter.chore(before, ctx))
    except WowError as error:
        _refuse(lane, letter, before, ctx, error)


async def decide_async(
    lane: "Lane", letter: Letter, before: Standing, now: datetime, scope: trio.CancelScope
) -> None:
    """`decide`, for a program that awaits. It changes nothing if `scope` has been cancelled."""
    ctx = _admit(lane, letter, before, now)
    if ctx is None:
        return
    try:
        step = await take_async(lane.deployment.program, before, letter.message, ctx)
        if not scope.cancel_called:
            _accept(lane, letter, before, step)
    except WowError as error:
        if not scope.cancel_called:
            _refuse(lane, letter, before, ctx, error)


def _admit(lane: "Lane", letter: Letter, before: Standing, now: datetime) -> Context | None:
    """The context for the step, or None if the letter has been answered without one."""
    letter.before = before
    if letter.request is not None:
        assert lane.memory is not None
        receipt = lane.memory.recent.get(letter.request) or letter.stored_receipt
        if receipt is not None and receipt.expires <= lane.kernel.clock.seconds():
            lane.memory.recent.pop(letter.request, None)
        elif receipt is not None:
            program = lane.deployment.program
            answer = answers.answer_again(program, lane.id, letter.digest, receipt.body)
            if isinstance(answer, WowError):
                letter.error = answer
            else:
                letter.first_answer = answer
            return None
    if before.ledger.defect is not None and letter.chore is None:
        problem = f"{lane} is suspended, after a defect. Inspect it, then resume or discard."
        _decline(lane, letter, Suspended(problem))
        return None
    if letter.expected_version is not None and letter.expected_version != before.version:
        problem = (
            f"{lane} is at version {before.version}, not {letter.expected_version}. Nothing was "
            "stored. Read it again, and decide afresh."
        )
        _decline(lane, letter, VersionConflict(problem))
        return None
    return Context(
        lane.id,
        now,
        letter.request_id,
        letter.sender,
        letter.correlation_id,
        letter.causation_id,
        letter.traceparent,
    )


def _accept(lane: "Lane", letter: Letter, before: Standing, step: Step) -> None:
    after, request = step.after, letter.request
    receipt = None
    rows: Sequence[RowWrite] = ()
    values = step.records
    if after.ledger is not before.ledger or step.state_json is not None:
        rows = lane.deployment.spaces.rows_for(lane.deployment.program, lane.id, before, step)
        values = [*values, *(value for _, _, value in rows if value)]
    published: Sequence[tuple[int, bytes]] = ()
    if step.published:
        published = [(lane.deployment.listing.topics[name], body) for name, body in step.published]
        values = [*values, *(body for _, body in published)]
    for value in values:
        if len(value) > lane.kernel.options.large_value_chars:
            _warn_if_large(lane, value)
    if request is not None:
        body = answers.record_acceptance(letter.digest, after.version, len(step.events))
        receipt = _remember(lane, request, body, letter.keep_receipt)
    if request is not None or values:
        letter.change = Change(
            lane.deployment.number,
            lane.id,
            lane.lease,
            after.version,
            step.records,
            request,
            receipt,
            rows,
            published,
        )
    letter.step = step
    lane.decided = after


def _do_chore(lane: "Lane", letter: Letter, before: Standing, step: Step) -> None:
    if letter.erases:
        _erase(lane, letter, before, step)
        return
    _accept(lane, letter, before, step)
    if step.receipt is not None:
        request, body = step.receipt
        change = _change_of(lane, letter)
        change.request, change.receipt = request, _remember(lane, request, body, math.inf)
    if letter.release is not None and all(held.value for held in step.after.ledger.held):
        # A copy of the message may still be on its way, so the receipt stays as any other would.
        expires = lane.kernel.clock.seconds() + lane.kernel.options.keep_receipts
        _change_of(lane, letter).releases = [(letter.release, expires)]


def _erase(lane: "Lane", letter: Letter, before: Standing, step: Step) -> None:
    deployment, change = lane.deployment, _change_of(lane, letter)
    change.erases = [deployment.number, *deployment.listing.topics.values()]
    change.rows = deployment.spaces.rows_to_erase(lane.id, before.ledger)
    if before.version:
        change.records = [(deployment.listing.erasures, encode(lane.id))]
    letter.step, lane.decided = step, step.after


def _refuse(lane: "Lane", letter: Letter, before: Standing, ctx: Context, error: WowError) -> None:
    program = lane.deployment.program
    if isinstance(error, answers.REFUSALS):
        try:
            body, letter.error = answers.record_refusal(program, lane.id, letter.digest, error)
            _warn_if_large(lane, body)
        except WowError as unstorable:
            error = unstorable
        else:
            if letter.request is not None:
                receipt = _remember(lane, letter.request, body, letter.keep_receipt)
                _change_of(lane, letter).receipt = receipt
            return
    if letter.from_work:
        step = chores.hold_message(program, before, letter.message, ctx, letter.creating, error)
        _change_of(lane, letter).rows = lane.deployment.spaces.rows_for(
            program, lane.id, before, step
        )
        letter.step, lane.decided = step, step.after
        error = Suspended(f"{lane} was suspended by this message.")
    _decline(lane, letter, error)


def _decline(lane: "Lane", letter: Letter, error: WowError) -> None:
    """Answer with an error that leaves no receipt, unless an earlier try turns out to have one."""
    letter.error = error
    if letter.request is not None:
        _change_of(lane, letter)


def _change_of(lane: "Lane", letter: Letter) -> Change:
    if letter.change is None:
        number = lane.deployment.number
        letter.change = Change(number, lane.id, lane.lease, request=letter.request)
    return letter.change


def _warn_if_large(lane: "Lane", value: bytes) -> None:
    large = lane.kernel.options.large_value_chars
    if len(value.decode()) > large:
        lane.warn_once(
            "%s stores a value of over %s characters (large_value_chars), which is slow to write "
            "and to load. Keep large data elsewhere, and refer to it.",
            f"{large:,}",
        )


def _remember(lane: "Lane", request: bytes, body: bytes, keep: float) -> Receipt:
    assert lane.memory is not None
    receipt = lane.memory.recent[request] = Receipt(body, lane.kernel.clock.seconds() + keep)
    return receipt
