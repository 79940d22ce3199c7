"""A populated store goes through three versions of a program, a rename and an export."""

import math
from datetime import UTC, datetime

import pytest
import trio
from versions import frozen

import wow
from wow._cli import run

IDS = [f"tab-{number:02}" for number in range(20)]
CLOSING = datetime(2025, 2, 1, tzinfo=UTC)
Bill = frozen("Bill", cents=int)


def to_cents(name, fields):
    if name == "Served":
        return name, {"cents": fields["euros"] * 100, "waiter": fields["waiter"]}
    return name, fields


MIGRATIONS = [
    wow.Migration.rename_type("Poured", "Served"),
    wow.Migration.add_field("Served", "waiter", "unknown"),
    wow.Migration(to_cents),
]
Poured = frozen("Poured", euros=int)
ServedInEuros = frozen("Served", euros=int, waiter=str)
Served = frozen("Served", cents=int, waiter=str)


def tab(name, event_type, in_cents, on_the_house, migrations):
    """Its timer's message is an event, so that stored work needs the migrations too."""

    def decide(cents: int, command: event_type, ctx: wow.Context):
        return [command]

    def evolve(cents: int, event: event_type):
        return cents + in_cents(event)

    def react(cents: int, report: event_type, ctx: wow.Context):
        return [report]

    def work(cents):
        return {
            "closing": wow.Timer(CLOSING, on_the_house),
            "bill": wow.Run(Bill(cents), droppable=True),
        }

    return wow.Aggregate(
        name,
        initial=0,
        decide=decide,
        evolve=evolve,
        work=work,
        react=react,
        migrations=migrations,
    )


FIRST = tab("tab", Poured, lambda it: it.euros * 100, Poured(-1), [])
SECOND = tab(
    "tab", ServedInEuros, lambda it: it.euros * 100, ServedInEuros(-1, "unknown"), MIGRATIONS[:2]
)
THIRD = tab("bill", Served, lambda it: it.cents, Served(-100, "unknown"), MIGRATIONS)


async def hang(bill, key):
    await trio.sleep_forever()


async def standings(tabs):
    return {
        id: (
            await tabs.read(id),
            {key: (it.status, it.idempotency_key, it.at) for key, it in work.items()},
        )
        for id in await tabs.ids()
        for work in [(await tabs.inspect(id)).work]
    }


@pytest.mark.parametrize("direction", ["to a file", "from a file"])
async def test_states_and_work_are_equal_after_three_versions_a_rename_and_an_export(
    location, direction, tmp_path, autojump_clock
):
    source, destination = location, f"{tmp_path}/other.db"
    if direction == "from a file":
        source, destination = destination, source
    before = {}
    for program, command, renames in [
        (FIRST, Poured(2), {}),
        (SECOND, ServedInEuros(3, "Ada"), {}),
        (THIRD, Served(50, "Bo"), {"tab": "bill"}),
    ]:
        async with wow.open_runtime(source, renames=renames, drain=1) as runtime:
            if before:
                assert await runtime.check(program, operations={Bill: hang}) == []
            tabs = await runtime.deploy(program, operations={Bill: hang})
            assert await standings(tabs) == before
            for id in IDS[: len(before) // 2 or None]:
                await tabs.send(id, command, request_id=f"round {program.schema}")
            before = await standings(tabs)
    assert [cents for cents, _ in before.values()] == [550] * 10 + [200] * 10

    assert run(["export", source, f"{tmp_path}/all.jsonl"]) == 0
    assert run(["import", destination, f"{tmp_path}/all.jsonl"]) == 0

    billed = {}

    async def bill(bill, key):
        billed[key] = bill.cents
        await trio.sleep_forever()

    async with wow.open_runtime(destination, drain=1) as runtime:
        tabs = await runtime.deploy(THIRD, operations={Bill: wow.Runner(bill, time_limit=math.inf)})
        assert await standings(tabs) == before
        retry = await tabs.send(IDS[0], Served(200, "unknown"), request_id="round 0")
        assert retry == wow.Committed(1, (Served(200, "unknown"),), duplicate=True)
        await trio.sleep(1)
        assert billed == {work["bill"][1]: cents for cents, work in before.values()}
        await trio.sleep(32 * 24 * 60 * 60)
        assert [await tabs.read(id) for id in IDS] == [450] * 10 + [100] * 10
