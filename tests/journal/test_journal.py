"""The journal against a simple model, through reopenings, reclaiming and compactions."""

from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from wow.journal import BlockingJournal, Options, _summary
from wow_testing.disk import FakeDisk

changes = st.tuples(st.sampled_from(["add", "update", "delete"]), st.integers(0, 3), st.booleans())
options = st.builds(
    Options,
    segment_bytes=st.just(1024),
    compact_min_files=st.sampled_from([0, 4]),
    replaceable=st.sampled_from([frozenset({1}), frozenset()]),
)


def existence_in(pending, id):
    """Whether the id exists after a transaction's adds and deletes, or None if it has none."""
    kinds = [kind for kind, other, *_ in pending if other == id and kind != "update"]
    return kinds[-1] == "add" if kinds else None


class JournalAndModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.disk, self.serial, self.patch = FakeDisk(), count(), pytest.MonkeyPatch()
        self.records, self.open, self.prepared = [], {}, {}

    @initialize(most=st.sampled_from([0, 3, 1000]), options=options)
    def create(self, most, options):
        self.patch.setattr(_summary, "_MAX_ENTRIES", most)
        self.journal = BlockingJournal(Path("/journal"), options, disk=self.disk)

    def teardown(self):
        self.patch.undo()

    def apply(self, kind, id, type, body, is_replaceable):
        if kind != "update":
            self.records = [it for it in self.records if it[1] != id]
        elif all(it[1] != id for it in self.records):
            return
        elif is_replaceable:
            self.records = [it for it in self.records if it[:3] != ("update", id, type)]
        if kind != "delete":
            self.records.append((kind, id, type, body))

    def refusal(self, kind, id, pending):
        if (exists := existence_in(pending, id)) is None:
            exists = any(it[1] == id for it in self.records)
        if exists == (kind == "add"):
            return ValueError if exists else KeyError
        others = [it for it in (self.open | self.prepared).values() if it is not pending]
        is_claimed = any(existence_in(other, id) is not None for other in others)
        return ValueError if is_claimed and kind != "update" else None

    @rule(batch=st.lists(changes, max_size=5), within=st.booleans())
    def append(self, batch, within):
        number = (min(self.open, default=0) or self.journal.begin()) if within else 0
        pending = self.open.setdefault(number, []) if within else []
        for kind, id, type in batch:
            body, is_replaceable = b"%300d" % next(self.serial), type in self.replaceable
            change = kind, id, int(type), body, is_replaceable
            arguments = (id, number) if kind == "delete" else (id, int(type), body, number)
            if error := self.refusal(kind, id, pending):
                with pytest.raises(error):
                    getattr(self.journal, kind)(*arguments)
            else:
                getattr(self.journal, kind)(*arguments)
                pending.append(change) if within else self.apply(*change)

    @property
    def replaceable(self):
        return self.journal.options.replaceable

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

    @rule(slices=st.integers(1, 6), first=st.sampled_from(["nothing", "seal", "compact"]))
    def maintain(self, slices, first):
        if first == "seal":
            self.journal.new_segment()
        elif first == "compact":
            next(self.journal.compacting())
        for _ in range(slices):
            self.journal.maintain()

    @rule(options=options)
    def lose_power(self, options):
        self.journal.flush()
        self.disk.restart()
        self.journal = BlockingJournal(self.journal.path, options, disk=self.disk)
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
    max_examples=100, stateful_step_count=50, derandomize=True, deadline=None, database=None
)
