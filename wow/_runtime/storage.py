"""A store, and the threads on which the event loop calls it."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Final, ParamSpec, TypeVar

import attrs

from .._stores.protocol import Store
from .layout import row_pages
from .threads import Threads

P = ParamSpec("P")
T = TypeVar("T")

_READERS: Final = 3
_LOADS_IN_A_BATCH: Final = 256


@attrs.frozen
class Storage:
    store: Store
    writer: Threads
    loader: Threads  # for the small reads that many tasks make at once
    readers: Threads  # for the rest, so that a long one holds up no lane

    async def read(self, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.readers.run(partial(method, *args, **kwargs))

    async def write(self, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.writer.finish(partial(method, *args, **kwargs))

    async def get(self, space: str, key: bytes) -> bytes | None:
        return await self.loader.batched(self.store.get, (space, key))

    def walk(self, pages: Iterator[list[T]]) -> AsyncIterator[list[T]]:
        """Run a blocking generator on the readers, so that it can be cancelled between pages."""
        return _Walk(self.readers, pages)

    def pages(
        self, space: str, start: bytes = b"", stop: bytes | None = None, *, size: int = 256
    ) -> AsyncIterator[list[tuple[bytes, bytes]]]:
        return self.walk(row_pages(self.store, space, start, stop, size))


@attrs.frozen
class _Walk(AsyncIterator[list[T]]):
    """Unlike an async generator, this needs no closing when a loop leaves it early."""

    _readers: Threads
    _pages: Iterator[list[T]]

    async def __anext__(self) -> list[T]:
        page: list[T] | None = await self._readers.run(partial(next, self._pages, None))
        if page is None:
            raise StopAsyncIteration
        return page


@asynccontextmanager
async def open_storage(
    open_store: Callable[[], Store], *, inline: bool, threads: Callable[..., Threads] = Threads
) -> AsyncIterator[Storage]:
    writer = threads("writer", inline=inline)
    loader = threads("loader", inline=inline, batch=_LOADS_IN_A_BATCH)
    readers = threads("reader", inline=inline, count=_READERS)
    try:
        store = await writer.finish(open_store)
        try:
            yield Storage(store, writer, loader, readers)
        finally:
            await loader.aclose()
            await readers.aclose()
            await writer.finish(store.close)
    finally:
        await writer.aclose()
