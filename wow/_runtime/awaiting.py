"""What a lane does in a task of its own: a long replay, an async `decide`, or an erasure."""

import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Final

import trio

from .._errors import WowError
from .letter import Letter

if TYPE_CHECKING:
    from .lane import Lane

_INSIDE_A_LANE: Final = ContextVar("wow_inside_a_lane", default=False)
is_inside_a_lane: Final = _INSIDE_A_LANE.get


def give_a_task(lane: "Lane", job: Callable[["Lane"], Awaitable[None]]) -> None:
    lane.has_task = True
    lane.deployment.spawn(partial(_run, lane, job), name=f"wow lane {lane}")


@trio.lowlevel.enable_ki_protection
async def _run(lane: "Lane", job: Callable[["Lane"], Awaitable[None]]) -> None:
    _INSIDE_A_LANE.set(True)
    try:
        await job(lane)
    except WowError as error:
        lane.fail_read(error)
    except BaseException:
        lane.abandon()
        raise
    finally:
        lane.has_task = False
    lane.go_on()


async def take_turn(lane: "Lane") -> None:
    for _ in range(lane.kernel.options.max_batch):
        if not lane.queue:
            break
        lane.deployment.decider.read_clock()
        letter = lane.letter_to_await()
        if letter is None or letter.is_unchecked:
            break
        await (_erase if letter.erases else _decide)(lane, letter)


async def _decide(lane: "Lane", letter: Letter) -> None:
    assert lane.decided is not None
    if letter.patience is not None:
        letter.patience.deadline = math.inf
    lane.queue.popleft()
    with trio.CancelScope() as scope:
        lane.deciding = letter, scope
        await lane.deployment.decider.decide_async(lane, letter, lane.decided, scope)
    if lane.deciding is not None:
        lane.deciding = None
        lane.kernel.committer.stage(letter)


async def _erase(lane: "Lane", letter: Letter) -> None:
    kernel, deployment = lane.kernel, lane.deployment
    await kernel.committer.flush()
    if not lane.queue or lane.queue[0] is not letter or lane.halted:
        return  # It was withdrawn, or a rewind has put others ahead of it.
    assert lane.memory is not None and lane.decided is not None
    lane.queue.popleft()
    kernel.snapshotter.forget(deployment, lane.id)
    deployment.decider.read_clock()
    deployment.decider.do_chore(lane, letter, lane.decided)
    kernel.committer.stage(letter)
    await kernel.committer.flush()
    lane.recent.clear()
    lane.memory.snapshot_due = deployment.first_snapshot_due
    for waiting in lane.queue:
        waiting.stored_receipt = None
