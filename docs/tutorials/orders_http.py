"""What the two web tutorials share: request ids from a header, and a status for each outcome."""

from typing import Any

import attrs
import msgspec
from order import Order
from starlette.requests import Request
from starlette.responses import JSONResponse

import wow

STATUSES: dict[type[Exception], int] = {
    wow.InvalidValueError: 400,
    wow.NotFound: 404,
    wow.AlreadyExists: 409,
    wow.Rejected: 409,
    wow.VersionConflict: 412,
    wow.RequestReusedError: 422,
    wow.Suspended: 423,
    wow.Busy: 429,
    wow.Withdrawn: 503,
    wow.ClosedError: 503,
    wow.StoreError: 503,
    wow.OutcomeUnknown: 504,
}
WORTH_RETRYING = {429, 503, 504}


async def refuse(request: Request, error: Exception) -> JSONResponse:
    kind = next(kind for kind in type(error).__mro__ if kind in STATUSES)
    status, body = STATUSES[kind], {"error": kind.__name__}
    if status < 500:  # The text of a fault may name the server's files.
        body["message"] = str(error)
    return JSONResponse(body, status, {"Retry-After": "1"} if status in WORTH_RETRYING else None)


# Anything else, such as a DefectError, is left to the framework: it is logged, and gives a 500.
HANDLERS: dict[Any, Any] = dict.fromkeys(STATUSES, refuse)


def request_id(request: Request) -> str | None:
    return request.headers.get("Idempotency-Key")


def describe(order: Order) -> dict[str, object]:
    fields = attrs.asdict(order, filter=attrs.filters.exclude("card"))
    return {"state": type(order).__name__, **msgspec.to_builtins(fields)}
