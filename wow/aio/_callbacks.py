"""Calling asyncio functions from Trio, on trio-asyncio's loop or on that of an asyncio host."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, Final, ParamSpec, TypeAlias, TypeVar
from weakref import WeakSet

import trio
from trio.lowlevel import RunVar

P = ParamSpec("P")
T = TypeVar("T")

Job: TypeAlias = Callable[[], Awaitable[Any]]
Run: TypeAlias = Callable[[Job], Awaitable[Any]]

# A host's loop serves its whole Trio thread, and trio-asyncio's only the tasks inside `open_loop`.
RUN_ON_HOST: Final[RunVar[Run | None]] = RunVar("wow_run_on_host", None)
_RUN_ON_LOOP: Final[ContextVar[Run]] = ContextVar("wow_run_on_loop")
TRIO_FUNCTIONS: Final[WeakSet[Callable[..., object]]] = WeakSet()  # made by from_asyncio


def from_asyncio(function: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Make a Trio function of an asyncio one, for use under `open_loop` or `open_runtime`.

    Each call is one asyncio task. Cancelling the call cancels the task, and waits for it to clean
    up. Its exception comes out as itself.
    """
    if not callable(function):
        raise TypeError(f"from_asyncio takes an async function, got {function!r}")

    @wraps(function)
    async def on_loop(*args: P.args, **kwargs: P.kwargs) -> T:
        return await call_on_loop(function, *args, **kwargs)

    TRIO_FUNCTIONS.add(on_loop)
    return on_loop


async def call_on_loop(
    function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    run = RUN_ON_HOST.get() or _RUN_ON_LOOP.get(None)
    if run is None:
        raise RuntimeError(
            f"{function!r} needs an asyncio loop. Call it, or deploy the program that does, "
            "inside `async with wow.aio.open_loop()`."
        )
    await trio.lowlevel.checkpoint_if_cancelled()
    try:
        result: T = await run(partial(function, *args, **kwargs))
    except asyncio.CancelledError as error:
        await trio.lowlevel.checkpoint_if_cancelled()
        # This is a BaseException that no Trio scope owns: it would bring down the runtime.
        raise RuntimeError(f"{function!r} was cancelled by other asyncio code") from error
    return result


async def perform(job: Job) -> Any:
    """Even the call is made in the task, since it may need the running loop."""
    return await job()


@asynccontextmanager
async def open_loop() -> AsyncIterator[None]:
    """Run an asyncio loop inside Trio, for the `from_asyncio` functions called in the block.

    Open it outside the runtime, so that operations can use it until the drain is over. It imports
    trio-asyncio, which patches asyncio for the whole process.
    """
    try:
        import trio_asyncio  # type: ignore[import-untyped]
    except (ImportError, AttributeError) as error:
        raise ImportError(
            "wow.aio.open_loop needs trio-asyncio, which runs on Python 3.13 and older. Install "
            "wow[asyncio], or host wow from asyncio with wow.aio.open_runtime."
        ) from error

    # trio-asyncio would wrap the body's exception in two groups, so that is carried around it.
    from_body: BaseException | None = None
    try:
        async with trio_asyncio.open_loop() as loop:
            token = _RUN_ON_LOOP.set(lambda job: loop.run_aio_coroutine(perform(job)))
            try:
                yield
            except BaseException as error:
                from_body = error
            _RUN_ON_LOOP.reset(token)
    except* trio.Cancelled:
        pass  # It is raised again at the next checkpoint.
    if from_body is not None:
        raise from_body
    await trio.lowlevel.checkpoint_if_cancelled()
