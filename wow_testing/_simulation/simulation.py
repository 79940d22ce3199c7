"""What a scenario is given."""

import inspect
import random
from collections.abc import Callable
from typing import Any, Final, TypeVar

import attrs

from wow import Aggregate, Entity, open_runtime
from wow._model.program import AnyProgram
from wow._model.reconcile import load_stored
from wow._model.records import open_events
from wow._model.step import fold
from wow._runtime.layout import Spaces, decode_head, id_pages
from wow._runtime.names import read_names
from wow._runtime.options import Options
from wow._stores.protocol import Store

from .machine import Machine
from .process import App

S = TypeVar("S")
Check = TypeVar("Check", bound=Callable[[], object])

_DEFAULTS: Final = {
    name: parameter.default
    for name, parameter in inspect.signature(open_runtime).parameters.items()
    if name in attrs.fields_dict(Options)
}


class Simulation:
    """One seed's machine. `simulate` gives it to the scenario."""

    def __init__(self, seed: int, machine: Machine) -> None:
        self._machine = machine
        self.seed = seed
        self.random = random.Random(f"scenario {seed}")
        """For the scenario's own choices."""

    @property
    def crashes(self) -> int:
        """How often the machine has crashed so far."""
        return self._machine.crashes

    async def run(self, app: App, *, faults: bool = True, **options: Any) -> None:
        """Run ``app`` on the simulated machine, and again after each crash, until it returns.

        A crash reaches the app as a cancellation. A store failure that the app lets out counts as
        a crash, and any other exception is raised here. A later run finds the same disk.

        Args:
            app: An async function of a `wow.Runtime`.
            faults: False for a run in which nothing goes wrong, such as a last look at the data.
            options: Those of `wow.open_runtime`.
        """
        if not callable(app):
            raise TypeError(f"the app must be an async function of a runtime, got {app!r}")
        await self._machine.run(app, Options(**_DEFAULTS | options), faults=faults)

    def invariant(self, check: Check) -> Check:
        """Call ``check()`` after every commit, before anyone has been answered.

        If it raises, or returns False, the seed fails. This can be used as a decorator.
        """
        if not callable(check) or inspect.iscoroutinefunction(check):
            raise TypeError(f"an invariant must be a plain function, and not async, got {check!r}")
        self._machine.invariants.append(check)
        return check

    def states(self, program: Aggregate[S, Any, Any] | Entity[S, Any, Any]) -> dict[str, S]:
        """The state of each of a program's ids, read from the disk and not from the runtime.

        It is for an invariant, or for the scenario after a run.
        """
        if not self._machine.has_store:
            return {}
        with self._machine.reading() as store:
            listing = read_names(store).programs.get(program.name)
            if listing is None:
                return {}
            ids = [id for page in id_pages(store, listing) for id in page]
            return {id: _read_state(store, program, listing.number, id) for id in ids}

    def note(self, text: str) -> None:
        """Add a line to the timeline that a failure shows."""
        self._machine.timeline.note("%s", text)


def _read_state(store: Store, program: AnyProgram, number: int, id: str) -> Any:
    if not isinstance(program, Aggregate):
        [row] = store.get([(Spaces(number).heads, id.encode())])
        assert row is not None
        head = decode_head(row)
        return load_stored(program.states, head.state, head.schema)
    state, version = program.initial, 0
    while bodies := store.streams([(number, id, version, 1000)])[0].bodies:
        state = fold(program, id, state, open_events(program.events, bodies))
        version += len(bodies)
    return state
