"""The store through faults, checkpoints and sweeps, on a fake disk."""

from contextlib import suppress
from itertools import count
from math import inf
from pathlib import Path

import pytest

import wow
from wow._stores.journal import JournalStore
from wow._stores.protocol import Change, Receipt
from wow_testing.disk import Crash, FakeDisk, FakeFile
from wow_testing.store_contract import all_receipts, whole_stream

PATH = Path("/journal")


def small_store(disk):
    return JournalStore(PATH, disk=disk, segment_bytes=2048, tail_limit=4)


def step(n, size=150):
    body = b"%*d" % (size, n)
    return Change(1, "a", 0, n, [body], b"%d" % n, Receipt(b"1", 9), [("s", b"k", body)])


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
def test_a_fault_at_any_file_operation_loses_nothing_acknowledged(fault, power_loss):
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
    return [Change(1, "a", request=b"%d" % n, receipt=Receipt(b"1", expires)) for n in numbers]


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
    assert store.commit(receipts([-1], 0), 600).conflicts == {0: Receipt(b"1", inf)}


def test_a_row_updated_a_million_times_leaves_a_bounded_directory():
    disk = FakeDisk()
    store = JournalStore(PATH, disk=disk, segment_bytes=2**20)
    group = [Change(1, "a", rows=[("s", b"a", b"%d" % n)]) for n in range(1000)]
    for _ in range(1000):
        store.commit(group, 0)
        store.tidy()
    assert store.get([("s", b"a")]) == [b"999"]
    assert size_of(disk) < 14 * 2**20


def test_opening_a_store_ten_times_larger_takes_fewer_than_twice_as_many_reads(monkeypatch):
    def reads_at_opening(groups):
        store = JournalStore(PATH, disk=(disk := FakeDisk()), segment_bytes=2**20, tail_limit=1000)
        for first in range(1, 100 * groups, 100):
            store.commit([step(n, 20) for n in range(first, first + 100)], 0)
            store.tidy()
        disk.restart()
        reads, read = [], FakeFile.read
        with monkeypatch.context() as patch:
            patch.setattr(FakeFile, "read", lambda *it: reads.append(it) or read(*it))
            assert JournalStore(PATH, disk=disk).last_position() == 100 * groups
        return len(reads)

    assert reads_at_opening(505) < 2 * reads_at_opening(55)
