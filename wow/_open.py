"""Opening a runtime: where a location becomes a store, and options take their defaults."""

import math
import random
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from os import PathLike
from types import MappingProxyType

from ._runtime.options import Options
from ._runtime.runtime import Runtime, run_on_store
from ._stores.locations import Tables, store_opener


def open_runtime(
    store: str | PathLike[str],
    *,
    tables: Tables = "create",
    lease: float = 8,
    lane_capacity: int = 4096,
    max_in_flight: int = 65536,
    max_batch: int = 32,
    capacity: int | float = 10_000,
    passivate: float = 30,
    drain: float = 10,
    partitions: int = 300,
    renames: Mapping[str, str] = MappingProxyType({}),
    keep_receipts: float = 7 * 24 * 60 * 60,
    cache_bytes: int | float = 128 * 1024 * 1024,
    cache_count: int | float = math.inf,
    snapshot_every: int | float = 100,
    large_value_chars: int | float = 262_144,
    max_operations: int = 1000,
    retry: float = 0.01,
    sweep: float = 300,
    prune_topics: bool = True,
    drop_unread_topics: bool = False,
    otel: bool = False,
) -> AbstractAsyncContextManager[Runtime]:
    """Open a store, and run programs on it for the length of an ``async with``.

    Leaving the block, with or without an `Exception`, refuses new messages and finishes those
    taken. Cancelling it is a crash: what was answered is durable, and the rest never happened.
    No task or thread outlives the block.

    Args:
        store: The path of a SQLite file, ``"journal:DIRECTORY"``, a ``"postgresql://"`` URL or
            ``"memory:"``. It is created if need be.
        tables: On PostgreSQL, ``"existing"`` runs no DDL, and needs `wow create-tables` first.
        lease: On PostgreSQL, seconds of silence after which other nodes take this one's partitions.
        lane_capacity: Unanswered messages that one id may have before `Busy`.
        max_in_flight: Unanswered messages that the runtime may have before `Busy`.
        max_batch: Waiting messages that a lane takes before the next lane has its turn.
        capacity: Activations past which idle ones passivate early. May be `math.inf`.
        passivate: Idle seconds after which an activation passivates.
        drain: Seconds that leaving the block may take. With 0, every exit is a crash.
        partitions: Parts of the log. It is stored at the first open, and cannot change.
        renames: New names for stored programs, by old name. One that holds nothing is passed over.
        keep_receipts: Seconds for which a retry is recognised. May be `math.inf`.
        cache_bytes: The estimated size of the cache of passivated states.
        cache_count: How many states that cache may hold.
        snapshot_every: Events between an aggregate's snapshots, and more if its state is large
            or its commands queue. With `math.inf` none is taken.
        large_value_chars: The size of a stored value past which a warning is logged.
        max_operations: Operations that may run at once.
        retry: Seconds after which a `Send`, or a pipeline, tries a full receiver again.
        sweep: Seconds between sweeps. With `math.inf` there are only those of `Runtime.sweep`.
        prune_topics: Whether the sweep removes the topic records that all consumers have passed.
        drop_unread_topics: Whether it also empties a topic that has no consumer.
        otel: Emit OpenTelemetry spans and metrics. It needs the ``otel`` extra.

    Raises:
        TypeError, ValueError: An option is of the wrong type, or out of range.
        StoreLockedError: Another runtime has the store open.
        StoreError: The store is not wow's, is of a newer format, or has other ``partitions``.
    """
    options = Options(
        lease=lease,
        lane_capacity=lane_capacity,
        max_in_flight=max_in_flight,
        max_batch=max_batch,
        capacity=capacity,
        passivate=passivate,
        drain=drain,
        partitions=partitions,
        renames=renames,
        keep_receipts=keep_receipts,
        cache_bytes=cache_bytes,
        cache_count=cache_count,
        snapshot_every=snapshot_every,
        large_value_chars=large_value_chars,
        max_operations=max_operations,
        retry=retry,
        otel=otel,
        sweep=sweep,
        prune_topics=prune_topics,
        drop_unread_topics=drop_unread_topics,
    )
    return run_on_store(store_opener(store, tables=tables), options, random.Random())
