"""A node that moves money until its input ends, and writes each thing that it does to a diary.

A payment is debited, waits for a timer, is sent to its payee, and ends with a `RunOnce`.
"""

import itertools
import os
import random
import sys
from contextlib import suppress
from datetime import datetime, timedelta

import attrs
import trio

import wow

ACCOUNTS = [f"account-{number}" for number in range(30)]
OPTIONS = {"lease": 1.5, "partitions": 12}


@attrs.frozen
class Pay:
    payment: str
    to: str
    cents: int


@attrs.frozen
class Credit:
    payment: str
    cents: int


@attrs.frozen
class Debited:
    payment: str
    to: str
    cents: int
    due: datetime
    stage: str = "debited"


@attrs.frozen
class Advanced:
    payment: str
    stage: str


@attrs.frozen
class Notify:
    payment: str


@attrs.frozen
class Account:
    cents: int = 0
    paying: tuple[Debited, ...] = ()


def decide(account: Account, command: Pay | Credit, ctx: wow.Context):
    if isinstance(command, Credit):
        return [command]
    return [Debited(command.payment, command.to, command.cents, ctx.now + timedelta(seconds=0.1))]


def react(account: Account, report: Advanced, ctx: wow.Context):
    return [report]


def evolve(account: Account, event: Debited | Credit | Advanced):
    match event:
        case Debited():
            return Account(account.cents - event.cents, (*account.paying, event))
        case Credit():
            return Account(account.cents + event.cents, account.paying)
    paying = [
        attrs.evolve(it, stage=event.stage) if it.payment == event.payment else it
        for it in account.paying
    ]
    return Account(account.cents, tuple(it for it in paying if it.stage != "notified"))


def next_work(it):
    if it.stage == "debited":
        return wow.Timer(it.due, Advanced(it.payment, "due"))
    if it.stage == "sent":
        return wow.RunOnce(Notify(it.payment), unknown=Advanced(it.payment, "notified"))
    return wow.Send(
        ACCOUNT,
        it.to,
        Credit(it.payment, it.cents),
        accepted=Advanced(it.payment, "sent"),
        rejected=lambda _: Advanced(it.payment, "refused"),
    )


ACCOUNT = wow.Aggregate(
    "account",
    initial=Account(),
    decide=decide,
    evolve=evolve,
    react=react,
    work=lambda account: {f"{it.payment} {it.stage}": next_work(it) for it in account.paying},
)


async def main(url, name, diary):
    def note(*words):
        os.write(diary, " ".join(map(str, words)).encode() + b"\n")

    async def notify(operation, key):
        note("notified", operation.payment)
        await trio.sleep(0.01)
        return Advanced(operation.payment, "notified")

    async def consume(record):
        note("consumed", record.id, record.version)

    async def pay():
        while True:
            payer, payee = chance.sample(ACCOUNTS, 2)
            command = Pay(f"{name}-{next(numbers)}", payee, chance.randrange(1, 100))
            within = chance.choice([0.002, 0.01, 0.5])
            try:
                await accounts.send(payer, command, request_id=command.payment, within=within)
            except wow.Withdrawn:
                note("withdrawn", command.payment)
            else:
                note("paid", command.payment)
                with suppress(wow.Withdrawn):
                    again = await accounts.send(
                        payer, command, request_id=command.payment, within=1
                    )
                    assert again.duplicate
                    assert await accounts.version(payer) >= again.version
            await trio.sleep(0.03)

    chance, numbers = random.Random(name), itertools.count()
    async with wow.open_runtime(url, **OPTIONS) as runtime:
        accounts = await runtime.deploy(ACCOUNT, operations={Notify: notify})
        await accounts.consumers.subscribe("audit", consume)
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(pay)
            await trio.lowlevel.wait_readable(sys.stdin.fileno())
            nursery.cancel_scope.cancel()


if __name__ == "__main__":
    url, name, path = sys.argv[1:]
    trio.run(main, url, name, os.open(path, os.O_WRONLY | os.O_APPEND))
