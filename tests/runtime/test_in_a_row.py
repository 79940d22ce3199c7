"""Messages that are decided in a row share a change, and commits follow each other on the writer.

Neither may show in any answer.
"""

import gc
import random
import threading
import weakref

import pytest
import trio
from bank import (
    Account,
    Annotated,
    Command,
    Deposit,
    Deposited,
    Divide,
    Event,
    Withdraw,
    account,
    decide,
    define,
    evolve,
    start,
)
from trio.testing import wait_all_tasks_blocked

import wow
from wow._runtime.lane import Lane

PATIENCE_SECONDS = 20  # Only a test that has already failed waits this long.


async def send_in_a_row(handle, messages):
    """Send (message, request id) pairs to "a" before the lane has a turn. Gives the failures."""
    failures = []
    async with handle.open_pipeline(on_failure=failures.append) as pipeline:
        for message, request_id in messages:
            await pipeline.send("a", message, request_id=request_id)
    return [(failure.request_id, type(failure.error)) for failure in failures]


def begin(count: int, ctx: wow.Context) -> int:
    return count


def add(count: int, more: int, ctx: wow.Context) -> int:
    if count + more < 0:
        raise wow.Rejected("negative")
    return count + more


async def test_a_message_that_fails_halfway_leaves_nothing_among_its_neighbours(deployed):
    def decide_badly(state: Account, command: Command, ctx: wow.Context):
        second = {13: Annotated("\ud800"), 14: Annotated("fatal")}.get(command.cents)
        return [*decide(state, command, ctx), *filter(None, [second])]

    def evolve_badly(state: Account, event: Event) -> Account:
        assert event != Annotated("fatal")
        return evolve(state, event)

    program = define(decide=decide_badly, evolve=evolve_badly)
    commands = [Deposit(1), Deposit(13), Deposit(2), Deposit(14), Withdraw(9), Deposit(7)]
    messages = [(command, f"r{n}") for n, command in enumerate(commands)]
    failures = [("r1", wow.InvalidValueError), ("r3", wow.DefectError), ("r4", wow.Rejected)]
    for _ in "first tries", "retries":
        async with deployed(program) as accounts:
            assert await send_in_a_row(accounts, messages) == failures
            assert await accounts.read("a") == Account(10)
            history = [(it.version, it.event) for it in await accounts.history("a")]
            assert history == [(1, Deposited(1)), (2, Deposited(2)), (3, Deposited(7))]


async def test_an_entitys_updates_in_a_row_apply_once_each(deployed):
    program = wow.Entity("counter", init=begin, update=add)
    async with deployed(program) as counters:
        await counters.create("a", 0)
        await counters.send("a", 1000, request_id="old")
    messages = [(1, "a"), (1000, "old"), (-5000, "b"), (10, "c"), (1, "a"), (100, "d")]
    for _ in "first tries", "retries":
        async with deployed(program) as counters:
            assert await send_in_a_row(counters, messages) == [("b", wow.Rejected)]
            assert await counters.read("a") == 1111


async def test_a_state_whose_index_fails_is_not_stored_with_those_before_it(deployed):
    def inverse(count: int) -> int:
        return 1 // (count - 13) if count == 13 else 0

    program = wow.Entity("counter", init=begin, update=add, indexes={"inverse": inverse})
    async with deployed(program) as counters:
        await counters.create("a", 0)
        assert await send_in_a_row(counters, [(3, "a"), (10, "b")]) == [("b", wow.DefectError)]
    async with deployed(program) as counters:
        assert await counters.read("a") == 3


async def test_an_interruption_fails_the_whole_row_and_stores_none_of_it(deployed):
    def interrupted(state: Account, command: Deposit, ctx: wow.Context):
        if state.cents == 2:
            raise SystemExit
        return [Deposited(1)]

    async def send(request_id):
        with pytest.raises(wow.ClosedError):
            await accounts.send("a", Deposit(1), request_id=request_id)

    async with trio.open_nursery() as outside:
        with pytest.raises(SystemExit):
            async with deployed(define(decide=interrupted)) as accounts:
                for request_id in "abcd":
                    outside.start_soon(send, request_id)
                await trio.sleep_forever()
    async with deployed() as accounts:
        assert await accounts.version("a") == 0


async def test_an_error_that_is_kept_does_not_hold_its_whole_row(autojump_clock):
    failures, messages = [], weakref.WeakSet()
    async with wow.open_runtime("memory:") as runtime:
        accounts = await runtime.deploy(account)

        async def send(message):
            messages.add(message)
            try:
                await accounts.send("a", message)
            except wow.DefectError as error:
                failures.append(error)

        async with trio.open_nursery() as nursery:
            for cents in range(30):
                nursery.start_soon(send, Deposit(cents) if cents != 15 else Divide(0))
        await accounts.send("b", Deposit(1))
        gc.collect()
        assert len(failures) == 1
        assert len(messages) <= 3  # its own, and those at the ends of the row


@pytest.mark.parametrize("consequence", ["topics", "indexes"])
async def test_what_follows_from_a_state_in_the_middle_of_a_row_is_kept(deployed, consequence):
    def tens(count: int) -> int:
        return count // 10

    program = wow.Entity("counter", init=begin, update=add, **{consequence: {"tens": tens}})
    async with deployed(program) as counters:
        await counters.create("a", 0)
        await send_in_a_row(counters, [(4, None)] * 9)
    async with deployed(program) as counters:
        assert await counters.read("a") == 36
        if consequence == "indexes":
            matches = [await counters.count("tens", equal=n) for n in range(5)]
            assert matches == [0, 0, 0, 1, 0]
        else:
            async with counters.consume("reader", topic="tens") as batches:
                published = [(it.version, it.event) for it in await anext(batches)]
            assert published == [(1, 0), (4, 1), (6, 2), (9, 3)]


async def test_a_message_can_be_withdrawn_by_the_step_ahead_of_it(deployed):
    scopes = {cents: trio.CancelScope() for cents in range(1, 9)}
    answered = set()

    def decide_and_cancel(state: Account, command: Deposit, ctx: wow.Context):
        for scope in scopes.values() if state.cents > 100 else ():
            scope.cancel()
        return [Deposited(command.cents)]

    async def send(cents):
        with scopes[cents]:
            await accounts.send("a", Deposit(cents))
            answered.add(cents)

    async with deployed(define(decide=decide_and_cancel)) as accounts:
        await accounts.send("a", Deposit(100))
        async with trio.open_nursery() as nursery:
            for cents in scopes:
                nursery.start_soon(send, cents)
        assert len(answered) == 2
        assert {it.event.cents for it in await accounts.history("a", after=1)} == answered


async def test_any_message_can_be_withdrawn_from_a_queue_that_was_rewound(location, autojump_clock):
    scopes = [trio.CancelScope() for _ in range(3000)]
    decided, repeated = [], []

    def decide_and_cancel(state: Account, command: Deposit, ctx: wow.Context):
        if command.cents in decided:
            repeated.append(command.cents)
            for scope in random.Random(0).sample(scopes, len(scopes)):
                scope.cancel()
        decided.append(command.cents)
        return [Deposited(command.cents)]

    async def send(n):
        with scopes[n]:
            await accounts.send("a", Deposit(n), request_id=str(n))

    async with wow.open_runtime(location) as runtime:
        old = [(Deposit(n), str(n)) for n in range(0, len(scopes), 50)]
        await send_in_a_row(await runtime.deploy(account), old)
    async with wow.open_runtime(location) as runtime:
        accounts = await runtime.deploy(define(decide=decide_and_cancel))
        async with trio.open_nursery() as nursery:
            for n in range(len(scopes)):
                nursery.start_soon(send, n)
    assert decided[-1:] == repeated
    assert len(decided) < len(scopes)


async def stage_behind_a_held_write(tap, nursery, accounts, **first):
    tap.hold()
    writing = await start(nursery, accounts.send, "a", Deposit(1), **first)
    await tap.wait_until_holding()
    staged = await start(nursery, accounts.send, "a", Deposit(10))
    await wait_all_tasks_blocked()
    return writing, staged


async def test_the_next_group_is_committed_though_the_event_loop_is_blocked(tap):
    commits, commit = threading.Semaphore(0), tap.commit

    def commit_and_count(*args):
        result = commit(*args)
        commits.release()
        return result

    async with tap.open_runtime() as runtime, trio.open_nursery() as nursery:
        accounts = await runtime.deploy(account)
        tap.commit = commit_and_count
        calls = await stage_behind_a_held_write(tap, nursery, accounts)
        tap.release()
        assert [commits.acquire(timeout=PATIENCE_SECONDS) for _ in calls] == [True, True]
    assert [call.outcome.version for call in calls] == [1, 2]


async def test_the_writer_does_not_go_on_to_what_rests_on_a_conflict(tap, deployed):
    async with deployed() as accounts:
        await accounts.send("a", Deposit(1), request_id="old")
    async with tap.open_runtime() as runtime:
        accounts = await runtime.deploy(account)
        async with trio.open_nursery() as nursery:
            retry, new = await stage_behind_a_held_write(tap, nursery, accounts, request_id="old")
            tap.release()
        assert (retry.outcome.duplicate, new.outcome.version) == (True, 2)
    async with deployed() as accounts:
        assert await accounts.read("a") == Account(11)


async def test_messages_that_were_staged_apart_can_be_withdrawn_after_a_rewind(tap, deployed):
    decided = []

    def decide_and_cancel(state: Account, command: Deposit, ctx: wow.Context):
        if command in decided:
            calls[-1].scope.cancel()
        decided.append(command)
        return [Deposited(command.cents)]

    async with deployed() as accounts:
        await accounts.send("a", Deposit(1), request_id="old")
    async with tap.open_runtime() as runtime, trio.open_nursery() as nursery:
        accounts = await runtime.deploy(define(decide=decide_and_cancel))
        calls = [*await stage_behind_a_held_write(tap, nursery, accounts, request_id="old")]
        for cents in 20, 30:
            calls.append(await start(nursery, accounts.send, "a", Deposit(cents)))
            await wait_all_tasks_blocked()
        tap.release()
    assert [call.outcome.version for call in calls[:-1]] == [1, 2, 3]
    assert calls[-1].outcome == "cancelled"


async def test_a_fault_in_answering_one_group_leaves_no_sender_of_the_next_waiting(
    tap, monkeypatch
):
    def fail(lane, letters, now):
        monkeypatch.undo()
        raise ZeroDivisionError

    async with trio.open_nursery() as outside:
        with pytest.raises(ExceptionGroup) as caught:
            async with tap.open_runtime() as runtime:
                accounts = await runtime.deploy(account)
                calls = await stage_behind_a_held_write(tap, outside, accounts)
                monkeypatch.setattr(Lane, "settle", fail)
                tap.release()
                await trio.sleep_forever()
    assert caught.group_contains(ZeroDivisionError)
    assert [call.outcome.version for call in calls] == [1, 2]
