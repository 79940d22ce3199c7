from datetime import UTC, datetime

import pytest
from bank import (
    Account,
    Deposit,
    DepositEach,
    Deposited,
    Divide,
    Open,
    Withdraw,
    Withdrew,
    account,
    define,
    slow_account,
)

import wow
from wow_testing import given

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize("program", [account, slow_account])
def test_one_past_serves_many_cases(program):
    funded = given(program, Deposited(5))
    funded.when(Withdraw(3)).then(Withdrew(3)).then_state(Account(2)).then_work({})
    funded.when(Deposit(1, pause=3600)).then_state(Account(6))
    funded.when(DepositEach(())).then()
    funded.when(Withdraw(6)).then_rejected("insufficient funds", balance=5)


async def test_an_async_decide_can_be_tested_inside_trio():
    given(slow_account).when(Deposit(1)).then(Deposited(1))


def test_a_failure_shows_the_field_that_differs():
    with pytest.raises(AssertionError) as failure:
        given(account).when(Deposit(1)).then(Deposited(2))
    assert str(failure.value).splitlines()[1:] == [
        "  [",
        "      Deposited(",
        "-         cents=2,",
        "+         cents=1,",
        "      ),",
        "  ]",
    ]


@pytest.mark.parametrize(
    ("cents", "check"),
    [
        (1, lambda it: it.then()),
        (1, lambda it: it.then_state(Account(5))),
        (1, lambda it: it.then_work({"x": wow.Run(Open())})),
        (1, lambda it: it.then_rejected("insufficient funds")),
        (9, lambda it: it.then()),
        (9, lambda it: it.then_state(Account(5))),
        (9, lambda it: it.then_work({})),
        (9, lambda it: it.then_rejected("closed")),
        (9, lambda it: it.then_rejected("insufficient funds", balance=4)),
        (9, lambda it: it.then_rejected("insufficient funds", limit=None)),
    ],
)
def test_a_wrong_expectation_fails(cents, check):
    with pytest.raises(AssertionError, match="account 'id', when Withdraw"):
        check(given(account, Deposited(5)).when(Withdraw(cents)))


def test_defects_and_unstorable_values_are_raised():
    with pytest.raises(wow.DefectError, match="ZeroDivisionError"):
        given(account).when(Divide(0))
    with pytest.raises(wow.InvalidValueError):
        given(account).when(Deposit("5"))
    with pytest.raises(wow.InvalidValueError):
        given(account, Deposit(5))


def test_existence_is_checked_as_a_rejection():
    program = define(creates=[Open])
    given(program).when(Deposit(1)).then_rejected("not found")
    given(program, Deposited(1)).when(Open()).then_rejected("already exists")


def test_work_is_pending_until_it_reports():
    def react(state: Account, report: Deposited, ctx: wow.Context):
        return [report]

    interest = {"interest": wow.Timer(NOON, Deposited(1))}
    program = define(work=lambda state: interest, react=react)
    given(program).when(Deposit(5)).then_work(interest)
    funded = given(program, Deposited(5))
    funded.when_reported("interest", Deposited(1)).then_state(Account(6)).then_work({})
    with pytest.raises(AssertionError, match="no work 'fee'"):
        funded.when_reported("fee", Deposited(1))
