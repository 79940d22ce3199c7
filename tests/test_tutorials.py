"""The tutorial programs, and every Python example in the README and the docs.

A page's ``python`` blocks run in order as one script, in an empty directory. In a block, the
comment ``# prints: TEXT`` claims a line of that script's output. A marker on the line before a
block keeps it out of the script:

* ``<!-- from FILE -->``: the block is quoted from FILE, beside the page, and must match it.
* ``<!-- fragment -->``: the block cannot stand alone, and must only compile.
"""

import ast
import csv
import os
import re
import runpy
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import pytest

import wow

ROOT = Path(__file__).parent.parent
BANK, PERMITS = ROOT / "docs/tutorials/bank.py", ROOT / "docs/tutorials/permits.py"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"^(?:<!-- (?P<marker>fragment|from \S+) -->\n+)?"
    r"(?P<indent> *)```(?:python|py)\n(?P<code>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)

HEADER = "case:concept:name,concept:instance,concept:name,time:timestamp\n"
ROWS = (
    "c-1,t-1,Receive,2020-03-28 09:00:00+01:00\n"
    "c-2,t-2,Receive,2020-03-28 10:00:00+01:00\n"
    "c-1,t-3,Check,2020-03-30 09:00:00+02:00\n"
)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def totals(result):
    return result.stdout.partition("\n")[0]


def reported_activities(result):
    counts = [line.split(maxsplit=1) for line in result.stdout.splitlines()[1:]]
    return {ast.literal_eval(name): int(count.replace(",", "")) for count, name in counts}


def last_activities(content):
    rows = csv.DictReader(content.splitlines())
    return Counter({row["case:concept:name"]: row["concept:name"] for row in rows}.values())


@pytest.fixture
def run(tmp_path):
    def run(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


@pytest.fixture
def load(run, tmp_path):
    def load(content, *options):
        (tmp_path / "log.csv").write_bytes(content.encode(errors="surrogateescape"))
        return run(PERMITS, "log.csv", *options)

    return load


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=name_of
)
def test_the_examples_of_a_page_work(page, run, tmp_path):
    text, script = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):
        code = textwrap.dedent(block["code"])
        if block["marker"] is None:
            # Padding gives a traceback the page's line numbers.
            script += "\n" * (text.count("\n", 0, block.start("code")) - script.count("\n")) + code
        elif block["marker"] == "fragment":
            compile(code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        else:
            source = (page.parent / block["marker"].removeprefix("from ")).read_text("utf-8")
            assert " ".join(code.split()) in " ".join(source.split())
    (tmp_path / "example.py").write_text(script, "utf-8")
    result = run("example.py")
    assert result.returncode == 0, result.stderr
    printed = iter(result.stdout.splitlines())
    for claim in re.findall(r"# prints: (.*)", script):
        assert claim in printed, result.stdout


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_of_a_page_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^):#]+)[#)]", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_bank_pays_two_bills_of_three_and_nothing_more_on_a_second_run(run):
    first, second = run(BANK).stdout, run(BANK).stdout
    assert first.startswith("takings: paid\ntakings: already paid\n")
    assert (first.count(": paid"), second.count(": paid")) == (3, 0)
    (rejection,) = re.findall(r"bill-\d: rejected, insufficient funds", first)
    assert rejection in second
    assert first.endswith("Account(owner='Corner Shop', cents=2000)\n")
    assert first.splitlines()[5:] == second.splitlines()[5:]


def test_a_log_loaded_twice_is_stored_once(load):
    report = "3 events in 2 cases\n      1 'Check'\n      1 'Receive'\n"
    assert [load(HEADER + ROWS).stdout for _ in range(2)] == [report] * 2


def test_another_log_gets_its_own_store_unless_one_is_named(load):
    more = HEADER + "c-1,t-9,Decide,2020-04-01 09:00:00+02:00\nc-2,t-8,Check,2020-04-01 09:00Z\n"
    load(HEADER + ROWS)
    assert totals(load(more)) == "2 events in 2 cases"
    load(HEADER + ROWS, "--store", "all.db")
    assert totals(load(more, "--store", "all.db")) == "5 events in 2 cases"
    assert totals(load(HEADER, "--store", "all.db")) == "5 events in 2 cases"


@pytest.mark.parametrize("delimiter", [" , ", ";", "\t"])
def test_a_log_saved_by_a_spreadsheet_loads_the_same(load, delimiter):
    content = f"\ufeff{HEADER.title()}\n{ROWS},,,\n".replace(",", delimiter).replace("\n", "\r\n")
    assert totals(load(content)) == "3 events in 2 cases"


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("c-3,t-4,Check", "it has 3 cells"),
        (",t-4,Check,2020-04-01 09:00Z", "case:concept:name is empty"),
        ("c-3,t-4,Check,01/02/2020", "'01/02/2020' is not a time"),
        ("c-3,t-4,Check,2020-04-01 09:00", "needs an offset"),
        ('c-3,t-4,"Check,2020-04-01 09:00Z\n', "unexpected end of data"),
        ("c-3,t-4,Caf\udce9,2020-04-01 09:00Z", "not UTF-8"),
        ("c-1,t-1,Other,2020-04-01 09:00Z", "already used for a different message"),
        pytest.param("c" * 1025 + ",t-4,Check,2020-04-01 09:00Z", "at most 1,024", id="long id"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(load, row, problem):
    result = load(HEADER + ROWS + row)
    assert (result.returncode, result.stdout) == (1, "")
    (message,) = result.stderr.splitlines()
    assert message.startswith("log.csv, line 5: ")
    assert problem in message


def test_a_missing_file_or_column_is_named(run, load):
    (missing,) = run(PERMITS, "absent.csv").stderr.splitlines()
    assert "absent.csv" in missing
    assert "one column 'concept:instance'" in load(HEADER.replace("instance", "task")).stderr
    assert "the file is empty" in load("").stderr


async def test_a_load_killed_part_way_ends_whole_and_in_order(load, tmp_path):
    # One long case needs a commit for each row, so the kill lands well before the end.
    cases = {"long": 1500} | {f"c-{number}": 5 for number in range(100)}
    content = HEADER + "".join(
        f"{case},t-{step},Step {step},2020-04-01 09:00Z\n"
        for step in range(cases["long"])
        for case, length in cases.items()
        if step < length
    )
    (tmp_path / "log.csv").write_text(content)
    store = tmp_path / "log.db"
    kill_once_stored(b"Step 20", [PERMITS, tmp_path / "log.csv", "--store", store], store)
    program = runpy.run_path(str(PERMITS), run_name="permits")["CASE"]

    async def activities():
        async with wow.open_runtime(store) as runtime:
            handle = await runtime.deploy(program)
            return {id: [it.event.activity for it in await handle.history(id)] for id in cases}

    async with wow.open_runtime(store) as runtime:
        assert 0 < (await (await runtime.deploy(program)).read("long")).events < cases["long"]
    for options in (), ("--rebuild",):
        result = load(content, "--store", store, *options)
        assert totals(result) == "2,000 events in 101 cases"
        assert reported_activities(result) == last_activities(content)
    assert await activities() == {
        case: [f"Step {step}" for step in range(length)] for case, length in cases.items()
    }


def kill_once_stored(text, arguments, store):
    wal = Path(f"{store}-wal")
    with subprocess.Popen([sys.executable, *arguments]) as process:
        while process.poll() is None and not (wal.exists() and text in wal.read_bytes()):
            time.sleep(0.001)
        process.kill()


def test_the_real_log_matches_its_csv_after_a_kill_and_a_rebuild(run, tmp_path):
    path = Path(os.environ.get("WOW_PERMITS_CSV", "")).absolute()
    if not path.is_file():
        pytest.skip("WOW_PERMITS_CSV does not name the real log; see docs/tutorials/permits.md")
    store = tmp_path / "real.db"
    kill_once_stored(b"T10 Determine", [PERMITS, path, "--store", store], store)
    for options in (), ("--rebuild",):
        result = run(PERMITS, path, "--store", store, *options)
        assert totals(result) == "8,577 events in 1,434 cases"
        assert reported_activities(result) == last_activities(path.read_text("utf-8"))
