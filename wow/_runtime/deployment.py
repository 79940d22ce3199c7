"""A program as one runtime runs it: the door to its lanes, and to what they have committed."""

import contextvars
import logging
import math
import reprlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from operator import length_hint
from typing import Any, Final, cast

import trio

from .._errors import Busy, ClosedError, InvalidValueError, WowError
from .._limits import check_count, check_seconds, encode_name
from .._model.answers import request_key
from .._model.context import Context
from .._model.faults import invalid
from .._model.ledger import Standing
from .._model.program import Aggregate, AnyProgram
from .._model.records import partition_of
from .._model.step import Step
from . import loading
from .awaiting import is_inside_a_lane
from .deciding import Decider
from .indexes import Indexes
from .kernel import Kernel
from .lane import Lane
from .layout import Listing, Spaces, due_key, id_pages
from .letter import Chore, Letter
from .runner import RunnerTable
from .stepper import Stepper
from .warming import Warmer
from .watching import StandingWatch, Watchers

logger = logging.getLogger("wow")

_RETRY_SECONDS: Final = 30
_LOADS_AT_ONCE: Final = 256


class Deployment:
    def __init__(
        self, kernel: Kernel, program: AnyProgram, listing: Listing, runners: RunnerTable
    ) -> None:
        self.kernel = kernel
        self.program = program
        self.listing = listing
        self.number = listing.number
        self.runners = runners
        self.spaces = Spaces(listing.number)
        self.lanes: dict[str, Lane] = {}
        # A token for each read from the store under way. An activation voids it, since what the
        # read brings back may then be too old to cache.
        self.cold_reads: dict[str, object] = {}
        self._context = contextvars.copy_context()
        self._retrying = False
        self.decider = Decider(self)
        self.warmer = Warmer(self)
        self.receipt_warmer = Warmer(self)  # for loaded lanes, so that they wait for no backlog
        self.stepper = Stepper(self)
        self.watchers = Watchers()
        self.indexes = Indexes(self, whole=listing.index_code == program.index_code)
        sourced = isinstance(program, Aggregate)
        self.first_snapshot_due = kernel.options.snapshot_every if sourced else math.inf

    @property
    def aggregate(self) -> Aggregate[Any, Any, Any]:
        assert isinstance(self.program, Aggregate)
        return self.program

    def start(self) -> None:
        """Take up the timers and operations that are stored."""
        self.kernel.waker.arm(self)
        self.kernel.operations.scan(self, after_restart=True)
        self.kernel.operations.unpark()

    def spawn(self, run: Callable[[], Awaitable[None]], *, name: str) -> None:
        """In the context of the deploy, so that no caller's variables leak into another's step."""
        self._context.run(lambda: self.kernel.nursery.start_soon(run, name=name))

    def partition_of(self, id: str) -> int:
        return partition_of(id, self.kernel.options.partitions)

    def post_message(
        self,
        id: str,
        message: object,
        creating: bool,
        request_id: str | None,
        sender: str | None,
        correlation_id: str | None,
        keep_receipt: float | None,
        expected_version: int | None,
    ) -> Letter:
        """Check a caller's message, and take it or refuse it."""
        kernel, request = self.kernel, None
        if kernel.draining or kernel.committer.failure is not None:
            raise kernel.why_closed(self.program.at(id))
        if is_inside_a_lane():
            raise self.would_deadlock(id)
        try:
            if request_id is not None:
                request = encode_name("the request id", request_id)
                if type(request_id) is not str:
                    request_id = request.decode()
            if sender is not None:
                sender = encode_name("the sender", sender).decode()
                request = request and request_key(request, sender)
            if correlation_id is not None:
                correlation_id = encode_name("the correlation id", correlation_id).decode()
            if creating:
                digest = self.program.codec_for(creating=True).digest(message) ^ 1
            else:
                digest = self.program.messages.digest(message)
        except InvalidValueError as error:
            self.check_id(id)
            raise invalid(self.program, id, error) from None
        if keep_receipt is None:
            keep_receipt = kernel.options.keep_receipts
        else:
            check_seconds("keep_receipt", keep_receipt, zero=False)
        if expected_version is not None:
            check_count("expected_version", expected_version, least=0)
        lane = self.lane_with_room(id)
        letter = Letter(
            lane,
            message,
            creating,
            digest,
            request,
            request_id,
            sender,
            correlation_id or request_id,
            keep_receipt,
            expected_version,
        )
        lane.post(letter)
        return letter

    def lane_with_room(self, id: str) -> Lane:
        kernel, options = self.kernel, self.kernel.options
        lane = self.lanes.get(id) if type(id) is str else None
        if lane is None:
            id = self.check_id(id)
            lane = self.lanes.get(id)
        if lane is not None and lane.unanswered >= options.lane_capacity:
            raise self._busy(id, f"its lane holds {lane.unanswered:,} messages (lane_capacity)")
        if kernel.in_flight >= options.max_in_flight:
            raise self._busy(id, f"the runtime holds {kernel.in_flight:,} messages (max_in_flight)")
        return lane or kernel.activations.activate(self, id)

    def nudge(self, id: str, chore: Chore | None = None, *, starts_work: bool = False) -> Letter:
        """Have an owned id's lane catch up with what is due, and then do a chore, if any."""
        return Letter(self.lane_of(id), chore=chore or _do_nothing, starts_work=starts_work).post()

    def lane_of(self, id: str) -> Lane:
        """The caller must post a letter to it at once."""
        return self.lanes.get(id) or self.kernel.activations.activate(self, id)

    def owns(self, id: str) -> bool:
        return self.kernel.cluster.lease_of(self, id) is not None

    def is_current(self) -> bool:
        """False once another node has renamed the program, or deployed other code for it."""
        stored = self.kernel.catalog.names.programs.get(self.program.name)
        return stored is not None and stored.code == self.listing.code

    def lacks_migrations(self) -> bool:
        names = self.kernel.catalog.names
        stored = names.programs.get(names.current(self.program.name))
        return stored is not None and stored.schema > self.program.schema

    def check_id(self, id: str) -> str:
        """The id as a plain string, if it is within the limits."""
        try:
            return encode_name("the id", id).decode()
        except InvalidValueError as error:
            problem = f"{self.program.name} {reprlib.repr(id)}: {error}. Nothing was stored."
            raise InvalidValueError(problem) from None

    def check_readable(self, id: str) -> None:
        if self.kernel.closed:
            raise ClosedError(
                f"{self.program.at(id)}: the runtime is closed. Use its handles inside its "
                "`async with`."
            )

    def would_deadlock(self, id: str) -> RuntimeError:
        return RuntimeError(
            f"{self.program.at(id)}: a decide cannot send, because two that waited for each other "
            "would deadlock. Return a wow.Send from the program's work instead."
        )

    def standing_in_memory(self, id: str) -> Standing | None:
        if not self.kernel.cluster.knows_latest(self, id):
            return None
        lane = self.lanes.get(id)
        memory = lane.memory if lane else self.kernel.activations.cache.peek((self.number, id))
        return None if memory is None else memory.standing

    async def standing(self, id: str) -> Standing:
        """Where the id stands as committed. It never waits for the lane, or activates the id."""
        id = self.check_id(id)
        await trio.lowlevel.checkpoint()
        self.check_readable(id)
        return self.standing_in_memory(id) or await self._read_cold(id)

    async def standings(self, ids: Sequence[str]) -> list[Standing]:
        """`standing` for many ids, with the loads of those not in memory made together."""
        found = {id: self.standing_in_memory(self.check_id(id)) for id in ids}
        cold = iter([id for id, standing in found.items() if standing is None])
        failures: list[WowError] = []

        async def read_cold() -> None:
            try:
                for id in cold:
                    found[id] = await self.standing(id)
            except WowError as error:
                failures.append(error)

        async with trio.open_nursery() as nursery:
            for _ in range(min(length_hint(cold), _LOADS_AT_ONCE)):
                nursery.start_soon(read_cold)
        if failures:
            raise failures[0]
        return cast(list[Standing], [found[id] for id in ids])

    def id_pages(self, after: str = "", size: int = 256) -> AsyncIterator[list[str]]:
        storage = self.kernel.storage
        return storage.walk(id_pages(storage.store, self.listing, after, size))

    def watch(self, id: str) -> StandingWatch:
        return StandingWatch(self, id)

    async def _read_cold(self, id: str) -> Standing:
        kernel, token = self.kernel, object()
        if id not in self.lanes and self.owns(id):
            self.cold_reads[id] = token
        try:
            memory = await loading.load(loading.Fetch(self, id))
        finally:
            is_current = self.cold_reads.get(id) is token
            if is_current:
                del self.cold_reads[id]
        if is_current:
            kernel.activations.remember(self, id, memory)
            if memory.standing.version >= memory.snapshot_due and kernel.is_open:
                kernel.snapshotter.want(self, id, memory)
        return memory.standing

    def follow_work(self, letter: Letter) -> None:
        """Act on the ledger that a letter has just committed."""
        kernel, lane = self.kernel, letter.lane
        assert lane and lane.memory and letter.before and letter.after
        lane.memory.standing = letter.after
        before, ledger = letter.before.ledger, letter.after.ledger
        if ledger.due is not None:
            kernel.waker.arm(self, due_key(ledger.due, lane.id))
        if ledger.under_way or lane.operations:
            kernel.operations.follow(lane, force=letter.starts_work)
        if ledger.defect is not before.defect:
            kernel.monitor.recount.ring()
            if ledger.defect is None:
                kernel.operations.unpark()
                kernel.cluster.announce_resumption()
            else:
                logger.error(
                    "%s is suspended after a defect. Inspect it, then resume or discard.", lane
                )

    def retry_later(self, subject: object, error: WowError) -> None:
        """Report that stored timers or operations could not be taken up, and look again soon."""
        if not self.kernel.is_open:
            return
        logger.error(
            "%s could not go on (%s), and will be tried again.", subject, type(error).__name__
        )

        async def retry() -> None:
            await trio.sleep(_RETRY_SECONDS)
            self._retrying = False
            self.start()

        if not self._retrying:
            self._retrying = True
            self.spawn(retry, name="wow retry")

    def _busy(self, id: str, why: str) -> Busy:
        kernel = self.kernel
        kernel.refused += 1
        if (lane := self.lanes.get(id)) is not None:
            lane.warn_once("%s is refusing messages as Busy.")
        elif kernel.refused.bit_count() == 1:  # With no activation to remember it, log ever less.
            logger.warning("%s is refusing messages as Busy: %s.", self.program.at(id), why)
        return Busy(f"{self.program.at(id)}: {why}. Nothing was stored. Try again shortly.")


def _do_nothing(before: Standing, ctx: Context) -> Step:
    return Step(before)
