"""The tests that every store must pass. Subclass `StoreContract` under a name pytest collects::

class TestMyStore(StoreContract):
    def open(self, location):
        return MyStore(location)
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import inf
from pathlib import Path

import pytest

from wow._errors import StoreError
from wow._stores.protocol import (
    MAX_KEY_BYTES,
    PAGE_BYTES,
    Change,
    Conflicts,
    Receipt,
    RequestKey,
    Store,
)

PROGRAM, OTHER_PROGRAM, TOPIC = 1, 2, 3


def event(id: str, version: int, request: bytes | None = None, expires: float = inf) -> Change:
    """A change that appends the event `[version]`, and answers its request with the same."""
    body = b"[%d]" % version
    change = Change(PROGRAM, id, version=version, events=[body])
    if request is not None:
        change.receipts[request] = Receipt(body, expires)
    return change


def whole_stream(store: Store, id: str, program: int = PROGRAM, limit: int = 1000) -> list[bytes]:
    bodies: list[bytes] = []
    while True:
        [page] = store.streams([(program, id, len(bodies), limit)])
        assert len(page.bodies) <= limit
        bodies += page.bodies
        if not page.bodies:
            assert page.length == len(bodies)
            return bodies


def whole_log(store: Store, log: int, limit: int = 1000) -> list[tuple[int, bytes]]:
    records: list[tuple[int, bytes]] = []
    after = 0
    while (page := store.read_log(log, after, limit)).through != after:
        assert len(page.bodies) <= limit
        records += zip(page.positions, page.bodies, strict=True)
        after = page.through
    return records


def all_receipts(store: Store, limit: int = 1000) -> dict[RequestKey, Receipt]:
    found: list[tuple[RequestKey, Receipt]] = []
    token: bytes | None = b""
    while token is not None:
        page, token = store.scan_receipts(token, limit)
        found += page
    assert len(dict(found)) == len(found)
    return dict(found)


class StoreContract(ABC):
    store: Store
    location: Path

    @abstractmethod
    def open(self, location: Path) -> Store:
        """Open the store that this path stands for. Nothing is there the first time."""

    def reopen(self) -> None:
        self.store.close()
        self.store = self.open(self.location)

    @pytest.fixture(autouse=True)
    def _opened_and_verified(self, tmp_path: Path) -> Iterator[None]:
        self.location = tmp_path / "store"
        self.store = self.open(self.location)
        try:
            yield
            self.store.verify()
        finally:
            self.store.close()

    def commit(self, *changes: Change, now: float = 0) -> Conflicts:
        conflicts = self.store.commit(changes, now).conflicts
        self.store.tidy()
        return dict(conflicts)

    def put(self, space: str, rows: Sequence[tuple[bytes, bytes | None]]) -> None:
        self.commit(Change(PROGRAM, "a", rows=[(space, key, value) for key, value in rows]))

    def test_a_new_store_is_empty(self) -> None:
        store = self.store
        assert store.commit([], 0).position == store.last_position() == 0
        assert store.get([("s", b"k")]) == [None]
        assert store.scan("s", b"", None, 10) == []
        assert store.spaces() == store.stream_ids(PROGRAM, "", 10) == []
        assert (whole_stream(store, "a"), whole_log(store, PROGRAM)) == ([], [])
        assert store.count_log(PROGRAM, 0) == 0
        assert store.receipts([(PROGRAM, "a", b"r")], 0) == [None]
        assert all_receipts(store) == {}
        assert not store.expire(1e12, 10)
        assert (store.get([]), store.streams([]), store.receipts([], 0)) == ([], [], [])

    def test_all_of_a_change_is_there_after_reopening(self) -> None:
        change = event("a", 1, b"r")
        change.rows, change.records = [("s", b"k", b"1")], [(TOPIC, b"2")]
        assert self.commit(change) == {}
        self.reopen()
        assert whole_stream(self.store, "a") == [b"[1]"]
        assert self.store.get([("s", b"k")]) == [b"1"]
        assert [body for _, body in whole_log(self.store, TOPIC)] == [b"2"]
        assert all_receipts(self.store) == {(PROGRAM, "a", b"r"): Receipt(b"[1]", inf)}

    def test_any_range_of_a_stream_can_be_read(self) -> None:
        for first in range(1, 300, 100):
            self.commit(*(event(id, first + n) for n in range(100) for id in "ab"))
        self.reopen()
        ranges = [(PROGRAM, "a", after, n) for after in range(0, 320, 7) for n in (0, 1, 90)]
        for (_, _, after, n), page in zip(ranges, self.store.streams(ranges), strict=True):
            assert page.length == 300
            assert list(page.bodies) == [b"[%d]" % v for v in range(1, 301)][after : after + n]

    def test_ids_are_plain_text_in_the_order_of_their_utf8(self) -> None:
        ids = [
            "a",
            "A",
            "a\x01",
            "a b",
            "a\n",
            "'; --",
            '"\\',
            "007",
            "7",
            "\uffff",
            "🙂",
            "é" * 512,
        ]
        self.commit(*(event(id, 1, b"r") for id in ids))
        self.commit(Change(OTHER_PROGRAM, "other", version=1, events=[b"0"]))
        self.reopen()
        ids.sort(key=str.encode)
        assert self.store.stream_ids(PROGRAM, "", 100) == ids
        assert self.store.stream_ids(PROGRAM, ids[2], 3) == ids[3:6]
        assert [whole_stream(self.store, id) for id in ids] == [[b"[1]"]] * len(ids)
        assert all(self.store.receipts([(PROGRAM, id, b"r") for id in ids], 0))

    def test_a_log_is_in_commit_order_and_holds_only_its_own_records(self) -> None:
        for n in range(30):
            self.commit(
                Change(PROGRAM, str(-n), version=1, events=[b"%d" % n], records=[(TOPIC, b"0")])
            )
        positions, bodies = zip(*whole_log(self.store, PROGRAM, limit=7), strict=True)
        assert list(bodies) == [b"%d" % n for n in range(30)]
        assert list(positions) == sorted(set(positions))
        assert not set(positions) & set(dict(whole_log(self.store, TOPIC)))
        assert self.store.count_log(PROGRAM, positions[9]) == 20
        assert self.store.stream_ids(TOPIC, "", 10) == []

    def test_positions_go_on_after_everything_is_pruned(self) -> None:
        self.commit(Change(PROGRAM, "a", records=[(TOPIC, b"1")] * 20))
        last = self.store.last_position()
        self.store.prune(TOPIC, [position for position, _ in whole_log(self.store, TOPIC)])
        self.store.compact()
        self.reopen()
        assert (self.store.last_position(), self.store.count_log(TOPIC, 0)) == (last, 0)
        self.commit(Change(PROGRAM, "a", records=[(TOPIC, b"2")]))
        [(position, body)] = whole_log(self.store, TOPIC)
        assert (position > last, body) == (True, b"2")

    def test_rows_apply_in_order(self) -> None:
        self.put("s", [(b"a", b"1"), (b"a", None), (b"b", None), (b"b", b"2"), (b"c", b"3")])
        self.put("s", [(b"c", b"4"), (b"c", b"5")])
        assert self.store.get([("s", b"%c" % key) for key in b"cabc"]) == [b"5", None, b"2", b"5"]

    def test_rows_are_scanned_in_the_order_of_their_bytes(self) -> None:
        keys = [b"", b"\0", b"\0\0", b"\n", b"a", b"a\0b", b"\x80", b"\xff" * MAX_KEY_BYTES]
        rows = [(key, b"%d" % n) for n, key in enumerate(keys)]
        for space in "t", "s", "r":
            self.put(space, rows)
        self.put("r", [(key, None) for key in keys])
        self.reopen()
        assert self.store.spaces() == ["s", "t"]
        assert self.store.get([("s", key) for key in keys]) == [value for _, value in rows]
        assert self.store.scan("s", b"", None, 100) == rows
        assert self.store.scan("s", b"\0", b"a", 100) == rows[1:4]
        assert self.store.scan("s", b"\0", b"a", 2, reverse=True) == [rows[3], rows[2]]
        assert self.store.scan("s", b"", None, 1, reverse=True) == rows[-1:]
        assert self.store.scan("s", b"b", b"a", 100) == []

    def test_large_values_come_in_bounded_pages(self) -> None:
        bodies = [b'"%b"' % (b"x" * (PAGE_BYTES * n // 4)) for n in (5, 2, 2)]
        rows = [("s", b"%d" % n, body) for n, body in enumerate(bodies)]
        self.commit(Change(PROGRAM, "a", version=3, events=bodies, rows=rows))
        assert len(self.store.streams([(PROGRAM, "a", 0, 10)])[0].bodies) == 1
        assert len(self.store.read_log(PROGRAM, 0, 10).bodies) == 1
        assert len(self.store.scan("s", b"", None, 10)) == 1
        assert whole_stream(self.store, "a") == bodies
        assert [body for _, body in whole_log(self.store, PROGRAM)] == bodies
        assert self.store.get([row[:2] for row in rows]) == bodies

    def test_a_conflict_holds_back_the_later_changes_of_its_id_and_no_others(self) -> None:
        self.commit(first := event("a", 1, b"first"), second := event("a", 2, b"second"))
        self.reopen()
        retry = event("a", 4, b"first")
        retry.rows, retry.records = [("s", b"k", b"1")], [(TOPIC, b"1")]
        conflicts = self.commit(
            event("a", 3), retry, event("b", 1, b"first"), event("a", 5), event("a", 6, b"second")
        )
        assert conflicts == {1: first.receipts, 3: {}, 4: second.receipts}
        assert [len(whole_stream(self.store, id)) for id in "ab"] == [3, 1]
        assert (self.store.spaces(), whole_log(self.store, TOPIC)) == ([], [])

    def test_a_change_of_several_requests_is_stored_whole_or_not_at_all(self) -> None:
        def change(version: int, *requests: bytes) -> Change:
            receipts = {
                it: None if it == b"asked" else Receipt(b"[%b]" % it, inf) for it in requests
            }
            return Change(PROGRAM, "a", version=version, events=[b"0", b"1"], receipts=receipts)

        assert self.commit(change(2, b"1", b"asked", b"2", b"3")) == {}
        self.reopen()
        assert self.commit(change(4, b"4", b"3", b"asked", b"1")) == {
            0: {b"1": Receipt(b"[1]", inf), b"3": Receipt(b"[3]", inf)}
        }
        assert whole_stream(self.store, "a") == [b"0", b"1"]
        assert sorted(request for *_, request in all_receipts(self.store)) == [b"1", b"2", b"3"]

    def test_a_request_with_no_receipt_is_checked_and_not_kept(self) -> None:
        self.commit(kept := event("a", 1, b"kept"))
        assert self.commit(Change(PROGRAM, "a", receipts={b"kept": None})) == {0: kept.receipts}
        assert self.commit(Change(PROGRAM, "a", receipts={b"other": None})) == {}
        assert list(all_receipts(self.store)) == [(PROGRAM, "a", b"kept")]

    def test_a_receipt_is_found_however_many_came_after_it(self) -> None:
        changes = [event("a", n, b"%d" % n) for n in range(1, 601)]
        for start in range(0, 600, 10):
            assert self.commit(*changes[start : start + 10]) == {}
        self.reopen()
        for change in changes[::13]:
            assert self.commit(change) == {0: change.receipts}
        assert len(all_receipts(self.store, limit=7)) == 600

    def test_a_request_can_be_made_again_once_its_receipt_has_expired(self) -> None:
        self.commit(event("a", 1, b"r", expires=10))
        assert self.commit(event("a", 2, b"r"), now=9.5) == {0: {b"r": Receipt(b"[1]", 10)}}
        assert self.store.receipts([(PROGRAM, "a", b"r")], 10) == [None]
        assert self.commit(event("a", 2, b"r"), now=10) == {}
        assert all_receipts(self.store) == {(PROGRAM, "a", b"r"): Receipt(b"[2]", inf)}

    def test_expiring_removes_only_the_expired_receipts(self) -> None:
        for n in range(1, 40, 2):
            self.commit(event("a", n, b"%d" % n, expires=n), event("a", n + 1, b"kept %d" % n))
        while self.store.expire(21, 3):
            pass
        self.reopen()
        expiries = sorted(receipt.expires for receipt in all_receipts(self.store).values())
        assert expiries == [*range(23, 40, 2), *[inf] * 20]
        assert len(whole_stream(self.store, "a")) == 40

    def test_a_release_gives_a_receipt_a_new_expiry(self) -> None:
        key = PROGRAM, "a", b"r"
        self.commit(event("a", 1, b"r"))
        self.commit(Change(OTHER_PROGRAM, "b", releases=[(key, 5), ((PROGRAM, "a", b"no"), 5)]))
        self.reopen()
        assert all_receipts(self.store) == {key: Receipt(b"[1]", 5)}
        self.store.expire(5, 100)
        assert all_receipts(self.store) == {}

    def test_an_erased_id_starts_again_and_leaves_no_bytes_behind(self) -> None:
        secret = b'"a secret of the old life"'
        for n in range(1, 21):
            old = Change(PROGRAM, "a", version=n, events=[secret], rows=[("s", b"a", secret)])
            old.receipts[b"%d" % n] = Receipt(secret, inf)
            old.records = [(TOPIC, secret)]
            self.commit(
                old, event("b", n, b"%d" % n), Change(PROGRAM, "b", records=[(TOPIC, b"0")])
            )
        anew = event("a", 1, b"new")
        anew.erases, anew.rows = [PROGRAM, TOPIC], [("s", b"a", None)]
        assert self.commit(anew) == {}
        self.store.compact()
        for path in self.location.parent.rglob("*"):
            assert path.is_dir() or secret not in path.read_bytes()
        assert self.commit(event("a", 2, b"1")) == {}
        self.reopen()
        assert whole_stream(self.store, "a") == [b"[1]", b"[2]"]
        assert self.store.count_log(PROGRAM, 0) == len(all_receipts(self.store)) == 22
        assert [body for _, body in whole_log(self.store, TOPIC)] == [b"0"] * 20

    def test_a_backup_opens_as_the_store_was_and_overwrites_nothing(self) -> None:
        destination = self.location.with_name("backup")
        self.commit(event("a", 1, b"r"))
        self.store.backup(destination)
        self.commit(event("a", 2))
        with pytest.raises(StoreError, match="exists"):
            self.store.backup(destination)
        copy = self.open(destination)
        try:
            copy.verify()
            assert whole_stream(copy, "a") == [b"[1]"]
            assert copy.commit([event("a", 2, b"r")], 0).conflicts == {
                0: {b"r": Receipt(b"[1]", inf)}
            }
        finally:
            copy.close()

    def test_readers_on_other_threads_see_only_whole_commits(self) -> None:
        def write() -> None:
            for n in range(1, 101):
                rows = [("s", key, b"%d" % n) for key in (b"a", b"b")]
                self.commit(event("a", n), Change(PROGRAM, "c", rows=rows), event("b", n))

        with ThreadPoolExecutor(1) as pool:
            writer = pool.submit(write)
            while not writer.done():
                a, b = self.store.streams([(PROGRAM, id, 0, 100) for id in "ab"])
                assert a == b
                assert len(set(self.store.get([("s", b"a"), ("s", b"b")]))) == 1
                assert self.store.count_log(PROGRAM, 0) % 2 == 0
            writer.result()
        assert len(whole_log(self.store, PROGRAM)) == 200
