from functools import partial
from itertools import count
from pathlib import Path

import pytest
import trio

import wow
from wow.journal import BlockingJournal, Record, open_journal
from wow_testing.disk import FakeDisk


@pytest.fixture
def disk():
    return FakeDisk()


@pytest.fixture
def opened(disk):
    return partial(open_journal, Path("/journal"), disk=disk, segment_bytes=1024)


async def bodies(journal):
    return [record.body async for record in journal.load()]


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


async def test_a_prepared_transaction_waits_through_a_reopening_and_an_unfinished_one_does_not(
    opened, autojump_clock
):
    async with opened() as journal:
        prepared, unfinished = await journal.begin(), await journal.begin()
        for id in range(3):  # across segments
            await prepared.add(id, 5, b"%600d" % id)
        await prepared.prepare(b"vote")
        await unfinished.add(9, 0, b"never")
    async with opened() as journal:
        [found], [incomplete] = journal.prepared, journal.incomplete
        assert (found.extra, len(found.records)) == (b"vote", 3)
        assert incomplete.records == [Record("add", 9, 0, None)]
        assert await bodies(journal) == []
        await journal.transaction(found.number).commit()
    async with opened() as journal:
        assert journal.prepared == journal.incomplete == []
        loaded = [record async for record in journal.load(bodies=False)]
        assert loaded == [Record("add", id, 5, None) for id in range(3)]


async def test_bad_calls_are_refused_and_the_journal_goes_on(opened, autojump_clock):
    async with opened() as journal:
        await journal.add(1, 0, b"x" * journal.max_body_bytes)
        for error, call in [
            (ValueError, partial(journal.add, 1, 0, b"again")),
            (ValueError, partial(journal.add, 2, 0, b"x" * (journal.max_body_bytes + 1))),
            (ValueError, partial(journal.add, 2**64, 0, b"")),
            (ValueError, partial(journal.add, 2, 256, b"")),
            (TypeError, partial(journal.add, 2, 0, "text")),
            (KeyError, partial(journal.update, 2, 0, b"")),
            (KeyError, partial(journal.delete, 2)),
            (ValueError, journal.transaction(7).commit),
        ]:
            with pytest.raises(error):
                await call()
        assert not await journal.try_update(2, 0, b"")
        assert await journal.try_update(1, 0, b"y")
        assert len(await journal.read(1)) == 2
    with pytest.raises(wow.ClosedError):
        await journal.flush()
    with pytest.raises(wow.StoreError, match="user version"):
        async with opened(user_version=3):
            pass


async def test_a_cancelled_call_appends_nothing(opened, autojump_clock):
    async with opened() as journal:
        with trio.move_on_after(0) as scope:
            await journal.add(1, 0, b"x")
        assert scope.cancelled_caught
        assert await bodies(journal) == []


async def test_an_unsynced_append_is_synced_once_the_journal_is_idle(opened, autojump_clock):
    async with opened() as journal:
        await trio.sleep(5)  # until the spare files are filled
        await journal.add(1, 0, b"x", sync=False)
        assert (await journal.statistics()).syncs == 0
        await trio.sleep(2)
        assert (await journal.statistics()).syncs == 1


async def test_a_failed_sync_stops_the_journal_and_tells_its_owner(opened, disk, autojump_clock):
    with pytest.raises(wow.StoreError, match="Input/output error"):
        async with opened() as journal:
            await journal.add(1, 0, b"kept")
            await trio.sleep(5)
            disk.faults[disk.operations + 1] = "error"
            with pytest.raises(wow.OutcomeUnknown):
                await journal.add(2, 0, b"in doubt")
            assert "reopen" in str(await journal.wait_failed())
            with pytest.raises(wow.StoreError, match="nothing was written"):
                await journal.add(3, 0, b"refused")
    disk.restart()
    async with opened() as journal:
        assert await bodies(journal) in ([b"kept"], [b"kept", b"in doubt"])


async def test_dead_segments_are_reclaimed_but_not_while_paused(opened, disk, autojump_clock):
    async with opened() as journal:
        await journal.add(1, 0, b"x")
        await journal.new_segment()
        async with journal.paused() as snapshot:
            await journal.delete(1)
            await trio.sleep(5)
            assert all(disk.exists(path) for path, _ in snapshot.files)
        await trio.sleep(5)
        assert not disk.exists(snapshot.files[0][0])
        assert (await journal.statistics()).reclaimed_files == 1


async def test_a_task_that_has_paused_the_journal_is_told_why_it_cannot_compact(
    opened, autojump_clock
):
    async with opened() as journal, journal.paused():
        for call in journal.compact, journal.verify:
            with pytest.raises(RuntimeError, match="has paused the journal"):
                await call()


@pytest.mark.parametrize("sync", [True, False])
async def test_each_call_syncs_unless_it_is_told_not_to(opened, autojump_clock, sync):
    async with opened() as journal:
        first, second = await journal.begin(), await journal.begin()
        calls = [
            partial(journal.add, 1, 0, b"x"),
            partial(journal.add, 2, 0, b"x"),
            partial(journal.update, 1, 0, b"y"),
            partial(journal.try_update, 1, 0, b"z"),
            partial(journal.delete, 1),
            partial(journal.try_delete, 2),
            first.prepare,
            first.commit,
            second.rollback,
        ]
        await trio.sleep(5)  # until the spare files are filled
        for made, call in enumerate(calls, 1):
            await (call() if sync else call(sync=False))
            assert (await journal.statistics()).syncs == (made if sync else 0)
        await journal.flush()
        assert (await journal.statistics()).syncs == (len(calls) if sync else 1)


@pytest.mark.parametrize(
    ("decision", "left"), [("commit", [b"a", b"more", b"c"]), ("rollback", [b"a", b"b"])]
)
async def test_a_transaction_takes_effect_at_its_commit_or_never(
    opened, autojump_clock, decision, left
):
    async with opened() as journal:
        await journal.add(1, 0, b"a")
        await journal.add(2, 0, b"b")
        transaction = await journal.begin()
        await transaction.update(1, 0, b"more")
        await transaction.delete(2)
        await transaction.add(3, 0, b"c")
        assert await bodies(journal) == [b"a", b"b"]
        await getattr(transaction, decision)()
        assert await bodies(journal) == left
    async with opened() as journal:
        assert await bodies(journal) == left


async def test_loading_reads_as_it_goes(opened, autojump_clock):
    async with opened(segment_bytes=2**16) as journal:
        for id in range(600):
            await journal.add(id, 0, b"x", sync=False)
        loaded = []
        async for record in journal.load():
            if not loaded:
                await journal.delete(599)
            loaded.append(record.id)
        assert loaded == list(range(599))


async def test_appends_go_on_while_a_compaction_runs(opened, autojump_clock):
    async with opened(compact_min_files=0) as journal, trio.open_nursery() as nursery:
        for id in range(30):
            await journal.add(id, 0, b"x" * 900)
        await journal.add(30, 0, b"")
        await journal.delete(30)
        await journal.new_segment()
        nursery.start_soon(journal.compact)
        for appended in count():
            await journal.add(100 + appended, 0, b"")
            if (await journal.statistics()).compactions:
                break
        assert appended > 3
        assert len(await bodies(journal)) == 30 + appended + 1


async def test_verify_finds_damage_in_a_record_that_is_not_read(opened, disk, autojump_clock):
    async with opened() as journal:
        await journal.add(1, 0, b"needle")
        await journal.verify()
        [(path, data)] = [it for it in disk.contents().items() if b"needle" in it[1]]
        disk.open(path, "write").write(data.index(b"needle"), b"N")
        with pytest.raises(wow.CorruptStoreError, match=f"{path.name} is damaged at offset 48"):
            await journal.verify()
