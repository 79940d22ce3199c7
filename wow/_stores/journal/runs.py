"""A run: keys in order with their values, written once, in blocks that are read when wanted."""

import struct
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Final, TypeAlias
from zlib import crc32

import msgspec

from .blocks import BLOCK_BYTES, Blocks, Job, effort_of, spans

Piece: TypeAlias = tuple[
    list[bytes], list[bytes | None]
]  # keys in order, and values or None if deleted

_BLOCK_KEYS: Final = 256
_BLOCKS_A_HASH_BLOCK: Final = 32


class Listing(msgspec.Struct, array_like=True):
    """A run, as the manifest has it."""

    id: int = 0  # of its fences
    count: int = 0


class Fences(msgspec.Struct, array_like=True):
    ids: list[int] = []  # of the blocks
    lasts: list[bytes] = []  # their last keys
    hash_ids: list[int] = []


_FENCES: Final = msgspec.msgpack.Decoder(Fences)
_PIECE: Final = msgspec.msgpack.Decoder(Piece)
_HASHES: Final = msgspec.msgpack.Decoder(list[bytes])


class Run:
    """The last `suffix` bytes of a key are left out of its hash."""

    def __init__(self, blocks: Blocks, suffix: int, listing: Listing) -> None:
        self._blocks = blocks
        self._suffix = suffix
        self.listing = listing
        self._hashes: dict[int, list[bytes]] = {}

    @cached_property
    def fences(self) -> Fences:
        fences: Fences = self._blocks.read(self.listing.id, _FENCES)
        return fences

    def record_ids(self) -> list[int]:
        return [self.listing.id, *self.fences.ids, *self.fences.hash_ids]

    def hashes(self, place: int) -> bytes:
        """Four bytes for each key of a block. They tell, with no read, that a key is not there."""
        id = self.fences.hash_ids[place // _BLOCKS_A_HASH_BLOCK]
        if id not in self._hashes:
            self._hashes[id] = self._blocks.read(id, _HASHES)
        return self._hashes[id][place % _BLOCKS_A_HASH_BLOCK]

    def _block(self, place: int, *, keep: bool) -> Piece:
        piece: Piece = self._blocks.read(self.fences.ids[place], _PIECE, keep=keep)
        return piece

    def find(self, key: bytes, hash: bytes) -> list[bytes | None]:
        """The key's value alone in a list, or an empty list."""
        lasts = self.fences.lasts
        if (place := bisect_left(lasts, key)) < len(lasts) and hash in self.hashes(place):
            keys, values = self._block(place, keep=True)
            if keys[index := bisect_left(keys, key)] == key:
                return [values[index]]
        return []

    def pieces(self, start: bytes, stop: bytes | None, reverse: bool) -> Iterator[Piece]:
        lasts, suffix, hash = self.fences.lasts, self._suffix, None
        if suffix and stop and start[:-suffix] == stop[:-suffix]:
            hash = crc32(start[:-suffix]).to_bytes(4)
        end = len(lasts) if stop is None else bisect_left(lasts, stop) + 1
        places = range(bisect_left(lasts, start), min(end, len(lasts)))
        for place in reversed(places) if reverse else places:
            if hash is None or hash in self.hashes(place):
                keys, values = self._block(place, keep=True)
                span = slice(
                    bisect_left(keys, start), None if stop is None else bisect_left(keys, stop)
                )
                if piece := keys[span]:
                    yield piece, values[span]

    def whole(self) -> Iterator[Piece]:
        """Every piece, leaving the cache to readers."""
        for place in range(len(self.fences.ids)):
            keys, values = self._block(place, keep=False)
            yield keys.copy(), values.copy()

    def write(self, pieces: Iterator[Piece]) -> Job:
        """Fill a new run. It may be read once this has ended, unless its count is 0."""
        blocks, suffix = self._blocks, self._suffix
        fences = self.fences = Fences()
        hashes: list[bytes] = []

        def write_hashes() -> None:
            fences.hash_ids.append(id := blocks.write(hashes))
            self._hashes[id] = hashes.copy()
            hashes.clear()

        with blocks.unlisted(fences.ids), blocks.unlisted(fences.hash_ids):
            for keys, values in self._cut(pieces):
                if keys:
                    fences.ids.append(blocks.write((keys, values)))
                    fences.lasts.append(keys[-1])
                    stems = [key[:-suffix] for key in keys] if suffix else keys
                    hashes.append(struct.pack(f">{len(stems)}I", *map(crc32, stems)))
                    if len(hashes) == _BLOCKS_A_HASH_BLOCK:
                        write_hashes()
                    self.listing.count += len(keys)
                yield max(len(keys), _BLOCK_KEYS, effort_of(values))
        if hashes:
            write_hashes()
        if fences.ids:
            self.listing.id = blocks.write(fences)
            blocks.journal.flush()

    def _cut(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """Regroup pieces into blocks. An empty piece is passed on, so that a step stays short."""
        size = 0
        keys: list[bytes] = []
        values: list[bytes | None] = []
        for more_keys, more_values in pieces:
            keys += more_keys
            values += more_values
            size += sum(map(len, filter(None, more_values)))
            if size > BLOCK_BYTES:
                yield from ((keys[span], values[span]) for span in spans(len(keys), size))
                keys, values, size = [], [], 0
            elif len(keys) >= _BLOCK_KEYS:
                yield keys, values
                keys, values, size = [], [], 0
            elif len(more_keys) < _BLOCK_KEYS // 16:
                yield [], []
        yield keys, values
