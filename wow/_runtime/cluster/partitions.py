"""Which of a program's partitions have their lanes here, and the moves in and out.

An id has one lane on a node at a time, local or remote. When its partition moves, the letters that
have had no effect go, in order, to a lane of the other kind.
"""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import trio

from ..._errors import Withdrawn
from ..lane import Lane
from .inbox import Visitor

if TYPE_CHECKING:
    from ..deployment import Deployment
    from .node import Node


class Partitions:
    def __init__(self, node: "Node", deployment: "Deployment") -> None:
        self._node = node
        self._kernel = deployment.kernel
        self.deployment = deployment
        self.epochs: dict[int, int] = {}
        self._last_willing = trio.current_time()

    def is_willing(self) -> bool:
        return self.deployment.is_current() and not self._node.is_retiring()

    async def offer(self, held: Mapping[int, int], quota: int) -> None:
        await self._give_up({it for it, epoch in self.epochs.items() if held.get(it) != epoch})
        if self.is_willing():
            self._last_willing = trio.current_time()
        else:
            quota = 0
        if (surplus := len(self.epochs) - quota) > 0:
            await self._kernel.snapshotter.take_wanted()
            leaving = sorted(self.epochs.keys() - self._busy(), reverse=True)[:surplus]
            await self._give_up(set(leaving))
            self._node.leases.release(held[it] for it in leaving)
            held = {it: epoch for it, epoch in held.items() if it not in leaving}
        new = sorted(held.keys() - self.epochs.keys())
        room = max(0, quota - len(self.epochs))
        self._node.leases.release(held[it] for it in new[room:])
        if gained := {it: held[it] for it in new[:room]}:
            await self._take_up(gained)

    def _busy(self) -> set[int]:
        """A move would cut a `RunOnce` short, or leave a drain's letters with no node to go to."""
        kernel = self._kernel
        is_overdue = trio.current_time() > self._last_willing + kernel.options.drain
        if kernel.committer.failure is not None or (is_overdue and not kernel.draining):
            return set()
        return {
            self.deployment.partition_of(lane.id)
            for lane in self.deployment.lanes.values()
            if (lane.unanswered or lane.operations) and (kernel.draining or _has_claim(lane))
        }

    async def _give_up(self, partitions: Collection[int]) -> None:
        if not partitions:
            return
        kernel, deployment = self._kernel, self.deployment
        for partition in partitions:
            del self.epochs[partition]
        deployment.cold_reads.clear()
        kernel.activations.cache.drop(
            deployment.number, lambda id: deployment.partition_of(id) in partitions
        )
        lanes = self._lanes_in(partitions)
        for lane in lanes:
            lane.halt()
        with trio.CancelScope(shield=True):
            await kernel.committer.flush()  # What was staged has now been answered, or sent back.
        for lane in lanes:
            kernel.snapshotter.forget(deployment, lane.id)
            kernel.activations.remove(lane)
            self._move_letters(lane)
        deployment.watchers.wake_all()

    async def _take_up(self, epochs: dict[int, int]) -> None:
        deployment = self.deployment
        await self._node.mail.recall(deployment, epochs)
        self.epochs |= epochs
        deployment.cold_reads.clear()
        for lane in self._lanes_in(epochs):
            self._move_letters(lane)
        deployment.watchers.wake_all()
        deployment.start()

    def _move_letters(self, lane: Lane) -> None:
        for letter in lane.take_back():
            if isinstance(letter, Visitor) or (letter.chore and not letter.errand):
                # The new owner finds these in the store.
                letter.fail(Withdrawn(f"{lane} has moved to another node."))
            else:
                letter.lane = self.deployment.lane_of(lane.id)
                letter.looked_up, letter.stored_receipt = False, None
                letter.post()

    def _lanes_in(self, partitions: Collection[int]) -> list[Lane]:
        deployment = self.deployment
        return [
            it for id, it in deployment.lanes.items() if deployment.partition_of(id) in partitions
        ]


def _has_claim(lane: Lane) -> bool:
    work = lane.decided.ledger.work.values() if lane.decided else ()
    return any(entry.status == "claimed" for entry in work)
