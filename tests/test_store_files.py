"""The SQLite store's files: locks, strangers, readers, crashes, full disks and damage."""

import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from itertools import count, islice, product
from pathlib import Path

import pytest
import sqlite_utils

from wow._errors import CorruptStoreError, StoreError, StoreLockedError
from wow._stores.protocol import Change, Commit
from wow._stores.sqlite import SQLiteStore
from wow._stores.sqlite.request_index import request_hashes
from wow_testing.store_contract import PROGRAM, all_receipts, event, whole_log, whole_stream

PRELUDE = """
import os, sys, pathlib, wow._errors as errors
from wow._stores.sqlite import SQLiteStore
from wow._stores.protocol import Change
path = pathlib.Path(sys.argv[1])
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a store?#%.db"


def opened(path, **options):
    return closing(SQLiteStore(path, **options))


def fill(store, first=1, last=30):
    for n in range(first, last + 1):
        row = Change(PROGRAM, "a", rows=[("s", b"key %d" % n, b"%d" % n)])
        store.commit([event("a", n, b"%d" % n), event("b", n), row], 0)
        store.tidy()


def files(path):
    return {each.name: each.is_file() and each.read_bytes() for each in path.parent.iterdir()}


def edit(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(statement)


def in_another_process(path, code):
    command = [sys.executable, "-c", PRELUDE + code, path]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def crash_after_filling(path):
    code = """
store = SQLiteStore(path)
for n in range(1, 6):
    store.commit([Change(1, "a", version=n, events=[b"[%d]" % n])], 0)
store.tidy()
os._exit(0)
"""
    in_another_process(path, code)


def test_a_second_opener_is_locked_out_by_any_name(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    Path("link").symlink_to(path)
    with opened(path):
        for name in path, Path(path.name), Path("link"):
            with pytest.raises(StoreLockedError, match="another runtime"):
                SQLiteStore(name)
        code = "try: SQLiteStore(path)\nexcept errors.StoreLockedError: print('locked')"
        assert in_another_process(path, code) == "locked"
    SQLiteStore(path).close()


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        Path.mkdir,
        lambda path: path.write_text("x"),
        lambda path: path.write_text("dear diary\n" * 1000),
        lambda path: edit(path, "CREATE TABLE mine (x)"),
        lambda path: edit(path, "PRAGMA journal_mode = WAL; CREATE TABLE mine (x)"),
    ],
)
def test_what_is_not_a_store_is_refused_untouched(path, make, read_only):
    make(path)
    before = files(path)
    with pytest.raises(StoreError, match="not a wow store"):
        SQLiteStore(path, read_only=read_only)
    assert files(path) == before


def test_a_newer_format_is_refused_untouched(path):
    SQLiteStore(path).close()
    edit(path, "PRAGMA user_version = 2")
    before = files(path)
    with pytest.raises(StoreError, match="newer format 2"):
        SQLiteStore(path)
    assert files(path) == before


def test_a_missing_directory_is_named(path):
    with pytest.raises(StoreError, match="nowhere does not exist"):
        SQLiteStore(path.parent / "nowhere" / "store.db")


def test_reading_a_stopped_store_changes_no_file(path):
    with pytest.raises(StoreError, match="no store here"):
        SQLiteStore(path, read_only=True)
    with opened(path) as store:
        fill(store)
    before = files(path)
    with opened(path, read_only=True) as reader:
        assert len(whole_stream(reader, "a")) == 30
        reader.verify()
        with pytest.raises(StoreError, match="read-only"):
            reader.commit([event("a", 31)], 0)
    assert files(path) == before


def test_another_process_reads_a_running_store(path):
    with opened(path, tail_limit=8) as store:
        fill(store)
        code = "print(SQLiteStore(path, read_only=True).streams([(1, 'a', 0, 1)])[0].length)"
        assert in_another_process(path, code) == "30"


def test_other_tools_see_events_as_plain_rows(path):
    data = '{"$type":"Deposited","cents":5}'
    body = f'["a-1",1,12.5,0,{data},"r-1","teller",null,null]'.encode()
    catalog = [("programs", b"account", b'{"number":1}'), ("programs", b"other", b'{"number":2}')]
    with opened(path) as store, closing(sqlite_utils.Database(path)) as tool:
        change = Change(1, "a-1", version=1, events=[body], rows=catalog, records=[(3, b"0")])
        store.commit([change], 0)
        assert list(tool["events"].rows) == [
            {
                "position": 1,
                "program": "account",
                "id": "a-1",
                "version": 1,
                "at": 12.5,
                "type": "Deposited",
                "data": data,
                "request_id": "r-1",
                "sender": "teller",
            }
        ]


def test_the_wal_stays_bounded_beside_a_reader(path):
    big = b"1" * 100_000
    with opened(path) as store, opened(path, read_only=True) as reader:
        for n in range(1, 301):
            store.commit([Change(PROGRAM, "a", rows=[("s", b"%d" % n, big)])], 0)
            store.tidy()
            assert reader.get([("s", b"%d" % n)]) == [big]
        assert Path(f"{path}-wal").stat().st_size < 8_000_000


@pytest.mark.parametrize("tail_limit", [1, 1000])
@pytest.mark.parametrize("sizes", [[2], [1, 1]])
def test_two_requests_with_one_hash_keep_their_own_receipts(path, sizes, tail_limit):
    twins = b"12723626", b"30381332"
    assert len(set(request_hashes((PROGRAM, "a", each) for each in twins))) == 1
    changes = [event("a", n, each, expires=n) for n, each in enumerate(twins, 1)]
    remaining = iter(changes)
    for size in sizes:
        with opened(path, tail_limit=tail_limit) as store:
            assert store.commit(list(islice(remaining, size)), 0).conflicts == {}
            store.tidy()
    with opened(path) as store:
        for change in changes:
            assert store.commit([change], 0).conflicts == {0: change.receipts}
        store.verify()


def test_a_reader_lists_the_spaces_whenever_the_runtime_commits(path):
    with opened(path) as store, opened(path, read_only=True) as reader:
        names = map(str, count())
        reader._database.connection.set_trace_callback(
            lambda _: store.commit([Change(0, "", rows=[(next(names), b"", b"0")])], 0)
        )
        assert set(reader.spaces()) <= set(store.spaces()) != set()


def test_a_store_whose_receipts_expire_stops_growing(path):
    sizes = []
    with opened(path, tail_limit=50) as store:
        for now in range(240):
            changes = [event("a", 0, b"%d %d" % (now, n), now + 5) for n in range(100)]
            for change in changes:
                change.events = []
            store.commit(changes, now)
            while store.expire(now, 1000):
                pass
            if now in (79, 239):
                store.compact()
                sizes.append(path.stat().st_size)
    assert sizes[1] < 1.25 * sizes[0]


def test_a_group_longer_than_sqlite_takes_in_one_value_is_stored_whole(path):
    changes = [event("a", n, b"%d" % n) for n in range(1, 31)]
    for change in changes:
        change.events = [b"%d" % change.version * 5000]
    with opened(path) as store:
        store._database.connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 100_000)
        assert store.commit(changes, 0) == Commit({}, 30)
    with opened(path) as store:
        assert whole_stream(store, "a") == [change.events[0] for change in changes]
        assert store.commit(changes[7:8], 0).conflicts == {0: changes[7].receipts}
        store.verify()


def test_a_full_disk_stores_nothing_and_loses_nothing(path):
    with opened(path) as store:
        fill(store)
        store._database.execute("PRAGMA max_page_count = 1")  # no more than it has
        with pytest.raises(StoreError, match=r"full\. Nothing was stored"):
            store.commit([Change(PROGRAM, "a", version=31, events=[b"1" * 100_000])], 0)
        for write in store.tidy, store.compact, lambda: store.commit([event("a", 31)], 0):
            with pytest.raises(StoreError, match="earlier write failed"):
                write()
        assert len(whole_stream(store, "a")) == 30
    with opened(path) as store:
        fill(store, 31, 32)
        store.verify()


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_a_write_that_the_system_refuses_is_in_doubt_and_loses_nothing(path):
    code = """
import itertools, resource
store = SQLiteStore(path)
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
try:
    for n in itertools.count(1):
        store.commit([Change(1, "a", version=n, events=[b"1" * 3000])], 0)
except errors.OutcomeUnknown:
    print(n - 1)
store.close()
"""
    answered = int(in_another_process(path, code))
    with opened(path) as store:
        assert len(whole_stream(store, "a")) - answered in (0, 1)


def test_a_crash_loses_nothing(path, caplog):
    crash_after_filling(path)
    for read_only in True, False:
        with opened(path, read_only=read_only) as store:
            assert len(whole_stream(store, "a")) == 5
    assert not caplog.records


@pytest.mark.parametrize(
    "spoil",
    [
        Path.unlink,
        lambda wal: wal.write_bytes(wal.read_bytes()[:-100]),
        lambda wal: wal.write_bytes(wal.read_bytes().replace(b"[3]", b"[8]")),
    ],
)
def test_a_damaged_wal_is_reported_until_the_loss_is_accepted(path, spoil):
    crash_after_filling(path)
    spoil(Path(f"{path}-wal"))
    evidence = files(path).get(f"{path.name}-wal")
    for read_only in True, False, False:
        with pytest.raises(CorruptStoreError, match="has lost data"):
            SQLiteStore(path, read_only=read_only)
    assert files(path).get(f"{path.name}-wal") == evidence
    Path(f"{path}-mark").unlink()
    with opened(path) as store:
        assert len(whole_stream(store, "a")) < 5


@pytest.mark.parametrize("kept", [0, 1, 50, 4096, -4096, -1])
def test_a_file_cut_short_is_reported(path, kept):
    with opened(path) as store:
        fill(store)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CorruptStoreError):
        SQLiteStore(path)


def test_deleting_the_file_starts_afresh_even_after_a_crash(path, caplog):
    crash_after_filling(path)
    path.unlink()
    for _ in range(2):
        with opened(path) as store:
            assert store.last_position() == 0
    assert caplog.text.count("was deleted") == 1


def test_the_file_of_a_closed_store_can_be_copied_alone_even_over_another_store(path):
    other = path.with_name("other.db")
    for each, last in (path, 3), (other, 9):
        with opened(each) as store:
            fill(store, last=last)
    for copy in other, path.with_name("new.db"):
        shutil.copy(path, copy)
        with opened(copy) as store:
            assert len(whole_stream(store, "a")) == 3


def test_a_backup_is_restored_by_copying_it_over_the_store(path):
    backup = path.with_name("backup.db")
    with opened(path) as store:
        fill(store, last=3)
        store.backup(backup)
    for _ in range(2):
        with opened(path) as store:
            fill(store, 4, 9)
        shutil.copy(backup, path)
        with opened(path) as store:
            assert len(whole_stream(store, "a")) == 3


def test_a_backup_is_not_mixed_with_the_wal_of_the_store_it_replaces(path):
    backup = path.with_name("backup.db")
    with opened(None) as store:
        store.backup(backup)
    crash_after_filling(path)
    shutil.copy(backup, path)
    with pytest.raises(StoreError, match="from the store it replaced"):
        SQLiteStore(path)


@pytest.mark.parametrize("tail_limit", [4, 1000])
@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE records SET body = '[9]' WHERE position = 7",
        "UPDATE records SET body = NULL WHERE position = 7",
        "UPDATE records SET head = json_set(head, '$[1]', 'b') WHERE position = 7",
        "UPDATE records SET head = json_set(head, '$[2]', 9) WHERE position = 7",
        "UPDATE records SET head = json_set(head, '$[0]', 2) WHERE position = 7",
        "DELETE FROM records WHERE position = 7",
    ],
)
def test_an_edited_event_is_reported_with_its_file_and_place(path, statement, tail_limit):
    with opened(path, tail_limit=tail_limit) as store:
        fill(store)
    edit(path, statement)
    for read in lambda s: whole_stream(s, "a"), lambda s: whole_log(s, 1), SQLiteStore.verify:
        with (
            pytest.raises(CorruptStoreError, match=r"position.*\b7\b") as caught,
            opened(path) as s,
        ):
            read(s)
        assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE rows SET value = '0' WHERE rowid = 3",
        "UPDATE rows SET key = x'00' WHERE rowid = 3",
        "UPDATE commits SET receipts = x'90' WHERE hashes != '[]'",
        "DELETE FROM commits WHERE number = (SELECT min(number) FROM commits)",
        "DELETE FROM requests",
        "DELETE FROM stream_index WHERE id = 'b'",
        "DELETE FROM log_index WHERE last = (SELECT min(last) FROM log_index)",
        "UPDATE progress SET body = replace(body, '\"removed\":0', '\"removed\":1')",
        "DROP TABLE rows",
    ],
)
def test_verify_finds_other_edits(path, statement):
    with opened(path, tail_limit=4) as store:
        fill(store)
    edit(path, statement)
    with pytest.raises(CorruptStoreError), opened(path) as store:
        store.verify()


def test_no_other_connection_can_delete_a_row(path):
    with opened(path) as store:
        fill(store)
    for statement in "DELETE FROM rows", "DELETE FROM rows WHERE rowid = 3":
        with pytest.raises(sqlite3.OperationalError, match="only_wow_may_delete_rows"):
            edit(path, statement)
    edit(path, "DROP TRIGGER row_guard; DELETE FROM rows WHERE rowid = 3")
    with pytest.raises(CorruptStoreError, match="row_guard"):
        SQLiteStore(path)


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM requests",
        "UPDATE requests SET hash = hash + 1",
        "UPDATE requests SET number = number + 1",
    ],
)
def test_a_retry_is_not_applied_again_past_a_damaged_request_index(path, statement):
    with opened(path, tail_limit=1) as store:
        fill(store, last=40)
    edit(path, f"{statement} WHERE hash = (SELECT min(hash) FROM requests)")
    with opened(path) as store:
        with pytest.raises(CorruptStoreError, match="request index"):
            store.commit([event("a", 41, b"%d" % n) for n in range(1, 41)], 0)
        with pytest.raises(CorruptStoreError, match="earlier write failed"):
            store.commit([event("b", 41)], 0)
        assert len(whole_stream(store, "a")) == 40


def test_a_wal_that_was_copied_into_the_file_is_not_laid_over_it_again(path):
    code = """
store = SQLiteStore(path)
for n in range(1, 9):  # the first checkpoint follows the last
    rows = [("s", b"k", b"%d" % n)]
    store.commit([Change(1, "a", version=n, events=[b"[%d]" % n], rows=rows)], 0)
    store.tidy()
os._exit(0)
"""
    in_another_process(path, code)
    wal = Path(f"{path}-wal")
    wal.write_bytes(wal.read_bytes().replace(b"[5]", b"[0]"))
    with opened(path) as store:
        assert (len(whole_stream(store, "a")), store.get([("s", b"k")])) == (8, [b"8"])


def test_damage_past_the_mark_is_cut_with_a_warning(path, caplog):
    crash_after_filling(path)
    Path(f"{path}-mark").unlink()
    wal = Path(f"{path}-wal")
    wal.write_bytes(wal.read_bytes().replace(b"[5]", b"[0]"))
    for _ in range(2):
        with opened(path) as store:
            assert len(whole_stream(store, "a")) == 4
    assert caplog.text.count("torn or damaged write") == 1


@pytest.mark.parametrize("tree", ["stream_index", "stream_witness"])
def test_an_index_that_hides_the_end_of_a_stream_is_noticed_from_any_version(path, tree):
    with opened(path, tail_limit=1) as store:
        store.commit([event("a", n) for n in range(1, 301)], 0)
        store.tidy()
        store.tidy()
    with closing(sqlite3.connect(path)) as connection:
        [(page,)] = connection.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", [tree])
    content = bytearray(path.read_bytes())
    content[(page - 1) * 4096 + 4] -= 1  # the page's count of entries
    path.write_bytes(content)
    with opened(path) as store:
        for after, limit in product(range(0, 500, 20), [0, 1, 80, 1000]):
            with pytest.raises(CorruptStoreError, match="'a' in log"):
                store.streams([(PROGRAM, "a", after, limit)])


def test_a_changed_byte_is_reported_or_changes_nothing(path):
    reads = [
        lambda store: [whole_stream(store, id) for id in "ab"],
        lambda store: whole_log(store, PROGRAM),
        lambda store: store.get([("s", b"key %d" % n) for n in range(32)]),
        lambda store: store.scan("s", b"key 2", b"key 5", 100),
        lambda store: store.receipts([(PROGRAM, "a", b"%d" % n) for n in range(32)], 0),
        lambda store: (store.stream_ids(PROGRAM, "", 9), store.count_log(PROGRAM, 3)),
        all_receipts,
    ]
    with opened(path, tail_limit=16) as store:
        fill(store)
        expected = [read(store) for read in reads]
    content = path.read_bytes()
    chance = random.Random(0)
    reported = 0
    used = chance.sample([at for at, byte in enumerate(content) if byte], 400)
    flips = [(at, 1 << chance.randrange(8)) for at in used]
    # A page's count of entries, made smaller, hides entries and breaks no checksum.
    counts = range(4096 + 4, len(content), 4096)
    flips += [(at, content[at] ^ content[at] - 1) for at in counts if content[at]]
    for offset, bits in flips:
        changed = bytearray(content)
        changed[offset] ^= bits
        path.write_bytes(changed)
        try:
            with opened(path, read_only=True) as store:
                for read, result in zip(reads, expected, strict=True):
                    assert read(store) == result, offset
        except CorruptStoreError:
            reported += 1
    assert reported > 200


@pytest.mark.parametrize("copy", range(3))  # the table's, and that of each index
@pytest.mark.parametrize("value", [None, b"2"])
def test_a_row_that_a_write_missed_for_a_damaged_key_is_not_read(tmp_path, copy, value):
    path, key = tmp_path / "store.db", b"needle-5"
    store = SQLiteStore(path)
    store.commit([Change(1, "a", rows=[("s", key, b"1")])], 0)
    store.close()
    content = path.read_bytes()
    offset = [at for at in range(len(content)) if content.startswith(key, at)][copy]
    path.write_bytes(content[:offset] + b"needle-4" + content[offset + len(key) :])
    with closing(SQLiteStore(path)) as store, suppress(CorruptStoreError):
        store.commit([Change(1, "a", rows=[("s", key, value)])], 0)
        assert store.scan("s", b"", None, 9) == ([(key, value)] if value else [])
