"""An asyncio application that hosts wow."""

import asyncio
import contextvars
import functools
import runpy
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio
from bank import Account, Deposit, Deposited, Withdraw, account, decide, define

import wow

order = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "docs/tutorials/order.py"))


def in_asyncio(test):
    """It also checks that the test leaves no thread, and no error in a callback."""

    async def checked(**fixtures):
        problems = []
        asyncio.get_running_loop().set_exception_handler(lambda _, it: problems.append(it))
        threads = set(threading.enumerate())
        async with asyncio.timeout(30):
            await asyncio.create_task(test(**fixtures))
        assert problems == []
        return threads

    @functools.wraps(test)
    def run(**fixtures):
        threads = asyncio.run(checked(**fixtures))
        assert set(threading.enumerate()) <= threads

    return run


@asynccontextmanager
async def hosted(location, program=account):
    async with wow.aio.open_runtime(location) as runtime:
        yield await runtime.deploy(program)


@pytest.fixture
def held(tap, monkeypatch):
    """Stages a message, interrupts its caller, and only then lets the commit finish."""
    monkeypatch.setattr("wow._open.store_opener", lambda *_, **__: tap._open)

    @asynccontextmanager
    async def held():
        async with wow.aio.open_runtime("tapped") as runtime:
            accounts = await runtime.deploy(account)

            async def interrupt_when_staged(interrupt):
                while not tap._holding.is_set():  # noqa: ASYNC110
                    await asyncio.sleep(0.001)
                interrupt()
                for _ in range(3):  # Round trips, which the cancellation goes ahead of.
                    await wow.aio.from_trio(runtime, trio.sleep)(0)
                tap.release()

            tap.hold()
            yield accounts, lambda it: asyncio.create_task(interrupt_when_staged(it))

    return held


def gated_account():
    """Its decide is an asyncio function, which waits at a gate."""
    reached, gate = asyncio.Event(), asyncio.Event()

    @wow.aio.from_asyncio
    async def decide_at_gate(state: Account, command: Deposit, ctx: wow.Context) -> list[Deposited]:
        reached.set()
        await gate.wait()
        return decide(state, command, ctx)

    def evolve(state: Account, event: Deposited) -> Account:
        return Account(state.cents + event.cents)

    return define(decide=decide_at_gate, evolve=evolve), reached, gate


@in_asyncio
async def test_handles_answer_and_raise_as_they_do_in_trio(location):
    async with wow.aio.open_runtime(location) as runtime:
        accounts = await runtime.deploy(account)
        assert (await accounts.send("a", Deposit(5), request_id="r")).events == (Deposited(5),)
        assert (await accounts.send("a", Deposit(5), request_id="r")).duplicate
        with pytest.raises(wow.Rejected, match="insufficient"):
            await accounts.send("a", Withdraw(6))
        assert (accounts.name, await accounts.read("a")) == ("account", Account(5))
        assert runtime.statistics().in_flight == 0
        assert await accounts.erase("a")
    with pytest.raises(wow.ClosedError):
        await accounts.read("a")


@in_asyncio
async def test_a_failure_to_open_is_plain(tmp_path):
    location = tmp_path / "store.db"  # a store that only one runtime can open
    async with hosted(location):
        with pytest.raises(wow.StoreLockedError):
            async with hosted(location):
                pytest.fail("opened twice")
    with pytest.raises(ValueError, match="drain"):
        async with wow.aio.open_runtime(location, drain=-1):
            pytest.fail("opened")


@in_asyncio
async def test_leaving_with_an_exception_drains_and_raises_it_plain(location):
    program, reached, gate = gated_account()
    with pytest.raises(KeyError):
        async with hosted(location, program) as accounts:
            sending = asyncio.create_task(accounts.send("a", Deposit(1)))
            await reached.wait()
            asyncio.get_running_loop().call_later(0.02, gate.set)
            raise KeyError
    assert (await sending).version == 1


@in_asyncio
async def test_cancelling_the_block_is_a_crash(location):
    program, reached, _ = gated_account()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout, hosted(location, program) as accounts:
            sending = asyncio.create_task(accounts.send("a", Deposit(1)))
            await reached.wait()
            timeout.reschedule(0)
            await asyncio.Event().wait()
    with pytest.raises(wow.ClosedError):
        await sending
    async with hosted(location, program) as accounts:
        assert await accounts.version("a") == 0


@in_asyncio
async def test_a_block_cancelled_as_it_opens_lets_go_of_the_store(location):
    async def host():
        async with hosted(location):
            await asyncio.Event().wait()

    for turns in range(1, 6):
        task = asyncio.create_task(host())
        for _ in range(turns):
            await asyncio.sleep(0)
        while task.cancel():
            await asyncio.wait([task], timeout=0.001)
        assert task.cancelled()
    async with hosted(location) as accounts:
        assert await accounts.ids() == []


@in_asyncio
async def test_a_cancelled_send_never_applies(location):
    program, reached, gate = gated_account()
    async with hosted(location, program) as accounts:
        deciding = asyncio.create_task(accounts.send("a", Deposit(1)))
        await reached.wait()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(accounts.send("a", Deposit(10)), 0.01)
        deciding.cancel()
        with pytest.raises(asyncio.CancelledError):
            await deciding
        gate.set()
        await accounts.send("a", Deposit(100))
        assert await accounts.read("a") == Account(100)


@in_asyncio
async def test_a_staged_send_answers_and_the_next_await_is_cancelled(held):
    async with held() as (accounts, when_staged):
        task = asyncio.current_task()
        when_staged(lambda: task.cancel("stop"))
        assert (await accounts.send("a", Deposit(1))).version == 1
        with pytest.raises(asyncio.CancelledError, match="stop"):
            await accounts.send("a", Deposit(10))
        assert task.uncancel() == 0
        assert await accounts.read("a") == Account(1)


@in_asyncio
async def test_a_timeout_that_came_too_late_leaves_no_stray_cancellation(held):
    async with held() as (accounts, when_staged):
        async with asyncio.timeout(None) as timeout:
            when_staged(lambda: timeout.reschedule(0))
            await accounts.send("a", Deposit(1))
        assert timeout.expired()
        assert await accounts.read("a") == Account(1)
        assert asyncio.current_task().cancelling() == 0


@in_asyncio
async def test_a_late_timeout_fires_at_the_next_await_in_its_block(held):
    async with held() as (accounts, when_staged):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                when_staged(lambda: timeout.reschedule(0))
                answer = await accounts.send("a", Deposit(1))
                await asyncio.Event().wait()
        assert answer.version == 1


@in_asyncio
async def test_a_cancellation_survives_a_timeout_that_came_with_it(held):
    async with held() as (accounts, when_staged):
        task = asyncio.current_task()
        async with asyncio.timeout(None) as timeout:
            when_staged(lambda: (timeout.reschedule(0), task.cancel()))
            await accounts.send("a", Deposit(1))
        with pytest.raises(asyncio.CancelledError):
            await asyncio.sleep(0)
        assert task.uncancel() == 0


@in_asyncio
async def test_wait_for_returns_the_answer_of_a_staged_send(held):
    async with held() as (accounts, when_staged):
        loop, expire = asyncio.get_running_loop(), asyncio.Event()
        time = loop.time
        loop.time = lambda: time() + 10 * expire.is_set()
        when_staged(expire.set)
        assert (await asyncio.wait_for(accounts.send("a", Deposit(1)), 9)).version == 1
        assert await accounts.read("a") == Account(1)


@in_asyncio
async def test_a_task_group_that_fails_lets_a_staged_send_answer(held):
    async with held() as (accounts, when_staged):
        fail = asyncio.Event()

        async def failing():
            await fail.wait()
            raise KeyError

        with pytest.RaisesGroup(KeyError):
            async with asyncio.TaskGroup() as group:
                group.create_task(failing())
                when_staged(fail.set)
                answer = await accounts.send("a", Deposit(1))
                await asyncio.Event().wait()
        assert answer.version == await accounts.version("a") == 1


@in_asyncio
async def test_under_racing_cancellations_exactly_the_answered_messages_apply(location):
    answered = 0

    async def caller(id):
        nonlocal answered
        while True:
            await accounts.send(id, Deposit(1))
            answered += 1

    async with hosted(location) as accounts:
        for round in range(20):
            tasks = [asyncio.create_task(caller(f"a-{round}-{n % 5}")) for n in range(20)]
            for task in tasks:
                await asyncio.sleep(round % 2 / 2000)
                task.cancel()
            await asyncio.wait(tasks)
            assert all(task.cancelled() for task in tasks)
    async with hosted(location) as accounts:
        assert sum([await accounts.version(id) for id in await accounts.ids()]) == answered > 0


@in_asyncio
async def test_concurrent_callers_share_commits(location):
    async with wow.aio.open_runtime(location) as runtime:
        accounts = await runtime.deploy(account)
        await accounts.send("a", Deposit(1))
        before = runtime.statistics().commits
        await asyncio.gather(*(accounts.send("a", Deposit(1)) for _ in range(256)))
        assert runtime.statistics().commits - before <= 8


@in_asyncio
async def test_a_watch_is_an_async_iterator_that_survives_a_timeout(location):
    async with hosted(location) as accounts:
        states = accounts.watch("a")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(states), 0.01)
        await accounts.send("a", Deposit(1))
        async for state in states:
            assert state == Account(1)
            break
        waiting = asyncio.create_task(anext(states))
    with pytest.raises(wow.ClosedError):
        await waiting


@in_asyncio
async def test_a_pipeline_is_an_async_context_manager(location):
    async with hosted(location) as accounts:
        async with accounts.open_pipeline() as pipeline:
            for _ in range(10):
                await pipeline.send("a", Deposit(1))
        assert pipeline.applied == 10
        with pytest.raises(wow.Rejected):
            async with accounts.open_pipeline() as pipeline:
                await pipeline.send("a", Withdraw(11))


@in_asyncio
async def test_a_trio_block_that_fails_interrupts_the_asyncio_body():
    @asynccontextmanager
    async def fails_soon():
        with trio.fail_after(0.02):
            yield

    async with wow.aio.open_runtime("memory:") as runtime:
        with pytest.raises(trio.TooSlowError):
            async with wow.aio.from_trio(runtime, fails_soon)():
                await asyncio.Event().wait()
        assert asyncio.current_task().cancelling() == 0


@in_asyncio
async def test_runners_run_on_the_hosts_loop_in_the_context_of_the_deploy(location):
    tenant, seen = contextvars.ContextVar("tenant"), []

    async def charge(operation, key):
        seen.append((asyncio.get_running_loop(), tenant.get()))
        if len(seen) == 1:
            await asyncio.Event().wait()  # until its time limit
        if len(seen) == 2:
            raise asyncio.CancelledError
        return order.Charged(approved=True)

    operations = {
        order.Charge: wow.Runner(charge, time_limit=0.2, backoff=0.001),
        order.Email: lambda operation, key: asyncio.sleep(0.001, order.Emailed(surely=True)),
    }
    async with wow.aio.open_runtime(location) as runtime:
        tenant.set("deployer")
        await runtime.deploy(order.ORDER, operations=operations)
        tenant.set("caller")
        orders = await runtime.deploy(order.ORDER, operations=operations)
        await orders.create("o", order.Place(5))
        await orders.send("o", order.Pay("card"))
        async for state in orders.watch("o"):
            if isinstance(state, order.Closed):
                break
    assert state == order.Closed("paid")
    assert seen == [(asyncio.get_running_loop(), "deployer")] * 3


@in_asyncio
async def test_batches_are_read_and_acked(location):
    async with hosted(location) as accounts:
        for cents in (1, 2):
            await accounts.send("a", Deposit(cents))
            async with accounts.consume("audit") as batches:
                async for batch in batches:
                    assert ([it.event for it in batch], len(batch)) == ([Deposited(cents)], 1)
                    await batch.ack()
                    break


@in_asyncio
async def test_a_handler_runs_on_the_hosts_loop_and_may_use_handles(location):
    async with wow.aio.open_runtime(location) as runtime:
        accounts, copies = await runtime.deploy(account), await runtime.deploy(define("copy"))
        await accounts.consumers.subscribe(
            "copier", lambda it: asyncio.create_task(copies.send(it.id, Deposit(it.event.cents)))
        )
        await accounts.send("a", Deposit(3))
        await accounts.consumers.wait_for("copier")
        assert await copies.read("a") == Account(3)


@in_asyncio
async def test_a_trio_function_is_given_plain_handles():
    async def deposit_to_all(handles):
        await trio.lowlevel.checkpoint()
        return [(await handle.send("a", Deposit(1))).version for handle in handles]

    async with wow.aio.open_runtime("memory:") as runtime:
        accounts = await runtime.deploy(account)
        assert await wow.aio.from_trio(runtime, deposit_to_all)([accounts, accounts]) == [1, 2]


@in_asyncio
async def test_a_call_sees_its_callers_context_and_nothing_of_an_earlier_calls():
    tenant = contextvars.ContextVar("tenant", default=None)

    async def swap_tenant():
        await trio.lowlevel.checkpoint()
        found = tenant.get()
        tenant.set("left behind")
        return found

    async def ask(name):
        if name:
            tenant.set(name)
        return await swap(), await swap()

    async with wow.aio.open_runtime("memory:") as runtime:
        swap = wow.aio.from_trio(runtime, swap_tenant)
        for names in ["ann"], [None], range(1, 1500), [None] * 1500:
            assert await asyncio.gather(*map(ask, names)) == [(it, it) for it in names]


@in_asyncio
async def test_a_cancellation_that_comes_after_the_answer_reaches_no_other_call():
    has_ended = threading.Event()

    async def quick():
        trio.lowlevel.current_trio_token().run_sync_soon(has_ended.set)
        return "answered"

    async with wow.aio.open_runtime("memory:") as runtime:
        first = asyncio.create_task(wow.aio.from_trio(runtime, quick)())
        for _ in range(2):  # It starts, and then it crosses.
            await asyncio.sleep(0)
        has_ended.wait()  # The loop is held, so it has not heard.
        second = asyncio.create_task(wow.aio.from_trio(runtime, trio.sleep)(0.01))
        first.cancel()
        assert await asyncio.gather(first, second) == ["answered", None]


@in_asyncio
async def test_a_handle_refuses_another_loop():
    async with hosted("memory:") as accounts:
        with pytest.raises(RuntimeError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, accounts.read("a"))


def test_hosting_does_not_import_trio_asyncio():
    script = """if True:
        import asyncio, sys, wow
        async def main():
            async with wow.aio.open_runtime("memory:"):
                assert "trio_asyncio" not in sys.modules
        asyncio.run(main())
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
