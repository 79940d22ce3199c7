"""What an opening makes of files that a crash, a failing disk or a person has left."""

import fcntl
import os
from contextlib import closing, suppress
from functools import partial
from itertools import count
from pathlib import Path

import pytest

import wow
from wow.journal import BlockingJournal, Options, _format
from wow.journal._disk import RealFile
from wow_testing.disk import Crash, FakeDisk, FakeFile

PATH = Path("/journal")
SMALL = Options(segment_bytes=1024)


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
        path, end = journal.pause().files[-1]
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


def test_another_journals_segment_is_reported_and_kept():
    journal_of(1, disk := FakeDisk())
    BlockingJournal(Path("/other"), SMALL, disk=disk).close()
    disk.rename(Path("/other/000000000001.segment"), PATH / "000000000009.segment")
    before = disk.contents()
    with pytest.raises(wow.CorruptStoreError, match=r"9\.segment.* not the journal's"):
        BlockingJournal(PATH, SMALL, disk=disk)
    assert disk.contents() == before


def test_a_newer_format_is_refused_and_left_untouched(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_format, "FORMAT", _format.FORMAT + 1)
        journal_of(1, disk := FakeDisk())
    before = disk.contents()
    with pytest.raises(wow.StoreError, match="Upgrade wow"):
        BlockingJournal(PATH, SMALL, disk=disk)
    assert disk.contents() == before


@pytest.mark.parametrize("is_a_later_write", [True, False])
def test_a_bad_record_past_the_mark_is_damage_only_if_a_later_write_follows(is_a_later_write):
    journal = BlockingJournal(PATH, SMALL, disk=(disk := FakeDisk()))
    journal.add(1, 0, b"first")
    if is_a_later_write:
        journal.flush()
    journal.add(2, 0, b"second")
    [(path, _)] = journal.pause().files
    disk.open(path, "write").write(disk.contents()[path].index(b"first"), b"F")
    disk.restart()
    if is_a_later_write:
        with pytest.raises(wow.CorruptStoreError, match=r"1\.segment.* offset 48"):
            BlockingJournal(PATH, SMALL, disk=disk)
    else:
        assert BlockingJournal(PATH, SMALL, disk=disk).ids() == []


def crashes_in(action, disk, operation):
    disk.faults[disk.operations + operation] = "crash"
    with suppress(Crash):
        action()
    disk.faults.clear()
    return disk.has_crashed


@pytest.mark.parametrize("seed", range(8))
def test_a_kill_in_a_compaction_and_then_a_power_loss_in_the_recovery_lose_nothing(seed):
    for kill in count():
        for power_loss in count():
            journal_of(1, disk := FakeDisk(100 * seed + power_loss))
            opening = partial(BlockingJournal, PATH, SMALL, disk=disk)
            if not crashes_in(opening().compact, disk, kill):
                return
            disk.restart(power_loss=False)
            was_cut_short = crashes_in(opening, disk, power_loss)
            disk.restart()
            assert [record.body for record in opening().load()] == [b"x"]
            if not was_cut_short:
                break


@pytest.mark.parametrize("fault", ["crash", "error"])
@pytest.mark.parametrize("seed", range(6))
def test_a_torn_write_stays_cut_off_whatever_befalls_the_recovery(fault, seed):
    for operation in count():
        journal = BlockingJournal(PATH, SMALL, disk=(disk := FakeDisk(seed)))
        journal.add(1, 0, b"kept")
        journal.flush()
        journal.add(2, 0, b"torn")
        journal.delete(1)  # This record is whole, and starts where the next add will end.
        [(path, _)] = journal.pause().files
        disk.open(path, "write").write(disk.contents()[path].index(b"torn"), b"T")
        disk.restart()
        disk.faults[disk.operations + operation] = fault
        with suppress(Crash, wow.StoreError):
            BlockingJournal(PATH, SMALL, disk=disk)
        if disk.faults:
            break
        disk.restart(power_loss=False)
        with closing(BlockingJournal(PATH, SMALL, disk=disk)) as journal:
            journal.add(3, 0, b"next")
        disk.restart()
        assert BlockingJournal(PATH, SMALL, disk=disk).ids() == [1, 3]


def test_a_real_file_syncs_every_write(tmp_path):
    with closing(RealFile(tmp_path / "file", "create")) as file:
        assert fcntl.fcntl(file._descriptor, fcntl.F_GETFL) & os.O_DSYNC
