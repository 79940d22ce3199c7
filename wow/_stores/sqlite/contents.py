"""What a store holds, in its tables and in memory, and the transactions that change it.

Memory is changed along with the tables, so after a failed write this object is thrown away.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Final

from ..conflicts import conflicts_among, requests_of
from ..protocol import Change, Commit, RequestKey
from . import rows
from .database import Database, Procedure
from .group import ALREADY_ASKED, Group
from .logs import Logs
from .progress import SAVE_PROGRESS, read_progress
from .receipts import Found, Receipts

_SAVE: Final = Procedure("save_progress", "progress, progress_checksum", SAVE_PROGRESS)
_MAX_UNSAVED_COMMITS: Final = 1000
_MAX_BACKLOG: Final = 2  # past this a commit does the upkeep that `tidy` has not kept up with


class Contents:
    def __init__(self, database: Database, tail_limit: int) -> None:
        self._database = database
        self.progress = read_progress(database)
        self._saved = self.progress.number
        self.receipts = Receipts(database, self.progress, tail_limit)
        self.logs = Logs(database, self.progress, tail_limit)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._database.transaction():
            yield
            self._save()

    def _save(self) -> None:
        self.progress.number += 1  # so that the high-water mark covers removals too
        self._database.call(_SAVE, self.progress.arguments())
        self._saved = self.progress.number

    def commit(self, changes: Sequence[Change], now: float) -> Commit:
        index = self.receipts.index()
        while self.logs.backlog() > _MAX_BACKLOG or index.backlog() > _MAX_BACKLOG:
            self.tidy()
        # Nearly always every request is new, and one statement both checks that and commits.
        group = Group(changes, self.progress.position)
        number = self.progress.number + 1
        index.check(group.hashes)
        fits = self._database.takes(group.size_bytes)
        if group.plain and fits and index.add_if_new(number, group.hashes):
            try:
                self._append(group, ask=self.progress.hashes_written > 0)
            except sqlite3.IntegrityError as error:
                if str(error) != ALREADY_ASKED:
                    raise
                index.take_back(number, group.hashes)
            else:
                return Commit({}, self.progress.position)
        return self._commit_with_lookups(changes, group, now)

    def _append(self, group: Group, *, ask: bool) -> None:
        if group.empty:
            return
        number = self.progress.number + 1
        self._database.call(group.procedure, group.arguments(number, ask=ask))
        self.progress.number, self.progress.position = number, group.position
        self.logs.add(group.first_position, group.heads, group.records_bytes)

    def _commit_with_lookups(self, changes: Sequence[Change], group: Group, now: float) -> Commit:
        found = self.receipts.find(
            requests_of(changes) + [key for each in changes for key, _ in each.releases]
        )
        live = {key: receipt for key, (_, receipt) in found.items() if now < receipt.expires}
        conflicts = conflicts_among(changes, live)
        if conflicts:
            changes = [each for index, each in enumerate(changes) if index not in conflicts]
            group = Group(changes, self.progress.position)
        expiries = _new_expiries(changes, found, now)
        erasing = [each for each in changes if each.erases]
        fits = self._database.takes(group.size_bytes)
        # A group that fits is one statement, which alone needs no transaction around it.
        with self._transaction() if expiries or erasing or not fits else nullcontext():
            self.receipts.set_expiries(found, expiries)
            for change in erasing:
                for log in change.erases:
                    self.logs.erase(log, change.id)
                if change.program in change.erases:
                    self.receipts.erase(change.program, change.id)
            singly = (Group([change], self.progress.position) for change in changes)
            for part in [group] if fits else singly:
                self._append(part, ask=False)
                self.receipts.index().add(self.progress.number, part.hashes)
        return Commit(conflicts, self.progress.position)

    def tidy(self) -> int:
        """Do a slice of each kind of upkeep that is due, and say how many streams were indexed."""
        streams = 0
        if (index := self.receipts.index()).backlog() >= 1:
            index.write_slice()
            self._saved = self.progress.number
        if self.logs.is_indexing() and not (streams := self.logs.write_streams()):
            with self._transaction():
                self.logs.finish()
        if self.progress.number - self._saved >= _MAX_UNSAVED_COMMITS:
            self._save()
        return streams

    def expire(self, now: float, limit: int) -> bool:
        if not (due := self.receipts.due(now, self._saved, limit)):
            return False
        with self._transaction():
            self._save()  # purging takes the commits that `expiries` lacks to be gone
            return self.receipts.expire(due, now, limit)

    def prune(self, log: int, positions: Sequence[int]) -> None:
        if positions:
            with self._transaction():
                self.logs.remove(log, set(positions))

    def verify(self) -> None:
        if (finding := self._database.value("PRAGMA integrity_check(1)")) != "ok":
            raise self._database.damaged(finding)
        self.logs.verify()
        self.receipts.verify()
        rows.verify(self._database)


def _new_expiries(
    changes: Sequence[Change], found: Found, now: float
) -> dict[RequestKey, float | None]:
    """The releases of live receipts, and None for each expired one that a new one replaces."""
    expiries: dict[RequestKey, float | None] = {}
    for change in changes:
        for key, expires in change.releases:
            if key in found and now < found[key][1].expires:
                expiries[key] = expires
        for request, receipt in change.receipts.items():
            if receipt is not None and (key := (change.program, change.id, request)) in found:
                expiries[key] = None
    return expiries
