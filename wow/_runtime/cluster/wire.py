"""A forwarded letter and its answer, as they are stored while they wait."""

from contextlib import suppress
from typing import TYPE_CHECKING, Final

import msgspec

from ... import _errors
from ..._errors import InvalidValueError, OutcomeUnknown, Rejected
from ..._model import answers
from ..._model.answers import FirstAnswer
from ..._model.program import Aggregate
from ..._model.reconcile import load_stored
from ..._model.records import Committed, open_events
from .. import errands
from ..letter import Letter

if TYPE_CHECKING:
    from ..deployment import Deployment


class Message(msgspec.Struct, gc=False, array_like=True):
    revision: int  # of the catalog, which the receiver must know first
    program: int
    id: str
    errand: str | None
    schema: int
    value: bytes
    creating: bool
    digest: int
    request: bytes | None
    request_id: str | None
    sender: str | None
    correlation_id: str | None
    keep_receipt: float
    expected_version: int | None
    causation_id: str | None
    from_work: bool
    traceparent: str | None


class Answer(msgspec.Struct, gc=False, omit_defaults=True):
    version: int = 0
    records: list[bytes] = []
    first: FirstAnswer | None = None
    verdict: bool = False
    rejection: bytes | None = None  # as in a receipt
    error: tuple[str, str] | None = None  # its class and its text


_encode: Final = msgspec.msgpack.Encoder().encode
decode_message: Final = msgspec.msgpack.Decoder(Message).decode
_decode_answer: Final = msgspec.msgpack.Decoder(Answer).decode


def encode_message(deployment: "Deployment", id: str, letter: Letter) -> bytes:
    program, value = deployment.program, b""
    if letter.errand is None:
        value, _ = program.codec_for(creating=letter.creating).check(letter.message)
    return _encode(
        Message(
            deployment.kernel.catalog.revision,
            deployment.number,
            id,
            letter.errand,
            program.schema,
            value,
            letter.creating,
            letter.digest,
            letter.request,
            letter.request_id,
            letter.sender,
            letter.correlation_id,
            float(letter.keep_receipt),
            letter.expected_version and min(letter.expected_version, 1 << 62),
            letter.causation_id,
            letter.from_work,
            letter.traceparent,
        )
    )


def fill_in(letter: Letter, deployment: "Deployment", message: Message) -> None:
    if message.errand is not None:
        errands.assign(letter, deployment, message.errand)
        return
    codec = deployment.program.codec_for(creating=message.creating)
    letter.message = load_stored(codec, msgspec.Raw(message.value), message.schema)
    letter.creating = message.creating
    letter.digest = message.digest
    letter.request = message.request
    letter.request_id = message.request_id
    letter.sender = message.sender
    letter.correlation_id = message.correlation_id
    letter.keep_receipt = message.keep_receipt
    letter.expected_version = message.expected_version
    letter.causation_id = message.causation_id
    letter.from_work = message.from_work
    letter.traceparent = message.traceparent


def encode_answer(letter: Letter) -> bytes:
    assert letter.lane is not None
    if isinstance(letter.error, Rejected):
        program, id = letter.lane.deployment.program, letter.lane.id
        with suppress(InvalidValueError):  # Details from an old receipt may no longer be storable.
            return _encode(
                Answer(rejection=answers.record_refusal(program, id, 0, letter.error)[0])
            )
    if letter.error is not None:
        return encode_error(letter.error)
    if letter.errand is not None:
        return _encode(Answer(verdict=errands.verdict(letter)))
    if letter.committed is None:
        return _encode(Answer(first=letter.first_answer))
    assert letter.change is not None
    return _encode(Answer(letter.committed.version, letter.change.events))


def encode_error(error: BaseException) -> bytes:
    kind = next(it for it in type(error).__mro__ if hasattr(_errors, it.__name__))
    return _encode(Answer(error=(kind.__name__, str(error).encode(errors="replace").decode())))


def read_answer(letter: Letter, body: bytes) -> None:
    """Give the letter the answer that its own lane would have."""
    assert letter.lane is not None
    answer, program = _decode_answer(body), letter.lane.deployment.program
    if answer.error is not None:
        kind, text = answer.error
        letter.error = getattr(_errors, kind, _errors.WowError)(text)
    elif answer.rejection is not None:
        rejection = answers.answer_again(program, letter.lane.id, 0, answer.rejection)
        assert isinstance(rejection, Rejected)
        letter.error = rejection
    elif letter.errand is not None:
        letter.verdict = answer.verdict
    elif answer.first is not None:
        letter.first_answer = answer.first
    elif isinstance(program, Aggregate) and letter.digest:  # Only a caller is given the events.
        try:
            events = open_events(program.events, answer.records)
        except InvalidValueError:
            letter.error = OutcomeUnknown(
                f"{letter.lane}: the command was applied by newer code, whose events this node "
                "cannot read. Retry with the same request id on a newer node."
            )
        else:
            letter.committed = Committed(answer.version, tuple(events))
