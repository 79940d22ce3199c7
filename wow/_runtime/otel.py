"""Spans and metrics for OpenTelemetry. This module is imported only if they are asked for.

A message's span is stored, as a W3C traceparent, with the records and the work that the message
causes. So one trace goes on through operations, sends and sagas, across restarts and nodes.
"""

import time
import weakref
from collections.abc import Awaitable, Callable, Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Final, TypeVar

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .._errors import AlreadyExists, NotFound, Rejected, VersionConflict
from .letter import Letter

if TYPE_CHECKING:
    from .kernel import Kernel

T = TypeVar("T")

_ORDINARY: Final = (Rejected, NotFound, AlreadyExists, VersionConflict)
_SECONDS: Final = (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.5, 2, 10, 60)
# Each metric, and the attribute of a kernel that it reads.
_GAUGES: Final = {
    "wow.messages.in_flight": "in_flight",
    "wow.activations": "activations.count",
    "wow.operations.running": "operations.slots.borrowed_tokens",
    "wow.cache.size": "activations.cache.bytes",
    "wow.suspended": "monitor.suspended",
}
_COUNTERS: Final = {
    "wow.commits": "committer.commits",
    "wow.changes": "committer.changes",
    "wow.messages.refused": "refused",
}

_propagator: Final = TraceContextTextMapPropagator()
_tracer: Final = trace.get_tracer("wow")
_meter: Final = metrics.get_meter("wow")
_message_seconds, _handler_seconds = (
    _meter.create_histogram(name, "s", explicit_bucket_boundaries_advisory=_SECONDS)
    for name in ("wow.message.duration", "wow.handler.duration")
)
# OpenTelemetry keeps one instrument of a name for the life of the process, so these observe every
# runtime that is open.
_kernels: "weakref.WeakSet[Kernel]" = weakref.WeakSet()


class Telemetry:
    def __init__(self, kernel: "Kernel") -> None:
        self._unanswered: dict[Letter, tuple[trace.Span, float]] = {}
        _kernels.add(kernel)

    def begin(self, letter: Letter) -> None:
        assert letter.lane is not None
        program = letter.lane.deployment.program.name
        span = _tracer.start_span(
            f"{program} {type(letter.message).__name__}",
            _parent(letter.traceparent),
            attributes={"wow.program": program, "wow.id": letter.lane.id},
        )
        carrier: dict[str, str] = {}
        _propagator.inject(carrier, trace.set_span_in_context(span))
        letter.traceparent = carrier.get("traceparent")
        self._unanswered[letter] = span, time.perf_counter()

    def end(self, letter: Letter) -> None:
        if letter not in self._unanswered or letter.lane is None:
            return
        span, start = self._unanswered.pop(letter)
        outcome = "duplicate" if letter.first_answer else "applied" if letter.done else "Withdrawn"
        if letter.error is not None:
            outcome = type(letter.error).__name__
        failed = letter.error is not None and not isinstance(letter.error, _ORDINARY)
        labels = {"wow.program": letter.lane.deployment.program.name, "wow.outcome": outcome}
        _finish(span, _message_seconds, start, labels, failed=failed)

    async def call(
        self,
        function: Callable[..., Awaitable[T]],
        *args: Any,
        program: str,
        id: str,
        name: str,
        traceparent: str | None,
    ) -> T:
        """Await a runner or a consumer's handler, with a span of its own as the current one."""
        labels = {"wow.program": program, "wow.handler": name, "wow.outcome": "returned"}
        parent = _parent(traceparent) or Context()
        span = _tracer.start_span(f"{program} {name}", parent, attributes={"wow.id": id})
        start, failed = time.perf_counter(), False
        try:
            # An exception's text may hold a payload, so only its type is recorded.
            with trace.use_span(span, record_exception=False, set_status_on_exception=False):
                return await function(*args)
        except BaseException as error:
            labels["wow.outcome"], failed = type(error).__name__, isinstance(error, Exception)
            raise
        finally:
            _finish(span, _handler_seconds, start, labels, failed=failed)


def _parent(traceparent: str | None) -> Context | None:
    return _propagator.extract({"traceparent": traceparent}) if traceparent else None


def _finish(
    span: trace.Span,
    histogram: metrics.Histogram,
    start: float,
    labels: dict[str, str],
    *,
    failed: bool,
) -> None:
    histogram.record(time.perf_counter() - start, labels)
    span.set_attributes(labels)
    if failed:
        span.set_status(trace.StatusCode.ERROR, labels["wow.outcome"])
    span.end()


def _open_kernels() -> list["Kernel"]:
    return [kernel for kernel in list(_kernels) if not kernel.closed]


def _observer(attribute: str) -> metrics.CallbackT:
    read = attrgetter(attribute)
    return lambda _: [metrics.Observation(sum(map(read, _open_kernels())))]


def _observe_lag(_: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    for kernel in _open_kernels():
        for it in kernel.monitor.consumers:
            yield metrics.Observation(it.lag, {"wow.program": it.program, "wow.consumer": it.name})


for _name, _attribute in _GAUGES.items():
    _meter.create_observable_gauge(_name, [_observer(_attribute)])
for _name, _attribute in _COUNTERS.items():
    _meter.create_observable_counter(_name, [_observer(_attribute)])
_meter.create_observable_gauge("wow.consumer.lag", [_observe_lag])
