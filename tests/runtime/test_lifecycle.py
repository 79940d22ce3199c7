import gc
import threading
import weakref
from contextlib import suppress

import attrs
import pytest
import trio
from bank import Account, Deposit, Divide, account, define, slow_account, start

import wow


@pytest.mark.parametrize("error", [None, KeyError("body")])
async def test_leaving_finishes_what_was_taken_and_refuses_the_rest(
    deployed, autojump_clock, error
):
    async def send_late():
        await trio.sleep(0.5)
        await accounts.send("b", Deposit(1))

    async with trio.open_nursery() as outside:
        with suppress(KeyError):
            async with deployed(slow_account) as accounts:
                calls = [await start(outside, accounts.send, "a", Deposit(1, 1.0)) for _ in "123"]
                late = await start(outside, send_late)
                if error:
                    raise error
    assert trio.current_time() == 3
    assert [call.outcome.version for call in calls] == [1, 2, 3]
    assert isinstance(late.outcome, wow.ClosedError)


async def test_what_outlasts_the_drain_is_withdrawn(deployed, autojump_clock):
    async with trio.open_nursery() as outside, deployed(slow_account, drain=3) as accounts:
        calls = [await start(outside, accounts.send, "a", Deposit(1, 2.0)) for _ in "123"]
    assert trio.current_time() == 3
    assert [type(call.outcome) for call in calls] == [wow.Committed, wow.Withdrawn, wow.Withdrawn]
    async with deployed() as accounts:
        assert await accounts.read("a") == Account(1)


async def test_a_drain_finishes_a_retry_that_it_has_taken(deployed, either_clock):
    command = Deposit(1)
    async with deployed() as accounts:
        await accounts.send("a", command, request_id="r")
    for _ in range(5):
        async with trio.open_nursery() as outside, deployed() as accounts:
            call = await start(outside, accounts.send, "a", command, request_id="r")
        assert isinstance(call.outcome, wow.Committed)


@pytest.mark.parametrize(
    "error", [KeyError("body"), KeyboardInterrupt(), ExceptionGroup("mine", [KeyError()])]
)
async def test_an_exception_from_the_body_comes_out_as_itself(deployed, error):
    with pytest.raises(type(error)) as caught:
        async with deployed():
            raise error
    assert caught.value is error


@pytest.mark.parametrize(
    "use",
    [
        lambda accounts: accounts.send("a", Deposit(1)),
        lambda accounts: accounts.read("a"),
        lambda accounts: accounts.read("a", version=1),
        lambda accounts: accounts.history("a"),
    ],
    ids=["send", "read", "read a version", "history"],
)
async def test_a_handle_is_closed_after_the_block(location, use):
    async with wow.open_runtime(location) as runtime:
        accounts = await runtime.deploy(account)
        await accounts.send("a", Deposit(1))
    with pytest.raises(wow.ClosedError):
        await runtime.deploy(account)
    with pytest.raises(wow.ClosedError, match="account 'a'"):
        await use(accounts)


@pytest.mark.parametrize("ending", ["return", "raise", "cancel"])
async def test_no_thread_or_task_outlives_the_block(deployed, ending):
    def tasks():
        return trio.lowlevel.current_statistics().tasks_living

    threads_before, tasks_before = set(threading.enumerate()), tasks()
    with suppress(KeyError), trio.CancelScope() as scope:
        async with deployed() as accounts:
            await accounts.send("a", Deposit(1))
            await accounts.history("a")
            assert set(threading.enumerate()) - threads_before
            if ending == "raise":
                raise KeyError
            if ending == "cancel":
                scope.cancel()
    assert set(threading.enumerate()) <= threads_before
    assert tasks() == tasks_before


async def test_a_runtime_cancelled_at_any_moment_can_be_opened_again(deployed, autojump_clock):
    async def use():
        async with deployed() as accounts:
            answers.append(await accounts.send("a", Deposit(1)))

    answers = []
    for moment in range(40):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(use)
            for _ in range(moment):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
    await use()
    assert [answer.version for answer in answers] == list(range(1, len(answers) + 1))
    assert 1 < len(answers) < 40


async def test_each_memory_store_is_new(either_clock):
    for _ in range(2):
        async with wow.open_runtime("memory:") as runtime:
            accounts = await runtime.deploy(account)
            assert (await accounts.send("a", Deposit(1))).version == 1
            assert len(await accounts.history("a")) == 1


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit])
def test_an_interruption_inside_decide_leaves_the_block_as_itself(location, interruption):
    def interrupted(state: Account, command: Deposit, ctx: wow.Context):
        assert not trio.lowlevel.currently_ki_protected()
        raise interruption

    async def main():
        async with wow.open_runtime(location) as runtime:
            accounts = await runtime.deploy(define(decide=interrupted))
            await accounts.send("a", Deposit(1))

    with pytest.raises(interruption):
        trio.run(main)


@pytest.mark.parametrize("when", ["stored", "read back for a retry"])
def test_an_interruption_as_a_rejection_is_rebuilt_hangs_nobody(when):
    armed, raised = [], []

    @attrs.frozen
    class Excuse:
        text: str = attrs.field()

        @text.validator
        def _interrupt(self, *_):
            if armed:
                raise SystemExit

    excuse = Excuse("closed")

    def refuse(state: Account, command: Deposit | Excuse, ctx: wow.Context):
        raise wow.Rejected("no", excuse=excuse)

    async def use():
        try:
            async with wow.open_runtime("memory:") as runtime:
                accounts = await runtime.deploy(define(decide=refuse))
                if when != "stored":
                    with pytest.raises(wow.Rejected):
                        await accounts.send("a", Deposit(1), request_id="r")
                armed.append(True)
                await accounts.send("a", Deposit(1), request_id="r")
        except SystemExit as error:
            raised.append(error)

    # Such a hang could not be cancelled, so the run has a thread that can be left behind.
    thread = threading.Thread(target=trio.run, args=[use], daemon=True)
    thread.start()
    thread.join(5)
    assert raised


async def test_an_error_that_is_kept_holds_no_other_callers_message(autojump_clock):
    async def divide():
        with pytest.raises(wow.DefectError) as raised:
            await accounts.send("a", Divide(0))
        kept.append(raised.value)

    async def deposit():
        messages.add(message := Deposit(1))
        await accounts.send("b", message)

    kept, messages = [], weakref.WeakSet()
    async with wow.open_runtime("memory:") as runtime:
        accounts = await runtime.deploy(account)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(divide)
            nursery.start_soon(deposit)
        await accounts.send("a", Deposit(2))
        gc.collect()
        assert kept
        assert not messages
