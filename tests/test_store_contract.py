from wow._stores.sqlite import SQLiteStore
from wow_testing.store_contract import StoreContract


class TestSQLite(StoreContract):
    def open(self, location):
        return SQLiteStore(location)


class TestSQLiteIndexingAtOnce(StoreContract):
    def open(self, location):
        return SQLiteStore(location, tail_limit=3)


class TestMemory(StoreContract):
    def open(self, location):
        return SQLiteStore(location if location.exists() else None)  # only a backup is a file

    def reopen(self):
        """It would be empty."""
