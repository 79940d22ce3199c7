"""An order that uses every kind of work, and pays into an account."""

from datetime import datetime, timedelta

import attrs
from bank import Deposit, Divide, Withdraw, account

import wow


@attrs.frozen
class Order:
    stage: str
    until: datetime
    cents: int
    log: tuple[tuple[str, datetime], ...] = ()


@attrs.frozen
class Place:
    cents: int  # negative for a refund; 0 crashes the account


@attrs.frozen
class Pay:
    pass


@attrs.frozen
class Charge:
    cents: int


@attrs.frozen
class Email:
    pass


@attrs.frozen
class Report:
    what: str


NEXT_STAGE = {"charged": "booking", "booked": "emailing"}


def init(place: Place, ctx: wow.Context) -> Order:
    return Order("held", ctx.now + timedelta(minutes=15), place.cents)


def update(order: Order, pay: Pay, ctx: wow.Context) -> Order:
    if order.stage != "held":
        raise wow.Rejected("too late", stage=order.stage)
    return attrs.evolve(order, stage="charging")


def work(order: Order) -> dict[str, wow.Work]:
    cents = order.cents
    entry = Deposit(cents) if cents > 0 else Withdraw(-cents) if cents else Divide(0)
    booking = wow.Send(
        account, "till", entry, accepted=Report("booked"), rejected=lambda it: Report(it.reason)
    )
    return {
        "held": {"expiry": wow.Timer(order.until, Report("expired"))},
        "charging": {"charge": wow.Run(Charge(cents))},
        "booking": {"booking": booking},
        "emailing": {"email": wow.RunOnce(Email(), unknown=Report("unsure"))},
    }.get(order.stage, {})


def react(order: Order, report: Report, ctx: wow.Context) -> Order:
    if report.what == "garbled":
        raise ValueError("cannot read it")
    stage = NEXT_STAGE.get(report.what, report.what)
    return attrs.evolve(order, stage=stage, log=(*order.log, (report.what, ctx.now)))


def define_order(**changes):
    parts = {"init": init, "update": update, "work": work, "react": react}
    return wow.Entity("order", **parts | changes)


ORDER = define_order()
