from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import pytest
import trio
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import wow
from wow._stores.journal import JournalStore
from wow._stores.protocol import Change, Receipt
from wow.journal import BlockingJournal, Options, open_journal
from wow_testing.disk import Crash, FakeDisk
from wow_testing.store_contract import all_receipts, whole_stream

PATH = Path("/journal")
SMALL = Options(segment_bytes=1024, compact_min_files=4, replaceable=frozenset({1}))
changes = st.tuples(st.sampled_from(["add", "update", "delete"]), st.integers(0, 3), st.booleans())


class JournalAndModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.disk, self.serial = FakeDisk(), count()
        self.journal = BlockingJournal(PATH, SMALL, disk=self.disk)
        self.records, self.open, self.prepared, self.slices = [], {}, {}, iter(())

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


@pytest.mark.parametrize("power_loss", [True, False])
@pytest.mark.parametrize("fault", ["crash", "error"])
def test_a_fault_at_any_file_operation_loses_nothing_acknowledged(fault, power_loss):
    def open_store():
        return JournalStore(PATH, disk=disk, segment_bytes=2048, tail_limit=4)

    for operation in count():
        disk, acknowledged = FakeDisk(operation, sector_bytes=64), 0
        disk.faults[operation] = fault
        with suppress(Crash, wow.StoreError, wow.OutcomeUnknown):
            store = open_store()
            for n in range(1, 13):
                body = b"%*d" % (3000 if n == 6 else 150, n)
                change = Change(1, "a", 0, n, [body], b"%d" % n, Receipt(b"1", 9))
                change.rows = [("s", b"k", body)]
                store.commit([change], 0)
                acknowledged = n
                store.compact() if n == 9 else store.tidy()
        if disk.faults:
            break
        disk.restart(power_loss=power_loss)
        store = open_store()
        events = whole_stream(store, "a")
        assert list(map(int, events)) == list(range(1, len(events) + 1))
        assert acknowledged <= len(events) == len(all_receipts(store)) <= acknowledged + 1
        assert store.get([("s", b"k")]) == (events[-1:] or [None])
        store.verify()
        disk.restart()
        assert whole_stream(open_store(), "a") == events
    assert acknowledged == 12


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


def test_a_row_updated_a_million_times_leaves_a_bounded_directory():
    disk = FakeDisk()
    store = JournalStore(PATH, disk=disk, segment_bytes=2**20)
    group = [Change(1, "a", rows=[("s", b"a", b"%d" % n)]) for n in range(1000)]
    for _ in range(1000):
        store.commit(group, 0)
        store.tidy()
    assert store.get([("s", b"a")]) == [b"999"]
    assert sum(map(len, disk.contents().values())) < 14 * 2**20


async def test_concurrent_appends_share_a_sync_and_reach_a_backup(tmp_path):
    async with open_journal(tmp_path / "a") as journal:
        async with trio.open_nursery() as nursery:
            for id in range(100):
                nursery.start_soon(journal.add, id, 0, b"secret" if id == 7 else b"x")
        assert (await journal.statistics()).syncs < 10
        assert [await journal.try_delete(7), await journal.try_delete(7)] == [True, False]
        await journal.compact()
        await journal.backup(tmp_path / "b")
        with pytest.raises(wow.StoreLockedError):
            BlockingJournal(tmp_path / "a")
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.glob("*/*"))
    async with open_journal(tmp_path / "b") as journal:
        assert {record.id async for record in journal.load()} == set(range(100)) - {7}
