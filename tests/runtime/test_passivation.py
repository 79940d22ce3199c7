import math

import pytest
import trio
from bank import Account, Deposit, account, define_counting_replays, slow_account, start

import wow


async def test_an_activation_passivates_after_its_idle_time(location, autojump_clock):
    async with wow.open_runtime(location, passivate=10) as runtime:
        accounts = await runtime.deploy(account)
        for _ in range(2):
            for _ in range(3):
                await accounts.send("a", Deposit(1))
                await trio.sleep(9)
                assert runtime.statistics().activations == 1
            await trio.sleep(2)
            assert runtime.statistics().activations == 0
        assert (runtime.statistics().passivations, runtime.statistics().cached_states) == (2, 1)


@pytest.mark.parametrize(
    ("options", "used", "kept", "evicted"),
    [
        ({"capacity": 2, "cache_count": 0}, "abac", "a", "b"),
        ({"capacity": 1, "cache_count": 2}, "abacd", "a", "b"),
    ],
    ids=["activations", "cache"],
)
async def test_the_least_recently_used_goes_first(
    deployed, autojump_clock, options, used, kept, evicted
):
    program, evolved = define_counting_replays()
    async with deployed(program, **options) as accounts:
        for id in used:
            await accounts.send(id, Deposit(1))
        evolved.clear()
        assert await accounts.read(kept) == Account(2)
        assert not evolved
        assert await accounts.read(evicted) == Account(1)
        assert len(evolved) == 1


async def test_a_busy_activation_never_passivates(location, autojump_clock):
    async with wow.open_runtime(location, capacity=1, passivate=1) as runtime:
        accounts = await runtime.deploy(slow_account)
        async with trio.open_nursery() as nursery:
            for id in "abc":
                await accounts.send(id, Deposit(1))
                await start(nursery, accounts.send, id, Deposit(1, 60.0))
            await trio.sleep(30)
            assert runtime.statistics().activations == 3
        assert runtime.statistics().activations == 1
        assert [await accounts.read(id) for id in "abc"] == [Account(2)] * 3


async def test_a_cached_state_is_taken_up_without_a_replay(location, autojump_clock):
    program, evolved = define_counting_replays()
    async with wow.open_runtime(location) as runtime:
        accounts = await runtime.deploy(program)
        for _ in range(3):
            await accounts.send("a", Deposit(1))
            await trio.sleep(60)
        assert len(evolved) == 3
        assert (runtime.statistics().cache_hits, runtime.statistics().cache_misses) == (2, 1)


async def test_the_cache_is_bounded_by_bytes(location, autojump_clock):
    async with wow.open_runtime(location, capacity=1, cache_bytes=10_000) as runtime:
        accounts = await runtime.deploy(account)
        for n in range(50):
            await accounts.send(str(n), Deposit(n))
        assert 0 < runtime.statistics().cached_bytes <= 10_000
        assert 0 < runtime.statistics().cached_states < 49
        assert [(await accounts.read(str(n))).cents for n in range(50)] == list(range(50))
        assert runtime.statistics().cached_bytes <= 10_000


async def test_a_cached_state_keeps_only_recent_requests(location, autojump_clock):
    async with wow.open_runtime(location) as runtime:
        accounts = await runtime.deploy(account)
        async with accounts.open_pipeline() as pipeline:
            for n in range(1000):
                await pipeline.send("a", Deposit(1), request_id=str(n))
        await trio.sleep(60)
        assert 0 < runtime.statistics().cached_bytes < 20_000


async def test_an_unbounded_runtime_keeps_its_activations(location, autojump_clock):
    async with wow.open_runtime(location, capacity=math.inf, passivate=math.inf) as runtime:
        await (await runtime.deploy(account)).send("a", Deposit(1))
        await trio.sleep(10**6)
        assert runtime.statistics().activations == 1


async def test_reads_beside_sends_never_put_a_stale_state_in_the_cache(deployed, either_clock):
    async def use(id):
        for version in range(1, 16):
            nursery.start_soon(accounts.send, "other", Deposit(1))
            await start(nursery, accounts.read, id)
            assert (await accounts.send(id, Deposit(1))).version == version
            assert await accounts.read(id) == Account(version)

    options = {"capacity": 1, "passivate": 0, "cache_count": 2}
    async with deployed(**options) as accounts, trio.open_nursery() as nursery:
        for id in "abcdef":
            nursery.start_soon(use, id)
