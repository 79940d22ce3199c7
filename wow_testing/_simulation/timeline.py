"""The story of a run, for someone who has to find out why it failed."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final

import msgspec
import trio

from wow._model.records import Envelope
from wow._runtime.layout import Spaces, decode_head
from wow._runtime.names import read_names
from wow._stores.protocol import Change, Store

_MAX_LINE_CHARS: Final = 240
_FIRST_LINES: Final = 40
_LAST_LINES: Final = 160


class Timeline(logging.Handler):
    """Unless it `is_kept` it records nothing, since nearly every run passes."""

    def __init__(self, *, is_kept: bool) -> None:
        super().__init__()
        self._is_kept = is_kept
        self.lines: list[str] = []

    def __str__(self) -> str:
        lines, hidden = self.lines, len(self.lines) - _FIRST_LINES - _LAST_LINES
        if hidden > 1:
            gap = f"{'':15}... {hidden:,} lines, which are in the exception's timeline ..."
            lines = [*lines[:_FIRST_LINES], gap, *lines[-_LAST_LINES:]]
        return "\n".join(lines)

    def note(self, format: str, *arguments: object) -> None:
        if self._is_kept:
            self.lines.append(f"{trio.current_time():11.3f} s  {printable(format % arguments)}")

    def describe(self, store: Store, changes: Sequence[Change]) -> dict[int, str]:
        """A line for each change of an id, by its index in the group."""
        if not self._is_kept:
            return {}
        names = {it.number: name for name, it in read_names(store).programs.items()}
        return {
            index: f"{names[change.program]} {change.id!r}: {_describe(change)}"
            for index, change in enumerate(changes)
            if change.program in names
        }

    def emit(self, record: logging.LogRecord) -> None:
        if self._is_kept:
            self.note("logged: %s", record.getMessage())

    @contextmanager
    def taking_the_log(self) -> Iterator[None]:
        """Faults make wow log errors by the thousand, and they belong here."""
        logger = logging.getLogger("wow")
        before = logger.handlers, logger.propagate
        logger.handlers, logger.propagate = [self], False
        try:
            yield
        finally:
            logger.handlers, logger.propagate = before


def printable(text: str) -> str:
    text = text if len(text) <= _MAX_LINE_CHARS else text[:_MAX_LINE_CHARS] + "..."
    return "".join(it if it.isprintable() else repr(it)[1:-1] for it in text)


def _describe(change: Change) -> str:
    if change.erases:
        return "erased"
    parts = [_show(msgspec.json.decode(body, type=Envelope).data) for body in change.events]
    for space, _, value in change.rows:
        if value and space == Spaces(change.program).heads:
            head = decode_head(value)
            parts += [_show(msgspec.json.decode(head.state))] if head.state else []
            parts += [f"{key!r} {entry.status}" for key, entry in head.ledger.work.items()]
            parts += [f"suspended by {head.ledger.defect.error}"] if head.ledger.defect else []
    return ", ".join(parts) or "no change of state"


def _show(value: Any) -> str:
    if isinstance(value, dict) and "$type" in value:
        fields = ", ".join(f"{name}={_show(it)}" for name, it in value.items() if name != "$type")
        return f"{value['$type']}({fields})"
    return repr(value)
