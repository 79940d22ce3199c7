import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import test_store_model as model
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from wow._stores.journal import (
    JournalStore,
    contents,
    locator,
    log,
    receipts,
    runs,
    streams,
    table,
    tail,
    volumes,
)
from wow._stores.journal.filter import hash_of
from wow_testing.disk import FakeDisk
from wow_testing.store_contract import StoreContract


class TestJournal(StoreContract):
    def open(self, location):
        return JournalStore(location)


class TestJournalCheckpointingAtOnce(StoreContract):
    def open(self, location):
        return JournalStore(location, tail_limit=3, segment_bytes=256 * 1024)


# So small that a few changes fill many pages, and each job takes many steps.
TINY = [
    (volumes, "USUAL_PAGE_BYTES", 40),
    (volumes, "_LARGE_PAGE_BYTES", 80),
    (volumes, "READ_BYTES", 200),
    (volumes, "_RECORD_BYTES", 300),
    (table, "_SORT_KEYS", 2),
    (locator, "_BLOCK_ENTRIES", 2),
    (locator, "_PAGES_A_PIECE", 3),
    (log, "_PAGE_RECORDS", 3),
    (log, "_RECORDS_A_STEP", 16),
    (receipts, "_KEPT_BACK", 1),
    (receipts, "_PAGE_RECEIPTS", 2),
    (receipts, "_SAMPLING_STRIDE", 1),
    (runs, "READ_BYTES", 20),
    (runs, "_PAGE_KEYS", 2),
    (tail, "_CHANGES_A_GROUP", 1),
    (table, "_PIECE_KEYS", 2),
    (table, "_WINDOW_KEYS", 4),
]


class JournalAndModel(model.StoreAndModel):
    @initialize(tail_limit=st.sampled_from([1, 4, 100]), hashes_collide=st.booleans())
    def open(self, tail_limit, hashes_collide):
        self.patch = pytest.MonkeyPatch()
        for constant in TINY:
            self.patch.setattr(*constant)
        for module in (contents, receipts, runs, streams, table) if hashes_collide else ():
            self.patch.setattr(module, "hash_of", lambda key: hash_of(key) & 0xC000_0000)
        self.directory, self.disk = tempfile.TemporaryDirectory(), FakeDisk()
        self.opener = partial(
            JournalStore, Path("/s"), disk=self.disk, tail_limit=tail_limit, segment_bytes=1024
        )
        self.store, self.follower = self.opener(), self.opener(read_only=True)
        self.logs, self.rows, self.receipts = defaultdict(list), {}, {}
        self.now = self.serial = 0

    def teardown(self):
        try:
            super().teardown()
        finally:
            if hasattr(self, "patch"):
                self.patch.undo()

    @invariant()
    def upkeep_goes_on(self):
        self.store.tidy()

    @rule()
    def reopen(self):
        self.disk.restart()
        self.store = self.opener()
        self.follower = self.opener(read_only=True)

    @rule()
    def compact(self):
        self.store.compact()


TestJournalAndModel = JournalAndModel.TestCase
TestJournalAndModel.settings = model.TestStoreAndModel.settings
