from contextlib import closing, suppress
from functools import partial
from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import wow
from wow.journal import BlockingJournal, Options, _summary
from wow_testing.disk import Crash, FakeDisk, FakeFile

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


def test_any_changed_byte_of_a_synced_record_is_reported():
    for offset in range(48 + 2 * 39):
        disk = FakeDisk()
        with closing(BlockingJournal(PATH, SMALL, disk=disk)) as journal:
            journal.add(1, 0, b"a")
            journal.flush()
            journal.add(2, 0, b"b")
        file = disk.open(PATH / "000000000001.segment", "write")
        file.write(offset, bytes([file.read(offset, 1)[0] ^ 1]))
        with pytest.raises(wow.CorruptStoreError, match=r"1\.segment.* offset"):
            BlockingJournal(PATH, SMALL, disk=disk)


def test_a_torn_write_is_cut_off_and_only_the_last_four_are_kept():
    disk = FakeDisk()
    for n in range(6):
        journal = BlockingJournal(PATH, SMALL, disk=disk)
        journal.add(n, 0, b"whole")
        [(path, end)] = journal.pause().files
        disk.open(path, "write").write(end, b"torn %d" % n)
        disk.restart()
    assert BlockingJournal(PATH, SMALL, disk=disk).ids() == list(range(6))
    attic = [data for path, data in sorted(disk.contents().items()) if path.suffix == ".torn"]
    assert attic == [b"torn 2", b"torn 3", b"torn 4", b"torn 5"]


def test_large_writes_carry_their_own_zeros_and_a_crash_among_them_loses_nothing():
    options, bodies = Options(segment_bytes=50_000), [bytes([n]) * 9000 for n in range(1, 9)]
    for operation in count():
        disk, acknowledged = FakeDisk(operation), 0
        journal = BlockingJournal(PATH, options, disk=disk)
        disk.faults[disk.operations + operation] = "crash"
        with suppress(Crash):
            for id, body in enumerate(bodies):
                journal.add(id, 0, body)
                journal.flush()
                acknowledged, operations = id + 1, disk.operations
                assert journal.maintain()
                assert disk.operations == operations
        if disk.faults:
            break
        disk.restart()
        loaded = [it.body for it in BlockingJournal(PATH, options, disk=disk).load()]
        assert loaded in (bodies[:acknowledged], bodies[: acknowledged + 1])
    disk.faults.clear()
    while journal.maintain():
        pass
    assert journal.statistics().spare_files == 1  # once there is a lull


def journal_of(records, disk):
    with closing(BlockingJournal(PATH, SMALL, disk=disk)) as journal:
        for id in range(records):
            journal.add(id, 0, b"x")
        journal.new_segment()


def test_a_missing_segment_and_a_foreign_file_are_reported():
    journal_of(30, disk := FakeDisk())
    disk.rename(PATH / "000000000001.segment", PATH / "notes.txt")
    with pytest.raises(wow.CorruptStoreError, match=r"notes\.txt"):
        BlockingJournal(PATH, SMALL, disk=disk)
    disk.remove(PATH / "notes.txt")
    with pytest.raises(wow.CorruptStoreError, match=r"1\.segment.* missing"):
        BlockingJournal(PATH, SMALL, disk=disk)


def test_opening_reads_no_record_of_a_sealed_segment_and_damage_there_is_still_reported():
    journal_of(30, disk := FakeDisk())
    disk.open(PATH / "000000000001.segment", "write").write(48, b"?" * 900)
    journal = BlockingJournal(PATH, SMALL, disk=disk)
    assert journal.ids() == list(range(30))
    snapshot = journal.pause()
    journal.resume()
    for read in partial(journal.read, 0), snapshot.verify, journal.compact, journal.flush:
        with pytest.raises(wow.CorruptStoreError, match=r"1\.segment.* offset 48"):
            read()


def test_a_reader_does_not_take_writes_that_land_as_it_opens_for_damage(monkeypatch):
    writer, read = BlockingJournal(PATH, SMALL, disk=(disk := FakeDisk())), FakeFile.read

    def read_as_the_writer_goes_on(file, offset, size):
        data = read(file, offset, size)
        if offset == 48 and not writer.ids():
            for id in 1, 2:
                writer.add(id, 0, b"x")
                writer.flush()
        return data

    monkeypatch.setattr(FakeFile, "read", read_as_the_writer_goes_on)
    reader = BlockingJournal(PATH, SMALL, disk=disk, read_only=True)
    assert reader.ids() == []
    assert reader.is_stale()


def test_replaced_updates_are_compacted_away_unasked():
    journal = BlockingJournal(PATH, SMALL, disk=FakeDisk())
    journal.add(1, 0, b"first")
    for n in range(500):
        journal.update(1, 1, b"%d" % n)
        journal.maintain()
    assert [record.body for record in journal.load()] == [b"first", b"499"]
    assert journal.statistics().compactions > 0
    assert journal.statistics().files <= 4
