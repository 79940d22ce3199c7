"""The tail: the groups committed since the last checkpoint, as they lie in the journal."""

from collections.abc import Iterator, Sequence
from typing import Final

import msgspec

from ..protocol import Change
from .volumes import GROUP, PART, Library

_BYTES_A_CHANGE: Final = 512  # a larger change weighs more
_CHANGES_A_GROUP: Final = 8  # replaying a group costs as much as this, however few it holds


class Group(msgspec.Struct, array_like=True, gc=False):
    changes: Sequence[Change] = ()
    now: float = 0
    expires: bool = False
    prunes: tuple[int, Sequence[int]] | None = None


_GROUP: Final = msgspec.msgpack.Decoder(Group)


class Tail:
    """The groups between two checkpoints are one id's add and its updates."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._journal = library.journal
        self._is_begun = False
        self.ids: list[int] = []
        self.weight = 0  # about in changes, of one event each

    def _weigh(self, group: Group, data: bytes) -> None:
        count = sum([len(change.events) or 1 for change in group.changes])
        self.weight += max(_CHANGES_A_GROUP, count, len(data) // _BYTES_A_CHANGE)

    def replay(self, ids: list[int]) -> Iterator[Group]:
        """The ids that hold no groups are garbage, or of a job that never ended."""
        for id in sorted(ids):
            if self._journal.type_of(id) not in (PART, GROUP):
                self._library.discard(id)
                continue
            self.ids.append(id)
            parts = []
            for record in self._journal.read(id):
                parts.append(record.body or b"")
                if record.type == GROUP:
                    group = _GROUP.decode(data := b"".join(parts))
                    self._weigh(group, data)
                    parts.clear()
                    yield group

    def append(self, group: Group, data: bytes) -> None:
        """Add a group, and its encoding, to be flushed."""
        journal, transaction = self._journal, 0
        self._weigh(group, data)
        if len(data) > journal.max_body_bytes:
            *parts, data = self._library.parts(data)
            transaction = journal.begin()
            for part in parts:
                self._write(PART, part, transaction)
        self._write(GROUP, data, transaction)
        if transaction:
            journal.commit(transaction)

    def _write(self, type: int, body: bytes, transaction: int) -> None:
        if self._is_begun:
            self._journal.update(self.ids[-1], type, body, transaction)
        else:
            self.ids.append(self._library.new_id())
            self._journal.add(self.ids[-1], type, body, transaction)
            self._is_begun = True

    def cut(self) -> list[int]:
        """Begin again, and give the ids so far."""
        ids, self.ids, self.weight, self._is_begun = self.ids, [], 0, False
        return ids
