"""Small programs that many tests share, and a way to watch a call that is in flight."""

import attrs
import trio

import wow


@attrs.frozen
class Account:
    cents: int = 0


@attrs.frozen
class Open:
    pass


@attrs.frozen
class Deposit:
    cents: int
    pause: float = 0.0  # seconds that an async decide takes


@attrs.frozen
class Withdraw:
    cents: int


@attrs.frozen
class DepositEach:
    amounts: tuple[int, ...]


@attrs.frozen
class Annotate:
    text: str
    times: int = 1


@attrs.frozen
class Divide:
    by: int


@attrs.frozen
class Deposited:
    cents: int


@attrs.frozen
class Withdrew:
    cents: int


@attrs.frozen
class Annotated:
    text: str


Command = Open | Deposit | Withdraw | DepositEach | Annotate | Divide
Event = Deposited | Withdrew | Annotated


def decide(state: Account, command: Command, ctx: wow.Context) -> list[Event]:
    match command:
        case Open():
            return [Annotated("opened")]
        case Deposit(cents):
            return [Deposited(cents)]
        case Withdraw(cents):
            if cents > state.cents:
                raise wow.Rejected("insufficient funds", balance=state.cents)
            return [Withdrew(cents)]
        case DepositEach(amounts):
            return [Deposited(cents) for cents in amounts]
        case Annotate(text, times):
            return [Annotated(text)] * times
        case Divide(by):
            return [Withdrew(state.cents - state.cents // by)]


async def decide_slowly(state: Account, command: Command, ctx: wow.Context) -> list[Event]:
    await trio.sleep(command.pause if isinstance(command, Deposit) else 0)
    return decide(state, command, ctx)


def evolve(state: Account, event: Event) -> Account:
    match event:
        case Deposited(cents):
            return Account(state.cents + cents)
        case Withdrew(cents):
            return Account(state.cents - cents)
    return state


def define(name="account", **changes):
    parts = {"initial": Account(), "decide": decide, "evolve": evolve}
    return wow.Aggregate(name, **parts | changes)


account = define()
slow_account = define(decide=decide_slowly)


def define_counting_replays(**changes):
    """An account, and the list of all the events that its evolve has been given."""
    evolved = []

    def counting(state: Account, event: Event) -> Account:
        evolved.append(event)
        return evolve(state, event)

    return define(evolve=counting, **changes), evolved


@attrs.define
class Call:
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    outcome: object = "in flight"  # then the result, a wow error or "cancelled"


async def start(nursery, function, *args, **kwargs):
    """Begin a call in a task of its own. Calls begin in the order in which they are started."""
    call = Call()

    async def run(task_status):
        task_status.started()
        with call.scope:
            try:
                call.outcome = await function(*args, **kwargs)
            except wow.WowError as error:
                call.outcome = error
            except trio.Cancelled:
                call.outcome = "cancelled"
                raise

    await nursery.start(run)
    return call
