import enum
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from functools import partial

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from versions import box, diary, frozen

import wow
from wow._codec import sort_key

Order = frozen("Order", status=str, cents=int | None)
INDEXES = {
    "cents": lambda order: order.cents,
    "status": lambda order: (order.status, order.cents),
}
ORDER = box(Order, indexes=INDEXES)
ORDERS = {
    "a": Order("open", 30),
    "b": Order("paid", 10**30),
    "c": Order("open", -5),
    "d": Order("open", None),
    "é": Order("paid", 30),
}

numbers = st.integers() | st.floats(allow_nan=False) | st.decimals(allow_nan=False)
zones = st.sampled_from([UTC, timezone(timedelta(hours=-7)), timezone(timedelta(minutes=330))])
kinds = [
    numbers,
    st.text(),
    st.binary(),
    st.dates(),
    st.datetimes(timezones=zones),
    st.timedeltas(),
]
kinds += [st.uuids(), st.lists(st.text(max_size=2)).map(tuple), st.tuples(st.integers(), st.text())]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.sampled_from(kinds).flatmap(lambda kind: st.tuples(kind, kind)))
def test_sort_keys_are_ordered_as_their_values(pair):
    first, second = pair
    if isinstance(first, int | float | Decimal):
        first, second = Decimal(first), Decimal(second)
    keys = sort_key(pair[0]), sort_key(pair[1])
    assert (keys[0] < keys[1], keys[0] == keys[1]) == (first < second, first == second)
    assert keys[0] == keys[1] or not keys[1].startswith(keys[0])


async def create(orders, states=ORDERS):
    for id, state in states.items():
        await orders.create(id, state)


async def found(handle, index, **arguments):
    return "".join(match.id for match in (await handle.query(index, **arguments)).matches)


async def test_a_query_filters_by_equality_and_range_in_order(deployed, autojump_clock):
    async with deployed(ORDER) as orders:
        await create(orders)
        assert await found(orders, "cents") == "dcaéb"
        assert await found(orders, "cents", descending=True) == "béacd"
        assert await found(orders, "cents", equal=30.0) == "aé"
        assert await found(orders, "cents", equal=None) == "d"
        assert await found(orders, "cents", below=30) == "c"
        assert await found(orders, "cents", at_most=30) == "caé"
        assert await found(orders, "cents", above=30) == "b"
        assert await found(orders, "cents", at_least=30, below=10**30) == "aé"
        assert await found(orders, "cents", above=50, below=40) == ""
        assert await found(orders, "status", starts_with=("open",)) == "dca"
        assert await found(orders, "status", starts_with=("open",), above=("open", 0)) == "a"
        [match] = (await orders.query("cents", equal=-5)).matches
        assert match == wow.Match("c", -5, 1, ORDERS["c"])


@pytest.mark.parametrize("descending", [False, True])
async def test_pages_follow_one_another_from_a_cold_store(deployed, autojump_clock, descending):
    async with deployed(ORDER) as orders:
        await create(orders)
    async with deployed(ORDER) as orders:
        pages = [await orders.query("cents", limit=2, descending=descending)]
        while after := pages[-1].next:
            pages.append(await orders.query("cents", limit=2, descending=descending, after=after))
    ids = ["".join(match.id for match in page.matches) for page in pages]
    assert ids == (["bé", "ac", "d"] if descending else ["dc", "aé", "b"])


async def test_counts_sums_and_ids(deployed, autojump_clock):
    async with deployed(ORDER) as orders:
        await create(orders)
        assert await orders.count("status", starts_with=("paid",)) == 2
        assert await orders.sum("status", starts_with=("open",)) == 25
        assert await orders.sum("cents") == 10**30 + 55
        assert await orders.ids(after="a", limit=3) == ["b", "c", "d"]


async def test_a_sum_of_decimals_is_exact(deployed, autojump_clock):
    async with deployed(box(Decimal, indexes={"it": lambda it: it})) as boxes:
        await create(boxes, {"a": Decimal(10**40), "b": Decimal("0.01")})
        assert await boxes.sum("it") == Decimal(f"{10**40}.01")


async def test_an_index_follows_each_step(deployed, autojump_clock):
    async with deployed(diary(str, indexes={"count": lambda count: count})) as diaries:
        for id in "aab":
            await diaries.send(id, "entry")
        assert await found(diaries, "count") == "ba"
        assert await diaries.count("count") == 2


async def test_enums_and_dates_can_be_indexed(deployed, autojump_clock):
    size = enum.Enum("Size", ["SMALL", "LARGE"])
    program = box(size, indexes={"size": lambda it: (it, date(2025, 1, it.value))})
    async with deployed(program) as boxes:
        await create(boxes, {"a": size.LARGE, "b": size.SMALL})
        [match] = (await boxes.query("size", starts_with=(size.LARGE,))).matches
        assert (match.id, match.value) == ("a", (2, date(2025, 1, 2)))


@pytest.mark.parametrize("value", [[1], float("nan"), "x" * 2000, 10**3000, datetime], ids=range(5))
async def test_a_value_that_cannot_be_indexed_stores_nothing(deployed, autojump_clock, value):
    async with deployed(box(int, indexes={"it": lambda _: value})) as boxes:
        with pytest.raises(wow.InvalidValueError, match="box 'a': index 'it'"):
            await boxes.create("a", 1)
        assert await boxes.ids() == []


async def test_a_faulty_query_names_its_fault(deployed, autojump_clock):
    async with deployed(ORDER) as orders:
        with pytest.raises(ValueError, match=r"no index 'price'.*'cents', 'status'"):
            await orders.query("price")
        with pytest.raises(TypeError, match="not 'equals'"):
            await orders.query("cents", equals=1)
        with pytest.raises(ValueError, match="after must be"):
            await orders.query("cents", after="?")


async def test_an_index_that_is_added_or_changed_is_rebuilt_before_it_answers(
    deployed, either_clock
):
    async with deployed(box(int)) as boxes, boxes.open_pipeline() as pipeline:
        for number in range(600):
            await pipeline.create(f"b-{number}", number)
    async with deployed(box(int, indexes={"it": lambda it: it}), drain=0):
        pass  # A crash cuts the first rebuild short.
    async with deployed(box(int, indexes={"it": lambda it: it})) as boxes:
        await boxes.send("b-599", 1599)
        assert await boxes.sum("it") == sum(range(600)) + 1000
    async with deployed(box(int, indexes={"it": lambda it: it % 2})) as boxes:
        assert (await boxes.count("it"), await boxes.count("it", equal=1)) == (600, 300)


async def test_an_unchanged_index_is_not_rebuilt(location, autojump_clock):
    for _ in range(2):
        async with wow.open_runtime(location) as runtime:
            orders = await runtime.deploy(ORDER)
            await orders.count("cents")
            assert runtime.statistics().activations == 0
            await orders.create("a", ORDERS["a"], request_id="r")


async def test_an_index_that_cannot_be_rebuilt_never_answers(deployed, autojump_clock):
    async with deployed(box(int)) as boxes:
        await create(boxes, {"a": 1, "b": 0})
    async with deployed(box(int, indexes={"it": lambda it: 1 // it})) as boxes:
        with pytest.raises(wow.DefectError, match=r"not built: box 'b'.*ZeroDivisionError"):
            await boxes.count("it")


async def test_a_watch_yields_each_change_and_a_slow_one_the_latest(deployed, autojump_clock):
    seen = {0.5: [], 10: []}

    async def watch(boxes, pause):
        with pytest.raises(wow.NotFound):
            async for state in boxes.watch("a"):
                seen[pause].append(state)
                await trio.sleep(pause)

    async with deployed(box(int)) as boxes, trio.open_nursery() as nursery:
        for pause in seen:
            nursery.start_soon(watch, boxes, pause)
        await trio.sleep(1)
        await boxes.create("a", 1)
        for state in [2, 2, 3, 4]:
            await trio.sleep(1)
            await boxes.send("a", state)
        await trio.sleep(30)
        await boxes.erase("a")
    assert seen == {0.5: [1, 2, 3, 4], 10: [1, 4]}


async def test_a_watch_ends_when_the_runtime_closes(deployed, autojump_clock):
    async def watch(boxes):
        with pytest.raises(wow.ClosedError):
            await anext(boxes.watch("a"))

    async with trio.open_nursery() as nursery, deployed(box(int)) as boxes:
        nursery.start_soon(watch, boxes)
        await trio.sleep(1)


def scaled(factor, number):
    return factor * number


@pytest.mark.parametrize(
    "make",
    [
        lambda factor: lambda number: factor * number,
        lambda factor: lambda number, factor=factor: factor * number,
        lambda factor: partial(scaled, factor),
    ],
)
async def test_an_index_is_rebuilt_when_its_constant_changes(deployed, autojump_clock, make):
    async with deployed(box(int, indexes={"taxed": make(1.5)})) as boxes:
        await boxes.create("a", 10)
    async with deployed(box(int, indexes={"taxed": make(2.5)})) as boxes:
        assert await boxes.sum("taxed") == 25


async def test_an_index_may_use_a_variable_that_is_assigned_later(deployed, autojump_clock):
    program = box(int, indexes={"scaled": lambda number: factor * number})
    factor = 2
    async with deployed(program) as boxes:
        await boxes.create("a", 10)
        assert await boxes.sum("scaled") == 20


def test_an_index_value_of_tuples_that_share_their_parts_is_refused_at_once():
    value = ()
    for _ in range(80):
        value = value, value
    with pytest.raises(wow.InvalidValueError, match="up to 1,024 bytes"):
        sort_key(value)
