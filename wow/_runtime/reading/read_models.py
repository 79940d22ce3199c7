"""Read models: SQLite tables that follow a log, with each record taking effect exactly once.

A batch's rows commit with a bookmark, and the store's cursor is moved afterwards. So the cursor is
at the bookmark or one batch behind it. A file for which that does not hold is out of step, as
after a reset or a restore, and is rebuilt.
"""

import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import attrs
import trio

from .model_file import Bookmark, ModelFile, open_model_file
from .reader import Batch, Reader
from .readers import Start
from .subscription import Subscription

if TYPE_CHECKING:
    from sqlite_utils import Database

    from ..deployment import Deployment

logger = logging.getLogger("wow")

T = TypeVar("T")


@attrs.frozen
class Recipe:
    path: Path
    handler: Callable[["Database", Batch[Any]], object]
    setup: Callable[["Database"], object]
    version: int | str
    start: Start


class ReadModel(Subscription):
    """A read model that is running. `Consumers.read_model` gives it."""

    _projection: "Projection"
    _view: ModelFile

    async def read(self, look: Callable[["Database"], T]) -> T:
        """Call ``look`` off the event loop, with a read-only view of one moment's tables."""
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self._view.read(look)

    async def query(
        self, sql: str, parameters: Sequence[object] | Mapping[str, object] = ()
    ) -> list[dict[str, Any]]:
        """The rows of a ``SELECT``."""
        bound = dict(parameters) if isinstance(parameters, Mapping) else parameters
        return await self.read(lambda database: list(database.query(sql, bound)))

    async def rebuild(self) -> None:
        """Build the tables afresh from the whole log, and swap them in with one transaction.

        The old ones are served and kept current meanwhile, and stay if this fails or is cancelled.

        Raises:
            DefinitionError: Its topic has been pruned.
        """
        await self._projection.rebuild()

    @asynccontextmanager
    async def _open(
        self,
        deployment: "Deployment",
        opening: AbstractAsyncContextManager[Reader],
        recipe: Recipe,
    ) -> AsyncIterator["Projection"]:
        open_file = partial(open_model_file, recipe.path, inline=deployment.kernel.clock.is_mock)
        owner = f"{deployment.number}/{self.name}"
        async with open_file() as file:
            await file.claim(owner)  # A file that is refused must leave no consumer behind.
            async with opening as reader, open_file(read_only=True) as self._view:
                self._projection = Projection(reader, file, recipe, owner)
                await self._projection.find_place()
                yield self._projection


class Projection:
    def __init__(self, reader: Reader, file: ModelFile, recipe: Recipe, owner: str) -> None:
        self.reader = reader
        self._file = file
        self._recipe = recipe
        self._owner = owner
        self._is_stale = False
        self._writing = trio.Lock()

    async def find_place(self) -> None:
        reader, readers = self.reader, self.reader.kernel.readers
        found = await self._file.claim(self._owner)
        if found is None:
            await readers.start_over(reader, self._recipe.start)
            await self._file.write(self._recipe.setup, self._bookmark(reader.position))
        elif (
            (found.life, found.version) == (reader.registration.life, self._recipe.version)
            and reader.acked in (found.previous, found.position)
            and found.position <= reader.kernel.committer.position
        ):
            await self._move_to(found.position)
        else:
            await readers.start_over(reader, "beginning")
            logger.warning(
                "%s is of another version, or out of step, and is being rebuilt.", reader
            )
            self._is_stale = True

    async def take_turn(self) -> None:
        reader = self.reader
        if self._is_stale:
            await self.rebuild()
        await reader.wait()
        async with self._writing:
            batch = await reader.read(reader.position, reader.kernel.committer.position)
            if batch:
                await self._apply(self._file, batch)
                await self._move_to(batch._through)
            reader.position = batch._through

    async def rebuild(self) -> None:
        reader, kernel = self.reader, self.reader.kernel
        number, path = reader.deployment.number, Path(f"{self._file.path}-rebuild")
        async with kernel.readers.excluding_sweeps(number, wait=True):
            reader.check_open()
            async with kernel.readers.lock:
                await kernel.readers.check_whole(reader.deployment, reader.registration.topic)
            async with open_model_file(path, inline=kernel.clock.is_mock, scratch=True) as new:
                await new.claim(self._owner)
                await new.write(self._recipe.setup, self._bookmark(0))
                position = await self._catch_up(new, 0)
                async with self._writing:
                    position = await self._catch_up(new, position)
                    await new.write(lambda _: None, self._bookmark(position))
                    await self._file.replace_with(new)
                    self._is_stale = False
                    await self._move_to(position)

    async def _catch_up(self, file: ModelFile, position: int) -> int:
        end = self.reader.kernel.committer.position
        while position < end:
            self.reader.check_open()
            if batch := await self.reader.read(position, end):
                await self._apply(file, batch)
            position = batch._through
        return position

    async def _apply(self, file: ModelFile, batch: Batch[Any]) -> None:
        handler = self._recipe.handler
        await file.write(lambda database: handler(database, batch), self._bookmark(batch._through))

    async def _move_to(self, position: int) -> None:
        """Follow the file, which has committed."""
        self.reader.position = position
        if self.reader.acked != position:
            with trio.CancelScope(shield=True):
                await self.reader.ack(position)

    def _bookmark(self, position: int) -> Bookmark:
        life = self.reader.registration.life
        return Bookmark(self._owner, life, self._recipe.version, self.reader.acked, position)
