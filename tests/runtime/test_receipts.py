import math

import pytest
import trio
from bank import (
    Account,
    Command,
    Deposit,
    DepositEach,
    Deposited,
    Divide,
    Open,
    Withdraw,
    account,
    decide_slowly,
    define,
    slow_account,
    start,
)

import wow

DAY = 24 * 60 * 60


@pytest.fixture(params=[account, slow_account], ids=["sync", "async"])
def program(request):
    return request.param


@pytest.fixture(params=["at once", "after many requests", "after passivation", "after a restart"])
def retry(request, deployed, program):
    """Gives the outcomes of two sends to one id with one request id, the second some time later."""

    async def attempt(accounts, command, **options):
        try:
            return await accounts.send("a", command, request_id="r", **options)
        except wow.WowError as error:
            return error

    async def retry(command, again=None, **options):
        async with deployed(program, cache_count=0) as accounts:
            first = await attempt(accounts, command, **options)
            for n in range(60 if request.param == "after many requests" else 1):
                await accounts.send("a", Deposit(100), request_id=str(n))
            if request.param == "after passivation":
                await trio.sleep(60)
            if request.param != "after a restart":
                state = await accounts.read("a")
                second = await attempt(accounts, again or command, **options)
                assert await accounts.read("a") == state
                return first, second
        async with deployed(program) as accounts:
            return first, await attempt(accounts, again or command, **options)

    return retry


@pytest.mark.parametrize("amounts", [(), (1, 2)])
async def test_a_retry_gets_the_first_answer(retry, amounts, autojump_clock):
    first, second = await retry(DepositEach(amounts), expected_version=0)
    assert not first.duplicate
    assert second == wow.Committed(first.version, first.events, duplicate=True)


async def test_a_retry_gets_the_first_rejection_though_it_would_now_succeed(retry, autojump_clock):
    _, second = await retry(Withdraw(5))
    assert isinstance(second, wow.Rejected)
    assert (second.reason, second.details) == ("insufficient funds", {"balance": 0})


@pytest.mark.parametrize("other", [Deposit(2), Withdraw(1), Divide(0)])
async def test_a_request_id_cannot_be_used_for_another_command(retry, other, autojump_clock):
    _, second = await retry(Deposit(1), other)
    assert isinstance(second, wow.RequestReusedError)
    assert "account 'a'" in str(second)


async def test_a_retry_of_a_creation_succeeds_and_one_of_not_found_does_not(deployed):
    for duplicate in False, True:
        async with deployed(define(creates=[Open])) as accounts:
            with pytest.raises(wow.NotFound):
                await accounts.send("a", Deposit(1), request_id="early")
            assert (await accounts.send("a", Open(), request_id="open")).duplicate == duplicate


async def test_a_defect_or_a_conflict_leaves_no_receipt(deployed, program):
    async with deployed(program) as accounts:
        with pytest.raises(wow.DefectError):
            await accounts.send("a", Divide(0), request_id="r")
        with pytest.raises(wow.VersionConflict):
            await accounts.send("a", Deposit(1), request_id="r", expected_version=3)
        assert not (await accounts.send("a", Deposit(1), request_id="r")).duplicate


async def test_each_id_and_sender_has_its_own_requests(deployed):
    requests = [("a", "r", None), ("b", "r", None), ("a", "r", "s"), ("a", "rs", None)]
    for duplicate in False, True:
        async with deployed() as accounts:
            for id, request_id, sender in requests:
                answer = await accounts.send(id, Deposit(1), request_id=request_id, sender=sender)
                assert answer.duplicate == duplicate


async def test_retries_beside_the_first_try_apply_once(deployed, program, either_clock):
    async with deployed(program) as accounts, trio.open_nursery() as nursery:
        calls = [
            await start(nursery, accounts.send, "a", Deposit(1), request_id="r") for _ in range(5)
        ]
    assert [call.outcome for call in calls] == [
        wow.Committed(1, (Deposited(1),), duplicate=n > 0) for n in range(5)
    ]


async def test_a_retry_applies_if_the_try_ahead_of_it_is_cancelled(deployed, autojump_clock):
    async with deployed(slow_account) as accounts, trio.open_nursery() as nursery:
        first = await start(nursery, accounts.send, "a", Deposit(1, 5.0), request_id="r")
        second = await start(nursery, accounts.send, "a", Deposit(1, 5.0), request_id="r")
        await trio.sleep(1)
        first.scope.cancel()
    assert (first.outcome, second.outcome) == ("cancelled", wow.Committed(1, (Deposited(1),)))


async def test_no_answer_rests_on_an_old_retry(deployed, program, either_clock):
    async with deployed(program) as accounts:
        await accounts.send("a", Deposit(100), request_id="old")
        await accounts.send("a", Withdraw(100))
        for n in range(60):
            await accounts.send("a", DepositEach(()), request_id=str(n))
        async with trio.open_nursery() as nursery:
            old = await start(nursery, accounts.send, "a", Deposit(100), request_id="old")
            spend = await start(nursery, accounts.send, "a", Withdraw(100), request_id="spend")
            new = await start(nursery, accounts.send, "a", Deposit(1), expected_version=2)
        assert await accounts.read("a") == Account(1)
    assert old.outcome == wow.Committed(1, (Deposited(100),), duplicate=True)
    assert spend.outcome.details == {"balance": 0}
    assert new.outcome.version == 3


async def test_an_async_decide_runs_once_for_a_retry_queued_far_behind_its_first_try(
    deployed, autojump_clock
):
    decided = []

    async def noting(state: Account, command: Command, ctx):
        decided.append(ctx.request_id)
        return await decide_slowly(state, command, ctx)

    async with deployed(define(decide=noting)) as accounts, trio.open_nursery() as nursery:
        for request_id in ["ahead", "r", *map(str, range(100)), "r"]:
            last = await start(nursery, accounts.send, "a", Deposit(1, 1.0), request_id=request_id)
    assert last.outcome.duplicate
    assert decided.count("r") == 1


@pytest.mark.parametrize("passivate", [30, math.inf])
@pytest.mark.parametrize(
    ("of_runtime", "of_send", "kept"),
    [({}, {}, 7 * DAY), ({"keep_receipts": 60}, {}, 60), ({}, {"keep_receipt": 60}, 60)],
)
async def test_a_receipt_is_kept_for_its_time_and_no_longer(
    deployed, autojump_clock, passivate, of_runtime, of_send, kept
):
    async with deployed(passivate=passivate, **of_runtime) as accounts:
        for wait, version in (0, 1), (kept - 1, 1), (2, 2), (1, 2):
            await trio.sleep(wait)
            answer = await accounts.send("a", Deposit(1), request_id="r", **of_send)
            assert answer.version == version


async def test_a_receipt_can_be_kept_for_ever(deployed, autojump_clock):
    for duplicate in False, True:
        async with deployed() as accounts:
            answer = await accounts.send("a", Deposit(1), request_id="r", keep_receipt=math.inf)
            assert answer.duplicate == duplicate
        await trio.sleep(36500 * DAY)


async def test_a_receipt_may_expire_before_it_is_committed(deployed, mock_clock):
    def decide_in_two_seconds(state: Account, command: Deposit, ctx: wow.Context):
        mock_clock.jump(2)
        return [Deposited(1)] * command.cents

    async with deployed(define(decide=decide_in_two_seconds)) as accounts:
        await accounts.send("a", Deposit(1))
        async with accounts.open_pipeline() as pipeline:
            for _ in range(2):
                await pipeline.send("a", Deposit(0))
                await pipeline.send("a", Deposit(1), request_id="r", keep_receipt=1)
    async with deployed() as accounts:
        answer = await accounts.send("a", Deposit(1), request_id="r")
        assert (answer.version, answer.duplicate) == (3, True)


async def test_old_retries_in_a_long_queue_all_get_their_first_answers(deployed, autojump_clock):
    async def send(n):
        answer = await accounts.send("a", Deposit(n), request_id=str(n))
        assert first_versions.setdefault(n, answer.version) == answer.version

    first_versions = {}
    async with deployed() as accounts, trio.open_nursery() as nursery:
        for n in range(100):
            nursery.start_soon(send, n)
    for fresh in range(1000, 5000, 1000):
        async with deployed(max_batch=4) as accounts, trio.open_nursery() as nursery:
            for n in [*range(100)] * 3 + [*range(fresh, fresh + 400)]:
                nursery.start_soon(send, n)
    assert sorted(first_versions.values()) == list(range(1, 1701))


async def test_the_time_that_a_decide_awaits_is_not_taken_from_its_receipt(
    deployed, autojump_clock
):
    async def slow(state: Account, command: Deposit, ctx: wow.Context):
        await trio.sleep(60)
        return [Deposited(command.cents)]

    async with deployed(define(decide=slow), keep_receipts=10) as accounts:
        await accounts.send("a", Deposit(1), request_id="r")
        assert (await accounts.send("a", Deposit(1), request_id="r")).duplicate
