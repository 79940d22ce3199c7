"""From the location that a user writes to the store that it names."""

import re
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path

from .protocol import Store
from .sqlite import SQLiteStore


def store_opener(location: str | PathLike[str], *, read_only: bool = False) -> Callable[[], Store]:
    """Check the location now, and give the blocking call that opens it."""
    if not isinstance(location, str | PathLike):
        raise TypeError(f"store must be a str or a path, got {location!r}")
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
            f'store must be a file\'s path or "memory:", and not {mistake[0] + "..."!r}. For a '
            "file with such a name, pass a pathlib.Path."
        )
    return partial(SQLiteStore, Path(location).absolute(), read_only=read_only)
