"""A report that a health check can ask for at any rate, since asking does no I/O.

The figures that only the store knows are counted in the background, at most once a second, and
only when something may have changed them.
"""

from contextlib import suppress
from typing import TYPE_CHECKING, Final

import attrs
import trio

from .._errors import StoreError
from .._stores.protocol import Store
from .bell import Bell
from .layout import Spaces, row_pages
from .names import read_names
from .reading.status import ConsumerStatus, list_consumers

if TYPE_CHECKING:
    from .kernel import Kernel

_COUNT_EVERY_SECONDS: Final = 1


@attrs.frozen(kw_only=True)
class Health:
    """What `Runtime.health` returns."""

    ok: bool
    """The runtime is taking messages."""
    store_failure: str | None
    """Why the store takes no more writes. The runtime must be opened again."""
    saturation: float
    """The share of ``max_in_flight`` that is in use."""
    suspended: int
    """Ids that wait for an operator. This and ``consumers`` may be about a second old."""
    consumers: tuple[ConsumerStatus, ...]


class Monitor:
    def __init__(self, kernel: "Kernel") -> None:
        self._kernel = kernel
        self.suspended = 0
        self.consumers: tuple[ConsumerStatus, ...] = ()
        self.recount = Bell()

    def health(self) -> Health:
        kernel, failure = self._kernel, self._kernel.committer.failure
        self.recount.ring()  # Another node may have changed what nothing here has.
        return Health(
            ok=kernel.is_open,
            store_failure=str(failure.__cause__) if isinstance(failure, StoreError) else None,
            saturation=kernel.in_flight / kernel.options.max_in_flight,
            suspended=self.suspended,
            consumers=self.consumers,
        )

    async def run(self) -> None:
        storage, committer = self._kernel.storage, self._kernel.committer
        await self.recount.wait()
        while True:
            commits = committer.commits
            with suppress(StoreError):  # Whoever needs the data will be told.
                self.suspended, self.consumers = await storage.read(_count, storage.store)
            await trio.sleep(_COUNT_EVERY_SECONDS)
            if not self.consumers:
                await self.recount.wait()
            elif committer.commits == commits:
                await self._commit_or_request()

    async def _commit_or_request(self) -> None:
        async def ring_on_commit() -> None:
            await self._kernel.committer.next_commit()
            self.recount.ring()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(ring_on_commit)
            await self.recount.wait()
            nursery.cancel_scope.cancel()


def _count(store: Store) -> tuple[int, tuple[ConsumerStatus, ...]]:
    suspended = sum(
        len(page)
        for listing in read_names(store).programs.values()
        for page in row_pages(store, Spaces(listing.number).suspended)
    )
    return suspended, tuple(list_consumers(store))
