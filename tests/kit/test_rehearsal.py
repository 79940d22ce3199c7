import enum
from datetime import timedelta

import attrs
import pytest
from bank import Account, Deposit, Deposited, account, define, slow_account
from shop import ORDER, Charge, Order, Pay, Place, Report, define_order, react

import wow
from wow_testing import Rehearsal


def charging(rehearsal, cents=5):
    order = rehearsal.create(ORDER, "o", Place(cents))
    order.send(Pay())
    return order


@pytest.mark.parametrize("till", [account, slow_account])
def test_an_order_is_charged_booked_and_emailed(till):
    rehearsal = Rehearsal(ORDER, till)
    order = charging(rehearsal)
    assert order.work == {"charge": wow.Run(Charge(5))}
    order.answer("charge", Report("charged"))
    assert rehearsal.subject(till, "till").events == [Deposited(5)]
    order.answer("email", Report("sent"))
    assert (order.state.stage, order.work) == ("sent", {})


def test_firing_a_timer_fires_earlier_ones_at_their_own_times():
    rehearsal, orders = Rehearsal(ORDER), []
    for id in "cba":
        orders.append(rehearsal.create(ORDER, id, Place(5)))
        rehearsal.advance(60)
    orders[1].fire("expiry")
    assert rehearsal.now == orders[1].state.until
    assert [it.state.log for it in orders] == [
        *((("expired", it.state.until),) for it in orders[:2]),
        (),
    ]


def test_a_failed_run_backs_off_with_the_same_key_until_its_policy_gives_up():
    rehearsal = Rehearsal(ORDER)
    order, start = charging(rehearsal), rehearsal.now
    key = order.inspect().work["charge"].idempotency_key
    policy = wow.Runner(print, backoff=10, give_up=lambda _, __, n: Report("no") if n > 2 else None)
    for _ in range(2):
        order.fail("charge", OSError("down"), policy=policy)
    status = order.inspect().work["charge"]
    assert (status.idempotency_key, status.failures, status.last_error) == (key, 2, "OSError: down")
    order.fail("charge", OSError("down"), policy=policy)
    assert order.state.log == (("no", start + timedelta(seconds=30)),)


def test_a_send_waits_for_its_receiver_to_be_deployed():
    rehearsal = Rehearsal(ORDER)
    order = charging(rehearsal)
    order.answer("charge", Report("charged"))
    assert list(order.work) == ["booking"]
    rehearsal.deploy(account)
    assert list(order.work) == ["email"]
    rehearsal.restart()
    assert order.state.stage == "unsure"
    assert rehearsal.subject(account, "till").state == Account(5)


def test_a_defect_fails_the_test_with_its_traceback():
    with pytest.raises(AssertionError, match=r"(?s)order 'o' was suspended.*in react.*cannot read"):
        charging(Rehearsal(ORDER)).answer("charge", Report("garbled"))


def test_a_fixed_version_takes_the_report_that_suspended_the_old_one():
    def fixed(order: Order, report: Report, ctx: wow.Context) -> Order:
        return react(order, Report("declined"), ctx)

    rehearsal = Rehearsal(ORDER, allow_suspension=True)
    order = charging(rehearsal)
    order.answer("charge", Report("garbled"))
    rehearsal.deploy(define_order(react=fixed))
    assert order.inspect().suspension.key == "charge"
    with pytest.raises(wow.Suspended):
        order.send(Pay())
    order.resume()
    assert order.state.stage == "declined"


def test_a_version_that_cannot_read_the_past_needs_a_migration():
    @attrs.frozen
    class Credited:
        cents: int

    def evolve(state: Account, event: Credited) -> Account:
        return Account(state.cents + event.cents)

    rehearsal = Rehearsal(account)
    till = rehearsal.subject(account, "till")
    till.send(Deposit(5))
    with pytest.raises(wow.DefinitionError, match="account 'till'"):
        rehearsal.deploy(define(evolve=evolve))
    till.send(Deposit(1))
    rename = wow.Migration(lambda name, fields: ("Credited", fields))
    rehearsal.deploy(define(evolve=evolve, migrations=[rename]))
    assert (till.state, till.events) == (Account(6), [Credited(5), Credited(1)])
    with pytest.raises(wow.DefinitionError, match="older code"):
        rehearsal.deploy(account)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda order: order.answer("chrage", Report("charged")),
        lambda order: order.fire("charge"),
        lambda order: order.fire("expiry"),
        lambda order: order.resume(),
    ],
)
def test_acting_on_what_is_not_there_fails(mistake):
    with pytest.raises(AssertionError, match="order 'o'"):
        mistake(charging(Rehearsal(ORDER)))


def test_a_timer_that_is_always_due_fails_instead_of_hanging(monkeypatch):
    monkeypatch.setattr("wow_testing._stage._MAX_STEPS_AT_ONE_TIME", 50)
    program = define_order(work=lambda it: {"x": wow.Timer(it.until, Report(str(len(it.log))))})
    with pytest.raises(AssertionError, match="still busy"):
        Rehearsal(program).create(program, "o", Place(1)).fire("x")


def test_a_subject_is_asked_for_by_its_program_and_not_by_a_name():
    with pytest.raises(TypeError, match="got 'order'"):
        Rehearsal(ORDER).subject("order", "o")


def test_advancing_by_a_date_points_to_advance_to():
    rehearsal = Rehearsal(ORDER)
    with pytest.raises(TypeError, match="use advance_to"):
        rehearsal.advance(rehearsal.now)


def test_a_reason_that_is_an_enum_member_is_its_text_on_every_try():
    why = enum.Enum("Why", {"SHUT": "closed today"}, type=str)

    def refuse(state, command: Deposit, ctx):
        raise wow.Rejected(why.SHUT)

    program = define(decide=refuse, creates=[])
    till = Rehearsal(program).subject(program, "t")
    for _ in range(2):
        with pytest.raises(wow.Rejected) as caught:
            till.send(Deposit(1), request_id="r")
        assert caught.value.reason == why.SHUT
