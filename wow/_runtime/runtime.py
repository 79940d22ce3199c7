"""The runtime as its users hold it."""

import random
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from types import MappingProxyType
from typing import Any, TypeVar, overload

import attrs
import trio

from .._errors import DefinitionError
from .._model.program import Aggregate, AnyProgram, Entity
from .._nursery import open_service_nursery
from .._stores.protocol import SharedStore, Store
from .aggregates import Aggregates
from .clock import current_clock
from .deployment import Deployment
from .entities import Entities
from .evolving.checking import Finding, check_program
from .health import Health
from .kernel import Kernel
from .options import Options
from .reading import sweep
from .runner import Runners, RunnerTable
from .storage import open_storage
from .threads import Threads

S = TypeVar("S")
C = TypeVar("C")
E = TypeVar("E")
F = TypeVar("F")

_NO_RUNNERS: Runners = MappingProxyType({})


@attrs.frozen(kw_only=True)
class Statistics:
    """What `Runtime.statistics` returns. Totals are since the runtime was opened."""

    activations: int
    in_flight: int
    """Messages taken and not yet answered."""
    running_operations: int
    cached_states: int
    cached_bytes: int
    """An estimate."""
    cache_hits: int
    cache_misses: int
    commits: int
    changes: int
    """Messages and other writes that the commits carried. Divided by them, the average group."""
    refused: int
    """Messages refused as `Busy`."""
    passivations: int
    snapshots: int


class Runtime:
    """Runs programs on one store. `open_runtime` gives it."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._deploying = trio.Lock()

    @overload
    async def deploy(
        self, program: Aggregate[S, C, E], *, operations: Runners = ...
    ) -> Aggregates[S, C, E]: ...
    @overload
    async def deploy(
        self, program: Entity[S, F, C], *, operations: Runners = ...
    ) -> Entities[S, F, C]: ...
    async def deploy(
        self, program: AnyProgram, *, operations: Runners = _NO_RUNNERS
    ) -> Aggregates[Any, Any, Any] | Entities[Any, Any, Any]:
        """Start running a program, with the timers and operations that it has stored.

        Args:
            operations: The runner of each type of operation: an async function of (operation,
                idempotency key) that returns a report, or a `Runner`.

        Raises:
            DefinitionError: The name is taken, or what is stored under it forbids this program.
        """
        _check_arguments("deploy", program, operations)
        kernel = self._kernel
        async with self._deploying:
            if not kernel.is_open:
                raise kernel.why_closed(f"program {program.name!r}")
            deployment = kernel.deployments.get(program.name)
            if deployment is None:
                runners = RunnerTable(program, operations)
                listing = await kernel.catalog.register(program, runners.given)
                await trio.lowlevel.checkpoint_if_cancelled()
                if not kernel.is_open:
                    raise kernel.why_closed(f"program {program.name!r}")
                if any(it.number == listing.number for it in kernel.deployments.values()):
                    raise DefinitionError(
                        f"program {program.name!r} is deployed here under its old name. Open a new "
                        "runtime to deploy it under this one."
                    )
                deployment = Deployment(kernel, program, listing, runners)
                kernel.deployments[program.name] = deployment
                deployment.start()
                kernel.readers.announce()
                await kernel.cluster.adopt(deployment)
            elif deployment.program is not program or deployment.runners.given != operations:
                raise DefinitionError(
                    f"another program named {program.name!r}, or the same with other operations, "
                    "is already deployed. Use the handle from that deploy, or another name."
                )
        return Aggregates(deployment) if isinstance(program, Aggregate) else Entities(deployment)

    async def check(
        self, program: AnyProgram, *, operations: Runners = _NO_RUNNERS
    ) -> list[Finding]:
        """Try a program on every id stored under its name, without deploying it or writing."""
        _check_arguments("check", program, operations)
        storage = self._kernel.storage
        pages = storage.walk(check_program(storage.store, program, operations))
        return [finding async for page in pages for finding in page]

    async def compact(self) -> None:
        """Rewrite the store's files without what was erased or replaced. Commits wait meanwhile."""
        await sweep.compact(self._kernel)

    async def sweep(self) -> None:
        """Remove expired receipts, and prune what every consumer has passed, now."""
        await sweep.sweep(self._kernel)

    def health(self) -> Health:
        """Whether the runtime is taking messages, and what waits for attention. It does no I/O."""
        return self._kernel.monitor.health()

    def statistics(self) -> Statistics:
        """Counts that help with tuning and debugging. It does no I/O."""
        kernel, cache = self._kernel, self._kernel.activations.cache
        return Statistics(
            activations=kernel.activations.count,
            in_flight=kernel.in_flight,
            running_operations=kernel.operations.slots.borrowed_tokens,
            cached_states=len(cache),
            cached_bytes=cache.bytes,
            cache_hits=cache.hits,
            cache_misses=cache.misses,
            commits=kernel.committer.commits,
            changes=kernel.committer.changes,
            refused=kernel.refused,
            passivations=kernel.activations.passivated,
            snapshots=kernel.snapshotter.taken,
        )


def _check_arguments(method: str, program: object, operations: object) -> None:
    if not isinstance(program, Aggregate | Entity):
        raise TypeError(f"{method} takes a wow.Aggregate or a wow.Entity, got {program!r}")
    if not isinstance(operations, Mapping) or not all(isinstance(k, type) for k in operations):
        raise TypeError(f"operations must map classes to their runners, got {operations!r}")


@asynccontextmanager
async def run_on_store(
    open_store: Callable[[], Store],
    options: Options,
    entropy: random.Random,
    threads: Callable[..., Threads] = Threads,
) -> AsyncIterator[Runtime]:
    await trio.lowlevel.checkpoint()
    clock = current_clock()
    async with open_storage(open_store, inline=clock.is_mock, threads=threads) as storage:
        peers = None
        if isinstance(store := storage.store, SharedStore):
            # Leases run on real time, so a runtime on a mock clock takes the whole store instead.
            peers = await storage.write(store.join, alone=clock.is_mock)
        kernel = Kernel(storage, options, clock, entropy, None if clock.is_mock else peers)
        try:
            async with open_service_nursery(wind_down=kernel.drain) as nursery:
                await kernel.start(nursery)
                yield Runtime(kernel)
        finally:
            kernel.close()
