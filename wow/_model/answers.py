"""The first answer to a request, in the form that its receipt keeps."""

from collections.abc import Callable
from typing import Any, Final

import msgspec

from .._codec import check_any, load_any
from .._errors import (
    AlreadyExists,
    InvalidValueError,
    NotFound,
    Rejected,
    RequestReusedError,
    WowError,
)
from .._limits import MAX_CHANGE_BYTES, too_large
from .faults import already_exists, invalid, not_found
from .program import AnyProgram

REFUSALS: Final = (Rejected, NotFound, AlreadyExists)
_REASONS: Final = {NotFound: "not found", AlreadyExists: "already exists"}


class FirstAnswer(msgspec.Struct, frozen=True, array_like=True):
    digest: int  # of the message; 0 if the request is known by its idempotency key alone
    version: int
    event_count: int
    reason: str | None = None
    details: Any = None  # None unless the program itself rejected


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(FirstAnswer).decode
# A `FirstAnswer`, from the tuple of its digest, version and event count, which is faster to make.
record_acceptance: Final[Callable[[tuple[int, int, int]], bytes]] = _encode


def request_key(request_id: bytes, sender: str) -> bytes:
    """A request with no sender is known by its id alone.

    Names hold no NUL, and a caller's request id is never empty, so no two keys collide.
    """
    return b"%b\0%b" % (request_id, sender.encode())


def delivery_key(idempotency_key: str) -> bytes:
    return request_key(b"", idempotency_key)


def record_refusal(
    program: AnyProgram, id: str, digest: int, refusal: WowError
) -> tuple[bytes, WowError]:
    """The receipt's body, and the refusal as a retry will get it."""
    if not isinstance(refusal, Rejected):
        return _encode((digest, 0, 0, as_rejection(refusal).reason)), refusal
    try:
        if not isinstance(refusal.reason, str):
            raise InvalidValueError(f"its reason must be a str, got {type(refusal.reason)}")
        text = str.__str__(refusal.reason)  # `str` would give the name of an enum's member.
        reason, _ = check_any(text, {})
        details, reloaded = check_any(dict(refusal.details), program.classes)
        if len(reason) + len(details) > MAX_CHANGE_BYTES:
            raise too_large()
    except InvalidValueError as error:
        raise invalid(program, id, f"the rejection cannot be kept: {error}") from refusal
    assert isinstance(reloaded, dict)
    body = _encode((digest, 0, 0, msgspec.Raw(reason), msgspec.Raw(details)))
    return body, _rejection(program, id, text, reloaded)


def answer_again(program: AnyProgram, id: str, digest: int, body: bytes) -> FirstAnswer | WowError:
    """What a retry gets."""
    first = _decode(body)
    if digest and first.digest != digest and program.can_compare(first.digest):
        return RequestReusedError(
            f"{program.at(id)}: this request id was already used for a different message. Nothing "
            "was stored. Give each new message a request id of its own."
        )
    if first.reason is None:
        return first
    if first.details is None:
        missing = first.reason == _REASONS[NotFound]
        return (not_found if missing else already_exists)(program, id)
    try:
        details = load_any(first.details, program.classes)
    except InvalidValueError:
        # A type in the details has changed since. The answer stands, with them as they are stored.
        details = first.details
    assert isinstance(details, dict)
    return _rejection(program, id, first.reason, details)


def as_rejection(refusal: WowError) -> Rejected:
    """A refusal as the sending entity sees it."""
    if isinstance(refusal, Rejected):
        return refusal
    return Rejected(_REASONS[NotFound if isinstance(refusal, NotFound) else AlreadyExists])


def _rejection(program: AnyProgram, id: str, reason: str, details: dict[str, Any]) -> Rejected:
    rejection = Rejected(reason, **details)
    rejection.add_note(f"Rejected by {program.at(id)}.")
    return rejection
