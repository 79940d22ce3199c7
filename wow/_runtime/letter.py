"""A letter carries one message, or one chore, through a lane and a commit and back.

    queued ──> deciding ──> staged ──> answered
       └──────────┴──> withdrawn

Until it is staged it can be withdrawn, and then it has had no effect. After that its sender waits
for the commit, whatever happens.
"""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec
import trio
from trio.lowlevel import Abort, RaiseCancelT, Task, current_task, reschedule, wait_task_rescheduled

from .._errors import ClosedError, WowError
from .._model.answers import FirstAnswer
from .._model.context import Context
from .._model.ledger import Standing
from .._model.records import Committed
from .._model.step import Step
from .._stores.protocol import Change, Receipt, RequestKey
from .bell import WOKEN

if TYPE_CHECKING:
    from .lane import Lane

Chore: TypeAlias = Callable[[Standing, Context], Step]


class Letter(msgspec.Struct, eq=False):
    lane: "Lane | None"  # None for a write that belongs to no id
    message: Any = None
    creating: bool = False
    digest: int = 0
    request: bytes | None = None
    request_id: str | None = None
    sender: str | None = None
    correlation_id: str | None = None
    keep_receipt: float = 0
    expected_version: int | None = None
    causation_id: str | None = None
    traceparent: str | None = None
    from_work: bool = False  # nobody waits to be told of a defect, so it suspends the receiver

    chore: Chore | None = None  # in place of a message
    errand: str | None = None  # the chore's name, if a caller asked for it
    release: RequestKey | None = None  # the receipt that this chore is the last to need
    erases: bool = False  # It must be the only letter of its lane in its commit.
    starts_work: bool = False  # even if the runtime has its fill of operations

    place: int = 0  # grows along its lane's queue
    looked_up: bool = False
    stored_receipt: Receipt | None = None
    patience: trio.CancelScope | None = None  # times out the wait in the queue

    # Its answer is one of these.
    committed: Committed[Any] | None = None
    first_answer: FirstAnswer | None = None
    verdict: bool | None = None  # of an errand that was done on another node
    error: BaseException | None = None

    # Letters that are decided in a row share a change. The first has these for them all.
    before: Standing | None = None
    after: Standing | None = None  # The last has this too.
    change: Change | None = None
    sharers: int = 1
    moves_work: bool = False  # Timers and operations must follow its commit.

    done: bool = False
    waiter: Task | None = None
    raise_cancel: RaiseCancelT | None = None  # for a lane that withdraws it later than it was asked

    @property
    def changed_ledger(self) -> bool:
        assert self.after is not None and self.before is not None
        return self.after.ledger is not self.before.ledger

    @property
    def is_unchecked(self) -> bool:
        """Whether the store has yet to be asked for the receipt of its request."""
        return self.request is not None and not self.looked_up

    def undecide(self) -> None:
        self.committed = self.first_answer = self.error = None
        self.before = self.after = self.change = None
        self.sharers, self.moves_work = 1, False

    def post(self) -> "Letter":
        assert self.lane is not None
        self.lane.post(self)
        return self

    def finish(self) -> None:
        self.done = True
        if self.waiter is not None:
            reschedule(self.waiter, WOKEN)

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.finish()

    def answered(self) -> Awaitable[object]:
        """Wait for the answer. Cancelling withdraws the letter, if it can still be withdrawn.

        It is not a coroutine itself, which spares every command one frame to suspend and resume.
        """
        if self.done:
            return trio.lowlevel.cancel_shielded_checkpoint()  # noqa: ASYNC105
        self.waiter = current_task()
        return wait_task_rescheduled(self._withdraw)  # noqa: ASYNC105

    async def raise_error(self) -> None:
        assert self.error is not None
        if isinstance(self.error, ClosedError):
            await trio.lowlevel.checkpoint_if_cancelled()
        try:
            raise self.error
        finally:
            self.error = None  # Its traceback holds this frame, which holds the letter.

    async def wait(self) -> None:
        await self.answered()
        if self.error is not None:
            await self.raise_error()

    async def watch(self) -> None:
        """Wait until the letter is answered. Cancelling leaves it on its way."""
        if not self.done:
            if self.waiter is not None:
                raise trio.BusyResourceError("a pipeline is for one task. Open one for each")
            self.waiter = current_task()
            await wait_task_rescheduled(self._look_away)

    def _withdraw(self, raise_cancel: RaiseCancelT) -> Abort:
        if self.lane is not None and self.lane.withdraw(self):
            return self._look_away(raise_cancel)
        self.raise_cancel = raise_cancel
        return Abort.FAILED

    def _look_away(self, _: RaiseCancelT) -> Abort:
        self.waiter = None
        return Abort.SUCCEEDED


def copy_of(error: WowError, subject: str) -> WowError:
    """Each caller gets an exception of its own, since raising one changes its traceback."""
    text = str(error)
    copy = type(error)(text if text.startswith(subject) else f"{subject}: {text}")
    copy.__cause__ = error.__cause__
    return copy
