import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import test_store_model as model
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from wow._stores.journal import JournalStore
from wow_testing.disk import FakeDisk
from wow_testing.store_contract import StoreContract


class TestJournal(StoreContract):
    def open(self, location):
        return JournalStore(location)


class TestJournalCheckpointingAtOnce(StoreContract):
    def open(self, location):
        return JournalStore(location, tail_limit=3, segment_bytes=256 * 1024)


class JournalAndModel(model.StoreAndModel):
    @initialize(tail_limit=st.sampled_from([1, 4, 100]))
    def open(self, tail_limit):
        self.directory, self.disk = tempfile.TemporaryDirectory(), FakeDisk()
        self.opener = partial(
            JournalStore, Path("/s"), disk=self.disk, tail_limit=tail_limit, segment_bytes=1024
        )
        self.store, self.follower = self.opener(), self.opener(read_only=True)
        self.logs, self.rows, self.receipts = defaultdict(list), {}, {}
        self.now = self.serial = 0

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
