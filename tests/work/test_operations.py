import logging
import math
from itertools import pairwise

import pytest
import trio
from agenda import (
    AGENDA,
    AWAITING,
    CHAINED,
    Job,
    Reported,
    Said,
    begin,
    drop,
    heard,
    hold,
    item,
    timer,
    until_heard,
)

import wow

FOREVER = math.inf


async def test_work_that_has_reported_stays_finished_until_it_changes(
    running, program, jobs, autojump_clock
):
    async with running(program) as (_, agendas):
        await begin(agendas, "a", item("run", "x", lasts=True), item("once", "y", lasts=True))
        await trio.sleep(1)
        await agendas.send("a", Said("hello"))
    async with running(program) as (_, agendas):
        await trio.sleep(1)
        assert sorted(jobs.names) == ["x", "y"]
        await agendas.send("a", hold(item("run", "again", key="x")))
        await trio.sleep(1)
        assert (await heard(agendas))[2:] == ["hello", "again"]


async def test_an_equal_operation_goes_on_undisturbed(running, jobs, autojump_clock):
    jobs.script("x", 100)
    async with running(passivate=1) as (runtime, agendas):
        await begin(agendas, "a", item("run", "x"))
        await trio.sleep(10)
        await agendas.send("a", Said("hello"))
        await trio.sleep(50)
        assert (runtime.statistics().activations, runtime.statistics().running_operations) == (1, 1)
        await trio.sleep(50)
        assert (jobs.names, await heard(agendas)) == (["x"], ["hello", "x"])
        assert (runtime.statistics().activations, runtime.statistics().running_operations) == (0, 0)


@pytest.mark.parametrize("kind", ["run", "once"])
async def test_an_operation_starts_only_after_its_commit(tap, jobs, kind):
    async with tap.open_runtime() as runtime, trio.open_nursery() as nursery:
        agendas = await runtime.deploy(AGENDA, operations={Job: jobs})
        tap.hold()
        nursery.start_soon(begin, agendas, "a", item(kind, "x"))
        await tap.wait_until_holding()
        await trio.testing.wait_all_tasks_blocked()
        started_early = list(jobs.names)
        tap.release()
        await agendas.send("a", Said("hello"))
        assert "x" in await until_heard(agendas, "a", 2)
        assert started_early == []


async def test_a_failing_run_backs_off_to_a_cap_and_can_be_inspected(
    running, program, jobs, autojump_clock, caplog
):
    jobs.script("x", *[OSError(f"secret {n}") for n in range(6)])
    async with running(program, wow.Runner(jobs, backoff=1, max_backoff=8)) as (_, agendas):
        await begin(agendas, "a", item("run", "x"))
        await trio.sleep(4)
        status = (await agendas.inspect("a")).work["x"]
        assert (status.failures, status.last_error) == (3, "OSError: secret 2")
        assert (status.status, status.at.second, status.value["name"]) == ("pending", 7, "x")
        await trio.sleep(100)
        assert await heard(agendas) == ["x"]
    assert [b - a for a, b in pairwise(jobs.times)] == [1, 2, 4, 8, 8, 8]
    assert set(jobs.keys) == {status.idempotency_key}
    assert "OSError" in caplog.text
    assert "secret" not in caplog.text


async def test_a_retry_that_hangs_times_out_and_runs_again_while_the_entity_answers(
    running, jobs, autojump_clock
):
    jobs.script("x", OSError(), FOREVER)
    async with running(runner=wow.Runner(jobs, time_limit=30, backoff=5)) as (_, agendas):
        await begin(agendas, "a", item("run", "x"))
        await trio.sleep(20)
        await agendas.send("a", Said("hello"))
        await trio.sleep(20)
        assert "time limit of 30" in (await agendas.inspect("a")).work["x"].last_error
        await trio.sleep(20)
        assert (jobs.times, await heard(agendas)) == ([0, 5, 45], ["hello", "x"])


async def test_waiting_for_a_slot_is_not_part_of_the_time_limit(running, jobs, autojump_clock):
    jobs.script("x", 8, 8, 8)
    async with running(runner=wow.Runner(jobs, time_limit=10), max_operations=1) as (_, agendas):
        for id in "abc":
            await begin(agendas, id, item("run", "x"))
        await trio.sleep(100)
    assert (jobs.times, jobs.cancelled) == ([0, 8, 16], [])


async def test_a_policy_gives_up_with_a_report_of_its_own(running, jobs, autojump_clock):
    def give_up(job, error, failures):
        if failures == 1:
            raise KeyError("a bug in the policy")
        return Reported(f"{job.name} gave up on {error}") if failures == 3 else None

    jobs.script("x", *[OSError(n) for n in "1234"])
    async with running(runner=wow.Runner(jobs, give_up=give_up)) as (_, agendas):
        await begin(agendas, "a", item("run", "x"))
        await trio.sleep(100)
        assert (len(jobs.names), await heard(agendas)) == (3, ["x gave up on 3"])


async def test_a_run_starts_at_once_after_a_restart_even_in_a_backoff(
    running, jobs, autojump_clock
):
    jobs.script("failed", OSError())
    jobs.script("cut", FOREVER)
    runner = wow.Runner(jobs, backoff=50)
    async with running(runner=runner) as (_, agendas):
        await begin(agendas, "a", item("run", "failed"), item("run", "cut"))
        await trio.sleep(1)
    async with running(runner=runner) as (_, agendas):
        await trio.sleep(100)
        assert sorted(await heard(agendas)) == ["cut", "failed"]
    assert (jobs.times, len(set(jobs.keys))) == ([0, 0, 1, 1], 2)


@pytest.mark.parametrize(("action", "error"), [(OSError("lost"), "lost"), (FOREVER, "time limit")])
async def test_a_run_once_that_fails_reports_unknown(running, jobs, autojump_clock, action, error):
    jobs.script("x", action)
    async with running() as (_, agendas):
        await begin(agendas, "a", item("once", "x", lasts=True))
        await trio.sleep(1000)
        assert (jobs.names, await heard(agendas)) == (["x"], ["x unknown"])
        assert error in (await agendas.inspect("a")).work["x"].last_error


async def test_an_error_that_cannot_be_printed_is_still_a_failure(running, jobs, autojump_clock):
    class Unprintable(Exception):
        def __str__(self):
            raise ValueError

    jobs.script("x", Unprintable(), OSError("\ud800" * 10_000))
    async with running() as (_, agendas):
        await begin(agendas, "a", item("run", "x"))
        await trio.sleep(1)
        assert await heard(agendas) == ["x"]


@pytest.mark.parametrize("kind", ["run", "once", "send"])
@pytest.mark.parametrize(
    ("message", "verb"), [(drop("x"), "dropped"), (hold(timer("x", 1)), "changed")]
)
async def test_work_that_has_not_reported_cannot_be_dropped_or_changed(
    running, jobs, autojump_clock, kind, message, verb
):
    jobs.script("x", 100)
    async with running() as (_, agendas):
        await begin(agendas, "a", item(kind, "x", to=("other", "b")))
        await trio.sleep(1)
        with pytest.raises(wow.DefectError, match=f"work 'x' was {verb} before it reported"):
            await agendas.send("a", message)
        assert list((await agendas.inspect("a")).work) == ["x"]
        assert jobs.cancelled == []


async def test_a_droppable_run_is_cancelled_and_reports_nothing(
    running, jobs, autojump_clock, caplog
):
    jobs.script("x", 10)
    async with running() as (runtime, agendas):
        await begin(agendas, "a", item("droppable", "x"))
        await trio.sleep(1)
        await agendas.send("a", drop("x"))
        await trio.sleep(100)
        assert (jobs.cancelled, await heard(agendas)) == (["x"], [])
        assert (runtime.statistics().activations, caplog.text) == (0, "")


@pytest.mark.parametrize("outcome", [Reported("old"), OSError()])
async def test_what_an_older_incarnation_reports_is_dropped(running, autojump_clock, outcome):
    async def stubborn(job, key):
        with trio.CancelScope(shield=True):
            await trio.sleep(10)
        if job.name == "old" and isinstance(outcome, Exception):
            raise outcome
        return Reported(job.name)

    async with running(runner=stubborn) as (_, agendas):
        await begin(agendas, "a", item("droppable", "old", key="k"))
        await trio.sleep(1)
        await agendas.send("a", hold(item("droppable", "new", key="k", lasts=True)))
        await trio.sleep(100)
        assert await heard(agendas) == ["new"]
        assert (await agendas.inspect("a")).work["k"].failures == 0


async def test_a_message_and_a_report_that_race_leave_the_same_state_after_a_restart(
    running, program
):
    ids = [str(n) for n in range(30)]

    async def race(id):
        await begin(agendas, id, item("run", "x"), item("once", "y"))
        await agendas.send(id, Said("z"))

    async with running(program, capacity=3) as (_, agendas):
        async with trio.open_nursery() as nursery:
            for id in ids:
                nursery.start_soon(race, id)
        before = [await until_heard(agendas, id, 3) for id in ids]
    async with running(program) as (_, agendas):
        assert [await heard(agendas, id) for id in ids] == before
    assert {"".join(sorted(texts)) for texts in before} == {"xyz"}


async def test_idempotency_keys_differ_between_incarnations_ids_and_stores(
    new_location, jobs, autojump_clock
):
    for _ in range(2):
        async with wow.open_runtime(new_location()) as runtime:
            agendas = await runtime.deploy(AGENDA, operations={Job: jobs})
            for id in ("a", "b" * 1000):
                await begin(agendas, id, item("run", "x"))
                await trio.sleep(1)
                await agendas.send(id, hold(item("run", "x"), item("once", "y")))
                await trio.sleep(1)
    assert len(set(jobs.keys)) == len(jobs.keys) == 12
    assert all(key.isalnum() and len(key) <= 64 for key in jobs.keys)


@pytest.mark.parametrize("kind", ["run", "once"])
async def test_a_backlog_waits_in_the_store_and_is_all_done(running, jobs, autojump_clock, kind):
    count = 300
    jobs.script("x", *[10] * count)
    async with running(max_operations=5, capacity=10, cache_bytes=0) as (runtime, agendas):
        for n in range(count):
            await begin(agendas, str(n), item(kind, "x"))
        for _ in range(count // 5):
            await trio.sleep(5)
            assert runtime.statistics().activations <= 20
            assert runtime.statistics().running_operations == 5
            await trio.sleep(5)
        await trio.sleep(1)
        assert [await heard(agendas, str(n)) for n in range(count)] == [["x"]] * count
    assert (jobs.most_running, len(jobs.names)) == (5, count)


async def test_a_backlog_is_all_done_on_the_real_clock(running, jobs):
    async with running(max_operations=3, capacity=4, cache_bytes=0) as (_, agendas):
        async with agendas.open_pipeline() as pipeline:
            for n in range(100):
                await pipeline.create(str(n), hold(item("run", "x"), item("once", "y")))
        for n in range(100):
            assert sorted(await until_heard(agendas, str(n), 2)) == ["x", "y"]
    assert (jobs.most_running <= 3, len(jobs.names)) == (True, 200)


@pytest.mark.parametrize("kind", ["run", "once"])
async def test_an_operation_with_no_runner_is_reported_and_waits_for_one(
    location, running, autojump_clock, caplog, kind
):
    async with wow.open_runtime(location) as runtime:
        agendas = await runtime.deploy(AGENDA)
        await begin(agendas, "a", item(kind, "x"))
        await trio.sleep(1000)
        status = (await agendas.inspect("a")).work["x"]
        assert "Job has no runner" in status.last_error
        assert (status.failures, runtime.statistics().activations) == (0, 0)
    (record,) = caplog.records
    assert record.levelno == logging.ERROR
    assert "agenda 'a': work 'x' cannot start: Job has no runner" in record.message
    async with running() as (_, agendas):
        await trio.sleep(1)
        assert await heard(agendas) == ["x"]


@pytest.mark.parametrize(
    "options", [{"time_limit": 0}, {"backoff": -1}, {"max_backoff": math.nan}, {"give_up": 3}]
)
def test_a_bad_policy_is_refused_by_name(jobs, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        wow.Runner(jobs, **options)


async def test_a_run_once_that_a_report_starts_is_claimed_in_that_commit(
    running, jobs, autojump_clock
):
    jobs.script("first", 10)
    jobs.script("next", FOREVER)
    async with running(CHAINED, drain=0) as (runtime, agendas):
        await begin(agendas, "a", item("run", "first"))
        commits = runtime.statistics().commits
        await trio.sleep(11)
        assert runtime.statistics().commits == commits + 1
        assert (await agendas.inspect("a")).work["next"].status == "claimed"
    async with running(CHAINED) as (_, agendas):
        await trio.sleep(1)
        assert (jobs.names, await heard(agendas)) == (["first", "next"], ["first", "next unknown"])


async def test_a_run_once_that_a_report_starts_waits_its_turn_unclaimed(
    running, jobs, autojump_clock
):
    jobs.script("first", 10)
    jobs.script("x", 10)
    async with running(CHAINED, max_operations=1) as (_, agendas):
        await begin(agendas, "a", item("run", "first"))
        await begin(agendas, "b", item("run", "x"))
        await trio.sleep(15)
        assert (await agendas.inspect("a")).work["next"].status == "pending"
        await trio.sleep(15)
        assert (jobs.names, await heard(agendas)) == (["first", "x", "next"], ["first", "next"])


async def test_a_claim_that_is_rewound_runs_once(running, mock_clock):
    names = []

    async def runner(job, key):
        names.append(job.name)
        if job.name == "first":
            # An old retry is staged just ahead of the report, and the store sends both back.
            await pipeline.send("a", hold(timer("t", 100)), request_id="old")
        return Reported(job.name)

    async with running(CHAINED) as (_, agendas):
        await begin(agendas, "a")
        await agendas.send("a", hold(timer("t", 100)), request_id="old")
    async with running(CHAINED, runner) as (runtime, agendas), agendas.open_pipeline() as pipeline:
        await agendas.send("a", hold(item("run", "first")))
        await trio.testing.wait_all_tasks_blocked()
        await pipeline.flush()
        assert names == await heard(agendas) == ["first", "next"]
        assert (pipeline.duplicates, runtime.statistics().running_operations) == (1, 0)


async def test_nothing_of_an_erased_life_reaches_the_next(running, autojump_clock):
    keys = []

    async def stubborn(job, key):
        keys.append(key)
        with trio.CancelScope(shield=True):
            await trio.sleep(10)
        return Reported(job.name)

    async with running(runner=stubborn) as (_, agendas):
        await begin(agendas, "a", item("droppable", "old", key="k"))
        await trio.sleep(1)
        await agendas.erase("a", compact=False)
        await begin(agendas, "a", item("run", "new", key="k"))
        await trio.sleep(100)
        assert (await heard(agendas), len(set(keys))) == (["new"], 2)


async def test_a_failed_lookup_of_a_receipt_loses_no_report_behind_it(tap, jobs, autojump_clock):
    jobs.script("x", 30)
    async with tap.open_runtime() as runtime, trio.open_nursery() as nursery:
        agendas = await runtime.deploy(AWAITING, operations={Job: jobs})
        await begin(agendas, "a", item("once", "x"))
        nursery.start_soon(agendas.send, "a", Said("slow"))
        await trio.sleep(1)
        tap.errors["receipts"] = wow.StoreError("The disk cannot be read.")
        with pytest.raises(wow.StoreError, match="cannot be read"):
            await agendas.send("a", Said("lost"), request_id="r")
        await trio.sleep(100)
        assert await heard(agendas) == ["slow", "x"]
