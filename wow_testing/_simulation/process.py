"""One run of the app, from the opening of its store to its return or its crash.

A crash first kills the disk and then cancels every task. From that instant no store call is made
and none returns, so the unwinding can neither store nor answer anything.
"""

import math
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs
import trio

from wow import CorruptStoreError, OutcomeUnknown, Runner, Runtime, StoreError, WowError
from wow._nursery import open_service_nursery
from wow._runtime.kernel import Kernel
from wow._runtime.options import Options
from wow._runtime.runner import Runners
from wow._runtime.runtime import run_on_store

from ..disk import Crash
from ..disk import Fault as DiskFault
from .faults import Fault, Site
from .threads import SimulatedThreads

if TYPE_CHECKING:
    from .machine import Machine

App: TypeAlias = Callable[[Runtime], Awaitable[object]]


class Process:
    def __init__(self, machine: "Machine", *, faults: bool) -> None:
        self.machine = machine
        self.has_returned = False
        self.is_dead = False
        self.death = Fault("crash")
        self._faults = faults
        self._scope = trio.CancelScope()
        self._died = trio.Event()
        self._disk_fault: Fault | None = None
        self._failure: BaseException | None = None
        self._kernel: Kernel | None = None
        self._fuses: trio.Nursery

    async def run(self, app: App, options: Options) -> None:
        machine = self.machine
        machine.disk.on_operation = self._on_disk_operation
        opening = run_on_store(
            machine.open_store, options, machine.entropy, partial(SimulatedThreads, self)
        )
        async with open_service_nursery() as self._fuses:
            with self._scope:
                try:
                    async with opening as runtime:
                        self._kernel = runtime._kernel
                        await self._run_app(app, _WatchedRuntime(runtime._kernel, self))
                except BaseException as error:
                    # The runtime's own tasks must unwind cleanly, even from a crash.
                    self._blame(error, excused=(WowError, trio.Cancelled, Crash))
        if self._failure is not None:
            raise self._failure

    async def _run_app(self, app: App, runtime: Runtime) -> None:
        try:
            await app(runtime)
        except BaseException as error:
            self._blame(error, excused=(BaseException,))
        else:
            if not self.is_dead:
                self.has_returned = True
                self.machine.timeline.note("the app returns")

    def _blame(self, error: BaseException, *, excused: tuple[type[BaseException], ...]) -> None:
        """`excused` is what counts as mere unwinding once the process is dead."""
        causes = leaves(error)
        if any(isinstance(it, KeyboardInterrupt | SystemExit) for it in causes):
            raise error
        if self.is_dead and all(isinstance(it, excused) for it in causes):
            return
        if any(isinstance(it, trio.Cancelled) for it in causes) and not self.is_dead:
            raise error  # The scenario has cancelled the run.
        if self._disk_fault is not None and any(map(_is_store_failure, causes)):
            self.crash(self._disk_fault)
            _, rest = BaseExceptionGroup("", [error]).split(_is_store_failure)
            if rest is None:
                return
            error = rest.exceptions[0]
        self._failure = self._failure or error

    def crash(self, fault: Fault) -> None:
        if not self.is_dead:
            self.is_dead, self.death = True, fault
            self.machine.disk.crash()
            self.machine.timeline.note("the power is lost" if fault.power_loss else "the app dies")
            self._scope.cancel()
            self._died.set()

    def notice_store_failure(self) -> None:
        """Restart the app soon even if it never hears of this, as a health check would."""
        if self._disk_fault is not None:
            self._fuses.start_soon(self._crash_later, self._disk_fault)

    def check_invariants(self) -> None:
        try:
            for check in self.machine.invariants:
                if check() is False:
                    name = getattr(check, "__name__", check)
                    raise AssertionError(f"the invariant {name} returned False")
        except BaseException as error:
            self._failure = self._failure or error
            self.crash(Fault("crash"))

    def reach(self, site: Site) -> Fault | None:
        """Pass a point, and suffer its fault. The caller sees to a slow store or a disk error."""
        fault = self.machine.fault_at(site) if self._faults and not self.is_dead else None
        if fault is None:
            return None
        if fault.kind == "crash" and fault.seconds:
            self._fuses.start_soon(self._crash_later, fault)
        elif fault.kind == "crash":
            self.crash(fault)
        elif fault.kind == "clock jump":
            self.machine.jump(fault.seconds)
        elif fault.kind == "passivation" and self._kernel is not None:
            activations = self._kernel.activations
            activations.passivate_idle(math.inf, 0, limit=len(activations.idle))
        return fault

    async def linger(self, site: Site, *, shield: bool = False) -> None:
        """Pass a point of a store call, and let other tasks run meanwhile."""
        fault = self.reach(site)
        if fault is not None and fault.kind == "slow store":
            with trio.move_on_after(fault.seconds, shield=shield):
                await self._died.wait()
        for _ in range(self.machine.latency()):
            await trio.lowlevel.cancel_shielded_checkpoint()

    async def _crash_later(self, fault: Fault) -> None:
        await trio.sleep(fault.seconds)
        self.crash(fault)

    def _on_disk_operation(self, name: str, path: Path) -> DiskFault | None:
        fault = self.reach("at disk operation")
        if fault is None or fault.kind == "crash":
            return "crash" if self.is_dead else None
        self._disk_fault = fault
        if fault.kind == "disk error":
            return "error"
        self.machine.disk.capacity_bytes = 0
        return None


class _WatchedRuntime(Runtime):
    """Puts a point on each side of every runner."""

    def __init__(self, kernel: Kernel, process: Process) -> None:
        super().__init__(kernel)
        self._process = process

    async def deploy(self, program: Any, **options: Any) -> Any:
        if isinstance(operations := options.get("operations"), Mapping):
            options["operations"] = self._watched(operations)
        return await super().deploy(program, **options)

    def _watched(self, operations: Runners) -> Runners:
        runners = {
            kind: r if isinstance(r, Runner) else Runner(r) for kind, r in operations.items()
        }
        return {
            kind: attrs.evolve(runner, run=_WatchedRunner(runner.run, self._process))
            for kind, runner in runners.items()
        }


@attrs.frozen
class _WatchedRunner:
    _run: Callable[[Any, str], Awaitable[object]]
    _process: Process

    async def __call__(self, operation: object, key: str) -> object:
        process, note = self._process, self._process.machine.timeline.note
        process.reach("before run")
        await trio.lowlevel.checkpoint_if_cancelled()
        note("run %r, key %.8s", operation, key)
        try:
            report = await self._run(operation, key)
        except Exception as error:
            note("run %.8s raised %r", key, error)
            raise
        note("run %.8s returned %r", key, report)
        process.reach("after run")
        return report


def leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def _is_store_failure(error: BaseException) -> bool:
    """No fault here damages what was synced, so damage is never excused."""
    return isinstance(error, StoreError | OutcomeUnknown) and not isinstance(
        error, CorruptStoreError
    )
