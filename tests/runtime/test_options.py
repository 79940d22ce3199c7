import inspect
import math
from datetime import UTC, datetime

import pytest
from bank import Account, Deposit

import wow

OPTIONS = list(inspect.signature(wow.open_runtime).parameters)[1:]
FLAGS = ["prune_topics", "drop_unread_topics", "otel"]
NUMBERS = [name for name in OPTIONS if name != "renames" and name not in FLAGS]


@pytest.mark.parametrize("name", NUMBERS)
def test_a_bad_option_is_an_error_that_names_it(name):
    for value in None, True, "1", -1, math.nan:
        with pytest.raises((TypeError, ValueError), match=name):
            wow.open_runtime("memory:", **{name: value})


@pytest.mark.parametrize("name", ["lane_capacity", "max_in_flight", "max_batch", "partitions"])
def test_a_count_must_be_whole_and_positive(name):
    for value in 0, 1.5, math.inf:
        with pytest.raises((TypeError, ValueError), match=name):
            wow.open_runtime("memory:", **{name: value})


@pytest.mark.parametrize("store", [None, b"a.db", "", ":memory:", "memroy:"])
def test_a_mistaken_location_is_refused(store):
    with pytest.raises((TypeError, ValueError), match="store"):
        wow.open_runtime(store)


async def test_a_bad_argument_is_an_error_that_names_it(deployed):
    async with deployed() as accounts:
        await accounts.send("a", Deposit(1))
        for value in True, "1", -1, math.nan:
            for name in "within", "expected_version", "keep_receipt":
                with pytest.raises((TypeError, ValueError), match=name):
                    await accounts.send("a", Deposit(1), **{name: value})
            for name in "after", "limit":
                with pytest.raises((TypeError, ValueError), match=name):
                    await accounts.history("a", **{name: value})
            with pytest.raises((TypeError, ValueError), match="version"):
                await accounts.read("a", version=value)
            with pytest.raises((TypeError, ValueError), match="window"):
                accounts.open_pipeline(window=value)
        with pytest.raises(TypeError, match="time zone"):
            await accounts.read("a", at=datetime(2030, 1, 1))
        with pytest.raises(TypeError, match="not both"):
            await accounts.read("a", version=1, at=datetime.now(UTC))
        assert await accounts.read("a") == Account(1)


@pytest.mark.parametrize("name", ["within", "keep_receipt"])
async def test_a_number_too_large_for_a_float_is_refused_before_the_command_is_taken(
    deployed, name
):
    async with deployed() as accounts:
        with pytest.raises(ValueError, match=name):
            await accounts.send("a", Deposit(1), request_id="r", **{name: 10**400})
        assert (await accounts.send("a", Deposit(1))).version == 1


async def test_partitions_are_fixed_at_the_first_open(deployed):
    async with deployed(partitions=7) as accounts:
        await accounts.send("a", Deposit(1))
    with pytest.raises(wow.StoreError, match=r"partitions=7.*partitions=300"):
        async with deployed():
            pass
    async with deployed(partitions=7) as accounts:
        assert await accounts.read("a") == Account(1)
