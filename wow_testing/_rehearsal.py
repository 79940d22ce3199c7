"""Programs on the real step, with the test in the place of the clock and the runners."""

from datetime import datetime, timedelta
from typing import Any, Never, TypeVar, overload

from wow import Aggregate, DefinitionError, Entity
from wow._limits import encode_name
from wow._model.program import AnyProgram
from wow._runtime.evolving.fitting import Fitting
from wow._runtime.layout import Listing

from ._stage import Stage
from ._subject import Subject
from ._time import START, in_utc

S = TypeVar("S")
C = TypeVar("C")
E = TypeVar("E")
F = TypeVar("F")

__tracebackhide__ = True


class Rehearsal:
    """Runs programs with no store, event loop or runners.

    Each call returns once all that follows from it has happened, sends included.

    Args:
        now: The date at the start.
        allow_suspension: Let a defect suspend an id, as in a runtime. Otherwise it fails the test.
    """

    def __init__(
        self, *programs: AnyProgram, now: datetime = START, allow_suspension: bool = False
    ) -> None:
        self._stage = Stage(in_utc(now), allow_suspension=allow_suspension)
        for program in programs:
            self.deploy(program)
        if len(self._stage.programs) < len(programs):
            raise DefinitionError(f"two of {programs} have the same name. Give each its own.")

    @property
    def now(self) -> datetime:
        return self._stage.now

    @overload
    def subject(self, program: Aggregate[S, C, E], id: str) -> Subject[S, C, E]: ...
    @overload
    def subject(self, program: Entity[S, Any, C], id: str) -> Subject[S, C, Never]: ...
    def subject(self, program: AnyProgram, id: str) -> Subject[Any, Any, Any]:
        """One id of a deployed program. It need not exist yet."""
        _require_program(program)
        if self._stage.programs.get(program.name) is not program:
            raise DefinitionError(
                f"{program!r} is not deployed, or another version is. Pass it to Rehearsal() or to "
                "deploy()."
            )
        encode_name("the id", id)
        return Subject(self._stage, self._stage.actor(program.name, id))

    def create(
        self,
        program: Entity[S, F, C],
        id: str,
        flags: F,
        *,
        request_id: str | None = None,
        sender: str | None = None,
    ) -> Subject[S, C, Never]:
        """Create an entity. It raises what the runtime's ``create`` would."""
        if not isinstance(program, Entity):
            raise TypeError(f"create takes a wow.Entity, got {program!r}. Use subject().send().")
        subject = self.subject(program, id)
        subject._post(flags, request_id, sender, creating=True)
        return subject

    def advance(self, by: timedelta | float) -> None:
        """Let time pass, in seconds or as a timedelta. Timers fire in order, at their own times."""
        if isinstance(by, datetime):
            raise TypeError("advance takes seconds or a timedelta. For a date, use advance_to")
        self.advance_to(self.now + (by if isinstance(by, timedelta) else timedelta(seconds=by)))

    def advance_to(self, at: datetime) -> None:
        """`advance`, up to a date."""
        at = in_utc(at)
        if at < self.now:
            raise ValueError(f"it is already {self.now}, and time cannot go back to {at}")
        self._stage.advance_to(at)

    def restart(self) -> None:
        """Crash, and read everything back from its stored form.

        A `Run` starts again at once, and a `RunOnce` that had begun reports ``unknown``.
        """
        self._stage.restart(self._stage.programs)
        self._stage.settle()

    def deploy(self, program: AnyProgram) -> None:
        """Add a program, or `restart` with a new version of the one that has its name.

        Raises:
            DefinitionError: What is stored does not fit it. The old version stays.
        """
        _require_program(program)
        old = self._stage.programs.get(program.name)
        if old is None:
            self._stage.add(program)
        else:
            listing = Listing(0, Fitting(old, ()).kind, erasures=0, schema=old.schema)
            Fitting(program, ()).check_listing(listing)
            self._stage.restart(self._stage.programs | {program.name: program})
        self._stage.settle()


def _require_program(program: object) -> None:
    if not isinstance(program, Aggregate | Entity):
        raise TypeError(f"a program is a wow.Aggregate or a wow.Entity, got {program!r}")
