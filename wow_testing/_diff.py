"""Showing how two values differ, one field to a line."""

import dataclasses
import difflib
from collections.abc import Iterator, Mapping
from datetime import datetime

import attrs


def diff(expected: object, actual: object) -> str:
    old, new = list(_lines(expected)), list(_lines(actual))
    if old == new:
        return "They print alike but are not equal. Do two of the classes share a name?"
    changes = difflib.unified_diff(old, new, n=8, lineterm="")
    return "\n".join(
        "  ..." if line.startswith("@@") else f"{line[0]} {line[1:]}" for line in [*changes][3:]
    )


def _lines(value: object, label: str = "", end: str = "") -> Iterator[str]:
    opening, parts, closing = _split(value)
    if not parts:
        yield f"{label}{value.isoformat() if isinstance(value, datetime) else repr(value)}{end}"
        return
    yield label + opening
    for name, part in parts:
        yield from (f"    {line}" for line in _lines(part, name, ","))
    yield closing + end


def _split(value: object) -> tuple[str, list[tuple[str, object]], str]:
    kind = type(value)
    if isinstance(value, Mapping):
        return "{", [(f"{key!r}: ", value[key]) for key in sorted(value, key=repr)], "}"
    if isinstance(value, list):
        return "[", [("", item) for item in value], "]"
    if isinstance(value, tuple) and kind is tuple:
        return "(", [("", item) for item in value], ")"
    names = []
    if attrs.has(kind):
        names = [field.name for field in attrs.fields(kind) if field.eq]
    elif dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if field.compare]
    return f"{kind.__name__}(", [(f"{name}=", getattr(value, name)) for name in names], ")"
