from datetime import UTC, datetime, timedelta, timezone

import pytest
import trio
from agenda import AGENDA, SOURCED, Agenda, Job, Reported, Said, drop, entity, heard, hold, item

import wow

AFTER_9999 = datetime.max.replace(tzinfo=timezone(-timedelta(hours=5)))
ANSWERS = {"accepted": Reported("yes"), "rejected": lambda _: Reported("no")}


async def test_an_entity_keeps_its_state_across_a_restart(running, autojump_clock):
    async with running() as (_, agendas):
        await agendas.create("a", hold())
        await agendas.send("a", Said("hello"), sender="desk")
    async with running() as (_, agendas):
        assert await agendas.read("a") == Agenda(heard=("hello",), senders=("desk",))


async def test_no_entity_exists_after_init_rejects(running, autojump_clock):
    async with running() as (_, agendas):
        with pytest.raises(wow.Rejected, match="nothing to drop"):
            await agendas.create("a", drop("x"))
        with pytest.raises(wow.NotFound):
            await agendas.read("a")
        with pytest.raises(wow.NotFound):
            await agendas.inspect("a")
        with pytest.raises(wow.NotFound):
            await agendas.send("a", Said("hello"))
        await agendas.create("a", hold())


async def test_a_retried_create_succeeds_and_any_other_finds_that_it_exists(
    running, jobs, autojump_clock
):
    for _ in range(2):
        async with running() as (_, agendas):
            await agendas.create("a", hold(item("once", "x")), request_id="first")
            for request_id in ("second", None):
                with pytest.raises(wow.AlreadyExists):
                    await agendas.create("a", hold(), request_id=request_id)
            with pytest.raises(wow.RequestReusedError):
                await agendas.send("a", hold(item("once", "x")), request_id="first")
    assert jobs.names == ["x"]


async def test_callers_cannot_send_what_only_react_takes(running, autojump_clock):
    async with running() as (_, agendas):
        await agendas.create("a", hold())
        with pytest.raises(wow.InvalidValueError, match="Reported"):
            await agendas.send("a", Reported("forged"))
        assert await heard(agendas) == []


async def test_a_defect_that_a_caller_is_told_of_suspends_nothing(running, bugs, autojump_clock):
    bugs.add(("a", "x"))
    async with running() as (_, agendas):
        await agendas.create("a", hold())
        with pytest.raises(wow.DefectError) as raised:
            await agendas.send("a", Said("x"))
        assert isinstance(raised.value.__cause__, ZeroDivisionError)
        await agendas.send("a", Said("y"))
        assert await heard(agendas) == ["y"]


@pytest.mark.parametrize(
    ("work", "problem"),
    [
        (lambda: None, "must return a mapping"),
        (lambda: {"k": Job("x")}, "work 'k': expected a Timer"),
        (lambda: {1: wow.Run(Job("x"))}, "its key must be a str"),
        (lambda: {"k": wow.Run(Job(1))}, "Job.name"),
        (lambda: {"k": wow.Run(object())}, "work 'k'"),
        (lambda: {"k": wow.RunOnce(Job("x"), unknown=Said("x"))}, "Said"),
        (lambda: {"k": wow.Timer(datetime(2030, 1, 1), Reported("x"))}, "naive"),
        (lambda: {"k": wow.Timer(60, Reported("x"))}, "datetime"),
        (lambda: {"k": wow.Timer(datetime.now(UTC), Said("x"))}, "Said"),
        (lambda: {"k": wow.Timer(AFTER_9999, Reported("x"))}, "years 1 to 9999"),
        (lambda: {"k": wow.Send("agenda", "b", Said("x"), **ANSWERS)}, "Send takes"),
        (lambda: {"k": wow.Send(AGENDA, "", Said("x"), **ANSWERS)}, "must not be empty"),
        (lambda: {"k": wow.Send(AGENDA, "b", Reported("x"), **ANSWERS)}, "Reported"),
        (lambda: {"k": wow.Send(AGENDA, "b", Said("x"), **ANSWERS | {"accepted": 1})}, "int"),
        (lambda: {"k": wow.Send(AGENDA, "b", Said("x"), **ANSWERS | {"rejected": 1})}, "function"),
        (lambda: {"k": wow.Create(SOURCED, "b", hold(), **ANSWERS)}, "Create takes"),
    ],
)
async def test_bad_work_is_refused_with_its_cause_and_nothing_is_stored(
    running, work, problem, autojump_clock
):
    async with running(entity(work=lambda _: work())) as (_, agendas):
        with pytest.raises((wow.DefectError, wow.InvalidValueError), match=problem):
            await agendas.create("a", hold())
        with pytest.raises(wow.NotFound):
            await agendas.read("a")


async def test_subclasses_of_str_and_datetime_serve_as_keys_and_times(running, autojump_clock):
    class Key(str):
        pass

    class Time(datetime):
        pass

    at = Time(2025, 1, 1, 2, 1, tzinfo=timezone(timedelta(hours=2)))
    program = entity(work=lambda _: {Key("k"): wow.Timer(at, Reported("x"))})
    async with running(program) as (_, agendas):
        await agendas.create("a", hold())
        assert (await agendas.inspect("a")).work["k"].at == datetime(2025, 1, 1, 0, 1, tzinfo=UTC)
        await trio.sleep(61)
        assert await heard(agendas) == ["x"]
