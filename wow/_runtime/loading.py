"""Reading an id back from the store: its head, its snapshot, and the events since."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, Final

import msgspec

from .._errors import CorruptStoreError, DefinitionError, InvalidValueError
from .._model.ledger import Ledger, Standing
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
    """One id's first read, or just some of its receipts, made in a batch with others."""

    deployment: "Deployment"
    id: str
    requests: Sequence[bytes] = ()  # whose receipts are wanted
    now: float = 0
    wants_state: bool = True

    head: Head | None = None
    snapshot: Snapshot | None = None
    stream: Stream = Stream((), 0)
    receipts: Sequence[Receipt | None] = ()


def fetch_all(store: Store, fetches: list[Fetch]) -> list[Fetch]:
    """Blocks. It may miss a write that is under way, which a cold lane never has."""
    if cold := [it for it in fetches if it.wants_state]:
        _fetch_states(store, cold)
    keys = [(it.deployment.number, it.id, request) for it in fetches for request in it.requests]
    if keys:
        receipts = iter(store.receipts(keys, max(it.now for it in fetches)))
        for fetch in fetches:
            fetch.receipts = list(islice(receipts, len(fetch.requests)))
    return fetches


def _fetch_states(store: Store, fetches: list[Fetch]) -> None:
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


def restore(fetch: Fetch, until: int | None = None) -> Memory:
    """Where the id stands by its first read alone, which may hold only some of its events."""
    deployment, head = fetch.deployment, fetch.head
    kernel, program = deployment.kernel, deployment.program
    standing = unborn(program, "" if head else kernel.new_life())
    ledger = kernel.catalog.names.with_current_receivers(head.ledger) if head else standing.ledger
    snapshot_due = deployment.first_snapshot_due
    if isinstance(program, Aggregate):
        if (start := _from_snapshot(fetch, ledger, until)) is not None:
            snapshot_due += start.version
            standing = _replay(fetch, start, fetch.stream.bodies, until)
        else:
            bodies = () if fetch.snapshot else fetch.stream.bodies
            standing = _replay(fetch, Standing(0, program.initial, ledger), bodies, until)
    elif head is not None:
        try:
            state = load_stored(program.states, head.state, head.schema) if head.version else None
        except InvalidValueError as error:
            raise _misfit(deployment, fetch.id, error) from None
        standing = Standing(head.version, state, ledger)
    return Memory(standing, {}, snapshot_due)


async def load(fetch: Fetch, until: int | None = None) -> Memory:
    """Where the id stands, or stood at a version."""
    deployment, id = fetch.deployment, fetch.id
    deployment.check_readable(id)
    await deployment.kernel.storage.loader.batched(deployment.kernel.fetch_all, fetch)
    memory = restore(fetch, until)
    await replay_the_rest(fetch, memory, until)
    return memory


async def replay_the_rest(fetch: Fetch, memory: Memory, until: int | None = None) -> None:
    deployment, id = fetch.deployment, fetch.id
    length = fetch.stream.length if until is None else min(until, fetch.stream.length)
    while (version := memory.standing.version) < length:
        page = await _read_page(deployment, id, version, length - version)
        if not page.bodies:
            raise CorruptStoreError(
                f"{deployment.program.at(id)}: event {version + 1} of {length} is missing. If the "
                "id was not just erased, restore the store from a backup."
            )
        memory.standing = _replay(fetch, memory.standing, page.bodies, length)


async def read_records(
    deployment: "Deployment", id: str, after: int, limit: float
) -> tuple[list[Recorded[Any]], int]:
    """A page of an aggregate's events, and how many it has in all."""
    stream = await _read_page(deployment, id, after, limit)
    try:
        return open_records(deployment.aggregate.events, stream.bodies), stream.length
    except InvalidValueError as error:
        raise _misfit(deployment, id, error) from None


def _from_snapshot(fetch: Fetch, ledger: Ledger, until: int | None) -> Standing | None:
    snapshot, states = fetch.snapshot, fetch.deployment.program.states
    if snapshot is None or snapshot.version > fetch.stream.length:
        return None
    if until is None or snapshot.version <= until:
        with suppress(InvalidValueError):  # The events are the truth; a snapshot is a shortcut.
            state = load_stored(states, snapshot.state, snapshot.schema)
            return Standing(snapshot.version, state, ledger)
    return None


def _replay(fetch: Fetch, before: Standing, bodies: Sequence[bytes], until: int | None) -> Standing:
    if until is not None:
        bodies = bodies[: until - before.version]
    if not bodies:
        return before
    program = fetch.deployment.aggregate
    try:
        events = open_events(program.events, bodies)
    except InvalidValueError as error:
        raise _misfit(fetch.deployment, fetch.id, error) from None
    state = fold(program, fetch.id, before.state, events)
    return Standing(before.version + len(bodies), state, before.ledger)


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
