import threading
import time
from datetime import UTC, datetime, timedelta

import attrs
import trio
import trio.testing
from agenda import AGENDA, AWAITING, Said, begin, drop, heard, hold, item, timer, until_heard
from bank import start

import wow
from wow._runtime.clock import Clock

DAY = 86400


async def test_a_timer_fires_once_at_its_time(running, program, autojump_clock):
    async with running(program) as (_, agendas):
        await begin(agendas, "a", timer("x", 10, lasts=True))
        await trio.sleep(9.999)
        assert await heard(agendas) == []
        await trio.sleep(0.002)
        assert await heard(agendas) == ["x"]
        await agendas.send("a", Said("y"))
    async with running(program) as (_, agendas):
        await trio.sleep(DAY)
        assert await heard(agendas) == ["x", "y"]
        assert (await agendas.inspect("a")).work["x"].status == "finished"


async def test_a_changed_timer_is_armed_anew_and_a_dropped_one_ends(running, autojump_clock):
    async with running() as (_, agendas):
        await begin(agendas, "a", timer("later", 10), timer("sooner", 50), timer("gone", 5))
        await agendas.send("a", hold(timer("later", 40), timer("sooner", 20)))
        await agendas.send("a", drop("gone"))
        await trio.sleep(30)
        assert await heard(agendas) == ["sooner"]
        await trio.sleep(DAY)
        assert await heard(agendas) == ["sooner", "later"]


async def test_a_timer_fires_for_a_passivated_id(running, program, autojump_clock):
    async with running(program, cache_bytes=0) as (runtime, agendas):
        await begin(agendas, "a", timer("x", DAY))
        await trio.sleep(DAY - 1)
        assert runtime.statistics().activations == 0
        await trio.sleep(2)
        assert await heard(agendas) == ["x"]


async def test_timers_that_fell_due_in_downtime_fire_once_in_order_before_a_message(
    running, program, autojump_clock
):
    async with running(program) as (_, agendas):
        for id in "ab":
            await begin(agendas, id, timer("second", 20), timer("first", 10))
    await trio.sleep(DAY)
    for _ in range(2):
        async with running(program) as (_, agendas):
            await agendas.send("a", Said("late"), request_id="late")
            await trio.sleep(1)
            assert await heard(agendas, "a") == ["first", "second", "late"]
            assert await heard(agendas, "b") == ["first", "second"]


async def test_a_due_timer_comes_before_a_message_or_a_report_that_beats_the_waker(
    running, program, jobs, mock_clock
):
    jobs.script("job", finish := trio.Event())
    async with running(program) as (_, agendas):
        await begin(agendas, "a", timer("x", 10))
        await begin(agendas, "b", timer("x", 10), item("run", "job"))
        await trio.testing.wait_all_tasks_blocked()
        finish.set()
        mock_clock.jump(10)
        await agendas.send("a", Said("late"))
        await trio.testing.wait_all_tasks_blocked()
        assert await heard(agendas, "a") == ["x", "late"]
        assert await heard(agendas, "b") == ["x", "job"]


async def test_an_activation_with_a_timer_due_does_not_passivate(running, mock_clock):
    async with running(capacity=1) as (runtime, agendas):
        await begin(agendas, "a", timer("x", 10))
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(10)
        # Nothing else runs in between, so the waker cannot be what fires the timer.
        activations = runtime._kernel.activations
        activations.passivate_idle(trio.current_time(), patience=0, limit=10)
        assert (runtime.statistics().activations, runtime.statistics().passivations) == (1, 0)
        await trio.testing.wait_all_tasks_blocked()
        assert await heard(agendas) == ["x"]


def test_a_due_timer_does_not_keep_a_cancelled_runtime_from_ending(tap, monkeypatch):
    seconds, calls = [time.time()], []
    wall = Clock(lambda: datetime.fromtimestamp(seconds[0], UTC), lambda: seconds[0], False)
    monkeypatch.setattr("wow._runtime.runtime.current_clock", lambda: wall)

    async def send_during_the_last_write(outside, agendas):
        await trio.testing.wait_all_tasks_blocked()
        seconds[0] += 10
        calls.append(await start(outside, agendas.send, "a", Said("late")))
        await trio.testing.wait_all_tasks_blocked()
        tap.release()

    async def use():
        async with trio.open_nursery() as outside:
            with trio.CancelScope() as scope:
                async with tap.open_runtime(capacity=1) as runtime:
                    agendas = await runtime.deploy(AGENDA)
                    await begin(agendas, "a", timer("x", 10))
                    tap.hold()
                    await start(outside, begin, agendas, "b")
                    await tap.wait_until_holding()
                    outside.start_soon(send_during_the_last_write, outside, agendas)
                    scope.cancel()
                    await trio.lowlevel.checkpoint()

    # Such a hang could not be cancelled, so the run has a thread that can be left behind.
    thread = threading.Thread(target=trio.run, args=[use], daemon=True)
    thread.start()
    thread.join(10)
    assert not thread.is_alive()
    assert isinstance(calls[0].outcome, wow.ClosedError)


async def test_a_start_loads_only_the_ids_with_operations_under_way(running, jobs, autojump_clock):
    jobs.script("job", DAY, DAY)
    async with running() as (_, agendas):
        for n in range(20):
            await begin(agendas, f"waiting-{n}", timer("x", DAY), item("run", "quick", lasts=True))
        await begin(agendas, "working", item("run", "job"))
        await trio.sleep(1)
    async with running() as (runtime, _):
        await trio.sleep(1)
        assert (runtime.statistics().activations, runtime.statistics().cached_states) == (1, 0)


async def test_many_timers_due_at_once_all_fire_within_the_bounds(running, autojump_clock):
    count, peak = 2000, 0
    async with running(capacity=50, cache_bytes=0) as (runtime, agendas):
        async with agendas.open_pipeline() as pipeline:
            for n in range(count):
                await pipeline.create(str(n), hold(timer("x", 100)))
        stored = runtime.statistics().changes
        await trio.sleep(100)
        while runtime.statistics().changes < stored + count:
            peak = max(peak, runtime.statistics().activations)
            await trio.lowlevel.checkpoint()
        assert 0 < peak < count / 2
        assert [await heard(agendas, str(n)) for n in range(count)] == [["x"]] * count


async def test_a_stuck_lane_holds_up_no_other_timer(running, autojump_clock):
    async with running(AWAITING) as (_, agendas), trio.open_nursery() as nursery:
        ids = [f"{n:03}" for n in range(520)]
        for id in ids:
            await begin(agendas, id, timer("x", 10))
        nursery.start_soon(agendas.send, ids[0], Said("slow"))
        await trio.sleep(11)
        assert [await heard(agendas, id) for id in (ids[0], ids[-1])] == [[], ["x"]]


async def test_timers_follow_the_wall_clock_when_it_jumps(running, monkeypatch, autojump_clock):
    offset = 0

    def seconds():
        return 1.8e9 + trio.current_time() + offset

    wall_clock = Clock(lambda: datetime.fromtimestamp(seconds(), UTC), seconds, is_mock=False)
    with monkeypatch.context() as patch:
        # The store stays inline, so that the mock clock does not jump while a thread works.
        patch.setattr("wow._runtime.runtime.current_clock", lambda: inline)
        inline = attrs.evolve(wall_clock, is_mock=True)
        patch.setattr(Clock, "deadline", lambda _, at, real=Clock.deadline: real(wall_clock, at))
        async with running() as (_, agendas):
            await begin(agendas, "a", timer("first", 3600), timer("second", 3660))
            await trio.sleep(5)
            offset = 3600
            await trio.sleep(1.1)
            assert await heard(agendas) == ["first"]
            offset = 3500
            await trio.sleep(120)
            assert await heard(agendas) == ["first"]
            await trio.sleep(40)
            assert await heard(agendas) == ["first", "second"]


async def test_timers_fire_once_and_never_early_on_the_real_clock(running):
    async with running(capacity=5, cache_bytes=0) as (_, agendas):
        start = time.time()
        async with trio.open_nursery() as nursery:
            for n in range(100):
                timers = timer("y", 0.1 + n / 2000), timer("x", n / 2000)
                nursery.start_soon(begin, agendas, str(n), *timers)
        for n in range(100):
            assert await until_heard(agendas, str(n), 2) == ["x", "y"]
            assert time.time() - start >= 0.1


@attrs.frozen
class Subscription:
    renews: datetime
    billed: int = 0
    billing: bool = False


@attrs.frozen
class Bill:
    month: int


def subscribe(day: int, ctx: wow.Context) -> Subscription:
    return Subscription(ctx.now.replace(day=day) + timedelta(hours=9))


def ignore(subscription: Subscription, message: None, ctx: wow.Context) -> Subscription:
    return subscription


def billing(subscription):
    if subscription.billing:
        return {"bill": wow.Run(Bill(subscription.renews.month))}
    return {"renewal": wow.Timer(subscription.renews, "due")}


def renew(subscription: Subscription, report: str, ctx: wow.Context) -> Subscription:
    renews = subscription.renews
    if report == "due":
        assert ctx.now == renews
        return attrs.evolve(subscription, billing=True)
    years, month = divmod(renews.month, 12)
    return Subscription(renews.replace(renews.year + years, month + 1), subscription.billed + 1)


async def test_a_year_bills_each_of_a_thousand_subscriptions_twelve_times(location, autojump_clock):
    program = wow.Entity("subscription", init=subscribe, update=ignore, work=billing, react=renew)
    bills = []

    async def bill(operation, key):
        bills.append((operation.month, key))
        return "paid"

    async with wow.open_runtime(location) as runtime:
        subscriptions = await runtime.deploy(program, operations={Bill: bill})
        async with subscriptions.open_pipeline() as pipeline:
            for n in range(1000):
                await pipeline.create(str(n), 1 + n % 28)
        await trio.sleep(365 * DAY)
        assert {(await subscriptions.read(str(n))).billed for n in range(1000)} == {12}
    assert [month for month, _ in bills] == [month for month in range(1, 13) for _ in range(1000)]
    assert len({key for _, key in bills}) == 12_000
