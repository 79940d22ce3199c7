"""One attempt at an operation or a send, up to the commit of what came of it.

Both functions return False if the work has to wait for a deploy or for an operator.
"""

import logging
import math
from datetime import timedelta
from functools import partial
from typing import Any, Final

import trio

from .._errors import Busy, InvalidValueError, Suspended, WowError
from .._model import answers, chores
from .._model.context import Context
from .._model.ledger import Entry, Standing
from .._model.reconcile import load_stored
from .._model.step import Step
from .lane import Lane
from .letter import Chore, Letter
from .runner import NoRunner, Runner

logger = logging.getLogger("wow")

_MAX_DELIVERY_BACKOFF_SECONDS: Final = 60


async def run_operation(lane: Lane, key: str, entry: Entry) -> bool:
    program, incarnation = lane.deployment.program, entry.incarnation
    if entry.status == "claimed":
        await _commit(
            lane, partial(chores.report_unknown, program, key=key, incarnation=incarnation)
        )
        return True
    try:
        runner, operation = lane.deployment.runners.find(entry)
    except WowError as error:
        await _note_obstacle(lane, key, entry, error)
        return False

    async with lane.kernel.operations.slots:
        if entry.kind == "run_once":
            claim = await _commit(lane, lambda before, _: chores.claim(before, key, incarnation))
            if not claim.changed_ledger:
                return True
            await trio.lowlevel.checkpoint_if_cancelled()
        elif _is_suspended(lane):
            return True
        chore: Chore
        try:
            report = await _attempt(runner, operation, _idempotency_key(lane, entry))
        except Exception as error:
            await trio.lowlevel.checkpoint_if_cancelled()
            # The exception's text may hold a payload, so that is stored, and not logged.
            logger.warning("%s: work %r failed with %s.", lane, key, type(error).__name__)
            chore = _after_failure(lane, key, entry, runner, operation, error)
        else:
            chore = partial(chores.report, program, key=key, incarnation=incarnation, value=report)
    await _commit(lane, chore)
    return True


async def deliver(lane: Lane, key: str, entry: Entry) -> bool:
    assert entry.receiver is not None
    await trio.lowlevel.checkpoint_if_cancelled()
    kernel, (name, id) = lane.kernel, entry.receiver
    receiver = kernel.deployment_named(name)
    if receiver is None:
        return False
    creating = entry.kind == "create"
    try:
        message = load_stored(
            receiver.program.codec_for(creating=creating), entry.value, entry.schema
        )
    except InvalidValueError as error:
        await _note_obstacle(lane, key, entry, error)
        return False

    request_id = _idempotency_key(lane, entry)
    request = answers.delivery_key(request_id)
    rejection, delay = None, kernel.options.retry
    while True:
        try:
            letter = Letter(
                receiver.lane_with_room(id),
                message,
                creating,
                request=request,
                request_id=request_id,
                sender=f"{lane.deployment.program.name}/{lane.id}",
                correlation_id=entry.correlation_id,
                causation_id=entry.causation_id,
                keep_receipt=math.inf,
                from_work=True,
            )
            await letter.post().wait()
        except answers.REFUSALS as refusal:
            rejection = answers.as_rejection(refusal)
        except Suspended:
            return False
        except WowError as error:
            if not kernel.is_open:
                raise
            if isinstance(error, Busy):
                await trio.sleep(kernel.options.retry)
            else:  # The receiver cannot be loaded.
                await _note_obstacle(lane, key, entry, error)
                await trio.sleep(delay)
                delay = min(2 * delay, _MAX_DELIVERY_BACKOFF_SECONDS)
            continue
        break

    chore = partial(
        chores.report_delivery,
        lane.deployment.program,
        key=key,
        incarnation=entry.incarnation,
        rejection=rejection,
    )
    await Letter(lane, chore=chore, release=(receiver.number, id, request)).post().wait()
    return True


@trio.lowlevel.disable_ki_protection
async def _attempt(runner: Runner, operation: object, key: str) -> object:
    with trio.move_on_after(runner.time_limit):
        return await runner.run(operation, key)
    raise TimeoutError(f"the runner took more than its time limit of {runner.time_limit} s")


def _after_failure(
    lane: Lane, key: str, entry: Entry, runner: Runner, operation: Any, error: Exception
) -> Chore:
    program, incarnation, failures = lane.deployment.program, entry.incarnation, entry.failures + 1
    report = None
    if entry.kind == "run" and runner.give_up is not None:
        try:
            report = runner.give_up(operation, error, failures)
        except Exception as give_up_error:
            error = give_up_error

    def chore(before: Standing, ctx: Context) -> Step:
        if entry.kind == "run" and report is None:
            retry_at = ctx.now + timedelta(seconds=runner.delay(failures))
            return chores.note_failure(before, key, incarnation, error, retry_at)
        noted = chores.note_failure(before, key, incarnation, error, None).after
        if report is None:
            return chores.report_unknown(program, noted, ctx, key, incarnation)
        return chores.report(program, noted, ctx, key, incarnation, report)

    return chore


async def _note_obstacle(lane: Lane, key: str, entry: Entry, error: WowError) -> None:
    await _commit(
        lane, lambda before, _: chores.note_obstacle(before, key, entry.incarnation, error)
    )
    problem = error if isinstance(error, NoRunner) else f"{type(error).__name__}. Inspect it."
    lane.warn_once("%s: work %r cannot start: %s", key, problem, level=logging.ERROR)


async def _commit(lane: Lane, chore: Chore) -> Letter:
    letter = Letter(lane, chore=chore).post()
    await letter.wait()
    return letter


def _idempotency_key(lane: Lane, entry: Entry) -> str:
    assert lane.memory is not None
    return lane.memory.standing.ledger.idempotency_key(entry)


def _is_suspended(lane: Lane) -> bool:
    return lane.memory is not None and lane.memory.standing.ledger.defect is not None
