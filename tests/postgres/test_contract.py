import pytest

import wow
from wow._stores.locations import store_opener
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
