"""The letters that other nodes have forwarded to this one's lanes."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Final

from ..._errors import ClosedError, InvalidValueError, Withdrawn
from ..._model.faults import invalid
from ..._stores.protocol import NO_LEASE, Change
from ..bell import Bell
from ..letter import Letter
from . import wire

if TYPE_CHECKING:
    from .node import Node

_MAX_FETCH: Final = 2048


class Visitor(Letter, eq=False, kw_only=True):
    """Its answer is committed with its change. Until then it waits in the store, whatever fails."""

    inbox: "Inbox"
    ticket: int
    lease: int = NO_LEASE

    def finish(self) -> None:
        self.done = True
        self.inbox.forget(self.ticket)

    def fail(self, error: BaseException) -> None:
        self.error = error
        if self.lane is None or isinstance(error, ClosedError | Withdrawn):
            self.finish()
        else:
            self.inbox.refuse(self, error)


class Inbox:
    def __init__(self, node: "Node", bell: Bell) -> None:
        self._node = node
        self._kernel = node.kernel
        self._bell = bell
        self._is_full = False
        self.in_hand: dict[int, Visitor] = {}

    def room(self) -> int:
        """It is apart from `in_flight`, or two full nodes would each wait for the other."""
        room = self._kernel.options.max_in_flight - len(self.in_hand)
        self._is_full = room <= 0
        return 0 if self._node.is_retiring() else max(0, min(room, _MAX_FETCH))

    def receive(self, messages: Sequence[tuple[int, int, bytes]]) -> bool:
        """Say whether all were taken. The rest are fetched again after the next renewal."""
        node = self._node
        current = {n: it.deployment for n, it in node.partitions.items() if it.is_willing()}
        took_all = True
        for ticket, epoch, body in messages:
            message = wire.decode_message(body)
            if message.revision > self._kernel.catalog.revision:
                node.leases.bell.ring()
                return False
            deployment = current.get(message.program)
            if deployment is None or node.lease_of(deployment, message.id) != epoch:
                took_all = False
                continue
            visitor = self.in_hand[ticket] = Visitor(None, inbox=self, ticket=ticket, lease=epoch)
            try:
                wire.fill_in(visitor, deployment, message)
            except InvalidValueError as error:
                self.refuse(visitor, invalid(deployment.program, message.id, error))
            else:
                visitor.lane = deployment.lane_of(message.id)
                visitor.post()
        return took_all

    def withdraw(self, tickets: Iterable[int]) -> None:
        for ticket in tickets:
            visitor = self.in_hand.get(ticket)
            if visitor is not None and visitor.lane is not None and visitor.lane.withdraw(visitor):
                self.forget(ticket)

    def refuse(self, visitor: Visitor, error: BaseException) -> None:
        """Answer one that could not be stepped on."""
        change = Change(0, "", visitor.lease, answer=(visitor.ticket, wire.encode_error(error)))
        self._kernel.committer.stage(
            Visitor(None, change=change, inbox=self, ticket=visitor.ticket)
        )

    def forget(self, ticket: int) -> None:
        del self.in_hand[ticket]
        if self._is_full:
            self._is_full = False
            self._bell.ring()
