import pytest
import trio
from agenda import (
    OTHER,
    Agenda,
    Hold,
    Reported,
    Said,
    begin,
    entity,
    heard,
    init,
    item,
    send,
    timer,
    update,
    work,
)

import wow


@pytest.mark.parametrize("kind", ["timer", "run", "once"])
async def test_a_defect_on_a_report_suspends_the_id_across_restarts(
    running, program, jobs, bugs, caplog, kind, autojump_clock
):
    bugs.add(("a", "x"))
    async with running(program) as (_, agendas):
        for id in "ab":
            await begin(agendas, id, item(kind, "x"), timer("later", 10))
        await trio.sleep(100)
        assert await heard(agendas, "b") == ["x", "later"]
    assert f"{program.name} 'a' is suspended" in caplog.text
    async with running(program) as (_, agendas):
        await trio.sleep(100)
        assert (await agendas.suspended(), await heard(agendas)) == (["a"], [])
        with pytest.raises(wow.Suspended, match="resume or discard"):
            await agendas.send("a", Said("hello"), request_id="hello")
        suspension = (await agendas.inspect("a")).suspension
        assert (suspension.key, suspension.message["text"]) == ("x", "x")
        assert "a bug on x" in suspension.error
        assert "in hear" in suspension.traceback
        assert await agendas.resume("a") == "suspended again"
        bugs.clear()
        assert await agendas.resume("a") == "resumed"
        assert await agendas.resume("a") == await agendas.discard("a") == "not suspended"
        await agendas.send("a", Said("hello"), request_id="hello")
        assert (await agendas.suspended(), await heard(agendas)) == ([], ["x", "later", "hello"])
    assert len(jobs.names) == (0 if kind == "timer" else 2)


async def test_running_operations_finish_and_queue_behind_a_suspension(
    running, jobs, bugs, autojump_clock
):
    bugs.update({("a", "x"), ("a", "first")})
    jobs.script("first", 5)
    jobs.script("second", 6)
    jobs.script("retried", OSError())
    runner = wow.Runner(jobs, backoff=20)
    operations = item("once", "second"), item("run", "first"), item("run", "retried")
    async with running(runner=runner) as (_, agendas):
        await begin(agendas, "a", timer("x", 1, lasts=True), *operations)
        await trio.sleep(100)
    async with running(runner=runner) as (_, agendas):
        await trio.sleep(100)
        assert (len(jobs.names), (await agendas.inspect("a")).suspension.waiting) == (3, 2)
        assert await agendas.discard("a") == "suspended again"
        bugs.clear()
        assert await agendas.resume("a") == "resumed"
        await trio.sleep(100)
        assert (len(jobs.names), await heard(agendas)) == (4, ["first", "second", "retried"])


async def test_a_broken_rule_of_work_on_a_timer_suspends(running, jobs, autojump_clock):
    jobs.script("x", 10)
    forgetful = entity(work=lambda agenda: {} if agenda.heard else work(agenda))
    async with running(forgetful) as (_, agendas):
        await begin(agendas, "a", item("run", "x"), timer("t", 1))
        await trio.sleep(100)
        assert "'x' was dropped" in (await agendas.inspect("a")).suspension.error
    async with running() as (_, agendas):
        assert await agendas.resume("a") == "resumed"
        assert (jobs.names, await heard(agendas)) == (["x"], ["t", "x"])


@pytest.mark.parametrize(("kind", "then"), [("run", "x"), ("once", "x unknown")])
async def test_a_runner_that_returns_no_report_suspends(running, kind, then, autojump_clock):
    async def forgetful(job, key):
        pass

    async with running(runner=forgetful) as (_, agendas):
        await begin(agendas, "a", item(kind, "x"))
        await trio.sleep(100)
        suspension = (await agendas.inspect("a")).suspension
        assert ("what work 'x' reported" in suspension.error, suspension.message) == (True, None)
    async with running() as (_, agendas):
        assert await agendas.resume("a") == "resumed"
        await trio.sleep(1)
        assert await heard(agendas) == [then]


async def test_react_cannot_reject(running, autojump_clock):
    def react(agenda: Agenda, report: Reported, ctx: wow.Context):
        raise wow.Rejected("no")

    async with running(wow.Entity("e", init=init, update=update, work=work, react=react)) as (
        _,
        it,
    ):
        await begin(it, "a", timer("x", 1))
        await trio.sleep(2)
        assert await it.suspended() == ["a"]


async def test_a_reaction_too_large_to_store_suspends(running, autojump_clock):
    def decide(agenda: Agenda, command: Hold, ctx: wow.Context):
        return [update(agenda, command, ctx)]

    def evolve(agenda: Agenda, event: Agenda | Said):
        return event if isinstance(event, Agenda) else agenda

    def react(agenda: Agenda, report: Reported, ctx: wow.Context):
        return [Said("x" * 2**20)] * 65

    program = wow.Aggregate(
        "large", initial=Agenda(), decide=decide, evolve=evolve, work=work, react=react
    )
    async with running(program) as (_, agendas):
        await begin(agendas, "a", timer("x", 1))
        await trio.sleep(2)
        assert "a change can be up to" in (await agendas.inspect("a")).suspension.error


async def test_a_suspended_origin_keeps_the_answer_to_its_send(running, bugs, autojump_clock):
    bugs.add(("a", "x accepted"))
    async with running(keep_receipts=1) as (_, agendas):
        await begin(agendas, "b")
        await begin(agendas, "a", send("x", "b"))
        await trio.sleep(100)
    bugs.clear()
    async with running(keep_receipts=1) as (_, agendas):
        assert await agendas.resume("a") == "resumed"
        await trio.sleep(1)
        assert (await heard(agendas), await heard(agendas, "b")) == (["x accepted"], ["x"])


@pytest.mark.parametrize(("lift", "answer"), [("resume", "accepted"), ("discard", "discarded")])
async def test_a_defect_in_init_holds_the_create_that_caused_it(
    running, lift, answer, autojump_clock
):
    def broken_init(flags: Hold, ctx: wow.Context):
        raise ZeroDivisionError

    async with running() as (runtime, origins):
        others = await runtime.deploy(wow.Entity("other", init=broken_init, update=update))
        await begin(origins, "a", item("create", "x", to=("other", "b")))
        await trio.sleep(1)
        assert (await others.inspect("b")).suspension.sender == "agenda/a"
        with pytest.raises(wow.NotFound):
            await others.read("b")
    async with running() as (runtime, origins):
        await getattr(await runtime.deploy(OTHER), lift)("b")
        await trio.sleep(1)
        assert await heard(origins) == [f"x {answer}"]


async def test_suspended_ids_are_listed_in_pages(running, bugs, autojump_clock):
    bugs.update((id, "x") for id in "abd")
    async with running() as (_, agendas):
        for id in "dcba":
            await begin(agendas, id, timer("x", 0))
        await trio.sleep(1)
        assert await agendas.suspended(limit=2) == ["a", "b"]
        assert await agendas.suspended(after="b") == ["d"]
        assert await agendas.resume("nobody") == "not suspended"
