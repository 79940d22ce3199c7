"""An order that lapses after 15 minutes, charges a card once, and sends at most one email."""

from datetime import datetime, timedelta

import attrs
import trio
import trio.testing

import wow

# States


@attrs.frozen
class Reserved:
    cents: int
    until: datetime


@attrs.frozen
class Charging:
    cents: int
    card: str


@attrs.frozen
class Emailing:
    cents: int


@attrs.frozen
class Closed:
    outcome: str


Order = Reserved | Charging | Emailing | Closed

# What callers send


@attrs.frozen
class Place:
    cents: int


@attrs.frozen
class Pay:
    card: str


# Operations


@attrs.frozen
class Charge:
    cents: int
    card: str


@attrs.frozen
class Email:
    cents: int


# Reports


@attrs.frozen
class Lapsed:
    pass


@attrs.frozen
class Charged:
    approved: bool


@attrs.frozen
class Emailed:
    surely: bool


def init(place: Place, ctx: wow.Context) -> Order:
    if place.cents <= 0:
        raise wow.Rejected("nothing to pay")
    return Reserved(place.cents, until=ctx.now + timedelta(minutes=15))


def update(order: Order, pay: Pay, ctx: wow.Context) -> Order:
    if not isinstance(order, Reserved):
        raise wow.Rejected("not awaiting payment")
    return Charging(order.cents, pay.card)


def work(order: Order) -> dict[str, wow.Work]:
    match order:
        case Reserved(until=until):
            return {"lapse": wow.Timer(until, Lapsed())}
        case Charging(cents, card):
            return {"charge": wow.Run(Charge(cents, card))}
        case Emailing(cents):
            return {"email": wow.RunOnce(Email(cents), unknown=Emailed(surely=False))}
    return {}


def react(order: Order, report: Lapsed | Charged | Emailed, ctx: wow.Context) -> Order:
    match order, report:
        case Charging(cents), Charged(approved):
            return Emailing(cents) if approved else Closed("declined")
        case _, Emailed(surely):
            return Closed("paid" if surely else "paid, perhaps with no email")
    return Closed("lapsed")


ORDER = wow.Entity("order", init=init, update=update, work=work, react=react)

charges: dict[str, Charge] = {}  # stands in for a payment provider's records


async def charge(operation: Charge, key: str) -> Charged:
    if key not in charges:
        charges[key] = operation
        print(f"charged {operation.cents} cents, but the reply is lost")
        raise ConnectionResetError
    print("asked again with the same key: already charged")
    return Charged(approved=True)


async def email(operation: Email, key: str) -> Emailed:
    print(f"emailed a receipt for {operation.cents} cents")
    return Emailed(surely=True)


async def main() -> None:
    async with wow.open_runtime("memory:") as runtime:
        orders = await runtime.deploy(ORDER, operations={Charge: charge, Email: email})
        await orders.create("boots", Place(9000))
        await orders.create("hat", Place(2500))
        await orders.send("boots", Pay("card-1"))
        await trio.sleep(16 * 60)
        for id in ("boots", "hat"):
            print(id, await orders.read(id))


if __name__ == "__main__":
    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
