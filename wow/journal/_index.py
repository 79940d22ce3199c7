"""Which records are live. Appending and recovery both go through `Index.apply`; it does no I/O."""

import msgspec

from ._format import ADD, COMMIT, DELETE, PREPARE, REPLACE, ROLLBACK, Entry


class Undecided(msgspec.Struct):
    """A transaction that has been neither committed nor rolled back."""

    entries: list[Entry] = []

    @property
    def is_prepared(self) -> bool:
        return bool(self.entries) and self.entries[-1].kind == PREPARE


class Claim(msgspec.Struct, frozen=True, gc=False):
    """An undecided transaction has added or deleted an id, so nobody else may.

    Otherwise it could remove a record that was appended after its own, which reclaiming the older
    segment would bring back.
    """

    transaction: int
    exists: bool


class Index:
    def __init__(self) -> None:
        self.live: dict[Entry, None] = {}  # in the order committed
        self.records: dict[int, list[Entry]] = {}  # an add, then its updates
        self.transactions: dict[int, Undecided] = {}
        self.claims: dict[int, Claim] = {}
        self.last_transaction = 0
        self.replaced = 0  # since the last compaction
        self.deleted = 0

    def begin(self) -> int:
        self.last_transaction += 1
        self.transactions[self.last_transaction] = Undecided()
        return self.last_transaction

    def apply(self, entry: Entry, transaction: int) -> None:
        if not transaction:
            self._take_effect(entry)
            return
        self.last_transaction = max(self.last_transaction, transaction)
        undecided = self.transactions.setdefault(transaction, Undecided())
        if entry.kind not in (COMMIT, ROLLBACK):
            undecided.entries.append(entry)
            entry.segment.live_bytes += entry.size
            if entry.kind in (ADD, DELETE):
                self.claims[entry.id] = Claim(transaction, entry.kind == ADD)
            return
        del self.transactions[transaction]
        for member in undecided.entries:
            member.segment.live_bytes -= member.size
            entry.segment.outlives.add(member.segment.id)
            if member.kind in (ADD, DELETE):
                self.claims.pop(member.id, None)
            if entry.kind == COMMIT and member.kind != PREPARE:
                self._take_effect(member)

    def _take_effect(self, entry: Entry) -> None:
        if entry.kind == DELETE:
            for old in self.records.pop(entry.id, ()):
                self._drop(old)
                entry.segment.outlives.add(old.segment.id)
            self.deleted += 1
            return
        if entry.kind == ADD:
            self.records[entry.id] = [entry]
        elif (history := self.records.get(entry.id)) is None:
            return  # deleted before this committed, or its add has since been reclaimed
        else:
            if entry.kind == REPLACE:
                self._replace(history, entry.type)
            history.append(entry)
        self.live[entry] = None
        entry.segment.live_bytes += entry.size

    def _replace(self, history: list[Entry], type: int) -> None:
        for place in range(len(history) - 1, 0, -1):
            if history[place].type == type:
                self._drop(old := history.pop(place))
                self.replaced += 1
                if old.kind == REPLACE:  # It has left none before it.
                    return

    def _drop(self, entry: Entry) -> None:
        del self.live[entry]
        entry.segment.live_bytes -= entry.size

    def needed(self) -> tuple[list[Entry], list[int]]:
        """The records whose replay would give this index, and the transactions of the last ones."""
        entries, transactions = list(self.live), []
        for number, undecided in self.transactions.items():
            entries += undecided.entries
            transactions += [number] * len(undecided.entries)
        return entries, transactions

    def restore(self, entries: list[Entry], transactions: list[int]) -> None:
        """Fill an empty index from what `needed` gave."""
        committed = len(entries) - len(transactions)
        for entry in entries[:committed]:
            self._take_effect(entry)
        for entry, transaction in zip(entries[committed:], transactions, strict=True):
            self.apply(entry, transaction)
