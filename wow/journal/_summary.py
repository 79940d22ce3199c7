"""A copy of the index in the control file, which spares an opening the reading of every header.

It describes the records up to the ends that the same control file lists, so it is never stale.
"""

from typing import Final

import msgspec

from ._format import Entry, Segment
from ._index import Index

# Each new segment writes the summary again, which past this size would hold up appends.
_MAX_ENTRIES: Final = 2**17


class _Summary(msgspec.Struct, array_like=True):
    last_transaction: int
    replaced: int
    outlives: list[list[int]]  # for each segment
    transactions: list[int]  # of the last entries, which are undecided
    # The entries, by columns.
    file_ids: list[int]
    offsets: list[int]
    lengths: list[int]
    kinds: bytes
    types: bytes
    ids: list[int]


def summarize(index: Index, segments: list[Segment]) -> bytes:
    """All that the index holds must be synced."""
    if len(index.live) > _MAX_ENTRIES:
        return b""
    entries, transactions = index.needed()
    listed = {segment.id for segment in segments}
    summary = _Summary(
        index.last_transaction,
        index.replaced,
        [sorted(segment.outlives & listed) for segment in segments],
        transactions,
        [it.segment.id for it in entries],
        [it.offset for it in entries],
        [it.length for it in entries],
        bytes([it.kind for it in entries]),
        bytes([it.type for it in entries]),
        [it.id for it in entries],
    )
    return msgspec.msgpack.encode(summary)


def restore(index: Index, segments: list[Segment], data: bytes) -> None:
    it = msgspec.msgpack.decode(data, type=_Summary)
    index.last_transaction, index.replaced = it.last_transaction, it.replaced
    for segment, outlives in zip(segments, it.outlives, strict=True):
        segment.outlives = set(outlives)
    homes = map({segment.id: segment for segment in segments}.__getitem__, it.file_ids)
    entries = map(Entry, homes, it.offsets, it.lengths, it.kinds, it.types, it.ids)
    index.restore(list(entries), it.transactions)
