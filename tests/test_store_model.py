"""The SQLite store against a plain model, with tails so short that indexing never stops."""

import tempfile
from collections import defaultdict
from math import inf
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from wow._stores.protocol import Change, Receipt
from wow._stores.sqlite import SQLiteStore
from wow_testing.store_contract import TOPIC, all_receipts, whole_log, whole_stream

PROGRAMS, IDS, KEYS = (1, 2), ("a", "ab", "é"), (b"", b"\0", b"k", b"\xff")
REQUESTS = [b"%d" % n for n in range(5)]
owners = st.tuples(st.sampled_from(PROGRAMS), st.sampled_from(IDS))
lives = st.sampled_from([1, 3, inf])
steps = st.tuples(
    owners,
    st.sampled_from([0, 1, 1, 2, 90]),  # events
    st.dictionaries(st.sampled_from(REQUESTS), st.none() | lives | lives, max_size=3),
    st.lists(st.tuples(st.sampled_from(KEYS), st.booleans()), max_size=2),
    st.integers(0, 2),  # topic records
)


class StoreAndModel(RuleBasedStateMachine):
    @initialize(tail_limit=st.sampled_from([1, 4, 100]))
    def open(self, tail_limit):
        self.directory = tempfile.TemporaryDirectory()
        self.path, self.tail_limit = Path(self.directory.name, "store.db"), tail_limit
        self.store = SQLiteStore(self.path, tail_limit=tail_limit)
        self.follower = SQLiteStore(self.path, read_only=True)
        self.logs = defaultdict(list)  # of (id, body)
        self.rows, self.receipts = {}, {}
        self.now = self.serial = 0

    def teardown(self):
        if hasattr(self, "store"):
            self.store.verify()
            self.agree(self.follower)
            self.follower.close()
            self.store.close()
            self.directory.cleanup()

    def body(self):
        self.serial += 1
        return b"%d" % self.serial

    def stream(self, program, id):
        return [body for owner, body in self.logs[program] if owner == id]

    def live(self, key):
        receipt = self.receipts.get(key)
        return receipt if receipt and self.now < receipt.expires else None

    @rule(group=st.lists(steps, max_size=5))
    def commit(self, group):
        changes, conflicts, held_back, asked = [], {}, set(), set()
        for (program, id), events, requests, rows, records in group:
            change = Change(program, id)
            change.version = len(self.stream(program, id)) + events
            change.events = [self.body() for _ in range(events)]
            change.records = [(TOPIC, self.body()) for _ in range(records)]
            change.rows = [("s", key, self.body() if put else None) for key, put in rows]
            found = {}
            for request, life in requests.items():
                if (key := (program, id, request)) not in asked:
                    asked.add(key)
                    change.receipts[request] = life and Receipt(self.body(), self.now + life)
                    found |= {request: self.live(key)} if self.live(key) else {}
            if found or (program, id) in held_back:
                conflicts[len(changes)] = found
                held_back.add((program, id))
            else:
                self.logs[program] += [(id, body) for body in change.events]
                self.logs[TOPIC] += [(id, body) for _, body in change.records]
                self.rows.update((key, value) for _, key, value in change.rows)
                for request, receipt in change.receipts.items():
                    self.receipts |= {(program, id, request): receipt} if receipt else {}
            changes.append(change)
        assert self.store.commit(changes, self.now).conflicts == conflicts

    @rule(times=st.integers(1, 3))
    def tidy(self, times):
        for _ in range(times):
            self.store.tidy()

    @rule()
    def reopen(self):
        self.store.close()
        self.store = SQLiteStore(self.path, tail_limit=self.tail_limit)

    @rule(sweep=st.booleans())
    def pass_time(self, sweep):
        self.now += 1
        if sweep:
            while self.store.expire(self.now, 2):
                pass
            self.receipts = {key: r for key, r in self.receipts.items() if self.live(key)}

    @rule(owner=owners, life=lives)
    def release(self, owner, life):
        keys = [(*owner, request) for request in REQUESTS[:3]]
        releases = [(key, self.now + life) for key in keys]
        self.store.commit([Change(1, "origin", releases=releases)], self.now)
        for key in filter(self.live, keys):
            self.receipts[key] = Receipt(self.receipts[key].body, self.now + life)

    @rule(owner=owners)
    def erase(self, owner):
        program, id = owner
        self.store.commit([Change(program, id, erases=[program, TOPIC])], self.now)
        for log in program, TOPIC:
            self.logs[log] = [record for record in self.logs[log] if record[0] != id]
        self.receipts = {key: r for key, r in self.receipts.items() if key[:2] != owner}

    @rule(stride=st.integers(1, 3))
    def prune(self, stride):
        self.store.prune(
            TOPIC, [position for position, _ in whole_log(self.store, TOPIC)][::stride]
        )
        del self.logs[TOPIC][::stride]

    @invariant()
    def the_store_agrees(self):
        self.agree(self.store)

    def agree(self, store):
        for log in *PROGRAMS, TOPIC:
            records = whole_log(store, log, limit=50)
            assert [body for _, body in records] == [body for _, body in self.logs[log]]
            for index, (position, _) in list(enumerate(records, 1))[::37]:
                assert store.count_log(log, position) == len(records) - index
        for program in PROGRAMS:
            assert store.stream_ids(program, "", 9) == sorted(dict(self.logs[program]))
            for id in IDS:
                assert whole_stream(store, id, program, limit=50) == self.stream(program, id)
        assert store.get([("s", key) for key in KEYS]) == [self.rows.get(key) for key in KEYS]
        assert store.scan("s", b"", None, 9) == sorted(r for r in self.rows.items() if r[1])
        keys = [
            (program, id, request) for program in PROGRAMS for id in IDS for request in REQUESTS
        ]
        assert store.receipts(keys, self.now) == [self.live(key) for key in keys]
        assert all_receipts(store, limit=4) == self.receipts


TestStoreAndModel = StoreAndModel.TestCase
TestStoreAndModel.settings = settings(
    max_examples=40, stateful_step_count=40, derandomize=True, deadline=None, database=None
)
