"""Getting space back: dropping dead segments, and copying what is live out of sparse ones."""

from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Final

from ._appender import Appender
from ._directory import SLICE_BYTES, Directory
from ._format import RECORD_HEADER_BYTES, SEGMENT_HEADER_BYTES, Entry, Segment
from ._index import Index

_REPLACED_PER_ADD: Final = 10
_RECORDS_IN_A_SLICE: Final = 256


def reclaimable(segments: list[Segment]) -> list[Segment]:
    staying: set[int] = set()
    dead = []
    for segment in segments[:-1]:
        if segment.live_bytes or not staying.isdisjoint(segment.outlives):
            staying.add(segment.id)
        else:
            dead.append(segment)
    return dead


def is_worth_compacting(directory: Directory, index: Index) -> bool:
    if not directory.options.compact_min_files or len(directory.segments) == 1:
        return False
    return index.replaced > _REPLACED_PER_ADD * len(index.records) > 0 or _is_sparse(directory, 1)


def is_overdue(directory: Directory) -> bool:
    return _is_sparse(directory, 2)


def _is_sparse(directory: Directory, times: int) -> bool:
    """Whether it is so many times past both thresholds."""
    options, sealed = directory.options, directory.segments[:-1]
    live = sum(it.live_bytes for it in sealed)
    written = sum(it.end - SEGMENT_HEADER_BYTES for it in sealed)
    # Files that were sealed early waste room too. Packed anew, all but the last are half full.
    used = max(written, sum(it.size - SEGMENT_HEADER_BYTES for it in sealed[:-1]) // 2)
    return (
        len(directory.segments) > times * options.compact_min_files > 0
        and times * 100 * live < options.compact_percentage * used
    )


def compact(
    directory: Directory,
    index: Index,
    sources: list[Segment],
    needed: tuple[list[Entry], list[int]],
    commit: Callable[[list[Segment]], None],
) -> Generator[None]:
    """Replace the first segments by copies of the records that were needed when they were sealed.

    Whatever has happened to those records since is in later segments, which replay over the
    copies just as they did over the originals.
    """
    entries, transactions = needed
    committed = len(entries) - len(transactions)
    numbered = zip(entries, [0] * committed + transactions, strict=True)
    outputs: list[Segment] = []
    copies: list[Entry] = []
    appender: Appender | None = None
    with ExitStack() as output:
        for count, (entry, transaction) in enumerate(numbered, 1):
            body = directory.read_body(entry)
            if appender is None or not appender.fits(body):
                if appender is not None:
                    appender.flush()
                    output.close()
                # The record may come from an opening with larger segments.
                least = SEGMENT_HEADER_BYTES + RECORD_HEADER_BYTES + len(body)
                size = max(directory.options.segment_bytes, least)
                segment, file, _ = directory.new_segment(size, reuse=False)
                appender = Appender(segment, file, is_filled=True)  # It needs no zeros.
                output.callback(appender.file.close)
                outputs.append(appender.segment)
            copies.append(appender.append(entry.kind, entry.type, entry.id, transaction, body))
            if appender.unsynced_bytes >= SLICE_BYTES or not count % _RECORDS_IN_A_SLICE:
                appender.flush()
                yield
        if appender is not None:
            appender.flush()
    yield

    # The copies are synced, so reading may move to them even if the commit then fails.
    undecided = {entry for it in index.transactions.values() for entry in it.entries}
    for entry, copy in zip(entries, copies, strict=True):
        entry.segment, entry.offset = copy.segment, copy.offset
        if entry in index.live or entry in undecided:
            copy.segment.live_bytes += RECORD_HEADER_BYTES + entry.length
    later = directory.segments[len(sources) :]
    source_ids = {segment.id for segment in sources}
    for segment in later:
        if not source_ids.isdisjoint(segment.outlives):
            segment.outlives.update(it.id for it in outputs)
    # A delete that was copied as part of a transaction must outlive the copy of what it deletes.
    for segment in {entry.segment for entry in entries[committed:]}:
        segment.outlives.update(it.id for it in outputs)
    commit(outputs + later)
    for segment in sources:
        yield
        directory.retire(segment)
