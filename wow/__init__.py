"""Event-sourced aggregates and durable entities for Trio, with no server to run."""

import importlib as _importlib
import typing as _typing

from ._codec import Migration, register_type
from ._errors import (
    AlreadyExists,
    Busy,
    ClosedError,
    CorruptStoreError,
    DefectError,
    DefinitionError,
    InvalidValueError,
    NotFound,
    OutcomeUnknown,
    Rejected,
    RequestReusedError,
    StoreError,
    StoreLockedError,
    Suspended,
    VersionConflict,
    Withdrawn,
    WowError,
)
from ._model.context import Context
from ._model.program import Aggregate, Entity
from ._model.records import Committed, Recorded
from ._model.work import Create, Run, RunOnce, Send, Timer, Work
from ._open import open_runtime
from ._runtime.aggregates import Aggregates
from ._runtime.entities import Entities
from ._runtime.evolving.checking import Finding
from ._runtime.health import Health
from ._runtime.inspection import Inspection, Suspension, WorkStatus
from ._runtime.pipeline import Failure, Pipeline
from ._runtime.queries import Filter, Match, Page
from ._runtime.reading.consumers import Consumers
from ._runtime.reading.read_models import ReadModel
from ._runtime.reading.reader import Batch
from ._runtime.reading.sagas import Command
from ._runtime.reading.status import ConsumerStatus, ParkedId
from ._runtime.reading.subscription import Retry, Subscription
from ._runtime.runner import Runner, Runners
from ._runtime.runtime import Runtime, Statistics

__all__ = [
    "Aggregate",
    "Aggregates",
    "AlreadyExists",
    "Batch",
    "Busy",
    "ClosedError",
    "Command",
    "Committed",
    "ConsumerStatus",
    "Consumers",
    "Context",
    "CorruptStoreError",
    "Create",
    "DefectError",
    "DefinitionError",
    "Entities",
    "Entity",
    "Failure",
    "Filter",
    "Finding",
    "Health",
    "Inspection",
    "InvalidValueError",
    "Match",
    "Migration",
    "NotFound",
    "OutcomeUnknown",
    "Page",
    "ParkedId",
    "Pipeline",
    "ReadModel",
    "Recorded",
    "Rejected",
    "RequestReusedError",
    "Retry",
    "Run",
    "RunOnce",
    "Runner",
    "Runners",
    "Runtime",
    "Send",
    "Statistics",
    "StoreError",
    "StoreLockedError",
    "Subscription",
    "Suspended",
    "Suspension",
    "Timer",
    "VersionConflict",
    "Withdrawn",
    "Work",
    "WorkStatus",
    "WowError",
    "open_runtime",
    "register_type",
]

# Tracebacks and reprs should show the name to import, not where it happens to be defined.
for _public in map(globals().get, __all__):
    if isinstance(_public, type) and issubclass(_public, WowError):
        _public.__module__ = __name__
del _public


if _typing.TYPE_CHECKING:
    from . import aio as aio
    from . import journal as journal
    from . import query as query
else:

    def __getattr__(name: str) -> object:
        """Subpackages load on first use, so that `import wow` stays quick."""
        if name in ("aio", "journal", "query"):
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
