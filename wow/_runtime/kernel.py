"""The parts of one runtime, and its life from start to drain."""

import random
from functools import partial
from typing import TYPE_CHECKING

import trio

from .._errors import ClosedError, Withdrawn, WowError
from .._stores.protocol import Peers
from .activations import Activations
from .bell import Bell
from .catalog import Catalog
from .clock import Clock
from .cluster.node import Node
from .cluster.solo import Mutex, Solo
from .committer import Committer
from .health import Monitor
from .letter import copy_of
from .loading import fetch_all
from .operations import Operations
from .options import Options
from .reading.readers import Readers
from .reading.sweep import run_sweeper
from .snapshots import Snapshotter
from .storage import Storage
from .waker import Waker

if TYPE_CHECKING:
    from .deployment import Deployment
    from .otel import Telemetry


class Kernel:
    def __init__(
        self,
        storage: Storage,
        options: Options,
        clock: Clock,
        entropy: random.Random,
        peers: Peers | None = None,
    ) -> None:
        self.storage = storage
        self.options = options
        self.clock = clock
        self._entropy = entropy
        self.fetch_all = partial(fetch_all, storage.store)
        self.deployments: dict[str, Deployment] = {}
        self.in_flight = 0
        self.refused = 0
        self.draining = False
        self.closed = False
        self.progress = Bell()  # rung, during a drain, whenever something has finished

        self.cluster = Solo() if peers is None else Node(self, peers)
        self.committer = Committer(storage, clock, self.cluster)
        self.catalog = Catalog(storage, self.committer, Mutex(self, "catalog"), options.partitions)
        self.activations = Activations(self)
        self.snapshotter = Snapshotter(self.committer, options.snapshot_every)
        self.waker = Waker(self)
        self.operations = Operations(self)
        self.readers = Readers(self)
        self.monitor = Monitor(self)
        self.telemetry = _start_telemetry(self) if options.otel else None
        self.nursery: trio.Nursery  # for all that a drain waits for
        self.services: trio.Nursery  # for all that a drain stops at once

    @property
    def is_open(self) -> bool:
        return not self.draining and self.committer.failure is None

    def why_closed(self, subject: str) -> WowError:
        closed = ClosedError(
            "the runtime has been closed, and nothing was stored. Use its handles inside its "
            "`async with`."
        )
        failure = self.committer.failure
        return copy_of(closed if self.draining or failure is None else failure, subject)

    def new_life(self) -> str:
        return f"{self._entropy.getrandbits(96):024x}"

    def deployment_named(self, name: str) -> "Deployment | None":
        return self.deployments.get(self.catalog.current_name(name))

    async def start(self, nursery: trio.Nursery) -> None:
        self.nursery = nursery
        nursery.start_soon(self.committer.run, name="wow committer")
        await nursery.start(self._run_services, name="wow services")
        self.committer.position = await self.storage.read(self.storage.store.last_position)
        self.cluster.start(nursery)
        await self.catalog.open(self.options.renames)

    def close(self) -> None:
        self.closed = True
        self.readers.announce()
        for deployment in self.deployments.values():
            deployment.watchers.wake_all()

    async def drain(self) -> None:
        """Refuse new messages, and finish those taken and any `RunOnce`, for a limited time."""
        self.draining = True
        self.services.cancel_scope.cancel()
        for deployment in self.deployments.values():
            for lane in list(deployment.lanes.values()):  # A withdrawn send may take one away.
                self.operations.stop_all_but_run_once(lane)
        with trio.move_on_after(self.options.drain):
            await self._fall_quiet()
            await self.snapshotter.take_wanted()
            await self.committer.flush()
            await self._fall_quiet()  # A retry that was just answered is reading its events.
        too_late = Withdrawn("the runtime's drain ended first. Nothing was stored. Send it again.")
        for deployment in self.deployments.values():
            for lane in list(deployment.lanes.values()):
                lane.withdraw_all(too_late)

    async def _fall_quiet(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        while self.in_flight or self.operations.tasks:
            await self.progress.wait()

    async def _run_services(self, task_status: trio.TaskStatus[None]) -> None:
        async with trio.open_nursery() as self.services:
            self.services.start_soon(self.waker.run, name="wow waker")
            self.services.start_soon(self.operations.run_scanner, name="wow scanner")
            self.services.start_soon(self.activations.run_passivator, name="wow passivator")
            self.services.start_soon(self.snapshotter.run, name="wow snapshotter")
            self.services.start_soon(run_sweeper, self, name="wow sweeper")
            self.services.start_soon(self.monitor.run, name="wow monitor")
            task_status.started()


def _start_telemetry(kernel: Kernel) -> "Telemetry":
    try:
        from .otel import Telemetry
    except ImportError as error:
        raise ImportError("otel=True needs OpenTelemetry. Install wow's `otel` extra.") from error
    return Telemetry(kernel)
