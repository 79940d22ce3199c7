"""Running the step, and reading its result, from a test that has no event loop."""

from concurrent.futures import ThreadPoolExecutor

import trio
import trio.testing

from wow import Context, Work
from wow._model.faults import call
from wow._model.ledger import Standing
from wow._model.program import AnyProgram
from wow._model.step import Step


def take(
    program: AnyProgram, before: Standing, message: object, ctx: Context, creating: bool = False
) -> Step:
    step = Step(before)
    if not program.awaits:
        return step.take(program, message, ctx, creating)
    clock = trio.testing.MockClock(autojump_threshold=0)
    # On a thread of its own, since the test may be inside a Trio run already.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(
            lambda: trio.run(step.take_async, program, message, ctx, clock=clock)
        ).result()


def pending_work(program: AnyProgram, id: str, standing: Standing) -> dict[str, Work]:
    """What the state holds that has yet to report."""
    entries = standing.ledger.work
    if program.work is None or not entries:
        return {}
    return {
        key: work
        for key, work in call(program, id, "work", program.work, standing.state).items()
        if key in entries and entries[key].status in ("pending", "claimed")
    }
