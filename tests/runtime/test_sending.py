import math
from datetime import timedelta

import pytest
import trio
from bank import (
    Account,
    Command,
    Deposit,
    DepositEach,
    Deposited,
    Divide,
    Event,
    Open,
    Withdraw,
    account,
    decide,
    define,
    slow_account,
    start,
)
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

import wow

either_decide = pytest.mark.parametrize("program", [account, slow_account], ids=["sync", "async"])


@either_decide
async def test_an_answer_holds_the_events_and_they_outlive_the_runtime(deployed, program):
    async with deployed(program) as accounts:
        assert await accounts.send("a", Deposit(5)) == wow.Committed(1, (Deposited(5),), False)
        with assert_checkpoints():
            answer = await accounts.send("a", DepositEach((1, 2)))
        assert answer == wow.Committed(3, (Deposited(1), Deposited(2)), False)
    async with deployed(program) as accounts:
        assert await accounts.read("a") == Account(8)


async def test_a_command_with_no_events_creates_nothing(deployed):
    async with deployed() as accounts:
        assert await accounts.send("a", DepositEach(())) == wow.Committed(0, ())
        with pytest.raises(wow.NotFound, match="account 'a'"):
            await accounts.read("a")


@either_decide
async def test_a_rejection_carries_its_reason_and_details(deployed, program):
    async with deployed(program) as accounts:
        await accounts.send("a", Deposit(5))
        with pytest.raises(wow.Rejected, match="account 'a'") as caught:
            await accounts.send("a", Withdraw(6))
        assert (caught.value.reason, caught.value.details) == ("insufficient funds", {"balance": 5})
        assert await accounts.read("a") == Account(5)


@either_decide
async def test_creating_commands_need_a_new_id_and_others_an_old_one(deployed, program):
    async with deployed(define(decide=program.decide, creates=[Open])) as accounts:
        with pytest.raises(wow.NotFound, match="account 'a'"):
            await accounts.send("a", Deposit(1))
        await accounts.send("a", Open())
        with pytest.raises(wow.AlreadyExists, match="account 'a'"):
            await accounts.send("a", Open())
        assert (await accounts.send("a", Deposit(1))).version == 2


@either_decide
async def test_only_one_of_the_callers_that_expect_a_version_gets_it(deployed, program):
    async with deployed(program) as accounts, trio.open_nursery() as nursery:
        first = await start(nursery, accounts.send, "a", Deposit(1), expected_version=0)
        with pytest.raises(wow.VersionConflict, match=r"account 'a'.*version 1, not 0"):
            await accounts.send("a", Deposit(2), expected_version=0)
        assert (await accounts.send("a", Deposit(2), expected_version=1)).version == 2
    assert first.outcome.version == 1


@either_decide
async def test_a_defect_fails_its_caller_and_the_lane_goes_on(deployed, program):
    async with deployed(program) as accounts, trio.open_nursery() as nursery:
        commands = Deposit(1), Divide(0), Deposit(2)
        calls = [await start(nursery, accounts.send, "a", it) for it in commands]
    before, failed, after = (call.outcome for call in calls)
    assert isinstance(failed, wow.DefectError)
    assert isinstance(failed.__cause__, ZeroDivisionError)
    assert "account 'a'" in str(failed)
    assert (before.version, after.version) == (1, 2)


@pytest.mark.parametrize(
    ("result", "error", "named"),
    [
        (None, wow.DefectError, "list of events"),
        (Deposited(1), wow.DefectError, "list of events"),
        ([Deposited(1), Deposited("5")], wow.InvalidValueError, "Deposited.cents"),
        ([Deposit(1)], wow.InvalidValueError, "Deposit"),
        (wow.Rejected("no", why=object()), wow.InvalidValueError, "rejection"),
    ],
)
async def test_nothing_is_stored_of_a_faulty_decision(deployed, result, error, named):
    def faulty(state: Account, command: Command, ctx):
        if isinstance(result, Exception):
            raise result
        return result

    async with deployed(define(decide=faulty)) as accounts:
        with pytest.raises(error, match=f"account 'a'.*{named}"):
            await accounts.send("a", Deposit(1))
        with pytest.raises(wow.NotFound):
            await accounts.history("a")


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: None], ids=["raises", "returns None"])
async def test_an_event_that_evolve_fails_on_is_not_stored(deployed, fault):
    def faulty(state: Account, event: Event):
        return fault()

    async with deployed(define(evolve=faulty)) as accounts:
        with pytest.raises(wow.DefectError, match="evolve"):
            await accounts.send("a", Deposit(1))
        with pytest.raises(wow.NotFound):
            await accounts.history("a")


@pytest.mark.parametrize("command", [Deposit("5"), Deposit(True), Deposited(5), Deposit, None])
async def test_a_command_that_does_not_fit_its_type_is_refused(deployed, command):
    async with deployed() as accounts:
        with pytest.raises(wow.InvalidValueError, match="account 'a'"):
            await accounts.send("a", command)


async def test_four_increments_with_a_pause_inside_decide_make_four(deployed, autojump_clock):
    async def increment(state: Account, command: Command, ctx):
        await trio.sleep(1)
        return [Deposited(state.cents + 1)]

    def overwrite(state: Account, event: Deposited):
        return Account(event.cents)

    async with deployed(define(decide=increment, evolve=overwrite)) as accounts:
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(accounts.send, "a", Open())
        assert await accounts.read("a") == Account(4)


@either_decide
async def test_commands_apply_in_the_order_taken(deployed, program, either_clock):
    async with deployed(program, max_batch=3) as accounts, trio.open_nursery() as nursery:
        calls = [await start(nursery, accounts.send, "a", Deposit(n)) for n in range(50)]
    assert [call.outcome.version for call in calls] == list(range(1, 51))


async def test_no_id_waits_for_another(deployed, autojump_clock):
    async with deployed(slow_account) as accounts, trio.open_nursery() as nursery:
        await start(nursery, accounts.send, "slow", Deposit(1, pause=60.0))
        await accounts.send("quick", Deposit(1))
        assert trio.current_time() == 0


async def test_an_active_id_does_not_wait_for_a_backlog_of_loads(autojump_clock):
    async def send(id):
        await accounts.send(id, Deposit(1), request_id=f"after {len(answered)}")
        answered.append(id)

    answered = []
    async with wow.open_runtime("memory:") as runtime, trio.open_nursery() as nursery:
        accounts = await runtime.deploy(slow_account)
        await send("active")
        for id in range(2000):
            nursery.start_soon(send, str(id))
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()
        await send("active")
        assert len(answered) < 1000


async def test_a_lane_lets_others_run_after_max_batch_commands(deployed, autojump_clock):
    turns = []

    def noting(state: Account, command: Command, ctx):
        turns.append(ctx.id)
        return []

    async with deployed(define(decide=noting), max_batch=4) as accounts:  # noqa: SIM117
        async with trio.open_nursery() as nursery:
            for id in "ab" * 40:
                nursery.start_soon(accounts.send, id, Open())
    assert len(turns) == 80
    assert "a" * 13 not in "".join(turns)
    assert "b" * 13 not in "".join(turns)


async def test_a_group_stays_small_however_long_a_turn_is(location, autojump_clock):
    options = {"max_batch": 9000, "lane_capacity": 9000, "snapshot_every": math.inf}
    async with wow.open_runtime(location, **options) as runtime:
        accounts = await runtime.deploy(account)
        await accounts.send("a", Deposit(1))
        before = runtime.statistics().commits
        async with trio.open_nursery() as nursery:
            for _ in range(7000):
                nursery.start_soon(accounts.send, "a", Deposit(1))
        assert runtime.statistics().commits - before >= 4


async def test_what_is_decided_during_one_write_shares_the_next(tap):
    async with tap.open_runtime() as runtime:
        accounts = await runtime.deploy(account)
        for id in "abcde":
            await accounts.send(id, Deposit(1))
        before = runtime.statistics()
        async with trio.open_nursery() as nursery:
            tap.hold()
            calls = [await start(nursery, accounts.send, "a", Deposit(1))]
            await tap.wait_until_holding()
            calls += [await start(nursery, accounts.send, id, Deposit(1)) for id in "abcde" * 10]
            await wait_all_tasks_blocked()
            assert {call.outcome for call in calls} == {"in flight"}
            assert runtime.statistics().in_flight == 51
            tap.release()
        after = runtime.statistics()
    assert (after.commits - before.commits, after.changes - before.changes) == (2, 51)
    assert after.in_flight == 0


async def test_sending_inside_decide_is_an_error_that_points_to_send(deployed, autojump_clock):
    async def forward(state: Account, command: Command, ctx):
        await accounts.send("b", command)

    async with deployed(define(decide=forward)) as accounts:
        with pytest.raises(wow.DefectError, match=r"deadlock.*wow\.Send"):
            await accounts.send("a", Deposit(1))


async def test_decide_may_read(deployed, either_clock):
    async def double(state: Account, command: Command, ctx):
        return [Deposited((await accounts.read(ctx.id)).cents if state.cents else 1)]

    async with deployed(define(decide=double)) as accounts:
        for _ in range(3):
            await accounts.send("a", Open())
        assert await accounts.read("a") == Account(4)


async def test_the_context_follows_the_mock_clock_across_runtimes(deployed, autojump_clock):
    seen = []

    def noting(state: Account, command: Command, ctx):
        seen.append(ctx)
        return decide(state, command, ctx)

    for request_id, sender in (None, None), ("r", "till"):
        async with deployed(define(decide=noting)) as accounts:
            await accounts.send("a", Deposit(1), request_id=request_id, sender=sender)
        await trio.sleep(3600)
    assert [(it.id, it.request_id, it.sender) for it in seen] == [
        ("a", None, None),
        ("a", "r", "till"),
    ]
    assert seen[1].now - seen[0].now == timedelta(hours=1)
    assert seen[0].now.utcoffset() == timedelta(0)
    assert trio.current_time() == 7200
