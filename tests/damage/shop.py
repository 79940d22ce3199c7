"""A workload that stores one of everything, and an audit of a store against what was answered.

An id's n-th payment is always of n cents, so a count of payments says all that the id must hold.
"""

import multiprocessing
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import attrs
import trio
import trio.testing

import wow
from wow._stores.journal import JournalStore
from wow._stores.sqlite import SQLiteStore

STORES = "sqlite", "journal"
CLOSING_TIME = datetime(2100, 1, 1, tzinfo=UTC)
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["wow", "trio.testing", "filelock", "wow._stores.journal"])


@attrs.frozen
class Takings:
    payments: int = 0
    cents: int = 0
    closed: bool = False


@attrs.frozen
class Paid:
    cents: int


@attrs.frozen
class Closed:
    pass


def evolve(state: Takings, event: Paid | Closed) -> Takings:
    if isinstance(event, Closed):
        return attrs.evolve(state, closed=True)
    return Takings(state.payments + 1, state.cents + event.cents)


def work(state: Takings) -> dict[str, wow.Work]:
    if state.closed or not state.payments:
        return {}
    return {"close": wow.Timer(CLOSING_TIME + timedelta(seconds=state.payments), Closed())}


def decide(state: Takings, payment: Paid, ctx: wow.Context) -> list[Paid | Closed]:
    return [payment]


def close_till(state: Takings, report: Closed, ctx: wow.Context) -> list[Paid | Closed]:
    return [report]


def open_tab(payment: Paid, ctx: wow.Context) -> Takings:
    return evolve(Takings(), payment)


def pay_tab(state: Takings, payment: Paid, ctx: wow.Context) -> Takings:
    return evolve(state, payment)


def close_tab(state: Takings, report: Closed, ctx: wow.Context) -> Takings:
    return evolve(state, report)


SHARED = {
    "work": work,
    "indexes": {"cents": lambda it: it.cents, "open": lambda it: int(not it.closed)},
}
TILL = wow.Aggregate(
    "till", initial=Takings(), decide=decide, evolve=evolve, react=close_till, **SHARED
)
TAB = wow.Entity("tab", init=open_tab, update=pay_tab, react=close_tab, **SHARED)


def takings(payments, closed=False):
    return Takings(payments, payments * (payments + 1) // 2, closed)


@attrs.frozen
class Site:
    """A store, alone in its directory. A small one fills its indexes and segments at once."""

    kind: str
    directory: Path
    small: bool = False

    @property
    def path(self):
        return self.directory / ("shop.db" if self.kind == "sqlite" else "")

    @property
    def mark(self):
        return self.directory / ("shop.db-mark" if self.kind == "sqlite" else "mark")

    def open_runtime(self):
        location = self.path if self.kind == "sqlite" else f"journal:{self.path}"
        if not self.small:
            return wow.open_runtime(location)
        store = SQLiteStore if self.kind == "sqlite" else partial(JournalStore, segment_bytes=8192)
        with patch("wow._open.store_opener", return_value=partial(store, self.path, tail_limit=8)):
            return wow.open_runtime(location)

    def files(self):
        return {path.name: path.read_bytes() for path in sorted(self.directory.iterdir())}

    def replace_files(self, files):
        self.directory.mkdir(exist_ok=True)
        for path in self.directory.iterdir():
            path.unlink()
        for name, content in files.items():
            (self.directory / name).write_bytes(content)


class Tally:
    """Counts for each id, in memory that outlives a killed process. Even ids are tills."""

    def __init__(self, ids):
        self.ids = range(ids)
        self.sent, self.answered, self.offered, self.acked = (
            PROCESSES.RawArray("q", ids) for _ in range(4)
        )


@attrs.frozen
class Shop:
    tills: wow.Aggregates
    tabs: wow.Entities
    tally: Tally

    @classmethod
    async def deploy(cls, runtime, tally):
        return cls(await runtime.deploy(TILL), await runtime.deploy(TAB), tally)

    def handle(self, id):
        return self.tabs if id % 2 else self.tills

    async def send(self, id, number):
        call = self.tabs.create if id % 2 and number == 1 else self.handle(id).send
        return await call(str(id), Paid(number), request_id=f"payment {number}")

    async def pay(self, id):
        """Make the next payment, which after a crash is a retry of the one that was in doubt."""
        number = self.tally.sent[id] = self.tally.answered[id] + 1
        await self.send(id, number)
        self.tally.answered[id] = number

    async def keep_paying(self, id):
        while True:
            await self.pay(id)

    async def consume(self, *, forever):
        offered, acked = self.tally.offered, self.tally.acked
        async with self.tills.consume("books") as batches:
            async for batch in batches:
                versions = {int(record.id): record.version for record in batch}
                for id, version in versions.items():
                    offered[id] = max(offered[id], version)
                await batch.ack()
                for id, version in versions.items():
                    acked[id] = version
                if not forever:
                    return

    async def trade(self):
        """Load the store from every id, and with a consumer, until something fails."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(self.consume, forever=True))
            for id in self.tally.ids:
                nursery.start_soon(self.keep_paying, id)


class TimerMissed(AssertionError):
    pass


def audit(site, tally):
    """Assert that the store holds all that was answered, and only what was sent. It is changed.

    Returns how many payments it holds.
    """
    clock = trio.testing.MockClock(autojump_threshold=0)
    return trio.run(_audit, site, tally, clock, clock=clock)


async def _audit(site, tally, clock):
    async with site.open_runtime() as runtime:
        shop = await Shop.deploy(runtime, tally)
        counts = {id: await shop.handle(id).version(str(id)) for id in tally.ids}
        for id, count in counts.items():
            assert tally.answered[id] <= count <= tally.sent[id], f"id {id} has {count} payments"
        counts = {id: count for id, count in counts.items() if count}
        for id, count in counts.items():
            await _audit_id(shop, id, count)
        for handle in shop.tills, shop.tabs:
            held = {str(id): takings(n) for id, n in counts.items() if shop.handle(id) is handle}
            assert await handle.ids() == sorted(held), "ids"
            page = await handle.query("cents", limit=1000)
            by_cents = sorted(held, key=lambda id: (held[id].cents, id))
            assert [match.id for match in page.matches] == by_cents, "index"
            assert await handle.sum("cents") == sum(it.cents for it in held.values()), "sum"
        await _audit_cursor(shop, counts)
        await trio.sleep(120)  # so that every id is passivated, and only the store can wake it
        clock.jump(timedelta(days=200 * 365).total_seconds())
        await trio.sleep(1)
        if await shop.tills.sum("open") or await shop.tabs.sum("open"):
            raise TimerMissed("a timer did not fire")
        for id, count in counts.items():
            assert await shop.handle(id).read(str(id)) == takings(count, closed=True), "last state"
        return sum(counts.values())


async def _audit_id(shop, id, count):
    handle = shop.handle(id)
    for number in {*range(1, count, 1 + count // 8), count}:
        answer = await shop.send(id, number)
        assert answer is None or (answer.duplicate, answer.version) == (True, number), "receipt"
    assert await handle.read(str(id)) == takings(count), "state"
    if handle is shop.tills:
        events = []
        while page := await handle.history(str(id), after=len(events)):
            events += [record.event for record in page]
        assert events == [Paid(n) for n in range(1, count + 1)], "history"


async def _audit_cursor(shop, counts):
    unread = {id: [] for id in counts if shop.handle(id) is shop.tills}
    with trio.move_on_after(1):
        async with shop.tills.consume("books") as batches:
            async for batch in batches:
                for record in batch:
                    unread[int(record.id)].append(record.event.cents)
    for id, numbers in unread.items():
        read = counts[id] - len(numbers)
        assert shop.tally.acked[id] <= read <= shop.tally.offered[id], "cursor"
        assert numbers == list(range(read + 1, counts[id] + 1)), "log"
