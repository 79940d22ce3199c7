"""What is stored beside a state because it follows from it: index values and topic records."""

from enum import Enum
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from .._codec import dump_any, sort_key
from .._errors import InvalidValueError
from .context import Context
from .faults import call, invalid
from .ledger import Ledger, Standing
from .program import AnyProgram
from .records import seal


def index(
    program: AnyProgram, id: str, state: Any, ledger: Ledger
) -> tuple[Ledger, dict[str, bytes]]:
    """The ledger with the state's index keys in it, and the JSON of each value that changed."""
    keys, changed = {}, {}
    for name, function in program.indexes.items():
        value = call(program, id, f"index {name!r}", function, state)
        try:
            keys[name] = sort_key(value)
            if keys[name] != ledger.indexed.get(name):
                changed[name] = dump_any(plain_index_value(value))
        except InvalidValueError as error:
            raise invalid(program, id, f"index {name!r}: {error}") from None
    return (ledger if keys == ledger.indexed else replace(ledger, indexed=keys)), changed


def plain_index_value(value: object) -> object:
    """An enum is indexed by its value, so an index can be read without the program's classes."""
    if isinstance(value, Enum):
        return plain_index_value(value.value)
    return tuple(map(plain_index_value, value)) if isinstance(value, tuple) else value


def publish(
    program: AnyProgram, before: Standing, after: Standing, ctx: Context
) -> list[tuple[str, bytes]]:
    """A record for each topic whose value is new or has changed."""
    records = []
    for name, (function, codec) in program.topics.items():
        role = f"topic {name!r}"
        value = call(program, ctx.id, role, function, after.state)
        if before.version:
            previous = call(program, ctx.id, role, function, before.state)
            if call(program, ctx.id, role, _are_equal, value, previous):
                continue
        try:
            data, _ = codec.check(value)
        except InvalidValueError as error:
            raise invalid(program, ctx.id, f"{role}: {error}") from None
        records.append((name, seal(ctx, after.version, program.schema, Raw(data))))
    return records


def _are_equal(value: object, other: object) -> bool:
    return bool(value == other)
