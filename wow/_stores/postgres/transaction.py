"""A store whose reads and commits can all be made inside one transaction."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

import psycopg

from ..._errors import OutcomeUnknown, StoreError
from .link import Connection, Link
from .store import PostgresStore

T = TypeVar("T")


class SingleLinkStore(PostgresStore):
    """For one thread, since a transaction has one connection."""

    @contextmanager
    def transaction(self) -> Iterator[None]:
        usual = self._link, self._idle
        with closing(_FragileLink(self._server)) as link:  # Closing it rolls back.
            link.run(lambda it: it.execute("BEGIN ISOLATION LEVEL REPEATABLE READ"))
            self._link, self._idle = link, [link]
            try:
                yield
            finally:
                self._link, self._idle = usual
            try:
                link.run(lambda it: it.execute("COMMIT"))
            except StoreError as error:
                raise OutcomeUnknown(f"{error} It may or may not have committed.") from None


class _FragileLink(Link):
    """It never connects again, since that would carry on outside the transaction."""

    def run(self, action: Callable[[Connection], T], *, writes: bool = False) -> T:
        try:
            connection = self._connection or self._reconnect()
            connection.deadline = time.monotonic() + self._server.address.patience
            return action(connection)
        except psycopg.errors.DataCorrupted as fault:
            raise self._server.damaged(str(fault.diag.message_primary)) from None
        except psycopg.Error as fault:
            raise StoreError(self._server.explain(fault)) from None
