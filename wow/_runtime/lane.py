"""A lane takes one id's letters in order, has each decided, and counts them off once committed.

A lane with letters is in one of three hands. A warmer reads for it, the stepper gives it its
turns, and only while it awaits something has it a task of its own. So a command costs one task
switch, its sender's, and an idle id costs no task.

A lane decides ahead of the committer: `decided` is the standing after every staged letter, and
`memory.standing` is the standing after every answered one. It also decides ahead of the receipts.
It remembers only recent requests, and the store checks the rest as it commits. An old retry comes
back from there as a conflict, and the lane rewinds to just before its change.
"""

import logging
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import TYPE_CHECKING, Final

import trio

from .._errors import ClosedError, Withdrawn, WowError
from .._model import chores
from .._model.ledger import Standing
from .._stores.protocol import Change, Receipt
from . import awaiting
from .cache import Memory
from .letter import Letter, copy_of

if TYPE_CHECKING:
    from .deployment import Deployment
    from .performing import Performer

logger = logging.getLogger("wow")

_RECENT_REQUESTS: Final = 8
_MAX_RECENT_REQUESTS: Final = 20  # between trimmings, unless many letters are unanswered
_SNAPSHOT_PATIENCE: Final = 4  # events, for each letter that waits
_place: Final = attrgetter("place")


class Lane:
    """One id's activation."""

    __slots__ = (
        "_is_in_hand",
        "awaits",
        "decided",
        "deciding",
        "deployment",
        "halted",
        "has_task",
        "id",
        "kernel",
        "lease",
        "memory",
        "operations",
        "parked",
        "queue",
        "recent",
        "unanswered",
        "warnings",
    )

    def __init__(self, deployment: "Deployment", id: str, lease: int) -> None:
        self.deployment = deployment
        self.kernel = deployment.kernel
        self.id = id
        self.lease = lease
        self.awaits = deployment.program.awaits
        self.halted = False  # Its partition is no longer this node's.
        self.memory: Memory | None = None
        self.decided: Standing | None = None
        self.recent: dict[bytes, Receipt] = {}  # the latest requests, oldest first
        self.queue: deque[Letter] = deque()
        self.deciding: tuple[Letter, trio.CancelScope] | None = None  # in an async `decide`
        self.unanswered = 0
        self.operations: dict[int, Performer] = {}  # running, by incarnation
        self.parked: dict[int, int] = {}  # the epoch in which each incarnation had to wait
        self.warnings: tuple[str, ...] = ()
        self._is_in_hand = self.has_task = False

    def __str__(self) -> str:
        return self.deployment.program.at(self.id)

    def post(self, letter: Letter) -> None:
        self._count_in(letter)
        if self.halted and letter.chore and not letter.errand:
            self.drop(letter, Withdrawn("it has moved to another node."))
            return
        if queue := self.queue:
            letter.place = queue[-1].place + 1
        queue.append(letter)
        if not self._is_in_hand:
            self._start()

    def hurry(self) -> None:
        """Take a turn now, if only the stepper was being waited for, which is no wait to time."""
        if len(self.queue) == 1 and self.decided and not (self.has_task or self.awaits):
            self.deployment.stepper.step_now(self)

    def withdraw(self, letter: Letter) -> bool:
        """Take a letter back, unless it has been staged."""
        queue = self.queue
        index = bisect_left(queue, letter.place, key=_place)
        if self.deciding is not None and self.deciding[0] is letter:
            self.deciding[1].cancel()
            self.deciding = None
        elif index < len(queue) and queue[index] is letter:
            del queue[index]
        else:
            return False
        self._count_off([letter], trio.current_time())
        return True

    def withdraw_all(self, error: WowError) -> None:
        for letter in self.take_back():
            letter.fail(copy_of(error, str(self)))

    def take_back(self) -> list[Letter]:
        """Withdraw all that can be, and give them in order."""
        in_hand = [self.deciding[0]] if self.deciding else []
        return [letter for letter in [*in_hand, *self.queue] if self.withdraw(letter)]

    def halt(self) -> None:
        """Step no more, and stop its work. Letters still queue, until they are taken back."""
        self.halted = True
        self.kernel.activations.idle.pop(self, None)
        self._requeue([])
        for performer in self.operations.values():
            performer.stop()

    def drop(self, letter: Letter, error: WowError) -> None:
        """Fail a letter that is in no queue, and will not be committed."""
        letter.fail(copy_of(error, str(self)))
        self._count_off([letter], trio.current_time())

    def rest_if_idle(self, now: float) -> None:
        if not (self.unanswered or self._is_in_hand or self.operations or self.halted):
            self.kernel.activations.rest(self, now)

    def warn_once(self, problem: str, *args: object, level: int = logging.WARNING) -> None:
        if problem not in self.warnings:
            self.warnings += (problem,)
            logger.log(level, problem, self, *args)

    # Whoever has the lane in hand calls these.

    def begin_with(self, memory: Memory) -> None:
        self.memory, self.decided, self.recent = memory, memory.standing, memory.recent

    def take_turn(self, decided: list[Letter]) -> None:
        """Decide up to `max_batch` letters, or up to one that has to be awaited."""
        queue, decider = self.queue, self.deployment.decider
        room = 0 if self.halted else self.kernel.options.max_batch
        while queue and room:
            letter, before = queue[0], self.decided
            assert before is not None
            if before.ledger.due is not None and self._must_catch_up(letter, before):
                letter = Letter(self, chore=partial(chores.handle_due, self.deployment.program))
                self._count_in(letter)
            elif self.awaits if letter.chore is None else letter.erases:
                break
            elif letter.chore is None:
                room -= decider.decide_in_a_row(self, before, room, decided)
                continue
            else:
                queue.popleft()
            decider.do_chore(self, letter, before)
            decided.append(letter)
            room -= 1

    def letter_to_await(self) -> Letter | None:
        """The next letter, if the stepper cannot take it and nothing is due ahead of it."""
        letter = self.queue[0] if self.queue else None
        if letter is None or self.halted or not (letter.erases if letter.chore else self.awaits):
            return None
        assert self.decided is not None
        if self.decided.ledger.due is None:
            return letter
        self.deployment.decider.read_clock()
        return None if self._must_catch_up(letter, self.decided) else letter

    def forget_receipts(self, change: Change) -> None:
        """Of a change that will not be committed."""
        for request, receipt in change.receipts.items():
            if receipt is not None:
                self.recent.pop(request, None)

    def go_on(self) -> None:
        """Pass the lane to whoever it needs next."""
        if not self.queue or self.halted:
            self._is_in_hand = False
            if not self.unanswered:
                self.rest_if_idle(trio.current_time())
        elif self.decided is None:
            self.deployment.warmer.add(self)
        elif (letter := self.letter_to_await()) is None:
            self.deployment.stepper.add(self)
        elif letter.is_unchecked:
            self.deployment.receipt_warmer.add(self)
        else:
            awaiting.give_a_task(self, awaiting.take_turn)

    def abandon(self) -> None:
        """The runtime is ending. The lane does not rest, which could nudge it back into line."""
        if not self.halted:
            self.withdraw_all(ClosedError("the runtime stopped. Nothing was stored."))
        self._is_in_hand = False

    def fail_read(self, error: WowError) -> None:
        """Fail the letters that waited for a read. The next one tries again."""
        needy = [it for it in self.queue if self.decided is None or it.is_unchecked]
        if any(letter.chore for letter in needy):
            self.deployment.retry_later(self, error)
        for letter in filter(self.withdraw, needy):
            letter.fail(copy_of(error, str(self)))

    # The committer calls these, for letters that were staged.

    def settle(self, letters: Sequence[Letter], now: float) -> None:
        """These have been committed, and answered."""
        memory, standing = self.memory, letters[-1].after
        assert memory is not None and standing is not None
        memory.standing, waiting = standing, self.unanswered - len(letters)
        # While letters wait, a snapshot would be out of date before it was stored.
        if standing.version >= memory.snapshot_due + _SNAPSHOT_PATIENCE * waiting:
            self.kernel.snapshotter.want(self.deployment, self.id, memory)
        if self.deployment.watchers.waiting:
            self.deployment.watchers.wake(self.id)
        if len(self.recent) > _MAX_RECENT_REQUESTS:
            self._forget_old_requests(memory, waiting)
        self._count_off(letters, now)

    def rewind(self, letters: list[Letter]) -> None:
        """Undo the last letters staged, and put them back at the head of the queue."""
        self.decided = letters[0].before
        self._requeue(letters)
        if not self._is_in_hand:
            self._start()

    def _start(self) -> None:
        if self.halted:
            return
        self._is_in_hand = True
        if self.decided is None or self.awaits:
            self.go_on()
        else:
            self.deployment.stepper.add(self)

    def _must_catch_up(self, letter: Letter, before: Standing) -> bool:
        due, kernel = before.ledger.due, self.kernel
        if due is None or due > self.deployment.decider.now or kernel.committer.failure is not None:
            return False
        # A drain stops timers, except that a message it has taken must still come after them.
        return letter.chore is None or not kernel.draining

    def _requeue(self, letters: list[Letter]) -> None:
        if self.deciding is not None:
            (interrupted, scope), self.deciding = self.deciding, None
            scope.cancel()
            letters.append(interrupted)
        for letter in reversed(letters):
            if letter.change is not None:
                self.forget_receipts(letter.change)
            letter.undecide()
            if self.queue:
                letter.place = self.queue[0].place - 1
            self.queue.appendleft(letter)

    def _forget_old_requests(self, memory: Memory, unanswered: int) -> None:
        """Only committed receipts are forgotten, since each staged one has a letter unanswered."""
        before, kept = self.recent, _RECENT_REQUESTS + unanswered
        if len(before) <= 2 * (kept + unanswered):
            return
        memory.recent = self.recent = dict(islice(before.items(), len(before) - kept, None))
        for letter in self.queue:
            if letter.request in before and letter.request not in self.recent:
                letter.stored_receipt = before[letter.request]

    def _count_in(self, letter: Letter) -> None:
        kernel = self.kernel
        if not self.unanswered:
            kernel.activations.idle.pop(self, None)
        self.unanswered += 1
        kernel.in_flight += 1
        if kernel.telemetry is not None and letter.chore is None:
            kernel.telemetry.begin(letter)

    def _count_off(self, letters: Sequence[Letter], now: float) -> None:
        kernel, count = self.kernel, len(letters)
        self.unanswered -= count
        kernel.in_flight -= count
        if kernel.telemetry is not None:
            for letter in letters:
                kernel.telemetry.end(letter)
        if not self.unanswered:
            self.rest_if_idle(now)
        if kernel.draining:
            kernel.progress.ring()
