"""The store through faults, checkpoints and sweeps, on a fake disk."""

import tracemalloc
from contextlib import closing, suppress
from itertools import count
from math import inf
from pathlib import Path

import pytest

import wow
from wow._stores.journal import JournalStore, locator, log, upkeep, volumes
from wow._stores.journal import receipts as receipt_pages
from wow._stores.protocol import PAGE_BYTES, Change, Receipt
from wow_testing.disk import Crash, FakeDisk, FakeFile
from wow_testing.store_contract import TOPIC, all_receipts, event, whole_log, whole_stream

PATH = Path("/journal")


def small_store(disk):
    return JournalStore(PATH, disk=disk, segment_bytes=2048, tail_limit=32)


def step(n, size=150):
    body = b"%*d" % (size, n)
    return Change(1, "a", 0, n, [body], {b"%d" % n: Receipt(b"1", 9)}, [("s", b"k", body)])


def holds_whole_steps(store, acknowledged):
    events = whole_stream(store, "a")
    assert list(map(int, events)) == list(range(1, len(events) + 1))
    assert acknowledged <= len(events) == len(all_receipts(store)) <= acknowledged + 1
    assert store.get([("s", b"k")]) == (events[-1:] or [None])
    store.verify()
    return events


def size_of(disk):
    return sum(map(len, disk.contents().values()))


@pytest.mark.parametrize(("fault", "power_loss"), [("crash", True), ("error", False)])
def test_a_fault_at_any_file_operation_loses_nothing_acknowledged(fault, power_loss, monkeypatch):
    monkeypatch.setattr(log, "_PAGE_RECORDS", 2)
    monkeypatch.setattr(volumes, "_RECORD_BYTES", 256)  # so pages are written between checkpoints
    for operation in count():
        disk, acknowledged = FakeDisk(operation, sector_bytes=64), 0
        disk.faults[operation] = fault
        with suppress(Crash, wow.StoreError, wow.OutcomeUnknown):
            store = small_store(disk)
            for n in range(1, 13):
                store.commit([step(n, 3000 if n == 6 else 150)], 0)
                acknowledged = n
                store.compact() if n == 9 else store.tidy()
        if disk.faults:
            break
        disk.restart(power_loss=power_loss)
        events = holds_whole_steps(small_store(disk), acknowledged)
        disk.restart()
        assert whole_stream(small_store(disk), "a") == events
    assert acknowledged == 12


@pytest.mark.parametrize("capacity", range(3000, 20_000, 1700))
def test_a_full_disk_stops_the_writes_and_loses_nothing(capacity):
    disk, acknowledged = FakeDisk(), 0
    store, disk.capacity_bytes = small_store(disk), capacity
    with pytest.raises((wow.StoreError, wow.OutcomeUnknown), match="No space left"):
        for n in count(1):
            store.commit([step(n)], 0)
            acknowledged = n
            store.tidy()
    with pytest.raises(wow.StoreError, match="Nothing was stored"):
        store.commit([step(acknowledged + 1)], 0)
    assert len(holds_whole_steps(store, acknowledged)) == acknowledged
    store.close()
    disk.capacity_bytes = None
    store = small_store(disk)
    stored = len(holds_whole_steps(store, acknowledged))
    store.commit([step(stored + 1)], 0)
    holds_whole_steps(store, stored + 1)


def receipts(numbers, expires):
    return [Change(1, "a", receipts={b"%d" % n: Receipt(b"1", expires)}) for n in numbers]


@pytest.mark.parametrize("request_id", [b"0", b"5000"])  # in a block, and on its way to one
def test_a_receipt_that_was_given_longer_survives_a_sweep_in_mid_checkpoint(request_id):
    store = JournalStore(PATH, disk=(disk := FakeDisk()), segment_bytes=2**20, tail_limit=5000)
    store.commit(receipts(range(5000), 10), 0)
    for _ in range(100):
        store.tidy()
    for n in range(5000, 10_000, 100):
        store.commit(receipts(range(n, n + 100), 10), 0)
        store.tidy()
    store.commit([Change(1, "b", releases=[((1, "a", request_id), inf)])], 5)
    store.expire(20, 1)
    for _ in range(100):
        store.tidy()
    disk.restart()
    assert all_receipts(JournalStore(PATH, disk=disk)) == {(1, "a", request_id): Receipt(b"1", inf)}


@pytest.mark.parametrize("released", [False, True])
def test_expired_receipts_leave_a_bounded_directory_and_a_lasting_one_stays(released):
    disk = FakeDisk()
    store = JournalStore(PATH, disk=disk, segment_bytes=2**16, tail_limit=500)
    store.commit(receipts([-1], inf), 0)
    for now in range(600):
        store.commit(receipts(range(100 * now, 100 * now + 100), inf if released else now + 9), now)
        if released:
            keys = [(1, "a", b"%d" % n) for n in range(max(0, 100 * now - 900), 100 * now - 800)]
            store.commit([Change(1, "b", releases=[(key, now + 1) for key in keys])], now)
        store.tidy()
        while now % 10 == 0 and store.expire(now, 1):
            pass
    assert size_of(disk) < 2**20
    assert store.commit(receipts([-1], 0), 600).conflicts == {0: {b"-1": Receipt(b"1", inf)}}


def test_a_row_updated_a_million_times_leaves_a_bounded_directory():
    disk = FakeDisk()
    store = JournalStore(PATH, disk=disk, segment_bytes=2**20)
    group = [Change(1, "a", rows=[("s", b"a", b"%d" % n)]) for n in range(1000)]
    for _ in range(1000):
        store.commit(group, 0)
        store.tidy()
    assert store.get([("s", b"a")]) == [b"999"]
    assert size_of(disk) < 14 * 2**20


def test_openings_of_one_commit_each_leave_a_bounded_directory():
    disk, state = FakeDisk(), b"1" * 4000
    for n in range(1, 301):
        store = JournalStore(PATH, disk=disk, segment_bytes=2**15, tail_limit=40)
        store.commit([step(n, 10), Change(1, "b", rows=[("s", b"state", state)])], 0)
        store.tidy()
        store.close()
    assert size_of(disk) < 25 * 2**15
    holds_whole_steps(JournalStore(PATH, disk=disk), 300)


def test_receipts_made_after_the_clock_went_back_outlive_the_sweep_before_it():
    store = small_store(disk := FakeDisk())
    store.commit(receipts(range(100), 10), 0)
    store.expire(1000, 1)
    for n in range(100, 110):
        store.commit(receipts([n], 10), 1)
        store.expire(2, 1)
    disk.restart()
    assert list(all_receipts(small_store(disk))) == [(1, "a", b"%d" % n) for n in range(100, 110)]


def test_receipts_are_found_when_their_page_numbers_outgrow_an_entry(monkeypatch):
    monkeypatch.setattr(locator, "_CYCLE", 32)
    monkeypatch.setattr(receipt_pages, "_PAGE_RECEIPTS", 10)
    store = JournalStore(PATH, disk=(disk := FakeDisk()), segment_bytes=2**16, tail_limit=30)
    for first in range(0, 2000, 10):
        store.commit(receipts(range(first, first + 10), inf), 0)
        store.tidy()
    disk.restart()
    store = JournalStore(PATH, disk=disk)
    assert all(store.receipts([(1, "a", b"%d" % n) for n in range(2000)], 0))
    store.verify()


def test_every_retry_conflicts_while_the_filter_is_being_built_again():
    store = JournalStore(PATH, disk=(disk := FakeDisk()), segment_bytes=2**20, tail_limit=5000)
    for first in range(0, 21_000, 1000):
        store.commit(receipts(range(first, first + 1000), inf), 0)
        store.tidy()
    disk.restart()
    store = JournalStore(PATH, disk=disk, segment_bytes=2**20)
    for turn in range(30):
        assert store.commit(receipts([21_000 + turn], inf), 0).conflicts == {}
        retries = receipts([*range(turn, 21_000, 200), *range(21_000, 21_001 + turn)], inf)
        conflicts = store.commit(retries, 0).conflicts
        assert list(conflicts.values()) == [it.receipts for it in retries]
        store.tidy()


def test_pruning_what_is_gone_or_is_another_logs_changes_no_count():
    store = small_store(disk := FakeDisk())
    for n in range(1, 41):
        store.commit([Change(1, "a", 0, n, [b"0"], records=[(TOPIC, b"%d" % n)])], 0)
        store.tidy()
    kept = whole_log(store, TOPIC)
    gone, _ = kept.pop(5)
    for _ in range(6):
        store.prune(TOPIC, [gone, gone, gone + 1, 10**6])
        store.tidy()
        disk.restart()
        store = small_store(disk)
        assert (whole_log(store, TOPIC), store.count_log(TOPIC, 0)) == (kept, 39)


def store_of_many_ids(disk, count):
    store = JournalStore(PATH, disk=disk, segment_bytes=2**20, tail_limit=1000)
    for first in range(0, count, 100):
        store.commit([event(f"id-{n}", 1, b"r") for n in range(first, first + 100)], 0)
        store.tidy()
    return store


def sizes_read(monkeypatch, action):
    sizes, read = [], FakeFile.read
    with monkeypatch.context() as patch:
        patch.setattr(FakeFile, "read", lambda *it: sizes.append(it[-1]) or read(*it))
        action()
    return sizes


def test_opening_a_store_ten_times_larger_takes_fewer_than_twice_as_many_reads(monkeypatch):
    def reads_at_opening(count):
        store_of_many_ids(disk := FakeDisk(), count)
        disk.restart()
        return len(sizes_read(monkeypatch, lambda: JournalStore(PATH, disk=disk)))

    assert reads_at_opening(50_500) < 2 * reads_at_opening(5500)


def test_an_event_and_its_receipt_keep_under_fifty_bytes_in_memory(tmp_path):
    def bytes_kept(count):
        tracemalloc.start()
        try:
            with closing(JournalStore(tmp_path / str(count), tail_limit=1000)) as store:
                for first in range(1, count, 100):
                    store.commit([step(n) for n in range(first, first + 100)], 0)
                    store.tidy()
                census = store._contents.receipts.locator.census  # mapped, and so not traced
                mapped = len(census._once.bits) + len(census._twice.bits)
                return tracemalloc.get_traced_memory()[0] + mapped
        finally:
            tracemalloc.stop()

    assert bytes_kept(60_000) - bytes_kept(20_000) < 50 * 40_000


def test_each_event_of_a_change_counts_towards_a_checkpoint():
    store = small_store(FakeDisk())
    store.commit([Change(1, "a", version=32, events=[b"0"] * 32)], 0)
    assert store._contents.needs_checkpoint


def test_a_cold_id_costs_two_small_reads_and_a_new_one_almost_none(monkeypatch):
    store = store_of_many_ids(FakeDisk(), 20_000)

    def load(ids):
        return sizes_read(monkeypatch, lambda: store.streams([(1, id, 0, 9) for id in ids]))

    cold = load([f"id-{n}" for n in range(0, 20_000, 200)])
    assert len(cold) <= 220
    assert max(cold) <= 8192
    assert len(load([f"new-{n}" for n in range(100)])) <= 20


def test_a_damaged_page_is_reported_with_its_file_and_the_other_pages_still_read():
    store = store_of_many_ids(disk := FakeDisk(), 3000)
    store.commit([Change(1, "a", version=1, events=[b'"needle"'])], 0)
    store.compact()
    [(path, data)] = [it for it in disk.contents().items() if b"needle" in it[1]]
    disk.open(path, "write").write(data.index(b"needle"), b"N")
    for read in lambda: whole_stream(store, "a"), lambda: whole_log(store, 1), store.verify:
        with pytest.raises(wow.CorruptStoreError, match=rf"{path.name} is damaged at offset \d+"):
            read()
    assert whole_stream(store, "id-0") == [b"[1]"]


def test_a_merge_that_a_checkpoint_interrupts_leaves_no_copy_of_a_deleted_row(monkeypatch):
    monkeypatch.setattr(upkeep, "_EFFORT_A_SLICE", 1)  # so that each `tidy` takes one step
    monkeypatch.setattr(upkeep, "_MOST_EARNED_A_SLICE", 0)

    def checkpoint(store, space, key, value, steps=60):
        store.commit([Change(1, "a", rows=[(space, key, value)])] * 32, 0)
        for _ in range(steps):
            store.tidy()

    for steps in range(30):
        store = small_store(disk := FakeDisk())
        for key in b"1", b"2", b"3", b"4":
            checkpoint(store, "s", key, b'"needle"' if key == b"1" else b"0")
        checkpoint(store, "s", b"5", b"0", steps)  # and then the five runs are merged
        checkpoint(store, "t", b"1", b"0")
        store.close()
        store = small_store(disk)
        store.commit([Change(1, "a", rows=[("s", b"1", None)])], 0)
        store.compact()
        assert not any(b"needle" in data for data in disk.contents().values())


def test_a_commit_that_meets_damage_halfway_is_not_read_in_part():
    store = small_store(disk := FakeDisk())
    store.commit([Change(1, "b", records=[(TOPIC, b'"needle"')])], 0)
    store.compact()
    [(path, data)] = [it for it in disk.contents().items() if b"needle" in it[1]]
    disk.open(path, "write").write(data.index(b"needle"), b"N")
    with pytest.raises(wow.OutcomeUnknown, match="is damaged"):
        store.commit([step(1), Change(1, "b", erases=[TOPIC])], 0)
    # Otherwise the event would show, and its receipt would not.
    for read in lambda: whole_stream(store, "a"), lambda: all_receipts(store):
        with pytest.raises(wow.CorruptStoreError, match="is damaged"):
            read()
    with pytest.raises(wow.CorruptStoreError, match="Nothing was stored"):
        store.commit([step(2)], 0)


def test_large_receipts_are_scanned_in_bounded_pages():
    store = JournalStore(PATH, disk=FakeDisk())
    receipt = Receipt(b"1" * (PAGE_BYTES // 2), inf)
    stored = {(1, "a", b"%d" % n): receipt for n in range(5)}
    store.commit([Change(1, "a", receipts={key[2]: receipt}) for key in stored], 0)
    assert len(store.scan_receipts(b"", 100)[0]) == 2
    assert all_receipts(store) == stored
