"""Recognising, locking, creating, opening and copying a store's database.

Only SQLite ever opens the file: closing any other descriptor of it drops this process's locks.
"""

import os
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Final

from ..._errors import StoreError, StoreLockedError
from .checkpoints import PRAGMAS as CHECKPOINT_PRAGMAS
from .checkpoints import checkpoint, start_wal_over
from .database import Database, damaged
from .mark import Mark, logger, sync_directory
from .progress import Progress
from .schema import (
    BACKUP_ID,
    DEFINITIONS,
    EVENTS_VIEW,
    FORMAT,
    PAGE_SIZE,
    STORE_ID,
    TABLES,
)
from .wal import has_more_than

_PRAGMAS: Final[dict[str, int | str]] = {
    "synchronous": 2,  # FULL
    "fullfsync": 1,
    "cell_size_check": 1,
    "temp_store": 2,  # MEMORY
    "cache_size": -64 * 1024,  # in KiB
}


def open_memory(resources: ExitStack) -> Database:
    database = resources.enter_context(closing(Database("memory:", ":memory:")))
    database.execute("PRAGMA temp_store = MEMORY")
    _create(database, TABLES)
    return database


def open_for_writing(path: Path, resources: ExitStack) -> tuple[Database, Mark]:
    if not path.parent.is_dir():
        raise StoreError(f"{path}: the directory {path.parent} does not exist. Create it first.")
    _identify(path, Mark(path))  # before a lock file is left beside something that is not ours
    _lock(path, resources)
    mark = Mark(path)
    kind = _identify(path, mark)
    wal = Path(f"{path}-wal")
    crashed = kind == STORE_ID and wal.exists()
    if kind == STORE_ID:
        # A writer that found a loss would delete the damaged WAL as it closed. A reader keeps it.
        with ExitStack() as reader:
            open_for_reading(path, reader)
    else:
        if kind is None and mark.number:
            logger.warning("%s was deleted, so an empty store takes its place", path)
        mark.remove()
    database = resources.enter_context(closing(_connect(path, "mode=rwc")))
    for pragma, value in _PRAGMAS.items():
        database.set(pragma, value)
    database.execute("PRAGMA secure_delete = FAST")
    # The header is settled before there is a WAL, so that the main file alone can be identified.
    if kind == BACKUP_ID:
        database.set("application_id", STORE_ID)
    elif not database.value("PRAGMA application_id"):
        database.set("page_size", PAGE_SIZE)
        _create(database, TABLES + EVENTS_VIEW)
    for pragma, value in CHECKPOINT_PRAGMAS.items():
        database.set(pragma, value)
    if crashed and has_more_than(wal, checkpoint(database)):
        logger.warning(
            "%s ends in a torn or damaged write, which was cut. No commit up to the high-water "
            "mark was lost.",
            wal,
        )
    if crashed:
        start_wal_over(database)
    return database, mark


def open_for_reading(path: Path, resources: ExitStack) -> Database:
    mark = Mark(path)
    if (kind := _identify(path, mark)) is None:
        raise StoreError(f"{path}: there is no store here.")
    # With `mode=ro` SQLite would leave an empty WAL behind, and with `rw` fold one in at close.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "mode=rw"
    database = resources.enter_context(closing(_connect(path, mode)))
    database.set("query_only", 1)
    database.set("cell_size_check", 1)
    if kind == STORE_ID:
        mark.check(database)
    _check_schema(database)
    return database


def _check_schema(database: Database) -> None:
    found = {sql for (sql,) in database.execute("SELECT sql FROM sqlite_master")}
    for definition in DEFINITIONS:
        if definition not in found:
            raise database.damaged(f"its schema lacks `{definition}`")


def copy(database: Database, destination: Path) -> None:
    """Write a backup, which has its name only once it is whole and synced."""
    if os.path.lexists(destination):
        raise StoreError(f"{destination} already exists. Choose a new name for the backup.")
    if not destination.parent.is_dir():
        raise StoreError(f"{destination}: its directory does not exist. Create it first.")
    partial = destination.absolute().with_name(f"{destination.name}.{os.urandom(4).hex()}.partial")
    try:
        with closing(_connect(partial, "mode=rwc")) as target:
            target.set("synchronous", 2)
            target.set("fullfsync", 1)
            database.connection.backup(target.connection)
            target.set("journal_mode", "delete")
            target.connection.executescript(f"DROP VIEW IF EXISTS events; {EVENTS_VIEW}")
            target.set("application_id", BACKUP_ID)
        partial.rename(destination)
        sync_directory(destination.parent)
    finally:
        partial.unlink(missing_ok=True)


def _connect(path: Path, options: str) -> Database:
    return Database(str(path), f"{path.as_uri()}?{options}")


def _create(database: Database, schema: str) -> None:
    database.connection.executescript(f"BEGIN IMMEDIATE; {schema}")
    database.execute(
        "INSERT INTO progress VALUES (?, ?)", Progress(os.urandom(16).hex()).arguments()
    )
    database.execute("COMMIT")


def _lock(path: Path, resources: ExitStack) -> None:
    import filelock  # it imports asyncio, which is slow and which `memory:` can do without

    lock = filelock.FileLock(f"{path}-lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise StoreLockedError(
            f"{path} is open in another runtime. Close that one first, or use another file."
        ) from None
    resources.callback(lock.release)


def _identify(path: Path, mark: Mark) -> int | None:
    """`STORE_ID`, `BACKUP_ID`, or None if there is nothing yet. It changes no file."""
    if not path.exists():
        return None
    if not path.is_file():
        raise StoreError(f"{path} is not a wow store: it is a directory or a device. Name a file.")
    if not (size := path.stat().st_size):
        if mark.number:
            raise mark.lost("it is empty")
        return None
    kind, version = _read_header(path)
    if kind not in (STORE_ID, BACKUP_ID):
        if mark.number:
            raise mark.lost("it is not a wow store any more")
        raise StoreError(f"{path} is not a wow store, and was left untouched. Name another file.")
    if version != FORMAT and mark.number:  # a newer wow would have left a newer mark
        raise damaged(str(path), f"its header gives format {version}, and its mark {FORMAT}")
    if version > FORMAT:
        raise StoreError(
            f"{path} has the newer format {version}, and this version of wow reads format "
            f"{FORMAT}. It was left untouched. Upgrade wow."
        )
    wal = Path(f"{path}-wal")
    if not wal.exists():
        if size % PAGE_SIZE and not Path(f"{path}-journal").exists():
            raise damaged(str(path), f"it is cut short, at {size} bytes")
    elif kind == BACKUP_ID:
        raise StoreError(
            f"{path} is a backup, but {wal} is from the store it replaced. Delete that."
        )
    return kind


def _read_header(path: Path) -> tuple[int, int]:
    with closing(_connect(path, "mode=ro&immutable=1")) as database:
        # In mid-checkpoint the header counts more pages than the file has. This lets that pass.
        database.execute("PRAGMA writable_schema = ON")
        try:
            return database.value("PRAGMA application_id"), database.value("PRAGMA user_version")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                raise
            return 0, 0
