"""One entity holds work of every kind, and the process dies at each point of its life in turn."""

from collections import Counter
from contextlib import suppress
from itertools import count

import pytest
import trio
from agenda import OTHER, Job, Jobs, heard, hold, item, send, timer, until_heard

import wow

WORK = hold(
    item("run", "run"), item("once", "once"), timer("timer", 0.002), send("x", "b", "other")
)


async def start(runtime, program, jobs):
    others = await runtime.deploy(OTHER)
    await others.create("b", hold(), request_id="b")
    agendas = await runtime.deploy(program, operations={Job: jobs})
    first = agendas.create if isinstance(agendas, wow.Entities) else agendas.send
    await first("a", WORK, request_id="a")
    return agendas, others


async def recover_and_check(location, program, jobs):
    """Gives what the RunOnce reported, and how many times it and the Run ran."""
    async with wow.open_runtime(location) as runtime:
        agendas, others = await start(runtime, program, jobs)
        once, *rest = sorted(await until_heard(agendas, "a", 4))
        assert rest == ["run", "timer", "x accepted"]
        assert await heard(others, "b") == ["x"]
        assert (await agendas.inspect("a")).work == {}
    calls = Counter(jobs.names)
    assert (once, calls["once"]) in {("once", 1), ("once unknown", 0), ("once unknown", 1)}
    assert len(set(jobs.keys)) == len(set(jobs.names))
    return once, calls["once"], calls["run"]


async def crash_at(tap, program, jobs, id, fatal, written):
    """Die as an id's change of this number is committed. Says whether there were so many."""
    numbers, commit = count(), tap.commit

    def commit_or_die(changes, now):
        if fatal not in [next(numbers) for change in changes if change.id == id]:
            return commit(changes, now)
        if written:
            commit(changes, now)
        process.cancel()
        raise wow.OutcomeUnknown("the process died.")

    tap.commit = commit_or_die
    with trio.CancelScope() as process, suppress(wow.OutcomeUnknown):
        async with tap.open_runtime() as runtime:
            await start(runtime, program, jobs)
            await trio.sleep(10)
    return process.cancel_called


@pytest.mark.parametrize("written", [False, True], ids=["before", "after"])
async def test_a_crash_at_each_commit_loses_and_repeats_nothing(
    new_location, tap, program, autojump_clock, written
):
    outcomes = set()
    for id in "ab":
        for fatal in count():
            location, jobs = new_location(), Jobs()
            jobs.script("once", 1)
            jobs.script("run", 2)
            crashed = await crash_at(type(tap)(location), program, jobs, id, fatal, written)
            outcomes.add(await recover_and_check(location, program, jobs))
            if not crashed:
                break
    assert ("once unknown", 0 if written else 1) in {outcome[:2] for outcome in outcomes}
    assert {runs for _, _, runs in outcomes} == {1, 2}


def test_a_crash_between_any_two_turns_of_the_loop_loses_and_repeats_nothing(
    new_location, program, either_clock
):
    async def main():
        for turns in count():
            location, jobs = new_location(), Jobs()
            async with trio.open_nursery() as process:

                async def live(task_status, location=location, jobs=jobs):
                    async with wow.open_runtime(location) as runtime:
                        await start(runtime, program, jobs)
                        task_status.started(runtime)
                        await trio.sleep_forever()

                runtime = await process.start(live)
                for _ in range(turns if either_clock else 2**turns - 1):
                    await trio.lowlevel.checkpoint()
                finished = turns > 2 and not runtime._kernel.operations.tasks
                process.cancel_scope.cancel()
            await recover_and_check(location, program, jobs)
            if finished:
                return

    trio.run(main, clock=either_clock)
