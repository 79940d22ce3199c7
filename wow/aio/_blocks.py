"""An asyncio ``async with`` over a Trio one."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import trio

from ._bridge import Bridge


@asynccontextmanager
async def mirror_block(
    bridge: Bridge, block: AbstractAsyncContextManager[Any], wrap: Callable[[Any], Any]
) -> AsyncIterator[Any]:
    """One Trio task sits inside the block, and leaves it in the way that the asyncio body does.

    If the block fails by itself, the body is cancelled and the failure raised, as by a TaskGroup.
    """
    task = asyncio.current_task()
    assert task is not None
    earlier_requests = task.cancelling()
    entered: list[Any] = []
    settled, leave = asyncio.Event(), trio.Event()
    from_body: Exception | None = None
    inside = interrupted = False

    async def occupy() -> None:
        async with block as value:
            entered.append(value)
            bridge.to_asyncio.post(settled.set)
            await leave.wait()
            if from_body is not None:
                raise from_body

    def interrupt() -> None:
        nonlocal interrupted
        settled.set()
        interrupted = inside and task.cancel()

    call = bridge.start(occupy)
    call.on_done = interrupt
    try:
        await settled.wait()
        inside = not call.done
        if inside:
            try:
                yield wrap(entered[0])
            finally:
                inside = False
                if interrupted:
                    task.uncancel()
    except Exception as error:
        if call.done and call.error is None:
            raise
        from_body = error
    except BaseException as error:
        bridge.tell(call.cancel)
        await bridge.result(call)
        ours = interrupted and task.cancelling() <= earlier_requests
        if ours and isinstance(error, asyncio.CancelledError):
            return
        raise
    bridge.tell(leave.set)
    await bridge.result(call)
