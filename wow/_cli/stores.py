"""The arguments that name a store and what is in it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Final

import click

from .._errors import NotFound, StoreError
from .._limits import encode_name
from .._runtime.catalog import FORMAT
from .._runtime.layout import SETTINGS, Listing, Settings
from .._runtime.names import read_names
from .._runtime.reading.cursors import read_space
from .._stores.locations import store_opener
from .._stores.protocol import Store

SERVER_SCHEMES: Final = ("wow:", "wow+tls:")


def location(text: str) -> str:
    if text.startswith(SERVER_SCHEMES):
        raise ValueError("this command reads the store itself. Give its location, not a server's.")
    if text == "memory:":
        raise ValueError("a store in memory cannot be reached from another process.")
    try:
        store_opener(text)
    except ImportError as error:
        raise ValueError(error) from None
    return text


def name(text: str) -> str:
    return encode_name("it", text).decode()


store_argument: Final = click.argument("store", type=location)
program_argument: Final = click.argument("program", type=name)
id_argument: Final = click.argument("id", type=name)


@contextmanager
def reading(location: str) -> Iterator[Store]:
    """It never creates a store, and takes no lock."""
    with closing(store_opener(location, read_only=True)()) as store:
        check_format(store)
        yield store


def check_format(store: Store) -> None:
    if (settings := settings_of(store)) is not None and settings.format > FORMAT:
        raise StoreError(f"The store has the newer format {settings.format}. Upgrade wow.")


def settings_of(store: Store) -> Settings | None:
    return read_space(store, SETTINGS, Settings).get("store")


def find_program(store: Store, program: str) -> Listing:
    names = read_names(store)
    if program in names.programs:
        return names.programs[program]
    if program in names.renamed:
        raise NotFound(f"Program {program!r} has been renamed to {names.current(program)!r}.")
    raise NotFound(f"There is no program {program!r}. The store has {sorted(names.programs)}.")


def find_programs(store: Store, program: str | None) -> dict[str, Listing]:
    if program is None:
        return read_names(store).programs
    return {program: find_program(store, program)}
