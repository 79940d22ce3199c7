"""How far consumers have got. Everything here blocks, and needs neither a runtime nor a program."""

from collections.abc import Iterator
from datetime import datetime
from typing import Final

import attrs

from ..._stores.protocol import Store
from ..layout import SETTINGS, Listing, Settings
from ..names import read_names
from .cursors import ConsumerRows, Cursor, Kind, Registration, read_space, registrations
from .pages import entries, read_page

_MAX_PAGE: Final = 1024


@attrs.frozen(kw_only=True)
class ParkedId:
    """An id that a consumer has set aside, with its later records."""

    id: str
    version: int
    """Of the record that failed, or 0 if it was the id's erasure."""
    at: datetime
    error: str
    resumed: bool
    """An operator has resumed or skipped it, and the consumer has yet to catch up with it."""


@attrs.frozen(kw_only=True)
class ConsumerStatus:
    """What is stored about a consumer, whether or not it is running."""

    program: str
    name: str
    kind: Kind
    topic: str | None
    """None if it reads the events."""
    lag: int
    """Records and erasures past its cursor. Those of parked ids may be behind it."""
    parked: tuple[ParkedId, ...]


def list_consumers(store: Store, program: str | None = None) -> list[ConsumerStatus]:
    """The consumers of one program or of all, by program and then by name."""
    settings = read_space(store, SETTINGS, Settings).get("store")
    if settings is None:
        return []
    return [
        status
        for name, listing in read_names(store).programs.items()
        if program in (None, name)
        for status in _statuses(store, name, listing, settings.partitions)
    ]


@attrs.define
class Backlog:
    """The records of one id, or of all, up to a position."""

    _store: Store
    _listing: Listing
    _partitions: int
    _id: str | None
    _end: int
    # The record that was last found unread, which spares searching the log after each batch.
    _next: tuple[str, int] | None = None

    def look(self, rows: ConsumerRows, registration: Registration) -> tuple[bool, str | None]:
        """Whether a consumer has handled them all, and an id that it has parked among them."""
        store, listing, id, end = self._store, self._listing, self._id, self._end
        # The cursor is read first: an id is parked by the commit that passes it.
        cursor = rows.cursor(store, self._partitions)
        if parked := {id: it for id, it in rows.parked(store, id).items() if it.position <= end}:
            return False, next((id for id, it in parked.items() if not it.resumed), None)
        if id is not None and cursor.has_passed(id, end):
            return True, None
        if self._next is None or cursor.has_passed(*self._next):
            logs = registration.log_in(listing), listing.erasures
            unread = (it for log in logs for it in _unread(store, listing, log, cursor, end))
            self._next = next((it for it in unread if id in (None, it[0])), None)
        return self._next is None, None


def _unread(
    store: Store, listing: Listing, log: int, cursor: Cursor, end: int
) -> Iterator[tuple[str, int]]:
    """The id and position of each record up to `end` that the cursor has not passed."""
    after, limit = cursor.floor, 1  # Often the first is all that a caller wants.
    while after < end:
        page = read_page(store, log, after, end, limit)
        yield from (entry for entry in entries(listing, log, page) if not cursor.has_passed(*entry))
        after, limit = page.through, min(4 * limit, _MAX_PAGE)


def _statuses(
    store: Store, program: str, listing: Listing, partitions: int
) -> Iterator[ConsumerStatus]:
    for name, registration in registrations(store, listing.number).items():
        rows = ConsumerRows(listing.number, name)
        cursor = rows.cursor(store, partitions)
        lag = sum(
            store.count_log(log, cursor.ceiling)
            + sum(1 for _ in _unread(store, listing, log, cursor, cursor.ceiling))
            for log in (registration.log_in(listing), listing.erasures)
        )
        parked = tuple(
            ParkedId(id=id, version=it.version, at=it.at, error=it.error, resumed=it.resumed)
            for id, it in rows.parked(store).items()
        )
        yield ConsumerStatus(
            program=program,
            name=name,
            kind=registration.kind,
            topic=registration.topic,
            lag=lag,
            parked=parked,
        )
