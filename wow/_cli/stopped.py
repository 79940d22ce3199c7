"""The actions that need no application code, on a store that no runtime has open."""

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from secrets import token_hex
from time import time

import attrs
import trio
from msgspec.structs import replace

from .._errors import NotFound, StoreLockedError
from .._open import open_runtime
from .._runtime.reading.cursors import ConsumerRows, Registration, is_pruned, resumed
from .._runtime.runtime import Runtime
from .._stores.protocol import Change, RowWrite, Store
from .._transfer.whole import sole_writer
from .exits import Exit, Failure
from .stores import find_program, reading, settings_of


@attrs.frozen
class Stopped:
    location: str

    def maintain(self, chore: Callable[[Runtime], Awaitable[None]], *, prune: bool = False) -> None:
        """Topics are pruned only on request: the application may be one that keeps them whole."""
        with reading(self.location) as store:
            if (settings := settings_of(store)) is None:
                return

        async def maintain() -> None:
            async with open_runtime(
                self.location, partitions=settings.partitions, sweep=math.inf, prune_topics=prune
            ) as runtime:
                await chore(runtime)

        with _explaining_the_lock():
            trio.run(maintain)

    @contextmanager
    def consumer(self, program: str, name: str) -> Iterator["StoredConsumer"]:
        with (
            reading(self.location),  # which, unlike a writer, creates nothing
            _explaining_the_lock(),
            sole_writer(self.location) as store,
        ):
            number = find_program(store, program).number
            rows = ConsumerRows(number, name)
            if (registration := rows.registration(store)) is None:
                raise NotFound(f"{program}'s consumer {name!r} does not exist.")
            yield StoredConsumer(store, number, rows, registration)


@attrs.frozen
class StoredConsumer:
    _store: Store
    _number: int
    _rows: ConsumerRows
    _registration: Registration

    def resume(self, id: str | None, *, skip: bool) -> int:
        changes = resumed(self._rows.parked(self._store, id), skip=skip)
        self._write(self._rows.to_park(changes))
        return len(changes)

    def reset(self, *, to_end: bool) -> None:
        store, rows, topic = self._store, self._rows, self._registration.topic
        if not to_end and is_pruned(store, self._number, topic):
            problem = f"Topic {topic!r} has been pruned, so it has no beginning. Use --to end."
            raise Failure(Exit.REFUSED, problem)
        anew = replace(self._registration, life=token_hex(12))
        position = store.last_position() if to_end else 0
        self._write(rows.to_start_afresh(store, anew, position))

    def remove(self) -> None:
        self._write(self._rows.to_remove(self._store))

    def _write(self, rows: list[RowWrite]) -> None:
        self._store.commit([Change(0, "", rows=rows)], time())


@contextmanager
def _explaining_the_lock() -> Iterator[None]:
    try:
        yield
    except StoreLockedError:
        raise Failure(
            Exit.REFUSED,
            "An application has this store open. Give its query server, wow://HOST:PORT, in place "
            "of the store, or stop it first.",
        ) from None
