"""All that the kernel asks about other nodes, as it is answered when there are none."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import trio

from ..._stores.protocol import NO_LEASE, Commit, Role

if TYPE_CHECKING:
    from ..deployment import Deployment
    from ..kernel import Kernel
    from ..lane import Lane
    from ..letter import Letter


class Share:
    """The partitions of a role that are this node's, until it is closed."""

    lease = NO_LEASE  # with which to commit
    has_changed = False

    async def accept(self) -> frozenset[int] | None:
        """Act on a change, between two pieces of work. Give the new partitions, if they are new."""
        return None

    def close(self) -> None:
        pass


class Solo:
    """A runtime that has its store to itself, and so owns everything."""

    shares_changes = True  # whether several steps of a lane may be one change

    def start(self, nursery: trio.Nursery) -> None:
        pass

    async def adopt(self, deployment: "Deployment") -> None:
        """Take this node's share of a program's lanes."""

    async def outlast_old_code(self, deployment: "Deployment") -> None:
        """Wait until no node with earlier code for the program can commit a step of it."""

    def lease_of(self, deployment: "Deployment", id: str) -> int | None:
        """None if the id's lane is not on this node."""
        return NO_LEASE

    def remote_lane(self, deployment: "Deployment", id: str) -> "Lane":
        raise AssertionError("every lane is local")

    def knows_latest(self, deployment: "Deployment", id: str) -> bool:
        """Whether what is in memory includes every write that any node has answered."""
        return True

    def seal(self, letters: Sequence["Letter"]) -> None:
        """Complete the changes of letters that are being staged."""

    def note_conflicts(self, commit: Commit) -> None:
        """Called once the conflicting letters are back in their lanes."""

    async def catch_up(self) -> None:
        """Move the committer's position past every record that any node has answered."""

    def announce_resumption(self) -> None:
        """Tell the others that work or ids which they have parked may be able to go on."""

    async def share(self, role: Role) -> Share:
        """Divide the partitions evenly with the other nodes that ask for this role."""
        return Share()

    async def hold(
        self, role: Role, partitions: Collection[int] = (0,), *, leases: float = math.inf
    ) -> Share | None:
        """Exactly these partitions, or None if another node keeps one for so many leases' time."""
        return Share()


class Mutex:
    """A lock among the tasks of all nodes. It can be lost, so commit under it with its `lease`."""

    def __init__(self, kernel: "Kernel", name: str) -> None:
        self._kernel = kernel
        self._role = 0, name
        self._here = trio.Lock()
        self._share = Share()

    @property
    def lease(self) -> int:
        return self._share.lease

    async def __aenter__(self) -> None:
        await self._here.acquire()
        try:
            share = await self._kernel.cluster.hold(self._role)
        except BaseException:
            self._here.release()
            raise
        assert share is not None
        self._share = share

    async def __aexit__(self, *_: object) -> None:
        self._share.close()
        self._here.release()
