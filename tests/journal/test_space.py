"""When files are filled, reclaimed, reused and compacted, and what must not change by it."""

import os
from contextlib import closing
from pathlib import Path

import pytest

import wow
from wow.journal import BlockingJournal, Options, _summary
from wow_testing.disk import FakeDisk

PATH = Path("/journal")
LARGE = b"x" * 900  # so that it has a segment to itself


@pytest.fixture
def disk():
    return FakeDisk()


@pytest.fixture
def opened(disk):
    def open(**options):
        disk.restart()
        return BlockingJournal(PATH, Options(segment_bytes=1024, **options), disk=disk)

    return open


@pytest.fixture
def no_summary(monkeypatch):
    """As with very many records, an opening replays the segments that are left."""
    monkeypatch.setattr(_summary, "_MAX_ENTRIES", -1)


def settle(journal):
    journal.flush()
    assert not all(journal.maintain() for _ in range(1000))
    return journal.statistics()


def seal_and_settle(journal):
    journal.new_segment()
    return settle(journal)


def test_a_delete_outlasts_the_segment_of_what_it_deleted(opened, no_summary):
    journal = opened()
    journal.add(1, 0, b"stays")
    journal.add(2, 0, b"goes")
    journal.new_segment()
    journal.delete(2)
    seal_and_settle(journal)
    assert opened().ids() == [1]


def test_a_commit_outlasts_the_segments_of_its_transaction(opened, no_summary):
    journal = opened()
    journal.add(1, 0, b"x", transaction := journal.begin())
    journal.new_segment()
    journal.commit(transaction)
    seal_and_settle(journal)
    assert opened().ids() == [1]


def test_a_delete_during_a_compaction_outlasts_the_copy_of_what_it_deleted(opened, no_summary):
    journal = opened()
    journal.add(1, 0, b"stays")
    journal.add(2, 0, b"goes")
    next(journal.compacting())
    journal.delete(2)
    assert seal_and_settle(journal).compactions == 1
    assert opened().ids() == [1]


def test_a_delete_that_commits_as_it_is_copied_outlasts_what_it_deleted(opened, no_summary):
    journal = opened()
    journal.add(1, 0, b"stays")
    journal.add(2, 0, b"x" * 880)  # The copy of the delete will not fit beside these.
    journal.delete(2, transaction := journal.begin())
    next(journal.compacting())
    journal.commit(transaction)
    assert seal_and_settle(journal).compactions == 1
    assert opened().ids() == [1]


def test_an_id_that_a_transaction_adds_or_deletes_is_its_own_until_it_is_decided(opened):
    journal = opened()
    journal.add(1, 0, b"old")
    journal.delete(1, transaction := journal.begin())
    journal.add(2, 0, b"new", transaction)
    journal.prepare(transaction)
    journal.compact()
    journal = opened()
    for other in 0, journal.begin():
        with pytest.raises(ValueError, match=f"transaction {transaction} has .* record 1"):
            journal.delete(1, other)
        with pytest.raises(ValueError, match=f"transaction {transaction} has .* record 2"):
            journal.add(2, 0, b"rival", other)
    journal.rollback(transaction)
    journal.delete(1)
    journal.add(2, 0, b"rival")
    assert [record.body for record in journal.load()] == [b"rival"]


@pytest.mark.parametrize("is_sealed", [True, False])
def test_an_update_replaces_by_the_options_under_which_it_was_written(opened, is_sealed):
    def update_and_reopen(*bodies, **options):
        journal = opened(**options)
        for body in bodies:
            journal.update(1, 1, body)
        journal.new_segment() if is_sealed else journal.flush()
        return [record.body for record in opened().read(1)[1:]]

    with closing(opened()) as journal:
        journal.add(1, 0, b"")
    assert update_and_reopen(b"a", b"b") == [b"a", b"b"]
    assert update_and_reopen(b"c", b"d", replaceable=frozenset({1})) == [b"d"]
    assert update_and_reopen(b"e") == [b"d", b"e"]


@pytest.mark.parametrize(
    ("files", "tenths_live", "options", "compactions"),
    [
        (11, 2, {}, 1),
        (10, 2, {}, 0),
        (11, 4, {}, 0),
        (11, 4, {"compact_percentage": 50}, 1),
        (4, 2, {"compact_min_files": 3}, 1),
        (11, 2, {"compact_min_files": 0}, 0),
    ],
)
def test_compaction_starts_past_so_many_files_and_under_such_a_share(
    opened, files, tenths_live, options, compactions
):
    journal = opened(**options)
    live_bytes = 97 * tenths_live  # of the 970 in a file, where a record's header takes 38
    for id in range(1, files):
        journal.add(id, 0, bytes(live_bytes - 38))
        journal.add(0, 0, bytes(970 - live_bytes - 2 * 38))
        journal.delete(0)
        journal.new_segment()
    statistics = settle(journal)
    assert (statistics.compactions, statistics.live_bytes) == (compactions, id * live_bytes)


@pytest.mark.parametrize("options", [{}, {"compact_min_files": 1, "compact_percentage": 90}])
def test_files_that_were_sealed_almost_empty_are_compacted_once(opened, options):
    journal = opened(**options)
    for id in range(20):
        journal.add(id, 0, b"")
        journal.new_segment()
    statistics = settle(journal)
    assert (statistics.compactions, statistics.files, statistics.records) == (1, 2, 20)


def test_replaced_updates_are_compacted_away_unasked(opened):
    journal = opened(replaceable=frozenset({1}))
    journal.add(1, 0, b"first")
    for n in range(500):
        journal.update(1, 1, b"%d" % n)
        journal.maintain()
    assert [record.body for record in journal.load()] == [b"first", b"499"]
    assert journal.statistics().compactions > 0
    assert journal.statistics().files <= 4


def test_openings_that_are_too_short_for_a_compaction_leave_a_bounded_directory(opened):
    for id in range(1, 101):
        with closing(opened()) as journal:
            journal.add(id, 0, b"")
            journal.add(0, 0, LARGE[:800])
            journal.delete(0)
            journal.maintain()
            assert journal.statistics().files <= 35
    assert opened().ids() == list(range(1, 101))


def test_a_paused_journal_refuses_to_compact(opened):
    journal = opened()
    journal.pause()
    with pytest.raises(wow.StoreError, match="paused"):
        journal.compact()
    journal.resume()
    journal.compact()
    assert journal.statistics().compactions == 1


@pytest.mark.parametrize("min_files", [1, 4])
def test_upkeep_fills_the_segment_and_the_spare_files_in_advance(opened, disk, min_files):
    journal, written = opened(min_files=min_files), set()
    disk.on_operation = lambda name, path: written.add(path) if name == "write" else None
    assert settle(journal).spare_files == min_files - 1
    files = {path: len(data) for path, data in disk.contents().items() if path.suffix}
    assert files == dict.fromkeys(written, 1024)


@pytest.mark.parametrize("pool_size", [0, 3])
def test_reclaimed_files_are_pooled_up_to_a_limit(opened, disk, pool_size):
    journal = opened(min_files=1, pool_size=pool_size)
    for id in range(6):
        journal.add(id, 0, LARGE)
        journal.delete(id)
    statistics = seal_and_settle(journal)
    assert (statistics.reclaimed_files, statistics.spare_files) == (6, pool_size)
    assert len([path for path in disk.contents() if path.suffix]) == 1 + pool_size


def test_a_pooled_file_is_wiped_and_reused_under_a_new_id(tmp_path):
    with closing(BlockingJournal(tmp_path, Options(segment_bytes=1024))) as journal:
        journal.add(1, 0, b"secret")
        journal.delete(1)
        with (tmp_path / "000000000001.segment").open("rb") as first:
            journal.new_segment()
            settle(journal)
            journal.new_segment()
            last, _ = journal.pause().files[-1]
            assert last.name > "000000000002.segment"
            assert os.path.samestat(os.fstat(first.fileno()), last.stat())
            assert b"secret" not in first.read()


def test_open_files_are_bounded(tmp_path):
    with closing(BlockingJournal(tmp_path, Options(segment_bytes=1024))) as journal:
        before = len(os.listdir("/dev/fd"))
        for id in range(140):
            journal.add(id, 0, LARGE)
        assert [record.body for record in journal.load()] == [LARGE] * 140
        assert len(os.listdir("/dev/fd")) - before <= 128
