"""A group of changes, laid out as the arguments of the one call that commits it."""

from collections.abc import Sequence
from typing import Any, Final

from ..protocol import NO_LEASE, Change, RowKey
from .arrays import Array, columns, integers
from .sums import (
    receipt_checksum,
    record_checksum,
    request_hashes,
    row_checksum,
    space_hash,
)

_NO_RECEIPT: Final = (b"", 0.0, -1)


def lay_out(changes: Sequence[Change]) -> list[Array]:
    """In the order of `commit_group`'s parameters."""
    answers, asked, erased, records = [], [], [], []
    rows: dict[RowKey, bytes | None] = {}
    releases: dict[tuple[int, str, bytes], float] = {}
    for change in changes:
        program, id = change.program, change.id.encode()
        version = change.version - len(change.events)
        for body in change.events:
            version += 1
            records.append(
                (program, version, record_checksum(program, id, version, body), id, body)
            )
        for request, receipt in change.receipts.items():
            owner, whole = request_hashes(program, id, request)
            if receipt is None:
                asked.append((owner, whole, program, id, request, *_NO_RECEIPT))
            else:
                check = receipt_checksum(whole, receipt.body)
                asked.append(
                    (owner, whole, program, id, request, receipt.body, receipt.expires, check)
                )
        for space, key, value in change.rows:
            rows[space, key] = value
        for log, body in change.records:
            records.append((log, 0, record_checksum(log, id, 0, body), id, body))
        if change.releases:
            releases.update(change.releases)
        if change.erases:
            erased += [(log, id, request_hashes(log, id, b"")[0]) for log in change.erases]
        if change.answer is not None:
            answers.append(change.answer)
    puts, deletes = _split(rows)
    released = [(*locate(*key), expires) for key, expires in releases.items()]
    return [
        integers(list({change.lease for change in changes} - {NO_LEASE})),
        *columns("ib", answers),
        *columns("iiibbbfi", asked),
        *columns("ibi", erased),
        *columns("ibbbi", puts),
        *columns("ib", deletes),
        *columns("iiibbf", released),
        *columns("iiibb", records),
    ]


def locate(program: int, id: str, request: bytes) -> tuple[int, int, int, bytes, bytes]:
    """The columns by which a receipt is found."""
    return *request_hashes(program, id.encode(), request), program, id.encode(), request


def _split(rows: dict[RowKey, bytes | None]) -> tuple[list[Any], list[Any]]:
    puts, deletes = [], []
    for (space, key), value in rows.items():
        if value is None:
            deletes.append((space_hash(space), key))
        else:
            name = space.encode()
            puts.append((space_hash(space), name, key, value, row_checksum(name, key, value)))
    return puts, deletes
