"""The sweep removes what nobody can need any more: expired receipts, and records all have read.

It works from what is stored, so it serves programs that are not deployed too.
"""

import logging
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

import msgspec
import trio

from ..layout import PRESENT, Listing
from .cursors import ConsumerRows, pruned_key, registrations
from .pages import entries, read_page

if TYPE_CHECKING:
    from ..kernel import Kernel

logger = logging.getLogger("wow")

_BATCH: Final = 500
_LONGEST_WATCH_SECONDS: Final = 365 * 24 * 60 * 60


async def run_sweeper(kernel: "Kernel") -> None:
    """Sweep at each interval that saw a commit.

    Without commits only receipts can fall due, so the pauses double, and end once the last of
    them has expired. An idle runtime then has no deadline at all.
    """
    interval, committer = kernel.options.sweep, kernel.committer
    watch = min(kernel.options.keep_receipts, _LONGEST_WATCH_SECONDS)
    seen, idle = -1, 0.0
    while interval != math.inf and kernel.is_open:
        start = trio.current_time()
        await trio.sleep(interval)
        with trio.move_on_at(start + min(idle, watch - idle) if idle <= watch else math.inf):
            while committer.commits == seen and kernel.is_open:
                await committer.next_commit()
        idle = idle + trio.current_time() - start if committer.commits == seen else 0
        seen = committer.commits
        try:
            await sweep(kernel)
        except Exception as error:
            if kernel.is_open:
                logger.warning("The sweep failed, and the next one will try again: %s", error)


async def sweep(kernel: "Kernel") -> None:
    storage = kernel.storage
    await trio.lowlevel.checkpoint_if_cancelled()
    while await storage.write(storage.store.expire, kernel.clock.seconds(), _BATCH):
        await trio.lowlevel.checkpoint_if_cancelled()
    for listing in list(kernel.catalog.names.programs.values()):
        await _prune_program(kernel, listing, listing.topics if kernel.options.prune_topics else ())


async def compact(kernel: "Kernel") -> None:
    """Rewrite the store's files, without the erased ids of which every consumer has been told."""
    await trio.lowlevel.checkpoint_if_cancelled()
    for listing in list(kernel.catalog.names.programs.values()):
        await _prune_program(kernel, listing, ())
    await kernel.storage.write(kernel.storage.store.compact)


class _Verdict(msgspec.Struct, frozen=True):
    doomed: list[int]
    resume_after: int | None


async def _prune_program(kernel: "Kernel", listing: Listing, topics: Iterable[str]) -> None:
    async with kernel.readers.excluding_sweeps(listing.number, wait=False) as is_alone:
        if is_alone:
            await kernel.cluster.catch_up()
            for topic in None, *topics:
                await _prune(kernel, listing, topic)


async def _prune(kernel: "Kernel", listing: Listing, topic: str | None) -> None:
    """Prune a topic or, with None, the program's erasures."""
    storage, readers = kernel.storage, kernel.readers
    log = listing.erasures if topic is None else listing.topics[topic]
    end = kernel.committer.position
    after: int | None = 0
    while after is not None:
        async with readers.lock:
            verdict = await storage.read(_judge, kernel, listing, topic, after, end)
            if verdict.doomed:
                if topic is not None:
                    await _note_pruned(kernel, pruned_key(listing.number, topic))
                await storage.write(storage.store.prune, log, verdict.doomed, readers.lock.lease)
        after = verdict.resume_after


async def _note_pruned(kernel: "Kernel", key: tuple[str, bytes]) -> None:
    if await kernel.storage.get(*key) is None:
        await kernel.committer.write([(*key, PRESENT)], kernel.readers.lock.lease)


def _judge(kernel: "Kernel", listing: Listing, topic: str | None, after: int, end: int) -> _Verdict:
    """Which of the next page's records no consumer needs. It blocks."""
    store = kernel.storage.store
    log = listing.erasures if topic is None else listing.topics[topic]
    consumers = [
        ConsumerRows(listing.number, name)
        for name, registration in registrations(store, listing.number).items()
        if topic is None or registration.topic == topic
    ]
    if not (consumers or topic is None or kernel.options.drop_unread_topics):
        return _Verdict([], None)
    # Cursors are read first: an id is parked by the commit that takes the cursor past it.
    cursors = [rows.cursor(store, kernel.options.partitions) for rows in consumers]
    end = min([end, *(cursor.ceiling for cursor in cursors)])
    page = read_page(store, log, after, end, _BATCH)
    parked = [rows.parked(store) for rows in consumers] if topic and page.positions else []
    doomed = [
        position
        for id, position in entries(listing, log, page)
        if all(cursor.has_passed(id, position) for cursor in cursors)
        and not any(id in ids and ids[id].position <= position for ids in parked)
    ]
    return _Verdict(doomed, page.through if page.through < end else None)
