"""Opening a runtime from asyncio."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import ParamSpec, TypeVar, cast

from .. import _open
from .._runtime.runtime import Runtime
from ._bridge import open_bridge
from ._proxy import Proxy, bridge_function, for_asyncio, unwrap

P = ParamSpec("P")
T = TypeVar("T")


def _hosted(
    open_in_trio: Callable[P, AbstractAsyncContextManager[Runtime]],
) -> Callable[P, AbstractAsyncContextManager[Runtime]]:
    @asynccontextmanager
    async def open_runtime(*args: P.args, **kwargs: P.kwargs) -> AsyncIterator[Runtime]:
        """`wow.open_runtime` for an asyncio application. The runtime gets a Trio thread.

        The runtime and its handles have the same methods, to be awaited from asyncio. Runners and
        handlers are asyncio functions, and run on the caller's loop. If a call raises
        `asyncio.CancelledError`, its message had no effect and never will; if it is too late for
        that, the call returns its answer and the cancellation arrives at the next await.

        Leaving the block drains, and cancelling it is a crash. No thread outlives it.
        """
        block = open_in_trio(*args, **kwargs)
        async with open_bridge() as bridge, for_asyncio(bridge, block) as runtime:
            yield runtime

    return open_runtime


open_runtime = _hosted(_open.open_runtime)


def from_trio(runtime: Runtime, function: Callable[P, T]) -> Callable[P, T]:
    """Make an asyncio function of a Trio one, which runs on the thread of a hosted runtime.

    It crosses as a handle's method does, and receives hosted handles as plain Trio ones.
    """
    proxy: object = runtime
    if not isinstance(proxy, Proxy):
        raise TypeError(f"from_trio takes a runtime from wow.aio.open_runtime, got {runtime!r}")
    bridged = bridge_function(proxy._bridge, function)

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return cast("T", bridged(*unwrap(args), **{k: unwrap(v) for k, v in kwargs.items()}))

    return call
