"""From the location that a user writes to the store that it names."""

import re
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Literal, TypeAlias

from .protocol import Store
from .sqlite import SQLiteStore

Tables: TypeAlias = Literal["create", "existing"]


def store_opener(
    location: str | PathLike[str], *, read_only: bool = False, tables: Tables = "create"
) -> Callable[[], Store]:
    """Check the location now, and give the blocking call that opens it."""
    if not isinstance(location, str | PathLike):
        raise TypeError(f"store must be a str or a path, got {type(location).__name__}")
    if tables not in ("create", "existing"):
        raise ValueError(f'tables must be "create" or "existing", got {tables!r}')
    if isinstance(location, str) and location.startswith(("postgresql://", "postgres://")):
        try:
            from .postgres import PostgresStore, parse_url
        except ImportError as error:
            raise ImportError("PostgreSQL needs psycopg. Install wow[postgres].") from error
        address = parse_url(location)
        return partial(PostgresStore, address, create=tables == "create", read_only=read_only)
    if tables != "create":
        raise ValueError('tables="existing" is only for a store in PostgreSQL.')
    # As a file's name, a password would be shown in errors and in the directory.
    if re.search(r"(^|\s)(dbname|host|password)\s*=|(?i:postgres(ql)?):/", str(location)):
        raise ValueError('a store in PostgreSQL must be a str that starts with "postgresql://".')
    if location == "memory:":
        return partial(SQLiteStore, None)
    if isinstance(location, str) and location.startswith("journal:"):
        from .journal import JournalStore  # only those who use it wait for its import

        if not (directory := location.removeprefix("journal:")):
            raise ValueError('store "journal:" must name a directory, as in "journal:data".')
        return partial(JournalStore, Path(directory).absolute(), read_only=read_only)
    # A mistyped location must not quietly become a file of that name. One letter is a drive.
    if isinstance(location, str) and (mistake := re.match(r"$|:memory:|[a-z][\w+]+:", location)):
        raise ValueError(
            'store must be a file\'s path, "journal:DIRECTORY", "postgresql://..." or "memory:", '
            f"and not {mistake[0] + '...'!r}. For a file with such a name, pass a pathlib.Path."
        )
    return partial(SQLiteStore, Path(location).absolute(), read_only=read_only)
