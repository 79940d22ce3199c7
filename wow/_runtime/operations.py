"""Starting and stopping the tasks that perform an id's operations and sends.

The ledger is the only record of what has to be done, and `follow` makes the tasks match it. Work
that cannot start yet has no task and holds nothing in memory: it is found again in the store's
list of ids with work under way, by the same scan that finds it after a restart.
"""

from functools import partial
from typing import TYPE_CHECKING

import trio

from .._errors import StoreError, WowError
from .._model import chores
from .._model.ledger import Entry
from .bell import Bell
from .lane import Lane
from .letter import Letter
from .performing import Performer
from .waker import pace

if TYPE_CHECKING:
    from .deployment import Deployment
    from .kernel import Kernel


class Operations:
    def __init__(self, kernel: "Kernel") -> None:
        self._kernel = kernel
        self.slots = trio.CapacityLimiter(kernel.options.max_operations)
        # As many again may wait for a slot, so that one never stands free for want of a load.
        self._max_tasks = 2 * kernel.options.max_operations
        self.tasks = 0
        # Claims made ahead of their task's turn. Any other with no task was left by a crash.
        self.claims: set[tuple[Lane, int]] = set()
        self._room = Bell()
        self._to_scan: dict[Deployment, bool] = {}  # and whether to cut backoffs short
        self._scan_wanted = Bell()
        self._nudged: dict[Lane | None, Letter] = {}  # the page that the scan is on
        # Counts the events that may let parked work go on: a deploy, or the end of a suspension.
        self._epoch = 0
        self._with_parked: dict[Deployment, None] = {}

    def follow(self, lane: Lane, *, force: bool = False) -> None:
        """Start what the lane's committed ledger holds, and cancel what it has dropped."""
        assert lane.memory is not None
        kernel, ledger = self._kernel, lane.memory.standing.ledger
        if lane.operations or lane.parked:
            held = {entry.incarnation for entry in ledger.work.values()}
            for incarnation in lane.operations.keys() - held:
                lane.operations[incarnation].stop()
            for incarnation in lane.parked.keys() - held:
                del lane.parked[incarnation]
        if not ledger.under_way or ledger.held or lane.halted or kernel.committer.failure:
            return
        for key, entry in ledger.work.items():
            if not self._can_start(lane, entry):
                continue
            if self.tasks >= self._max_tasks and not (force or kernel.draining):
                # A lane that the scan itself has loaded must not ask for another, or none would
                # be the last. Its nudge is about to start the work.
                if lane not in self._nudged or self._nudged[lane].done:
                    self.scan(lane.deployment)
                return
            self.tasks += 1
            perform = partial(self._perform, Performer(lane, ledger, key, entry), self._epoch)
            lane.deployment.spawn(perform, name=f"wow work {key!r} of {lane}")

    def scan(self, deployment: "Deployment", *, after_restart: bool = False) -> None:
        self._to_scan[deployment] = after_restart or self._to_scan.get(deployment, False)
        self._scan_wanted.ring()

    def unpark(self) -> None:
        self._epoch += 1
        deployments, self._with_parked = self._with_parked, {}
        for deployment in deployments:
            self.scan(deployment)

    def stop_all_but_run_once(self, lane: Lane) -> None:
        for entry in lane.memory.standing.ledger.work.values() if lane.memory else ():
            if entry.kind != "run_once" and entry.incarnation in lane.operations:
                lane.operations[entry.incarnation].stop()

    async def run_scanner(self) -> None:
        while self._kernel.is_open:
            if not self._to_scan:
                await self._scan_wanted.wait()
                continue
            deployment = next(iter(self._to_scan))
            try:
                await self._scan(deployment, after_restart=self._to_scan.pop(deployment))
            except StoreError as error:
                deployment.retry_later(f"{deployment.program.name}'s operations", error)

    async def _scan(self, deployment: "Deployment", *, after_restart: bool) -> None:
        space, size = deployment.spaces.under_way, min(256, self._max_tasks)
        chore = (lambda before, ctx: chores.end_backoffs(before)) if after_restart else None
        async for page in self._kernel.storage.pages(space, size=size):
            while self.tasks >= self._max_tasks:
                await self._room.wait()
            ids = filter(deployment.owns, (id.decode() for id, _ in page))
            letters = [deployment.nudge(id, chore, starts_work=True) for id in ids]
            self._nudged = {letter.lane: letter for letter in letters}
            await pace(self._kernel, letters)
            self._nudged = {}

    def _can_start(self, lane: Lane, entry: Entry) -> bool:
        return (
            entry.kind != "timer"
            and entry.status in ("pending", "claimed")
            and (entry.status == "pending" or (lane, entry.incarnation) not in self.claims)
            and entry.retry_at is None
            and entry.incarnation not in lane.operations
            and lane.parked.get(entry.incarnation) != self._epoch
            and (entry.kind == "run_once" or not self._kernel.draining)
        )

    @trio.lowlevel.enable_ki_protection
    async def _perform(self, performer: Performer, epoch: int) -> None:
        kernel, lane = self._kernel, performer.lane
        try:
            must_wait = not await performer.perform()
        except WowError as error:  # The outcome could not be committed.
            must_wait = not lane.halted
            if must_wait:
                lane.deployment.retry_later(f"work {performer.key!r} of {lane}", error)
        finally:
            self.tasks -= 1
        if must_wait:
            lane.parked[performer.entry.incarnation] = epoch
            self._with_parked[lane.deployment] = None
        self.follow(lane)
        lane.rest_if_idle(trio.current_time())
        self._room.ring()
        if kernel.draining:
            kernel.progress.ring()
