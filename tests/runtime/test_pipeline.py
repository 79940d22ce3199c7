from collections.abc import Mapping

import attrs
import pytest
import trio
from bank import Account, Deposit, Deposited, Withdraw, account, define, slow_account

import wow


async def test_one_task_gets_group_commit_and_a_second_run_changes_nothing(location, either_clock):
    for applied in 2000, 0:
        async with wow.open_runtime(location) as runtime:
            accounts = await runtime.deploy(account)
            async with accounts.open_pipeline() as pipeline:
                for n in range(2000):
                    await pipeline.send(str(n % 4), Deposit(n), request_id=str(n))
            assert (pipeline.applied, pipeline.duplicates) == (applied, 2000 - applied)
            assert runtime.statistics().commits < 200
            history = await accounts.history("0")
            assert [record.event.cents for record in history] == list(range(0, 2000, 4))


@pytest.mark.parametrize("bound", ["window", "lane_capacity", "max_in_flight"])
async def test_a_pipeline_waits_for_room(location, autojump_clock, bound):
    options = {bound: 3}
    window = options.pop("window", 100)
    async with wow.open_runtime(location, **options) as runtime:
        accounts = await runtime.deploy(slow_account)
        async with accounts.open_pipeline(window=window) as pipeline:
            for _ in range(10):
                await pipeline.send("a", Deposit(1, 1.0))
                assert runtime.statistics().in_flight <= 3
            await pipeline.flush()
            assert await accounts.read("a") == Account(10)


async def test_a_failure_is_raised_unless_someone_is_told(deployed):
    failures = []
    async with deployed() as accounts:
        with pytest.raises(wow.Rejected):
            async with accounts.open_pipeline() as pipeline:
                await pipeline.send("a", Withdraw(1))
        async with accounts.open_pipeline(on_failure=failures.append) as pipeline:
            await pipeline.send("a", Withdraw(1), request_id="r")
            await pipeline.send("a", Deposit(1))
        with pytest.raises(trio.ClosedResourceError):
            await pipeline.send("a", Deposit(1))
    assert (pipeline.applied, pipeline.failed) == (1, 1)
    assert [(it.id, it.message, it.request_id, type(it.error)) for it in failures] == [
        ("a", Withdraw(1), "r", wow.Rejected)
    ]


async def test_nothing_lands_after_a_cancelled_pipeline(deployed, autojump_clock):
    async with deployed(slow_account) as accounts:
        with trio.move_on_after(2.5):
            async with accounts.open_pipeline() as pipeline:
                for _ in range(10):
                    await pipeline.send("a", Deposit(1, 1.0))
        await trio.sleep(20)
        assert (await accounts.read("a")).cents == pipeline.applied == 2


async def test_an_exception_from_the_body_still_finishes_what_was_taken(deployed):
    async with deployed() as accounts:
        with pytest.raises(KeyError):
            async with accounts.open_pipeline() as pipeline:
                await pipeline.send("a", Deposit(1))
                raise KeyError
        assert await accounts.read("a") == Account(1)


@pytest.mark.parametrize("id", ["", ["a"]])
async def test_a_pipeline_refuses_a_bad_id_as_send_does(deployed, id):
    async with deployed() as accounts, accounts.open_pipeline() as pipeline:
        with pytest.raises(wow.InvalidValueError, match="the id"):
            await pipeline.send(id, Deposit(1))


async def test_a_pipeline_shared_by_two_tasks_hangs_neither(deployed, autojump_clock):
    ended = []

    async def flush():
        try:
            await pipeline.flush()
        except trio.BusyResourceError:
            ended.append("refused")
        else:
            ended.append("flushed")

    async with deployed(slow_account) as accounts, accounts.open_pipeline() as pipeline:
        await pipeline.send("a", Deposit(1, 1.0))
        with trio.move_on_after(60):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(flush)
                nursery.start_soon(flush)
    assert len(ended) == 2


async def test_a_message_is_taken_as_it_was_when_sent(deployed):
    @attrs.frozen
    class Import:
        row: Mapping[str, int]

    def decide(state: Account, command: Import, ctx):
        return [Deposited(command.row["cents"])]

    row = {}
    async with deployed(define(decide=decide)) as accounts:
        async with accounts.open_pipeline() as pipeline:
            for row["cents"] in 1, 10:
                await pipeline.send("a", Import(row))
        assert await accounts.read("a") == Account(11)
