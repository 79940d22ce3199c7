"""The options of a runtime, checked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs

from .._limits import check_count, check_seconds


def _option(check: Callable[..., None], **limits: object) -> Any:
    check = partial(check, **limits)
    return attrs.field(validator=lambda _, field, value: check(field.name, value))


@attrs.frozen(kw_only=True)
class Options:
    """`open_runtime` documents these, and holds their defaults."""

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
