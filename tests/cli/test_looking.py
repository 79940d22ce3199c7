import os
import subprocess
import sys

import pytest
import trio
from fixtures import market

import wow


def test_programs_are_listed_with_their_sizes(cli, store):
    order, till = cli("programs", store, "--json").json
    assert (order["ids"], order["events"], order["suspended"]) == (4, None, 1)
    assert (till["ids"], till["events"], till["topics"]) == (3, 9, {"total": 6})
    assert "till aggregate 3 9 0 5 1 total (6)" in " ".join(cli("programs", store).out.split())


def test_an_entity_is_shown_with_its_work_and_failures(cli, store):
    [shown] = cli("show", store, "order", "o-1", "--json").json
    assert shown["state"]["needs"] == ["expire", "charge"]
    assert shown["work"]["charge"]["last_error"] == "ConnectionError: the bank is closed"
    assert "2200-01-01 00:00:00Z" in cli("show", store, "order", "o-1").out
    assert "ValueError: out of paper" in cli("show", store, "order", "o-2").out


def test_an_aggregates_snapshot_is_not_passed_off_as_its_state(cli, file_store):
    assert "state at 2  110" in cli("show", file_store, "till", "t-1").out


def test_history_ids_suspensions_and_consumers_are_listed(cli, store):
    events = cli("history", store, "till", "t-1", "--json").json
    assert [it["event"]["cents"] for it in events] == [100, 10, 5]
    assert cli("ids", store, "till", "--after", "t-1").out.split() == ["id", "t-2", "tips"]
    assert [it["id"] for it in cli("suspended", store, "--json").json] == ["o-2"]
    lags = {it["name"]: it["lag"] for it in cli("consumers", store, "till", "--json").json}
    assert lags == {"audit": 7, "board": 7, "mail": 0, "sales": 0, "tips": 0}


def test_a_list_that_is_cut_short_says_so(cli, file_store):
    ran = cli("history", file_store, "till", "t-1", "--after", 1, "--limit", 1, "--json")
    assert [it["version"] for it in ran.json] == [2]
    assert "There are more" in ran.err
    assert not cli("history", file_store, "till", "t-1", "--limit", 3).err


async def test_a_running_store_can_be_looked_at(cli, location):
    async with wow.open_runtime(location) as runtime:
        till = await runtime.deploy(market.TILL)
        for count in 1, 2:
            await till.send("t-1", market.Sell(1))
            ran = await trio.to_thread.run_sync(cli, "programs", location, "--json")
            assert ran.json[0]["events"] == count


def test_stored_text_is_never_an_escape_or_markup(cli, file_store):
    for command in ("history", file_store, "till", "t-2"), ("consumers", file_store):
        out = cli(*command).out
        assert out.replace("\n", "").isprintable()
        assert r"[2J\x9b31m[bold]é[/bold]:smile:\u202e\n" in out
    assert cli("history", file_store, "till", "t-2", "--json").json[1]["event"]["note"] == (
        market.HOSTILE
    )
    assert "\x1b" not in cli("programs", "\x1b[2J.db").err


@pytest.mark.parametrize("columns", [40, 80, 200])
def test_a_table_fits_its_terminal_and_loses_nothing(cli, file_store, monkeypatch, columns):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    out = cli("show", file_store, "order", "o-1").out
    assert max(map(len, out.splitlines())) <= columns
    assert all(word in out for word in ('Task(name="charge")', "ConnectionError:", "closed"))


def test_what_is_absent_has_an_exit_code_and_a_hint(cli, file_store):
    for arguments, hint in [
        (("show", "till", "gone"), "no id 'gone'"),
        (("history", "till", "t-9"), "no id 't-9'"),
        (("ids", "register"), "renamed to 'till'"),
        (("consumers", "tills"), "['order', 'till']"),
    ]:
        ran = cli(arguments[0], file_store, *arguments[1:])
        assert (ran.code, ran.out) == (3, "")
        assert hint in ran.err
    assert cli("history", file_store, "order", "o-1").code == 2
    assert cli("show", file_store, "till", "\udcff").code == 2


@pytest.mark.parametrize("mistake", ["shpo.db", "journal:shpo", "jornal:shop", "memory:", ""])
def test_a_mistyped_location_creates_nothing(cli, mistake):
    for command, *rest in [
        ["programs"],
        ["verify"],
        ["sweep"],
        ["compact"],
        ["export", "out.jsonl"],
        ["backup", "copy"],
        ["reset", "till", "--consumer", "audit", "--yes"],
    ]:
        assert cli(command, mistake, *rest).code in (2, 5)
    assert os.listdir() == []


@pytest.mark.parametrize(
    "secret",
    ["Postgresql://ada:hunter2@db/shop", "postgre://ada:hunter2@db", "host=db password=hunter2"],
)
def test_a_password_in_the_wrong_place_is_not_printed(cli, secret):
    for arguments in [("programs", secret), ("programs", "a.db", secret), (secret,)]:
        ran = cli(*arguments)
        assert ran.code
        assert "hunter2" not in ran.out + ran.err


def test_help_lists_the_commands_without_loading_what_only_they_need():
    command = [sys.executable, "-X", "importtime", "-m", "wow", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "suspended" in done.stdout
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert not loaded & {"rich", "wow.query", "psycopg", "sqlite_utils"}
