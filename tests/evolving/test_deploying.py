import enum
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from typing import Generic, Literal, TypeVar

import attrs
import pytest
import trio
from versions import box, diary, frozen

import wow
from wow import Migration

T = TypeVar("T")
Paid = frozen("Paid", cents=int, note=(str, "none"))
Refunded = frozen("Refunded", cents=int)


async def store_events(deployed, *events, event_type=Paid | Refunded, **options):
    async with deployed(diary(event_type, **options)) as diaries:
        for event in events:
            await diaries.send("d-1", event)


async def events_under(deployed, event_type, **options):
    async with deployed(diary(event_type, **options)) as diaries:
        return [record.event for record in await diaries.history("d-1")]


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (Refunded, "must be a Refunded, but has the type 'Paid'.*rename_type"),
        (frozen("Paid", cents=int, note=str, payer=str), "Paid.payer is missing.*add_field"),
        (frozen("Paid", cents=str, note=str), "Paid.cents must be a str.*Migration"),
        (frozen("Paid", cents=float, note=str), "Paid.cents has changed from int to float"),
        (frozen("Paid", cents=int), "'note', which is not a field of Paid.*remove_field"),
        (
            frozen("Paid", cents=int, note=str, key=(uuid.UUID, attrs.Factory(uuid.uuid4))),
            "Paid.key gets a different default each time.*add_field",
        ),
    ],
)
async def test_a_change_that_stored_events_do_not_fit_is_refused_and_changes_nothing(
    deployed, autojump_clock, changed, complaint
):
    await store_events(deployed, Paid(5))
    for _ in range(2):
        with pytest.raises(wow.DefinitionError, match=f"diary 'd-1' does not fit.*{complaint}"):
            await events_under(deployed, changed)
    assert await events_under(deployed, Paid | Refunded) == [Paid(5)]


@pytest.mark.parametrize(
    "changed",
    [
        Paid,  # No Refunded was ever stored.
        Paid | Refunded | frozen("Waived"),
        frozen("Paid", cents=int, note=(str, "other")),  # Every stored note is written out.
        frozen("Paid", cents=int | None, note=str, tip=(int, 0)),
    ],
)
async def test_a_change_that_stored_events_fit_needs_no_migration(
    deployed, autojump_clock, changed
):
    await store_events(deployed, Paid(5))
    [event] = await events_under(deployed, changed)
    assert (event.cents, event.note) == (5, "none")


async def test_a_deploy_that_only_adds_reads_no_events(tap, autojump_clock):
    async with tap.open_runtime() as runtime:
        await (await runtime.deploy(diary(Paid))).send("d-1", Paid(5))
    async with tap.open_runtime() as runtime:
        tap.errors["read_log"] = AssertionError("the log was read")
        await runtime.deploy(
            diary(frozen("Paid", cents=int, note=(str, "none"), tip=(int, 0)) | Refunded)
        )
        assert tap.errors.pop("read_log")


async def test_a_default_that_older_events_rely_on_cannot_change(deployed, autojump_clock):
    await store_events(deployed, Paid(5))
    await events_under(deployed, frozen("Paid", cents=int, note=str, tip=(int, 0)))
    generous = frozen("Paid", cents=int, note=str, tip=(int, 10))
    with pytest.raises(wow.DefinitionError, match=r"Paid.tip has another default.*add_field"):
        await events_under(deployed, generous)
    [event] = await events_under(
        deployed, generous, migrations=[Migration.add_field("Paid", "tip", 0)]
    )
    assert event.tip == 0


async def test_a_rename_does_not_hide_a_changed_default(deployed, autojump_clock):
    await store_events(deployed, Paid(5))
    await events_under(deployed, frozen("Paid", cents=int, note=str, tip=(int, 0)))
    renamed = frozen("Settled", cents=int, note=str, tip=(int, 10))
    with pytest.raises(wow.DefinitionError, match=r"Settled\.tip has another default"):
        await events_under(deployed, renamed, migrations=[Migration.rename_type("Paid", "Settled")])


async def test_a_type_that_would_read_old_values_as_something_else_is_refused(
    deployed, autojump_clock
):
    priced = frozen("Priced", price=Decimal)
    await store_events(deployed, priced(Decimal("1.5")), event_type=priced)
    with pytest.raises(wow.DefinitionError, match=r"Priced\.price"):
        await events_under(deployed, frozen("Priced", price=str))


async def test_an_enum_whose_values_have_moved_is_refused(deployed, autojump_clock):
    size = enum.Enum("Size", ["SMALL", "LARGE"])
    chosen = frozen("Chosen", size=size)
    await store_events(deployed, chosen(size.LARGE), event_type=chosen)
    grown = enum.Enum("Size", ["SMALL", "LARGE", "HUGE"])
    assert (await events_under(deployed, frozen("Chosen", size=grown)))[0].size is grown.LARGE
    shifted = enum.Enum("Size", ["SMALL", "MEDIUM", "LARGE"])
    with pytest.raises(wow.DefinitionError, match=r"Chosen\.size is a Size, whose members"):
        await events_under(deployed, frozen("Chosen", size=shifted))


async def test_an_event_that_is_itself_an_enum_cannot_have_its_values_moved(
    deployed, autojump_clock
):
    size = enum.Enum("Size", ["SMALL", "LARGE"])
    await store_events(deployed, size.LARGE, event_type=size)
    with pytest.raises(wow.DefinitionError, match="members of Size have other values"):
        await events_under(deployed, enum.Enum("Size", ["SMALL", "MEDIUM", "LARGE"]))


@pytest.mark.parametrize("argument", [int, int | None])
async def test_a_generic_class_is_held_to_the_same_rules(deployed, autojump_clock, argument):
    def priced(kind):
        @attrs.frozen
        class Priced(Generic[T]):
            item: T
            price: kind

        return Priced

    old = priced(Decimal)
    await store_events(deployed, old(1, Decimal("1.5")), event_type=old[int])
    with pytest.raises(wow.DefinitionError, match=r"Priced\.price has changed"):
        await events_under(deployed, priced(str)[argument])
    assert await events_under(deployed, old[argument]) == [old(1, Decimal("1.5"))]


async def test_a_literal_may_gain_values_but_not_lose_a_stored_one(deployed, autojump_clock):
    chosen = frozen("Chosen", size=Literal["s"])
    await store_events(deployed, chosen("s"), event_type=chosen)
    assert await events_under(deployed, frozen("Chosen", size=Literal["s", "m"]))
    with pytest.raises(wow.DefinitionError, match=r"Chosen\.size"):
        await events_under(deployed, frozen("Chosen", size=Literal["m"]))


async def test_a_fixed_tuple_that_grows_is_refused(deployed, autojump_clock):
    pair = frozen("Pair", items=tuple[Paid])
    await store_events(deployed, pair((Paid(1),)), event_type=pair)
    with pytest.raises(wow.DefinitionError, match=r"Pair\.items"):
        await events_under(deployed, frozen("Pair", items=tuple[Paid, Refunded]))


async def test_code_older_than_the_deployed_migrations_is_refused(deployed, autojump_clock):
    await store_events(deployed, Paid(5), migrations=[Migration.rename_type("Old", "Paid")])
    with pytest.raises(wow.DefinitionError, match="has 0 migrations, but has been deployed with 1"):
        await events_under(deployed, Paid | Refunded)


async def test_a_migration_that_fails_on_stored_data_is_refused(deployed, autojump_clock):
    await store_events(deployed, Paid(5))
    with pytest.raises(wow.DefinitionError, match="migration 1 fail on 'Paid'"):
        await events_under(deployed, Paid, migrations=[Migration(lambda name, fields: fields["x"])])


async def test_an_aggregate_cannot_become_an_entity(deployed, autojump_clock):
    await store_events(deployed, Paid(5))
    with pytest.raises(wow.DefinitionError, match="stored as an aggregate"):
        async with deployed(box(Paid, "diary")):
            pass


async def test_a_retry_across_a_migration_gets_its_first_answer(deployed, autojump_clock):
    async with deployed(diary(Paid)) as diaries:
        await diaries.send("d-1", Paid(5), request_id="r")
    settled = frozen("Settled", amount=int)
    migrations = [
        Migration.rename_type("Paid", "Settled"),
        Migration.rename_field("Settled", "cents", "amount"),
        Migration.remove_field("Settled", "note"),
    ]
    async with deployed(diary(settled, migrations=migrations)) as diaries:
        answer = await diaries.send("d-1", settled(5), request_id="r")
    assert answer == wow.Committed(1, (settled(5),), duplicate=True)


async def test_an_entitys_state_is_checked_and_migrated(deployed, autojump_clock):
    async with deployed(box(Paid)) as boxes:
        await boxes.create("b-1", Paid(5))
    changed = frozen("Paid", amount=int, note=str)
    with pytest.raises(
        wow.DefinitionError, match="box 'b-1' does not fit this program: in its state"
    ):
        async with deployed(box(changed)):
            pass
    migrations = [Migration.rename_field("Paid", "cents", "amount")]
    async with deployed(box(changed, migrations=migrations)) as boxes:
        assert await boxes.read("b-1") == changed(5, "none")


def with_work(report_type, work, **options):
    def react(state: int, report: report_type, ctx: wow.Context):
        return state + 1

    return box(int, work=lambda state: {} if state else {"job": work}, react=react, **options)


async def test_a_timers_message_is_checked_and_migrated(deployed, autojump_clock):
    at, ring, buzz = datetime(2025, 1, 2, tzinfo=UTC), frozen("Ring"), frozen("Buzz")
    async with deployed(with_work(ring, wow.Timer(at, ring()))) as boxes:
        await boxes.create("b-1", 0)
    with pytest.raises(wow.DefinitionError, match=r"in its reports.* has the type 'Ring'"):
        async with deployed(with_work(buzz, wow.Timer(at, buzz()))):
            pass
    migrations = [Migration.rename_type("Ring", "Buzz")]
    async with deployed(with_work(buzz, wow.Timer(at, buzz()), migrations=migrations)) as boxes:
        await trio.sleep(2 * 86400)
        assert await boxes.read("b-1") == 1


async def test_an_operation_is_checked_and_migrated_with_its_key(location, autojump_clock):
    charge, bill, keys = frozen("Charge", cents=int), frozen("Bill", cents=int), []

    async def hang(operation, key):
        keys.append((operation.cents, key))
        await trio.sleep_forever()

    async def run(kind, **options):
        async with wow.open_runtime(location) as runtime:
            program = with_work(int, wow.Run(kind(5)), **options)
            boxes = await runtime.deploy(program, operations={kind: hang})
            await boxes.create("b-1", 0, request_id="r")
            await trio.sleep(1)

    await run(charge)
    with pytest.raises(wow.DefinitionError, match=r"in its operations.*'Charge'"):
        await run(bill)
    await run(bill, migrations=[Migration.rename_type("Charge", "Bill")])
    assert keys == [keys[0]] * 2


async def test_a_message_on_its_way_is_checked_against_its_receiver(location, autojump_clock):
    send = wow.Send(diary(Paid), "d-1", Paid(5), accepted=1, rejected=lambda _: 0)
    async with wow.open_runtime(location) as runtime:
        await runtime.deploy(diary(Paid))
    async with wow.open_runtime(location) as runtime:
        await (await runtime.deploy(with_work(int, send))).create("b-1", 0)
        with pytest.raises(wow.DefinitionError, match="in its messages"):
            await runtime.deploy(diary(Refunded))


async def test_a_topics_records_are_checked(deployed, autojump_clock):
    def as_paid(state: int) -> Paid:
        return Paid(state)

    def as_refunded(state: int) -> Refunded:
        return Refunded(state)

    async with deployed(box(int, topics={"money": as_paid})) as boxes:
        await boxes.create("b-1", 5)
    with pytest.raises(wow.DefinitionError, match="in its topic money"):
        async with deployed(box(int, topics={"money": as_refunded})):
            pass


async def test_check_lists_what_would_fail_or_change_and_writes_nothing(location, autojump_clock):
    at = datetime(2030, 1, 1, tzinfo=UTC)

    def react(state: int, report: str, ctx: wow.Context):
        return state

    def work(state):
        return {"remind": wow.Timer(at, "now")} if 10 // state > 5 else {}

    async with wow.open_runtime(location) as runtime:
        boxes = await runtime.deploy(box(int))
        for state in range(3):
            await boxes.create(f"b-{state}", state)
        commits = runtime.statistics().commits
        findings = await runtime.check(box(int, work=work, react=react))
        assert [(it.id, it.kind) for it in findings] == [("b-0", "fails"), ("b-1", "work changes")]
        assert "ZeroDivisionError" in findings[0].detail
        assert "'remind' would start" in findings[1].detail
        assert [it.id for it in await runtime.check(box(Paid))] == ["b-0", "b-1", "b-2"]
        assert await runtime.check(box(int)) == []
        assert runtime.statistics().commits == commits


async def test_check_finds_a_snapshot_that_differs_from_its_replay(location, autojump_clock):
    def doubling(count: int, event: Paid):
        return count + 2

    async with wow.open_runtime(location, snapshot_every=3) as runtime:
        diaries = await runtime.deploy(diary(Paid))
        for _ in range(4):
            await diaries.send("d-1", Paid(1))
        assert await runtime.check(diary(Paid)) == []
        [finding] = await runtime.check(diary(Paid, evolve=doubling))
    assert (finding.id, finding.kind) == ("d-1", "snapshot differs")
