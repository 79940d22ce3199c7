"""From a store that holds still to the lines of an export."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from operator import attrgetter
from typing import IO, Final

import attrs
from msgspec import Raw

from .._runtime.layout import row_pages
from .._runtime.names import read_names
from .._stores.protocol import PAGE_BYTES, Store
from .lines import Item, Receipt, Record, Row, write_lines

_PAGE: Final = 2048


@attrs.define
class Counts:
    rows: int = 0
    records: int = 0
    receipts: int = 0


def export_store(store: Store, file: IO[bytes], on_progress: Callable[[Counts], object]) -> Counts:
    counts = Counts()

    def counted(kind: str, pages: Iterator[Sequence[Item]]) -> Iterator[Sequence[Item]]:
        for page in pages:
            setattr(counts, kind, getattr(counts, kind) + len(page))
            on_progress(counts)
            yield page

    rows, records = counted("rows", _rows(store)), counted("records", _records(store))
    write_lines(file, chain(rows, records, counted("receipts", _receipts(store))))
    return counts


def _rows(store: Store) -> Iterator[list[Row]]:
    for space in store.spaces():
        for page in row_pages(store, space):
            yield [_row(space, key, value) for key, value in page]


def _row(space: str, key: bytes, value: bytes) -> Row:
    with suppress(UnicodeDecodeError):
        if (text := key.decode()).replace("\0", "").isprintable():
            return Row(space=space, key=text, value=Raw(value))
    return Row(space=space, key_base64=key, value=Raw(value))


def _records(store: Store) -> Iterator[list[Record]]:
    logs = [
        _log(store, log)
        for listing in read_names(store).programs.values()
        for log in (listing.number, listing.erasures, *listing.topics.values())
    ]
    page: list[Record] = []
    size_bytes = 0
    for record in heapq.merge(*logs, key=attrgetter("position")):
        page.append(record)
        size_bytes += len(record.body)
        if len(page) == _PAGE or size_bytes >= PAGE_BYTES:
            yield page
            page, size_bytes = [], 0
    yield page


def _log(store: Store, log: int) -> Iterator[Record]:
    after = 0
    while (page := store.read_log(log, after, _PAGE)).through != after:
        yield from map(Record, page.positions, repeat(log), map(Raw, page.bodies))
        after = page.through


def _receipts(store: Store) -> Iterator[list[Receipt]]:
    token: bytes | None = b""
    while token is not None:
        page, token = store.scan_receipts(token, 8 * _PAGE)
        yield [
            Receipt(
                program,
                id,
                request.decode(),
                None if it.expires == math.inf else it.expires,
                Raw(it.body),
            )
            for (program, id, request), it in page
        ]
