"""What an operator is shown of one id. It needs only the stored ledger, and no program."""

from datetime import datetime
from typing import Any, Literal

import attrs
import msgspec

from .._model.ledger import Held, Kind, Ledger


@attrs.frozen
class WorkStatus:
    """One piece of an id's work."""

    kind: Kind
    value: Any
    """The timer's message, the operation or the message sent, as the JSON that is stored."""
    status: Literal["pending", "claimed", "held", "finished"]
    """A `RunOnce` is ``claimed`` once it may have run. A report is ``held`` by a suspension."""
    idempotency_key: str
    at: datetime | None
    """When a timer fires, or when a `Run` that failed is tried again."""
    receiver: tuple[str, str] | None
    failures: int
    last_error: str | None


@attrs.frozen
class Suspension:
    """Why an id is suspended."""

    at: datetime
    error: str
    traceback: str
    message: Any
    """What the program crashed on, as the JSON that is stored. None if it could not be stored."""
    key: str | None
    """The work that reported the message, if it was a report."""
    sender: str | None
    """The id that sent the message, if it was a `Send`."""
    waiting: int
    """How many reports are queued behind it."""


@attrs.frozen
class Inspection:
    id: str
    version: int
    work: dict[str, WorkStatus]
    suspension: Suspension | None


def inspect_ledger(id: str, version: int, ledger: Ledger) -> Inspection:
    work = {
        key: WorkStatus(
            entry.kind,
            msgspec.json.decode(entry.value),
            entry.status,
            ledger.idempotency_key(entry),
            entry.at or entry.retry_at,
            entry.receiver,
            entry.failures,
            entry.last_error,
        )
        for key, entry in ledger.work.items()
    }
    suspension = None
    if (defect := ledger.defect) is not None:
        culprit: Held = ledger.held[0]
        message = msgspec.json.decode(culprit.value) if culprit.value else None
        suspension = Suspension(
            defect.at,
            defect.error,
            defect.traceback,
            message,
            culprit.key,
            culprit.sender,
            waiting=len(ledger.held) - 1,
        )
    return Inspection(id, version, work, suspension)
