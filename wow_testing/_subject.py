"""One id in a rehearsal, and the outside world's part in its work."""

from collections.abc import Callable
from functools import partial
from typing import Final, Generic, TypeVar

from wow import Aggregate, Context, Inspection, InvalidValueError, Run, Runner, RunOnce, Work
from wow._limits import encode_name
from wow._model import answers, chores
from wow._model.faults import invalid, not_found
from wow._model.ledger import Entry, Standing
from wow._model.program import AnyProgram
from wow._model.records import open_events
from wow._model.step import Step
from wow._runtime.inspection import inspect_ledger

from ._stage import Actor, Stage
from ._stepping import pending_work

S = TypeVar("S")
C = TypeVar("C")
E = TypeVar("E")

__tracebackhide__ = True


async def _never_run(operation: object, key: str) -> None:
    """A rehearsal takes only the policy from a `Runner`."""


_DEFAULT_POLICY: Final = Runner(_never_run)


class Subject(Generic[S, C, E]):
    """One aggregate or entity of a `Rehearsal`. It stays valid across restarts and deploys."""

    def __init__(self, stage: Stage, actor: Actor) -> None:
        self._stage = stage
        self._actor = actor

    def __repr__(self) -> str:
        return f"<wow_testing.Subject {self._actor}>"

    @property
    def state(self) -> S:
        """Raises `NotFound` until the id exists."""
        state: S = self._existing().state
        return state

    @property
    def events(self) -> list[E]:
        """All the events of an aggregate, oldest first."""
        program = self._actor.program
        if not isinstance(program, Aggregate):
            raise TypeError(f"{self._actor} is an entity, which has a state but no events")
        return open_events(program.events, self._actor.records)

    @property
    def work(self) -> dict[str, Work]:
        """What ``work(state)`` holds that has yet to report."""
        return pending_work(self._actor.program, self._actor.id, self._existing())

    def inspect(self) -> Inspection:
        """The stored work, with its idempotency keys and failures, and any suspension."""
        actor = self._actor
        standing = actor.standing if actor.standing.ledger.held else self._existing()
        return inspect_ledger(actor.id, standing.version, standing.ledger)

    def send(self, message: C, *, request_id: str | None = None, sender: str | None = None) -> None:
        """Send a caller's message. It raises what the runtime's ``send`` would."""
        self._post(message, request_id, sender, creating=False)

    def answer(self, key: str, report: object) -> None:
        """The runner of the operation under ``key`` returns ``report``."""
        incarnation = self._end_attempt(key).incarnation
        self._do(partial(chores.report, key=key, incarnation=incarnation, value=report))

    def fail(self, key: str, error: Exception, *, policy: Runner = _DEFAULT_POLICY) -> None:
        """The runner raises: a `RunOnce` reports ``unknown``, and a `Run` follows ``policy``."""
        entry = self._end_attempt(key)
        work = self.work[key]
        assert isinstance(work, Run | RunOnce)
        chore = policy.after_failure(self._actor.program, key, entry, work.operation, error)
        self._do(lambda _, before, ctx: chore(before, ctx))

    def fire(self, key: str) -> None:
        """Advance to the time of the timer under ``key``. Earlier timers fire on the way."""
        entry = self._pending(key, "timer")
        assert entry.at is not None
        if self._actor.standing.ledger.defect is not None:
            raise AssertionError(f"{self._actor} is suspended, so its timers are paused.")
        self._stage.advance_to(entry.at)

    def resume(self) -> None:
        """Try again the message that suspended the id, and then those queued behind it."""
        self._lift(lambda _, before, ctx: chores.resume(before))

    def discard(self) -> None:
        """Drop the message that suspended the id, and go on with those queued behind it."""
        self._lift(chores.discard)

    def _post(
        self, message: object, request_id: str | None, sender: str | None, *, creating: bool
    ) -> None:
        actor, request = self._actor, None
        try:
            if request_id is not None:
                request = encode_name("the request id", request_id)
            if sender is not None:
                encode_name("the sender", sender)
                request = request and answers.request_key(request, sender)
            digest = actor.program.codec_for(creating=creating).digest(message) ^ creating
        except InvalidValueError as error:
            raise invalid(actor.program, actor.id, error) from None
        ctx = Context(actor.id, self._stage.now, request_id, sender, correlation_id=request_id)
        self._stage.receive(actor, message, ctx, creating, request, digest)
        self._stage.settle()

    def _existing(self) -> Standing:
        if not self._actor.standing.version:
            raise not_found(self._actor.program, self._actor.id)
        return self._actor.standing

    def _pending(self, key: str, *kinds: str) -> Entry:
        entries = self._existing().ledger.work
        pending = {
            key: entry.kind
            for key, entry in entries.items()
            if entry.status in ("pending", "claimed")
        }
        if pending.get(key) not in kinds:
            raise AssertionError(
                f"{self._actor} has no {' or '.join(kinds)} pending under {key!r}. Its state is "
                f"{self.state!r}, and its pending work is {pending}."
            )
        return entries[key]

    def _end_attempt(self, key: str) -> Entry:
        entry = self._pending(key, "run", "run_once")
        if entry.retry_at is not None and self._actor.standing.ledger.defect is None:
            self._stage.advance_to(entry.retry_at)
            entry = self._pending(key, "run", "run_once")
        if entry.incarnation not in self._actor.running:
            raise AssertionError(f"{self._actor}: {key!r} is not running. Is the id suspended?")
        self._actor.running.remove(entry.incarnation)
        return entry

    def _lift(self, chore: Callable[[AnyProgram, Standing, Context], Step]) -> None:
        if self._actor.standing.ledger.defect is None:
            raise AssertionError(f"{self._actor} is not suspended.")
        self._do(chore)

    def _do(self, chore: Callable[[AnyProgram, Standing, Context], Step]) -> None:
        self._stage.do(self._actor, chore)
        self._stage.settle()
