"""A connection that outlasts its failures.

Every call is one statement that commits by itself, so a node that freezes holds no lock, and every
statement is safe to run twice. Before one is run again, the server process that had the first try
is ended and waited for. So an earlier try has then either committed or never will.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Final, TypeAlias, TypeVar

import psycopg
from psycopg.abc import PQGen

from ..._errors import CorruptStoreError, OutcomeUnknown, StoreError
from .address import Address
from .arrays import Array, ArrayDumper

logger = logging.getLogger("wow")

T = TypeVar("T")
Row: TypeAlias = tuple[Any, ...]

_FIRST_BACKOFF_SECONDS: Final = 0.02
_MAX_BACKOFF_SECONDS: Final = 1.0

# Every statement is meant to probe an index. Left to choose while the tables are still small, the
# planner would settle on scanning them, and keep that plan as they grow. With the default
# compression, a large state would cost the server four times what it does with LZ4.
_SET_UP: Final = """
    SELECT pid, backend_start::text,
        set_config('search_path', quote_ident(%s) || ', pg_temp', false),
        set_config('default_transaction_isolation', 'read committed', false),
        set_config('synchronous_commit',
            replace(current_setting('synchronous_commit'), 'off', 'on'), false),
        set_config('plan_cache_mode', 'force_generic_plan', false),
        set_config('enable_seqscan', 'off', false),
        set_config('enable_bitmapscan', 'off', false),
        set_config('enable_hashjoin', 'off', false),
        set_config('enable_mergejoin', 'off', false),
        set_config('jit', 'off', false),
        (SELECT set_config(name, 'lz4', false) FROM pg_settings
            WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals))
    FROM pg_stat_get_activity(pg_backend_pid())
"""
_END_PROCESS: Final = """
    SELECT pg_terminate_backend(pid, 1000) FROM pg_stat_get_activity(%s)
    WHERE backend_start = %s::timestamptz
"""


class Connection(psycopg.Connection[Row]):
    """It gives up at a deadline. A server that has frozen would honour no timeout of its own."""

    deadline = math.inf

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._until_deadline(gen), *args, **kwargs)

    def _until_deadline(self, steps: PQGen[T]) -> PQGen[T]:
        try:
            wanted = next(steps)
            while (ready := (yield wanted)) or time.monotonic() < self.deadline:
                wanted = steps.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result
        raise psycopg.OperationalError("the server did not answer in time")


class Server:
    """What the links of one store know in common."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.was_reached = False
        self.silent_since = math.inf

    def connect(self) -> tuple[Connection, Row]:
        """A connection, and what identifies its process on the server."""
        connection = Connection.connect(autocommit=True, **self.address.parameters)
        try:
            connection.deadline = time.monotonic() + self.address.patience / 2
            connection.adapters.register_dumper(Array, ArrayDumper)
            [row] = connection.execute(_SET_UP, [self.address.schema]).fetchall()
        except BaseException:
            connection.close()
            raise
        return connection, row[:2]

    def explain(self, fault: psycopg.Error) -> str:
        """Without the details, which may quote stored values."""
        problem = fault.diag.message_primary or " ".join(str(fault).split())
        return f"{self.address}: {problem.rstrip('.')}."

    def damaged(self, what: str) -> CorruptStoreError:
        return CorruptStoreError(f"{self.address} is damaged: {what}. Restore it from a backup.")


class Link:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._process: Row | None = None
        self.on_reconnect: str | None = None  # takes again the locks that the session had

    def rows(self, query: str, *arguments: object, writes: bool = False) -> list[Row]:
        def fetch(connection: Connection) -> list[Row]:
            cursor = connection.execute(query, arguments, prepare=True, binary=True)
            return cursor.fetchall() if cursor.rownumber is not None else []

        return self.run(fetch, writes=writes)

    def call(self, function: str, arguments: Sequence[object], *, writes: bool = False) -> Row:
        slots = ", ".join(["%b"] * len(arguments))
        [row] = self.rows(f"SELECT * FROM {function}({slots})", *arguments, writes=writes)
        return row

    def run(self, action: Callable[[Connection], T], *, writes: bool = False) -> T:
        """Try until the patience runs out. With `writes`, a doubt raises `OutcomeUnknown`."""
        server, patience = self._server, self._server.address.patience
        backoff, in_doubt = _FIRST_BACKOFF_SECONDS, False
        with self._lock:
            start = time.monotonic()
            while True:
                connection, tried = None, time.monotonic()
                try:
                    connection = self._connection or self._reconnect()
                    connection.deadline = time.monotonic() + patience / 2
                    result = action(connection)
                except psycopg.Error as fault:
                    problem = server.explain(fault)
                    if isinstance(fault, psycopg.errors.DataCorrupted):
                        raise server.damaged(str(fault.diag.message_primary)) from None
                    is_lost = connection is None or not _is_ready(connection)
                    may_pass = is_lost or isinstance(fault, psycopg.errors.DeadlockDetected)
                else:
                    server.was_reached, server.silent_since = True, math.inf
                    return result
                if is_lost:
                    in_doubt = in_doubt or connection is not None
                    self._drop()
                    if server.silent_since == math.inf and server.was_reached:
                        logger.warning("A connection was lost, and will be made again. %s", problem)
                    server.silent_since = min(server.silent_since, tried)
                waited = time.monotonic() - min(start, server.silent_since)
                if not (may_pass and server.was_reached and waited < patience):
                    break
                time.sleep(backoff)
                backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
        if writes and in_doubt:
            raise OutcomeUnknown(
                f"{problem} The write could not be read back. Retry with the same request id."
            )
        raise StoreError(problem)

    def last_words(self, query: str, *arguments: object) -> None:
        """Run a statement once, if there is a connection, and whatever comes of it."""
        if self._connection is not None:
            self._connection.deadline = time.monotonic() + 1
            with suppress(psycopg.Error):
                self._connection.execute(query, arguments)

    def close(self) -> None:
        self._drop()

    def _drop(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _reconnect(self) -> Connection:
        connection, process = self._server.connect()
        self._connection = connection
        while self._process and connection.execute(_END_PROCESS, self._process).fetchall():
            if time.monotonic() > connection.deadline:
                raise psycopg.OperationalError("the process of a lost connection does not end")
        self._process = process
        if self.on_reconnect and connection.execute(self.on_reconnect).fetchall() != [(True,)]:
            self._drop()
            raise psycopg.OperationalError("another process has locked the store")
        return connection


def _is_ready(connection: Connection) -> bool:
    return connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE
