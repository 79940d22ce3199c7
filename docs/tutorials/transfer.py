"""A transfer between two accounts, which puts the money back if the payee cannot take it."""

from typing import Literal

import attrs
import trio

import wow


@attrs.frozen
class Account:
    cents: int = 0


@attrs.frozen
class Open:
    cents: int


@attrs.frozen
class Move:
    cents: int


@attrs.frozen
class Moved:
    cents: int


def decide(account: Account, command: Open | Move, ctx: wow.Context) -> list[Moved]:
    if account.cents + command.cents < 0:
        raise wow.Rejected("insufficient funds")
    return [Moved(command.cents)]


def evolve(account: Account, event: Moved) -> Account:
    return Account(account.cents + event.cents)


ACCOUNT = wow.Aggregate("account", initial=Account(), decide=decide, evolve=evolve, creates=[Open])


@attrs.frozen
class Terms:
    payer: str
    payee: str
    cents: int


Stage = Literal["debiting", "crediting", "refunding", "done", "failed", "stuck"]


@attrs.frozen
class Transfer:
    terms: Terms
    stage: Stage
    problem: str = ""


@attrs.frozen
class Answer:
    problem: str | None


def init(terms: Terms, ctx: wow.Context) -> Transfer:
    if terms.cents <= 0:
        raise wow.Rejected("the amount must be positive")
    return Transfer(terms, "debiting")


def update(transfer: Transfer, message: Literal["refund"], ctx: wow.Context) -> Transfer:
    if transfer.stage != "stuck":
        raise wow.Rejected("nothing to refund")
    return attrs.evolve(transfer, stage="refunding")


def move(account: str, cents: int) -> wow.Send:
    return wow.Send(
        ACCOUNT,
        account,
        Move(cents),
        accepted=Answer(None),
        rejected=lambda rejection: Answer(rejection.reason),
    )


def work(transfer: Transfer) -> dict[str, wow.Work]:
    terms = transfer.terms
    match transfer.stage:
        case "debiting":
            return {"debit": move(terms.payer, -terms.cents)}
        case "crediting":
            return {"credit": move(terms.payee, terms.cents)}
        case "refunding":
            return {"refund": move(terms.payer, terms.cents)}
    return {}


# The stage that follows each one, if its message is accepted and if it is rejected.
NEXT: dict[Stage, tuple[Stage, Stage]] = {
    "debiting": ("crediting", "failed"),
    "crediting": ("done", "refunding"),
    "refunding": ("failed", "stuck"),
}


def react(transfer: Transfer, answer: Answer, ctx: wow.Context) -> Transfer:
    if_accepted, if_rejected = NEXT[transfer.stage]
    if answer.problem is None:
        return attrs.evolve(transfer, stage=if_accepted)
    return attrs.evolve(transfer, stage=if_rejected, problem=answer.problem)


TRANSFER = wow.Entity("transfer", init=init, update=update, work=work, react=react)


async def main() -> None:
    async with wow.open_runtime("memory:") as runtime:
        accounts = await runtime.deploy(ACCOUNT)
        transfers = await runtime.deploy(TRANSFER)
        await accounts.send("current", Open(10_000))
        await accounts.send("savings", Open(0))

        for id, terms in {
            "t-1": Terms("current", "savings", 3000),
            "t-2": Terms("current", "savings", 9000),
            "t-3": Terms("current", "mistyped", 2000),
        }.items():
            await transfers.create(id, terms)
            async for transfer in transfers.watch(id):
                if not work(transfer):
                    print(id, transfer.stage, transfer.problem)
                    break

        for id in ("current", "savings"):
            print(id, [it.event.cents for it in await accounts.history(id)])


if __name__ == "__main__":
    trio.run(main)
