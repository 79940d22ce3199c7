"""Keeping the WAL short, between commits instead of inside one."""

from typing import Final

from wow._errors import StoreError
from wow._stores.sqlite.database import Database
from wow._stores.sqlite.schema import PAGE_SIZE

# A short WAL is soon written over instead of grown, which syncs several times faster.
_TARGET_PAGES: Final = 600
_MAX_PAGES: Final = 4000
_MAX_INTERVAL: Final = 200
_PATIENCE_MS: Final = 5000
_BRIEF_PATIENCE_MS: Final = 50

PRAGMAS: Final[dict[str, int | str]] = {
    "journal_mode": "wal",
    "wal_autocheckpoint": _MAX_PAGES,
    "journal_size_limit": 2 * _MAX_PAGES * PAGE_SIZE,
    "busy_timeout": _PATIENCE_MS,
}


class Checkpoints:
    def __init__(self, database: Database) -> None:
        self._database = database
        # SQLite tells the WAL's length only at a checkpoint, so the last one times the next.
        self._interval = self._countdown = 8
        self._overdue_pages = _MAX_PAGES

    def tick(self) -> None:
        self._countdown -= 1
        if self._countdown:
            return
        database = self._database
        _, pages, _ = database.row("PRAGMA wal_checkpoint(PASSIVE)")
        fitting = self._interval * _TARGET_PAGES // max(pages, 1)
        self._interval = self._countdown = max(1, min(fitting, 2 * self._interval, _MAX_INTERVAL))
        if pages > self._overdue_pages:
            # Overlapping readers keep the WAL from starting over. Wait for them, but briefly, and
            # not again for a while if one is in a long transaction.
            database.set("busy_timeout", _BRIEF_PATIENCE_MS)
            busy, _, _ = database.row("PRAGMA wal_checkpoint(RESTART)")
            database.set("busy_timeout", _PATIENCE_MS)
            self._overdue_pages = pages + _MAX_PAGES // 4 if busy else _MAX_PAGES
        elif pages < _MAX_PAGES:
            self._overdue_pages = _MAX_PAGES

    def empty_wal(self) -> None:
        busy, _, _ = self._database.row("PRAGMA wal_checkpoint(TRUNCATE)")
        if busy:
            raise StoreError(
                f"{self._database.name}: a reader's open transaction keeps removed data in the "
                f"files. End it, and compact again."
            )
