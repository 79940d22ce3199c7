"""Upkeep that goes a step at a time, so that commits can come between."""

from collections.abc import Iterator
from typing import Final, TypeAlias

# Each step gives its effort, in units of about a microsecond.
Job: TypeAlias = Iterator[int]

_MERGE_RATIO: Final = 4


def merge_start(counts: list[int]) -> int | None:
    """Of runs with these sizes, oldest first, the first of those worth merging into one."""
    newer = sum(counts)
    for place, count in enumerate(counts):
        newer -= count
        if newer and newer >= _MERGE_RATIO * count:
            return place
    return None
