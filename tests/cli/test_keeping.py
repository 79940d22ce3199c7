import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio
from fixtures import market

import wow

MISFIT = market.tills("till", market.Rung, migrations=market.TILL.migrations)


@pytest.fixture
def export(cli, file_store):
    assert cli("export", file_store, "all.jsonl").code == 0
    return Path("all.jsonl").read_bytes()


def is_absent(cli, location):
    return not cli("programs", location, "--json").out


def test_check_passes_code_that_fits_and_lists_the_ids_that_do_not(cli, store):
    assert cli("check", store, "fixtures.market:TILL").code == 0
    operations = "--operations", "fixtures.market:OPERATIONS"
    assert cli("check", store, "fixtures.market:ORDER", *operations).code == 0
    ran = cli("check", store, f"{__name__}:MISFIT", "--json")
    assert ran.code == 1
    assert {(it["id"], it["kind"]) for it in ran.json} >= {("t-1", "fails"), ("t-2", "fails")}


def test_check_asks_for_a_module_when_it_is_given_a_file(cli):
    assert "module:attribute" in cli("check", "shop.db", "shop/orders.py:ORDER").err


@pytest.mark.parametrize("reference", ["json", "json:absent", "json:dumps", "no_such_module:x"])
def test_check_explains_a_reference_that_is_not_a_program(cli, reference):
    ran = cli("check", "market.db", reference)
    assert ran.code == 2
    assert "MODULE:PROGRAM" in ran.err


def test_verify_finds_one_changed_byte(cli, file_store):
    assert cli("verify", file_store).code == 0
    path = Path(file_store)
    path.write_bytes(path.read_bytes().replace(b'"cents":100', b'"cents":900'))
    assert cli("verify", file_store).code == cli("export", file_store, "all.jsonl").code == 4
    assert not Path("all.jsonl").exists()


def test_a_backup_carries_on_as_its_store_does(cli, file_store):
    assert cli("backup", file_store, "copy.db").code == 0
    assert cli("backup", file_store, "copy.db").code == 6
    copy, original = (market.run(market.carry_on, it, f"{it}.m") for it in ("copy.db", file_store))
    assert copy == original


def test_an_import_carries_on_as_its_source_does(cli, store, new_location):
    destination = new_location()
    assert cli("export", store, "all.jsonl", "--json").json[0]["records"] == 16
    assert cli("import", destination, "all.jsonl").code == 0
    assert market.run(market.carry_on, destination, "model.db") == market.run(
        market.carry_on, store, "model.db"
    )
    assert not list(Path().glob("*.partial"))


async def test_an_export_of_a_busy_store_is_of_one_moment(cli, location):
    async def sell(till, id):
        while True:
            await till.send(id, market.Sell(1), request_id=os.urandom(8).hex())

    async with wow.open_runtime(location) as runtime, trio.open_nursery() as nursery:
        till = await runtime.deploy(market.TILL)
        await till.send("t-0", market.Sell(1), request_id="first")
        for number in range(8):
            nursery.start_soon(sell, till, f"t-{number}")
        exports = [await trio.to_thread.run_sync(cli, "export", location, "-") for _ in range(3)]
        nursery.cancel_scope.cancel()
    for lines in (it.json for it in exports):
        indexed = sum(it["value"][1] for it in lines if it.get("space") == "1/index/total")
        events = sum(it.get("log") == 1 for it in lines)
        assert indexed == events == sum(it["type"] == "receipt" for it in lines) > 0


def test_nothing_is_overwritten(cli, store):
    assert cli("export", store, "all.jsonl").code == 0
    before = Path("all.jsonl").read_bytes()
    assert cli("export", store, "all.jsonl").code == cli("import", store, "all.jsonl").code == 6
    assert cli("export", store, "-").out.encode() == before == Path("all.jsonl").read_bytes()


def test_an_export_is_not_written_to_a_terminal(cli, file_store, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    ran = cli("export", file_store, "-")
    assert (ran.code, ran.out) == (6, "")


def test_import_takes_a_bom_crlf_and_blank_lines(cli, export):
    Path("windows.jsonl").write_bytes(b"\xef\xbb\xbf\r\n" + export.replace(b"\n", b"\r\n \r\n"))
    cli("import", "plain.db", "all.jsonl")
    assert cli("import", "windows.db", "windows.jsonl").code == 0
    for command, *rest in ["programs"], ["consumers"], ["history", "till", "t-2"]:
        assert cli(command, "windows.db", *rest).out == cli(command, "plain.db", *rest).out != ""


def test_import_names_the_line_that_it_refuses_and_leaves_nothing(cli, export, location):
    lines = export.splitlines(keepends=True)
    end = len(lines)
    at = next(n for n, line in enumerate(lines) if b'"type":"record"' in line)

    def replacing(index, *new):
        return b"".join([*lines[:index], *new, *lines[index + 1 :]])

    for content, line, problem in [
        (b"", 1, "not the header"),
        (export.decode().encode("utf-16"), 1, "UTF-8"),
        (replacing(0, b'{"type":"wow export","format":2}\n'), 1, "Upgrade"),
        (b"".join(lines[:-1]), end - 1, "cut short"),
        (export[:-9], end, "cut short"),
        (export + export, end + 1, "follows the end"),
        (replacing(1), end - 1, "items"),
        (export.replace(b'"cents":100', b'"cents":900'), end, "changed"),
        (replacing(at, lines[at], lines[at]), at + 2, "repeated"),
        (replacing(at, lines[at], lines[1]), at + 2, "order"),
        (replacing(at, lines[at].replace(b"Rung", b"R\xffng")), at + 1, "utf-8"),
        (replacing(at, lines[at].replace(b'"log":1', b'"log":99')), at + 1, "log 99"),
        (replacing(at, b'{"type":"record","position":1,"log":1,"body":7}\n'), at + 1, "array"),
        (replacing(at, lines[at][:50].partition(b"[")[0] + b"[" * 99_999 + b"\n"), at + 1, "cut"),
    ]:
        Path("bad.jsonl").write_bytes(content)
        ran = cli("import", location, "bad.jsonl")
        assert ran.code == 4
        assert f"Line {line}: " in ran.err
        assert problem in ran.err
        assert is_absent(cli, location)
    assert cli("import", location, "all.jsonl").code == 0


def test_an_import_that_is_killed_leaves_no_store(cli, export, location):
    row = {"type": "row", "space": "filler", "value": "x" * 100}
    rows = "".join(json.dumps(row | {"key": str(key)}) + "\n" for key in range(10_000))
    command = [sys.executable, "-m", "wow", "import", location, "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as child:
        # This is far more than a pipe holds, so several groups have been committed by its end.
        child.stdin.write(export.partition(b'{"type":"record"')[0] + rows.encode())
        child.stdin.flush()
        child.kill()
    assert is_absent(cli, location)
    assert cli("import", location, "all.jsonl").code == 0


def test_an_import_that_is_terminated_leaves_no_scratch_files(cli, export):
    command = [sys.executable, "-m", "wow", "import", "new.db", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as child:
        child.stdin.write(export.partition(b"\n")[0] + b"\n" * 200_000)  # more than a pipe holds
        child.stdin.flush()
        assert list(Path().glob("*.partial"))
        child.terminate()
        assert child.wait() == 130
    assert not [*Path().glob("*.partial"), *Path().glob("new.db*")]


def test_import_warns_of_a_read_model_that_cannot_be_rebuilt(cli, file_store):
    async def add_model():
        async with wow.open_runtime(file_store, **market.OPTIONS) as runtime:
            consumers = (await runtime.deploy(market.TILL)).consumers
            await consumers.read_model("late", "late.db", print, topic="total", start="end")

    market.run(add_model)
    cli("export", file_store, "all.jsonl")
    assert "'late' cannot be rebuilt" in cli("import", "new.db", "all.jsonl").err


def test_import_blames_the_export_for_damage_that_a_store_meets_first(cli, export, location):
    lines = export.splitlines(keepends=True)
    at = max(n for n, line in enumerate(lines) if b'"log":1,' in line)
    event = json.loads(lines[at])
    id, version, *rest = event["body"]
    for versions in [-1], [10**30], [version] * 5000:  # The last fills more than a commit.
        records = [
            event | {"position": event["position"] + n, "body": [id, it, *rest]}
            for n, it in enumerate(versions)
        ]
        damaged = "".join(f"{json.dumps(it)}\n" for it in records).encode()
        Path("bad.jsonl").write_bytes(b"".join([*lines[:at], damaged, lines[-1]]))
        ran = cli("import", location, "bad.jsonl")
        assert (ran.code, ran.err[:12]) == (4, "Error: Line ")
        assert is_absent(cli, location)
