"""The committer gathers every lane's changes into one synced write.

Every answer passes through here in the order in which it was decided, even one that stores
nothing, so no answer can rest on a change that is not yet synced. Lanes go on deciding while a
write is under way, and what they stage meanwhile is the next group. The writer thread takes that
itself, which spares a busy runtime's commits a trip to the event loop and back.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Final

import msgspec
import trio

from .._errors import (
    ClosedError,
    CorruptStoreError,
    OutcomeUnknown,
    StoreError,
    Withdrawn,
    WowError,
)
from .._stores.protocol import NO_LEASE, Change, Commit, Conflicts, Receipt, RowWrite
from .bell import Bell
from .clock import Clock
from .cluster.solo import Solo
from .letter import Letter, copy_of
from .storage import Storage
from .threads import Job

if TYPE_CHECKING:
    from .lane import Lane

logger = logging.getLogger("wow")

# Larger groups gain nothing, and would stall the event loop while they are answered.
_MAX_GROUP: Final = 2048
_WORTH_SPLITTING: Final = 64


class _Group(msgspec.Struct):
    letters: list[Letter]
    write: Job[Commit] | None = None  # None if it stores nothing


class Committer:
    def __init__(self, storage: Storage, clock: Clock, cluster: Solo) -> None:
        self._cluster = cluster
        self._storage = storage
        self._clock = clock
        # While a write is under way the loop only adds to this, and the writer takes from its head.
        self._staged: list[Letter] = []
        self._begun: deque[_Group] = deque()  # Each is complete once the one before is written.
        self._is_ending = False
        self._bell = Bell()
        self._is_idle = False
        self._listeners = trio.lowlevel.ParkingLot()
        self.failure: WowError | None = None  # why nothing more can be committed
        self.position = 0  # no answered record is past this one
        self.commits = 0
        self.changes = 0

    def stage(self, *letters: Letter) -> None:
        if self.failure is not None:
            for letter in letters:
                _fail(letter, self.failure)
            return
        self._cluster.seal(letters)
        self._staged.extend(letters)
        if self._is_idle and letters:
            self._is_idle = False
            self._bell.ring()

    async def write(self, rows: Sequence[RowWrite], lease: int = NO_LEASE) -> None:
        """Commit rows that belong to no id. Once they are staged, this waits even if cancelled."""
        await trio.lowlevel.checkpoint_if_cancelled()
        letter = Letter(None, change=Change(0, "", lease, rows=rows))
        self.stage(letter)
        await letter.wait()

    async def flush(self) -> None:
        """Wait until all that is staged has been committed, or has failed."""
        letter = Letter(None)
        self.stage(letter)
        await letter.watch()

    def observe(self, position: int) -> None:
        """Another node has committed up to here."""
        self.position = max(self.position, position)
        self._listeners.unpark_all()

    async def next_commit(self) -> None:
        """Wait until another group has been answered, or the committer has stopped."""
        await self._listeners.park()

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        try:
            while self.failure is None:
                size, was_idle = _MAX_GROUP, not self._staged
                if was_idle:
                    self._is_idle = True
                    await self._bell.wait()
                    # Callers that wait for one write all come back together, and then the loop
                    # and the disk take turns. Split in two, one half is decided while the other
                    # is written, and they stay out of step.
                    if len(self._staged) >= _WORTH_SPLITTING:
                        size = min(size, len(self._staged) // 2)
                await trio.lowlevel.checkpoint_if_cancelled()
                self._begin(size)
                await self._end_all(loop_is_busy=bool(self._staged) or not was_idle)
        finally:
            self.failure = self.failure or ClosedError(
                "the runtime stopped before this was stored. Send it again to a running one."
            )
            staged, self._staged = self._staged, []
            for letter in staged:
                _fail(letter, self.failure)
            self._listeners.unpark_all()

    def _begin(self, size: int) -> None:
        """Make a group of about so many letters, and put its write in line."""
        group = _Group(self._staged[: _next_gap(self._staged, size)])
        del self._staged[: len(group.letters)]
        self._begun.append(group)
        if changes := [letter.change for letter in group.letters if letter.change is not None]:
            group.write = self._storage.writer.begin(partial(self._write, changes), self._tidy)

    def _begin_no_more(self) -> None:
        self._is_ending = True

    def _write(self, changes: list[Change]) -> Commit:
        # This runs on the writer thread. What is staged may rest on a change that has conflicted.
        commit = self._storage.store.commit(changes, self._clock.seconds())
        if self._staged and not commit.conflicts and not self._is_ending:
            self._begin(_MAX_GROUP)
        return commit

    async def _end_all(self, *, loop_is_busy: bool) -> None:
        try:
            while self._begun:
                await self._end(self._begun.popleft(), loop_is_busy=loop_is_busy)
                loop_is_busy = True
        except BaseException:
            self._begin_no_more()
            await self._end_all(loop_is_busy=False)  # Nothing else can wake their senders.
            raise

    async def _end(self, group: _Group, *, loop_is_busy: bool) -> None:
        """Wait for a group's write, and answer it."""
        letters = group.letters
        if group.write is not None:
            try:
                commit = await self._storage.writer.wait(
                    group.write, loop_is_busy=loop_is_busy, on_cancel=self._begin_no_more
                )
            except ClosedError as error:  # The writer is gone. These fail with those staged.
                self.failure = error
                self._staged[:0] = letters
                return
            except Exception as error:
                self._stop(letters, error)
                return
            self.position = max(self.position, commit.position)
            if commit.conflicts:
                letters = self._send_back(letters, commit.conflicts)
                self._cluster.note_conflicts(commit)
            self.commits += 1
            self.changes += sum([it.sharers for it in letters if it.change is not None])
        _answer(letters)
        if self._listeners:
            self._listeners.unpark_all()

    def _tidy(self) -> None:
        # This runs on the writer thread, with nobody to tell. The store refuses the next commit.
        if self.failure is not None:
            return
        try:
            self._storage.store.tidy()
        except Exception as error:
            logger.error("The store's upkeep failed: %s", error)

    def _send_back(self, group: list[Letter], conflicts: Conflicts) -> list[Letter]:
        """Return each conflicting letter to its lane, with all that was decided on top of it."""
        written = [letter for letter in group if letter.change is not None]
        conflicting = {written[index]: found for index, found in conflicts.items()}
        returned: dict[Lane, list[Letter]] = {}
        receipts: defaultdict[Lane, dict[bytes, Receipt]] = defaultdict(dict)

        def stands(letter: Letter) -> bool:
            if letter.lane is None and letter in conflicting:
                letter.error = Withdrawn(
                    "This node was silent for longer than its lease, and another has taken over. "
                    "Nothing was stored. Try again."
                )
            if letter.lane is None or not (letter in conflicting or letter.lane in returned):
                return True
            if found := conflicting.get(letter):
                assert letter.chore is None  # It would meet the same receipt again, for ever.
                receipts[letter.lane].update(found)
            if letter.request in receipts[letter.lane]:
                letter.stored_receipt = receipts[letter.lane][letter.request]
            returned.setdefault(letter.lane, []).append(letter)
            return False

        group = list(filter(stands, group))
        self._staged = list(filter(stands, self._staged))
        for lane, letters in returned.items():
            lane.rewind(letters)
        return group

    def _stop(self, group: list[Letter], cause: Exception) -> None:
        error = cause
        if not isinstance(error, StoreError | OutcomeUnknown):
            error = OutcomeUnknown(
                f"the store raised {cause!r} as it wrote. Retry with the same request id."
            )
            error.__cause__ = cause
        logger.error("The store takes no more writes until it is opened again: %s", error)
        kind = CorruptStoreError if isinstance(error, CorruptStoreError) else StoreError
        self.failure = kind(
            f"nothing was stored, because the store has failed: {error} Remove the cause, then "
            "open the runtime again."
        )
        self.failure.__cause__ = cause
        for letter in group:
            _fail(letter, error if isinstance(error, OutcomeUnknown) else self.failure)


def _next_gap(letters: list[Letter], place: int) -> int:
    """The first place from here on that parts no letter from a change in which it has a share."""
    place = min(place, len(letters))  # They may grow meanwhile, but only by whole changes.
    for letter in islice(letters, place, None):
        if letter.before is not None or letter.lane is None:
            break
        place += 1
    return place


def _answer(group: list[Letter]) -> None:
    by_lane: defaultdict[Lane | None, list[Letter]] = defaultdict(list)
    for letter in group:
        by_lane[letter.lane].append(letter)
        if letter.moves_work:
            assert letter.lane is not None
            letter.lane.deployment.follow_work(letter)
        letter.finish()
    now = trio.current_time()
    for lane, letters in by_lane.items():
        if lane is not None:
            lane.settle(letters, now)


def _fail(letter: Letter, error: WowError) -> None:
    if letter.lane is None:
        letter.fail(copy_of(error, "wow"))
    else:
        letter.lane.drop(letter, error)
