"""A stretch of a log, with the id of each record. Everything here blocks."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import compress

import msgspec

from ..._model.records import open_erasures, open_ids
from ..._stores.protocol import LogPage, Store
from ..layout import Listing


def read_page(store: Store, log: int, after: int, end: int, limit: int) -> LogPage:
    """A page of the records with `after < position <= end`."""
    return _cut(store.read_log(log, after, limit), end)


def entries(listing: Listing, log: int, page: LogPage) -> list[tuple[str, int]]:
    """The id and the position of each record."""
    ids = (open_erasures if log == listing.erasures else open_ids)(page.bodies)
    return list(zip(ids, page.positions, strict=True))


class Stretch(msgspec.Struct, frozen=True):
    records: LogPage
    erased: Sequence[str]


def read_stretch(
    store: Store,
    listing: Listing,
    log: int,
    after: int,
    end: int,
    limit: int,
    wanted: Callable[[str, int], bool] | None,
) -> Stretch:
    """A page of records, and the erasures among them, without those that are not wanted.

    The records are read first. An erasure in their stretch had by then removed its id's earlier
    records, so any that the page has for that id are of a later life.
    """
    page = read_page(store, log, after, end, limit)
    erasures = read_page(store, listing.erasures, after, page.through, limit)
    page, erased = _cut(page, erasures.through), entries(listing, listing.erasures, erasures)
    if wanted is not None:
        erased = [entry for entry in erased if wanted(*entry)]
        keep = [wanted(*entry) for entry in entries(listing, log, page)]
        positions, bodies = compress(page.positions, keep), compress(page.bodies, keep)
        page = LogPage(list(positions), list(bodies), page.through)
    return Stretch(page, [id for id, _ in erased])


def _cut(page: LogPage, end: int) -> LogPage:
    if page.through <= end:
        return page
    count = bisect_right(page.positions, end)
    return LogPage(page.positions[:count], page.bodies[:count], end)
