"""The letters that this node has taken for lanes elsewhere.

    unposted ──> posted ──> answered
        └──────────┴──> withdrawn

A posted letter is a row. Its owner answers the row in the commit that applies it, and this node
withdraws it by deleting the row while it has no answer, so exactly one of the two happens.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

import msgspec
import outcome
import trio

from ..._errors import (
    ClosedError,
    DefinitionError,
    InvalidValueError,
    OutcomeUnknown,
    Withdrawn,
    WowError,
)
from ..._model.faults import invalid
from ..._stores.protocol import NO_LEASE, PAGE_BYTES, Incoming, Peers
from ..bell import Bell
from ..lane import Lane
from ..letter import Letter, copy_of
from . import wire

if TYPE_CHECKING:
    from ..deployment import Deployment

_MAX_POSTS: Final = 2048
CLOSED: Final = ClosedError("the runtime stopped. Nothing was stored.")
_CANCELLED: Final = Withdrawn("the message was cancelled. Nothing was stored.")


class Parcel(msgspec.Struct, eq=False):
    ticket: int
    lane: "RemoteLane"
    letter: Letter
    body: bytes
    since: float
    unwanted: WowError | None = None  # what its sender is told once it has been withdrawn


class RemoteLane(Lane):
    """Stands in for an id's lane on another node, while it has letters."""

    __slots__ = ("_outbox", "parcels", "partition")

    def __init__(self, deployment: "Deployment", id: str, outbox: "Outbox") -> None:
        super().__init__(deployment, id, NO_LEASE)
        self._outbox = outbox
        self.partition = deployment.partition_of(id)
        self.parcels: dict[Letter, Parcel] = {}

    def post(self, letter: Letter) -> None:
        self._count_in(letter)
        deployment = self.deployment
        if self._outbox.is_closed:
            self.drop(letter, CLOSED)
        elif letter.digest and deployment.lacks_migrations():
            problem = "newer migrations have been deployed. Nothing was stored. Use a newer node."
            self.drop(letter, DefinitionError(problem))
        else:
            try:
                body = wire.encode_message(deployment, self.id, letter)
            except InvalidValueError as error:
                self.drop(letter, invalid(deployment.program, self.id, error))
            else:
                self.parcels[letter] = self._outbox.add(self, letter, body)

    def withdraw(self, letter: Letter) -> bool:
        """If it has been posted, this asks for it back, and it will be answered either way."""
        parcel = self.parcels.get(letter)
        if parcel is None or not self._outbox.withdraw(parcel, _CANCELLED):
            return False
        self.finish(parcel, tell=False)
        return True

    def withdraw_all(self, error: WowError) -> None:
        for parcel in list(self.parcels.values()):
            if self._outbox.withdraw(parcel, error):
                self.fail(parcel, error)

    def take_back(self) -> list[Letter]:
        return [letter for letter in list(self.parcels) if self.withdraw(letter)]

    def rest_if_idle(self, now: float) -> None:
        del self.deployment.lanes[self.id]

    def finish(self, parcel: Parcel, *, tell: bool = True) -> None:
        if tell:
            parcel.letter.finish()
        del self.parcels[parcel.letter]
        self._count_off([parcel.letter], parcel.since)

    def fail(self, parcel: Parcel, error: WowError) -> None:
        parcel.letter.error = copy_of(error, str(self))
        self.finish(parcel)


class Outbox:
    def __init__(self, peers: Peers, bell: Bell) -> None:
        self._peers = peers
        self._bell = bell
        self.unposted: dict[int, Parcel] = {}
        self.posted: dict[int, Parcel] = {}
        self.finished: set[int] = set()  # rows that have yet to be removed
        self.is_closed = False

    def lanes(self) -> set[RemoteLane]:
        return {it.lane for parcels in (self.unposted, self.posted) for it in parcels.values()}

    def add(self, lane: RemoteLane, letter: Letter, body: bytes) -> Parcel:
        ticket = self._peers.new_ticket()
        parcel = self.unposted[ticket] = Parcel(ticket, lane, letter, body, trio.current_time())
        self._bell.ring()
        return parcel

    def withdraw(self, parcel: Parcel, why: WowError) -> bool:
        if self.unposted.pop(parcel.ticket, None) is not None:
            return True
        parcel.unwanted = parcel.unwanted or why
        self._bell.ring()
        return False

    def post(self) -> list[tuple[int, int, int, bytes]]:
        posts: list[tuple[int, int, int, bytes]] = []
        size = 0
        for ticket in sorted(self.unposted):
            if size >= PAGE_BYTES or len(posts) >= _MAX_POSTS:
                self._bell.ring()
                break
            parcel = self.posted[ticket] = self.unposted.pop(ticket)
            posts.append(
                (ticket, parcel.lane.deployment.number, parcel.lane.partition, parcel.body)
            )
            size += len(parcel.body)
        return posts

    def receive(self, incoming: Incoming) -> None:
        for ticket, body in incoming.answers:
            parcel = self.posted.pop(ticket)
            self.finished.add(ticket)
            wire.read_answer(parcel.letter, body)
            parcel.lane.finish(parcel)
        for ticket in incoming.withdrawn:
            parcel = self.posted.pop(ticket)
            letter = parcel.letter
            if parcel.unwanted is None:  # It was recalled.
                self.unposted[ticket] = parcel
            elif letter.waiter is not None and letter.raise_cancel is not None:
                trio.lowlevel.reschedule(letter.waiter, outcome.capture(letter.raise_cancel))
                parcel.lane.finish(parcel, tell=False)
            else:
                parcel.lane.fail(parcel, parcel.unwanted)

    def give_up(self, tickets: Iterable[int], why: object) -> None:
        doubt = OutcomeUnknown(
            f"the message was forwarded, and its answer could not be read: {why} Retry with the "
            "same request id."
        )
        for ticket in list(tickets):
            parcel = self.posted.pop(ticket)
            self.finished.add(ticket)
            parcel.lane.fail(parcel, doubt)
