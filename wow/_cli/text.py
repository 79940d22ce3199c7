"""Stored values as text that cannot drive a terminal."""

import json
from datetime import UTC, datetime
from typing import Any

import msgspec


def printable(text: str, *, lines: bool = False) -> str:
    """Spell out control and invisible characters, those that reverse text included."""
    if text.isprintable():
        return text
    return "".join(
        it if it.isprintable() or (lines and it == "\n") else ascii(it)[1:-1] for it in text
    )


def as_json(value: object) -> str:
    """One line of ASCII."""
    return json.dumps(msgspec.to_builtins(value)).replace("\x7f", r"\u007f")


def as_value(plain: Any) -> str:
    """A stored value, with its classes written as they are in Python."""
    if isinstance(plain, list):
        return f"[{', '.join(map(as_value, plain))}]"
    if not isinstance(plain, dict):
        return json.dumps(plain, ensure_ascii=False)
    if isinstance(name := plain.get("$type"), str):
        fields = (f"{key}={as_value(it)}" for key, it in plain.items() if key != "$type")
        return f"{name}({', '.join(fields)})"
    return "{" + ", ".join(f"{as_value(key)}: {as_value(it)}" for key, it in plain.items()) + "}"


def as_time(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(" ", "seconds").replace("+00:00", "Z")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
