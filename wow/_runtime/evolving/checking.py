"""Trying a program on everything that is stored for it, without deploying it or writing."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Final, Literal, NamedTuple

import attrs

from ..._errors import DefinitionError, InvalidValueError, WowError
from ..._model import derived
from ..._model.context import Context
from ..._model.faults import call
from ..._model.ledger import Ledger
from ..._model.program import Aggregate, AnyProgram
from ..._model.reconcile import BrokenRule, load_stored, reconcile
from ..._model.records import open_events
from ..._model.step import fold
from ..._stores.protocol import Store, Stream
from ..layout import Head, Snapshot, Spaces, decode_head, decode_snapshot, id_pages
from ..names import Names, read_names
from .fitting import Fitting

_EVENTS_IN_A_FIRST_PAGE: Final = 64  # of each of a page of ids
_EVENTS_IN_A_PAGE: Final = 4096


@attrs.frozen
class Finding:
    """Something that `Runtime.check` found."""

    id: str
    kind: Literal["fails", "work changes", "snapshot differs"]
    detail: str


def check_program(
    store: Store, program: AnyProgram, operations: Iterable[type] = ()
) -> Iterator[list[Finding]]:
    """Blocks, and yields the findings of each page of ids."""
    names = read_names(store)
    listing = names.programs.get(program.name)
    if listing is None:
        raise DefinitionError(
            f"nothing is stored under the name {program.name!r}, so there is nothing to check. "
            f"The store's programs are {sorted(names.programs)}."
        )
    fitting = Fitting(program, operations)
    fitting.check_listing(listing)
    failing: set[str] = set()
    for page in fitting.misfits(store, names):
        fresh = {id: problem for id, problem in reversed(page) if id not in failing}
        failing.update(fresh)
        yield [Finding(id, "fails", f"{problem}.") for id, problem in sorted(fresh.items())]

    for ids in id_pages(store, listing):
        fitting_ids = [id for id in ids if id not in failing]
        yield [
            finding
            for it in _read(store, program, listing.number, fitting_ids)
            for finding in _check_id(store, program, names, it)
        ]


class _Id(NamedTuple):
    id: str
    head: Head | None
    snapshot: Snapshot | None
    first_page: Stream


def _read(store: Store, program: AnyProgram, number: int, ids: list[str]) -> Iterator[_Id]:
    """With few calls, since each may be a round trip."""
    spaces = Spaces(number)
    heads = store.get([(spaces.heads, id.encode()) for id in ids])
    snapshots: list[bytes | None] = [None] * len(ids)
    streams = [Stream((), 0)] * len(ids)
    if isinstance(program, Aggregate):
        snapshots = store.get([(spaces.snapshots, id.encode()) for id in ids])
        streams = store.streams([(number, id, 0, _EVENTS_IN_A_FIRST_PAGE) for id in ids])
    for id, head, row, stream in zip(ids, heads, snapshots, streams, strict=True):
        snapshot = decode_snapshot(row) if row else None
        yield _Id(id, decode_head(head) if head else None, snapshot, stream)


def _check_id(store: Store, program: AnyProgram, names: Names, stored: _Id) -> Iterator[Finding]:
    id, head = stored.id, stored.head
    ledger = names.with_current_receivers(head.ledger) if head else Ledger("")
    try:
        if isinstance(program, Aggregate):
            number = names.programs[program.name].number
            state, differs_at = _replay(store, program, number, stored)
            if differs_at is not None:
                detail = f"Replaying its first {differs_at:,} events now gives another state."
                yield Finding(id, "snapshot differs", detail)
        elif head is not None and head.version:
            state = load_stored(program.states, head.state, head.schema)
        else:
            return  # It has just been erased.
        derived.index(program, id, state, ledger)
        for name, (function, _) in program.topics.items():
            call(program, id, f"topic {name!r}", function, state)
        wanted = call(program, id, "work", program.work, state) if program.work else {}
        revised = reconcile(program, ledger, wanted, Context(id, datetime.now(UTC)), 0)
    except BrokenRule as error:
        yield Finding(id, "work changes", f"Its next step would be a defect: {error}.")
    except WowError as error:
        yield Finding(id, "fails", str(error))
    else:
        if changes := _work_changes(ledger, revised):
            yield Finding(id, "work changes", f"At its next step, {', '.join(changes)}.")


def _work_changes(before: Ledger, after: Ledger) -> list[str]:
    ending = [f"{key!r} would end" for key in before.work if key not in after.work]
    return ending + [
        f"{key!r} would start{' again' if key in before.work else ''}"
        for key, entry in after.work.items()
        if entry.incarnation > before.incarnations
    ]


def _replay(
    store: Store, program: Aggregate[Any, Any, Any], number: int, stored: _Id
) -> tuple[Any, int | None]:
    """The state from the events alone, and the version of a snapshot that disagrees with them."""
    id, _, snapshot, page = stored
    state, version, differs_at = program.initial, 0, None
    while page.bodies:
        events = open_events(program.events, page.bodies)
        if snapshot is not None and 0 < (cut := snapshot.version - version) <= len(events):
            state, events = fold(program, id, state, events[:cut]), events[cut:]
            with suppress(InvalidValueError):  # A state of another shape cannot be compared.
                if load_stored(program.states, snapshot.state, snapshot.schema) != state:
                    differs_at = snapshot.version
        state = fold(program, id, state, events)
        version += len(page.bodies)
        if version >= page.length:
            break
        [page] = store.streams([(number, id, version, _EVENTS_IN_A_PAGE)])
    return state, differs_at
