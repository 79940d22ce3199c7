import enum
from contextlib import asynccontextmanager
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import attrs
import pytest
import trio
import trio.testing
from bank import Account, Deposit, DepositEach, Deposited, Event, account, define, start
from wire import Peer, serving, until

import wow
from wow.query import (
    DisconnectedError,
    Match,
    RequestError,
    Versioned,
    open_client,
    open_server,
)


@attrs.frozen
class Summary:
    in_credit: bool


def summary(state: Account) -> Summary:
    return Summary(state.cents > 0)


@asynccontextmanager
async def served(program=account, **options):
    async with (
        serving(program, **options) as (handle, server),
        open_client(port=server.port) as client,
    ):
        yield handle, client


@asynccontextmanager
async def scripted():
    """A client, and a way to accept its connections and answer them by hand."""
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener, open_client(port=listener.socket.getsockname()[1]) as client:
        yield client, listener.accept


async def test_a_value_comes_as_json_or_as_the_type_given():
    async with served() as (_, client):
        assert await client.get("account", "a-1") == Versioned(1, {"cents": 5})
        assert await client.get("account", "a-1", as_type=Account) == Versioned(1, Account(5))
        with pytest.raises(wow.InvalidValueError):
            await client.get("account", "a-1", as_type=Summary)
        with pytest.raises(wow.NotFound, match="account 'absent'"):
            await client.get("account", "absent")


async def test_get_many_leaves_out_absent_ids():
    async with served() as (_, client):
        found = await client.get_many("account", ["absent", "a-1"], as_type=Account)
        assert found == {"a-1": Versioned(1, Account(5))}


async def test_a_long_history_is_fetched_in_pages_and_its_union_is_tagged():
    async with served() as (handle, client):
        await handle.send("a-1", DepositEach(tuple(range(2100))))
        assert await client.history("account", "a-1", as_type=Event) == await handle.history("a-1")
        (record,) = await client.history("account", "a-1", after=3, limit=1)
        assert (record.version, record.event) == (4, {"$type": "Deposited", "cents": 2})
        assert await client.history("account", "a-1", after=5000) == []
        with pytest.raises(wow.NotFound):
            await client.history("account", "absent")


async def test_a_view_hides_the_state_and_the_history_unless_that_is_exposed():
    program = define(view=summary, indexes={"cents": lambda state: state.cents})
    async with served(program) as (handle, client):
        shown = {"in_credit": True}
        assert (await client.get("account", "a-1")).value == shown
        assert (await client.query("account", "cents")).matches == (Match("a-1", 1, shown),)
        with pytest.raises(RequestError, match="expose_history"):
            await client.history("account", "a-1")
        async with (
            open_server([handle], port=0, expose_history=[handle]) as server,
            open_client(port=server.port) as trusted,
        ):
            (record,) = await trusted.history("account", "a-1", as_type=Event)
        assert record.event == Deposited(5)


async def test_an_entity_has_a_value_and_no_history():
    def init(cents: int, ctx: wow.Context) -> Account:
        return Account(cents)

    def update(state: Account, message: Deposit, ctx: wow.Context) -> Account:
        return state

    async with wow.open_runtime("memory:") as runtime:
        purses = await runtime.deploy(wow.Entity("purse", init=init, update=update))
        await runtime.deploy(account)
        await purses.create("p", 3)
        async with open_server([purses], port=0) as server, open_client(port=server.port) as client:
            assert await client.get("purse", "p") == Versioned(1, {"cents": 3})
            with pytest.raises(RequestError, match="keeps no history"):
                await client.history("purse", "p")
            with pytest.raises(RequestError, match="No program named 'account'"):
                await client.get("account", "a-1")


async def test_a_query_pages_through_a_range():
    async with served(define(indexes={"cents": lambda state: state.cents})) as (handle, client):
        for cents in range(1, 5):
            await handle.send(f"b-{cents}", Deposit(cents))
        options = {"above": 1, "at_most": 4, "descending": True, "limit": 2, "as_type": Account}
        first = await client.query("account", "cents", **options)
        second = await client.query("account", "cents", after=first.next, **options)
        assert [it.value.cents for it in first.matches + second.matches] == [4, 3, 2]
        assert second.next is None


class Colour(enum.Enum):
    RED = "red"


async def test_every_kind_of_index_value_crosses_the_wire():
    values = [None, True, 2**70, 1.5, "text", b"\xff", Decimal("1.10"), UUID(int=1), Colour.RED]
    values += [date(2020, 1, 2), datetime(2020, 1, 2, tzinfo=UTC), (Colour.RED, (1, b"b"))]
    program = define(indexes={"any": lambda state: values[state.cents]})
    async with served(program) as (handle, client):
        await handle.erase("a-1")
        for number in range(len(values)):
            await handle.send(str(number), Deposit(number))
        for number, value in enumerate(values):
            page = await client.query("account", "any", equal=value)
            assert [it.id for it in page.matches] == [str(number)]
        page = await client.query("account", "any", starts_with=(Colour.RED,))
        assert [it.id for it in page.matches] == [str(len(values) - 1)]


async def test_a_watch_follows_an_id_from_absent_to_erased_and_skips_to_the_latest():
    async with served(max_watches=1) as (handle, client):
        async with client.watch("account", "new", as_type=Account) as values:
            assert await anext(values) == Versioned(0, None)
            for _ in range(5):
                await handle.send("new", Deposit(1))
            await trio.testing.wait_all_tasks_blocked(0.05)
            assert await anext(values) == Versioned(5, Account(5))
            await handle.erase("new")
            assert await anext(values) == Versioned(0, None)
        with pytest.raises(wow.ClosedError):
            await anext(values)
        async with client.watch("account", "a-1") as values:
            assert (await anext(values)).version == 1


async def test_many_tasks_share_one_connection_and_each_gets_its_own_answer():
    async with served() as (handle, client):
        for cents in range(50):
            await handle.send(f"b-{cents}", Deposit(cents))
        async with trio.open_nursery() as nursery:
            calls = [await start(nursery, client.get, "account", f"b-{n}") for n in range(50)]
        assert [call.outcome.value["cents"] for call in calls] == list(range(50))
        assert client.statistics().connections == 1


def result(number, cents):
    content = b'{"version":1,"value":%d}' % cents
    return (16 + len(content)).to_bytes(4) + b"\0\0\0\1" * 2 + number.to_bytes(8) + content


async def test_answers_find_their_callers_out_of_order_and_past_a_cancelled_call():
    async with scripted() as (client, accept), trio.open_nursery() as nursery:
        calls = [await start(nursery, client.get, "account", id) for id in "abc"]
        async with await accept() as stream:
            numbers = [(await Peer(stream).frame())[1] for _ in calls]
            calls[0].scope.cancel()
            await stream.send_all(b"".join(result(numbers[n], n) for n in (0, 2, 1)))
            await until(lambda: all(call.outcome != "in flight" for call in calls))
    assert [call.outcome for call in calls] == ["cancelled", Versioned(1, 1), Versioned(1, 2)]


@pytest.mark.parametrize(
    ("last_bytes", "error"),
    [(b"", "connection_lost"), (result(1, 1)[:-1], "connection_lost"), (b"HTTP/1.1", "bad_length")],
)
async def test_a_broken_connection_fails_every_pending_call(last_bytes, error):
    async with scripted() as (client, accept), trio.open_nursery() as nursery:
        calls = [await start(nursery, client.get, "account", id) for id in "ab"]
        async with await accept() as stream:
            for _ in calls:
                await Peer(stream).frame()
            await stream.send_all(last_bytes)
    assert [call.outcome.error for call in calls] == [error] * 2


async def test_a_client_reconnects_once_the_server_is_back():
    async with serving() as (handle, _), trio.open_nursery() as nursery:

        async def serve(port, task_status):
            with trio.CancelScope() as scope:
                async with open_server([handle], port=port) as server:
                    task_status.started((server.port, scope))
                    await trio.sleep_forever()

        port, scope = await nursery.start(serve, 0)
        async with open_client(port=port) as client:
            async with client.watch("account", "a-1") as values:
                await anext(values)
                scope.cancel()
                with pytest.raises(DisconnectedError, match="connection was lost"):
                    await anext(values)
            with pytest.raises(DisconnectedError, match="cannot be reached"):
                await client.get("account", "a-1")
            await nursery.start(serve, port)
            assert (await client.get("account", "a-1")).version == 1
            assert client.statistics().connections == 2
        nursery.cancel_scope.cancel()


async def test_closing_a_client_fails_its_pending_and_later_calls():
    async with trio.open_nursery() as nursery, scripted() as (client, _):
        call = await start(nursery, client.get, "account", "a-1")
    assert isinstance(call.outcome, wow.ClosedError)
    with pytest.raises(wow.ClosedError):
        await client.get("account", "a-1")


async def test_a_request_that_cannot_be_sent_leaves_the_connection_alone():
    async with served() as (_, client):
        for id, error in [("a" * 2**20, "too_large"), ("\ud800", "bad_request")]:
            with pytest.raises(RequestError) as caught:
                await client.get("account", id)
            assert caught.value.error == error
        await client.get("account", "a-1")
        assert client.statistics().connections == 1


@pytest.mark.parametrize("token", [None, "reader"])
async def test_only_the_operators_token_allows_actions(token):
    async with serving(token=token, operator_token="operator") as (handle, server):
        async with open_client(port=server.port, token=token) as reader:
            for action in (reader.resume, reader.discard, reader.erase):
                with pytest.raises(RequestError, match="operator's token"):
                    await action("account", "a-1")
        async with open_client(port=server.port, operator_token="reader") as pretender:
            with pytest.raises(DisconnectedError, match="operator's token is wrong"):
                await pretender.erase("account", "a-1")
        assert await handle.read("a-1") == Account(5)
        async with open_client(port=server.port, operator_token="operator") as operator:
            assert await operator.resume("account", "a-1") == "not suspended"
            assert await operator.discard("account", "a-1") == "not suspended"
            assert [await operator.erase("account", "a-1") for _ in range(2)] == [True, False]


UPKEEP = [
    ("resume_parked", "account", "audit"),
    ("skip_parked", "account", "audit", "a-1"),
    ("reset_consumer", "account", "audit"),
    ("remove_consumer", "account", "audit"),
    ("sweep",),
    ("compact",),
    ("health",),
]


async def test_upkeep_and_health_need_the_operators_token():
    async with served(operator_token="operator") as (_, reader):
        for method, *arguments in UPKEEP:
            with pytest.raises(RequestError, match="operator's token"):
                await getattr(reader, method)(*arguments)


async def test_an_action_on_a_consumer_says_why_it_is_refused():
    async with (
        serving(operator_token="operator") as (handle, server),
        open_client(port=server.port, operator_token="operator") as operator,
        handle.consume("audit"),
    ):
        codes = {"audit": "consumer_running", "absent": "unknown_consumer", "": "bad_request"}
        for name, code in codes.items():
            with pytest.raises(RequestError) as caught:
                await operator.reset_consumer("account", name)
            assert caught.value.error == code


async def test_a_server_of_two_runtimes_must_be_told_which_to_report_on():
    async with wow.open_runtime("memory:") as first:
        async with wow.open_runtime("memory:") as second:
            handles = [await first.deploy(account), await second.deploy(define("other"))]
        async with (
            open_server(handles, port=0, operator_token="operator") as server,
            open_client(port=server.port, operator_token="operator") as operator,
        ):
            assert await operator.health("account") == first.health()
            assert not (await operator.health("other")).ok
            with pytest.raises(RequestError, match="2 runtimes"):
                await operator.health()
            with pytest.raises(RequestError, match="closing or closed"):
                await operator.compact("other")


@pytest.mark.parametrize("kept", [True, False])
async def test_both_ends_keep_statistics_unless_told_not_to(kept):
    async with (
        serving(statistics=kept) as (_, server),
        open_client(port=server.port, statistics=kept) as client,
    ):
        await client.get("account", "a-1")
        await client.get_many("account", ["a-1"])
        with pytest.raises(wow.NotFound):
            await client.get("account", "absent")
        for statistics in (server.statistics(), client.statistics()):
            *counts, seconds, longest = attrs.astuple(statistics)
            assert counts == ([1, 1, 3, 2, 1] if kept else [0] * 5)
            assert seconds > longest > 0 if kept else seconds == longest == 0
