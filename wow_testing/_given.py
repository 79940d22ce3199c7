"""Given some events, when a command arrives, then these follow."""

from collections.abc import Mapping
from datetime import datetime
from typing import Generic, Self, TypeVar

from wow import Aggregate, Context, InvalidValueError, Rejected, Work
from wow._model import answers, step
from wow._model.faults import call, invalid
from wow._model.ledger import Standing
from wow._model.reconcile import reconcile

from ._diff import diff
from ._stepping import pending_work, take
from ._time import START, in_utc
from ._unchecked import OwedCheck

S = TypeVar("S")
C = TypeVar("C")
E = TypeVar("E")

__tracebackhide__ = True  # pytest points at the test's line instead


def given(program: Aggregate[S, C, E], *events: E, id: str = "id") -> "Given[S, C, E]":
    """An aggregate with this past. All the work that its state holds has yet to report."""
    if not isinstance(program, Aggregate):
        raise TypeError(f"given takes a wow.Aggregate, got {program!r}. Rehearse an entity.")
    try:
        stored = [program.events.check(event)[1] for event in events]
    except InvalidValueError as error:
        raise invalid(program, id, error) from None
    state = step.fold(program, id, program.initial, stored)
    ledger = step.unborn(program, life=id).ledger
    if events and program.work:
        work = call(program, id, "work", program.work, state)
        ledger = reconcile(program, ledger, work, Context(id, START), len(events))
    return Given(program, id, Standing(len(events), state, ledger))


class Given(Generic[S, C, E]):
    """What `given` returns. It never changes, so it can serve any number of cases."""

    def __init__(self, program: Aggregate[S, C, E], id: str, standing: Standing) -> None:
        self._program = program
        self._id = id
        self._standing = standing

    def when(
        self,
        command: C,
        *,
        now: datetime = START,
        sender: str | None = None,
        request_id: str | None = None,
    ) -> "Outcome[S, E]":
        """Give ``decide`` a command. A defect is raised, and a rejection is part of the outcome."""
        program, id = self._program, self._id
        try:
            program.messages.encode(command)
        except InvalidValueError as error:
            raise invalid(program, id, error) from None
        ctx = Context(id, in_utc(now), request_id, sender, correlation_id=request_id)
        try:
            return self._outcome(command, take(program, self._standing, command, ctx))
        except answers.REFUSALS as refusal:
            _, kept = answers.record_refusal(program, id, 0, refusal)
            return self._outcome(command, step.Step(self._standing), answers.as_rejection(kept))

    def when_reported(self, key: str, report: object, *, now: datetime = START) -> "Outcome[S, E]":
        """Give ``react`` what the work under ``key`` reports."""
        program, id, before = self._program, self._id, self._standing
        if key not in before.ledger.work:
            raise AssertionError(
                f"{program.at(id)} has no work {key!r}. It has {list(before.ledger.work)}."
            )
        try:
            _, report = program.reports.check(report)
        except InvalidValueError as error:
            raise invalid(program, id, error) from None
        ctx = Context(id, in_utc(now))
        return self._outcome(report, step.react(program, before, key, report, ctx))

    def _outcome(
        self, message: object, result: step.Step, rejection: Rejected | None = None
    ) -> "Outcome[S, E]":
        case = f"{self._program.at(self._id)}, when {message!r}"
        work = pending_work(self._program, self._id, result.after)
        return Outcome(case, result, work, rejection)


class Outcome(Generic[S, E]):
    """What came of a message. Checks can be chained, and a test must make at least one."""

    def __init__(
        self, case: str, result: step.Step, work: dict[str, Work], rejection: Rejected | None
    ) -> None:
        self._case = case
        self._step = result
        self._work = work
        self._rejection = rejection
        self._check = OwedCheck(case)

    @property
    def events(self) -> tuple[E, ...]:
        """The new events. Reading them fails the test if the command was rejected."""
        return self._accepted().events

    @property
    def state(self) -> S:
        """The new state. Reading it fails the test if the command was rejected."""
        state: S = self._accepted().state
        return state

    def then(self, *events: E) -> Self:
        """It was accepted, and caused exactly these events."""
        return self._compare("the events differ", list(events), list(self.events))

    def then_state(self, state: S) -> Self:
        """It was accepted, and led to this state."""
        return self._compare("the state differs", state, self.state)

    def then_work(self, work: Mapping[str, Work]) -> Self:
        """It was accepted, and exactly this work has yet to report."""
        self._accepted()
        return self._compare("the work differs", dict(work), self._work)

    def then_rejected(self, reason: str, /, **details: object) -> None:
        """It was rejected for this reason. Details that are not named are not compared."""
        if self._rejection is None:
            raise AssertionError(
                f"{self._case}: expected the rejection {reason!r}, but it was accepted, with the "
                f"events {list(self.events)}"
            )
        self._check.pay()
        actual = {name: value for name, value in self._rejection.details.items() if name in details}
        self._compare(
            f"{self._rejection!r} is another rejection",
            {"reason": reason, "details": details},
            {"reason": self._rejection.reason, "details": actual},
        )

    def _accepted(self) -> step.Step:
        self._check.pay()
        if self._rejection is not None:
            raise AssertionError(f"{self._case}: expected acceptance, but got {self._rejection!r}")
        return self._step

    def _compare(self, problem: str, expected: object, actual: object) -> Self:
        if expected != actual:
            raise AssertionError(
                f"{self._case}: {problem} (- expected, + actual)\n{diff(expected, actual)}"
            )
        return self
