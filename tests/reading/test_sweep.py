import math

import pytest
import trio
from bank import Deposit, account
from following import Handler, backlog, deposit, published

import wow

YEAR = 365 * 86400


async def kept(accounts):
    """The balances that are still in the topic."""
    records = await backlog(accounts, "probe", topic="balance", ack=False)
    await accounts.consumers.remove("probe")
    return [record.event for record in records]


async def test_a_topic_is_pruned_behind_its_slowest_consumer(deployed, autojump_clock):
    async with deployed(published) as accounts:
        await deposit(accounts, a=[1])
        await backlog(accounts, "slow", topic="balance")
        await deposit(accounts, a=[1])
        await backlog(accounts, "fast", topic="balance")
        assert await kept(accounts) == [1, 2]
        await trio.sleep(300)
        assert await kept(accounts) == [2]
        await accounts.consumers.remove("slow")
        await trio.sleep(300)
        assert await kept(accounts) == []
        assert len(await backlog(accounts, "events")) == 2
        with pytest.raises(wow.DefinitionError, match="has been pruned"):
            await accounts.consumers.reset("fast")


@pytest.mark.parametrize(
    ("options", "consumed", "left"),
    [
        ({}, False, [1]),
        ({"drop_unread_topics": True}, False, []),
        ({"prune_topics": False}, True, [1]),
        ({"sweep": math.inf}, True, [1]),
    ],
)
async def test_options_say_what_is_pruned(deployed, autojump_clock, options, consumed, left):
    async with deployed(published, **options) as accounts:
        await deposit(accounts, a=[1])
        if consumed:
            await backlog(accounts, "balances", topic="balance")
        await trio.sleep(3600)
        assert await kept(accounts) == left


async def test_positions_go_on_after_all_of_a_topic_is_pruned(location, deployed, autojump_clock):
    async with deployed(published) as accounts, accounts.open_pipeline() as pipeline:
        for _ in range(1200):
            await pipeline.send("a", Deposit(1))
        await pipeline.flush()
        await backlog(accounts, "balances", topic="balance")
    async with wow.open_runtime(location, sweep=math.inf) as runtime:
        await runtime.sweep()
    async with deployed(published) as accounts:
        assert await kept(accounts) == []
        await deposit(accounts, a=[1])
        assert [it.event for it in await backlog(accounts, "balances", topic="balance")] == [1201]


async def test_a_parked_record_and_its_ids_later_ones_are_kept(deployed, autojump_clock):
    async with deployed(published) as accounts:
        await accounts.consumers.subscribe("mail", handler := Handler(13), topic="balance")
        await deposit(accounts, a=[1, 12, 1], b=[50])
        await trio.sleep(1000)
        assert await kept(accounts) == [13, 14]
        handler.poison = set()
        await accounts.consumers.resume("mail")
        await trio.sleep(1000)
        assert (handler.handled[-2:], await kept(accounts)) == ([("a", 13), ("a", 14)], [])


async def test_an_erased_id_leaves_the_files_once_consumers_are_told(
    location, tmp_path, autojump_clock
):
    if location.startswith("postgresql:"):
        pytest.skip("the files are the server's")

    def on_disk(id):
        return any(id in it.read_bytes() for it in tmp_path.rglob("*") if it.is_file())

    async with wow.open_runtime(location) as runtime:
        accounts = await runtime.deploy(published)
        await deposit(accounts, first_secret=[1], second_secret=[1])
        await accounts.erase("first_secret")
        await backlog(accounts, "audit")
        await accounts.erase("second_secret")
    assert (on_disk(b"first_secret"), on_disk(b"second_secret")) == (False, True)
    async with wow.open_runtime(location) as runtime:
        await backlog(await runtime.deploy(published), "audit")
        await runtime.compact()
    assert not on_disk(b"second_secret")


async def test_an_idle_runtime_expires_its_receipts_and_then_stops_sweeping(tap, autojump_clock):
    sweeps = []
    async with tap.open_runtime() as runtime:
        expire = tap.expire
        tap.expire = lambda *args: sweeps.append(trio.current_time()) or expire(*args)
        await (await runtime.deploy(account)).send("a", Deposit(1), request_id="r")
        await trio.sleep(YEAR)
        assert tap.scan_receipts(b"", 10)[0] == []
        assert (sweeps[0], len(sweeps) < 20) == (300, True)
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline == math.inf


async def test_a_failed_sweep_is_logged_and_the_next_one_runs(tap, autojump_clock, caplog):
    async with tap.open_runtime(keep_receipts=1) as runtime:
        await (await runtime.deploy(account)).send("a", Deposit(1), request_id="r")
        tap.errors["expire"] = wow.StoreError("the disk hiccupped.")
        await trio.sleep(301)
        assert "The sweep failed" in caplog.text
        assert tap.scan_receipts(b"", 10)[0] != []
        await trio.sleep(300)
        assert tap.scan_receipts(b"", 10)[0] == []


@pytest.mark.parametrize(
    "option", [{"sweep": 0}, {"prune_topics": "no"}, {"drop_unread_topics": None}]
)
def test_a_bad_option_of_the_sweep_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        wow.open_runtime("memory:", **option)
