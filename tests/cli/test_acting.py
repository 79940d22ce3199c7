import io
import os
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
import trio
import trustme
from fixtures import market

import wow
import wow.query

TOKEN = "the operator's token"


@pytest.fixture
def application(cli, file_store, monkeypatch):
    monkeypatch.setenv("WOW_OPERATOR_TOKEN", TOKEN)

    @asynccontextmanager
    async def application(scheme="wow", **options):
        async with wow.open_runtime(file_store, **market.OPTIONS) as runtime:
            till = await runtime.deploy(market.TILL)
            order = await runtime.deploy(market.orders(buggy=True), operations=market.OPERATIONS)
            handles = [till, order]
            async with wow.query.open_server(
                handles, port=0, operator_token=TOKEN, **options
            ) as server:

                async def act(command, *arguments):
                    address = f"{scheme}://127.0.0.1:{server.port}"
                    return await trio.to_thread.run_sync(cli, command, address, *arguments)

                yield act, *handles

    return application


def consumers(cli, store):
    return {it["name"]: it for it in cli("consumers", store, "--json").json}


async def test_a_suspended_id_is_resumed_or_discarded_through_the_server(application):
    async with application() as (act, _, order):
        again = await act("resume", "order", "o-2")
        assert (again.code, again.out) == (1, "order 'o-2': suspended again.\n")
        assert (await act("discard", "order", "o-2", "--json")).json == [{"outcome": "discarded"}]
        assert await order.suspended() == []
        assert (await act("resume", "order", "o-2")).code == 3


async def test_consumers_are_repaired_through_the_server(application):
    async with application() as (act, till, _):
        assert (await act("skip", "till", "t-2", "--consumer", "mail")).code == 0
        assert (await act("resume", "till", "--consumer", "tips")).out == "Resumed 1 parked id.\n"
        assert (await act("remove", "till", "--consumer", "sales", "-y")).code == 0
        assert (await act("reset", "till", "--consumer", "board", "-y")).code == 6  # pruned
        assert (await act("reset", "till", "--consumer", "nobody", "-y")).code == 3
        assert (await act("reset", "till", "--consumer", "audit", "-y")).code == 0
        found = {it.name: it for it in await till.consumers.list()}
        assert "sales" not in found
        assert found["mail"].parked[0].resumed
        assert found["tips"].parked[0].resumed
        assert found["audit"].lag >= 10
        async with till.consume("audit"):
            assert "is running" in (await act("reset", "till", "--consumer", "audit", "-y")).err


async def test_erasing_needs_a_yes(application, monkeypatch):
    async with application() as (act, till, _):
        assert (await act("erase", "till", "t-1")).code == 6
        for answer, code, version in ("n\n", 6, 3), ("", 130, 3), ("y\n", 0, 0):
            terminal = io.StringIO(answer)
            terminal.isatty = lambda: True
            monkeypatch.setattr("sys.stdin", terminal)
            assert (await act("erase", "till", "t-1")).code == code
            assert await till.version("t-1") == version
        assert (await act("erase", "till", "t-1", "--yes")).code == 3


async def test_a_sweep_and_a_compaction_remove_what_nobody_needs(application, cli, file_store):
    async with application() as (act, till, _):
        await till.send("a secret", market.Sell(1, "a secret note"))
        await act("erase", "till", "a secret", "--no-compact", "--yes")
        await act("reset", "till", "--consumer", "board", "--to", "end", "--yes")
        assert (await act("sweep")).code == (await act("compact")).code == 0
    assert cli("programs", file_store, "--json").json[1]["topics"]["total"] <= 1
    assert b"a secret note" not in await trio.Path(file_store).read_bytes()


async def test_health_is_reported(application):
    async with application() as (act, *_):
        ran = await act("health", "--json")
        assert (ran.code, ran.json[0]["ok"]) == (0, True)
        assert (await act("health")).out.split()[:2] == ["status", "ok"]


async def test_an_action_needs_the_right_token_even_on_loopback(application, monkeypatch):
    async with application() as (act, _, order):
        monkeypatch.setenv("WOW_OPERATOR_TOKEN", "a guess")
        assert (await act("discard", "order", "o-2")).code == 6
        monkeypatch.delenv("WOW_OPERATOR_TOKEN")
        assert "WOW_OPERATOR_TOKEN" in (await act("discard", "order", "o-2")).err
        assert await order.suspended() == ["o-2"]
        await trio.Path("token").write_text(f"{TOKEN}\n")
        assert (await act("discard", "order", "o-2", "--token-file", "token")).code == 0
    assert (await act("health", "--token-file", "token")).code == 5


async def test_tls_trusts_only_the_given_authority(application):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path("ca.pem")
    async with application("wow+tls", ssl_context=tls) as (act, *_):
        assert (await act("health")).code == 5
        assert (await act("health", "--ca-file", "ca.pem")).code == 0


@pytest.mark.parametrize("address", ["wow://", "wow://127.0.0.1", "wow://127.0.0.1:x", "wow://["])
def test_a_malformed_address_is_a_usage_error(cli, address):
    assert cli("health", address).code == 2


def test_consumers_are_repaired_in_a_stopped_store(cli, store, tmp_path):
    assert cli("skip", store, "till", "t-2", "--consumer", "mail").code == 0
    assert cli("skip", store, "till", "t-2", "--consumer", "mail").code == 3
    assert cli("resume", store, "till", "t-1", "--consumer", "tips").code == 0
    assert cli("reset", store, "till", "--consumer", "board", "-y").code == 6  # pruned
    assert cli("reset", store, "till", "--consumer", "audit", "-y").code == 0
    assert cli("remove", store, "till", "--consumer", "sales", "-y").code == 0
    assert cli("remove", store, "till", "--consumer", "sales", "-y").code == 3
    found = consumers(cli, store)
    assert (found["audit"]["lag"], found["tips"]["parked"][0]["resumed"]) == (10, True)
    assert market.run(market.carry_on, store, tmp_path / "new.db")["mail"] == [("t-2", 3)]


def test_a_stopped_stores_topics_are_pruned_only_on_request(cli, store):
    cli("reset", store, "till", "--consumer", "board", "--to", "end", "--yes")
    for command, left in (["sweep"], 6), (["compact"], 6), (["sweep", "--prune-topics"], 0):
        assert cli(*command, store).code == 0
        assert cli("programs", store, "--json").json[1]["topics"] == {"total": left}


def test_what_needs_the_applications_code_says_so(cli, file_store):
    before = Path(file_store).read_bytes()
    for command in "resume", "discard", "erase":
        ran = cli(command, file_store, "order", "o-2")
        assert ran.code == 6
        assert "Start the application" in ran.err
    assert Path(file_store).read_bytes() == before


async def test_a_running_store_is_not_changed_behind_its_application(cli, store):
    async with wow.open_runtime(store, **market.OPTIONS):
        commands = [["reset", "till", "--consumer", "audit", "-y"]]
        if not store.startswith("postgresql:"):  # There, a compaction is one more node's.
            commands.append(["compact"])
        for command, *rest in commands:
            ran = await trio.to_thread.run_sync(partial(cli, command, store, *rest))
            assert ran.code == 6
            assert "wow://HOST:PORT" in ran.err


def test_a_command_that_is_terminated_as_it_waits_prints_no_traceback():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        address = f"wow://127.0.0.1:{silent.getsockname()[1]}"
        command, env = (
            [sys.executable, "-m", "wow", "health", address],
            {"WOW_OPERATOR_TOKEN": TOKEN},
        )
        with (
            subprocess.Popen(command, env=os.environ | env, stderr=subprocess.PIPE) as child,
            silent.accept()[0] as connection,
        ):
            connection.recv(1)
            child.terminate()
            assert (child.stderr.read(), child.wait()) == (b"", -signal.SIGTERM)
