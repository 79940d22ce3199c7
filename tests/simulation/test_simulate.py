"""`simulate`, as someone testing an app of their own meets it."""

import logging
import random
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime

import pytest
import trio
from town import ACCOUNT, JOB, Move

import wow
from wow_testing import SimulationFailed, simulate

SEEDS = range(60)


def depositing(count, *, request_ids):
    async def app(runtime):
        accounts = await runtime.deploy(ACCOUNT)
        for n in range(count):
            await accounts.send("a", Move("", 1), request_id=str(n) if request_ids else None)

    return app


async def deposits_with_no_request_ids(simulation):
    await simulation.run(depositing(3, request_ids=False))
    assert simulation.states(ACCOUNT) == {"a": 3}


def failure_of(scenario, **options):
    with pytest.raises(SimulationFailed) as caught:
        simulate(scenario, **{"seeds": SEEDS} | options)
    return caught.value


def test_a_correct_app_is_restarted_until_it_returns():
    crashes = []

    async def scenario(simulation):
        assert simulation.states(ACCOUNT) == {}
        await simulation.run(depositing(5, request_ids=True))
        assert simulation.states(ACCOUNT) == {"a": 5}
        crashes.append(simulation.crashes)

    simulate(scenario, seeds=SEEDS)
    assert len(crashes) == len(SEEDS)
    assert max(crashes) > 2


def test_a_failure_gives_its_seed_its_one_fault_a_timeline_and_a_replay(request):
    failure = failure_of(deposits_with_no_request_ids)
    assert isinstance(failure.__cause__, AssertionError)
    assert len(failure.faults) == 1
    assert sum("commit account 'a': Move(tag='', cents=1)" in it for it in failure.timeline) > 3
    assert failure.replay.endswith(f"{request.node.name} --wow-seed={failure.seed}")
    for part in f"seed {failure.seed} ", *failure.faults, *failure.timeline, failure.replay:
        assert part in str(failure)
    again = failure_of(deposits_with_no_request_ids, seeds=[failure.seed])
    assert (again.faults, again.timeline) == (failure.faults, failure.timeline)


def test_a_failure_that_needs_two_crashes_keeps_two():
    async def scenario(simulation):
        await simulation.run(depositing(5, request_ids=True))
        assert simulation.crashes < 2

    assert len(failure_of(scenario).faults) == 2


def test_a_failure_that_needs_no_fault_says_so_and_keeps_the_terminal_safe():
    async def app(runtime):
        pytest.fail("\x1b[2J")

    failure = failure_of(lambda simulation: simulation.run(app))
    assert (failure.seed, failure.faults) == (0, [])
    assert "no faults at all" in str(failure)
    assert "\x1b" not in str(failure)


def test_a_scenario_with_state_outside_it_is_told_that_it_does_not_repeat():
    runs = []

    async def scenario(simulation):
        runs.append(simulation)
        assert len(runs) != 3

    assert "did not fail in the same way" in str(failure_of(scenario))


def test_a_crash_answers_nobody_and_stores_nothing_more():
    unwound = []

    async def scenario(simulation):
        answered, errors = set(), []

        async def send(accounts, id):
            try:
                await accounts.send(id, Move("", 1), request_id="once")
                answered.add(id)
            except wow.WowError as error:
                errors.append(str(error))
                raise

        async def app(runtime):
            accounts = await runtime.deploy(ACCOUNT)
            assert answered <= set(await accounts.ids())
            try:
                async with trio.open_nursery() as nursery:
                    for id in "abcdef":
                        nursery.start_soon(send, accounts, id)
                        for _ in range(4):  # so that they take several commits
                            await trio.lowlevel.checkpoint()
            except* trio.Cancelled:
                with trio.CancelScope(shield=True), suppress(wow.WowError):
                    unwound.append(simulation.seed)
                    await accounts.send("from the grave", Move("", 1))
                raise

        await simulation.run(app)
        assert set(simulation.states(ACCOUNT)) == set("abcdef")
        assert all("/store" in error for error in errors)  # the disk's own, from before a crash

    simulate(scenario, seeds=range(2 * len(SEEDS)))
    assert len(unwound) > 10


def test_lanes_decide_ahead_of_a_slow_commit():
    waits = []

    async def app(runtime):
        accounts = await runtime.deploy(ACCOUNT)
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(accounts.send, "a", Move("", 1))
                await trio.sleep(0.001)
                waits.append(runtime.statistics().in_flight)

    simulate(lambda simulation: simulation.run(app), seeds=SEEDS)
    assert max(waits) >= 3


def test_an_invariant_sees_every_commit():
    seen = set()

    async def scenario(simulation):
        @simulation.invariant
        def is_modest():
            seen.add(balance := simulation.states(ACCOUNT).get("a", 0))
            return balance != 4

        await simulation.run(depositing(9, request_ids=True))

    assert "is_modest returned False" in str(failure_of(scenario))
    assert seen == {0, 1, 2, 3, 4}


@pytest.mark.parametrize(
    ("keep_receipts", "max_downtime", "passes"), [(200, None, True), (200, 1e6, False)]
)
def test_downtime_outlasts_a_receipt_only_on_request(keep_receipts, max_downtime, passes):
    async def scenario(simulation):
        await simulation.run(depositing(3, request_ids=True), keep_receipts=keep_receipts)
        assert simulation.states(ACCOUNT) == {"a": 3}

    if passes:
        simulate(scenario, seeds=SEEDS, max_downtime=max_downtime)
    else:
        assert failure_of(scenario, max_downtime=max_downtime).faults


def test_a_run_with_no_faults_is_calm_and_an_apps_error_comes_out_as_itself():
    async def app(runtime):
        jobs = await runtime.deploy(JOB)
        await jobs.create("j", 60.0)
        assert (await jobs.read("j")).closes == datetime(2025, 1, 1, 0, 1, tzinfo=UTC)
        await jobs.read("nobody")

    async def scenario(simulation):
        with pytest.raises(wow.NotFound):
            await simulation.run(app, faults=False)
        assert simulation.crashes == 0
        assert simulation.states(JOB)["j"].stage == "open"

    simulate(scenario, seeds=range(10))


async def wait_for_ever(runtime):
    await trio.sleep_forever()


async def wait_behind_a_shield(runtime):
    with trio.CancelScope(shield=True):
        await trio.Event().wait()


async def poll_for_ever(runtime):
    while True:  # noqa: ASYNC110
        await trio.sleep(1)


@pytest.mark.parametrize("app", [wait_for_ever, wait_behind_a_shield, poll_for_ever])
def test_an_app_that_never_finishes_is_stuck(app):
    failure = failure_of(lambda simulation: simulation.run(app), max_turns=1000)
    assert "stuck" in str(failure)
    assert f"in {app.__name__}" in str(failure)


def test_randomness_is_seeded_and_the_process_is_left_as_it_was():
    draws = []

    async def scenario(simulation):
        draws.append((random.random(), simulation.random.random()))

    logger, state = logging.getLogger("wow"), random.getstate()
    simulate(scenario, seeds=[1, 2, 1])
    assert draws[0] == draws[2] != draws[1]
    assert (logger.handlers, logger.propagate, random.getstate()) == ([], True, state)


def test_an_interrupt_is_not_a_failure():
    async def app(runtime):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate(lambda simulation: simulation.run(app), seeds=[0])


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"seeds": 100}, "such as range"),
        ({"seeds": []}, "nothing would be tested"),
        ({"seeds": ["7"]}, "a seed"),
        ({"max_downtime": -1}, "max_downtime"),
        ({"max_turns": 0}, "max_turns"),
    ],
)
def test_a_bad_option_is_named(options, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        simulate(deposits_with_no_request_ids, **options)


async def test_it_cannot_be_called_inside_trio():
    with pytest.raises(RuntimeError, match="not async"):
        simulate(deposits_with_no_request_ids)


def test_the_plugin_chooses_the_seeds(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "from wow_testing import simulate\n"
        "async def scenario(simulation):\n"
        "    print(f'<{simulation.seed}>', end='')\n"
        "def test_it():\n"
        "    simulate(scenario, seeds=[1])\n"
    )
    command = [sys.executable, "-m", "pytest", "-qs", "--wow-seed=40", "--wow-seeds=3"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.startswith("<40><41><42>."), result.stdout + result.stderr
