"""Load a CSV log of permit applications into wow. It is safe to kill it and run it again."""

import argparse
import csv
import hashlib
import io
import math
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import attrs
import trio
from sqlite_utils import Database

import wow

COLUMNS = ("case:concept:name", "concept:instance", "concept:name", "time:timestamp")
CALLERS = 64


@attrs.frozen
class Case:
    events: int = 0
    last_activity: str | None = None


@attrs.frozen
class Record:
    activity: str
    at: datetime


@attrs.frozen
class Performed:
    activity: str
    at: datetime


def decide(case: Case, command: Record, ctx: wow.Context) -> list[Performed]:
    return [Performed(command.activity, command.at)]


def evolve(case: Case, event: Performed) -> Case:
    return Case(case.events + 1, event.activity)


CASE = wow.Aggregate("case", initial=Case(), decide=decide, evolve=evolve)
Cases = wow.Aggregates[Case, Record, Performed]

BY_ACTIVITY = "SELECT activity, count(*) AS cases FROM latest GROUP BY 1 ORDER BY 2 DESC, 1"


def create_tables(db: Database) -> None:
    db.execute("CREATE TABLE latest (id TEXT PRIMARY KEY, activity TEXT NOT NULL)")


def note_latest(db: Database, batch: wow.Batch[Performed]) -> None:
    for id in batch.erased:
        db.table("latest").delete_where("id = ?", [id])
    rows = ({"id": record.id, "activity": record.event.activity} for record in batch)
    db.table("latest").insert_all(rows, replace=True)


@attrs.frozen
class Row:
    line: int
    case: str
    task: str
    command: Record


class BadLine(Exception):
    def __init__(self, line: int, problem: object) -> None:
        super().__init__(f"line {line}: {problem}")


def read_log(content: bytes) -> dict[str, list[Row]]:
    """Each case's rows, in the order of the file."""
    lines = filled_lines(content)
    line, header = next(lines, (1, []))
    if not header:
        raise BadLine(line, "the file is empty")
    header = [name.lower() for name in header]
    for name in COLUMNS:
        if header.count(name) != 1:
            raise BadLine(line, f"the first row must be a header with one column {name!r}")
    places = [header.index(name) for name in COLUMNS]
    log: dict[str, list[Row]] = {}
    for line, cells in lines:
        if len(cells) != len(header):
            raise BadLine(line, f"it has {len(cells)} cells, and the header has {len(header)}")
        row = parse_row(line, [cells[place] for place in places])
        log.setdefault(row.case, []).append(row)
    return log


def filled_lines(content: bytes) -> Iterator[tuple[int, list[str]]]:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadLine(line, "this is not UTF-8. Save the file as CSV in UTF-8") from None
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"this is not valid CSV: {error}") from None


def parse_row(line: int, cells: list[str]) -> Row:
    if "" in cells:
        raise BadLine(line, f"{COLUMNS[cells.index('')]} is empty")
    case, task, activity, time = cells
    try:
        at = datetime.fromisoformat(time)
    except ValueError:
        raise BadLine(line, f"{time!r} is not a time like 2011-10-11 13:45:40+02:00") from None
    if at.tzinfo is None:
        raise BadLine(line, f"{time!r} needs an offset from UTC, such as +02:00")
    return Row(line, case, task, Record(activity, at))


async def call(cases: Cases, backlog: Iterator[list[Row]]) -> None:
    """Take whole cases from the shared backlog, so that each one's rows stay in order."""
    for rows in backlog:
        for row in rows:
            try:
                await cases.send(row.case, row.command, request_id=row.task)
            except (wow.RequestReusedError, wow.InvalidValueError) as error:
                raise BadLine(row.line, error) from None


async def count_stored(cases: Cases) -> str:
    ids: list[str] = []
    while page := await cases.ids(after=ids[-1] if ids else ""):
        ids += page
    events = sum([(await cases.read(id)).events for id in ids])
    return f"{events:,} events in {len(ids):,} cases"


async def load(log: dict[str, list[Row]], store: str, rebuild: bool) -> list[str]:
    """The lines of the report."""
    async with wow.open_runtime(store, keep_receipts=math.inf) as runtime:
        cases = await runtime.deploy(CASE)
        latest = await cases.consumers.read_model(
            "latest", f"{store.removesuffix('.db')}-latest.db", note_latest, setup=create_tables
        )
        backlog = iter(log.values())
        async with trio.open_nursery() as nursery:
            for _ in range(CALLERS):
                nursery.start_soon(call, cases, backlog)
        if rebuild:
            await latest.rebuild()
        await cases.consumers.wait_for("latest")
        counts = await latest.query(BY_ACTIVITY)
        return [
            await count_stored(cases),
            *(f"{it['cases']:7,} {it['activity']!r}" for it in counts),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help=f"a log with the columns {', '.join(COLUMNS)}")
    parser.add_argument(
        "--store", help="a SQLite file (default: permits-DIGEST.db, named after the CSV's content)"
    )
    parser.add_argument("--rebuild", action="store_true", help="build the read model afresh")
    arguments = parser.parse_args()
    try:
        content = arguments.csv.read_bytes()
        store = arguments.store
        if store is None:
            store = f"permits-{hashlib.sha256(content).hexdigest()[:12]}.db"
        report = trio.run(load, read_log(content), store, arguments.rebuild)
    except* BadLine as errors:
        sys.exit(f"{arguments.csv}, {errors.exceptions[0]}")
    except* (OSError, ValueError, wow.WowError) as errors:
        sys.exit(str(errors.exceptions[0]))
    except* KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to go on.")
    print(*report, sep="\n")
    print(f"Stored in {store}", file=sys.stderr)


if __name__ == "__main__":
    main()
