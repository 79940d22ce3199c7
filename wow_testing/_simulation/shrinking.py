"""From a failing run to one that fails in the same way with fewer and milder faults."""

from collections.abc import Iterator
from typing import Final

import attrs

from .faults import Fault, Plan, following
from .trial import Result, Trial

_MAX_RUNS: Final = 400
_MAX_TURNS: Final = 500_000  # in all, since each run that is stuck takes many
_MAX_LONE_FAULTS: Final = 150


def shrink(trial: Trial, failure: Result) -> Plan:
    calm = trial.run(following({}))
    if calm.symptom == failure.symptom:
        return {}
    runs_left, turns_left = _MAX_RUNS, _MAX_TURNS

    def first_failing(plans: Iterator[Plan]) -> Plan | None:
        nonlocal runs_left, turns_left
        while runs_left and turns_left > 0 and (plan := next(plans, None)) is not None:
            result = trial.run(following(plan))
            runs_left, turns_left = runs_left - 1, turns_left - result.turns
            if result.symptom == failure.symptom:
                return result.faults
        return None

    best = failure.faults
    while fewer := first_failing(_with_one_less(best)):
        best = fewer
    if len(best) > 1:
        best = first_failing(_lone_faults(best, calm)) or best
    while milder := first_failing(_with_one_milder(best)):
        best = milder
    return best


def _with_one_less(plan: Plan) -> Iterator[Plan]:
    for spared in reversed(list(plan)):
        yield {point: fault for point, fault in plan.items() if point != spared}


def _lone_faults(plan: Plan, calm: Result) -> Iterator[Plan]:
    """A fault may be needed only because it shifts the count of points, so move the others."""
    placings = [
        {(site, number): fault}
        for (site, _), fault in reversed(list(plan.items()))
        for number in range(1, calm.passed[site] + 1)
    ]
    return iter(placings[:_MAX_LONE_FAULTS])


def _with_one_milder(plan: Plan) -> Iterator[Plan]:
    for point, fault in plan.items():
        milder: list[Fault] = [
            attrs.evolve(fault, downtime=0),
            attrs.evolve(fault, power_loss=False),
        ]
        if fault.kind == "crash":
            milder.append(attrs.evolve(fault, seconds=0))
        yield from ({**plan, point: it} for it in milder if it != fault)
