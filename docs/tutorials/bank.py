"""A bank account that is never overdrawn and is never paid twice. bank.md walks through it."""

import math
from typing import assert_never

import attrs
import trio

import wow


@attrs.frozen
class Account:
    owner: str = ""
    cents: int = 0


@attrs.frozen
class Open:
    owner: str


@attrs.frozen
class Pay:
    """Into the account, or out of it if ``cents`` is negative."""

    cents: int
    memo: str


@attrs.frozen
class Opened:
    owner: str


@attrs.frozen
class Paid:
    cents: int
    memo: str


def decide(account: Account, command: Open | Pay, ctx: wow.Context) -> list[Opened | Paid]:
    match command:
        case Open(owner):
            return [Opened(owner)]
        case Pay(cents, memo):
            if account.cents + cents < 0:
                raise wow.Rejected("insufficient funds", available=account.cents)
            return [Paid(cents, memo)]
        case _:
            assert_never(command)


def evolve(account: Account, event: Opened | Paid) -> Account:
    match event:
        case Opened(owner):
            return Account(owner)
        case Paid(cents):
            return attrs.evolve(account, cents=account.cents + cents)
        case _:
            assert_never(event)


ACCOUNT = wow.Aggregate("account", initial=Account(), decide=decide, evolve=evolve, creates=[Open])
Accounts = wow.Aggregates[Account, Open | Pay, Opened | Paid]


async def pay(accounts: Accounts, request_id: str, payment: Pay) -> None:
    try:
        committed = await accounts.send("shop", payment, request_id=request_id)
    except wow.Rejected as rejected:
        print(f"{request_id}: rejected, {rejected.reason}")
    else:
        print(f"{request_id}: {'already paid' if committed.duplicate else 'paid'}")


async def main() -> None:
    async with wow.open_runtime("bank.db", keep_receipts=math.inf) as runtime:
        accounts = await runtime.deploy(ACCOUNT)
        await accounts.send("shop", Open("Corner Shop"), request_id="opening")

        # The till did not hear the first answer, so it asks again.
        await pay(accounts, "takings", Pay(10_000, "takings"))
        await pay(accounts, "takings", Pay(10_000, "takings"))

        # Three bills arrive at once, and there is money for two.
        async with trio.open_nursery() as nursery:
            for number in (1, 2, 3):
                nursery.start_soon(pay, accounts, f"bill-{number}", Pay(-4_000, "bill"))

        for record in await accounts.history("shop"):
            print(record.version, record.event)
        print(await accounts.read("shop"))


if __name__ == "__main__":
    trio.run(main)
