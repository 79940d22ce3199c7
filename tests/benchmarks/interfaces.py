"""Time the ways in other than a Trio handle: `python -m tests.benchmarks.interfaces [CASE ...]`.

Each case gives a figure for each of its rows, and checks what it was answered.
"""

import argparse
import asyncio
import json
import multiprocessing
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from statistics import median

import trio

import wow
from docs.tutorials.order import ORDER, Charge, Charged, Closed, Email, Emailed, Pay, Place
from wow_testing import Rehearsal, given

from . import commands
from .commands import ACCOUNT, Account, Deposit, Deposited, fill, random_requests
from .harness import ALL_STORES, measure, parse_arguments, run_python, timed_callers
from .wide import Catalogue, create_all, deployed, holder

INDEXED = wow.Aggregate(
    "account",
    initial=Account(),
    decide=commands.decide,
    evolve=commands.evolve,
    indexes={"balance": lambda account: account.balance},
)
WATCHED, WATCHED_DEPOSITS = [(f"watched-{n}", None) for n in range(100)], 50


class Figures(dict):
    @contextmanager
    def rate(self, row, count):
        start = time.perf_counter()
        yield
        self[row] = f"{count / (time.perf_counter() - start):,.0f}/s"

    def duration(self, row, seconds):
        self[row] = f"{seconds * 1000:,.0f} ms"


def aio(location):
    figures, balances = Figures(), Counter()

    async def in_tasks(row, tasks, requests, call):
        async def caller(remaining):
            for id, key in remaining:
                await call(id, key)

        with figures.rate(row, len(requests)):
            await asyncio.gather(*map(caller, [iter(requests)] * tasks))

    def to_deposit(count):
        requests = random_requests(count, 1000)
        balances.update(id for id, _ in requests)
        return requests

    async def deposit_and_read(runtime, accounts):
        def send(id, key):
            return accounts.send(id, Deposit(1), request_id=key)

        async def read(id, _):
            assert (await accounts.read(id)).balance == balances[id]

        await in_tasks("send, 256 callers", 256, to_deposit(20_000), send)
        await in_tasks("send, one caller", 1, to_deposit(1000), send)
        requests = to_deposit(5000)
        with figures.rate("a pipeline", len(requests)):
            await fill(accounts, requests)
        requests = to_deposit(20_000)
        with figures.rate("a pipeline, by from_trio", len(requests)):
            await wow.aio.from_trio(runtime, fill)(accounts, requests)
        await in_tasks("read, 256 callers", 256, requests, read)
        await in_tasks("read, one caller", 1, requests[:3000], read)

    async def follow(accounts):
        consumed, handled = Counter(), Counter()

        async def handle(record):
            handled[record.id] += record.event.cents

        with figures.rate("consume", balances.total()):
            async with accounts.consume("batches") as batches:
                while consumed.total() < balances.total():
                    batch = await anext(batches)
                    consumed.update(record.id for record in batch)
                    await batch.ack()
        with figures.rate("subscribe", balances.total()):
            await accounts.consumers.subscribe("handler", handle)
            await accounts.consumers.wait_for("handler")
        assert consumed == handled == balances

    async def place_orders(runtime):
        async def charge(operation, key):
            return Charged(approved=True)

        async def email(operation, key):
            return Emailed(surely=True)

        async def place(id, key):
            await orders.create(id, Place(1), request_id=key)
            await orders.send(id, Pay("card"))
            async for state in orders.watch(id):
                if state == Closed("paid"):
                    return

        orders = await runtime.deploy(ORDER, operations={Charge: charge, Email: email})
        requests = [(key, key) for _, key in random_requests(1500, 1)]
        await in_tasks("orders, each watched until paid", 256, requests, place)

    async def main():
        async with wow.aio.open_runtime(location) as runtime:
            accounts = await runtime.deploy(ACCOUNT)
            await deposit_and_read(runtime, accounts)
            await follow(accounts)
            await place_orders(runtime)

    asyncio.run(main())
    return figures


async def query_client(location):
    """The client has a process of its own. Accounts are warm unless the row says otherwise."""
    warm, cold = random_requests(20_000, 1000), [(f"cold-{n}", "opening") for n in range(10_000)]
    async with deployed(location, INDEXED) as accounts:
        await fill(accounts, [*cold, *(("long", str(n)) for n in range(20_000))])
    async with wow.open_runtime(location) as runtime:
        accounts, catalogues = [await runtime.deploy(it) for it in (INDEXED, holder(Catalogue))]
        await fill(accounts, warm)
        await create_all(catalogues, [Catalogue({f"sku-{n:06}": n for n in range(5600)})])

        async def deposit_when_watched():
            while not server.statistics().requests:  # noqa: ASYNC110
                await trio.sleep(0.01)
            for _ in range(WATCHED_DEPOSITS):
                await timed_callers(100, WATCHED, lambda id, _: accounts.send(id, Deposit(1)))

        async with (
            wow.query.open_server([accounts, catalogues], port=0) as server,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(deposit_when_watched)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                asking = pool.submit(trio.run, ask, server.port, warm, cold)
                return await trio.to_thread.run_sync(asking.result)


async def ask(port, warm, cold):
    figures, balances = Figures(), Counter(id for id, _ in warm + cold)
    catalogue = {f"sku-{n:06}": n for n in range(5600)}

    async def watch(id, _):
        async with client.watch("account", id) as values:
            async for it in values:
                if it.value == {"balance": WATCHED_DEPOSITS}:
                    return

    async def get(id, _):
        assert (await client.get("account", id)).value == {"balance": balances[id]}

    async def get_typed(id, _):
        assert (await client.get("account", id, as_type=Account)).value.balance == balances[id]

    async def get_large(id, _):
        assert (await client.get("holder", "account-0")).value == {"prices": catalogue}

    async with wow.query.open_client(port=port) as client:
        with figures.rate("deposits, under 100 watches", 100 * WATCHED_DEPOSITS):
            await timed_callers(100, WATCHED, watch)
        for row, callers, requests, call in [
            ("get, one caller", 1, warm[:3000], get),
            ("get, 256 callers", 256, warm, get),
            ("get as a type, 256 callers", 256, warm, get_typed),
            ("get cold ids, 256 callers", 256, cold, get),
            ("get 100 kB, 4 callers", 4, warm[:200], get_large),
        ]:
            with figures.rate(row, len(requests)):
                await timed_callers(callers, requests, call)
        with figures.rate("get_many, ids", 50 * len(ids := list(dict(warm)))):
            for _ in range(50):
                found = await client.get_many("account", ids)
                assert sum(it.value["balance"] for it in found.values()) == len(warm)
        with figures.rate("history, events", 20_000):
            assert len(await client.history("account", "long", as_type=Deposited)) == 20_000
        for limit, pages in (10, 300), (1000, 10):
            with figures.rate(f"query, matches in pages of {limit:,}", limit * pages):
                after, found = None, set()
                for _ in range(pages):
                    page = await client.query("account", "balance", limit=limit, after=after)
                    after = page.next
                    found.update(it.id for it in page.matches)
            assert len(found) == limit * pages
    return figures


async def cli(location):
    """Whole commands, start-up included: on one event, then on 200,000 in 50,001 aggregates."""
    figures = Figures()

    def run(row, command, *arguments):
        seconds, printed = run_python("-m", "wow", command, location, *arguments)
        figures.duration(row, seconds)
        return printed.splitlines()

    async with deployed(location, ACCOUNT) as accounts:
        await accounts.send("long", Deposit(1))
    for _ in range(2):  # The first compiles it.
        assert "account" in run("programs, small", "programs")[1]
    async with deployed(location, ACCOUNT) as accounts:
        await fill(accounts, [("long", f"r-{n}") for n in range(49_999)])
        await fill(accounts, [(f"account-{n % 50_000}", f"r-{n}") for n in range(150_000)])
    size = json.loads(*run("programs", "programs", "--json"))
    assert (size["ids"], size["events"]) == (50_001, 200_000)
    assert "50,000" in run("show", "show", "account", "long")[2]
    for command, *arguments, count in ("ids", 50_001), ("history", "long", 50_000):
        for row, options, lines in [
            ("a table of 100", [], 101),
            ("a table of 10,000", ["--limit", 10_000], 10_001),
            ("all as JSON", ["--json"], count),
        ]:
            assert len(run(f"{command}, {row}", command, "account", *arguments, *options)) == lines
    assert not run("check", "check", f"{commands.__name__}:ACCOUNT")
    assert run("verify", "verify") == ["The store is intact."]
    if not str(location).startswith("postgresql:"):
        assert run("backup", "backup", "copy") == ["Backed up to copy."]
    assert run("sweep", "sweep") == ["Swept."]
    assert run("compact", "compact") == ["Compacted."]
    return figures


def start_up(directory):
    figures = Figures()
    opening = "async def main():\n async with wow.open_runtime('memory:'): pass\ntrio.run(main)"
    for row, *arguments in [
        ("python alone", "-c", "pass"),
        ("import trio", "-c", "import trio"),
        ("import wow", "-c", "import wow"),
        ("import the test kit", "-c", "from wow_testing import given"),
        ("import wow, and open a runtime", "-c", f"import trio, wow\n{opening}"),
        ("wow --help", "-m", "wow", "--help"),
    ]:
        figures.duration(row, median(run_python(*arguments)[0] for _ in range(7)))
    return figures


def kit(directory):
    figures = Figures()
    for past, cases in (1, 3000), (10_000, 10):
        with figures.rate(f"given, cases with a past of {past:,}", cases):
            for _ in range(cases):
                case = given(ACCOUNT, *[Deposited(1)] * past).when(Deposit(1))
                case.then(Deposited(1)).then_state(Account(past + 1))
    for orders, rehearsals in (1, 500), (3000, 1):
        with figures.rate(f"orders, {orders:,} to a rehearsal", orders * rehearsals):
            for _ in range(rehearsals):
                rehearse_orders(orders)
    account = Rehearsal(ACCOUNT).subject(ACCOUNT, "long")
    with figures.rate("rehearsed commands, to one aggregate", 20_000):
        for number in range(20_000):
            account.send(Deposit(1), request_id=str(number))
    assert account.state == Account(20_000)
    return figures


def rehearse_orders(count):
    rehearsal = Rehearsal(ORDER)
    orders = [rehearsal.create(ORDER, f"order-{n}", Place(1)) for n in range(count)]
    for order in orders:
        order.send(Pay("card"))
    rehearsal.restart()
    for order in orders:
        order.answer("charge", Charged(approved=True))
        order.answer("email", Emailed(surely=True))
        assert order.state == Closed("paid")


ON_EACH_STORE, WITH_NO_STORE = ["aio", "query_client", "cli"], ["start_up", "kit"]


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}")
    options = parse_arguments(parser, ON_EACH_STORE + WITH_NO_STORE, ALL_STORES)
    for name in options.names:
        stores = options.store if name in ON_EACH_STORE else [None]
        columns = [measure(("interfaces", name, {}), it, options.directory) for it in stores]
        print(f"{name:42}" + "".join(f"{store or '':>12}" for store in stores))
        for row in columns[0]:
            print(f"  {row:40}" + "".join(f"{it.get(row, ''):>12}" for it in columns), flush=True)


if __name__ == "__main__":
    main()
