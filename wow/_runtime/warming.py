"""Reading for many lanes at once: the states of the cold ones, and the receipts of requests.

A sync `decide` runs on the guess that its request is new. An async one may be costly or call
outside, so its lane comes for the receipts first. Lanes that are warm have a line of their own.
"""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Final

import trio

from .._errors import WowError
from . import awaiting, loading
from .cache import Memory
from .letter import Letter
from .station import Station
from .threads import for_each

if TYPE_CHECKING:
    from .lane import Lane

_LANES_IN_A_BATCH: Final = 128
_REQUESTS_OF_A_LANE: Final = 256
_EVENTS_IN_A_TURN: Final = 2048


class Warmer(Station):
    async def _serve(self) -> None:
        deployment, line = self._deployment, self._line
        kernel, now = deployment.kernel, deployment.kernel.clock.seconds()
        unchecked, fetches = [], []
        for lane in islice(line, _LANES_IN_A_BATCH):
            letters, requests = _unchecked(lane) if lane.awaits else ((), ())
            unchecked.append(letters)
            fetches.append(loading.Fetch(deployment, lane.id, requests, now, lane.memory is None))
        try:
            results = await kernel.storage.loader.run(partial(for_each, kernel.fetch_all, fetches))
        except WowError as error:
            results = [error] * len(fetches)
        events = 0
        for letters, result in zip(unchecked, results, strict=True):
            if events >= _EVENTS_IN_A_TURN:
                events = 0
                await trio.lowlevel.checkpoint()
            try:
                if isinstance(result, BaseException):
                    raise result
                events += len(result.stream.bodies)
                has_left = _take_in(line[0], letters, result)
            except WowError as error:
                line[0].fail_read(error)
                has_left = False
            lane = line.popleft()
            if not has_left:
                lane.go_on()


def _unchecked(lane: "Lane") -> tuple[Sequence[Letter], Sequence[bytes]]:
    letters = [it for it in islice(lane.queue, _REQUESTS_OF_A_LANE) if it.is_unchecked]
    return letters, [it.request for it in letters if it.request]


def _take_in(lane: "Lane", letters: Sequence[Letter], fetch: loading.Fetch) -> bool:
    """Say whether the lane has left, to finish a long replay in a task of its own."""
    if lane.halted:
        return False
    for letter, receipt in zip(letters, fetch.receipts, strict=True):
        letter.looked_up, letter.stored_receipt = True, letter.stored_receipt or receipt
    if fetch.wants_state:
        memory = loading.restore(fetch)
        if memory.standing.version < fetch.stream.length:
            awaiting.give_a_task(lane, partial(_finish_replay, fetch, memory))
            return True
        _begin(lane, memory)
    return False


async def _finish_replay(fetch: loading.Fetch, memory: Memory, lane: "Lane") -> None:
    await loading.replay_the_rest(fetch, memory)
    if not lane.halted:
        _begin(lane, memory)


def _begin(lane: "Lane", memory: Memory) -> None:
    lane.begin_with(memory)
    if memory.standing.ledger.under_way:
        lane.kernel.operations.follow(lane)
    if memory.standing.version >= memory.snapshot_due:
        lane.kernel.snapshotter.want(lane.deployment, lane.id, memory)
