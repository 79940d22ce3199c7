"""The store protocol over PostgreSQL. A commit is one round trip, and one more after a conflict."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Final

from ..._errors import StoreError, WowError
from ..conflicts import conflicts_among, requests_of
from ..protocol import NO_LEASE, Change, Commit, Conflicts, Receipt, RequestKey
from . import schema
from .address import Address, parse_url
from .arrays import integers
from .group import lay_out
from .link import Connection, Link, Server
from .peers import PostgresPeers
from .reads import Reads

_VACUUM_SECONDS: Final = 3600
_EXPIRE: Final = """
    WITH removed AS (
        DELETE FROM receipts WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM receipts WHERE expires <= %s LIMIT %s FOR UPDATE SKIP LOCKED
        )) RETURNING 1
    ) SELECT count(*) FROM removed
"""
# The lock makes a takeover of the lease wait until the records are gone.
_PRUNE: Final = """
    DELETE FROM records WHERE log = %s AND position = ANY (%b::bigint[])
        AND (%s OR EXISTS (SELECT FROM leases WHERE node = %s AND epoch = %s FOR SHARE))
"""
_FORGET_DEAD: Final = "SELECT forget_node(node) FROM nodes WHERE expires < now() - interval '7d'"


def create_tables(url: str) -> None:
    """Create wow's schema and tables, or bring them up to date. It blocks."""
    address = parse_url(url)
    with closing(Link(Server(address))) as link:
        link.run(partial(schema.migrate, address=address))
        link.run(partial(schema.check, address=address))


class PostgresStore(Reads):
    """With `read_only` it writes nothing at all. Without `create` it runs no DDL."""

    def __init__(self, address: Address, *, create: bool = True, read_only: bool = False) -> None:
        super().__init__(Server(address))
        self._link = Link(self._server)
        self._refusal = "it was opened read-only" if read_only else None
        self._serial = self._node = 0
        self._peers: PostgresPeers | None = None
        with ExitStack() as on_failure:
            on_failure.callback(self._link.close)
            if create and not read_only:
                self._link.run(partial(schema.migrate, address=address))
            self._link.run(partial(schema.check, address=address))
            if not read_only:
                [(self._node,)] = self._link.rows("INSERT INTO nodes DEFAULT VALUES RETURNING node")
            on_failure.pop_all()

    def join(self, *, alone: bool) -> PostgresPeers:
        self._peers = PostgresPeers(self._server, self._node)
        self._peers.lock_store(self._link, alone=alone)
        return self._peers

    def commit(self, changes: Sequence[Change], now: float) -> Commit:
        conflicts: Conflicts = {}
        receipts: dict[RequestKey, Receipt | None] = {}
        lost: set[int] = set()
        withdrawn: set[int] = set()
        standing = changes
        with self._writing():
            while standing:
                self._serial += 1
                arguments = [self._node, self._serial, float(now), *lay_out(standing)]
                position, *obstacles = self._link.call("commit_group", arguments, writes=True)
                if position is not None:
                    return Commit(conflicts, position, lost, withdrawn)
                epochs, tickets, known = (it or () for it in obstacles)
                lost.update(epochs)
                withdrawn.update(tickets)
                asked = requests_of(standing)
                keys = [asked[number - 1] for number in known]
                receipts.update(zip(keys, self.receipts(keys, now) if keys else (), strict=True))
                conflicts = conflicts_among(changes, receipts, lost, withdrawn)
                standing = [it for index, it in enumerate(changes) if index not in conflicts]
            return Commit(conflicts, self.last_position(), lost, withdrawn)

    def tidy(self) -> None:
        """The server does its own upkeep."""

    def expire(self, now: float, limit: int) -> bool:
        self._check_writable()
        [(count,)] = self._link.rows(_EXPIRE, float(now), limit)
        if count < limit:
            self._link.rows(_FORGET_DEAD)
        return bool(count == limit)

    def prune(self, log: int, positions: Sequence[int], lease: int = NO_LEASE) -> None:
        self._check_writable()
        self._link.rows(_PRUNE, log, integers(positions), lease == NO_LEASE, self._node, lease)

    def compact(self) -> None:
        """Free the space for reuse. Rewriting the tables would stop every node meanwhile."""

        def vacuum(connection: Connection) -> None:
            connection.deadline += _VACUUM_SECONDS
            connection.execute("VACUUM (SKIP_LOCKED) records, rows, receipts, messages")

        self._check_writable()
        self._link.run(vacuum)

    def backup(self, destination: Path) -> None:
        address = self._server.address
        raise StoreError(
            f"{address} is backed up by PostgreSQL's own tools. Use `pg_dump --schema "
            f"{address.schema}`."
        )

    def close(self) -> None:
        if self._node:
            self._link.last_words("SELECT forget_node(%s), pg_advisory_unlock_all()", self._node)
        if self._peers is not None:
            self._peers.close()
        self._link.close()
        super().close()

    def _check_writable(self) -> None:
        if self._refusal is not None:
            raise StoreError(f"{self._server.address} takes no writes, because {self._refusal}.")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._check_writable()
        try:
            yield
        except WowError:
            self._refusal = "one has failed. Open it again"
            raise
