"""Reading an id back from the store: its head, its snapshot, and the events since."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final

import msgspec

from .._errors import CorruptStoreError, DefinitionError, InvalidValueError
from .._model.ledger import Standing
from .._model.program import Aggregate
from .._model.reconcile import load_stored
from .._model.records import Recorded, open_events, open_records
from .._model.step import fold, unborn
from .._stores.protocol import Receipt, Store, Stream
from .cache import Memory
from .layout import Head, Snapshot, decode_head, decode_snapshot

if TYPE_CHECKING:
    from .deployment import Deployment

# Each page is decoded in one go on the event loop. A first page is smaller, as hundreds of them
# may be fetched together.
_FIRST_PAGE: Final = 256
_PAGE: Final = 2048
_MAX_VERSION: Final = 1 << 62


class Fetch(msgspec.Struct, gc=False):
    """One id's first read, made in a batch with others."""

    deployment: "Deployment"
    id: str
    requests: Sequence[bytes]
    now: float

    head: Head | None = None
    snapshot: Snapshot | None = None
    stream: Stream = Stream((), 0)
    receipts: Sequence[Receipt | None] = ()


def fetch_all(store: Store, fetches: list[Fetch]) -> list[Fetch]:
    """Blocks. No write for these ids can be under way, or else only their state is wanted."""
    sourced = [it for it in fetches if isinstance(it.deployment.program, Aggregate)]
    rows = iter(
        store.get(
            [(it.deployment.spaces.heads, it.id.encode()) for it in fetches]
            + [(it.deployment.spaces.snapshots, it.id.encode()) for it in sourced]
        )
    )
    for fetch, row in zip(fetches, rows, strict=False):
        fetch.head = decode_head(row) if row else None
    ranges = []
    for fetch, row in zip(sourced, rows, strict=True):
        snapshot = decode_snapshot(row) if row else None
        if snapshot is not None and snapshot.code == fetch.deployment.aggregate.state_code:
            fetch.snapshot = snapshot
        after = fetch.snapshot.version if fetch.snapshot else 0
        ranges.append((fetch.deployment.number, fetch.id, after, _FIRST_PAGE))
    for fetch, stream in zip(sourced, store.streams(ranges) if ranges else (), strict=True):
        fetch.stream = stream
    keys = [(it.deployment.number, it.id, request) for it in fetches for request in it.requests]
    receipts = iter(store.receipts(keys, fetches[0].now) if keys else ())
    for fetch in fetches:
        fetch.receipts = [next(receipts) for _ in fetch.requests]
    return fetches


async def load(
    deployment: "Deployment", id: str, requests: Sequence[bytes] = (), *, version: int | None = None
) -> tuple[Memory, Sequence[Receipt | None]]:
    """Where the id stands, or stood at a version, and the receipt of each request."""
    kernel, program = deployment.kernel, deployment.program
    deployment.check_readable(id)
    fetch = Fetch(deployment, id, requests, kernel.clock.seconds())
    await kernel.storage.loader.batched(kernel.fetch_all, fetch)
    head = fetch.head
    standing = unborn(program, kernel.new_life())
    ledger = kernel.catalog.names.with_current_receivers(head.ledger) if head else standing.ledger
    snapshot_due = deployment.first_snapshot_due
    try:
        if isinstance(program, Aggregate):
            start, length, state = await _replay(deployment, fetch, version)
            snapshot_due += start
            standing = Standing(length, state, ledger)
        elif head is not None:
            state = load_stored(program.states, head.state, head.schema) if head.version else None
            standing = Standing(head.version, state, ledger)
    except InvalidValueError as error:
        raise _misfit(deployment, id, error) from None
    return Memory(standing, {}, snapshot_due), fetch.receipts


async def read_records(
    deployment: "Deployment", id: str, after: int, limit: float
) -> tuple[list[Recorded[Any]], int]:
    """A page of an aggregate's events, and how many it has in all."""
    stream = await _read_page(deployment, id, after, limit)
    try:
        return open_records(deployment.aggregate.events, stream.bodies), stream.length
    except InvalidValueError as error:
        raise _misfit(deployment, id, error) from None


async def _replay(
    deployment: "Deployment", fetch: Fetch, until: int | None
) -> tuple[int, int, Any]:
    """The version that the fold began at, the version that it reached, and the state there."""
    program, id, snapshot = deployment.aggregate, fetch.id, fetch.snapshot
    length = fetch.stream.length if until is None else min(until, fetch.stream.length)
    start, state, bodies = 0, program.initial, () if snapshot else fetch.stream.bodies
    if snapshot is not None and snapshot.version <= length:
        with suppress(InvalidValueError):  # The events are the truth; a snapshot is a shortcut.
            state = load_stored(program.states, snapshot.state, snapshot.schema)
            start, bodies = snapshot.version, fetch.stream.bodies
    version = start
    while version < length:
        bodies = bodies or (await _read_page(deployment, id, version, length - version)).bodies
        if not bodies:
            raise CorruptStoreError(
                f"{program.at(id)}: event {version + 1} of {length} is missing. If the id was not "
                "just erased, restore the store from a backup."
            )
        bodies = bodies[: length - version]
        state = fold(program, id, state, open_events(program.events, bodies))
        version, bodies = version + len(bodies), ()
    return start, version, state


async def _read_page(deployment: "Deployment", id: str, after: int, limit: float) -> Stream:
    deployment.check_readable(id)
    storage = deployment.kernel.storage
    threads = storage.loader if limit <= _FIRST_PAGE else storage.readers
    wanted = (deployment.number, id, min(after, _MAX_VERSION), int(min(limit, _PAGE)))
    return await threads.batched(storage.store.streams, wanted)


def _misfit(deployment: "Deployment", id: str, error: InvalidValueError) -> DefinitionError:
    return DefinitionError(
        f"{deployment.program.at(id)}: what is stored does not fit the program: "
        f"{str(error).rstrip('.')}. Add a migration, or deploy the code that wrote it."
    )
