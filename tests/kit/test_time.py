from datetime import UTC, datetime, timedelta

import pytest
import trio
import trio.testing
from bank import account
from shop import ORDER, Charge, Email, Pay, Place, Report

import wow
from wow_testing import set_date, settle

QUARTER = timedelta(minutes=15)


async def test_a_timer_follows_an_autojumping_clock_across_runtimes(location, autojump_clock):
    date = datetime(1999, 12, 31, tzinfo=UTC)
    set_date(date)
    async with wow.open_runtime(location) as runtime:
        await (await runtime.deploy(ORDER)).create("o", Place(1))
    assert trio.current_time() == 0
    async with wow.open_runtime(location) as runtime:
        orders = await runtime.deploy(ORDER)
        await trio.sleep(86400)
        assert (await orders.read("o")).log == (("expired", date + QUARTER),)


async def test_a_timer_fires_when_the_date_rounds_to_its_time(wow_runtime, mock_clock):
    orders = await wow_runtime.deploy(ORDER)
    mock_clock.jump(4e-7)
    await orders.create("o", Place(1))
    await settle(wow_runtime)
    mock_clock.jump(100)  # It passivates, so only the waker can fire its timer.
    await settle(wow_runtime)
    commits = wow_runtime.statistics().commits
    mock_clock.jump(800 - 4e-7)
    await settle(wow_runtime)
    assert wow_runtime.statistics().commits == commits + 1
    assert (await orders.read("o")).stage == "expired"


async def test_the_date_can_be_set_either_way_under_an_open_runtime(wow_runtime, autojump_clock):
    orders = await wow_runtime.deploy(ORDER)
    await orders.create("o", Place(1))
    until = (await orders.read("o")).until
    set_date(until - timedelta(days=2))
    await trio.sleep(86400)
    assert (await orders.read("o")).stage == "held"
    set_date(until + QUARTER)
    await trio.sleep(1)
    assert (await orders.read("o")).log == (("expired", until + QUARTER),)


async def test_the_real_clock_cannot_be_set():
    with pytest.raises(RuntimeError, match="needs a mock clock"):
        set_date(datetime.now(UTC))


def test_settling_waits_for_all_but_a_runner_that_is_blocked(location, either_clock):
    async def charge(operation, key):
        return Report("charged")

    async def email(operation, key):
        await trio.sleep(200)

    async def main():
        async with wow.open_runtime(location, drain=0) as runtime:
            orders = await runtime.deploy(ORDER, operations={Charge: charge, Email: email})
            await runtime.deploy(account)
            for id in map(str, range(20)):
                await orders.create(id, Place(1))
                await orders.send(id, Pay())
                await settle(runtime)
                assert (await orders.inspect(id)).work["email"].status == "claimed"
            assert either_clock is None or trio.current_time() == 0

    trio.run(main, clock=either_clock)
