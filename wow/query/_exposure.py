"""What the server shows of one program, and how it words what goes wrong there."""

import logging
import reprlib
import traceback
from collections.abc import Iterable
from typing import Any, Final, TypeAlias

import msgspec

from .._errors import Busy, ClosedError, InvalidValueError, NotFound, OutcomeUnknown, StoreError
from .._limits import encode_name
from .._model.ledger import Standing
from .._runtime.aggregates import Aggregates
from .._runtime.entities import Entities
from .._runtime.runtime import Runtime
from ._errors import RequestError
from ._frames import MAX_REPLY_BYTES, to_json

logger = logging.getLogger("wow.query")

AnyHandle: TypeAlias = Aggregates[Any, Any, Any] | Entities[Any, Any, Any]

# An error's own text may hold paths, or data that a view hides, so none of it is sent.
_FAILURES: Final[dict[type[Exception], tuple[str, str]]] = {
    NotFound: ("unknown_key", "nothing is stored under this id. Check the id."),
    ClosedError: ("closed", "the runtime is closing or closed. Try again once it is back."),
    Busy: ("busy", "the runtime is full. Try again shortly."),
    OutcomeUnknown: ("outcome_unknown", "the action may or may not have applied. Look first."),
    StoreError: ("store_error", "the store failed. See the application's log."),
    Exception: ("defect", "the application failed to answer. See its log."),
}


class Exposure:
    def __init__(self, handle: AnyHandle, *, history: bool) -> None:
        self.handle = handle
        self.deployment = handle._deployment
        self.runtime = Runtime(self.deployment.kernel)
        self.program = self.deployment.program
        self.shows_history = history or self.program.view is None
        self._faults = 0

    def value(self, state: object) -> object:
        view = self.program.view
        return self.program.views.public(state if view is None else view(state))

    def show(self, standing: Standing) -> dict[str, object]:
        version = standing.version
        return {"version": version, "value": self.value(standing.state) if version else None}

    def show_existing(self, standing: Standing) -> dict[str, object]:
        if not standing.version:
            raise NotFound
        return self.show(standing)

    def check_id(self, id: str, what: str = "the id") -> str:
        try:
            encode_name(what, id)
        except InvalidValueError as error:
            raise self.bad_request(str(error)) from None
        return id

    def bad_request(self, problem: str) -> RequestError:
        return RequestError("bad_request", f"{self.program.name}: {problem.rstrip('.')}.")

    def failure(self, error: Exception, id: str | None) -> RequestError:
        if isinstance(error, RequestError):
            return error
        subject = self.program.name if id is None else f"{self.program.name} {reprlib.repr(id)}"
        code, advice = next(it for kind, it in _FAILURES.items() if isinstance(error, kind))
        if code in ("store_error", "defect"):
            self._faults += 1
            if self._faults.bit_count() == 1:  # A client that retries must not flood the log.
                logger.error(
                    "%s: a request failed with %s (%d so far for this program), at:\n%s",
                    subject,
                    type(error).__name__,
                    self._faults,
                    "".join(traceback.format_tb(error.__traceback__)),  # with no values in it
                )
        return RequestError(code, f"{subject}: {advice}")


def too_large() -> RequestError:
    return RequestError(
        "too_large", f"The reply would be over {MAX_REPLY_BYTES:,} bytes. Ask for less at a time."
    )


def encode_each(items: Iterable[object]) -> list[msgspec.Raw]:
    """Gives up as soon as the items cannot fit in a reply, before it has built them all."""
    encoded, size = [], 0
    for item in items:
        encoded.append(msgspec.Raw(json := to_json(item)))
        size += len(json)
        if size > MAX_REPLY_BYTES:
            raise too_large()
    return encoded
