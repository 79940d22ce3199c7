"""Which records are live. Appending and recovery both go through `Index.apply`; it does no I/O."""

import msgspec

from ._format import ADD, COMMIT, DELETE, PREPARE, RECORD_HEADER_BYTES, ROLLBACK, UPDATE, Entry


class Undecided(msgspec.Struct):
    """A transaction that has been neither committed nor rolled back."""

    entries: list[Entry] = []
    exists: dict[int, bool] = {}  # the ids that it has added or deleted

    @property
    def is_prepared(self) -> bool:
        return bool(self.entries) and self.entries[-1].kind == PREPARE


class Index:
    def __init__(self, replaceable: frozenset[int]) -> None:
        self._replaceable = replaceable
        self.live: dict[Entry, None] = {}  # in the order committed
        self.records: dict[int, list[Entry]] = {}  # an add, then its updates
        self.transactions: dict[int, Undecided] = {}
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
                undecided.exists[entry.id] = entry.kind == ADD
            return
        del self.transactions[transaction]
        for member in undecided.entries:
            member.segment.live_bytes -= member.size
            entry.segment.outlives.add(member.segment.id)
            if entry.kind == COMMIT and member.kind != PREPARE:
                self._take_effect(member)

    def _take_effect(self, entry: Entry) -> None:
        if entry.kind == UPDATE:
            if (history := self.records.get(entry.id)) is None:
                return  # deleted before this committed, or its add has since been reclaimed
            if entry.type in self._replaceable:
                self._replace(history, entry.type)
            history.append(entry)
        else:
            for old in self.records.pop(entry.id, ()):
                self._drop(old)
                entry.segment.outlives.add(old.segment.id)
            if entry.kind == DELETE:
                self.deleted += 1
                return
            self.records[entry.id] = [entry]
        self.live[entry] = None
        entry.segment.live_bytes += entry.size

    def _replace(self, history: list[Entry], type: int) -> None:
        for place in range(len(history) - 1, 0, -1):
            if history[place].type == type:
                self._drop(history.pop(place))
                self.replaced += 1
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
        self.live = dict.fromkeys(entries[:committed])
        for entry in self.live:
            entry.segment.live_bytes += RECORD_HEADER_BYTES + entry.length
            if entry.kind == ADD:
                self.records[entry.id] = [entry]
            else:
                self.records[entry.id].append(entry)
        for entry, transaction in zip(entries[committed:], transactions, strict=True):
            self.apply(entry, transaction)
