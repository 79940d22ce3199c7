"""From a letter to its answer and its change: the step, with the rules of requests around it."""

import math
from typing import TYPE_CHECKING, Final

import trio

from .._errors import ClosedError, Suspended, VersionConflict, WowError
from .._model import answers, chores
from .._model.answers import record_acceptance
from .._model.context import Context
from .._model.ledger import Standing
from .._model.records import Committed
from .._model.step import Step
from .._stores.protocol import Change, Receipt
from .layout import encode
from .letter import Letter

if TYPE_CHECKING:
    from .deployment import Deployment
    from .lane import Lane

_MAX_SHARERS: Final = 256  # A change is committed, or rewound, as a whole.

# The kernel is shielded from Ctrl-C, but a program that loops must still give way to it.
trio.lowlevel.disable_ki_protection(Step.take)
trio.lowlevel.disable_ki_protection(Step.take_async)


class Decider:
    """Fills in a program's letters, ready to be staged, and moves their lanes' standings on."""

    def __init__(self, deployment: "Deployment") -> None:
        self._deployment = deployment
        self._program = deployment.program
        self._number = deployment.number
        kernel = deployment.kernel
        self._now, self._seconds = kernel.clock.now, kernel.clock.seconds
        self._large = kernel.options.large_value_chars
        self._max_sharers = _MAX_SHARERS if kernel.cluster.shares_changes else 1
        self.read_clock()

    def read_clock(self) -> None:
        """The time of the next steps. It must be no earlier than their letters were posted."""
        self.now = self._now()

    def decide_in_a_row(
        self, lane: "Lane", before: Standing, room: int, decided: list[Letter]
    ) -> int:
        """Move messages that can share a change from the queue to `decided`, and count them."""
        program, queue, ledger = self._program, lane.queue, before.ledger
        step = Step(before)
        change = Change(self._number, lane.id, lane.lease, 0, step.records)
        count = 0
        if room > self._max_sharers:
            room = self._max_sharers
        try:
            while True:
                decided.append(letter := queue.popleft())
                count += 1
                if (ctx := self._admit(lane, letter, step, change)) is not None:
                    try:
                        step.take(program, letter.message, ctx, letter.creating)
                    except WowError as error:
                        self._refuse(lane, letter, step, change, ctx, error)
                    else:
                        self._accept(lane, letter, step, change)
                if not queue or count == room or queue[0].chore is not None:
                    break
                if step.ledger is not ledger or step.published:
                    break
            self._conclude(lane, first := decided[-count], before, step, change)
        except BaseException:
            lane.forget_receipts(change)
            for _ in range(count):
                _interrupt(lane, decided.pop())
            raise
        if count > 1:
            first.sharers, letter.after = count, first.after
        return count

    async def decide_async(
        self, lane: "Lane", letter: Letter, before: Standing, scope: trio.CancelScope
    ) -> None:
        """Decide for a program that awaits. It changes nothing if `scope` has been cancelled."""
        step = Step(before)
        change = Change(self._number, lane.id, lane.lease, 0, step.records)
        if (ctx := self._admit(lane, letter, step, change)) is not None:
            try:
                await step.take_async(self._program, letter.message, ctx)
            except WowError as error:
                if not scope.cancel_called:
                    self._refuse(lane, letter, step, change, ctx, error)
            else:
                if not scope.cancel_called:
                    self._accept(lane, letter, step, change)
        if not scope.cancel_called:
            self._conclude(lane, letter, before, step, change)

    def do_chore(self, lane: "Lane", letter: Letter, before: Standing) -> None:
        assert letter.chore is not None
        try:
            self._end_chore(lane, letter, before, letter.chore(before, Context(lane.id, self.now)))
        except WowError as error:
            letter.before, letter.after, letter.error = before, before, error
        except BaseException:
            _interrupt(lane, letter)
            raise

    def _admit(self, lane: "Lane", letter: Letter, step: Step, change: Change) -> Context | None:
        """The context for the step, or None if the letter has been answered without one."""
        is_retry = letter.request in lane.recent or letter.stored_receipt
        if is_retry and self._answer_again(lane, letter):
            return None
        if step.ledger.defect is not None:
            problem = f"{lane} is suspended, after a defect. Inspect it, then resume or discard."
            _decline(letter, change, Suspended(problem))
            return None
        if letter.expected_version is not None and letter.expected_version != step.version:
            problem = (
                f"{lane} is at version {step.version}, not {letter.expected_version}. Nothing "
                "was stored. Read it again, and decide afresh."
            )
            _decline(letter, change, VersionConflict(problem))
            return None
        return Context(
            lane.id,
            self.now,
            letter.request_id,
            letter.sender,
            letter.correlation_id,
            letter.causation_id,
            letter.traceparent,
        )

    def _answer_again(self, lane: "Lane", letter: Letter) -> bool:
        """From the request's receipt, unless that has expired."""
        assert letter.request is not None
        receipt = lane.recent.get(letter.request) or letter.stored_receipt
        if receipt is None or receipt.expires <= self._seconds():
            lane.recent.pop(letter.request, None)
            return False
        answer = answers.answer_again(self._program, lane.id, letter.digest, receipt.body)
        if isinstance(answer, WowError):
            letter.error = answer
        else:
            letter.first_answer = answer
        return True

    def _accept(self, lane: "Lane", letter: Letter, step: Step, change: Change) -> None:
        letter.committed = Committed(step.version, step.events)
        if letter.request is not None:
            body = record_acceptance((letter.digest, step.version, len(step.events)))
            self._keep(lane, change, letter.request, body, letter.keep_receipt)

    def _refuse(
        self,
        lane: "Lane",
        letter: Letter,
        step: Step,
        change: Change,
        ctx: Context,
        error: WowError,
    ) -> None:
        program = self._program
        if isinstance(error, answers.REFUSALS):
            try:
                body, letter.error = answers.record_refusal(program, lane.id, letter.digest, error)
            except WowError as unstorable:
                error = unstorable
            else:
                self._warn_if_large(lane, body)
                if letter.request is not None:
                    self._keep(lane, change, letter.request, body, letter.keep_receipt)
                return
        if letter.from_work:
            held = chores.hold_message(
                program, step.after, letter.message, ctx, letter.creating, error
            )
            step.ledger, error = held.ledger, Suspended(f"{lane} was suspended by this message.")
        _decline(letter, change, error)

    def _keep(self, lane: "Lane", change: Change, request: bytes, body: bytes, keep: float) -> None:
        change.receipts[request] = lane.recent[request] = Receipt(body, self._seconds() + keep)

    def _conclude(
        self, lane: "Lane", first: Letter, before: Standing, step: Step, change: Change
    ) -> None:
        """Put in the change all that a step stores, and give it to the step's first letter."""
        deployment = self._deployment
        change.version = step.version
        if step.size > self._large:
            self._warn_if_large(lane, *step.records)
        if step.ledger is not before.ledger or step.state_json:
            change.rows = rows = deployment.spaces.rows_for(self._program, lane.id, before, step)
            first.moves_work = step.ledger is not before.ledger
            for _, _, value in rows:
                if value and len(value) > self._large:
                    self._warn_if_large(lane, value)
        if step.published:
            topics = deployment.listing.topics
            change.records = [(topics[name], body) for name, body in step.published]
            self._warn_if_large(lane, *[body for _, body in step.published])
        if change.events or change.receipts or change.rows or change.records:
            first.change = change
        first.before = before
        lane.decided = first.after = step.after

    def _end_chore(self, lane: "Lane", letter: Letter, before: Standing, step: Step) -> None:
        change = Change(self._number, lane.id, lane.lease, 0, step.records)
        if letter.erases:
            self._erase(lane, letter, before, step, change)
        else:
            self._conclude(lane, letter, before, step, change)
        letter.moves_work = True
        if step.receipt is not None:
            self._keep(lane, change, *step.receipt, math.inf)
            letter.change = change
        if letter.release is not None and all(held.value for held in step.ledger.held):
            # A copy of the message may still be on its way, so the receipt stays as any other.
            expires = self._seconds() + lane.kernel.options.keep_receipts
            letter.change, change.releases = change, [(letter.release, expires)]

    def _erase(
        self, lane: "Lane", letter: Letter, before: Standing, step: Step, change: Change
    ) -> None:
        deployment = self._deployment
        change.erases = [self._number, *deployment.listing.topics.values()]
        change.rows = deployment.spaces.rows_to_erase(lane.id, before.ledger)
        if before.version:
            change.records = [(deployment.listing.erasures, encode(lane.id))]
        letter.before, letter.change = before, change
        lane.decided = letter.after = step.after

    def _warn_if_large(self, lane: "Lane", *values: bytes) -> None:
        for value in values:
            if len(value) > self._large and len(value.decode()) > self._large:
                lane.warn_once(
                    "%s stores a value of over %s characters (large_value_chars), which is slow to "
                    "write and to load. Keep large data elsewhere, and refer to it.",
                    f"{self._large:,}",
                )


def _decline(letter: Letter, change: Change, error: WowError) -> None:
    """Answer with an error that leaves no receipt, unless an earlier try proves to have one."""
    letter.error = error
    if letter.request is not None:
        change.receipts[letter.request] = None


def _interrupt(lane: "Lane", letter: Letter) -> None:
    """Fail a letter that has left its queue. What cut it short belongs to whoever runs the step."""
    lane.drop(letter, ClosedError("the step was interrupted. Nothing was stored."))
