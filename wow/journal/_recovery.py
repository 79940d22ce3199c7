"""Reading segments back, and telling a torn write from damage.

Only one write is ever under way, and only to the last segment. So a record that does not read is

    in a segment that is not the last    damage: the control file says where that one ends
    before the mark                      damage
    before a record of a later write     damage: that write began after this one was synced
    anywhere else                        the end; anything but zeros after it is a torn write
"""

from collections.abc import Iterator

import msgspec

from .._errors import CorruptStoreError
from ._directory import SLICE_BYTES, ZEROS, Directory, logger
from ._disk import File
from ._format import (
    RECORD_HEADER_BYTES,
    SEGMENT_HEADER_BYTES,
    Entry,
    Header,
    Segment,
    checksum,
    damaged,
)
from ._index import Index
from ._summary import restore


class Tail(msgspec.Struct, frozen=True):
    last_write_start: int
    torn: bytes


def _check_file(segment: Segment, file: File) -> None:
    if (size := file.size()) != segment.size:
        finding = f"it has {size:,} bytes and not {segment.size:,}"
        raise damaged(segment.path, min(size, segment.size), finding)
    if file.read(0, SEGMENT_HEADER_BYTES) != segment.header:
        raise damaged(segment.path, 0, "its header is wrong, or is another file's")


def _walk(segment: Segment, file: File, end: int, bodies: bool) -> Iterator[tuple[Entry, Header]]:
    """The records up to `end`, or up to the first that does not read."""
    _check_file(segment, file)
    offset = SEGMENT_HEADER_BYTES
    while offset < end:
        header = segment.decode(file.read(offset, RECORD_HEADER_BYTES), offset)
        if header is None:
            return
        body_offset = offset + RECORD_HEADER_BYTES
        if bodies and checksum(file.read(body_offset, header.length)) != header.body_checksum:
            return
        yield Entry(segment, offset, header.length, header.kind, header.type, header.id), header
        offset = body_offset + header.length


def read_synced(
    segment: Segment, file: File, end: int, *, bodies: bool
) -> Iterator[tuple[Entry, Header]]:
    reached = SEGMENT_HEADER_BYTES
    for entry, header in _walk(segment, file, end, bodies):
        reached += entry.size
        yield entry, header
    if reached != end:
        raise damaged(segment.path, reached, "a synced record's checksum is wrong")


def recover(directory: Directory, index: Index, summary: bytes, mark: tuple[int, int]) -> Tail:
    """Fill the index and find the end of the last segment. This changes no file."""
    *sealed, last = directory.segments
    if summary:
        restore(index, directory.segments, summary)
    for segment in sealed:
        file = directory.reader(segment)
        if summary:
            _check_file(segment, file)
            continue
        for entry, header in read_synced(segment, file, segment.end, bodies=False):
            index.apply(entry, header.transaction)
    file = directory.reader(last)
    synced, last.end = last.end, SEGMENT_HEADER_BYTES
    write_start = last.end
    for entry, header in _walk(last, file, last.size, bodies=True):
        if not summary or entry.offset >= synced:
            index.apply(entry, header.transaction)
        last.end, write_start = entry.offset + entry.size, header.write_start
    torn = _without_trailing_zeros(file, last.end, last.size)
    if last.end < synced or (_holds_a_later_write(last, torn) and not _has_grown(last, file)):
        raise damaged(last.path, last.end, "a synced record's checksum is wrong")
    if (last.id, last.end) < mark:
        raise CorruptStoreError(
            f"{last.path} has lost data at offset {last.end}: the journal was synced up to offset "
            f"{mark[1]} of segment {mark[0]}. Restore a backup, or delete "
            f"{directory.path / 'mark'} to accept the journal as it is."
        )
    return Tail(write_start, torn)


def _has_grown(segment: Segment, file: File) -> bool:
    """Whether a running writer has put a whole record where there was none a moment ago."""
    header = segment.decode(file.read(segment.end, RECORD_HEADER_BYTES), segment.end)
    if header is None:
        return False
    body = file.read(segment.end + RECORD_HEADER_BYTES, header.length)
    return checksum(body) == header.body_checksum


def _without_trailing_zeros(file: File, start: int, stop: int) -> bytes:
    while stop > start:
        size = min(SLICE_BYTES, stop - start)
        if file.read(stop - size, size) != ZEROS[:size]:
            break
        stop -= size
    return file.read(start, stop - start).rstrip(b"\0")


def _holds_a_later_write(segment: Segment, rest: bytes) -> bool:
    rest += bytes(RECORD_HEADER_BYTES)  # a header may end in zeros
    place = -1
    while (place := rest.find(segment.tag, place + 1)) >= 0:
        header = segment.decode(rest[place : place + RECORD_HEADER_BYTES], segment.end + place)
        if header is not None and header.write_start > segment.end:
            return True
    return False


def repair(directory: Directory, file: File, tail: Tail) -> None:
    """Copy a torn write to the attic, and make sure of what is kept."""
    last = directory.segments[-1]
    if tail.torn:
        attic = directory.keep_in_attic(tail.torn)
        logger.warning(
            "%s: a write at offset %d was torn. Its %d bytes were cut off, and are kept in %s",
            *(last.path, last.end, len(tail.torn), attic),
        )
    # After a failed sync the cache may hold what the disk does not, and only writing again helps.
    if kept := file.read(tail.last_write_start, last.end - tail.last_write_start):
        file.write(tail.last_write_start, kept)
