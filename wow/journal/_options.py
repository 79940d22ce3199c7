"""What can be chosen when a journal is opened."""

from typing import Final

import msgspec

from .._limits import check_count
from ._format import RECORD_HEADER_BYTES, SEGMENT_HEADER_BYTES

_LEAST: Final = {
    "segment_bytes": 1024,
    "min_files": 1,
    "pool_size": 0,
    "compact_min_files": 0,
    "compact_percentage": 0,
    "user_version": 0,
}
_MOST: Final = {"segment_bytes": 2**30, "compact_percentage": 90, "user_version": 2**32 - 1}


def check_range(name: str, value: int, least: int, most: int) -> None:
    if type(value) is int and least <= value <= most:
        return
    check_count(name, value, least=least)
    if value > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value:,}")


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """See docs/journal.md. All but `user_version` may differ from one opening to the next."""

    segment_bytes: int = 10 * 1024 * 1024
    min_files: int = 2
    pool_size: int = 2
    compact_min_files: int = 10
    compact_percentage: int = 30
    replaceable: frozenset[int] = frozenset()
    user_version: int = 0

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            check_range(name, getattr(self, name), least, _MOST.get(name, 2**20))
        for type in self.replaceable:
            check_range("a replaceable type", type, 0, 255)

    @property
    def max_body_bytes(self) -> int:
        return self.segment_bytes - SEGMENT_HEADER_BYTES - RECORD_HEADER_BYTES
