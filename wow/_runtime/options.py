"""The options of a runtime, checked."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs

from .._limits import check_count, check_seconds, encode_name


def _option(check: Callable[..., None], **limits: object) -> Any:
    check = partial(check, **limits)
    return attrs.field(validator=lambda _, field, value: check(field.name, value))


def _check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def _check_lease(name: str, value: float) -> None:
    check_seconds(name, value)
    if not 0.1 <= value <= 3600:
        raise ValueError(f"{name} must be from 0.1 to 3600 seconds, got {value}")


def _checked_renames(renames: Mapping[str, str]) -> Mapping[str, str]:
    if not isinstance(renames, Mapping):
        raise TypeError(f"renames must map old names to new ones, got {renames!r}")
    for old, new in renames.items():
        encode_name("renames: an old name", old)
        encode_name("renames: a new name", new)
        if old == new:
            raise ValueError(f"renames: {old!r} is mapped to itself. Leave it out")
        if new in renames:
            raise ValueError(
                f"renames: {new!r} is both an old name and a new one. Map each old name straight "
                "to the latest"
            )
    return dict(renames)


@attrs.frozen(kw_only=True)
class Options:
    """`open_runtime` documents these, and holds their defaults."""

    lease: float = _option(_check_lease)
    lane_capacity: int = _option(check_count)
    max_in_flight: int = _option(check_count)
    max_batch: int = _option(check_count)
    capacity: float = _option(check_count, unbounded=True)
    passivate: float = _option(check_seconds)
    drain: float = _option(check_seconds)
    partitions: int = _option(check_count)
    keep_receipts: float = _option(check_seconds, zero=False)
    cache_bytes: float = _option(check_count, least=0, unbounded=True)
    cache_count: float = _option(check_count, least=0, unbounded=True)
    snapshot_every: float = _option(check_count, unbounded=True)
    large_value_chars: float = _option(check_count, unbounded=True)
    max_operations: int = _option(check_count)
    retry: float = _option(check_seconds, zero=False)
    sweep: float = _option(check_seconds, zero=False)
    prune_topics: bool = _option(_check_flag)
    drop_unread_topics: bool = _option(_check_flag)
    otel: bool = _option(_check_flag)
    renames: Mapping[str, str] = attrs.field(factory=dict, converter=_checked_renames)
