"""How wow holds up as things grow: `python -m tests.benchmarks.growth [CASE ...]`. It is slow."""

import gc
import os
import random
import shutil
import time
import tracemalloc
from array import array
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from statistics import median, quantiles

import trio

import wow

from .commands import ACCOUNT, Account, Deposit, fill, random_requests, timed_deposits
from .harness import run_cases
from .wide import create_all, deployed, holder


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


async def warm_rate(accounts):
    await fill(accounts, [(f"account-{n}", None) for n in range(1000)])
    return await timed_deposits(accounts, 256, random_requests(300_000, 1000))


async def add_events(accounts, count):
    for _ in range(count // 100_000):
        await fill(accounts, random_requests(100_000, 1000))


async def million_aggregates(location):
    async with deployed(location, ACCOUNT) as accounts:
        warm = await warm_rate(accounts)
        await fill(accounts, ((f"account-{n}", "opening") for n in range(1_000_000)))
    async with deployed(location, ACCOUNT) as accounts:
        cold = await timed_deposits(accounts, 256, random_requests(200_000, 1_000_000))
    return f"{cold:,.0f}/s, {cold / warm:.0%} of the warm rate"


async def ten_million_events(location):
    async def opening_seconds():
        """Of a copy taken while the store is open, which is what a crash would leave."""
        times = []
        for _ in range(3):
            await trio.sleep(1.5)
            await trio.run_process(["cp", "-r", "live", "crashed"])
            await trio.run_process(["sync", "--file-system", "crashed"])  # or opening would do it
            start = time.perf_counter()
            async with deployed(str(location).replace("/live/", "/crashed/"), ACCOUNT) as copy:
                await copy.read("account-0")
                times.append(time.perf_counter() - start)
            shutil.rmtree("crashed")
        return median(times)

    os.mkdir("live")
    location = "/live/".join(str(location).rsplit("/", 1))
    async with deployed(location, ACCOUNT) as accounts:
        empty = await warm_rate(accounts)
        await add_events(accounts, 700_000)
        small = await opening_seconds()
        await add_events(accounts, 9_000_000)
        large = await opening_seconds()
        full = await warm_rate(accounts)
    return (
        f"{full:,.0f}/s, {full / empty:.0%} of the rate when empty; opens after a crash in "
        f"{large * 1000:.0f} ms, against {small * 1000:.0f} ms at a tenth of the size"
    )


async def idle_activation(location):
    async with deployed(location, ACCOUNT) as accounts:
        tracemalloc.start()
        await fill(accounts, [(f"account-{n % 2000}", os.urandom(16).hex()) for n in range(46_000)])
        await trio.sleep(0.1)
        gc.collect()
        store = (
            tracemalloc.Filter(False, "*/wow/_stores/*"),
            tracemalloc.Filter(False, "*/journal/*"),
        )
        traces = tracemalloc.take_snapshot().filter_traces(store).traces
        return (
            f"{sum(trace.size for trace in traces) / 2000:,.0f} bytes, with a full ring of requests"
        )


async def million_timers(location):
    def react(state: Account, report: None, ctx: wow.Context):
        return state

    alarm = wow.Timer(datetime(2200, 1, 1, tzinfo=UTC), None)
    async with deployed(location, holder(Account, work=lambda _: {"a": alarm}, react=react)) as it:
        await create_all(it, (Account(n) for n in range(1_000_000)))
        await trio.sleep(35)
        start = time.process_time()
        await trio.sleep(10)
        cpu = (time.process_time() - start) / 10
        return f"{resident_megabytes():.0f} MB resident, {cpu:.2%} of a core when idle"


async def latency_at_half_load(location):
    return await latency(location, 1 / 2)


async def latency_at_an_eighth(location):
    return await latency(location, 1 / 8)


async def latency(location, share_of_peak, seconds=20):
    """Arrivals are on a schedule, so a stall counts against every command that it delays."""
    latencies, stalls, due, idle = array("d"), array("d"), deque(), trio.lowlevel.ParkingLot()

    async def caller():
        while True:
            while due:
                scheduled, id = due.popleft(), f"account-{random.randrange(1000)}"
                await accounts.send(id, Deposit(1), request_id=f"{random.getrandbits(128):x}")
                latencies.append(time.perf_counter() - scheduled)
            await idle.park()

    async def release_arrivals(rate):
        """One timer serves them all: a sleep for each would cost more than its command does."""
        start, released = time.perf_counter(), 0
        while len(latencies) < rate * seconds:
            before = time.perf_counter()
            await trio.sleep(0.001)
            stalls.append((now := time.perf_counter()) - before)
            arrivals = range(released, released := int((now - start) * rate))
            due.extend([start + number / rate for number in arrivals])
            idle.unpark(count=len(due))

    async with wow.open_runtime(location, sweep=2, keep_receipts=5) as runtime:
        accounts = await runtime.deploy(ACCOUNT)
        rate = await warm_rate(accounts) * share_of_peak
        async with trio.open_nursery() as nursery:
            for _ in range(1024):
                nursery.start_soon(caller)
            await release_arrivals(rate)
            nursery.cancel_scope.cancel()
    percentiles = quantiles(latencies, n=100)
    return (
        f"at {rate:,.0f}/s, with sweeps: median {percentiles[49] * 1000:.1f} ms, p99 "
        f"{percentiles[98] * 1000:.1f} ms; longest stall {max(stalls) * 1000:.0f} ms"
    )


CASES = [
    million_aggregates,
    ten_million_events,
    idle_activation,
    million_timers,
    latency_at_half_load,
    latency_at_an_eighth,
]

if __name__ == "__main__":
    run_cases(__spec__.name, CASES, "{}")
