"""How an operation is run: its time limit, its backoff, and when to give up."""

from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from typing import Any, TypeAlias

import attrs
import msgspec

from .._errors import DefinitionError, InvalidValueError
from .._limits import check_seconds
from .._model import chores
from .._model.context import Context
from .._model.ledger import Entry, Standing
from .._model.program import AnyProgram
from .._model.step import Step
from .backoff import delay

# The keys are classes. A mapping's keys are invariant, so `type` would refuse `{Charge: charge}`.
Runners: TypeAlias = Mapping[Any, Callable[[Any, str], Awaitable[object]]]


class NoRunner(DefinitionError):
    """The program was deployed without a runner for one of its operations."""


@attrs.frozen
class Runner:
    """A runner with a policy, to give to ``deploy`` in place of the bare function.

    Args:
        run: An async function of (operation, idempotency key) that returns a report.
        time_limit: Seconds after which an attempt is cancelled, and counts as failed.
        backoff: Seconds to wait after a `Run` first fails. It doubles with each failure.
        max_backoff: The longest wait.
        give_up: Called after each failure of a `Run` with (operation, exception, failures so
            far). If it returns a report, that is reported, and there are no more attempts.
    """

    run: Callable[[Any, str], Awaitable[object]]
    time_limit: float = attrs.field(default=300, kw_only=True)
    backoff: float = attrs.field(default=0.1, kw_only=True)
    max_backoff: float = attrs.field(default=60, kw_only=True)
    give_up: Callable[[Any, Exception, int], object] | None = attrs.field(
        default=None, kw_only=True
    )

    def __attrs_post_init__(self) -> None:
        if not callable(self.run):
            raise TypeError(f"a runner must be an async function, got {self.run!r}")
        if not (self.give_up is None or callable(self.give_up)):
            raise TypeError(f"give_up must be a function, got {self.give_up!r}")
        for name in ("time_limit", "backoff", "max_backoff"):
            check_seconds(name, getattr(self, name), zero=False)

    async def __call__(self, operation: Any, key: str) -> object:
        return await self.run(operation, key)

    def after_failure(
        self, program: AnyProgram, key: str, entry: Entry, operation: object, error: Exception
    ) -> Callable[[Standing, Context], Step]:
        """The chore that records a failed attempt, and backs off, gives up or reports unknown."""
        incarnation, failures, report = entry.incarnation, entry.failures + 1, None
        if entry.kind == "run" and self.give_up is not None:
            try:
                report = self.give_up(operation, error, failures)
            except Exception as give_up_error:
                error = give_up_error

        def chore(before: Standing, ctx: Context) -> Step:
            if entry.kind == "run" and report is None:
                retry_at = ctx.now + timedelta(seconds=delay(self, failures))
                return chores.note_failure(before, key, incarnation, error, retry_at)
            noted = chores.note_failure(before, key, incarnation, error, None).after
            if report is None:
                return chores.report_unknown(program, noted, ctx, key, incarnation)
            return chores.report(program, noted, ctx, key, incarnation, report)

        return chore


class RunnerTable:
    """The runners that one program was deployed with."""

    def __init__(self, program: AnyProgram, runners: Runners) -> None:
        self.given = dict(runners)
        self._program = program
        self._runners = {
            kind: run if isinstance(run, Runner) else Runner(run) for kind, run in runners.items()
        }
        try:
            self._codec = program.operation_codec(*runners, type(None))
        except DefinitionError as error:
            raise DefinitionError(f"program {program.name!r}: {error}") from None

    def find(self, entry: Entry) -> tuple[Runner, object]:
        """The runner of a stored operation, and the operation."""
        stored = msgspec.json.decode(entry.value)
        try:
            operation = self._codec.load(stored, entry.schema)
            return self._runners[type(operation)], operation
        except (InvalidValueError, KeyError):
            name = stored.get("$type") if isinstance(stored, dict) else type(stored).__name__
            if any(kind.__name__ == name for kind in self._runners):
                raise
        raise NoRunner(
            f"{name} has no runner. Deploy {self._program.name} with operations={{{name}: ...}}."
        )
