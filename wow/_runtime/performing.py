"""One attempt at an operation or a send, up to the commit of what came of it.

A `RunOnce` may run only once a claim on it has been committed. If a report starts one while a slot
is free, the claim rides in that report's commit, and the same task goes on to run it.
"""

import logging
import math
from functools import partial
from typing import Final, NamedTuple

import trio

from .._errors import Busy, InvalidValueError, Suspended, WowError
from .._model import answers, chores
from .._model.context import Context
from .._model.ledger import Entry, Ledger, Standing
from .._model.reconcile import load_stored
from .._model.step import Step
from .._stores.protocol import RequestKey
from .lane import Lane
from .letter import Chore, Letter
from .runner import NoRunner, Runner

logger = logging.getLogger("wow")

_MAX_DELIVERY_BACKOFF_SECONDS: Final = 60


class _Claim(NamedTuple):
    key: str
    entry: Entry
    runner: Runner
    operation: object


class Performer:
    """What one task knows of its work. It is in `lane.operations` for as long as that runs."""

    __slots__ = (
        "_claim",
        "_has_slot",
        "_is_stopped",
        "_ledger",
        "_operations",
        "_scope",
        "entry",
        "key",
        "lane",
    )

    def __init__(self, lane: Lane, ledger: Ledger, key: str, entry: Entry) -> None:
        self.lane = lane
        self._ledger = ledger
        self._operations = lane.kernel.operations
        self._has_slot = False
        self._claim: _Claim | None = None
        self._scope: trio.CancelScope | None = None
        self._take_on(key, entry)

    def stop(self) -> None:
        """Cancel the work. An operation that already has its outcome still commits it."""
        self._is_stopped = True
        if self._scope is not None:
            self._scope.cancel()

    async def perform(self) -> bool:
        """Returns False if the work has to wait for a deploy or for an operator."""
        try:
            if self.entry.receiver is None:
                return await self._operate()
            with self._until_stopped():
                return await self._deliver(*self.entry.receiver)
            return True
        finally:
            self._let_go()
            del self.lane.operations[self.entry.incarnation]

    async def _operate(self) -> bool:
        if self.entry.status == "claimed":
            await self._commit(self._report_unknown)
            return True
        try:
            runner, operation = self.lane.deployment.runners.find(self.entry)
        except WowError as error:
            await self._note_obstacle(error)
            return False
        if not ((self._take_slot() or await self._wait_for_slot()) and await self._may_run()):
            return True
        while chore := await self._attempt(runner, operation):
            self._let_go()
            await self._commit(partial(self._claim_after, chore))
            if self._claim is None:
                break
            del self.lane.operations[self.entry.incarnation]
            key, entry, runner, operation = self._claim
            self._take_on(key, entry)
        return True

    async def _may_run(self) -> bool:
        if self.entry.kind == "run_once":
            key, incarnation = self.key, self.entry.incarnation
            claim = await self._commit(lambda before, _: chores.claim(before, key, incarnation))
            return claim.changed_ledger
        assert self.lane.memory is not None
        return self.lane.memory.standing.ledger.defect is None

    async def _attempt(self, runner: Runner, operation: object) -> Chore | None:
        """Call the runner, and give the chore that stores its outcome, unless it was stopped."""
        deadline = trio.current_time() + runner.time_limit
        try:
            with self._until_stopped(deadline):
                report = await self._call(runner, operation)
                return partial(self._report, report)
            if trio.current_time() < deadline:
                return None
            raise TimeoutError(f"the runner took more than its time limit of {runner.time_limit} s")
        except Exception as error:
            await trio.lowlevel.checkpoint_if_cancelled()
            # The exception's text may hold a payload, so that is stored, and not logged.
            logger.warning("%s: work %r failed with %s.", self.lane, self.key, type(error).__name__)
            program = self.lane.deployment.program
            return runner.after_failure(program, self.key, self.entry, operation, error)
        finally:
            self._scope = None  # Cancelling a scope is slow, even one that has been left.

    @trio.lowlevel.disable_ki_protection
    async def _call(self, runner: Runner, operation: object) -> object:
        await trio.lowlevel.checkpoint_if_cancelled()
        lane, key = self.lane, self._ledger.idempotency_key(self.entry)
        if lane.kernel.telemetry is None:
            return await runner.run(operation, key)
        return await lane.kernel.telemetry.call(
            runner.run,
            operation,
            key,
            program=lane.deployment.program.name,
            id=lane.id,
            name=f"run {type(operation).__name__}",
            traceparent=self.entry.traceparent,
        )

    def _report(self, report: object, before: Standing, ctx: Context) -> Step:
        program = self.lane.deployment.program
        return chores.report(program, before, ctx, self.key, self.entry.incarnation, report)

    def _report_unknown(self, before: Standing, ctx: Context) -> Step:
        program = self.lane.deployment.program
        return chores.report_unknown(program, before, ctx, self.key, self.entry.incarnation)

    def _claim_after(self, chore: Chore, before: Standing, ctx: Context) -> Step:
        self._let_go()  # After a rewind, this step is decided for a second time.
        step = chore(before, ctx)
        for key, entry in step.ledger.work.items():
            if entry.kind == "run_once" and entry.incarnation > before.ledger.incarnations:
                try:
                    runner, operation = self.lane.deployment.runners.find(entry)
                except WowError:
                    continue
                if self._take_slot():
                    self._claim = _Claim(key, entry, runner, operation)
                    self._operations.claims.add((self.lane, entry.incarnation))
                    step.ledger = chores.claim(step.after, key, entry.incarnation).ledger
                break
        return step

    async def _deliver(self, name: str, id: str) -> bool:
        await trio.lowlevel.checkpoint_if_cancelled()
        lane, entry, kernel = self.lane, self.entry, self.lane.kernel
        receiver = kernel.deployment_named(name)
        if receiver is None:
            return False
        creating = entry.kind == "create"
        try:
            codec = receiver.program.codec_for(creating=creating)
            message = load_stored(codec, entry.value, entry.schema)
        except InvalidValueError as error:
            await self._note_obstacle(error)
            return False

        request_id = self._ledger.idempotency_key(entry)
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
                    traceparent=entry.traceparent,
                    keep_receipt=math.inf,
                    from_work=True,
                )
                await letter.post().wait()
            except answers.REFUSALS as refusal:
                rejection = answers.as_rejection(refusal)
            except Suspended:
                return False
            except Busy:
                await trio.sleep(kernel.options.retry)
                continue
            except WowError as error:  # The receiver could not be loaded.
                if not kernel.is_open:
                    raise
                await self._note_obstacle(error)
                await trio.sleep(delay)
                delay = min(2 * delay, _MAX_DELIVERY_BACKOFF_SECONDS)
                continue
            break

        chore = partial(
            chores.report_delivery,
            lane.deployment.program,
            key=self.key,
            incarnation=entry.incarnation,
            rejection=rejection,
        )
        await self._commit(chore, release=(receiver.number, id, request))
        return True

    async def _note_obstacle(self, error: WowError) -> None:
        key, incarnation = self.key, self.entry.incarnation
        await self._commit(lambda before, _: chores.note_obstacle(before, key, incarnation, error))
        problem = error if isinstance(error, NoRunner) else f"{type(error).__name__}. Inspect it."
        self.lane.warn_once("%s: work %r cannot start: %s", key, problem, level=logging.ERROR)

    async def _commit(self, chore: Chore, release: RequestKey | None = None) -> Letter:
        letter = Letter(self.lane, chore=chore, release=release).post()
        await letter.wait()
        return letter

    def _take_on(self, key: str, entry: Entry) -> None:
        self.key, self.entry, self._is_stopped = key, entry, self.lane.halted
        self.lane.operations[entry.incarnation] = self

    def _until_stopped(self, deadline: float = math.inf) -> trio.CancelScope:
        self._scope = trio.CancelScope(deadline=deadline)
        if self._is_stopped:
            self._scope.cancel()
        return self._scope

    def _take_slot(self) -> bool:
        if self._operations.slots.available_tokens:
            self._operations.slots.acquire_on_behalf_of_nowait(self)
            self._has_slot = True
        return self._has_slot

    async def _wait_for_slot(self) -> bool:
        with self._until_stopped():
            await self._operations.slots.acquire_on_behalf_of(self)
            self._has_slot = True
        return not self._is_stopped

    def _let_go(self) -> None:
        if self._claim is not None:
            self._operations.claims.discard((self.lane, self._claim.entry.incarnation))
            self._claim = None
        if self._has_slot:
            self._has_slot = False
            self._operations.slots.release_on_behalf_of(self)
