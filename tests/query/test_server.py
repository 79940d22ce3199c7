import ssl
import struct
from pathlib import Path

import pytest
import trio
import trio.testing
import trustme
from bank import Account, Annotate, Deposit, account, define, slow_account
from wire import connected, get, request, serving, until

import wow
import wow.query

FIVE = {"version": 1, "value": {"cents": 5}}


def padded(state: Account) -> str:
    return "x" * state.cents


async def test_a_get_gives_exactly_the_version_and_the_value(location):
    async with serving(location=location) as (_, server), connected(server) as peer:
        assert await peer.ask(get(), 2**64 - 1) == (1, 2**64 - 1, FIVE)


async def test_the_client_in_the_manual_works():
    page = await trio.Path(Path(__file__).parents[2], "docs/query-protocol.md").read_text("utf-8")
    exec(page.partition("```python")[2].partition("```")[0], example := {})
    async with serving() as (_, server):
        got = await trio.to_thread.run_sync(example["get"], server.port, "account", "a-1")
    assert got == (1, FIVE)


async def test_a_cold_get_does_not_activate_the_id(location):
    async with serving(location=location):
        pass
    async with wow.open_runtime(location) as runtime:
        handle = await runtime.deploy(account)
        async with wow.query.open_server([handle], port=0) as server, connected(server) as peer:
            assert await peer.ask(get()) == (1, 1, FIVE)
            assert not handle._deployment.lanes


async def test_bad_requests_fail_alone():
    query = {"op": "query", "program": "account", "index": "cents"}
    cases = [
        (get("absent"), "unknown_key"),
        (get(program="other"), "unknown_program"),
        (get(op="drop"), "unknown_operation"),
        (get(op="erase"), "forbidden"),
        (query | {"index": "other"}, "unknown_index"),
        *((query | it, "bad_request") for it in ({"after": "?"}, {"equal": {}}, {"limit": 1001})),
        (query | {"equal": {"$type": "Account"}}, "bad_request"),
        (query | {"above": [0] * 300_000}, "bad_request"),
        (query | {"starts_with": 5}, "bad_request"),
        ({"op": "get_many", "program": "account", "ids": ["a"] * 1001}, "bad_request"),
        *((get(id), "bad_request") for id in ("", 5, "a\0", "a" * 1025, "\ud800")),
        (b'{"op":"query","equal":' + b"9" * 9000 + b"}", "bad_request"),
        (b'{"op":"query","equal":1e999}', "bad_request"),
        (get(**{"é" * 9000: 1}), "bad_request"),
        (get(extra=1), "bad_request"),
        (get(op="history", after=2**70), "bad_request"),
        *((it, "bad_request") for it in (b"", b"{", b"[]", b"{}", b'{"op":"\xff"}')),
        (b'{"op":"query","equal":' + b"[" * 100_000, "bad_request"),
    ]
    program = define(indexes={"cents": lambda state: state.cents})
    async with serving(program) as (_, server), connected(server) as peer:
        for body, code in cases:
            kind, number, failure = await peer.ask(body, 9)
            assert (kind, number, failure["error"]) == (2, 9, code), failure
            assert set(failure) == {"error", "message"}
        assert await peer.ask(get()) == (1, 1, FIVE)


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ((0,), "bad_length"),
        ((15,), "bad_length"),
        ((2**20 + 1,), "bad_length"),
        ((16, 2), "unknown_version"),
        ((16, 1, 1), "bad_type"),
    ],
)
async def test_a_fatal_failure_is_reported_after_earlier_answers_and_then_closes(words, error):
    async with serving() as (_, server), connected(server) as peer:
        await peer.send(request(1, get("cold")) + struct.pack(f">{len(words)}I", *words))
        assert (await peer.frame())[2]["error"] == "unknown_key"
        assert await peer.fatal_failure() == error


async def test_the_largest_request_is_taken_and_a_client_that_sent_more_learns_why_not():
    largest = b'{"op":"get","program":"account","id":"a-1"}'.ljust(2**20 - 16)
    async with serving() as (_, server), connected(server) as peer:
        assert await peer.ask(largest) == (1, 1, FIVE)
        await peer.send(request(2, largest + b" "))
        assert await peer.fatal_failure() == "bad_length"


async def test_every_pipelined_request_is_answered_although_the_client_has_stopped_sending():
    async with serving(max_in_flight=2) as (_, server), connected(server) as peer:
        await peer.send(b"".join(request(n, get(f"a-{n % 3}")) for n in range(300)))
        await peer.stream.send_eof()
        kinds = {number: kind for kind, number, _ in [await peer.frame() for _ in range(300)]}
        assert kinds == {n: 1 if n % 3 == 1 else 2 for n in range(300)}
        assert await peer.stream.receive_some() == b""


async def test_cold_gets_that_arrive_together_are_loaded_together(monkeypatch):
    async with serving() as (handle, server), connected(server) as peer:
        store, loads = handle._deployment.kernel.storage.store, []
        streams = store.streams
        monkeypatch.setattr(store, "streams", lambda it: loads.append(it) or streams(it))
        await peer.send(b"".join(request(n, get(f"cold-{n}")) for n in range(100)))
        assert {(await peer.frame())[2]["error"] for _ in range(100)} == {"unknown_key"}
    assert 1 <= len(loads) <= 3


async def test_a_get_does_not_wait_for_a_busy_lane():
    async with (
        serving(slow_account) as (handle, server),
        connected(server) as peer,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(handle.send, "a-1", Deposit(1, pause=1000))
        await trio.testing.wait_all_tasks_blocked()
        assert await peer.ask(get()) == (1, 1, FIVE)
        nursery.cancel_scope.cancel()


async def test_a_get_does_not_see_a_change_before_it_is_synced(tap):
    async with tap.open_runtime() as runtime:
        handle = await runtime.deploy(account)
        await handle.send("a-1", Deposit(5))
        async with wow.query.open_server([handle], port=0) as server, connected(server) as peer:
            async with trio.open_nursery() as nursery:
                tap.hold()
                nursery.start_soon(handle.send, "a-1", Deposit(1))
                await tap.wait_until_holding()
                during = await peer.ask(get())
                tap.release()
            assert during[2] == FIVE
            assert (await peer.ask(get()))[2]["version"] == 2


@pytest.mark.parametrize("op", ["get", "watch"])
async def test_a_failing_view_tells_the_client_and_the_log_nothing_private(op, caplog):
    secret = "hunter2"

    def view(state: Account) -> int:
        raise KeyError(secret)

    async with serving(define(view=view)) as (_, server), connected(server) as peer:
        kind, _, failure = await peer.ask(get(op=op))
    assert (kind, failure["error"]) == (2, "defect")
    assert "KeyError" in caplog.text
    assert "in view" in caplog.text
    assert secret not in failure["message"] + caplog.text


async def test_a_reply_past_the_limit_fails_alone():
    async with serving(define(view=padded)) as (handle, server), connected(server) as peer:
        await handle.send("big", Deposit(2**20))
        await handle.send("huge", Deposit(2**24))
        many = {"op": "get_many", "program": "account", "ids": ["big"] * 1000}
        for body in (many, get("huge")):
            assert (await peer.ask(body))[2]["error"] == "too_large"
        assert (await peer.ask(get()))[2]["value"] == "xxxxx"


async def test_a_client_that_does_not_read_is_held_back_and_costs_only_itself():
    async with serving(define(view=padded)) as (handle, server):
        await handle.send("big", Deposit(2**19))
        async with connected(server) as slow, connected(server) as other:
            await slow.send(b"".join(request(n, get("big")) for n in range(500)))
            await until(lambda: server.statistics().requests)
            await trio.testing.wait_all_tasks_blocked(0.05)
            assert server.statistics().requests < 100
            assert (await other.ask(get()))[0] == 1
            assert [(await slow.frame())[1] for _ in range(100)] == list(range(100))
        await until(lambda: not server.statistics().open_connections)


async def test_a_frame_that_trickles_in_times_out_and_an_idle_connection_does_not(mock_clock):
    async with serving() as (_, server), connected(server) as idle, connected(server) as slow:
        for byte in request(1, get())[:2]:
            await slow.send(bytes([byte]))
            await trio.testing.wait_all_tasks_blocked(0.02)
            mock_clock.jump(16)
        assert await slow.fatal_failure() == "timeout"
        assert await idle.ask(get()) == (1, 1, FIVE)


async def test_a_connection_past_the_limit_is_told_so_until_a_place_is_free():
    async with serving(max_connections=1) as (_, server):
        async with connected(server) as first:
            await first.ask(get())
            async with connected(server) as second:
                assert await second.fatal_failure() == "too_many_connections"
        await until(lambda: not server.statistics().open_connections)
        async with connected(server) as third:
            assert await third.ask(get()) == (1, 1, FIVE)


async def test_watches_are_bounded_and_nothing_follows_an_unwatch():
    async with (
        serving(max_watches=1, max_in_flight=1) as (handle, server),
        connected(server) as peer,
    ):
        assert await peer.ask(get(op="watch"), 1) == (1, 1, FIVE)
        assert (await peer.ask(get(op="watch"), 2))[2]["error"] == "too_many_watches"
        assert (await peer.ask(get("cold"), 3))[2]["error"] == "unknown_key"
        await handle.send("a-1", Annotate("seen"))
        assert await peer.frame() == (1, 1, FIVE | {"version": 2})
        assert await peer.ask({"op": "unwatch", "request": 1}, 4) == (1, 4, {})
        await handle.send("a-1", Annotate("unseen"))
        assert await peer.ask(get(op="watch"), 5) == (1, 5, FIVE | {"version": 3})


async def test_a_closed_runtime_is_reported_and_not_read_from_memory():
    async with wow.open_runtime("memory:") as runtime:
        handle = await runtime.deploy(account)
        await handle.send("a-1", Deposit(5))
    async with wow.query.open_server([handle], port=0) as server, connected(server) as peer:
        for op in ("get", "history", "watch"):
            assert (await peer.ask(get(op=op)))[2]["error"] == "closed"
        many = {"op": "get_many", "program": "account", "ids": ["a-1"]}
        assert (await peer.ask(many))[2].get("error") == "closed"


@pytest.mark.parametrize(
    "first",
    [
        get(),
        b"nonsense",
        {"op": "hello"},
        {"op": "hello", "token": "wröng"},
        {"op": "hello", "operator_token": "right"},
        {"op": "hello", "token": "right", "operator_token": ""},
    ],
)
async def test_a_refused_token_is_fatal_and_nothing_behind_it_is_answered(first):
    async with serving(token="right") as (_, server), connected(server) as peer:
        await peer.send(request(1, first) + request(2, get()))
        assert await peer.fatal_failure() == "refused_token"


async def test_a_connection_that_never_gives_its_token_times_out(mock_clock):
    async with serving(token="right") as (_, server), connected(server) as peer:
        await trio.testing.wait_all_tasks_blocked(0.02)
        mock_clock.jump(31)
        assert await peer.fatal_failure() == "timeout"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.invalid"])
async def test_any_address_but_loopback_is_refused_without_a_good_token_and_tls(host, monkeypatch):
    monkeypatch.delattr(trio, "open_tcp_listeners")  # so that a broken guard cannot listen
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    for options, problem in [
        ({}, "needs a token and TLS"),
        ({"token": "t" * 32}, "needs a token and TLS"),
        ({"ssl_context": tls, "operator_token": "t" * 32}, "needs a token and TLS"),
        ({"ssl_context": tls, "token": "short"}, "at least 16 characters"),
    ]:
        with pytest.raises(ValueError, match=problem):
            async with wow.query.open_server([], host=host, port=0, **options):
                pass
    with pytest.raises(ValueError, match="needs TLS"):
        async with wow.query.open_client(host, port=1, token="t" * 32):
            pass


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"token": ""}, "token must not be empty"),
        ({"token": "same", "operator_token": "same"}, "must differ"),
        ({"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, "must be a server's"),
        ({"expose_history": ["account"]}, "among the handles"),
        ({"max_in_flight": 0}, "max_in_flight"),
        ({"port": 70_000}, "port"),
    ],
)
async def test_a_bad_option_is_named(options, problem):
    with pytest.raises((ValueError, wow.InvalidValueError), match=problem):
        async with serving(**options):
            pass


async def test_tls_serves_a_client_that_trusts_it_and_survives_those_that_do_not():
    authority = trustme.CA()
    ours, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(ours)
    async with serving(token="right", ssl_context=ours) as (_, server):

        async def read(**options):
            async with wow.query.open_client(port=server.port, **options) as client:
                return (await client.get("account", "a-1")).value

        with pytest.raises(wow.query.DisconnectedError):
            await read(token="right")
        with pytest.raises(wow.query.DisconnectedError, match="certificate verify failed"):
            await read(token="right", ssl_context=theirs)
        authority.configure_trust(theirs)
        with pytest.raises(wow.query.DisconnectedError, match="token is wrong"):
            await read(token="wrong", ssl_context=theirs)
        assert await read(token="right", ssl_context=theirs) == {"cents": 5}


async def test_an_error_leaves_the_block_as_itself_and_the_port_is_closed():
    with pytest.raises(KeyError):
        async with serving() as (_, server), wow.query.open_client(port=server.port) as client:
            await client.get("account", "a-1")
            raise KeyError
    async with serving(port=server.port) as (_, again):
        assert again.port == server.port
