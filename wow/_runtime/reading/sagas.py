"""Sagas: from each record to commands, which apply exactly once however often it is delivered.

A command's idempotency key is made of the saga's life, the record's id and version, how often that
id has been erased, and the command's place among the record's. It holds no name and no position, so
it outlasts a rename or an export. Its receipt is kept until the record has been passed.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs
import trio

from ..._errors import Busy, InvalidValueError, Rejected
from ..._model import answers
from ..._model.faults import invalid
from ..._model.program import Aggregate, Entity
from ..._model.records import Recorded
from ..letter import Letter
from .crew import Turn
from .reader import Batch, Reader

if TYPE_CHECKING:
    from ..deployment import Deployment

logger = logging.getLogger("wow")


@attrs.frozen
class Command:
    """What a saga sends. With ``creates``, the message goes to a new entity's ``init``."""

    program: Aggregate[Any, Any, Any] | Entity[Any, Any, Any]
    id: str
    message: object
    creates: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.program, Entity if self.creates else Aggregate | Entity):
            kinds = "a wow.Entity to create" if self.creates else "a wow.Aggregate or a wow.Entity"
            raise TypeError(f"a Command needs {kinds}, got {self.program!r}")


Plan: TypeAlias = Callable[[Recorded[Any]], Iterable[Command]]
Compensate: TypeAlias = Callable[[Recorded[Any], Command, Rejected], Iterable[Command]]


@attrs.frozen
class Saga:
    plan: Plan
    compensate: Compensate | None

    async def begin(self, reader: Reader, batch: Batch[Any]) -> Turn:
        kernel, erasures = reader.kernel, Counter(batch.erased)
        # An erased id is counted under a digest, so that the id itself is not kept.
        ids = dict.fromkeys([*erasures, *(record.id for record in batch)])
        digests = {id: _digest(reader.registration.life, id) for id in ids}
        counts = await kernel.storage.read(
            reader.rows.times_erased, kernel.storage.store, list(digests.values())
        )
        lives = {id: before + erasures[id] for id, before in zip(ids, counts, strict=True)}

        rows = [reader.rows.to_count_erasures(digests[id], lives[id]) for id in erasures]

        async def handle(record: Recorded[Any]) -> None:
            commands = _commands(self.plan(record))
            if not commands:
                await trio.lowlevel.checkpoint()
            for number, command in enumerate(commands):
                if (rejection := await send(record, command, f"{number}")) is None:
                    continue
                if self.compensate is None:
                    raise rejection
                remedies = _commands(self.compensate(record, command, rejection))
                for step, remedy in enumerate(remedies):
                    if (rejection := await send(record, remedy, f"{number}.{step}")) is not None:
                        raise rejection
            turn.spent.extend(turn.needed.pop(record.id, ()))

        async def send(record: Recorded[Any], command: Command, place: str) -> Rejected | None:
            name = command.program.name
            receiver = kernel.deployment_named(name) or await _deployed(reader, name)
            id = receiver.check_id(command.id)
            key = _digest(f"{digests[record.id]}:{lives[record.id]}:{record.version}", place)
            request = receiver.number, id, answers.delivery_key(key)
            turn.needed.setdefault(record.id, {})[request] = None
            return await _deliver(reader, record, receiver, command, key)

        turn = Turn(handle, hopeless=(Rejected,), rows=rows)
        return turn


def _commands(result: Any) -> list[Command]:
    commands: list[Any] = list(result) if isinstance(result, (list, Iterable)) else [None]
    for command in commands:
        if not isinstance(command, Command):
            raise TypeError(
                "a saga's functions must return a list of wow.Command. Return [] for none"
            )
    return commands


async def _deployed(reader: Reader, name: str) -> "Deployment":
    kernel = reader.kernel
    logger.warning("%s is waiting for program %r to be deployed.", reader, name)
    while (receiver := kernel.deployment_named(name)) is None:
        await kernel.readers.news.wait()
    return receiver


async def _deliver(
    reader: Reader, record: Recorded[Any], receiver: "Deployment", command: Command, key: str
) -> Rejected | None:
    try:
        _, message = receiver.program.codec_for(creating=command.creates).check(command.message)
    except InvalidValueError as error:
        raise invalid(receiver.program, command.id, error) from None
    sender = f"{reader.deployment.program.name}/{record.id}"
    cause = f"{sender}/{record.version}"
    while True:
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            letter = Letter(
                receiver.lane_with_room(command.id),
                message,
                command.creates,
                request=answers.delivery_key(key),
                request_id=key,
                sender=sender,
                correlation_id=record.correlation_id or cause,
                causation_id=cause,
                traceparent=record.traceparent,
                keep_receipt=math.inf,
            )
            await letter.post().wait()
        except answers.REFUSALS as refusal:
            return answers.as_rejection(refusal)
        except Busy:
            await trio.sleep(reader.kernel.options.retry)
        else:
            return None


def _digest(*parts: str) -> str:
    return blake2b("\0".join(parts).encode(), digest_size=20).hexdigest()
