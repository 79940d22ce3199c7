"""The bytes of segments, records, the control file and the mark: see docs/journal-format.md."""

import struct
from pathlib import Path
from typing import Final

import msgspec
from xxhash import xxh3_64_intdigest

from .._errors import CorruptStoreError, StoreError

FORMAT: Final = 1
ADD, UPDATE, DELETE, PREPARE, COMMIT, ROLLBACK, REPLACE = range(1, 8)

_CHECKSUM_BYTES: Final = 4
# magic, format, user version, identity, file id, size
_SEGMENT: Final = struct.Struct(">8sII16sQI")
# tag, start of the write, body's length, body's checksum, kind, type, id, transaction
_RECORD: Final = struct.Struct(">4sIIIBBQQ")
# magic, format, user version, identity, next file id, count of segments
_CONTROL: Final = struct.Struct(">8sII16sQI")
_LISTED: Final = struct.Struct(">QII")  # file id, size, end
_MARK: Final = struct.Struct(">8s16sQI")  # magic, identity, file id, end

SEGMENT_HEADER_BYTES: Final = _SEGMENT.size + _CHECKSUM_BYTES
RECORD_HEADER_BYTES: Final = _RECORD.size + _CHECKSUM_BYTES
CONTROL_HEAD_BYTES: Final = _CONTROL.size  # each new control file differs in these
# xxhash lets go of the GIL for more than this, and a busy event loop is slow to give it back.
_CHECKSUM_STRIDE: Final = 65_536


def checksum(data: bytes, seed: int = 0) -> int:
    if len(data) <= _CHECKSUM_STRIDE:
        return xxh3_64_intdigest(data, seed) & 0xFFFF_FFFF
    view = memoryview(data)
    for start in range(0, len(data), _CHECKSUM_STRIDE):
        seed = xxh3_64_intdigest(view[start : start + _CHECKSUM_STRIDE], seed)
    return seed & 0xFFFF_FFFF


def _seal(data: bytes, seed: int = 0) -> bytes:
    return data + checksum(data, seed).to_bytes(_CHECKSUM_BYTES)


def _is_sealed(data: bytes, seed: int = 0) -> bool:
    return data == _seal(data[:-_CHECKSUM_BYTES], seed)


def damaged(path: Path, offset: int, finding: str) -> CorruptStoreError:
    return CorruptStoreError(f"{path} is damaged at offset {offset}: {finding}. Restore a backup.")


class Segment:
    """One file of records. It is equal only to itself."""

    def __init__(
        self, directory: Path, control: "Control", id: int, size: int, end: int = 0
    ) -> None:
        self.id = id
        self.path = directory / f"{id:012}.segment"
        self.size = size
        self.end = end or SEGMENT_HEADER_BYTES  # of what is synced
        self.header = _seal(
            _SEGMENT.pack(b"wowjseg\n", FORMAT, control.user_version, control.identity, id, size)
        )
        self.tag = self.header[-_CHECKSUM_BYTES:]
        self._seed = int.from_bytes(self.tag)
        self.live_bytes = 0
        # The older segments whose records would change meaning if this one went before them.
        self.outlives: set[int] = set()

    def encode(self, entry: "Entry", transaction: int, body_checksum: int) -> bytes:
        """The header of a record that will be part of the next write."""
        fields = entry.length, body_checksum, entry.kind, entry.type, entry.id, transaction
        return _seal(_RECORD.pack(self.tag, self.end, *fields), self._seed ^ entry.offset)

    def decode(self, header: bytes, offset: int) -> "Header | None":
        if len(header) == RECORD_HEADER_BYTES and _is_sealed(header, self._seed ^ offset):
            tag, *fields = _RECORD.unpack_from(header)
            if tag == self.tag:
                return Header(*fields)
        return None


class Header(msgspec.Struct, frozen=True, gc=False):
    write_start: int  # all before this was synced when the record was written
    length: int
    body_checksum: int
    kind: int
    type: int
    id: int
    transaction: int


class Entry(msgspec.Struct, eq=False, gc=False):
    """Where a record is. Compaction moves it."""

    segment: Segment
    offset: int
    length: int
    kind: int
    type: int
    id: int

    @property
    def size(self) -> int:
        return RECORD_HEADER_BYTES + self.length


class Control(msgspec.Struct):
    """Which segments make up the journal. Replacing this file commits every change to that."""

    user_version: int
    identity: bytes
    next_file_id: int = 1

    def encode(self, segments: list[Segment], summary: bytes) -> bytes:
        fields = self.user_version, self.identity, self.next_file_id, len(segments)
        listed = b"".join(_LISTED.pack(it.id, it.size, it.end) for it in segments)
        return _seal(_CONTROL.pack(b"wowjctl\n", FORMAT, *fields) + listed + summary)

    def is_foreign(self, header: bytes) -> bool:
        """Whether this is the whole header of another journal's segment."""
        is_whole = len(header) == SEGMENT_HEADER_BYTES and _is_sealed(header)
        return is_whole and _SEGMENT.unpack_from(header)[3] != self.identity


def decode_control(path: Path, data: bytes) -> tuple[Control, list[Segment], bytes]:
    if len(data) < _CONTROL.size or not data.startswith(b"wowjctl\n") or not _is_sealed(data):
        raise damaged(path, 0, "its checksum is wrong")
    _, format, *fields, count = _CONTROL.unpack_from(data)
    if format != FORMAT:
        raise StoreError(
            f"{path.parent} has the newer format {format}, and this version of wow reads format "
            f"{FORMAT}. It was left untouched. Upgrade wow."
        )
    control = Control(*fields)
    stop = _CONTROL.size + count * _LISTED.size
    listed = _LISTED.iter_unpack(data[_CONTROL.size : stop])
    segments = [Segment(path.parent, control, *fields) for fields in listed]
    return control, segments, data[stop:-_CHECKSUM_BYTES]


def encode_mark(control: Control, segment: Segment) -> bytes:
    return _seal(_MARK.pack(b"wowjmrk\n", control.identity, segment.id, segment.end))


def decode_mark(control: Control, data: bytes) -> tuple[int, int] | None:
    """The file id and the offset, unless the mark is damaged or another journal's."""
    if len(data) != _MARK.size + _CHECKSUM_BYTES or not _is_sealed(data):
        return None
    _, identity, file_id, end = _MARK.unpack_from(data)
    return (file_id, end) if identity == control.identity else None
