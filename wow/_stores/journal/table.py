"""An ordered map: recent writes in memory, over sorted runs of blocks that merge as they grow."""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from math import inf
from typing import Any, Final, TypeAlias
from zlib import crc32

import msgspec

from .blocks import Blocks, encode, spans

Piece: TypeAlias = tuple[list[bytes], list[Any]]  # keys in order, and values or None if deleted
_PIECE_KEYS: Final = 256
_MERGE_RATIO: Final = 4


class Fences(msgspec.Struct, array_like=True):
    """Of each block of a run: its record, its last key, and four bytes of hash for each key."""

    ids: list[int] = []
    lasts: list[bytes] = []
    hashes: list[bytes] = []


class Run(msgspec.Struct, array_like=True, eq=False):
    id: int = 0  # of its fences
    count: int = 0
    horizon: float = -inf  # the receipts that expire by this time are gone
    half_life: float = inf  # by when about half of its receipts expire


_FENCES: Final = msgspec.msgpack.Decoder(Fences)


def hashes_of(keys: Iterable[bytes]) -> bytes:
    return b"".join(map(int.to_bytes, map(crc32, keys), repeat(4)))


class Recent:
    """Writes that are in no run yet. A key is never removed, so new keys are always the last."""

    def __init__(self) -> None:
        self.values: dict[bytes, Any] = {}
        self._keys: list[bytes] = []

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
    """Merge a window at a time. Of equal keys, that of the later layer wins."""
    heads = [(piece, layer) for layer in layers if (piece := next(layer, None))]
    while len(heads) > 1:
        bound = max(h[0][0][0] for h in heads) if reverse else min(h[0][0][-1] for h in heads)
        window: dict[bytes, Any] = {}
        remaining = []
        for (keys, values), layer in heads:
            cut = (bisect_left if reverse else bisect_right)(keys, bound)
            low, high = (keys[:cut], values[:cut]), (keys[cut:], values[cut:])
            taken, left = (high, low) if reverse else (low, high)
            window.update(zip(*taken, strict=True))
            if piece := left if left[0] else next(layer, None):
                remaining.append((piece, layer))
        heads, keys = remaining, sorted(window)
        yield keys, list(map(window.__getitem__, keys))
    for piece, layer in heads:
        yield piece
        yield from layer


class Table:
    """The last `suffix` bytes of a key are left out of its hash."""

    def __init__(self, blocks: Blocks, value: Any, runs: list[Run], suffix: int = 0) -> None:
        self._blocks = blocks
        self._decoder = _DECODERS.get(value) or _DECODERS.setdefault(
            value, msgspec.msgpack.Decoder(tuple[list[bytes], list[value | None]])
        )
        self._suffix = suffix
        self.runs = runs  # oldest first
        self.fences: dict[Run, Fences] = {run: blocks.read(run.id, _FENCES) for run in runs}
        self.growing: list[Run] = []
        self.recent = Recent()
        self.frozen = Recent()  # being written by a checkpoint

    def _block(self, run: Run, place: int) -> Piece:
        keys, values = self._blocks.read(self.fences[run].ids[place], self._decoder)
        if run.horizon > -inf:
            values = [it if it and it.expires > run.horizon else None for it in values]
        return keys, values

    def get(self, key: bytes) -> Any:
        for values in self.recent.values, self.frozen.values:
            if key in values:
                return values[key]
        hash = crc32(key).to_bytes(4)
        for run in reversed(self.runs):
            fences = self.fences[run]
            place = bisect_left(fences.lasts, key)
            if place < len(fences.ids) and hash in fences.hashes[place]:
                keys, found = self._block(run, place)
                if keys[index := bisect_left(keys, key)] == key:
                    return found[index]
        return None

    def _pieces(
        self, run: Run, start: bytes = b"", stop: bytes | None = None, reverse: bool = False
    ) -> Iterator[Piece]:
        fences, hash = self.fences[run], b""
        if self._suffix and stop and start[: -self._suffix] == stop[: -self._suffix]:
            hash = crc32(start[: -self._suffix]).to_bytes(4)
        end = len(fences.ids) if stop is None else bisect_left(fences.lasts, stop) + 1
        places = range(bisect_left(fences.lasts, start), min(end, len(fences.ids)))
        for place in reversed(places) if reverse else places:
            if hash in fences.hashes[place]:
                keys, values = self._block(run, place)
                span = slice(
                    bisect_left(keys, start), None if stop is None else bisect_left(keys, stop)
                )
                if piece := keys[span]:
                    yield piece, values[span]

    def scan(
        self, start: bytes = b"", stop: bytes | None = None, reverse: bool = False
    ) -> Iterator[tuple[bytes, Any]]:
        if stop is not None and stop <= start:
            return
        layers = [self._pieces(run, start, stop, reverse) for run in self.runs]
        layers += [it.pieces(start, stop, reverse) for it in (self.frozen, self.recent)]
        for piece in merged(layers, reverse):
            items = [item for item in zip(*piece, strict=True) if item[1] is not None]
            yield from reversed(items) if reverse else items

    def freeze(self) -> None:
        self.frozen, self.recent = self.recent, Recent()

    def flush(self) -> Iterator[None]:
        if self.frozen.values:
            yield from self._write(self.frozen.pieces(b"", None, False), len(self.runs), [])
            self.frozen = Recent()

    def merge_start(self) -> int | None:
        """The first of the runs that are worth merging into one, if any are."""
        newer = sum(run.count for run in self.runs)
        for place, run in enumerate(self.runs):
            newer -= run.count
            if newer >= _MERGE_RATIO * run.count:
                return place
            if run.horizon >= run.half_life:
                return place
        return None

    def merge(self, start: int) -> Iterator[None]:
        old = self.runs[start:]
        return self._write(merged([self._pieces(run) for run in old]), start, old)

    def _write(self, pieces: Iterator[Piece], place: int, old: list[Run]) -> Iterator[None]:
        run, fences, expiries = Run(), Fences(), array("d")
        self.growing.append(run)
        keys: list[bytes] = []
        values: list[Any] = []
        piece: Piece | None = [], []
        while piece is not None:
            if (piece := next(pieces, None)) is not None:
                more = piece
                if not place and not all(piece[1]):  # nothing older is left for a None to hide
                    kept = {k: v for k, v in zip(*piece, strict=True) if v is not None}
                    more = list(kept), list(kept.values())
                keys += more[0]
                values += more[1]
            if piece is None or len(keys) >= _PIECE_KEYS:
                for span in spans(len(keys), len(encode((keys, values)))):
                    some = keys[span]
                    fences.ids.append(self._blocks.write((some, values[span])))
                    fences.lasts.append(some[-1])
                    stems = [key[: -self._suffix] for key in some] if self._suffix else some
                    fences.hashes.append(hashes_of(stems))
                    expiries.append(getattr(values[span.start], "expires", inf))
                    yield
                run.count += len(keys)
                keys, values = [], []
        if run.count:
            run.id, self.fences[run] = self._blocks.write(fences), fences
            run.half_life = sorted(expiries)[len(expiries) // 2]
            self._blocks.journal.flush()
        self.growing.remove(run)
        self.runs[place : place + len(old)] = [run] if run.count else []
        for gone in old:
            self._blocks.garbage += gone.id, *self.fences.pop(gone).ids

    def record_ids(self) -> list[int]:
        return [id for run in self.runs for id in (run.id, *self.fences[run].ids)]


_DECODERS: Final[dict[Any, msgspec.msgpack.Decoder[Any]]] = {}
