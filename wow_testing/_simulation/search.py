"""Trying a scenario on many seeds, and reporting the first that fails."""

import shlex
from collections.abc import Iterable

import trio

from wow._limits import check_count, check_seconds

from .._seeds import CHOICE, Choice
from . import shrinking
from .faults import Dice, following
from .process import leaves
from .timeline import printable
from .trial import Result, Scenario, Trial

__tracebackhide__ = True


class SimulationFailed(AssertionError):
    """A scenario failed. What it raised is the ``__cause__``."""

    seed: int
    faults: list[str]
    """The fewest faults that were found to make it fail in the same way."""
    timeline: list[str]
    """Every step and fault of the run with those faults."""
    replay: str
    """The command, or the call, that gives this failure again."""


def simulate(
    scenario: Scenario,
    *,
    seeds: Iterable[int] = range(100),
    max_downtime: float | None = None,
    max_turns: int = 200_000,
    shrink: bool = True,
) -> None:
    """Run ``await scenario(simulation)`` for each seed, on a machine that crashes.

    Call it from a plain function, since each seed has a Trio run of its own. The same seed gives
    the same run. Under pytest, ``--wow-seed`` and ``--wow-seeds`` replace ``seeds``.

    Args:
        max_downtime: Seconds that downtime and clock jumps may add up to. By default it is half
            of the runtime's ``keep_receipts``. It is never more than a year.
        max_turns: Turns of Trio's scheduler after which a run counts as stuck.
        shrink: Run a failing seed again, up to about 400 times, to find the faults that matter.

    Raises:
        SimulationFailed: The scenario raised, broke an invariant, or was stuck.
    """
    if not callable(scenario):
        raise TypeError(f"the scenario must be an async function of a simulation, got {scenario!r}")
    if not isinstance(seeds, Iterable):
        raise TypeError(f"seeds must be whole numbers, such as range(100), got {seeds!r}")
    if max_downtime is not None:
        check_seconds("max_downtime", max_downtime)
    check_count("max_turns", max_turns)
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("simulate starts Trio itself. Call it from a test that is not async.")
    choice, trial = CHOICE.get(Choice()), None
    for seed in choice.seeds or seeds:
        check_count("a seed", seed, least=0)
        trial = Trial(scenario, seed, max_downtime, max_turns)
        if (result := trial.run(Dice(seed))).error is not None:
            raise _explain(trial, result, choice, shrink)
    if trial is None:
        raise ValueError("seeds is empty, so nothing would be tested")


def _explain(trial: Trial, first: Result, choice: Choice, shrink: bool) -> SimulationFailed:
    plan = shrinking.shrink(trial, first) if shrink else first.faults
    replayed = trial.run(following(plan), keep_timeline=True)
    result = replayed if replayed.symptom == first.symptom else first
    assert result.error is not None
    faults = [f"{site} {number}: {fault}" for (site, number), fault in result.faults.items()]
    name = getattr(trial.scenario, "__name__", "scenario")
    replay = f"wow_testing.simulate({name}, seeds=[{trial.seed}])"
    if choice.test is not None:
        replay = f"pytest {shlex.quote(choice.test)} --wow-seed={trial.seed}"

    cause = leaves(result.error)[0]
    headline = "\n".join(map(printable, f"{type(cause).__name__}: {cause}".splitlines()))
    story = f"Timeline:\n{result.timeline}"
    if result is first:
        story = (
            "It did not fail in the same way when run again, so there is no timeline. Make all of "
            "the scenario's state inside it, and its random choices with simulation.random."
        )
    sections = [
        f"seed {trial.seed} failed: {headline}",
        "\n  ".join([f"Faults ({len(faults)} of the seed's {len(first.faults)}):", *faults])
        if faults
        else "It fails with no faults at all.",
        story,
        f"Replay: {replay}",
    ]
    failure = SimulationFailed("\n\n".join(sections))
    failure.seed, failure.faults, failure.replay = trial.seed, faults, replay
    failure.timeline, failure.__cause__ = result.timeline.lines, result.error
    return failure
