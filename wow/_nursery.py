"""A nursery for `async with` blocks whose users should not have to know that it is there."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio


@asynccontextmanager
async def open_service_nursery(
    wind_down: Callable[[], Awaitable[None]] | None = None,
) -> AsyncIterator[trio.Nursery]:
    """Cancel the tasks when the body ends, and let its exception out as itself, not in a group.

    `wind_down` runs first, unless the body was cancelled or interrupted.
    """
    from_body: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            try:
                yield nursery
            except BaseException as error:
                from_body = error
            if wind_down is not None and isinstance(from_body, Exception | None):
                await wind_down()
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        _, failures = group.split(trio.Cancelled)
        if failures is not None:
            # Ctrl-C may strike a program's function in one of the tasks, and is still itself.
            if interruption := group.subgroup((KeyboardInterrupt, SystemExit)):
                raise _first_leaf(interruption) from None
            raise
        # A cancellation is raised again at the next checkpoint, so the body's error can go first.
        if from_body is None:
            raise _first_leaf(group) from None
    except trio.Cancelled:
        if from_body is None:
            raise
    if from_body is not None:
        context = from_body.__context__
        try:
            raise from_body
        finally:
            from_body.__context__ = context
            del from_body, context


def _first_leaf(error: BaseException) -> BaseException:
    return _first_leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
