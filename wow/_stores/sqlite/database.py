"""One connection, and the few ways in which the store talks to it.

`sqlite3` gives up the GIL several times for a statement and again for each row, and a busy event
loop is slow to hand it back. So arguments go in as one JSON array, results come out as one
aggregated row, and a write of several tables is one call of a `Procedure`.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final, TypeVar

import msgspec
from xxhash import xxh32_intdigest as xxh32

from ..._errors import CorruptStoreError, OutcomeUnknown, StoreError, WowError
from ..protocol import PAGE_BYTES
from .schema import DELETION_PERMIT

T = TypeVar("T")

SEPARATOR: Final = b"\xff"  # occurs in no UTF-8
# What SQLite, the file system and the decoding of damaged values can raise.
FAULTS: Final = (sqlite3.Error, OSError, UnicodeDecodeError, msgspec.DecodeError)

# The statements are fixed, so one that SQLite cannot run has met a damaged schema or value.
_DAMAGE: Final = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}
_ROLLED_BACK: Final = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_TOOBIG,
}

pack: Final = msgspec.msgpack.Encoder().encode
_encode_json: Final = msgspec.json.Encoder().encode
encode_lines: Final = msgspec.json.Encoder().encode_lines
numbers: Final = msgspec.json.Decoder(list[int])


def to_json(value: object) -> str:
    return _encode_json(value).decode()


def checksum(*values: object) -> int:
    return xxh32(pack(values))


def joined(expression: str) -> str:
    """SQL for all the values of an expression as one blob, to be split at `SEPARATOR`."""
    return f"CAST(coalesce(group_concat({expression}, CAST(x'ff' AS TEXT)), '') AS BLOB)"


def high(pair: str) -> str:
    """SQL for `a`, given `a << 32 | b`."""
    return f"({pair} >> 32)"


def low(pair: str) -> str:
    """SQL for `b`, given `a << 32 | b`."""
    return f"({pair} & 0xffffffff)"


def _code(fault: BaseException) -> int:
    return getattr(fault, "sqlite_errorcode", 0) & 0xFF


def explain(name: str, fault: BaseException) -> StoreError:
    """The error to raise for one of `FAULTS`."""
    if _code(fault) in _DAMAGE or isinstance(fault, UnicodeDecodeError | msgspec.DecodeError):
        return damaged(name, str(fault))
    return StoreError(f"{name}: {fault}.")


def explain_write(name: str, fault: BaseException) -> WowError:
    """The error to raise for one of `FAULTS` that ended a commit."""
    error = explain(name, fault)
    advice = "Fix the cause and open the store again."
    if isinstance(error, CorruptStoreError):
        return error
    if _code(fault) in _ROLLED_BACK:
        return StoreError(f"{error} Nothing was stored. {advice}")
    return OutcomeUnknown(f"{error} The write may or may not have been stored. {advice}")


def damaged(name: str, what: str) -> CorruptStoreError:
    return CorruptStoreError(f"{name} is damaged: {what}. Restore it from a backup.")


class Procedure:
    """Statements that run as one, atomically: a trigger on a view of this connection's own."""

    def __init__(self, name: str, parameters: str, body: str) -> None:
        slots = ", ".join("?" for _ in parameters.split(","))
        self.call = f"INSERT INTO {name} VALUES ({slots})"
        self.definition = (
            f"CREATE TEMP VIEW {name} ({parameters}) AS SELECT {slots.replace('?', '0')}",
            f"CREATE TEMP TRIGGER {name}_body INSTEAD OF INSERT ON {name} BEGIN {body} END",
        )


class Database:
    def __init__(self, name: str, uri: str) -> None:
        self.name = name
        self.connection = sqlite3.connect(
            uri, uri=True, isolation_level=None, check_same_thread=False
        )
        self.connection.text_factory = bytes.decode  # so that damaged text has a known error
        self.connection.create_function(DELETION_PERMIT, 0, int)
        self.execute = self.connection.execute
        self._defined: set[Procedure] = set()

    def close(self) -> None:
        self.connection.close()

    def damaged(self, what: str) -> CorruptStoreError:
        return damaged(self.name, what)

    def set(self, pragma: str, value: int | str) -> None:
        self.execute(f"PRAGMA {pragma} = {value}").fetchall()
        if (found := self.value(f"PRAGMA {pragma}")) != value:
            raise StoreError(f"{self.name}: SQLite keeps {pragma} at {found!r}, not {value!r}.")

    def value(self, query: str, *arguments: object) -> Any:
        return self.row(query, *arguments)[0]

    def row(self, query: str, *arguments: object) -> Any:
        # Python 3.12.0 to 3.12.3 warn unless numbered parameters are bound by name.
        bound = dict(zip("123456789", arguments, strict=False)) if "?1" in query else arguments
        return self.execute(query, bound).fetchall()[0]

    def decoded(self, decoder: msgspec.json.Decoder[T], query: str, *arguments: object) -> T:
        """The result of a query for one JSON value."""
        return decoder.decode(self.value(f"SELECT CAST(({query}) AS BLOB)", *arguments))

    def bounded_row(self, query: str, *arguments: object) -> Any:
        """Like `row`, but None if a value would be longer than a page."""
        usual = self.connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, PAGE_BYTES)
        try:
            return self.row(query, *arguments)
        except sqlite3.DataError:
            return None
        finally:
            self.connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, usual)

    def takes(self, size_bytes: int) -> bool:
        """Whether so much fits in one statement's values, with room to spare."""
        return 2 * size_bytes < self.connection.getlimit(sqlite3.SQLITE_LIMIT_LENGTH)

    def call(self, procedure: Procedure, arguments: Sequence[object]) -> None:
        if procedure not in self._defined:
            for statement in procedure.definition:
                self.execute(statement)
            self._defined.add(procedure)
        self.execute(procedure.call, arguments)

    @contextmanager
    def transaction(self, kind: str = "IMMEDIATE") -> Iterator[None]:
        self.execute(f"BEGIN {kind}")
        with self.connection:
            yield

    def vacuum(self) -> None:
        # The copy that VACUUM makes belongs on disk. Moving temporary storage drops procedures.
        self._defined.clear()
        self.set("temp_store", 1)
        self.execute("VACUUM")
        self.set("temp_store", 2)
