"""A lane takes one id's letters in order, steps on each, and stages the change.

A lane with letters is in one of three hands. The warmer loads it, the stepper gives it its turns,
and only while it awaits something (a long replay, an async `decide`, an erasure) has it a task of
its own. So a command costs one task switch, its sender's, and an idle id costs no task.

A lane decides ahead of the committer: `decided` is the standing after every staged letter, and
`memory.standing` is the standing after every answered one. It also decides ahead of the receipts.
It remembers only recent requests, and the store checks the rest as it commits. An old retry comes
back from there as a conflict, and the lane rewinds to just before it.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Final

import trio

from .._errors import ClosedError, Withdrawn, WowError
from .._model import chores
from .._model.ledger import Standing
from .._stores.protocol import Receipt
from . import deciding, loading
from .cache import Memory
from .committer import copy_of
from .letter import Letter

if TYPE_CHECKING:
    from .deployment import Deployment

logger = logging.getLogger("wow")

INSIDE_A_LANE: Final = ContextVar("wow_inside_a_lane", default=False)
_RECENT_REQUESTS: Final = 12  # and up to as many again, between trimmings


class Lane:
    """One id's activation."""

    __slots__ = (
        "_awaits",
        "_deciding",
        "_has_task",
        "_is_in_hand",
        "_queue",
        "decided",
        "deployment",
        "halted",
        "id",
        "kernel",
        "lease",
        "memory",
        "operations",
        "parked",
        "unanswered",
        "warnings",
    )

    def __init__(
        self, deployment: "Deployment", id: str, memory: Memory | None, lease: int
    ) -> None:
        self.deployment = deployment
        self.kernel = deployment.kernel
        self.id = id
        self.lease = lease
        self.halted = False  # Its partition is no longer this node's.
        self.memory = memory
        self.decided = None if memory is None else memory.standing
        self.unanswered = 0
        self.operations: dict[int, trio.CancelScope] = {}  # running, by incarnation
        self.parked: dict[int, int] = {}  # the epoch in which each incarnation had to wait
        self.warnings: tuple[str, ...] = ()
        self._queue: OrderedDict[Letter, None] = OrderedDict()
        self._deciding: tuple[Letter, trio.CancelScope] | None = None
        self._is_in_hand = self._has_task = False
        self._awaits = deployment.program.awaits

    def __str__(self) -> str:
        return self.deployment.program.at(self.id)

    def post(self, letter: Letter) -> None:
        self._count_in(letter)
        if self.halted and letter.chore and not letter.errand:
            self.drop(letter, Withdrawn("it has moved to another node."))
            return
        self._queue[letter] = None
        if not self._is_in_hand:
            self._start()

    def hurry(self) -> None:
        """Take a turn now, if only the stepper was being waited for, which is no wait to time."""
        if len(self._queue) == 1 and self.decided is not None and not self._has_task:
            self.take_turn()

    def withdraw(self, letter: Letter) -> bool:
        """Take a letter back, unless it has been staged."""
        if self._deciding is not None and self._deciding[0] is letter:
            self._deciding[1].cancel()
            self._deciding = None
        elif letter in self._queue:
            del self._queue[letter]
        else:
            return False
        self._count_off(letter, trio.current_time())
        return True

    def withdraw_all(self, error: WowError) -> None:
        for letter in self.take_back():
            letter.fail(copy_of(error, str(self)))

    def take_back(self) -> list[Letter]:
        """Withdraw all that can be, and give them in order."""
        in_hand = [self._deciding[0]] if self._deciding else []
        return [letter for letter in [*in_hand, *self._queue] if self.withdraw(letter)]

    def halt(self) -> None:
        """Step no more, and stop its work. Letters still queue, until they are taken back."""
        self.halted = True
        self.kernel.activations.idle.pop(self, None)
        self._requeue([])
        for scope in self.operations.values():
            scope.cancel()

    def warn_once(self, problem: str, *args: object, level: int = logging.WARNING) -> None:
        if problem not in self.warnings:
            self.warnings += (problem,)
            logger.log(level, problem, self, *args)

    # The warmer and the stepper call these while the lane is in their hands.

    def first_read(self) -> tuple[list[Letter], loading.Fetch]:
        letters, requests = self._unchecked_requests()
        return letters, loading.Fetch(
            self.deployment, self.id, requests, self.kernel.clock.seconds()
        )

    def begin_with(
        self, memory: Memory, letters: list[Letter], receipts: Sequence[Receipt | None]
    ) -> None:
        if self.halted:
            return
        self.memory, self.decided = memory, memory.standing
        self._note_receipts(letters, receipts)
        if memory.standing.ledger.under_way:
            self.kernel.operations.follow(self)
        if memory.standing.version >= memory.snapshot_due:
            self.kernel.snapshotter.want(self.deployment, self.id, memory)

    def take_turn(self) -> int:
        """Step on up to `max_batch` letters, or up to one that has to be awaited. Say how many."""
        queue, kernel, steps = self._queue, self.kernel, 0
        now = kernel.clock.now()
        while queue and steps < kernel.options.max_batch and not self.halted:
            letter, before = next(iter(queue)), self.decided
            assert before is not None
            if before.ledger.due is not None and self._must_catch_up(
                letter, before.ledger.due, now
            ):
                letter = Letter(self, chore=partial(chores.handle_due, self.deployment.program))
                self._count_in(letter)
            elif letter.erases if letter.chore else self._awaits:
                break
            else:
                del queue[letter]
            self._step(letter, before, now)
            steps += 1
        return steps

    def abandon(self) -> None:
        if not self.halted:
            self.withdraw_all(ClosedError("the runtime stopped. Nothing was stored."))
        self.go_on()

    def fail_read(self, error: WowError) -> None:
        """Fail the letters that waited for a read. The next one tries again."""
        if any(letter.chore for letter in self._queue):
            self.deployment.retry_later(self, error)
        self.withdraw_all(error)

    def go_on(self) -> None:
        """Pass the lane to whoever it needs next."""
        self._has_task = False
        if not self._queue or self.halted:
            self._is_in_hand = False
            if not self.unanswered:
                self.rest_if_idle(trio.current_time())
        elif self.decided is None or self._letter_to_await():
            self._has_task = True
            self.deployment.spawn(self._run, name=f"wow lane {self}")
        else:
            self.deployment.stepper.add(self)

    # The committer calls one of these three for each staged letter.

    def settle(self, letter: Letter, now: float) -> None:
        memory, step = self.memory, letter.step
        assert memory is not None
        if step is not None:
            ledger = memory.standing.ledger
            memory.standing = after = step.after
            if after.ledger is not ledger or letter.chore is not None:
                self.deployment.follow_work(self, ledger, force=letter.starts_work)
            if self.deployment.watchers.waiting:
                self.deployment.watchers.wake(self.id)
            if step.events and after.version >= memory.snapshot_due:
                self.kernel.snapshotter.want(self.deployment, self.id, memory)
        if len(memory.recent) > 2 * (_RECENT_REQUESTS + self.unanswered):
            self._forget_old_requests(memory)
        letter.finish()
        self._count_off(letter, now)

    def rewind(self, letters: list[Letter]) -> None:
        """Undo the last letters staged, and put them back at the head of the queue."""
        self.decided = letters[0].before
        self._requeue(letters)
        if not self._is_in_hand:
            self._start()

    def drop(self, letter: Letter, error: WowError) -> None:
        letter.fail(copy_of(error, str(self)))
        self._count_off(letter, trio.current_time())

    def _requeue(self, letters: list[Letter]) -> None:
        if self._deciding is not None:
            (interrupted, scope), self._deciding = self._deciding, None
            scope.cancel()
            letters.append(interrupted)
        for letter in reversed(letters):
            change = letter.change
            if change is not None and change.request is not None and change.receipt is not None:
                assert self.memory is not None
                self.memory.recent.pop(change.request, None)
            letter.step = letter.first_answer = letter.error = letter.change = None
            self._queue[letter] = None
            self._queue.move_to_end(letter, last=False)

    def _forget_old_requests(self, memory: Memory) -> None:
        """Only committed receipts are forgotten, since each staged one has a letter unanswered."""
        before = memory.recent
        stale = len(before) - _RECENT_REQUESTS - self.unanswered
        memory.recent = dict(islice(before.items(), stale, None))
        for letter in self._queue:
            if letter.request in before and letter.request not in memory.recent:
                letter.stored_receipt = before[letter.request]

    def _count_in(self, letter: Letter) -> None:
        kernel = self.kernel
        if not self.unanswered:
            kernel.activations.idle.pop(self, None)
        self.unanswered += 1
        kernel.in_flight += 1
        if kernel.telemetry is not None and letter.chore is None:
            kernel.telemetry.begin(letter)

    def _count_off(self, letter: Letter, now: float) -> None:
        kernel = self.kernel
        self.unanswered -= 1
        kernel.in_flight -= 1
        if kernel.telemetry is not None:
            kernel.telemetry.end(letter)
        if not self.unanswered:
            self.rest_if_idle(now)
        if kernel.draining:
            kernel.progress.ring()

    def rest_if_idle(self, now: float) -> None:
        if not (self.unanswered or self._is_in_hand or self.operations or self.halted):
            self.kernel.activations.rest(self, now)

    def _step(self, letter: Letter, before: Standing, now: datetime) -> None:
        try:
            deciding.decide(self, letter, before, now)
        except BaseException:  # such as SystemExit, which belongs to whoever is running the step
            self.drop(letter, ClosedError("the step was interrupted. Nothing was stored."))
            raise
        self.kernel.committer.stage(letter)

    def _start(self) -> None:
        if not self.halted:
            self._is_in_hand = True
            if self.decided is None:
                self.deployment.warmer.add(self)
            elif self._awaits:
                self.go_on()
            else:
                self.deployment.stepper.add(self)

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        INSIDE_A_LANE.set(True)
        try:
            if self.decided is None:
                letters, fetch = self.first_read()
                self.begin_with(await loading.load(fetch), letters, fetch.receipts)
            for _ in range(self.kernel.options.max_batch):
                if self.halted or (letter := self._letter_to_await()) is None:
                    break
                if letter.erases:
                    await self._erase(letter)
                elif letter.request is not None and not letter.looked_up:
                    await self._look_up_receipts()
                else:
                    await self._step_async(letter)
        except WowError as error:
            self.fail_read(error)
        except BaseException:
            self.abandon()
            raise
        self.go_on()

    def _letter_to_await(self) -> Letter | None:
        """The next letter, if the stepper cannot take it and nothing is due ahead of it."""
        letter = next(iter(self._queue), None)
        if letter is None or not (letter.erases if letter.chore else self._awaits):
            return None
        assert self.decided is not None
        due = self.decided.ledger.due
        return None if due and self._must_catch_up(letter, due, self.kernel.clock.now()) else letter

    def _must_catch_up(self, letter: Letter, due: datetime, now: datetime) -> bool:
        if due > now or self.kernel.committer.failure is not None:
            return False
        # A drain stops timers, except that a message it has taken must still come after them.
        return letter.chore is None or not self.kernel.draining

    async def _step_async(self, letter: Letter) -> None:
        before, now = self.decided, self.kernel.clock.now()
        assert before is not None
        if letter.patience is not None:
            letter.patience.deadline = math.inf
        del self._queue[letter]
        with trio.CancelScope() as scope:
            self._deciding = letter, scope
            await deciding.decide_async(self, letter, before, now, scope)
        if self._deciding is not None:
            self._deciding = None
            self.kernel.committer.stage(letter)

    async def _erase(self, letter: Letter) -> None:
        await self.kernel.committer.flush()
        if next(iter(self._queue), None) is not letter or self.halted:
            return  # It was withdrawn, or a rewind has put others ahead of it.
        assert self.memory is not None and self.decided is not None
        del self._queue[letter]
        self.kernel.snapshotter.forget(self.deployment, self.id)
        self._step(letter, self.decided, self.kernel.clock.now())
        await self.kernel.committer.flush()
        self.memory.recent = {}
        self.memory.snapshot_due = self.deployment.first_snapshot_due
        for waiting in self._queue:
            waiting.stored_receipt = None

    async def _look_up_receipts(self) -> None:
        """An async `decide` may be costly or call outside, so it is not run on a guess."""
        letters, requests = self._unchecked_requests()
        keys = [(self.deployment.number, self.id, request) for request in requests]
        self._note_receipts(letters, await self.kernel.find_receipts(keys))

    def _unchecked_requests(self) -> tuple[list[Letter], list[bytes]]:
        letters = [it for it in islice(self._queue, 256) if it.request and not it.looked_up]
        return letters, [it.request for it in letters if it.request]

    def _note_receipts(self, letters: list[Letter], receipts: Sequence[Receipt | None]) -> None:
        for letter, receipt in zip(letters, receipts, strict=True):
            letter.looked_up, letter.stored_receipt = True, letter.stored_receipt or receipt
