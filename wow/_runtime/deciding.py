"""From a letter to its answer and its change: the step, with the rules of requests around it."""

import math
from typing import TYPE_CHECKING, Final

import trio

from .._errors import ClosedError, Suspended, VersionConflict, WowError
from .._limits import MAX_CHANGE_BYTES
from .._model import answers, chores
from .._model.answers import record_acceptance
from .._model.context import Context
from .._model.ledger import Standing
from .._model.step import Step, take, take_async
from .._stores.protocol import Change, Receipt
from .layout import encode
from .letter import Letter

if TYPE_CHECKING:
    from .deployment import Deployment
    from .lane import Lane

_SHARED_EVENTS: Final = 256  # A shared change is committed, or rewound, as a whole.

# The kernel is shielded from Ctrl-C, but a program that loops must still give way to it.
trio.lowlevel.disable_ki_protection(take)
trio.lowlevel.disable_ki_protection(take_async)


class Decider:
    """Fills in a program's letters, ready to be staged, and moves their lanes' standings on."""

    def __init__(self, deployment: "Deployment") -> None:
        self._deployment = deployment
        self._program = deployment.program
        self._number = deployment.number
        kernel = deployment.kernel
        self._now, self._seconds = kernel.clock.now, kernel.clock.seconds
        self._large = kernel.options.large_value_chars
        # Steps of one turn that store only small events share a change, on the first one's letter.
        share = MAX_CHANGE_BYTES // _SHARED_EVENTS if kernel.cluster.shares_changes else 0
        self._small = min(share, self._large)
        self.read_clock()

    def read_clock(self) -> None:
        """The time of the next steps. It must be no earlier than their letters were posted."""
        self.now = self._now()

    def decide(
        self, lane: "Lane", letter: Letter, before: Standing, shared: Change | None = None
    ) -> Change | None:
        """The letter has left its queue, so if this raises, it first answers the letter.

        It gives the change, if any, that the next letter of the same turn may share.
        """
        try:
            if (ctx := self._admit(lane, letter, before)) is None:
                return None
            try:
                if letter.chore is None:
                    step = take(self._program, before, letter.message, ctx, letter.creating)
                    return self._accept(lane, letter, before, step, shared)
                self._do_chore(lane, letter, before, letter.chore(before, ctx))
            except WowError as error:
                self._refuse(lane, letter, before, ctx, error)
        except BaseException:  # such as SystemExit, which belongs to whoever is running the step
            lane.drop(letter, ClosedError("the step was interrupted. Nothing was stored."))
            raise
        return None

    async def decide_async(
        self, lane: "Lane", letter: Letter, before: Standing, scope: trio.CancelScope
    ) -> None:
        """`decide`, for a program that awaits. It changes nothing if `scope` has been cancelled."""
        if (ctx := self._admit(lane, letter, before)) is None:
            return
        try:
            step = await take_async(self._program, before, letter.message, ctx)
            if not scope.cancel_called:
                self._accept(lane, letter, before, step)
        except WowError as error:
            if not scope.cancel_called:
                self._refuse(lane, letter, before, ctx, error)

    def _admit(self, lane: "Lane", letter: Letter, before: Standing) -> Context | None:
        """The context for the step, or None if the letter has been answered without one."""
        letter.before = before
        is_retry = letter.request in lane.recent or letter.stored_receipt
        if is_retry and self._answer_again(lane, letter):
            return None
        if before.ledger.defect is not None and letter.chore is None:
            problem = f"{lane} is suspended, after a defect. Inspect it, then resume or discard."
            self._decline(lane, letter, Suspended(problem))
            return None
        if letter.expected_version is not None and letter.expected_version != before.version:
            problem = (
                f"{lane} is at version {before.version}, not {letter.expected_version}. Nothing "
                "was stored. Read it again, and decide afresh."
            )
            self._decline(lane, letter, VersionConflict(problem))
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

    def _accept(
        self,
        lane: "Lane",
        letter: Letter,
        before: Standing,
        step: Step,
        shared: Change | None = None,
    ) -> Change | None:
        after, request = step.after, letter.request
        if after.ledger is not before.ledger or step.published or not 0 < step.size < self._small:
            change, shared = self._change_for(lane, letter, before, step), None
        elif shared is None or len(shared.events) >= _SHARED_EVENTS:
            change = Change(self._number, lane.id, lane.lease, after.version, step.records)
            letter.change = shared = change
        else:
            change = shared
            change.version = after.version
            change.events += step.records  # It has taken over the first step's list.
        if request is not None:
            body = record_acceptance(letter.digest, after.version, len(step.events))
            expires = self._seconds() + letter.keep_receipt
            change.receipts[request] = lane.recent[request] = Receipt(body, expires)
        letter.step, lane.decided = step, after
        return shared

    def _change_for(self, lane: "Lane", letter: Letter, before: Standing, step: Step) -> Change:
        change = Change(self._number, lane.id, lane.lease, step.after.version, step.records)
        self._add_consequences(lane, letter, change, before, step)
        if step.size > self._large:
            self._warn_if_large(lane, *step.records)
        if letter.request or step.records or change.rows or change.records:
            letter.change = change
        return change

    def _add_consequences(
        self, lane: "Lane", letter: Letter, change: Change, before: Standing, step: Step
    ) -> None:
        deployment, moves_work = self._deployment, step.after.ledger is not before.ledger
        if moves_work or step.state_json:
            change.rows = rows = deployment.spaces.rows_for(self._program, lane.id, before, step)
            for _, _, value in rows:
                if value and len(value) > self._large:
                    self._warn_if_large(lane, value)
        if step.published:
            topics = deployment.listing.topics
            change.records = [(topics[name], body) for name, body in step.published]
            self._warn_if_large(lane, *[body for _, body in step.published])
        letter.moves_work = moves_work

    def _do_chore(self, lane: "Lane", letter: Letter, before: Standing, step: Step) -> None:
        if letter.erases:
            self._erase(lane, letter, before, step)
        else:
            self._accept(lane, letter, before, step)
        letter.moves_work = True
        if step.receipt is not None:
            self._keep(lane, letter, *step.receipt, math.inf)
        if letter.release is not None and all(held.value for held in step.after.ledger.held):
            # A copy of the message may still be on its way, so the receipt stays as any other.
            expires = self._seconds() + lane.kernel.options.keep_receipts
            self._change_of(lane, letter).releases = [(letter.release, expires)]

    def _erase(self, lane: "Lane", letter: Letter, before: Standing, step: Step) -> None:
        deployment, change = self._deployment, self._change_of(lane, letter)
        change.erases = [self._number, *deployment.listing.topics.values()]
        change.rows = deployment.spaces.rows_to_erase(lane.id, before.ledger)
        if before.version:
            change.records = [(deployment.listing.erasures, encode(lane.id))]
        letter.step, lane.decided = step, step.after

    def _refuse(
        self, lane: "Lane", letter: Letter, before: Standing, ctx: Context, error: WowError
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
                    self._keep(lane, letter, letter.request, body, letter.keep_receipt)
                return
        if letter.from_work:
            step = chores.hold_message(program, before, letter.message, ctx, letter.creating, error)
            self._add_consequences(lane, letter, self._change_of(lane, letter), before, step)
            letter.step, lane.decided = step, step.after
            error = Suspended(f"{lane} was suspended by this message.")
        self._decline(lane, letter, error)

    def _decline(self, lane: "Lane", letter: Letter, error: WowError) -> None:
        """Answer with an error that leaves no receipt, unless an earlier try proves to have one."""
        letter.error = error
        if letter.request is not None:
            self._change_of(lane, letter).receipts[letter.request] = None

    def _keep(self, lane: "Lane", letter: Letter, request: bytes, body: bytes, keep: float) -> None:
        change = self._change_of(lane, letter)
        change.receipts[request] = lane.recent[request] = Receipt(body, self._seconds() + keep)

    def _change_of(self, lane: "Lane", letter: Letter) -> Change:
        if letter.change is None:
            letter.change = Change(self._number, lane.id, lane.lease)
        return letter.change

    def _warn_if_large(self, lane: "Lane", *values: bytes) -> None:
        for value in values:
            if len(value) > self._large and len(value.decode()) > self._large:
                lane.warn_once(
                    "%s stores a value of over %s characters (large_value_chars), which is slow to "
                    "write and to load. Keep large data elsewhere, and refer to it.",
                    f"{self._large:,}",
                )
