import enum
import tracemalloc

import pytest
import trio
from bank import Account, Annotate, Deposit, account, slow_account, start

import wow

BAD_NAMES = {
    "empty": "",
    "NUL": "a\0b",
    "surrogate": "\ud800",
    "1,024": "é" * 513,
    "int": 5,
    "bytes": b"a",
    "list": ["a"],
}


@pytest.mark.parametrize("problem", BAD_NAMES)
async def test_a_bad_name_is_refused_with_its_problem(location, problem):
    name = BAD_NAMES[problem]
    async with wow.open_runtime(location) as runtime:
        accounts = await runtime.deploy(account)
        before = runtime.statistics()
        for what, call in [
            ("id", lambda: accounts.send(name, Deposit(1))),
            ("id", lambda: accounts.read(name)),
            ("id", lambda: accounts.read(name, version=1)),
            ("id", lambda: accounts.history(name)),
            ("request id", lambda: accounts.send("a", Deposit(1), request_id=name)),
            ("sender", lambda: accounts.send("a", Deposit(1), sender=name)),
        ]:
            with pytest.raises(wow.InvalidValueError, match=f"account.*the {what} .*{problem}"):
                await call()
        assert runtime.statistics() == before


async def test_odd_names_within_the_limits_stay_distinct(deployed):
    names = ["é" * 512, "a", "A", "a ", "a\n", "1", "01", "'; DROP TABLE events; --", "%s", "🙂"]
    for duplicate in False, True:
        async with deployed() as accounts:
            for cents, name in enumerate(names):
                answer = await accounts.send(name, Deposit(cents), request_id=name, sender=name)
                assert answer.duplicate == duplicate
                assert await accounts.read(name) == Account(cents)


class Text(str):
    pass


@pytest.mark.parametrize("name", [Text("a"), enum.StrEnum("Name", ["a"]).a], ids=["str", "enum"])
async def test_names_may_be_subclasses_of_str(deployed, name):
    async with deployed() as accounts:
        await accounts.send(name, Deposit(1), request_id=name, sender=name, correlation_id=name)
        assert (await accounts.send("a", Deposit(1), request_id="a", sender="a")).duplicate


async def test_a_change_past_64_mib_is_refused_and_the_lane_goes_on(deployed):
    async with deployed() as accounts:
        with pytest.raises(wow.InvalidValueError, match=r"account 'a'.*67,108,864"):
            await accounts.send("a", Annotate("x" * 2**20, times=64))
        assert (await accounts.send("a", Deposit(1))).version == 1


@pytest.mark.parametrize(("options", "limit"), [({}, 262_144), ({"large_value_chars": 999}, 999)])
async def test_a_large_value_logs_one_warning_an_activation(
    deployed, autojump_clock, caplog, options, limit
):
    async with deployed(**options) as accounts:
        await accounts.send("a", Annotate("é" * (limit - 200), times=2))
        assert not caplog.records
        for warnings in 1, 2:
            for _ in range(2):
                await accounts.send("a", Annotate("x" * (limit + 1)))
            assert len(caplog.records) == warnings
            await trio.sleep(60)
    assert "account 'a'" in caplog.text


async def test_a_full_lane_is_busy_and_warns_once(deployed, autojump_clock, caplog):
    async with deployed(slow_account, lane_capacity=3) as accounts:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                await start(nursery, accounts.send, "a", Deposit(1, 1.0))
            for _ in range(2):
                with pytest.raises(wow.Busy, match=r"account 'a'.* 3 .*lane_capacity"):
                    await accounts.send("a", Deposit(10), request_id="r")
            await accounts.send("b", Deposit(1))
        assert [record.levelname for record in caplog.records] == ["WARNING"]
        await accounts.send("a", Deposit(10), request_id="r")
        assert await accounts.read("a") == Account(13)


async def test_a_full_runtime_is_busy(location, autojump_clock, caplog):
    async with wow.open_runtime(location, max_in_flight=2) as runtime:
        accounts = await runtime.deploy(slow_account)
        async with trio.open_nursery() as nursery:
            for id in "ab":
                await start(nursery, accounts.send, id, Deposit(1, 1.0))
            with pytest.raises(wow.Busy, match=r"account 'c'.* 2 .*max_in_flight"):
                await accounts.send("c", Deposit(1))
        assert (runtime.statistics().refused, runtime.statistics().activations) == (1, 2)
        assert "Busy" in caplog.text
        assert (await accounts.send("c", Deposit(1))).version == 1


async def test_a_huge_request_id_is_refused_without_being_copied(deployed, autojump_clock):
    huge = "x" * 20_000_000
    async with deployed() as accounts:
        tracemalloc.start()
        try:
            with pytest.raises(wow.InvalidValueError, match="at most 1,024 bytes"):
                await accounts.send("a", Deposit(1), request_id=huge)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < len(huge) // 10
