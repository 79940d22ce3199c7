"""A view of a store that holds still, and a store or a file that appears whole or not at all.

PostgreSQL does both with one transaction. The other stores do both with their `backup`.
"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from .._errors import StoreError, WowError
from .._stores.locations import store_opener
from .._stores.protocol import SharedStore, Store
from .._stores.sqlite.mark import sync_directory


class OccupiedError(WowError):
    """The destination already holds something."""


@contextmanager
def still_view(location: str, scratch: Path | None) -> Iterator[Store]:
    """The store as of one moment. A copy is kept in `scratch` meanwhile, if it takes one."""
    if is_postgres(location):
        from .postgres import in_one_transaction

        with in_one_transaction(location, read_only=True) as store:
            yield store
        return
    with _scratch_path(scratch) as copy:
        with closing(store_opener(location, read_only=True)()) as store:
            store.backup(copy)
        with closing(store_opener(_like(location, copy), read_only=True)()) as store:
            yield store


@contextmanager
def sole_writer(location: str) -> Iterator[Store]:
    """Raises `StoreLockedError` if a runtime has the store open, even one that can be shared."""
    with closing(store_opener(location)()) as store:
        if isinstance(store, SharedStore):
            store.join(alone=True)
        yield store


@contextmanager
def new_store(location: str) -> Iterator[Store]:
    """An empty store, whose contents are at the location only once the block has ended well."""
    if is_postgres(location):
        from .postgres import in_one_transaction

        with in_one_transaction(location, read_only=False) as store:
            if store.spaces() or store.last_position():
                raise OccupiedError("The database already holds a store. Import into an empty one.")
            yield store
        return
    path = Path(location.removeprefix("journal:")).absolute()
    check_free(path)
    with (
        _scratch_path(path.parent) as staged,
        sole_writer(_like(location, staged)) as store,
    ):
        yield store
        store.backup(path)


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that only its owner can read, and that has its name only once it is synced."""
    check_free(path)
    with _scratch_path(path.parent) as staged:
        staged.touch(0o600)
        with staged.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        check_free(path)
        staged.rename(path)
    sync_directory(path.parent)


def check_free(path: Path) -> None:
    if os.path.lexists(path):
        raise OccupiedError(f"{path} already exists, and was left untouched. Choose a new name.")
    if not path.parent.is_dir():
        raise StoreError(f"{path}: its directory does not exist. Create it first.")


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql:", "postgres:"))


def _like(location: str, path: Path) -> str:
    return f"journal:{path}" if location.startswith("journal:") else str(path)


@contextmanager
def _scratch_path(directory: Path | None) -> Iterator[Path]:
    with TemporaryDirectory(prefix="wow-", suffix=".partial", dir=directory) as scratch:
        yield Path(scratch, "copy").absolute()
