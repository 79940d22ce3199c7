"""The commands that read a store. They need no application code, and show values as stored."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, Final, TypeVar

import click
import msgspec

from .._errors import NotFound
from .._model.ledger import Ledger
from .._model.records import Envelope
from .._runtime.inspection import Inspection, inspect_ledger
from .._runtime.layout import (
    Head,
    Listing,
    Spaces,
    decode_head,
    decode_snapshot,
    id_pages,
    row_pages,
)
from .._runtime.names import read_names
from .._runtime.reading.cursors import registrations
from .._runtime.reading.status import ConsumerStatus, list_consumers
from .._stores.protocol import Store
from .exits import Exit, Failure
from .screen import Cell, Screen, json_option
from .stores import (
    find_program,
    find_programs,
    id_argument,
    name,
    program_argument,
    reading,
    store_argument,
)
from .text import as_value

T = TypeVar("T")

_TABLE_ROWS: Final = 100
_PAGE: Final = 1000
_decode_envelope: Final = msgspec.json.Decoder(Envelope).decode

_any_program: Final = click.argument("program", type=name, required=False)
_limit_option: Final = click.option(
    "--limit",
    type=click.IntRange(1, 2**62),
    metavar="N",
    help=f"The most to list: by default {_TABLE_ROWS}, or all with --json.",
)


@click.command()
@store_argument
@json_option
def programs(store: str, screen: Screen) -> None:
    """List the programs, with their sizes."""
    with reading(store) as opened, screen.progress("Counting"):
        sizes = [_size(opened, *it) for it in read_names(opened).programs.items()]

    def row(size: dict[str, Any]) -> dict[str, Cell]:
        topics = [f"{topic} ({count:,})" for topic, count in size["topics"].items()]
        return size | {"topics": topics or None, "migrations": size["migrations"] or None}

    screen.listing(sizes, row, empty="No program has been deployed.")


def _size(store: Store, program: str, listing: Listing) -> dict[str, Any]:
    is_aggregate = listing.kind == "aggregate"
    return {
        "program": program,
        "kind": listing.kind,
        "ids": sum(map(len, id_pages(store, listing, size=10 * _PAGE))),
        "events": store.count_log(listing.number, 0) if is_aggregate else None,
        "suspended": sum(map(len, row_pages(store, Spaces(listing.number).suspended))),
        "consumers": len(registrations(store, listing.number)),
        "migrations": listing.schema,
        "topics": {topic: store.count_log(log, 0) for topic, log in listing.topics.items()},
    }


@click.command()
@store_argument
@program_argument
@click.option("--after", type=name, metavar="ID", help="Start after this id.")
@_limit_option
@json_option
def ids(store: str, program: str, after: str | None, limit: int | None, screen: Screen) -> None:
    """List a program's ids."""
    with reading(store) as opened:
        pages = id_pages(opened, find_program(opened, program), after or "", _PAGE)
        items = ({"id": id} for id in chain.from_iterable(pages))
        _list_some(screen, items, limit, dict, "There are no ids.", "--after and the last id")


@click.command()
@store_argument
@program_argument
@id_argument
@json_option
def show(store: str, program: str, id: str, screen: Screen) -> None:
    """Show one id, with its work and its failures.

    An aggregate's state takes its code to compute, so its last snapshot is shown instead.
    """
    with reading(store) as opened:
        listing = find_program(opened, program)
        spaces, key = Spaces(listing.number), id.encode()
        row, snapshot_row = opened.get([(spaces.heads, key), (spaces.snapshots, key)])
        head = decode_head(row) if row else Head(0, Ledger(""))
        [stream] = opened.streams([(listing.number, id, 0, 1)])
        ledger = read_names(opened).with_current_receivers(head.ledger)
    version = max(head.version, stream.length)
    if not version and not ledger.held:
        raise _not_found(program, id)
    holder = decode_snapshot(snapshot_row) if snapshot_row else head
    state = msgspec.json.decode(holder.state) if holder.state else None
    state_version = holder.version if holder.state else None
    inspection = inspect_ledger(id, version, ledger)
    if screen.json:
        found = {"program": program, "kind": listing.kind, **msgspec.to_builtins(inspection)}
        screen.result(found | {"state": state, "state_version": state_version}, "")
        return
    label = "state" if state_version in (None, version) else f"state at {state_version:,}"
    absent = "none stored; see `wow history`" if version else "not yet created"
    shown = as_value(state) if holder.state else absent
    screen.fields({listing.kind: program, "id": id, "version": version, label: shown})
    _show_work(screen, inspection)


def _show_work(screen: Screen, inspection: Inspection) -> None:
    if rows := [
        {
            "key": key,
            "kind": it.kind,
            "status": it.status,
            "value": as_value(it.value),
            "to": "/".join(it.receiver) if it.receiver else None,
            "due": it.at,
            "failures": it.failures or None,
            "last error": it.last_error,
        }
        for key, it in inspection.work.items()
    ]:
        screen.heading("Work")
        screen.table(rows)
    if (suspension := inspection.suspension) is not None:
        screen.heading("Suspended")
        screen.fields(
            {
                "since": suspension.at,
                "error": suspension.error,
                "message": as_value(suspension.message),
                "from work": suspension.key,
                "sender": suspension.sender,
                "waiting": suspension.waiting,
                "traceback": suspension.traceback.rstrip().split("\n"),
            }
        )


@click.command()
@store_argument
@program_argument
@id_argument
@click.option(
    "--after",
    type=click.IntRange(0, 2**62),
    default=0,
    metavar="VERSION",
    help="Start after this version.",
)
@_limit_option
@json_option
def history(
    store: str, program: str, id: str, after: int, limit: int | None, screen: Screen
) -> None:
    """Show an aggregate's events as a timeline."""

    def row(it: dict[str, Any]) -> dict[str, Cell]:
        return {
            "version": it["version"],
            "at": it["at"],
            "event": as_value(it["event"]),
            "cause": it["causation_id"] or it["request_id"],
        }

    with reading(store) as opened:
        listing = find_program(opened, program)
        if listing.kind != "aggregate":
            raise Failure(
                Exit.USAGE, f"{program} is an entity, and has no history. Use `wow show`."
            )
        if not opened.streams([(listing.number, id, 0, 1)])[0].length:
            raise _not_found(program, id)
        events = _events(opened, listing.number, id, after)
        empty = f"No event follows version {after}."
        _list_some(screen, events, limit, row, empty, "--after and the last version")


def _events(store: Store, number: int, id: str, after: int) -> Iterator[dict[str, Any]]:
    while bodies := store.streams([(number, id, after, _PAGE)])[0].bodies:
        after += len(bodies)
        for it in map(_decode_envelope, bodies):
            yield {
                "version": it.version,
                "at": it.at,
                "event": it.data,
                "schema": it.schema,
                "request_id": it.request_id,
                "sender": it.sender,
                "correlation_id": it.correlation_id or it.request_id,
                "causation_id": it.causation_id,
            }


@click.command()
@store_argument
@_any_program
@_limit_option
@json_option
def suspended(store: str, program: str | None, limit: int | None, screen: Screen) -> None:
    """List the ids that a defect has stopped."""
    with reading(store) as opened:
        listings = find_programs(opened, program).items()
        items = chain.from_iterable(_suspensions(opened, *it) for it in listings)
        _list_some(screen, items, limit, dict, "Nothing is suspended.", "a higher --limit")


def _suspensions(store: Store, program: str, listing: Listing) -> Iterator[dict[str, Any]]:
    spaces = Spaces(listing.number)
    for page in row_pages(store, spaces.suspended, size=_TABLE_ROWS):
        heads = store.get([(spaces.heads, key) for key, _ in page])
        for (key, _), head in zip(page, heads, strict=True):
            # A running application may have resumed or erased it since the page was read.
            if head and (it := decode_head(head).ledger.defect):
                yield {"program": program, "id": key.decode(), "since": it.at, "error": it.error}


@click.command()
@store_argument
@_any_program
@json_option
def consumers(store: str, program: str | None, screen: Screen) -> None:
    """List the consumers, with their lag and their parked ids."""
    with reading(store) as opened:
        find_programs(opened, program)
        statuses = list_consumers(opened, program)
    screen.listing(statuses, consumer_row, empty="There are no consumers.")
    parked: list[dict[str, Cell]] = [
        {
            "program": status.program,
            "consumer": status.name,
            "id": it.id,
            "version": it.version,
            "since": it.at,
            "error": it.error,
            "resumed": "yes" if it.resumed else None,
        }
        for status in statuses
        for it in status.parked
    ]
    if parked and not screen.json:
        screen.heading("Parked")
        screen.table(parked[:_TABLE_ROWS])
        if len(parked) > _TABLE_ROWS:
            screen.note("There are more. To see them, use --json.")


def consumer_row(status: ConsumerStatus) -> dict[str, Cell]:
    return {
        "program": status.program,
        "consumer": status.name,
        "kind": status.kind,
        "reads": "events" if status.topic is None else f"topic {status.topic}",
        "lag": status.lag,
        "parked": len(status.parked),
    }


def _list_some(
    screen: Screen,
    items: Iterator[T],
    limit: int | None,
    row: Callable[[T], dict[str, Cell]],
    empty: str,
    remedy: str,
) -> None:
    screen.listing(islice(items, limit or (None if screen.json else _TABLE_ROWS)), row, empty=empty)
    if next(items, None) is not None:
        screen.note(f"There are more. To see them, use {remedy}.")


def _not_found(program: str, id: str) -> NotFound:
    return NotFound(f"{program} has no id {id!r}. `wow ids` lists those that it has.")


COMMANDS: Final = (programs, ids, show, history, suspended, consumers)
