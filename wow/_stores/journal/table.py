"""An ordered map: recent writes in memory, over sorted runs that merge as they grow."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Generator, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any, Final

from .filter import hash_of
from .jobs import Job, merge_start
from .runs import Listing, Piece, Run
from .volumes import Library

_PIECE_KEYS: Final = 256
_SORT_KEYS: Final = 4096
_WINDOW_KEYS: Final = 512


class Recent:
    """Writes that are in no run yet. A key is never removed, so new keys are always the last."""

    def __init__(self) -> None:
        self.values: dict[bytes, Any] = {}
        self._keys: list[bytes] = []

    def sort(self) -> Job:
        """Do in steps what `pieces` would do at once. No key is added meanwhile."""
        unsorted = list(self.values)
        keys: list[bytes] = []
        for start in range(0, len(unsorted), _SORT_KEYS):
            keys += (some := sorted(unsorted[start : start + _SORT_KEYS]))
            yield len(some) // 4
        keys.sort()
        self._keys = keys
        yield len(keys) // 8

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
    """The last `suffix` bytes of a key are left out of the filters of its runs."""

    def __init__(self, library: Library, listings: Sequence[Listing] = (), suffix: int = 0) -> None:
        self._library = library
        self._suffix = suffix
        self.runs = [Run(library, it) for it in listings]  # oldest first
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
        hash = hash_of(key)
        for run in reversed(self.runs):
            if run.filter.may_hold(hash) and (found := run.find(key)):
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
            pieces, count = self.frozen.pieces(b"", None, False), len(self.frozen.values)
            written = yield from self._write(pieces, count, is_oldest=not self.runs)
            self.runs += written
            self.frozen = Recent()

    def upkeep(self) -> Job | None:
        """The merge that is worth doing, if any, of the runs newer than those being merged."""
        idle = list(takewhile(lambda run: not run.is_merging, reversed(self.runs)))[::-1]
        start = merge_start([run.listing.count for run in idle])
        return None if start is None else self.merge(idle[start:])

    def clear(self) -> None:
        """No job may be under way."""
        for run in self.runs:
            self._library.discard(run.listing.id)
        self.runs, self.recent = [], Recent()

    def merge(self, old: list[Run]) -> Job:
        for run in old:
            run.is_merging = True
        return self._replace(old) if old else iter(())

    def _replace(self, old: list[Run]) -> Job:
        pieces = merged([run.pieces(b"", None, False) for run in old])
        count = sum(run.listing.count for run in old)
        written = yield from self._write(pieces, count, is_oldest=old[0] is self.runs[0])
        place = self.runs.index(old[0])
        self.runs[place : place + len(old)] = written
        for gone in old:
            self._library.discard(gone.listing.id)

    def _write(
        self, pieces: Iterator[Piece], most: int, *, is_oldest: bool
    ) -> Generator[int, None, list[Run]]:
        """Gives the run, or none if it would be empty."""
        if is_oldest:  # under it there is nothing left for a None to hide
            pieces = map(_without_deleted, pieces)
        run = Run(self._library, Listing())
        yield from run.write(pieces, most, self._suffix)
        return [run] if run.listing.count else []
