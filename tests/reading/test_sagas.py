from contextlib import asynccontextmanager

import pytest
import trio
from bank import Account, Deposit, Divide, Withdraw, account, decide_slowly, define
from following import deposit, status

import wow

fund = define("fund", decide=decide_slowly)


def match_it(record):
    return [wow.Command(fund, "f", Deposit(record.event.cents))]


@pytest.fixture
def both(location):
    @asynccontextmanager
    async def both(origin=account, **options):
        async with wow.open_runtime(location, **options) as runtime:
            yield await runtime.deploy(origin), await runtime.deploy(fund)

    return both


async def test_a_new_saga_leaves_history_alone_and_passes_on_correlation(both, either_clock):
    async with both() as (accounts, funds):
        await deposit(accounts, a=[100])
        await accounts.consumers.saga("match", match_it)
        await accounts.send("a", Deposit(5), request_id="r-1")
        await accounts.consumers.wait_for("match", "a")
        [it] = await funds.history("f")
    assert (it.event.cents, it.correlation_id, it.causation_id) == (5, "r-1", "account/a/2")


async def test_a_crash_between_two_commands_applies_each_once(both, autojump_clock):
    def two(record):
        return [wow.Command(fund, "f", Deposit(1)), wow.Command(fund, "g", Deposit(2, pause=10))]

    with trio.move_on_after(5):
        async with both(keep_receipts=60) as (accounts, funds):
            await accounts.consumers.saga("two", two)
            await deposit(accounts, a=[1])
            await trio.sleep_forever()
    renamed = {"origin": define("ledger"), "renames": {"account": "ledger"}, "keep_receipts": 60}
    async with both(**renamed) as (ledgers, funds):
        assert [await funds.version(id) for id in "fg"] == [1, 0]
        await trio.sleep(86400)
        await ledgers.consumers.saga("two", two)
        await ledgers.consumers.wait_for("two")
        assert [await funds.read(id) for id in "fg"] == [Account(1), Account(2)]


async def test_receipts_expire_once_the_cursor_has_passed(tap, autojump_clock):
    async with tap.open_runtime(keep_receipts=60) as runtime:
        accounts, _ = await runtime.deploy(account), await runtime.deploy(fund)
        await accounts.consumers.saga("match", match_it)
        await deposit(accounts, a=[1])
        await accounts.consumers.wait_for("match")
        assert len(tap.scan_receipts(b"", 10)[0]) == 1
        await trio.sleep(1000)
        assert tap.scan_receipts(b"", 10)[0] == []


async def test_each_saga_and_each_life_of_an_id_has_keys_of_its_own(both, autojump_clock):
    async with both() as (accounts, funds):
        for name in "first", "second":
            await accounts.consumers.saga(name, match_it)
        for _ in range(3):
            await deposit(accounts, a=[1])
            await accounts.consumers.wait_for("first")
            await accounts.consumers.wait_for("second")
            await accounts.erase("a", compact=False)
        assert await funds.read("f") == Account(6)


def charge(record):
    return [
        wow.Command(fund, "f", Withdraw(record.event.cents)),
        wow.Command(fund, "g", Deposit(1)),
    ]


async def test_a_rejection_is_answered_with_other_commands(both, autojump_clock):
    def owe(record, command, rejection):
        assert rejection.details == {"balance": 0}
        return [wow.Command(fund, "debts", Deposit(command.message.cents))]

    async with both() as (accounts, funds):
        await accounts.consumers.saga("charge", charge, rejected=owe)
        await deposit(accounts, a=[7])
        await accounts.consumers.wait_for("charge")
        assert (await funds.read("debts"), await funds.read("g")) == (Account(7), Account(1))


@pytest.mark.parametrize(
    ("commands", "error"),
    [
        (charge, "Rejected: insufficient funds"),
        (lambda _: None, "must return a list of wow.Command"),
        (lambda _: [wow.Command(fund, "f", Deposit("5"))], "Deposit.cents must be an int"),
        (lambda _: [wow.Command(fund, 5, Deposit(1))], "the id must be a str"),
        (lambda _: [wow.Command(fund, "f", Divide(0))], "DefectError"),
    ],
)
async def test_what_a_saga_cannot_deal_with_parks_the_id(both, autojump_clock, commands, error):
    async with both() as (accounts, funds):
        await accounts.consumers.saga("saga", commands)
        await deposit(accounts, a=[7])
        with pytest.raises(wow.Suspended):
            await accounts.consumers.wait_for("saga", "a")
        assert error in (await status(accounts, "saga")).parked[0].error
        assert await funds.ids() == await funds.suspended() == []


async def test_a_saga_waits_for_its_receiver_and_can_create_it(location, autojump_clock):
    def init(cents: int, ctx: wow.Context) -> Account:
        return Account(cents)

    def update(state: Account, message: Deposit, ctx: wow.Context) -> Account:
        return Account(state.cents + message.cents)

    purse = wow.Entity("purse", init=init, update=update)
    commands = [wow.Command(purse, "p", 1, creates=True), wow.Command(purse, "p", Deposit(2))]
    async with wow.open_runtime(location) as runtime:
        accounts = await runtime.deploy(account)
        await accounts.consumers.saga("open", lambda _: commands)
        await deposit(accounts, a=[7])
        await trio.sleep(10)
        purses = await runtime.deploy(purse)
        await accounts.consumers.wait_for("open")
        assert await purses.read("p") == Account(3)


async def test_a_full_receiver_only_slows_a_saga(both, autojump_clock):
    async with both(lane_capacity=1) as (accounts, funds):
        await deposit(accounts, **{f"a{n}": [1] for n in range(30)})
        await accounts.consumers.saga("match", match_it, start="beginning")
        await accounts.consumers.wait_for("match")
        assert await funds.read("f") == Account(30)


@pytest.mark.parametrize("way_on", ["skip", "resume", "erase"])
async def test_a_parked_records_receipts_are_kept_until_it_is_passed(tap, autojump_clock, way_on):
    def pay_then_charge(record):
        return charge(record)[::-1]

    async with tap.open_runtime(keep_receipts=60) as runtime:
        accounts, _ = await runtime.deploy(account), await runtime.deploy(fund)
        await accounts.consumers.saga("charge", pay_then_charge)
        await deposit(accounts, a=[7])
        await trio.sleep(1000)
        await accounts.consumers.resume("charge")
        await trio.sleep(1000)
    async with tap.open_runtime(keep_receipts=60) as runtime:
        accounts, funds = await runtime.deploy(account), await runtime.deploy(fund)
        assert len(tap.scan_receipts(b"", 10)[0]) == 2
        await accounts.consumers.saga("charge", lambda record: pay_then_charge(record)[:1])
        if way_on == "erase":
            await accounts.erase("a")
        else:
            await getattr(accounts.consumers, way_on)("charge", "a")
        await trio.sleep(1000)
        assert tap.scan_receipts(b"", 10)[0] == []
        assert await funds.read("g") == Account(1)


async def test_a_commands_id_may_be_any_kind_of_str(both, autojump_clock):
    class Name(str):
        __slots__ = ()

    async with both() as (accounts, funds):
        await accounts.consumers.saga("match", lambda _: [wow.Command(fund, Name("f"), Deposit(1))])
        await deposit(accounts, a=[1, 1])
        await accounts.consumers.wait_for("match")
        assert await funds.read("f") == Account(2)
