"""The commands that check, copy and move a store."""

import os
import pkgutil
import stat
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Final

import click

from .._model.program import Aggregate, Entity
from .._runtime.evolving.checking import check_program
from .._transfer import whole
from .._transfer.exporting import Counts, export_store
from .._transfer.importing import import_store
from .exits import Exit, Failure
from .screen import Screen, json_option
from .stores import check_format, find_program, location, reading, store_argument
from .text import counted


def _imported(reference: str) -> object:
    if ":" not in reference or ".py:" in reference:
        raise ValueError("write it as module:attribute, such as shop.orders:ORDER.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:  # The module is the user's, and may raise anything.
        raise ValueError(f"{reference} did not load: {type(error).__name__}: {error}") from None


@click.command()
@store_argument
@click.argument("program", type=_imported, metavar="MODULE:PROGRAM")
@click.option(
    "--operations",
    type=_imported,
    metavar="MODULE:MAPPING",
    help="What deploy is given as operations, if the program has any.",
)
@json_option
def check(store: str, program: object, operations: object, screen: Screen) -> Exit:
    """Try new code on every stored id, and write nothing.

    It imports the module, from the current directory or the installed packages.
    """
    if not isinstance(program, Aggregate | Entity):
        problem = f"MODULE:PROGRAM must be a wow.Aggregate or a wow.Entity, not {type(program)}."
        raise Failure(Exit.USAGE, problem)
    operations = {} if operations is None else operations
    if not isinstance(operations, Mapping) or not all(isinstance(it, type) for it in operations):
        raise Failure(Exit.USAGE, "--operations must map classes to their runners.")
    findings = []
    with reading(store) as opened, screen.progress(f"Checking {program.name}") as advance:
        find_program(opened, program.name)
        for page in check_program(opened, program, operations):
            findings += page
            advance(0, counted(len(findings), "finding"))
    screen.listing(
        findings,
        lambda it: {"id": it.id, "finding": it.kind, "detail": it.detail},
        empty=f"Every id of {program.name} fits this code.",
    )
    return Exit.PROBLEM_FOUND if findings else Exit.OK


@click.command()
@store_argument
@json_option
def verify(store: str, screen: Screen) -> None:
    """Check every checksum and index."""
    with reading(store) as opened, screen.progress("Verifying"):
        opened.verify()
    screen.result({"outcome": "intact"}, "The store is intact.")


@click.command()
@store_argument
@click.argument("destination", type=click.Path(path_type=Path))
@json_option
def backup(store: str, destination: Path, screen: Screen) -> None:
    """Make a consistent copy, even while the application runs.

    DESTINATION is a path that does not exist yet. The copy is a store of the same kind.
    """
    whole.check_free(destination)
    with reading(store) as opened, screen.progress("Copying"):
        opened.backup(destination)
    screen.result({"outcome": "copied"}, f"Backed up to {destination}.")


@click.command()
@store_argument
@click.argument("file", type=click.Path(allow_dash=True))
@json_option
def export(store: str, file: str, screen: Screen) -> None:
    """Write everything as JSON Lines, even while the application runs.

    FILE is a path that does not exist yet, or - for standard output.
    """
    path = None if file == "-" else Path(file)
    if path is None and sys.stdout.isatty():
        raise Failure(Exit.REFUSED, "An export is not for a terminal. Pipe it, or name a file.")
    with (
        whole.new_file(path) if path else nullcontext(sys.stdout.buffer) as output,
        screen.progress("Exporting") as advance,
        whole.still_view(store, path and path.parent) as view,
    ):
        check_format(view)
        counts = export_store(view, output, lambda counts: advance(0, _in_lines(counts)))
        output.flush()
    if path:
        screen.result(counts, f"Exported {_in_words(counts)}.")


@click.command("import")
@store_argument
@click.argument("file", type=click.File("rb"))
@json_option
def import_(store: str, file: IO[bytes], screen: Screen) -> None:
    """Make a new store from an export, whole or not at all.

    STORE must not exist yet or, in PostgreSQL, must be empty. FILE may be - for standard input.
    """
    status = os.fstat(file.fileno())
    size_bytes = status.st_size if stat.S_ISREG(status.st_mode) else None
    with screen.progress("Importing", size_bytes) as advance, whole.new_store(store) as new:
        counts = import_store(
            new, file, lambda counts: advance(file.tell() if size_bytes else 0, _in_lines(counts))
        )
    screen.result(counts, f"Imported {_in_words(counts)}.")
    for name in counts.stranded_read_models:
        screen.note(
            f"Read model {name!r} cannot be rebuilt here, because its topic has been pruned. "
            "Give it a new file, and start it at the end."
        )


@click.command("create-tables")
@click.argument("url", type=location)
@json_option
def create_tables(url: str, screen: Screen) -> None:
    """Create or update wow's tables in PostgreSQL.

    It is for an application whose own role may not, and that is opened with tables="existing".
    """
    if not whole.is_postgres(url):
        raise click.UsageError("URL must start with postgresql://. Other stores need no set-up.")
    from .._stores import postgres

    postgres.create_tables(url)
    screen.result({"outcome": "created"}, "The tables are up to date.")


def _in_lines(counts: Counts) -> str:
    return counted(counts.rows + counts.records + counts.receipts, "line")


def _in_words(counts: Counts) -> str:
    records, rows = counted(counts.records, "record"), counted(counts.rows, "row")
    return f"{records}, {rows} and {counted(counts.receipts, 'receipt')}"


COMMANDS: Final = (check, verify, backup, export, import_, create_tables)
