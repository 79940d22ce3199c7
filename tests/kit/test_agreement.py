"""The same script, played in a rehearsal and on a runtime, must give the same results."""

import tempfile
from contextlib import AsyncExitStack, suppress

import attrs
import trio
import trio.testing
from bank import account
from hypothesis import example, given, settings
from hypothesis import strategies as st
from shop import ORDER, Charge, Email, Pay, Place, Report

import wow
from wow_testing import Rehearsal, settle

IDS = ["a", "b"]
PLACES = [(ORDER, "a"), (ORDER, "b"), (account, "till")]
ids, requests = st.sampled_from(IDS), st.sampled_from([None, "r1", "r2"])
reports = st.sampled_from(["charged", "charged", "charged", "sent", "garbled", None])
answers = st.tuples(st.just("answer"), ids, reports)
actions = st.one_of(
    st.tuples(st.just("create"), ids, st.sampled_from([5, -5]), requests),
    st.tuples(st.just("pay"), ids, requests),
    answers,
    answers.map(tuple),  # twice as likely
    st.tuples(st.just("advance"), st.sampled_from([1, 900])),
    st.just(("restart",)),
    st.tuples(st.sampled_from(["resume", "discard"]), st.sampled_from(PLACES)),
)


def comparable(inspection):
    """Without the keys, which are random, and the traceback, which passes through other frames."""
    work = {key: attrs.evolve(it, idempotency_key="") for key, it in inspection.work.items()}
    suspension = inspection.suspension and attrs.evolve(inspection.suspension, traceback="")
    return attrs.evolve(inspection, work=work, suspension=suspension)


class BothWays:
    def __init__(self, path):
        self.path, self.stack = path, AsyncExitStack()
        self.rehearsal = Rehearsal(ORDER, account, allow_suspension=True)
        self.running = {}

    async def open(self):
        self.runtime = await self.stack.enter_async_context(wow.open_runtime(self.path, drain=0))
        runner = wow.Runner(self.run, time_limit=1e9)
        self.orders = await self.runtime.deploy(ORDER, operations={Charge: runner, Email: runner})
        self.handles = {ORDER: self.orders, account: await self.runtime.deploy(account)}

    async def run(self, operation, key):
        self.running[key], results = trio.open_memory_channel(1)
        if (what := await results.receive()) is None:
            raise OSError("down")
        return Report(what)

    async def agree(self, real, rehearsed):
        outcomes = []
        for call in (real, rehearsed):
            try:
                result = call()
                outcomes.append(await result if call is real else result)
            except wow.WowError as error:
                outcomes.append(repr(error) if isinstance(error, wow.Rejected) else type(error))
        outcomes = [comparable(it) if isinstance(it, wow.Inspection) else it for it in outcomes]
        assert outcomes[0] == outcomes[1]

    async def create(self, id, cents, request):
        await self.agree(
            lambda: self.orders.create(id, Place(cents), request_id=request),
            lambda: self.rehearsal.create(ORDER, id, Place(cents), request_id=request) and None,
        )

    async def pay(self, id, request):
        await self.agree(
            lambda: self.orders.send(id, Pay(), request_id=request),
            lambda: self.rehearsal.subject(ORDER, id).send(Pay(), request_id=request),
        )

    async def answer(self, id, what):
        order = self.rehearsal.subject(ORDER, id)
        with suppress(wow.NotFound):
            for key, status in (await self.orders.inspect(id)).work.items():
                if runner := self.running.pop(status.idempotency_key, None):
                    runner.send_nowait(what)
                    if what is None:
                        order.fail(key, OSError("down"))
                    else:
                        order.answer(key, Report(what))

    async def advance(self, seconds):
        self.rehearsal.advance(seconds)
        await trio.sleep(seconds)

    async def restart(self):
        self.rehearsal.restart()
        await self.stack.aclose()
        self.running.clear()
        await self.open()

    async def resume(self, place):
        if await self.handles[place[0]].resume(place[1]) != "not suspended":
            self.rehearsal.subject(*place).resume()

    async def discard(self, place):
        if await self.handles[place[0]].discard(place[1]) != "not suspended":
            self.rehearsal.subject(*place).discard()

    async def compare(self, program, id):
        handle, subject = self.handles[program], self.rehearsal.subject(program, id)
        await self.agree(lambda: handle.read(id), lambda: subject.state)
        await self.agree(lambda: handle.inspect(id), subject.inspect)

    async def play(self, script):
        async with self.stack:
            await self.open()
            for action, *arguments in script:
                await getattr(self, action)(*arguments)
                await settle(self.runtime)
                for place in PLACES:
                    await self.compare(*place)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([5, 0, -5]), st.lists(actions, min_size=8, max_size=25))
@example(0, [("answer", "a", "charged"), ("resume", PLACES[2]), ("discard", PLACES[2])])
@example(5, [("answer", "a", "charged"), ("answer", "a", "garbled"), ("discard", PLACES[0])])
@example(5, [("answer", "a", "charged"), ("restart",)])
def test_a_rehearsal_and_a_runtime_agree_after_every_action(cents, script):
    script = [("create", "a", cents, None), ("pay", "a", None), *script]
    with tempfile.TemporaryDirectory() as directory:
        clock = trio.testing.MockClock(autojump_threshold=0)
        trio.run(BothWays(f"{directory}/wow.db").play, script, clock=clock)
