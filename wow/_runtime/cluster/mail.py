"""One round trip at a time carries all that this node sends to the others and gets from them."""

import logging
import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Final

import trio

from ..._errors import StoreError, Withdrawn
from ..._stores.protocol import Outgoing, Peers
from ..bell import Bell
from ..threads import Threads
from .inbox import Inbox
from .outbox import CLOSED, Outbox

if TYPE_CHECKING:
    from ..deployment import Deployment
    from .node import Node

logger = logging.getLogger("wow")

_LOCKED_ROW_SECONDS: Final = 0.005
_LEASES_TO_WAIT_FOR_NEWER_CODE: Final = 4


class Mail:
    def __init__(self, node: "Node", peers: Peers, threads: Threads) -> None:
        self._kernel = node.kernel
        self._lease_seconds = node.kernel.options.lease
        self._peers = peers
        self._threads = threads
        self._exchanging = trio.Lock()
        self.bell = Bell()
        self.outbox = Outbox(peers, self.bell)
        self.inbox = Inbox(node, self.bell)

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        try:
            while True:
                # A store that has gone away rings no bell, and only an exchange finds that out.
                pause = self._lease_seconds if self.outbox.posted else math.inf
                await self.bell.wait(trio.current_time() + pause)
                async with self._exchanging:
                    await self._exchange(self.outbox.post(), room=self.inbox.room())
        finally:
            self.outbox.is_closed = True
            for lane in self.outbox.lanes():
                lane.withdraw_all(CLOSED)
            with trio.CancelScope(shield=True):
                async with self._exchanging:
                    await self._settle(list(self.outbox.posted))

    async def recall(self, deployment: "Deployment", partitions: Collection[int]) -> None:
        """Return once no letter for these partitions is posted. The next checkpoint posts them."""
        async with self._exchanging:
            await self._settle(
                [
                    ticket
                    for ticket, it in self.outbox.posted.items()
                    if it.lane.deployment is deployment and it.lane.partition in partitions
                ]
            )
        self.bell.ring()

    def withdraw_stranded(self) -> None:
        """Those that this node may not run itself, and so might wait for ever for one that may."""
        if (failure := self._kernel.committer.failure) is not None:
            for lane in self.outbox.lanes():
                lane.withdraw_all(failure)
        long_ago = trio.current_time() - _LEASES_TO_WAIT_FOR_NEWER_CODE * self._lease_seconds
        for parcel in self.outbox.posted.values():
            if parcel.since < long_ago and not parcel.lane.deployment.is_current():
                problem = (
                    "other code has been deployed for this program, and no node with it has "
                    "answered. Nothing was stored. Start one, or deploy this code again."
                )
                self.outbox.withdraw(parcel, Withdrawn(problem))

    async def _settle(self, tickets: list[int]) -> None:
        """Have each of these answered or withdrawn, and post and fetch nothing else meanwhile."""
        outbox, deadline = self.outbox, trio.current_time() + self._lease_seconds
        while tickets:
            await self._exchange(recalled=tickets)
            if tickets := [ticket for ticket in tickets if ticket in outbox.posted]:
                if trio.current_time() > deadline:
                    outbox.give_up(tickets, "the commit that answers it has not ended.")
                    return
                await trio.sleep(_LOCKED_ROW_SECONDS)

    async def _exchange(
        self,
        posts: Sequence[tuple[int, int, int, bytes]] = (),
        recalled: Sequence[int] = (),
        room: int = 0,
    ) -> None:
        outbox, inbox = self.outbox, self.inbox
        unwanted = [ticket for ticket, it in outbox.posted.items() if it.unwanted is not None]
        outgoing = Outgoing(
            posts,
            list({*unwanted, *recalled}),
            list(outbox.finished),
            list(outbox.posted),
            list(inbox.in_hand),
            room,
        )
        try:
            incoming = await self._threads.finish(partial(self._peers.exchange, outgoing))
        except StoreError as error:
            logger.error("Messages could not be exchanged with other nodes: %s", error)
            outbox.give_up(outbox.posted, error)
            return
        outbox.finished.difference_update(outgoing.finished)
        outbox.receive(incoming)
        inbox.withdraw(incoming.gone)
        if outbox.is_closed:
            for lane in outbox.lanes():
                lane.withdraw_all(CLOSED)
        elif inbox.receive(incoming.messages) and incoming.more:
            self.bell.ring()
