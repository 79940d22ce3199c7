"""Rates on a throwaway PostgreSQL that syncs every commit: python -m tests.benchmarks.scaling"""

import argparse
import itertools
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import trio

import wow
from wow._stores.locations import store_opener
from wow._stores.protocol import Change, Receipt

from ..throwaway_postgres import running_postgres
from . import commands, peer_eventsourcing

AGGREGATES, CALLERS = 1000, 256
THREAD_COUNTS = 1, 2, 4, 8, 16


def peer(port, schema, threads, count=2000):
    """Each thread has aggregates of its own, so that none conflicts with another."""
    settings = {
        "PERSISTENCE_MODULE": "eventsourcing.postgres",
        "POSTGRES_DBNAME": "postgres",
        "POSTGRES_HOST": "127.0.0.1",
        "POSTGRES_PORT": str(port),
        "POSTGRES_USER": "wow",
        "POSTGRES_PASSWORD": "unused",
        "POSTGRES_SCHEMA": schema,
        "POSTGRES_POOL_SIZE": str(threads),
        "AGGREGATE_CACHE_MAXSIZE": "0",
        "AGGREGATE_CACHE_FASTFORWARD": "n",
        "DEEPCOPY_FROM_AGGREGATE_CACHE": "n",
    }
    bank = peer_eventsourcing.Bank(env=settings)
    ids = peer_eventsourcing.open_accounts(bank, AGGREGATES)
    shares = [random.choices(ids[n::threads], k=count // threads) for n in range(threads)]
    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(partial(peer_eventsourcing.deposit_all, bank, per_save=1), shares))
    elapsed, done = time.perf_counter() - start, sum(map(len, shares))
    assert bank.recorder.max_notification_id() == AGGREGATES + done
    bank.close()
    return done / elapsed


async def node(url, nodes, barrier, whose, callers, count):
    """Deposit into ids whose lanes are "here", "elsewhere" or "anywhere", and give the times."""
    together = partial(trio.to_thread.run_sync, barrier.wait)
    async with wow.open_runtime(url) as runtime:
        accounts = await runtime.deploy(commands.ACCOUNT)
        deployment = accounts._deployment
        epochs = deployment.kernel.cluster.partitions[deployment.number].epochs
        await together()
        while len(epochs) != deployment.kernel.options.partitions // nodes:  # noqa: ASYNC110
            await trio.sleep(0.01)
        await together()
        everyone = [(f"account-{n}", "opening") for n in range(AGGREGATES)]
        await commands.fill(accounts, [it for it in everyone if deployment.owns(it[0])])
        requests = [
            (id, request_id)
            for id, request_id in commands.random_requests(3 * count + 100, AGGREGATES)
            if whose in ("anywhere", "here" if deployment.owns(id) else "elsewhere")
        ][:count]
        await together()
        start = time.monotonic()
        await commands.timed_deposits(accounts, callers, requests)
        end = time.monotonic()
        await together()
        assert await commands.total_balance(accounts, everyone) == AGGREGATES + nodes * count
        await together()
    return start, end


def bare_writer(url, barrier, groups):
    """Commit groups that were made beforehand, so that only the database does any work."""
    store, body, prefix = store_opener(url)(), b'"%b"' % (b"x" * 120), random.randbytes(4).hex()
    prepared = [
        [
            Change(
                1, f"{prefix}-{n}", 0, version, [body], {random.randbytes(32): Receipt(b"0", 1e9)}
            )
            for n in range(CALLERS)
        ]
        for version in range(1, groups + 1)
    ]
    barrier.wait()
    start = time.monotonic()
    for group in prepared:
        assert not store.commit(group, 0).conflicts
    end = time.monotonic()
    store.close()
    return start, end


def in_processes(count, function):
    with ProcessPoolExecutor(count, max_tasks_per_child=1) as pool:
        return [future.result() for future in [pool.submit(function) for _ in range(count)]]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.scaling")
    parser.add_argument("--runs", type=int, default=3)
    runs = range(parser.parse_args().runs)
    schemas = (f"run_{number}" for number in itertools.count())

    with multiprocessing.Manager() as shared, running_postgres() as server:

        def rate(processes, each, function):
            starts, ends = zip(*in_processes(processes, function), strict=True)
            return processes * each / (max(ends) - min(starts))

        def nodes_rate(nodes, whose, callers, count):
            url, barrier = server.url(next(schemas)), shared.Barrier(nodes)
            run = partial(trio.run, node, url, nodes, barrier, whose, callers, count)
            return rate(nodes, count, run)

        def bare_rate(writers, groups=100):
            run = partial(bare_writer, server.url(next(schemas)), shared.Barrier(writers), groups)
            return rate(writers, groups * CALLERS, run)

        def peer_rate(threads):
            server.execute(f"CREATE SCHEMA {(schema := next(schemas))}")
            return in_processes(1, partial(peer, server.port, schema, threads))[0]

        def report(what, figures, unit="/s", digits=0):
            print(f"{what:62}{statistics.median(figures):>9,.{digits}f}{unit}", flush=True)

        by_threads = {threads: peer_rate(threads) for threads in THREAD_COUNTS}
        for threads, figure in by_threads.items():
            report(f"eventsourcing, {threads} threads", [figure])
        best = max(by_threads, key=by_threads.get)
        pairs = [(nodes_rate(1, "here", CALLERS, 50_000), peer_rate(best)) for _ in runs]
        report(f"one node, {CALLERS} callers", [ours for ours, _ in pairs])
        report(f"  to eventsourcing with {best} threads", [a / b for a, b in pairs], "x", 1)
        for whose in "here", "anywhere", "elsewhere":
            figures = [nodes_rate(2, whose, CALLERS, 15_000) for _ in runs]
            report(f"two nodes, {CALLERS} callers each, lanes {whose}", figures)
        for whose in "here", "elsewhere":
            figures = [2000 / nodes_rate(2, whose, 1, 500) for _ in runs]
            report(f"two nodes, one caller each, lanes {whose}: a command takes", figures, " ms", 2)
        for writers in 1, 2, 4:
            report(f"the store alone, {writers} writers", [bare_rate(writers) for _ in runs])


if __name__ == "__main__":
    main()
