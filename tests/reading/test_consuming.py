from contextlib import closing
from decimal import Decimal

import pytest
import trio
from bank import Account, Annotate, Deposit, DepositEach, Withdraw, account, define
from following import backlog, balance, deposit, deposits_in, published, status

import wow
from wow._runtime.reading.status import list_consumers
from wow._stores.locations import store_opener


async def test_a_backlog_comes_in_bounded_batches_with_no_new_write(deployed, either_clock):
    async with deployed() as accounts:
        await accounts.send("a", DepositEach(tuple(range(2500))), request_id="r", sender="me")
    async with deployed() as accounts, accounts.consume("audit") as batches:
        taken = [await anext(batches) for _ in range(3)]
    assert [len(batch) for batch in taken] == [1000, 1000, 500]
    records = [record for batch in taken for record in batch]
    assert [record.version for record in records] == list(range(1, 2501))
    assert {(it.request_id, it.sender, it.correlation_id) for it in records} == {("r", "me", "r")}


async def test_a_consumer_wakes_on_a_commit_and_not_by_the_clock(deployed, autojump_clock):
    async with deployed() as accounts, accounts.consume("audit") as batches:

        async def later():
            await trio.sleep(12.34)
            await deposit(accounts, a=[1])

        async with trio.open_nursery() as nursery:
            nursery.start_soon(later)
            assert deposits_in(await anext(batches)) == [("a", 1)]
            assert trio.current_time() == 12.34


async def test_what_was_not_acked_comes_again_and_a_cursor_never_goes_back(
    deployed, autojump_clock
):
    async with deployed() as accounts:
        await deposit(accounts, a=[1, 2, 3])
        async with accounts.consume("audit", batch_size=1) as batches:
            first, second, third = [await anext(batches) for _ in range(3)]
            await second.ack()
            await first.ack()
        with pytest.raises(wow.ClosedError):
            await third.ack()
    async with deployed() as accounts:
        assert deposits_in(await backlog(accounts, "audit")) == [("a", 3)]
        assert await backlog(accounts, "audit") == []


async def test_the_end_is_where_the_log_stood_when_the_name_was_new(deployed, autojump_clock):
    async with deployed() as accounts:
        await deposit(accounts, a=[1])
        assert await backlog(accounts, "late", start="end") == []
        await deposit(accounts, a=[2])
        assert deposits_in(await backlog(accounts, "late", start="end")) == [("a", 2)]


async def test_racing_writers_leave_no_gap_and_no_disorder(deployed):
    async with deployed() as accounts, trio.open_nursery() as nursery:
        for n in range(20):
            nursery.start_soon(lambda n=n: deposit(accounts, **{f"a{n}": range(25)}))
        seen = {}
        async with accounts.consume("audit", batch_size=7) as batches:
            while sum(map(len, seen.values())) < 500:
                for id, cents in deposits_in(await anext(batches)):
                    seen.setdefault(id, []).append(cents)
    assert list(seen.values()) == [list(range(25))] * 20


async def test_nothing_is_delivered_before_it_is_synced(tap):
    async with tap.open_runtime() as runtime, trio.open_nursery() as nursery:
        accounts = await runtime.deploy(account)
        await deposit(accounts, a=[1])
        async with accounts.consume("audit") as batches:
            tap.hold()
            nursery.start_soon(accounts.send, "a", Deposit(2))
            await tap.wait_until_holding()
            assert deposits_in(await anext(batches)) == [("a", 1)]
            tap.release()
            assert deposits_in(await anext(batches)) == [("a", 2)]


async def test_a_consumer_goes_on_after_appends_that_were_rolled_back(tap, autojump_clock):
    async with tap.open_runtime() as runtime:
        accounts = await runtime.deploy(account)
        for n in range(50):
            await accounts.send(f"a{n}", Deposit(1), request_id="once")
        assert len(await backlog(accounts, "audit")) == 50
        tap.errors["commit"] = wow.StoreError("the disk is full.")
        with pytest.raises(wow.StoreError):
            await accounts.send("b", DepositEach((1,) * 50))
    async with tap.open_runtime() as runtime:
        accounts = await runtime.deploy(account)
        for n in range(50):
            assert (await accounts.send(f"a{n}", Deposit(1), request_id="once")).duplicate
        await trio.sleep(3600)
        await deposit(accounts, c=[7])
        assert deposits_in(await backlog(accounts, "audit")) == [("c", 7)]


async def test_readers_of_one_name_share_partitions_or_are_refused(deployed, autojump_clock):
    async with deployed(partitions=4) as accounts:
        await deposit(accounts, **{f"a{n}": [1, 2] for n in range(20)})
        async with accounts.consume("audit", partitions=[0, 1]):
            with pytest.raises(trio.BusyResourceError, match="account's consumer 'audit'"):
                await backlog(accounts, "audit")
            with pytest.raises(trio.BusyResourceError):
                await accounts.consumers.remove("audit")
            first = await backlog(accounts, "audit", partitions=[2, 3])
        assert 0 < len(first) == 40 - (await status(accounts, "audit")).lag < 40
        rest = await backlog(accounts, "audit", batch_size=3)
        assert len(first + rest) == len(set(deposits_in(first + rest))) == 40
        assert await backlog(accounts, "audit", partitions=[1, 2]) == []


async def test_a_topic_has_a_record_at_creation_and_at_each_change(deployed, autojump_clock):
    async with deployed(published) as accounts:
        for command in Annotate("hello"), Deposit(5), Annotate("again"), Withdraw(2):
            await accounts.send("a", command)
        records = await backlog(accounts, "balances", topic="balance")
    assert [(it.version, it.event) for it in records] == [(1, 0), (2, 5), (4, 3)]


async def test_an_entity_is_consumed_through_its_topics(deployed, autojump_clock):
    def init(cents: int, ctx: wow.Context) -> Account:
        return Account(cents)

    def update(state: Account, message: Deposit, ctx: wow.Context) -> Account:
        return Account(state.cents + message.cents)

    purse = wow.Entity("purse", init=init, update=update, topics={"balance": balance})
    async with deployed(purse) as purses:
        await purses.create("p", 1)
        await purses.send("p", Deposit(2))
        assert [it.event for it in await backlog(purses, "all", topic="balance")] == [1, 3]
        with pytest.raises(ValueError, match=r"no events. Its topics are \['balance'\]"):
            await backlog(purses, "events", topic=None)


async def test_an_erasure_comes_before_the_records_of_a_later_life(deployed, autojump_clock):
    async with deployed() as accounts:
        await deposit(accounts, a=[1], b=[2])
        await backlog(accounts, "audit")
        await deposit(accounts, a=[3])
        await accounts.erase("a")
        await deposit(accounts, a=[4])
        async with accounts.consume("audit") as batches:
            batch = await anext(batches)
            assert (batch.erased, deposits_in(batch)) == (("a",), [("a", 4)])
            await accounts.erase("b")
            batch = await anext(batches)
            assert (batch.erased, len(batch)) == (("b",), 0)


async def test_consumers_are_listed_reset_and_removed(deployed, autojump_clock):
    async with deployed() as accounts:
        await backlog(accounts, "audit")
        await deposit(accounts, a=[1, 2])
        assert (await status(accounts, "audit")).lag == 2
        await accounts.consumers.reset("audit", to="end")
        assert await backlog(accounts, "audit") == []
        await accounts.consumers.reset("audit")
        assert len(await backlog(accounts, "audit")) == 2
        await accounts.consumers.remove("audit")
        assert await accounts.consumers.list() == []
        with pytest.raises(wow.NotFound, match="'audit' does not exist"):
            await accounts.consumers.reset("audit")


async def test_a_cursor_outlasts_a_rename_and_is_listed_from_a_bare_store(
    deployed, location, autojump_clock
):
    async with deployed() as accounts:
        await deposit(accounts, a=[1])
        await backlog(accounts, "audit")
    async with deployed(define("ledger"), renames={"account": "ledger"}) as ledgers:
        await deposit(ledgers, a=[2])
        assert deposits_in(await backlog(ledgers, "audit", ack=False)) == [("a", 2)]
    with closing(store_opener(location)()) as store:
        assert [(it.program, it.name, it.lag) for it in list_consumers(store)] == [
            ("ledger", "audit", 1)
        ]


@pytest.mark.parametrize(
    ("name", "options", "error", "text"),
    [
        ("", {}, wow.InvalidValueError, "name must not be empty"),
        ("new", {"topic": "absent"}, ValueError, "no topic 'absent'"),
        ("new", {"start": "now"}, ValueError, "'beginning' or 'end'"),
        ("new", {"batch_size": 0}, ValueError, "batch_size"),
        ("new", {"partitions": [300]}, ValueError, r"range\(300\)"),
        ("audit", {"topic": "balance"}, wow.DefinitionError, "a consumer of the events"),
    ],
)
async def test_a_bad_request_stores_no_consumer(
    deployed, autojump_clock, name, options, error, text
):
    async with deployed(published) as accounts:
        await backlog(accounts, "audit")
        with pytest.raises(error, match=text):
            await backlog(accounts, name, **options)
        assert [it.name for it in await accounts.consumers.list()] == ["audit"]


async def test_those_who_wait_are_told_when_the_runtime_closes(deployed, autojump_clock):
    async def expect_closed(function, *args):
        with pytest.raises(wow.ClosedError):
            await function(*args)

    async with trio.open_nursery() as nursery, deployed() as accounts:
        await deposit(accounts, a=[1])
        nursery.start_soon(expect_closed, lambda: backlog(accounts, "audit", ack=False))
        await trio.sleep(0.1)
        nursery.start_soon(expect_closed, accounts.consumers.wait_for, "audit")
        await trio.sleep(0.1)


async def test_a_topic_whose_values_cannot_be_compared_fails_only_that_step(deployed):
    async with deployed(define(topics={"odd": lambda _: Decimal("sNaN")})) as accounts:
        await deposit(accounts, a=[1])
        with pytest.raises(wow.DefectError, match="topic 'odd'"):
            await deposit(accounts, a=[1])
        assert await accounts.version("a") == 1
