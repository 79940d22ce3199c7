"""Time the features that have no peer: `python -m tests.benchmarks.wide [CASE ...]`."""

import json
import sqlite3
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import asynccontextmanager, closing, suppress
from datetime import UTC, datetime
from decimal import Decimal

import attrs
import trio
import trio.testing

import wow

from . import commands
from .commands import ACCOUNT, Account, Deposit, Withdraw, fill, random_requests
from .harness import ALL_STORES, run_cases, run_python, timed_callers

COUNT = 30_000


@attrs.frozen
class Line:
    sku: str
    price: Decimal


@attrs.frozen
class Invoiced:
    lines: tuple[Line, ...]
    due: datetime


@attrs.frozen
class Catalogue:
    prices: Mapping[str, int]


def holder(kind, **options):
    """An entity whose state is the last thing that it was given."""

    def init(flags: kind, ctx: wow.Context):
        return flags

    def update(state: kind, message: kind, ctx: wow.Context):
        return message

    return wow.Entity("holder", init=init, update=update, **options)


@asynccontextmanager
async def deployed(location, program):
    async with wow.open_runtime(location) as runtime:
        yield await runtime.deploy(program)


async def create_all(handle, states):
    async with handle.open_pipeline() as pipeline:
        for number, state in enumerate(states):
            await pipeline.create(f"account-{number}", state)


async def deposits(location, requests, program=ACCOUNT):
    async with deployed(location, program) as accounts:
        return await commands.timed_deposits(accounts, 256, requests)


async def checked_deposits(location, requests, program=ACCOUNT, *, earlier=0):
    rate = await deposits(location, requests, program)
    assert await total_version(location, program, requests) == earlier + len(requests)
    return rate


async def total_version(location, program, requests):
    """As stored: it is read by a runtime of its own."""
    versions = []

    async def read(id, _):
        versions.append(await handle.version(id))

    async with deployed(location, program) as handle:
        await timed_callers(256, dict(requests).items(), read)
    return sum(versions)


async def new_ids(location):
    return await checked_deposits(location, [(key, key) for _, key in random_requests(COUNT, 1)])


async def cold_ids(location):
    await deposits(location, [(f"account-{n}", "opening") for n in range(COUNT)])
    requests = [(f"account-{n * 7919 % COUNT}", "again") for n in range(COUNT)]
    return await checked_deposits(location, requests, earlier=COUNT)


async def async_decide(location):
    async def decide(account: Account, command: Deposit, ctx: wow.Context):
        return commands.decide(account, command, ctx)

    program = wow.Aggregate("account", initial=Account(), decide=decide, evolve=commands.evolve)
    return await checked_deposits(location, random_requests(COUNT, 1000), program)


async def rejections(location):
    async def overdraw(id, key):
        with suppress(wow.Rejected):
            await accounts.send(id, Withdraw(1), request_id=key)
            raise AssertionError("it was not rejected")

    async with deployed(location, ACCOUNT) as accounts:
        return await timed_callers(256, random_requests(COUNT, 1000), overdraw)


async def old_retries(location):
    async def retry(id, key):
        assert (await accounts.send(id, Deposit(1), request_id=key)).duplicate

    await deposits(location, requests := random_requests(COUNT, 1000))
    async with deployed(location, ACCOUNT) as accounts:
        return await timed_callers(256, requests, retry)


async def pipeline(location):
    requests = random_requests(3 * COUNT, 1000)
    async with deployed(location, ACCOUNT) as accounts:
        start = time.perf_counter()
        await fill(accounts, requests)
        elapsed = time.perf_counter() - start
    assert await total_version(location, ACCOUNT, requests) == len(requests)
    return len(requests) / elapsed


async def nested_events(location):
    def decide(total: Decimal, command: Invoiced, ctx: wow.Context):
        return [command]

    def evolve(total: Decimal, event: Invoiced):
        return total + sum(line.price for line in event.lines)

    program = wow.Aggregate("customer", initial=Decimal(0), decide=decide, evolve=evolve)
    invoice = Invoiced(
        tuple(Line(f"sku-{n}", Decimal("9.95")) for n in range(3)), datetime.now(UTC)
    )
    requests = random_requests(COUNT, 1000)
    async with deployed(location, program) as customers:
        rate = await timed_callers(
            256, requests, lambda id, key: customers.send(id, invoice, request_id=key)
        )
        totals = [await customers.read(id) for id in dict(requests)]
    assert sum(totals) == COUNT * Decimal("29.85")
    return rate


async def entity_updates(location):
    program, requests = holder(Account), random_requests(COUNT, 1000)
    async with deployed(location, program) as holders:
        await create_all(holders, [Account()] * 1000)
        rate = await timed_callers(
            256, requests, lambda id, key: holders.send(id, Account(1), request_id=key)
        )
    assert await total_version(location, program, requests) == len(dict(requests)) + COUNT
    return rate


async def states_of_100_kb(location):
    def init(size: int, ctx: wow.Context):
        return Catalogue({f"sku-{n:06}": n for n in range(size)})

    def update(state: Catalogue, sku: str, ctx: wow.Context):
        return Catalogue({**state.prices, sku: 1})

    program, requests = wow.Entity("catalogue", init=init, update=update), random_requests(600, 20)
    async with deployed(location, program) as catalogues:
        await create_all(catalogues, [5600] * 20)
        rate = await timed_callers(
            16, requests, lambda id, key: catalogues.send(id, "sku", request_id=key)
        )
    assert await total_version(location, program, requests) == len(dict(requests)) + 600
    return rate


async def timers_due_at_once(location, count=100_000):
    fired, all_fired = set(), trio.Event()

    def react(state: bool, report: None, ctx: wow.Context):
        fired.add(ctx.id)
        if len(fired) == count:
            all_fired.set()
        return True

    def work(rung):
        return {} if rung else {"alarm": wow.Timer(datetime(2026, 1, 1, tzinfo=UTC), None)}

    # Storing them on a mock clock, in 2025, leaves them all overdue on the real one.
    async def store():
        async with deployed(location, program) as alarms:
            await create_all(alarms, [False] * count)

    program = holder(bool, work=work, react=react)
    await trio.to_thread.run_sync(lambda: trio.run(store, clock=trio.testing.MockClock()))
    start = time.perf_counter()
    async with deployed(location, program):
        await all_fired.wait()
    return count / (time.perf_counter() - start)


async def timed_reads(accounts, requests):
    balances = Counter(id for id, _ in requests)

    async def read(id, _):
        assert (await accounts.read(id)).balance == balances[id]

    return await timed_callers(256, requests, read)


async def warm_reads(location):
    async with deployed(location, ACCOUNT) as accounts:
        await fill(accounts, requests := random_requests(COUNT, 1000))
        return await timed_reads(accounts, requests)


async def cold_reads(location):
    await deposits(location, requests := [(f"account-{n}", "opening") for n in range(COUNT)])
    async with deployed(location, ACCOUNT) as accounts:
        return await timed_reads(accounts, requests)


async def query_matches(location):
    program = holder(int, indexes={"value": lambda value: value})
    async with deployed(location, program) as holders:
        await create_all(holders, [n * 7919 % COUNT for n in range(COUNT)])
    async with deployed(location, program) as holders:
        start = time.perf_counter()
        for least in range(0, COUNT, 100):
            assert len((await holders.query("value", at_least=least)).matches) == 100
        return COUNT / (time.perf_counter() - start)


async def read_model_records(location):
    def setup(database):
        database.execute("CREATE TABLE balances (id TEXT PRIMARY KEY, cents INTEGER)")

    def apply(database, batch):
        database.conn.executemany(
            "INSERT INTO balances VALUES (?, ?) ON CONFLICT DO UPDATE SET cents = cents + 1",
            [(record.id, record.event.cents) for record in batch],
        )

    async with deployed(location, ACCOUNT) as accounts:
        await fill(accounts, random_requests(3 * COUNT, 1000))
        start = time.perf_counter()
        await accounts.consumers.read_model("balances", "balances.db", apply, setup=setup)
        await accounts.consumers.wait_for("balances")
        elapsed = time.perf_counter() - start
    with closing(sqlite3.connect("balances.db")) as database:
        assert database.execute("SELECT sum(cents) FROM balances").fetchone() == (3 * COUNT,)
    return 3 * COUNT / elapsed


async def saga_commands(location):
    mirror = wow.Aggregate(
        "mirror", initial=Account(), decide=commands.decide, evolve=commands.evolve
    )
    async with wow.open_runtime(location) as runtime:
        accounts, mirrors = await runtime.deploy(ACCOUNT), await runtime.deploy(mirror)
        await fill(accounts, requests := random_requests(COUNT, 1000))
        start = time.perf_counter()
        await accounts.consumers.saga(
            "mirror", lambda record: [wow.Command(mirror, record.id, Deposit(1))], start="beginning"
        )
        await accounts.consumers.wait_for("mirror")
        elapsed = time.perf_counter() - start
        assert await commands.total_balance(mirrors, requests) == COUNT
    return COUNT / elapsed


def events_a_second(command, location):
    run_python("-m", "wow", "--version")  # which compiles it
    seconds, printed = run_python("-m", "wow", command, location, "all.jsonl", "--json")
    counts = json.loads(printed)
    assert counts["records"] == counts["receipts"] == 5 * COUNT
    return 5 * COUNT / seconds


async def export_events(location):
    async with deployed(location, ACCOUNT) as accounts:
        await fill(accounts, random_requests(5 * COUNT, 1000))
    return events_a_second("export", location)


async def import_events(location):
    await export_events("source.db")
    return events_a_second("import", location)


CASES = [
    *(new_ids, cold_ids, async_decide, rejections, old_retries, pipeline, nested_events),
    *(entity_updates, states_of_100_kb, timers_due_at_once, warm_reads, cold_reads),
    *(query_matches, read_model_records, saga_commands, export_events, import_events),
]

if __name__ == "__main__":
    run_cases(__spec__.name, CASES, "{:,.0f}/s", ALL_STORES)
