import pytest

import wow
from wow._stores.locations import store_opener
from wow._stores.protocol import Change
from wow_testing.store_contract import StoreContract


class TestPostgres(StoreContract):
    @pytest.fixture(autouse=True)
    def _in_a_new_schema(self, new_url):
        self.url = new_url()

    def open(self, location):
        return store_opener(self.url)()

    def test_a_backup_opens_as_the_store_was_and_overwrites_nothing(self):
        """That is for the server's own tools."""
        with pytest.raises(wow.StoreError, match="pg_dump --schema"):
            self.store.backup(self.location)

    def test_a_node_prunes_only_while_it_holds_its_lease(self):
        self.store.commit([Change(1, "a", records=[(2, b"1"), (2, b"2")])], 0)
        first, second = self.store.read_log(2, 0, 2).positions
        peers = self.store.join(alone=False)
        [lease] = peers.take(60, (0, "consumers"), [0])
        self.store.prune(2, [first], lease)
        peers.renew(60, [], released=[lease])
        self.store.prune(2, [second], lease)
        assert self.store.read_log(2, 0, 2).positions == [second]
