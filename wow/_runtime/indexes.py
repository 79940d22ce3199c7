"""Keeping a program's indexes whole, by rebuilding them when the code behind them has changed.

A rebuild visits each id through its lane, so it cannot race with a step. The catalog records the
code only once it has finished: one that a crash cuts short starts again at the next deploy.
"""

import logging
from collections.abc import AsyncGenerator
from functools import partial
from typing import TYPE_CHECKING, Final

import trio

from .._errors import WowError
from .._model.program import Aggregate
from .._model.step import reindex
from .committer import copy_of
from .layout import decode_head

if TYPE_CHECKING:
    from .deployment import Deployment

logger = logging.getLogger("wow")

_PAGE: Final = 256


class Indexes:
    def __init__(self, deployment: "Deployment", *, whole: bool) -> None:
        self._deployment = deployment
        self._finished = trio.Event()
        self._failure: WowError | None = None
        if whole:
            self._finished.set()
        else:
            deployment.kernel.services.start_soon(self._rebuild, name="wow index rebuild")

    async def wait_until_whole(self) -> None:
        await self._finished.wait()
        if self._failure is not None:
            raise copy_of(self._failure, f"{self._deployment.program.name}'s indexes are not built")

    async def _rebuild(self) -> None:
        deployment = self._deployment
        program, kernel = deployment.program, deployment.kernel
        self._failure = kernel.why_closed(program.name)
        try:
            async for ids in id_pages(deployment, "", _PAGE):
                letters = [deployment.nudge(id, partial(reindex, program)) for id in ids]
                for letter in letters:
                    await letter.wait()
            await kernel.catalog.amend(program.name, index_code=program.index_code)
            self._failure = None
        except WowError as error:
            self._failure = error
            logger.error(
                "%s's indexes could not be rebuilt (%s). Queries raise the error until the next "
                "deploy.",
                program.name,
                type(error).__name__,
            )
        finally:
            self._finished.set()


async def id_pages(
    deployment: "Deployment", after: str, size: int
) -> AsyncGenerator[list[str], None]:
    """The ids that exist, in order. A page may be empty."""
    storage = deployment.kernel.storage
    if isinstance(deployment.program, Aggregate):
        while ids := await storage.read(storage.store.stream_ids, deployment.number, after, size):
            yield ids
            after = ids[-1]
    else:
        async for rows in storage.pages(deployment.spaces.heads, after.encode() + b"\0", size=size):
            yield [key.decode() for key, head in rows if decode_head(head).version]
