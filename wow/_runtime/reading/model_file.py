"""The SQLite file of a read model: the user's tables, and a bookmark that commits with them."""

import sqlite3
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Final, TypeVar

import msgspec

from ..._errors import ClosedError, DefinitionError, StoreError
from ..threads import Threads

if TYPE_CHECKING:
    from sqlite_utils import Database

T = TypeVar("T")

_FORMAT: Final = 1
_TABLE: Final = "_wow_bookmark"


class Bookmark(msgspec.Struct, frozen=True):
    owner: str  # the program's number and the consumer's name
    life: str  # the consumer's
    version: int | str  # the user's, of the handler
    previous: int  # the cursor in the store, until it has been told of this commit
    position: int
    format: int = _FORMAT


class ModelFile:
    """One connection, on a thread of its own."""

    def __init__(self, path: Path, threads: Threads, database: "Database") -> None:
        self.path = path
        self.is_open = True
        self._threads = threads
        self._database = database
        self._connection: sqlite3.Connection = database.conn

    async def claim(self, owner: str) -> Bookmark | None:
        """Its bookmark, or None if it is empty. One that holds anything else is refused."""
        return await self._run(partial(self._claim, owner))

    async def write(self, change: Callable[["Database"], object], bookmark: Bookmark) -> None:
        await self._run(partial(self._transact, change, bookmark))

    async def read(self, look: Callable[["Database"], T]) -> T:
        return await self._run(partial(self._transact, look, None))

    async def replace_with(self, other: "ModelFile") -> None:
        """In one transaction, so that every reader of the file sees the old model or the new."""
        await self._run(partial(other._connection.backup, self._connection))

    async def _run(self, call: Callable[[], T]) -> T:
        if not self.is_open:
            raise ClosedError(f"the read model in {self.path} has stopped. Start it again.")
        return await self._threads.finish(call)

    def _claim(self, owner: str) -> Bookmark | None:
        try:
            tables = self._database.table_names()
            bookmark = self._read_bookmark() if _TABLE in tables else None
            if not tables or (bookmark is not None and bookmark.owner == owner):
                # This changes the file, so it waits until the file is known to be ours.
                self._connection.execute("PRAGMA journal_mode = WAL")
                return bookmark
        except sqlite3.Error as error:
            raise _cannot_open(self.path, error) from error
        raise DefinitionError(
            f"{self.path} holds something other than this read model, and was left as it is. Give "
            "each read model a file of its own."
        )

    def _read_bookmark(self) -> Bookmark:
        [(text,)] = self._connection.execute(f"SELECT json FROM {_TABLE}")
        if msgspec.json.decode(text)["format"] > _FORMAT:
            raise StoreError(f"{self.path} was written by a newer wow. Upgrade wow.")
        return msgspec.json.decode(text, type=Bookmark)

    def _transact(self, function: Callable[["Database"], T], bookmark: Bookmark | None) -> T:
        connection = self._connection
        connection.execute("BEGIN" if bookmark is None else "BEGIN IMMEDIATE")
        try:
            connection.set_authorizer(self._keep_inside_transaction)
            try:
                result = function(self._database)
            finally:
                connection.set_authorizer(None)
            if not connection.in_transaction:
                raise sqlite3.OperationalError("the read model's transaction was rolled back")
            if bookmark is not None:
                connection.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE} (json TEXT NOT NULL)")
                connection.execute(
                    f"REPLACE INTO {_TABLE} (rowid, json) VALUES (1, ?)",
                    [msgspec.json.encode(bookmark).decode()],
                )
            connection.execute("COMMIT")
            return result
        finally:
            connection.rollback()

    def _keep_inside_transaction(self, action: int, *_: object) -> int:
        """A handler that committed would part its rows from the bookmark. Savepoints are fine."""
        escapes = action == sqlite3.SQLITE_TRANSACTION or not self._connection.in_transaction
        return sqlite3.SQLITE_DENY if escapes else sqlite3.SQLITE_OK


@asynccontextmanager
async def open_model_file(
    path: Path, *, inline: bool, read_only: bool = False, scratch: bool = False
) -> AsyncIterator[ModelFile]:
    """A `scratch` file starts empty, and is deleted at the end."""
    threads = Threads("read model", inline=inline)
    try:
        if scratch:
            await threads.finish(partial(_delete, path))
        database = await threads.finish(partial(_connect, path, read_only))
        file = ModelFile(path, threads, database)
        try:
            yield file
        finally:
            file.is_open = False
            await threads.finish(database.close)
            if scratch:
                await threads.finish(partial(_delete, path))
    finally:
        await threads.aclose()


def _connect(path: Path, read_only: bool) -> "Database":
    from sqlite_utils import Database  # It is slow to import, and only read models need it.

    pragmas = ["synchronous = FULL", "fullfsync = ON", "secure_delete = ON"]
    try:
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        try:
            for pragma in ["query_only = ON"] if read_only else pragmas:
                connection.execute(f"PRAGMA {pragma}")
            return Database(connection, execute_plugins=False)
        except BaseException:
            connection.close()
            raise
    except sqlite3.Error as error:
        raise _cannot_open(path, error) from error


def _cannot_open(path: Path, error: sqlite3.Error) -> StoreError:
    return StoreError(f"the read model's file {path} cannot be opened: {error}.")


def _delete(path: Path) -> None:
    for suffix in "-wal", "-shm", "":
        Path(f"{path}{suffix}").unlink(missing_ok=True)
