"""Output for people and for scripts. Results go to stdout, and all else to stderr.

Rich is only ever given `Text`, which it does not read as markup.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Final, TypeAlias, TypeVar

import click

from .text import as_json, as_time, printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

T = TypeVar("T")

Cell: TypeAlias = str | int | datetime | Sequence[str] | None  # a sequence is a cell's lines

_PIPE_COLUMNS: Final = 100_000  # so that `grep` finds a row on one line
_COMFORTABLE_COLUMN: Final = 24


class Screen:
    def __init__(self, json: bool) -> None:
        self.json = json

    def result(self, value: object, sentence: str) -> None:
        click.echo(as_json(value) if self.json else printable(sentence))

    def note(self, sentence: str) -> None:
        click.echo(printable(sentence), err=True)

    def listing(
        self, items: Iterable[T], row: Callable[[T], Mapping[str, Cell]], *, empty: str
    ) -> None:
        if self.json:
            sys.stdout.writelines(f"{as_json(item)}\n" for item in items)
        elif rows := list(map(row, items)):
            self.table(rows)
        else:
            self.note(empty)

    def heading(self, title: str) -> None:
        _print(_text(["", title], "bold"))

    def fields(self, fields: Mapping[str, Cell]) -> None:
        from rich.table import Column, Table

        grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        for name, cell in fields.items():
            if cell is not None:
                grid.add_row(_text(name, "cyan"), _text(cell))
        _print(grid)

    def table(self, rows: Sequence[Mapping[str, Cell]]) -> None:
        """Empty columns are left out. Where a table would be cramped, each row is a paragraph."""
        from rich.cells import cell_len
        from rich.table import Table

        console, table = _console(), Table(box=None, pad_edge=False)
        names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
        cells = [[_text(row[name]) for name in names] for row in rows]
        needed = 0
        for name, column in zip(names, zip(*cells, strict=True), strict=True):
            width = max(
                len(name), *(cell_len(line) for it in column for line in it.plain.split("\n"))
            )
            needed += min(width, _COMFORTABLE_COLUMN) + 2
            table.add_column(
                _text(name, "cyan"),
                justify="right" if any(type(row[name]) is int for row in rows) else "left",
                overflow="fold",
                width=width if width <= _COMFORTABLE_COLUMN else None,  # Wider ones may fold.
            )
        if needed - 2 <= console.width:
            for line in cells:
                table.add_row(*line)
            _print(table)
            return
        for number, row in enumerate(rows):
            console.line(min(number, 1))
            self.fields(row)

    @contextmanager
    def progress(
        self, label: str, total: int | None = None
    ) -> Iterator[Callable[[int, str], None]]:
        """Gives a function of how much is done, and of the words for that."""
        if not sys.stderr.isatty():
            yield lambda done, detail: None
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        with Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        ) as bar:
            task = bar.add_task(printable(label), total=total, detail="")
            yield lambda done, detail: bar.update(task, completed=done, detail=detail)


json_option: Final = click.option(
    "--json",
    "screen",
    is_flag=True,
    callback=lambda _context, _option, json: Screen(json),
    help="Print JSON, one object a line.",
)


def _console() -> "Console":
    from rich.console import Console

    return Console(width=None if sys.stdout.isatty() else _PIPE_COLUMNS)


def _print(renderable: "RenderableType") -> None:
    console = _console()
    with console.capture() as capture:
        console.print(renderable)
    click.echo(re.sub(r"(?m)(?<! ) +$", "", capture.get()), nl=False)  # Rich pads every line.


def _text(cell: Cell, style: str = "") -> "Text":
    from rich.text import Text

    match cell:
        case None:
            return Text()
        case int():
            return Text(f"{cell:,}")
        case datetime():
            return Text(as_time(cell))
        case str():
            return Text(printable(cell), style)
    return Text("\n".join(map(printable, cell)), style)
