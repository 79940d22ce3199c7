from collections import defaultdict

import test_store_model as model
from hypothesis import settings
from hypothesis.stateful import initialize, rule, run_state_machine_as_test

from wow._stores.locations import store_opener


def test_the_store_agrees_with_a_plain_model(new_url):
    class PostgresAndModel(model.StoreAndModel):
        @initialize()
        def open(self):
            self.url = new_url()
            self.store = store_opener(self.url)()
            self.logs, self.rows, self.receipts = defaultdict(list), {}, {}
            self.now = self.serial = 0

        def teardown(self):
            if hasattr(self, "store"):
                self.store.verify()
                self.store.close()

        @rule()
        def reopen(self):
            self.store.close()
            self.store = store_opener(self.url)()

    fewer = settings(model.TestStoreAndModel.settings, max_examples=10)
    run_state_machine_as_test(PostgresAndModel, settings=fewer)
