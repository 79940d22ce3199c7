"""Whatever happens, the answers are those of a dictionary that takes the commands one by one."""

import attrs
import pytest
import trio
from bank import (
    Deposit,
    DepositEach,
    Divide,
    Withdraw,
    account,
    decide,
    evolve,
    slow_account,
    start,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

import wow

COMMANDS = [Deposit(3), Withdraw(2), Withdraw(5), DepositEach((1, 1)), DepositEach(()), Divide(0)]


@attrs.frozen
class Send:
    id: str
    request: int | None
    command: object
    expected_version: int | None = None
    cancel_after: int | None = None  # turns of the scheduler
    then_wait: int = 0


@st.composite
def sends(draw):
    request = draw(st.none() | st.integers(0, 11))
    reuses = request is None or draw(st.integers(0, 7)) == 7
    return Send(
        draw(st.sampled_from("aaab")),
        request,
        draw(st.sampled_from(COMMANDS)) if reuses else COMMANDS[request % len(COMMANDS)],
        draw(st.sampled_from([None, None, None, None, 0, 2])),
        draw(st.sampled_from([None, None, None, 0, 1, 2, 4])),
        draw(st.sampled_from([0, 0, 1, 3])),
    )


interludes = st.sampled_from(["nothing", "many requests", "many requests", "idle"])
rounds = st.tuples(interludes, st.lists(sends(), min_size=3, max_size=12))
crashes_after = st.none() | st.integers(0, 8)
lives = st.lists(
    st.tuples(st.lists(rounds, min_size=1, max_size=4), crashes_after), min_size=1, max_size=3
)
options = st.fixed_dictionaries(
    {
        "capacity": st.sampled_from([100, 1]),
        "cache_count": st.sampled_from([100, 0]),
        "max_batch": st.sampled_from([32, 1]),
        "snapshot_every": st.sampled_from([100, 2]),
    }
)


class Model:
    def __init__(self):
        self.events = {"a": [], "b": []}
        self.receipts = {}

    def state(self, id):
        state = account.initial
        for event in self.events[id]:
            state = evolve(state, event)
        return state

    def answer(self, send):
        if (send.id, send.request) in self.receipts:
            command, first = self.receipts[send.id, send.request]
            if command != send.command:
                return wow.RequestReusedError
            if isinstance(first, wow.Committed):
                return wow.Committed(first.version, first.events, duplicate=True)
            return first
        stored = self.events[send.id]
        if send.expected_version not in (None, len(stored)):
            return wow.VersionConflict
        try:
            events = decide(self.state(send.id), send.command, None)
        except ZeroDivisionError:
            return wow.DefectError
        except wow.Rejected as rejection:
            answer = comparable(rejection)
        else:
            stored += events
            answer = wow.Committed(len(stored), tuple(events))
        if send.request is not None:
            self.receipts[send.id, send.request] = send.command, answer
        return answer


def comparable(outcome):
    if isinstance(outcome, wow.Rejected):
        return outcome.reason, dict(outcome.details)
    return type(outcome) if isinstance(outcome, Exception) else outcome


async def pass_turns(count):
    for _ in range(count):
        await trio.lowlevel.checkpoint()


async def play(location, program, options, lives):
    model, taken = Model(), []

    async def cancel(call, turns):
        await pass_turns(turns)
        call.scope.cancel()

    async def launch(nursery, send):
        call = await start(
            nursery,
            accounts.send,
            send.id,
            send.command,
            request_id=None if send.request is None else str(send.request),
            expected_version=send.expected_version,
        )
        taken.append((send, call))
        if send.cancel_after is not None:
            nursery.start_soon(cancel, call, send.cancel_after)
        await pass_turns(send.then_wait)

    async def check():
        for send, call in taken:
            if call.outcome != "cancelled" and not isinstance(call.outcome, wow.ClosedError):
                assert comparable(call.outcome) == model.answer(send)
        taken.clear()
        for id, events in model.events.items():
            if events:
                assert [record.event for record in await accounts.history(id)] == events
                assert await accounts.read(id) == model.state(id)
            else:
                with pytest.raises(wow.NotFound):
                    await accounts.read(id)

    fresh = iter(range(100, 10**6))
    for rounds, crash_after in [*lives, ([], None)]:
        with trio.CancelScope() as life:
            async with wow.open_runtime(location, **options) as runtime:
                accounts = await runtime.deploy(program)
                await check()
                for number, (interlude, sends) in enumerate(rounds, 1):
                    if interlude == "idle" and isinstance(trio.lowlevel.current_clock(), MockClock):
                        await trio.sleep(60)
                    async with trio.open_nursery() as nursery:
                        for _ in range(40 if interlude == "many requests" else 0):
                            await launch(nursery, Send("a", next(fresh), DepositEach(())))
                    async with trio.open_nursery() as nursery:
                        for send in sends:
                            await launch(nursery, send)
                        if crash_after is not None and number == len(rounds):
                            await pass_turns(crash_after)
                            life.cancel()
                    await check()
                    assert runtime.statistics().in_flight == 0


@pytest.mark.parametrize("mock", [True, False], ids=["mock clock", "real clock"])
@pytest.mark.parametrize("program", [account, slow_account], ids=["sync", "async"])
@settings(
    max_examples=20,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(options=options, lives=lives)
def test_retries_cancellations_passivations_and_crashes_match_the_model(
    new_location, program, mock, options, lives
):
    clock = MockClock(autojump_threshold=0) if mock else None
    trio.run(play, new_location(), program, options, lives, clock=clock)
