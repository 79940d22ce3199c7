"""Leases, forwarded messages and news: what a node needs of the others that share its store."""

from collections.abc import Collection, Sequence
from itertools import count
from typing import Final

import psycopg
from psycopg import sql

from ..._errors import StoreError, StoreLockedError
from ..protocol import PAGE_BYTES, Incoming, Outgoing, Renewal, Role
from .arrays import columns, integers
from .link import Connection, Link, Server

_TICKET_BITS: Final = 40  # below the number of the node


class PostgresPeers:
    def __init__(self, server: Server, node: int) -> None:
        self._server = server
        self._node = node
        self._leases, self._mail, self._news = Link(server), Link(server), Link(server)
        self._listening: Connection | None = None
        self._tickets = count(node << _TICKET_BITS)

    def lock_store(self, link: Link, *, alone: bool) -> None:
        function = "pg_try_advisory_lock" if alone else "pg_try_advisory_lock_shared"
        lock = f"SELECT {function}('nodes'::regclass::oid::integer, 0)"
        if link.rows(lock) != [(True,)]:
            raise StoreLockedError(
                f"{self._server.address} is open in another runtime or command, and one of the two "
                "needs it alone, as a repair or a mock clock does. Close the other first."
            )
        link.on_reconnect = lock

    def renew(
        self, seconds: float, wanted: Sequence[tuple[Role, int]], released: Collection[int]
    ) -> Renewal:
        roles = columns("ibi", [(program, name.encode(), n) for (program, name), n in wanted])
        arguments = [self._node, float(seconds), integers(list(released)), *roles]
        quotas, held = self._leases.call("renew", arguments)
        return Renewal(
            {role: quota for (role, _), quota in zip(wanted, quotas, strict=True)},
            {(program, bytes.fromhex(name).decode()): dict(it) for program, name, it in held},
        )

    def take(self, seconds: float, role: Role, partitions: Collection[int]) -> list[int] | None:
        arguments = [role[0], role[1].encode(), integers(list(partitions))]
        (epochs,) = self._leases.call("take", [self._node, float(seconds), *arguments])
        return None if epochs is None else list(epochs)

    def announce(self, news: str) -> None:
        self._leases.rows("SELECT announce(%s, %s)", self._node, news)

    def new_ticket(self) -> int:
        return next(self._tickets)

    def exchange(self, outgoing: Outgoing) -> Incoming:
        tickets = outgoing.withdrawals, outgoing.finished, outgoing.awaited, outgoing.in_hand
        posts = columns("iiib", outgoing.posts)
        arguments = [self._node, *posts, *map(integers, tickets), outgoing.room, PAGE_BYTES]
        *arrays, more = self._mail.call("exchange", arguments)
        withdrawn, answered, answers, gone, *messages = (it or () for it in arrays)
        return Incoming(
            withdrawn,
            list(zip(answered, answers, strict=True)),
            gone,
            list(zip(*messages, strict=True)),
            bool(more),
        )

    def listen(self) -> int:
        def listen(connection: Connection) -> int:
            channel = sql.Identifier(self._server.address.schema)
            connection.execute(sql.SQL("LISTEN {}").format(channel))
            self._listening = connection
            return connection.fileno()

        return self._news.run(listen)

    def hear(self) -> list[str]:
        assert self._listening is not None
        socket = self._listening.pgconn
        try:
            socket.consume_input()
        except psycopg.Error as fault:
            raise StoreError(self._server.explain(fault)) from None
        notices = [it.extra.decode(errors="replace") for it in iter(socket.notifies, None)]
        parts = [notice.partition(" ") for notice in notices]
        return [news for node, _, news in parts if node != str(self._node)]

    def close(self) -> None:
        for link in self._leases, self._mail, self._news:
            link.close()
