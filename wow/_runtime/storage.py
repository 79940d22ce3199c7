"""A store, and the threads on which the event loop calls it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Final, ParamSpec, TypeVar

import attrs

from .._stores.protocol import Store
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

    async def pages(
        self, space: str, start: bytes = b"", stop: bytes | None = None, *, size: int = 256
    ) -> AsyncIterator[list[tuple[bytes, bytes]]]:
        while page := await self.read(self.store.scan, space, start, stop, size):
            yield page
            start = page[-1][0] + b"\0"


@asynccontextmanager
async def open_storage(open_store: Callable[[], Store], *, inline: bool) -> AsyncIterator[Storage]:
    writer = Threads("writer", inline=inline)
    loader = Threads("loader", inline=inline, batch=_LOADS_IN_A_BATCH)
    readers = Threads("reader", inline=inline, count=_READERS)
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
