import math

import pytest
import trio
from bank import account
from following import Handler, backlog, deposit, status

import wow

ONCE = wow.Retry(attempts=1)


def taking(seconds):
    async def handler(record):
        await trio.sleep(seconds)

    return handler


async def test_a_caller_waits_until_its_command_is_handled(deployed, either_clock):
    handler = Handler()
    async with deployed() as accounts:
        await accounts.consumers.subscribe("mail", handler)
        for cents in range(5):
            await deposit(accounts, a=[cents])
            await accounts.consumers.wait_for("mail", "a")
            assert handler.handled[-1] == ("a", cents)
        with pytest.raises(wow.NotFound):
            await accounts.consumers.wait_for("absent")


async def test_a_failing_record_backs_off_then_parks_only_its_id(deployed, autojump_clock, caplog):
    handler = Handler(13)
    async with deployed() as accounts:
        await deposit(accounts, a=[1, 13, 2], b=[3])
        await accounts.consumers.subscribe("mail", handler, concurrency=1)
        await trio.sleep(0.01)
        assert handler.handled == [("a", 1), ("b", 3)]
        await deposit(accounts, a=[4], b=[5])
        await accounts.consumers.wait_for("mail", "b")
        assert handler.handled[2:] == [("b", 5)]
        assert handler.failed_at == pytest.approx([0, 0.1, 0.3, 0.7, 1.5])
        [parked] = (await status(accounts, "mail")).parked
        assert (parked.id, parked.version, parked.error) == ("a", 2, "ValueError: cannot take 13")
        with pytest.raises(wow.Suspended, match="account 'a' is parked by consumer 'mail'"):
            await accounts.consumers.wait_for("mail", "a")
    assert "has parked 'a' after ValueError" in caplog.text
    assert "cannot take" not in caplog.text


@pytest.mark.parametrize("batch_size", [1, 1000])
@pytest.mark.parametrize(("action", "taken"), [("resume", [13, 2, 4, 6]), ("skip", [2, 4, 6])])
async def test_a_parked_id_goes_on_in_order(deployed, autojump_clock, action, taken, batch_size):
    handler = Handler(13)
    async with deployed() as accounts:
        await deposit(accounts, a=[1, 13, 2], b=[3], c=[13])
        await accounts.consumers.subscribe("mail", handler, retry=ONCE, batch_size=batch_size)
        await deposit(accounts, a=[4])
        await trio.sleep(1)
        handler.poison, handler.handled = set(), []
        assert await getattr(accounts.consumers, action)("mail", "a")
        await deposit(accounts, a=[6])
        await accounts.consumers.wait_for("mail", "a")
        assert handler.handled == [("a", cents) for cents in taken]
        assert [it.id for it in (await status(accounts, "mail")).parked] == ["c"]
        assert not await getattr(accounts.consumers, action)("mail", "a")


async def test_ids_resumed_while_nothing_ran_go_on_or_park_again(deployed, autojump_clock):
    async with deployed() as accounts:
        await deposit(accounts, a=[13, 1, 14, 2], b=[13])
        await accounts.consumers.subscribe("mail", Handler(13), retry=ONCE)
        await trio.sleep(1)
    async with deployed() as accounts:
        with pytest.raises(wow.DefinitionError, match="has parked ids"):
            await backlog(accounts, "mail")
        assert await accounts.consumers.resume("mail") == 2
        await accounts.consumers.subscribe("mail", handler := Handler(14), retry=ONCE)
        await trio.sleep(1)
        assert sorted(handler.handled) == [("a", 1), ("a", 13), ("b", 13)]
        assert [(it.id, it.version) for it in (await status(accounts, "mail")).parked] == [("a", 3)]


async def test_a_record_that_failed_before_a_crash_is_tried_again(deployed, autojump_clock):
    failing = Handler(13)
    with trio.move_on_after(0.2):
        async with deployed() as accounts:
            await deposit(accounts, a=[13, 2])
            await accounts.consumers.subscribe("mail", failing)
            await trio.sleep_forever()
    assert len(failing.failed_at) == 2
    async with deployed() as accounts:
        await accounts.consumers.subscribe("mail", handler := Handler())
        await accounts.consumers.wait_for("mail")
    assert handler.handled == [("a", 13), ("a", 2)]


async def test_a_handler_that_hangs_times_out(deployed, autojump_clock):
    async with deployed() as accounts:
        await deposit(accounts, a=[1])
        retry = wow.Retry(attempts=2, time_limit=5)
        await accounts.consumers.subscribe("mail", taking(math.inf), retry=retry)
        with pytest.raises(wow.Suspended):
            await accounts.consumers.wait_for("mail")
        assert trio.current_time() == pytest.approx(10.1)


async def test_past_max_parked_a_record_is_retried_until_it_succeeds(deployed, autojump_clock):
    handler = Handler(13, 14)
    async with deployed() as accounts:
        await deposit(accounts, a=[13], b=[14])
        retry = wow.Retry(attempts=1, max_parked=1)
        await accounts.consumers.subscribe("mail", handler, retry=retry)
        await trio.sleep(600)
        handler.poison = set()
        await trio.sleep(60)
        assert len(handler.handled) == len((await status(accounts, "mail")).parked) == 1


async def test_only_so_many_ids_are_in_hand_at_once(deployed, autojump_clock):
    async with deployed() as accounts:
        await deposit(accounts, **{f"a{n}": [1, 2] for n in range(6)})
        await accounts.consumers.subscribe("mail", taking(1), concurrency=3)
        await accounts.consumers.wait_for("mail")
        assert trio.current_time() == 4


async def test_erasing_a_parked_id_frees_its_next_life(deployed, autojump_clock):
    handler = Handler(13)
    async with deployed() as accounts:
        await accounts.consumers.subscribe("mail", handler, erased=handler.erased, retry=ONCE)
        await deposit(accounts, a=[13])
        await trio.sleep(1)
        await accounts.erase("a")
        await deposit(accounts, a=[1])
        await trio.sleep(1)
        assert handler.handled == [("a", "erased"), ("a", 1)]
        assert (await status(accounts, "mail")).parked == ()


async def test_an_erasure_that_fails_is_parked_like_a_record(deployed, autojump_clock):
    handler = Handler("a")
    async with deployed() as accounts:
        await deposit(accounts, a=[1])
        await accounts.consumers.subscribe("mail", handler, erased=handler.erased, retry=ONCE)
        await accounts.consumers.wait_for("mail")
        await accounts.erase("a")
        await deposit(accounts, a=[2])
        await trio.sleep(1000)
        handler.poison = set()
        await accounts.consumers.resume("mail", "a")
        await accounts.consumers.wait_for("mail")
    assert handler.handled == [("a", 1), ("a", "erased"), ("a", 2)]


async def test_a_failed_read_is_shown_and_tried_again(tap, autojump_clock):
    async with tap.open_runtime() as runtime:
        accounts = await runtime.deploy(account)
        subscription = await accounts.consumers.subscribe("mail", handler := Handler())
        tap.errors["read_log"] = error = wow.StoreError("the disk hiccupped.")
        await deposit(accounts, a=[1])
        await trio.sleep(0.01)
        assert subscription.error is error
        await trio.sleep(1)
        assert (subscription.error, handler.handled) == (None, [("a", 1)])


async def test_a_stopped_subscription_frees_its_name(deployed, autojump_clock):
    async with deployed() as accounts:
        subscription = await accounts.consumers.subscribe("mail", handler := Handler())
        with pytest.raises(trio.BusyResourceError):
            await accounts.consumers.subscribe("mail", handler)
        await subscription.stop()
        await deposit(accounts, a=[1])
        assert (len(await backlog(accounts, "mail")), handler.handled) == (1, [])


async def test_each_record_has_a_time_limit_of_its_own(deployed, autojump_clock):
    async def handler(record):
        await trio.sleep(4)
        autojump_clock.jump(record.event.cents)  # It returns before it is told of the deadline.

    async with deployed() as accounts:
        await deposit(accounts, a=[0, 0, 9, 0])
        retry = wow.Retry(attempts=1, time_limit=5)
        await accounts.consumers.subscribe("mail", handler, retry=retry)
        await accounts.consumers.wait_for("mail")
        assert trio.current_time() == 25


async def test_waiting_for_an_id_searches_a_backlog_only_once(tap, autojump_clock):
    async with tap.open_runtime() as runtime:
        accounts = await runtime.deploy(account)
        await deposit(accounts, a=range(50), b=[1])
        pages, read_log = [], tap.read_log
        tap.read_log = lambda *range: pages.append(page := read_log(*range)) or page
        await accounts.consumers.subscribe("mail", taking(1), batch_size=1)
        await accounts.consumers.wait_for("mail", "b")
        assert trio.current_time() == 51
        assert sum(len(page.bodies) for page in pages) < 3 * 51
