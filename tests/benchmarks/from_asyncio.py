"""Commands from asyncio callers beside native Trio ones: python -m tests.benchmarks.from_asyncio"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import trio

import wow

from .commands import ACCOUNT, Deposit, random_requests

AGGREGATES = 1000


async def measure(open_runtime, run_together, callers, count):
    """Commands a second, microseconds of CPU for each, and the size of the average commit."""
    requests = random_requests(count, AGGREGATES)
    remaining = iter(requests)

    async def caller():
        for id, request_id in remaining:
            await accounts.send(id, Deposit(1), request_id=request_id)

    with tempfile.TemporaryDirectory() as directory:
        async with open_runtime(Path(directory, "bank.db")) as runtime:
            accounts = await runtime.deploy(ACCOUNT)
            start, cpu_start = time.perf_counter(), time.process_time()
            await run_together(caller, callers)
            seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
            totals = runtime.statistics()
            assert sum([await accounts.version(id) for id in dict(requests)]) == count
    return count / seconds, cpu / count * 1e6, totals.changes / totals.commits


async def in_nursery(caller, callers):
    async with trio.open_nursery() as nursery:
        for _ in range(callers):
            nursery.start_soon(caller)


async def in_task_group(caller, callers):
    async with asyncio.TaskGroup() as group:
        for _ in range(callers):
            group.create_task(caller())


def main():
    for load in (256, 15_000), (1, 500):
        runs = {"Trio": [], "asyncio": []}
        for _ in range(3):
            runs["Trio"].append(trio.run(measure, wow.open_runtime, in_nursery, *load))
            runs["asyncio"].append(asyncio.run(measure(wow.aio.open_runtime, in_task_group, *load)))
        for name, results in runs.items():
            rate, cpu, group = map(statistics.median, zip(*results, strict=True))
            print(f"{load[0]:3} {name:7} {rate:7,.0f}/s {cpu:5.0f} µs CPU {group:4.0f} a commit")


if __name__ == "__main__":
    main()
