"""wow's side of the aggregate workloads. Each gives operations a second, and checks its totals."""

import math
import os
import random
import time

import attrs

import wow

from .harness import seconds_for_tasks


@attrs.frozen
class Account:
    balance: int = 0


@attrs.frozen
class Deposit:
    cents: int


@attrs.frozen
class Withdraw:
    cents: int


@attrs.frozen
class Deposited:
    cents: int


@attrs.frozen
class PaidOut:
    cents: int


def decide(account: Account, command: Deposit | Withdraw, ctx: wow.Context):
    match command:
        case Deposit(cents):
            return [Deposited(cents)]
        case Withdraw(cents):
            if cents > account.balance:
                raise wow.Rejected("overdrawn", short_by=cents - account.balance)
            return [PaidOut(cents)]


def evolve(account: Account, event: Deposited | PaidOut):
    match event:
        case Deposited(cents):
            return Account(account.balance + cents)
        case PaidOut(cents):
            return Account(account.balance - cents)


ACCOUNT = wow.Aggregate("account", initial=Account(), decide=decide, evolve=evolve)


def random_requests(count, aggregates):
    """(id, request id) pairs, made before the clock starts, as the peer's ids are."""
    ids = [f"account-{n}" for n in range(aggregates)]
    return [(id, os.urandom(16).hex()) for id in random.choices(ids, k=count)]


async def timed_deposits(accounts, callers, requests):
    """`timed_callers` with no function in between, as the peer's loop has none."""
    remaining = iter(requests)

    async def caller():
        for id, request_id in remaining:
            await accounts.send(id, Deposit(1), request_id=request_id)

    return len(requests) / await seconds_for_tasks(callers, caller)


async def fill(accounts, requests):
    async with accounts.open_pipeline() as pipeline:
        for id, request_id in requests:
            await pipeline.send(id, Deposit(1), request_id=request_id)


async def total_balance(accounts, requests):
    return sum([(await accounts.read(id)).balance for id in {id for id, _ in requests}])


async def deposits(location, *, callers, aggregates, count):
    opening = [(f"account-{n}", "opening") for n in range(aggregates)]
    requests = random_requests(count, aggregates)
    async with wow.open_runtime(location) as runtime:
        accounts = await runtime.deploy(ACCOUNT)
        await fill(accounts, opening)
        rate = await timed_deposits(accounts, callers, requests)
    async with wow.open_runtime(location) as runtime:
        assert await total_balance(await runtime.deploy(ACCOUNT), opening) == aggregates + count
    return rate


async def replay(location, *, count):
    async with wow.open_runtime(location, snapshot_every=math.inf) as runtime:
        await fill(await runtime.deploy(ACCOUNT), random_requests(count, 1))
    async with wow.open_runtime(location) as runtime:
        accounts = await runtime.deploy(ACCOUNT)
        start = time.perf_counter()
        account = await accounts.read("account-0")
        elapsed = time.perf_counter() - start
    assert account.balance == count
    return count / elapsed
