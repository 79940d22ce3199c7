from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from wow.journal import BlockingJournal, Options, _summary
from wow_testing.disk import FakeDisk

PATH = Path("/journal")
SMALL = Options(segment_bytes=1024, compact_min_files=4, replaceable=frozenset({1}))
changes = st.tuples(st.sampled_from(["add", "update", "delete"]), st.integers(0, 3), st.booleans())


class JournalAndModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.disk, self.serial = FakeDisk(), count()
        self.journal = BlockingJournal(PATH, SMALL, disk=self.disk)
        self.records, self.open, self.prepared, self.slices = [], {}, {}, iter(())

    @initialize(most=st.sampled_from([0, 3, 1000]))
    def limit_the_summary(self, most):
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(_summary, "_MAX_ENTRIES", most)

    def teardown(self):
        if hasattr(self, "patch"):
            self.patch.undo()

    def apply(self, kind, id, type, body):
        if kind != "update":
            self.records = [it for it in self.records if it[1] != id]
        elif all(it[1] != id for it in self.records):
            return
        elif type == 1:
            self.records = [it for it in self.records if it[:3] != ("update", id, 1)]
        if kind != "delete":
            self.records.append((kind, id, type, body))

    @rule(batch=st.lists(changes, max_size=5), within=st.booleans())
    def append(self, batch, within):
        number = (min(self.open, default=0) or self.journal.begin()) if within else 0
        pending = self.open.setdefault(number, []) if within else []
        for kind, id, type in batch:
            change = kind, id, int(type), b"%300d" % next(self.serial)
            exists = any(it[1] == id for it in self.records)
            for earlier in pending:
                if earlier[1] == id and earlier[0] != "update":
                    exists = earlier[0] == "add"
            arguments = (id, number) if kind == "delete" else (*change[1:], number)
            if exists == (kind == "add"):
                with pytest.raises(ValueError if exists else KeyError):
                    getattr(self.journal, kind)(*arguments)
            else:
                getattr(self.journal, kind)(*arguments)
                pending.append(change) if within else self.apply(*change)

    @precondition(lambda self: self.open)
    @rule()
    def prepare(self):
        number, self.prepared[number] = self.open.popitem()
        self.journal.prepare(number, b"extra")

    @rule(commit=st.booleans(), prepared=st.booleans())
    def decide(self, commit, prepared):
        if undecided := self.prepared if prepared else self.open:
            number, pending = undecided.popitem()
            (self.journal.commit if commit else self.journal.rollback)(number)
            for change in pending if commit else ():
                self.apply(*change)

    @rule(slices=st.integers(1, 6), compact=st.booleans())
    def maintain(self, slices, compact):
        if compact:
            next(self.journal.compacting())
        for _ in range(slices):
            self.journal.maintain()

    @rule()
    def lose_power(self):
        self.journal.flush()
        self.disk.restart()
        self.journal = BlockingJournal(PATH, SMALL, disk=self.disk)
        assert {it.number for it in self.journal.prepared} == set(self.prepared)
        assert {it.number for it in self.journal.incomplete} == {
            number for number, pending in self.open.items() if pending
        }
        self.open.clear()

    @invariant()
    def the_journal_agrees(self):
        assert [(it.kind, it.id, it.type, it.body) for it in self.journal.load()] == self.records


TestJournalAndModel = JournalAndModel.TestCase
TestJournalAndModel.settings = settings(
    max_examples=60, stateful_step_count=50, derandomize=True, deadline=None, database=None
)


def test_replaced_updates_are_compacted_away_unasked():
    journal = BlockingJournal(PATH, SMALL, disk=FakeDisk())
    journal.add(1, 0, b"first")
    for n in range(500):
        journal.update(1, 1, b"%d" % n)
        journal.maintain()
    assert [record.body for record in journal.load()] == [b"first", b"499"]
    assert journal.statistics().compactions > 0
    assert journal.statistics().files <= 4
