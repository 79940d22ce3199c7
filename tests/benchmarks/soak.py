"""Ten minutes of mixed load at overload, with cancelled callers: `python -m tests.benchmarks.soak`.

It prints what the process holds every half minute, and fails if a total is wrong or if a call ends
in anything but its answer, `Busy` or its cancellation.
"""

import logging
import os
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path

import trio

import wow

from .commands import ACCOUNT, Deposit, Withdraw
from .growth import resident_megabytes
from .harness import run_cases

SECONDS = float(os.environ.get("WOW_SOAK_SECONDS", 600))
CALLERS, ACCOUNTS = 1500, 20_000


def init(account: str, ctx: wow.Context):
    return "waiting", account, (ctx.now + timedelta(seconds=0.5)).timestamp()


def update(job: tuple[str, str, float], message: None, ctx: wow.Context):
    return job


def work(job):
    stage, account, at = job
    match stage:
        case "waiting":
            return {"timer": wow.Timer(datetime.fromtimestamp(at, UTC), "running")}
        case "running":
            return {"run": wow.Run("paying")}
        case "paying":
            pay = wow.Send(ACCOUNT, account, Deposit(1), accepted="done", rejected=lambda _: "lost")
            return {"pay": pay}
    return {}


def react(job: tuple[str, str, float], stage: str, ctx: wow.Context):
    return stage, *job[1:]


JOB = wow.Entity(
    "job", init=init, update=update, work=work, react=react, indexes={"stage": lambda job: job[0]}
)


async def run_operation(next_stage, key):
    await trio.sleep(0.01)
    return next_stage


def count_tasks(task):
    return 1 + sum(
        count_tasks(it) for nursery in task.child_nurseries for it in nursery.child_tasks
    )


def report(outcomes, runtime):
    wal = sum(path.stat().st_size for path in Path().glob("*-wal"))
    print(
        f"{resident_megabytes():5.0f} MB {count_tasks(trio.lowlevel.current_root_task()):5} tasks "
        f"{len(os.listdir('/proc/self/fd')):3} files {wal / 1e6:3.0f} MB of WAL "
        f"{runtime.statistics().activations:6} activations {dict(outcomes)}",
        flush=True,
    )


async def mixed_overload(location):
    logging.getLogger("wow").setLevel(logging.ERROR)  # Refusals are the point here.
    outcomes, expected, consumed, numbers = Counter(), Counter(), Counter(), count()

    async def call(account):
        key, choice = os.urandom(16).hex(), random.random()
        if choice < 0.03:
            await jobs.create(f"job-{next(numbers)}", account, request_id=key)
            expected[account] += 1
        elif choice < 0.2:
            await accounts.send(account, Withdraw(3), request_id=key)
            expected[account] -= 3
        else:
            await accounts.send(account, Deposit(2), request_id=key)
            expected[account] += 2

    async def caller():
        while trio.current_time() < end:
            outcome = "cancelled"
            try:
                with trio.move_on_after(random.choice([0.001, 0.02, 60, 60])):
                    await call(f"account-{int(ACCOUNTS * random.random() ** 3)}")
                    outcome = "applied"
            except wow.Rejected:
                outcome = "rejected"
            except wow.Busy:
                outcome = "busy"
                await trio.sleep(0.1)
            outcomes[outcome] += 1

    async def consume():
        async with accounts.consume("totals") as batches:
            async for batch in batches:
                for record in batch:
                    sign = 1 if type(record.event).__name__ == "Deposited" else -1
                    consumed[record.id] += sign * record.event.cents
                await batch.ack()

    options = {"max_in_flight": 1000, "keep_receipts": 30, "sweep": 10, "cache_bytes": 20_000_000}
    async with wow.open_runtime(location, **options) as runtime, trio.open_nursery() as background:
        accounts = await runtime.deploy(ACCOUNT)
        jobs = await runtime.deploy(JOB, operations={str: run_operation})
        background.start_soon(consume)
        end = trio.current_time() + SECONDS
        async with trio.open_nursery() as callers:
            for _ in range(CALLERS):
                callers.start_soon(caller)
            while trio.current_time() < end:
                await trio.sleep(min(30, SECONDS))
                report(outcomes, runtime)
        while await jobs.count("stage", above="done"):  # noqa: ASYNC110
            await trio.sleep(1)
        await accounts.consumers.wait_for("totals")
        background.cancel_scope.cancel()
        for account, balance in expected.items():
            assert (await accounts.read(account)).balance == consumed[account] == balance
        assert len(await accounts.ids(limit=ACCOUNTS)) == len(expected)
    return f"{outcomes.total():,} calls, and every total is right"


if __name__ == "__main__":
    run_cases(__spec__.name, [mixed_overload], "{}")
