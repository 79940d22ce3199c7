"""Taking snapshots of aggregates, behind their callers' backs."""

import logging
from typing import TYPE_CHECKING, Final

import msgspec
import trio

from .._errors import InvalidValueError
from .._limits import MAX_CHANGE_BYTES
from .._stores.protocol import Change
from .bell import Bell
from .cache import Memory
from .committer import Committer
from .layout import Snapshot, encode
from .letter import Letter

if TYPE_CHECKING:
    from .deployment import Deployment

logger = logging.getLogger("wow")

# Replaying one event costs about as much as writing this much of a snapshot, so a large state is
# written less often.
_BYTES_WORTH_AN_EVENT: Final = 100
_BYTES_IN_A_TURN: Final = 256 * 1024


class Snapshotter:
    def __init__(self, committer: Committer, every: float) -> None:
        self._committer = committer
        self._every = every
        self._wanted: dict[tuple[Deployment, str], Memory] = {}
        self._warned: set[Deployment] = set()
        self._bell = Bell()
        self.taken = 0

    def want(self, deployment: "Deployment", id: str, memory: Memory) -> None:
        memory.snapshot_due = memory.standing.version + self._every
        self._wanted[deployment, id] = memory
        self._bell.ring()

    def forget(self, deployment: "Deployment", id: str) -> None:
        self._wanted.pop((deployment, id), None)

    async def run(self) -> None:
        while True:
            await self._bell.wait()
            await self.take_wanted()

    async def take_wanted(self) -> None:
        written = 0
        while self._wanted:
            (deployment, id), memory = self._wanted.popitem()
            written += self._take(deployment, id, memory)
            if written >= _BYTES_IN_A_TURN:
                written = 0
                await trio.lowlevel.checkpoint()

    def _take(self, deployment: "Deployment", id: str, memory: Memory) -> int:
        program, standing = deployment.aggregate, memory.standing
        if (lease := deployment.kernel.cluster.lease_of(deployment, id)) is None:
            return 0
        try:
            state_json, _ = program.states.check(standing.state)
            if len(state_json) > MAX_CHANGE_BYTES:
                raise InvalidValueError
        except InvalidValueError:
            if deployment not in self._warned:
                self._warned.add(deployment)
                logger.warning(
                    "%s has no snapshot, so it loads slowly: its state is too large, or does not "
                    "match its annotations. Check what evolve returns.",
                    program.at(id),
                )
            return _BYTES_IN_A_TURN
        interval = max(self._every, len(state_json) // _BYTES_WORTH_AN_EVENT)
        memory.snapshot_due = standing.version + interval
        value = encode(
            Snapshot(program.state_code, standing.version, program.schema, msgspec.Raw(state_json))
        )
        rows = [(deployment.spaces.snapshots, id.encode(), value)]
        self._committer.stage(Letter(None, change=Change(0, "", lease, rows=rows)))
        self.taken += 1
        return len(value) + 1024
