import math

import pytest
import trio
from agenda import CHAINED, Reported, Said, begin, heard, item, timer

import wow


async def test_a_drain_stops_runs_and_timers_and_finishes_a_chain_of_run_once(
    running, jobs, autojump_clock
):
    jobs.script("first", 4)
    jobs.script("next", 3)
    jobs.script("run", 2)
    async with running(CHAINED) as (_, agendas):
        await begin(agendas, "a", item("once", "first"), item("run", "run"), timer("timer", 2))
        await trio.sleep(1)
    assert (trio.current_time(), jobs.cancelled) == (7, ["run"])
    assert sorted(jobs.names) == ["first", "next", "run"]
    async with running(CHAINED) as (_, agendas):
        await trio.sleep(1)
        assert await heard(agendas) == ["first", "next", "timer", "run"]


async def test_a_drain_refuses_new_messages(running, autojump_clock):
    async def runner(job, key):
        await trio.sleep(1)
        with pytest.raises(wow.ClosedError):
            await agendas.send("a", Said("late"))
        return Reported("x refused")

    async with running(runner=runner) as (_, agendas):
        await begin(agendas, "a", item("once", "x"))
    async with running() as (_, agendas):
        assert await heard(agendas) == ["x refused"]


@pytest.mark.parametrize("drain", [0, 10])
async def test_what_outlasts_the_drain_stops_as_in_a_crash(running, jobs, drain, autojump_clock):
    jobs.script("x", math.inf)
    async with running(drain=drain) as (_, agendas):
        await begin(agendas, "a", item("once", "x"))
        await trio.sleep(1)
    assert (trio.current_time(), jobs.cancelled) == (1 + drain, ["x"])
    async with running() as (_, agendas):
        await trio.sleep(1)
        assert (jobs.names, await heard(agendas)) == (["x"], ["x unknown"])


async def test_an_exception_from_the_body_drains_too(running, jobs, autojump_clock):
    jobs.script("x", 5)
    with pytest.raises(KeyError):
        async with running() as (_, agendas):
            await begin(agendas, "a", item("once", "x"))
            raise KeyError
    async with running() as (_, agendas):
        assert await heard(agendas) == ["x"]


async def test_a_run_once_that_never_got_a_slot_runs_after_the_restart(
    running, jobs, autojump_clock
):
    jobs.script("x", math.inf)
    async with running(max_operations=1) as (_, agendas):
        for id in "abcd":
            await begin(agendas, id, item("once", "x"))
    async with running() as (_, agendas):
        await trio.sleep(1)
        assert [await heard(agendas, id) for id in "abcd"] == [["x unknown"], ["x"], ["x"], ["x"]]
