"""Walking through what a program has stored. These block, and yield after each page they read."""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import msgspec

from ..._model.ledger import Entry
from ..._model.records import Envelope
from ..._stores.protocol import Store
from ..layout import Head, Spaces, decode_head, row_pages

_PAGE: Final = 1000
_decode_envelope = msgspec.json.Decoder(Envelope).decode


class Stored(NamedTuple):
    role: str  # which of the program's codecs reads it
    id: str
    plain: Any
    schema: int


def in_log(store: Store, log: int, role: str) -> Iterator[list[Stored]]:
    after = 0
    while (page := store.read_log(log, after, _PAGE)).through != after:
        yield [Stored(role, it.id, it.data, it.schema) for it in map(_decode_envelope, page.bodies)]
        after = page.through


def in_heads(store: Store, number: int) -> Iterator[list[Stored]]:
    for page in row_pages(store, Spaces(number).heads):
        yield [it for key, row in page for it in _in_head(key.decode(), decode_head(row))]


def on_their_way(store: Store, sender: int, names: set[str]) -> Iterator[list[Stored]]:
    """The messages that one program is sending to another, which may have had several names."""
    spaces = Spaces(sender)
    for page in row_pages(store, spaces.under_way):
        rows = store.get([(spaces.heads, key) for key, _ in page])
        yield [
            _stored(_message_role(entry.kind == "create"), entry.receiver[1], entry.value, entry)
            for head in map(decode_head, filter(None, rows))
            for entry in head.ledger.work.values()
            if entry.receiver and entry.receiver[0] in names and entry.status != "finished"
        ]


def _in_head(id: str, head: Head) -> Iterator[Stored]:
    if head.state:
        yield Stored("state", id, msgspec.json.decode(head.state), head.schema)
    # Finished work counts too: if it no longer equalled what `work` returns, it would start again.
    for entry in head.ledger.work.values():
        if entry.receiver is None:
            yield _stored(
                "reports" if entry.kind == "timer" else "operations", id, entry.value, entry
            )
        if entry.unknown:
            yield _stored("reports", id, entry.unknown, entry)
    for held in head.ledger.held:
        if held.value:
            role = "reports" if held.key else _message_role(held.creating)
            yield Stored(role, id, msgspec.json.decode(held.value), held.schema)


def _message_role(creating: bool) -> str:
    return "flags" if creating else "messages"


def _stored(role: str, id: str, value: msgspec.Raw, entry: Entry) -> Stored:
    return Stored(role, id, msgspec.json.decode(value), entry.schema)
