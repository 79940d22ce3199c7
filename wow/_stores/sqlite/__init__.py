"""The SQLite store. `docs/sqlite-format.md` describes its files.

A commit is one statement and one sync. It appends its records to one table and its receipts, as a
single row, to another, so it dirties few pages. The indexes over both lag behind: their tails are
held in memory, rebuilt from the tables at open, and written out in slices by `tidy`.
"""

from .store import SQLiteStore

__all__ = ["SQLiteStore"]
