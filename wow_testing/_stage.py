"""The stage of a rehearsal: it stands in for the runtime's store, waker and tasks.

It chooses which step comes next, and keeps the result. What a step does is up to `wow._model`.
"""

import heapq
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Final

import attrs
import msgspec

from wow import Aggregate, Context, DefinitionError, InvalidValueError, Suspended, WowError
from wow._model import answers, chores
from wow._model.ledger import Entry, Standing
from wow._model.program import AnyProgram
from wow._model.reconcile import load_stored
from wow._model.records import open_events
from wow._model.step import Step, fold, unborn
from wow._runtime.layout import Head, decode_head, encode

from ._stepping import take

_MAX_STEPS_AT_ONE_TIME: Final = 100_000

__tracebackhide__ = True


@attrs.define(eq=False)
class Actor:
    """All that is kept of one id."""

    program: AnyProgram
    id: str
    standing: Standing
    records: list[bytes] = attrs.Factory(list)
    receipts: dict[bytes, bytes] = attrs.Factory(dict)
    running: set[int] = attrs.Factory(set)  # the incarnations whose runners have been called

    def __str__(self) -> str:
        return self.program.at(self.id)

    def reloaded(self, program: AnyProgram) -> Standing:
        """The standing as `program` would read it from a store."""
        old = self.standing
        head = decode_head(encode(Head(old.version, old.ledger, self.program.schema)))
        state = None
        try:
            if isinstance(program, Aggregate):
                events = open_events(program.events, self.records)
                state = fold(program, self.id, program.initial, events)
            elif head.version:
                stored = msgspec.Raw(self.program.states.encode(old.state))
                state = load_stored(program.states, stored, head.schema)
        except InvalidValueError as error:
            raise DefinitionError(
                f"{self}: what is stored does not fit the program: {str(error).rstrip('.')}. Add a "
                "migration."
            ) from None
        return Standing(head.version, state, head.ledger)


class Stage:
    def __init__(self, now: datetime, *, allow_suspension: bool) -> None:
        self.now = now
        self.programs: dict[str, AnyProgram] = {}
        self._allow_suspension = allow_suspension
        self._actors: dict[tuple[str, str], Actor] = {}
        self._awake: dict[Actor, None] = {}  # those that may have something to do now
        self._parked: dict[Actor, None] = {}  # those whose sends wait for a deploy or an operator
        self._alarms: list[tuple[datetime, str, str]] = []

    def actor(self, name: str, id: str) -> Actor:
        if (name, id) not in self._actors:
            program = self.programs[name]
            self._actors[name, id] = Actor(program, id, unborn(program, life=repr((name, id))))
        return self._actors[name, id]

    def add(self, program: AnyProgram) -> None:
        self.programs[program.name] = program
        self._awake |= self._parked

    def restart(self, programs: dict[str, AnyProgram]) -> None:
        """Nothing changes unless every id can be read back."""
        loaded = {it: it.reloaded(programs[name]) for (name, _), it in self._actors.items()}
        self.programs = programs
        for actor, standing in loaded.items():
            actor.program, actor.standing = programs[actor.program.name], standing
            actor.running.clear()
            self.commit(actor, chores.end_backoffs(standing))

    def advance_to(self, at: datetime) -> None:
        self.settle()
        while self._alarms and self._alarms[0][0] <= at:
            due, name, id = heapq.heappop(self._alarms)
            self.now = max(self.now, due)
            self._awake[self._actors[name, id]] = None
            self.settle()
        self.now = max(self.now, at)

    def settle(self) -> None:
        """Do all that needs neither time to pass nor a runner to return."""
        for _ in range(_MAX_STEPS_AT_ONE_TIME):
            if not self._awake:
                return
            actor = next(iter(self._awake))
            del self._awake[actor]
            self._take_turn(actor)
        raise AssertionError(
            f"{actor} is still busy after {_MAX_STEPS_AT_ONE_TIME:,} steps at {self.now}. Look for "
            "sends that answer each other for ever, or a timer that is always due."
        )

    def receive(
        self,
        actor: Actor,
        message: object,
        ctx: Context,
        creating: bool,
        request: bytes | None,
        digest: int = 0,
    ) -> None:
        """Step on a message, unless its request has been answered. Raises what `send` would."""
        program, before = actor.program, actor.standing
        if request in actor.receipts:
            first = answers.answer_again(program, actor.id, digest, actor.receipts[request])
            if isinstance(first, WowError):
                raise first
            return
        if before.ledger.defect is not None:
            raise Suspended(f"{actor} is suspended, after {before.ledger.defect.error}")
        try:
            step, refusal = take(program, before, message, ctx, creating), None
            body = answers.record_acceptance((digest, step.version, len(step.events)))
        except answers.REFUSALS as error:
            step = Step(before)
            body, refusal = answers.record_refusal(program, actor.id, digest, error)
        if request is not None:
            step.receipt = request, body
        self.commit(actor, step)
        if refusal is not None:
            raise refusal

    def do(self, actor: Actor, chore: Callable[[AnyProgram, Standing, Context], Step]) -> None:
        self.commit(actor, chore(actor.program, actor.standing, Context(actor.id, self.now)))

    def commit(self, actor: Actor, step: Step) -> None:
        old, new = actor.standing.ledger, step.ledger
        actor.standing = step.after
        actor.records += step.records
        if step.receipt is not None:
            actor.receipts.update([step.receipt])
        self._awake[actor] = None
        if new.due is not None and new.due != old.due:
            heapq.heappush(self._alarms, (new.due, actor.program.name, actor.id))
        if new.defect is old.defect:
            return
        if new.defect is None:
            self._awake |= self._parked
        elif not self._allow_suspension:
            raise AssertionError(
                f"{actor} was suspended by a defect. If the test means it to be, pass "
                f"allow_suspension=True.\n\n{new.defect.traceback}"
            )

    def _take_turn(self, actor: Actor) -> None:
        """Take one step, if there is one to take. Its commit asks for another turn."""
        standing, ledger = actor.standing, actor.standing.ledger
        self._parked.pop(actor, None)
        if self._catch_up(actor) or ledger.held:
            return
        for key, entry in ledger.work.items():
            idle = entry.incarnation not in actor.running and entry.retry_at is None
            if entry.kind == "timer" or entry.status in ("held", "finished") or not idle:
                continue
            if entry.status == "claimed":
                self.do(
                    actor, partial(chores.report_unknown, key=key, incarnation=entry.incarnation)
                )
            elif entry.receiver is None:
                actor.running.add(entry.incarnation)
                if entry.kind == "run_once":
                    self.commit(actor, chores.claim(standing, key, entry.incarnation))
            elif not self._deliver(actor, key, entry):
                self._parked[actor] = None
            if actor.standing is not standing:
                return

    def _catch_up(self, actor: Actor) -> bool:
        due = actor.standing.ledger.due
        if due is None or due > self.now:
            return False
        self.do(actor, chores.handle_due)
        return True

    def _deliver(self, sender: Actor, key: str, entry: Entry) -> bool:
        """False if the message has to wait for a deploy or for an operator."""
        assert entry.receiver is not None
        if entry.receiver[0] not in self.programs:
            return False
        receiver, creating = self.actor(*entry.receiver), entry.kind == "create"
        if self._catch_up(receiver):
            self._awake[sender] = None
            return True
        program = receiver.program
        message = load_stored(program.codec_for(creating=creating), entry.value, entry.schema)
        request_id = sender.standing.ledger.idempotency_key(entry)
        origin = f"{sender.program.name}/{sender.id}"
        ctx = Context(
            receiver.id, self.now, request_id, origin, entry.correlation_id, entry.causation_id
        )
        rejection = None
        try:
            self.receive(receiver, message, ctx, creating, answers.delivery_key(request_id))
        except answers.REFUSALS as refusal:
            rejection = answers.as_rejection(refusal)
        except Suspended:
            return False
        except WowError as error:
            held = chores.hold_message(program, receiver.standing, message, ctx, creating, error)
            self.commit(receiver, held)
            return False
        report = partial(
            chores.report_delivery, key=key, incarnation=entry.incarnation, rejection=rejection
        )
        self.do(sender, report)
        return True
