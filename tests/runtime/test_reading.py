from datetime import datetime, timedelta

import pytest
import trio
from bank import Account, Deposit, DepositEach, Deposited, Withdraw, account, slow_account, start
from trio.testing import wait_all_tasks_blocked

import wow


async def test_an_id_with_no_events_is_not_found(deployed):
    async with deployed() as accounts:
        for options in {}, {"version": 0}, {"version": 1}, {"at": datetime.now().astimezone()}:
            with pytest.raises(wow.NotFound, match="account 'a'"):
                await accounts.read("a", **options)
        with pytest.raises(wow.NotFound, match="account 'a'"):
            await accounts.history("a")


async def test_a_state_can_be_read_at_a_version_or_a_time(deployed, autojump_clock):
    async with deployed() as accounts:
        for cents in 1, 10, 100:
            await accounts.send("a", Deposit(cents), request_id=str(cents), sender="till")
            await trio.sleep(60)
        assert [(await accounts.read("a", version=n)).cents for n in range(4)] == [0, 1, 11, 111]
        with pytest.raises(wow.NotFound, match="no version 4"):
            await accounts.read("a", version=4)
        first, second, _ = await accounts.history("a")
        assert (second.id, second.version, second.event) == ("a", 2, Deposited(10))
        assert (second.request_id, second.sender) == ("10", "till")
        assert second.at - first.at == timedelta(seconds=60)
        tick = timedelta(microseconds=1)
        assert await accounts.read("a", at=second.at) == Account(11)
        assert await accounts.read("a", at=second.at - tick) == Account(1)
        with pytest.raises(wow.NotFound):
            await accounts.read("a", at=first.at - tick)


async def test_a_long_stream_reads_back_whole(deployed, either_clock):
    command = DepositEach((1,) * 5000)
    async with deployed(snapshot_every=10**6) as accounts:
        await accounts.send("a", command, request_id="r")
    async with deployed() as accounts:
        history = await accounts.history("a")
        assert [record.version for record in history] == list(range(1, 5001))
        assert await accounts.history("a", after=10, limit=3000) == history[10:3010]
        assert await accounts.history("a", after=4999, limit=5) == history[-1:]
        assert await accounts.history("a", limit=0) == []
        assert await accounts.read("a") == Account(5000)
        assert await accounts.read("a", version=4321) == Account(4321)
        assert await accounts.read("a", at=history[-1].at) == Account(5000)
        assert len((await accounts.send("a", command, request_id="r")).events) == 5000


@pytest.mark.parametrize("after", [1, 2, 2**70])
async def test_history_far_past_the_end_is_empty(deployed, after):
    async with deployed() as accounts:
        await accounts.send("a", Deposit(1))
        assert await accounts.history("a", after=after) == []


async def test_nothing_is_read_or_answered_from_a_change_that_is_not_synced(tap):
    async with tap.open_runtime() as runtime, trio.open_nursery() as nursery:
        accounts = await runtime.deploy(account)
        await accounts.send("a", Deposit(1))
        tap.hold()
        calls = [await start(nursery, accounts.send, "a", Deposit(10), request_id="r")]
        await tap.wait_until_holding()
        calls += [
            await start(nursery, accounts.send, "a", Deposit(10), request_id="r"),
            await start(nursery, accounts.send, "a", Withdraw(99)),
            await start(nursery, accounts.send, "a", DepositEach(())),
            await start(nursery, accounts.send, "a", Deposit(1), expected_version=1),
            await start(nursery, accounts.send, "b", Deposit(1)),
        ]
        assert await accounts.read("a") == Account(1)
        assert len(await accounts.history("a")) == 1
        for id, options in ("a", {"version": 2}), ("b", {}):
            with pytest.raises(wow.NotFound):
                await accounts.read(id, **options)
        await wait_all_tasks_blocked()
        assert {call.outcome for call in calls} == {"in flight"}
        tap.release()


async def test_a_read_does_not_wait_for_a_decide(deployed, autojump_clock):
    async with deployed(slow_account) as accounts, trio.open_nursery() as nursery:
        await accounts.send("a", Deposit(1))
        await start(nursery, accounts.send, "a", Deposit(10, 5.0))
        assert await accounts.read("a") == Account(1)
        assert trio.current_time() == 0
