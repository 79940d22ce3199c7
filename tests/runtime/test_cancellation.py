import math

import pytest
import trio
from bank import Account, Command, Deposit, Deposited, account, define, slow_account, start
from trio.testing import wait_all_tasks_blocked

import wow


async def test_a_send_that_is_already_cancelled_does_nothing(deployed):
    async with deployed() as accounts:
        await accounts.send("a", Deposit(1))
        with trio.CancelScope() as scope:
            scope.cancel()
            await accounts.send("a", Deposit(10))
        assert scope.cancelled_caught
        assert (await accounts.send("a", Deposit(1))).version == 2


async def test_cancelling_removes_a_waiting_command_and_frees_its_place(deployed, autojump_clock):
    async with deployed(slow_account, lane_capacity=2) as accounts, trio.open_nursery() as nursery:
        await start(nursery, accounts.send, "a", Deposit(1, 10.0))
        with trio.move_on_after(1):
            await accounts.send("a", Deposit(10))
        assert trio.current_time() == 1
        await accounts.send("a", Deposit(100))
        assert await accounts.read("a") == Account(101)


async def test_cancelling_interrupts_an_async_decide(deployed, autojump_clock):
    async with deployed(slow_account) as accounts:
        with trio.move_on_after(1):
            await accounts.send("a", Deposit(10, math.pi))
        assert (await accounts.send("a", Deposit(1))).version == 1
        assert trio.current_time() == 1


async def test_a_decide_that_outlasts_its_cancellation_has_no_effect(deployed, autojump_clock):
    async def stubborn(state: Account, command: Command, ctx):
        with trio.CancelScope(shield=True):
            await trio.sleep(5)
        return [Deposited(command.cents)]

    async with deployed(define(decide=stubborn)) as accounts:
        with trio.move_on_after(1) as scope:
            await accounts.send("a", Deposit(10), request_id="r")
        assert scope.cancelled_caught
        await accounts.send("a", Deposit(1), request_id="r")
        assert await accounts.read("a") == Account(1)


async def test_within_bounds_the_wait_for_a_turn_and_not_the_decide(deployed, autojump_clock):
    async with deployed(slow_account) as accounts:
        async with trio.open_nursery() as nursery:
            await start(nursery, accounts.send, "a", Deposit(1, 10.0), within=1)
            with pytest.raises(wow.Withdrawn, match=r"account 'a'.*within"):
                await accounts.send("a", Deposit(10), within=2)
            assert trio.current_time() == 2
        assert (await accounts.send("a", Deposit(1), within=5)).version == 2


async def test_a_staged_send_waits_for_its_commit_and_returns(tap):
    async with tap.open_runtime() as runtime, trio.open_nursery() as nursery:
        accounts = await runtime.deploy(account)
        tap.hold()
        writing = await start(nursery, accounts.send, "a", Deposit(1))
        await tap.wait_until_holding()
        staged = await start(nursery, accounts.send, "a", Deposit(2), within=0)
        nursery.cancel_scope.cancel()
        with trio.CancelScope(shield=True):
            await wait_all_tasks_blocked()
        assert writing.outcome == staged.outcome == "in flight"
        tap.release()
    assert (writing.outcome.version, staged.outcome.version) == (1, 2)


@pytest.mark.parametrize("program", [account, slow_account], ids=["sync", "async"])
async def test_a_send_cancelled_at_any_moment_applied_only_if_it_returned(
    location, program, either_clock
):
    calls = {}
    async with wow.open_runtime(location, capacity=1, cache_count=0) as runtime:
        accounts = await runtime.deploy(program)
        async with trio.open_nursery() as nursery:
            for n in range(120):
                calls[n] = await start(nursery, accounts.send, str(n % 7), Deposit(n))
                for _ in range(n % 12):
                    await trio.lowlevel.checkpoint()
                calls[n].scope.cancel()
        assert runtime.statistics().in_flight == 0
        stored = set()
        for id in map(str, range(7)):
            await accounts.send(id, Deposit(-1))
            stored |= {record.event.cents for record in await accounts.history(id)}
    assert stored - {-1} == {n for n, call in calls.items() if call.outcome != "cancelled"}


@pytest.mark.parametrize("callers_inside", [True, False])
async def test_a_cancelled_runtime_finishes_its_write_and_drops_the_rest(
    tap, deployed, callers_inside
):
    async def release_later():
        await wait_all_tasks_blocked()
        tap.release()

    async with trio.open_nursery() as outside:
        with trio.CancelScope() as scope:
            async with tap.open_runtime() as runtime, trio.open_nursery() as inside:
                callers = inside if callers_inside else outside
                accounts = await runtime.deploy(account)
                tap.hold()
                writing = await start(callers, accounts.send, "a", Deposit(1))
                await tap.wait_until_holding()
                dropped = [await start(callers, accounts.send, id, Deposit(10)) for id in "aab"]
                outside.start_soon(release_later)
                scope.cancel()
    assert scope.cancelled_caught
    assert writing.outcome.version == 1
    for call in dropped:
        assert call.outcome == "cancelled" or isinstance(call.outcome, wow.ClosedError)
    async with deployed() as accounts:
        assert await accounts.read("a") == Account(1)
        with pytest.raises(wow.NotFound):
            await accounts.read("b")


async def test_a_cancelled_runtime_does_not_drain(deployed, autojump_clock):
    async with trio.open_nursery() as outside:
        with trio.move_on_after(1):
            async with deployed(slow_account) as accounts:
                calls = [await start(outside, accounts.send, "a", Deposit(1, 2.0)) for _ in "12"]
                await trio.sleep_forever()
    assert trio.current_time() == 1
    assert [type(call.outcome) for call in calls] == [wow.ClosedError] * 2
