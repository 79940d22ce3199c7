"""A runtime that shares its store. The store is its only link to the others."""

import logging
import math
from collections.abc import Collection, Sequence
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Final

import trio

from ..._errors import StoreError
from ..._stores.protocol import LANES, Change, Commit, Peers, Role
from .. import errands
from ..bell import Bell
from ..lane import Lane
from ..letter import Letter
from ..threads import Threads
from . import wire
from .inbox import Visitor
from .leases import BEATS_IN_A_LEASE, Leases
from .mail import Mail
from .outbox import RemoteLane
from .partitions import Partitions
from .shares import EvenShare, ExactShare
from .solo import Share, Solo

if TYPE_CHECKING:
    from ..deployment import Deployment
    from ..kernel import Kernel

logger = logging.getLogger("wow")

_WAKE_READERS_EVERY_SECONDS: Final = 0.02


class Node(Solo):
    shares_changes = False  # A forwarded message is answered, or withdrawn, with its own.

    def __init__(self, kernel: "Kernel", peers: Peers) -> None:
        self.kernel = kernel
        self._peers = peers
        self._threads = Threads("node", inline=False, count=3)  # leases, mail and listening
        self._others_wrote = Bell()
        self._has_resumed = False
        self.leases = Leases(kernel, peers, self._threads)
        self.mail = Mail(self, peers, self._threads)
        self.partitions: dict[int, Partitions] = {}  # by program

    def is_retiring(self) -> bool:
        """A draining node serves the others for as long as it waits for them."""
        kernel, outbox = self.kernel, self.mail.outbox
        waits = bool(outbox.posted or outbox.unposted)
        return kernel.committer.failure is not None or (kernel.draining and not waits)

    def start(self, nursery: trio.Nursery) -> None:
        nursery.start_soon(self._run, name="wow node")

    async def adopt(self, deployment: "Deployment") -> None:
        partitions = self.partitions[deployment.number] = Partitions(self, deployment)
        self.leases.holders[deployment.number, LANES] = partitions
        await self.leases.next_round()

    async def outlast_old_code(self, deployment: "Deployment") -> None:
        # Old code takes no letter from new code, nor any partition once it has given one up. So an
        # answer from each partition shows that it has left them all. The question changes nothing.
        await self.leases.next_round()
        here = self.partitions[deployment.number].epochs
        elsewhere = set(range(self.kernel.options.partitions)) - here.keys()
        ids, letters = map(str, count()), []
        while elsewhere:
            if (partition := deployment.partition_of(id := next(ids))) in elsewhere:
                elsewhere.remove(partition)
                letters.append(errands.post(deployment, id, "is suspended"))
        for letter in letters:
            await letter.wait()

    def lease_of(self, deployment: "Deployment", id: str) -> int | None:
        return self.partitions[deployment.number].epochs.get(deployment.partition_of(id))

    def remote_lane(self, deployment: "Deployment", id: str) -> Lane:
        return RemoteLane(deployment, id, self.mail.outbox)

    def knows_latest(self, deployment: "Deployment", id: str) -> bool:
        # Another node can hear of a commit before the lane that made it does.
        lane = deployment.lanes.get(id)
        return (
            not (lane and lane.unanswered)
            and trio.current_time() < self.leases.safe_until
            and self.lease_of(deployment, id) is not None
        )

    def seal(self, letters: Sequence[Letter]) -> None:
        for letter in letters:
            if (lane := letter.lane) is None:
                continue
            # An answer that stores nothing still rests on the state being the latest.
            if letter.change is None and (letter.errand or not letter.chore):
                letter.change = Change(lane.deployment.number, lane.id, lane.lease)
            if type(letter) is Visitor and letter.change is not None:
                letter.change.answer = letter.ticket, wire.encode_answer(letter)

    def note_conflicts(self, commit: Commit) -> None:
        self.mail.inbox.withdraw(commit.withdrawn)
        if commit.lost:
            self.leases.bell.ring()

    async def catch_up(self) -> None:
        storage = self.kernel.storage
        self.kernel.committer.observe(await storage.read(storage.store.last_position))

    def announce_resumption(self) -> None:
        self._has_resumed = True
        self.leases.bell.ring()

    async def share(self, role: Role) -> Share:
        deployment, committer = self.partitions[role[0]].deployment, self.kernel.committer
        share = EvenShare(self.leases, role, deployment.is_current, partial(committer.observe, 0))
        try:
            await self.leases.next_round()
        except BaseException:
            share.close()
            raise
        return share

    async def hold(
        self, role: Role, partitions: Collection[int] = (0,), *, leases: float = math.inf
    ) -> Share | None:
        epochs = await self.leases.take(role, partitions, leases)
        return None if epochs is None else ExactShare(self.leases, role, partitions, epochs)

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.leases.run, self._after_renewal, name="wow leases")
                nursery.start_soon(self.mail.run, name="wow mail")
                nursery.start_soon(self._listen, name="wow listener")
                nursery.start_soon(self._wake_readers, name="wow reader waker")
        finally:
            await self._threads.aclose()

    async def _after_renewal(self) -> None:
        """News can be lost, so everything that it prompts is also done at each renewal."""
        if self._has_resumed:
            self._has_resumed = False
            await self._threads.run(partial(self._peers.announce, "resumed"))
        self.mail.withdraw_stranded()
        self.mail.bell.ring()
        self._others_wrote.ring()
        self.kernel.committer.observe(
            await self._threads.run(self.kernel.storage.store.last_position)
        )

    async def _listen(self) -> None:
        while True:
            try:
                socket = await self._threads.run(self._peers.listen)
                news = ["leases", "resumed"]  # which may have been missed
                while True:
                    for item in news + self._peers.hear():
                        self._act_on(item)
                    news = []
                    await trio.lowlevel.wait_readable(socket)
            except StoreError:
                await trio.sleep(self.kernel.options.lease / BEATS_IN_A_LEASE**2)

    def _act_on(self, news: str) -> None:
        kind, _, position = news.partition(" ")
        if kind == "leases":
            self.leases.bell.ring()
        elif kind == "resumed":
            self.kernel.operations.unpark()
            self.kernel.readers.look_for_resumed_ids()
        elif kind == "mail" or (kind == "answers" and self.mail.outbox.posted):
            self.mail.bell.ring()
        if position.isdecimal():
            self.kernel.committer.observe(int(position))
            self._others_wrote.ring()

    async def _wake_readers(self) -> None:
        while True:
            await self._others_wrote.wait()
            self.kernel.readers.announce()
            for deployment in self.kernel.deployments.values():
                for id in deployment.watchers.waiting:
                    if self.lease_of(deployment, id) is None:
                        deployment.watchers.wake(id)
            await trio.sleep(_WAKE_READERS_EVERY_SECONDS)
