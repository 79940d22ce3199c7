"""Tools for testing programs and stores."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Given",
    "Outcome",
    "Rehearsal",
    "Simulation",
    "SimulationFailed",
    "Subject",
    "given",
    "set_date",
    "settle",
    "simulate",
]

if TYPE_CHECKING:
    from ._given import Given, Outcome, given
    from ._rehearsal import Rehearsal
    from ._simulation.search import SimulationFailed, simulate
    from ._simulation.simulation import Simulation
    from ._subject import Subject
    from ._time import set_date, settle
else:
    # pytest imports this package for its plugin, in every project, so the rest loads on first use.
    _MODULES = {
        "Given": "._given",
        "Outcome": "._given",
        "Rehearsal": "._rehearsal",
        "Simulation": "._simulation.simulation",
        "SimulationFailed": "._simulation.search",
        "Subject": "._subject",
        "given": "._given",
        "set_date": "._time",
        "settle": "._time",
        "simulate": "._simulation.search",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
