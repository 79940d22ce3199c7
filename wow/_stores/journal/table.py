"""An ordered map: recent writes in memory, over sorted runs that merge as they grow."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Final
from zlib import crc32

from .blocks import Blocks, Job, merge_start, sort_in_steps
from .runs import Listing, Piece, Run

_PIECE_KEYS: Final = 256
_WINDOW_KEYS: Final = 512


class Recent:
    """Writes that are in no run yet. A key is never removed, so new keys are always the last."""

    def __init__(self) -> None:
        self.values: dict[bytes, Any] = {}
        self._keys: list[bytes] = []

    def sort(self) -> Job:
        """Do in steps what `pieces` would do at once. No key is added meanwhile."""
        self._keys = yield from sort_in_steps(list(self.values))

    def pieces(self, start: bytes, stop: bytes | None, reverse: bool) -> Iterator[Piece]:
        keys = self._keys
        new = list(islice(reversed(self.values), len(self.values) - len(keys)))
        if len(new) > _PIECE_KEYS:
            keys += new
            keys.sort()
        else:
            for key in new:
                insort(keys, key)
        end = len(keys) if stop is None else bisect_left(keys, stop)
        places = range(bisect_left(keys, start), end, _PIECE_KEYS)
        for place in reversed(places) if reverse else places:
            piece = keys[place : min(place + _PIECE_KEYS, end)]
            yield piece, list(map(self.values.__getitem__, piece))


def merged(layers: list[Iterator[Piece]], reverse: bool = False) -> Iterator[Piece]:
    """Merge a window at a time. Of equal keys, that of the later layer wins.

    The layers' pieces are used up, so they must be nobody else's.
    """
    heads = [(piece, layer) for layer in layers if (piece := next(layer, None))]
    while len(heads) > 1:
        if reverse:
            bound = max(keys[0] for (keys, _), _ in heads)
        else:
            share = _WINDOW_KEYS // len(heads)
            bound = min(keys[min(share, len(keys) - 1)] for (keys, _), _ in heads)
        window: dict[bytes, Any] = {}
        remaining = []
        for (keys, values), layer in heads:
            cut = (bisect_left if reverse else bisect_right)(keys, bound)
            taken = slice(cut, None) if reverse else slice(cut)
            window.update(zip(keys[taken], values[taken], strict=True))
            del keys[taken], values[taken]
            if piece := (keys, values) if keys else next(layer, None):
                remaining.append((piece, layer))
        heads, keys = remaining, sorted(window)
        yield keys, list(map(window.__getitem__, keys))
    for piece, layer in heads:
        yield piece
        yield from layer


def _without_deleted(piece: Piece) -> Piece:
    if all(piece[1]):
        return piece
    kept = {key: value for key, value in zip(*piece, strict=True) if value is not None}
    return list(kept), list(kept.values())


class Table:
    def __init__(self, blocks: Blocks, listings: Sequence[Listing] = (), suffix: int = 0) -> None:
        self._blocks = blocks
        self._suffix = suffix
        self.runs = [Run(blocks, suffix, it) for it in listings]  # oldest first
        self.recent = Recent()
        self.frozen = Recent()  # being written by a checkpoint

    def listings(self) -> list[Listing]:
        return [run.listing for run in self.runs]

    @property
    def is_empty(self) -> bool:
        """Of deleted keys too."""
        return not (self.runs or self.recent.values or self.frozen.values)

    def get(self, key: bytes) -> bytes | None:
        values: dict[bytes, bytes | None]
        for values in self.recent.values, self.frozen.values:
            if key in values:
                return values[key]
        hash = crc32(key).to_bytes(4)
        for run in reversed(self.runs):
            if found := run.find(key, hash):
                return found[0]
        return None

    def scan(
        self, start: bytes = b"", stop: bytes | None = None, reverse: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        if stop is not None and stop <= start:
            return
        layers = [it.pieces(start, stop, reverse) for it in self.runs]
        layers += [
            it.pieces(start, stop, reverse) for it in (self.frozen, self.recent) if it.values
        ]
        for piece in merged(layers, reverse):
            items = [(key, value) for key, value in zip(*piece, strict=True) if value is not None]
            yield from reversed(items) if reverse else items

    def freeze(self) -> None:
        self.frozen, self.recent = self.recent, Recent()

    def flush(self) -> Job:
        if self.frozen.values:
            yield from self.frozen.sort()
            yield from self._write(self.frozen.pieces(b"", None, False), len(self.runs), [])
            self.frozen = Recent()

    def upkeep(self) -> Job | None:
        start = merge_start([run.listing.count for run in self.runs])
        return None if start is None else self.merge(start)

    def clear(self) -> None:
        """No job may be under way."""
        for run in self.runs:
            self._blocks.garbage += run.record_ids()
        self.runs, self.recent = [], Recent()

    def merge(self, start: int) -> Job:
        old = self.runs[start:]
        return self._write(merged([run.whole() for run in old]), start, old)

    def _write(self, pieces: Iterator[Piece], place: int, old: list[Run]) -> Job:
        run = Run(self._blocks, self._suffix, Listing())
        # Under the oldest run there is nothing left for a None to hide.
        yield from run.write(pieces if place else map(_without_deleted, pieces))
        self.runs[place : place + len(old)] = [run] if run.listing.count else []
        for gone in old:
            self._blocks.garbage += gone.record_ids()
