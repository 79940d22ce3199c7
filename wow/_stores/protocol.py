"""What the runtime asks of a store.

A store keeps three things, and understands none of them:

* **Logs**, numbered by the runtime. A record in a log belongs to an id, and has a position that
  is unique in the store, grows in commit order and is never used again. A program's number names
  its log of events, and the events of one id are its **stream**.
* **Rows**: byte values under byte keys, ordered by key within a named space. States, snapshots,
  due times, indexes, cursors and the catalog of programs are all rows.
* **Receipts**: the answer to a request, kept until it expires.

Bodies, and the values of rows, are UTF-8 JSON with no raw newline. The store checksums what it
writes, and a read that meets damage raises `CorruptStoreError`.

Every method blocks. The writing methods are called on one thread, one at a time. The reading
methods are called on any thread at any time, and see only whole commits that have been synced.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Final, Protocol, TypeAlias, runtime_checkable

import msgspec

# A read stops adding bodies or values once it holds this much, but always gives at least one.
PAGE_BYTES: Final = 4 * 1024 * 1024
MAX_KEY_BYTES: Final = 2400
NO_LEASE: Final = 0

RowKey: TypeAlias = tuple[str, bytes]  # space, key
RowWrite: TypeAlias = tuple[str, bytes, bytes | None]  # space, key, and the value or None to delete
RequestKey: TypeAlias = tuple[int, str, bytes]  # program, id, request
StreamRange: TypeAlias = tuple[int, str, int, int]  # program, id, after this version, limit


class Receipt(msgspec.Struct, frozen=True, gc=False, array_like=True):
    body: bytes
    expires: float  # seconds since the epoch, or infinity; live while `now < expires`


Conflicts: TypeAlias = Mapping[int, Mapping[bytes, Receipt]]


class Change(msgspec.Struct, gc=False, array_like=True):
    """All that one step writes, or several in a row of one id. It is stored whole or not at all."""

    program: int
    id: str
    # The epoch of a lease. In a shared store, the change conflicts unless this node still holds it.
    lease: int = NO_LEASE
    # The length of the id's stream once `events` are appended. Unused if there are none.
    version: int = 0
    events: list[bytes] = []
    # By request. The change conflicts if one of these has a live receipt. Otherwise the receipts
    # that are not None are stored. No two changes of one commit store the same request.
    receipts: dict[bytes, Receipt | None] = {}
    rows: Sequence[RowWrite] = ()  # applied in order
    # (log, body) to append, for this id, to logs that have no streams: those of topics.
    records: Sequence[tuple[int, bytes]] = ()
    # New expiry times for the receipts of earlier commits. An absent receipt is passed over.
    releases: Sequence[tuple[RequestKey, float]] = ()
    # Logs from which this id's records are removed, before the rest of the change applies. If
    # they include `program`, the id's receipts go too, and its stream starts again from nothing.
    # The caller commits nothing else for the id in the same group.
    erases: Sequence[int] = ()
    # The ticket of a forwarded message, and its answer. It conflicts if the message is withdrawn.
    answer: tuple[int, bytes] | None = None


class Commit(msgspec.Struct, frozen=True):
    # The changes that were not stored, by their index in the group, each with the live receipts of
    # its requests. A conflict also holds back the later changes of its (program, id), which were
    # decided on top of it, and no others.
    conflicts: Conflicts
    position: int  # no record is past this one
    lost: Collection[int] = ()  # the epochs, and
    withdrawn: Collection[int] = ()  # the tickets, over which changes conflicted


class Stream(msgspec.Struct, frozen=True):
    bodies: Sequence[bytes]
    length: int  # of the whole stream


class LogPage(msgspec.Struct, frozen=True):
    positions: Sequence[int]
    bodies: Sequence[bytes]
    # The page holds every record of the log up to here. It equals `after` only at the log's end.
    through: int


class Store(Protocol):
    # Writing. After one of these has failed, all of them raise `StoreError` until the store is
    # opened again. Reading goes on, unless damage has left a commit half applied.

    def commit(self, changes: Sequence[Change], now: float) -> Commit:
        """Store the changes, in order, and sync once. A group that writes nothing does not sync.

        Raises `StoreError` if surely none was stored, and `OutcomeUnknown` if some may have been.
        """

    def tidy(self) -> None:
        """Do a few milliseconds, at most, of the upkeep that commits have put off.

        It is called after each commit and before the next, and nobody waits for it. The first call
        may take longer, if earlier openings were too short for their upkeep.
        """

    def expire(self, now: float, limit: int) -> bool:
        """Remove about `limit` expired receipts, and say whether there may be more."""

    def prune(self, log: int, positions: Sequence[int], lease: int = NO_LEASE) -> None:
        """Remove these records from a log that has no streams.

        A shared store removes none unless this node still holds the lease.
        """

    def compact(self) -> None:
        """Return once the bytes of all that was removed or replaced are in none of the files."""

    def close(self) -> None:
        """Release the files and the lock. No other call is running, or follows."""

    # Reading.

    def get(self, keys: Sequence[RowKey]) -> list[bytes | None]:
        """The value of each row, or None."""

    def scan(
        self, space: str, start: bytes, stop: bytes | None, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        """A page of the rows with `start <= key < stop`. It is empty only if there are none."""

    def spaces(self) -> list[str]:
        """The spaces that hold a row, in order."""

    def streams(self, ranges: Sequence[StreamRange]) -> list[Stream]:
        """A page of each stream. An id with no events has a stream of length 0."""

    def stream_ids(self, program: int, after: str, limit: int) -> list[str]:
        """The next ids that have events, ordered by their UTF-8."""

    def read_log(self, log: int, after: int, limit: int) -> LogPage:
        """A page of the log's records past a position. It may be empty before the end."""

    def count_log(self, log: int, after: int) -> int:
        """How many of the log's records are past a position."""

    def last_position(self) -> int:
        """The highest position ever given to a record, or 0."""

    def receipts(self, keys: Sequence[RequestKey], now: float) -> list[Receipt | None]:
        """The live receipt of each request, or None."""

    def scan_receipts(
        self, token: bytes, limit: int
    ) -> tuple[list[tuple[RequestKey, Receipt]], bytes | None]:
        """A page of all receipts, from `b""`, and the token of the next page or None."""

    def verify(self) -> None:
        """Check every checksum and index, and raise `CorruptStoreError` at the first damage."""

    def backup(self, destination: Path) -> None:
        """Write a consistent copy to a path that does not exist yet, while commits go on."""


# What follows is only for a store that several nodes share.

Role: TypeAlias = tuple[int, str]  # a program, and a job that is done for it partition by partition
LANES: Final = ""  # the job whose holders are given a program's forwarded messages


class Renewal(msgspec.Struct, frozen=True):
    quotas: Mapping[Role, int]  # an even share. The node should release what it has beyond it.
    held: Mapping[Role, Mapping[int, int]]  # the epoch of each partition


class Outgoing(msgspec.Struct, frozen=True):
    # Of this node's own messages:
    posts: Sequence[tuple[int, int, int, bytes]]  # ticket, program, partition, body
    withdrawals: Sequence[int]  # removed, unless they are answered or are being answered
    finished: Sequence[int]  # removed in any case
    awaited: Sequence[int]
    # Of the messages for its partitions:
    in_hand: Sequence[int]
    room: int  # for so many more


class Incoming(msgspec.Struct, frozen=True):
    withdrawn: Sequence[int]  # These surely had no effect, and never will.
    answers: Sequence[tuple[int, bytes]]
    gone: Sequence[int]  # those in hand that no longer wait for this node
    messages: Sequence[tuple[int, int, bytes]]  # ticket, epoch, body, in the order posted
    more: bool  # whether answers or messages were left for the next exchange


class Peers(Protocol):
    """One node's dealings with the others. Any thread may call these, one call at a time each."""

    def renew(
        self, seconds: float, wanted: Sequence[tuple[Role, int]], released: Collection[int]
    ) -> Renewal:
        """Extend this node's leases by the store's clock, but for the epochs that it releases.

        It also takes free leases, up to its quota of each wanted role of so many partitions.
        Epochs are never used again.
        """

    def take(self, seconds: float, role: Role, partitions: Collection[int]) -> list[int] | None:
        """Lease exactly these and give their new epochs, or None if another node has one."""

    def new_ticket(self) -> int:
        """A number for a message, unique among all nodes. It does not block."""

    def exchange(self, outgoing: Outgoing) -> Incoming:
        """Post and withdraw messages, and then fetch what has come."""

    def announce(self, news: str) -> None:
        """Tell the other nodes. News is a wake-up that may be lost.

        The store itself announces `leases`, `mail`, and `commit N` or `answers N` for a commit
        that reached position N.
        """

    def listen(self) -> int:
        """Start listening afresh, and give a file descriptor that is readable when news comes."""

    def hear(self) -> list[str]:
        """The news that has come. It does not block. After a `StoreError`, listen again."""


@runtime_checkable
class SharedStore(Protocol):
    def join(self, *, alone: bool) -> Peers:
        """Become a node. One that is `alone` needs no leases, and excludes all others."""
