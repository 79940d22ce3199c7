"""Keeping a program's indexes whole, by rebuilding them when the code behind them has changed.

A rebuild visits each id through its lane, so it cannot race with a step. The catalog records the
code only once it has finished: one that a crash cuts short starts again at the next deploy.
"""

import logging
from typing import TYPE_CHECKING

import trio

from .._errors import DefinitionError, WowError
from . import errands
from .letter import copy_of

if TYPE_CHECKING:
    from .deployment import Deployment

logger = logging.getLogger("wow")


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
        program, names = self._deployment.program, self._deployment.kernel.catalog.names
        stored = names.programs.get(names.current(program.name))
        if stored is None or stored.index_target != program.index_code:
            raise DefinitionError(
                f"{program.name}'s indexes now follow other code. Query on a node that has it."
            )
        if self._failure is not None:
            raise copy_of(self._failure, f"{self._deployment.program.name}'s indexes are not built")

    async def _rebuild(self) -> None:
        deployment = self._deployment
        program, kernel = deployment.program, deployment.kernel
        self._failure = kernel.why_closed(program.name)
        try:
            await kernel.cluster.outlast_old_code(deployment)  # It may still be making ids.
            async for ids in deployment.id_pages():
                letters = [errands.post(deployment, id, "reindex") for id in ids]
                for letter in letters:
                    await letter.wait()
            await kernel.catalog.note_indexed(program)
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
