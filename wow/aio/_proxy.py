"""Objects that live on the Trio thread, as asyncio holds them.

No method is named here. Each crosses by its shape, so a handle's new method needs no new code.
"""

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from functools import lru_cache, partial
from typing import Any

import attrs

from .._runtime.runner import Runner
from ._blocks import mirror_block
from ._bridge import Bridge
from ._callbacks import TRIO_FUNCTIONS, Job, call_on_loop


class Proxy:
    def __init__(self, bridge: Bridge, target: Any) -> None:
        self._bridge = bridge
        self._target = target

    def __repr__(self) -> str:
        return f"<wow.aio proxy of {self._target!r}>"

    def __dir__(self) -> list[str]:
        return dir(self._target)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if not inspect.ismethod(value):
            return for_asyncio(self._bridge, value)
        method = vars(self)[name] = bridge_function(self._bridge, value)
        return method

    def __aiter__(self) -> "Proxy":
        return Proxy(self._bridge, aiter(self._target))

    async def __anext__(self) -> Any:
        return await _call(self._bridge, partial(anext, self._target))

    def __iter__(self) -> Iterator[Any]:
        yield from self._target

    def __len__(self) -> int:
        return len(self._target)

    def __bool__(self) -> bool:
        return bool(self._target)


def bridge_function(bridge: Bridge, function: Callable[..., Any]) -> Callable[..., Any]:
    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        return partial(
            function,
            *[_for_trio(bridge, value) for value in args],
            **{name: _for_trio(bridge, value) for name, value in kwargs.items()},
        )

    async def call(*args: Any, **kwargs: Any) -> Any:
        return await _call(bridge, bind(args, kwargs))

    def call_sync(*args: Any, **kwargs: Any) -> Any:
        return for_asyncio(bridge, bridge.call_sync(bind(args, kwargs)))

    return call if inspect.iscoroutinefunction(function) else call_sync


def for_asyncio(bridge: Bridge, value: Any) -> Any:
    """Data crosses as it is, and whatever can be awaited on is wrapped."""
    if not _is_async(value.__class__):
        return value
    if isinstance(value, AbstractAsyncContextManager):
        return mirror_block(bridge, value, partial(_entered, bridge))
    if isinstance(value, Awaitable):
        return _call(bridge, lambda: value)
    return Proxy(bridge, value)


async def _call(bridge: Bridge, job: Job) -> Any:
    return for_asyncio(bridge, await bridge.call(job))


def _entered(bridge: Bridge, value: Any) -> Any:
    return Proxy(bridge, value) if _is_async(value.__class__) else value


@lru_cache(maxsize=1024)
def _is_async(kind: type) -> bool:
    if issubclass(kind, AbstractAsyncContextManager | AsyncIterable | Awaitable):
        return True
    is_wows = kind.__module__.partition(".")[0] == "wow"
    return is_wows and bool(inspect.getmembers(kind, inspect.iscoroutinefunction))


def _for_trio(bridge: Bridge, value: Any) -> Any:
    """Proxies are unwrapped, and async functions are made to run on the loop that gave them."""
    kind: Any = type(value)
    if not _may_be_async(kind):
        return value
    if kind is Proxy:
        return value._target
    if kind is list or kind is tuple:
        return kind(item._target if type(item) is Proxy else item for item in value)
    if isinstance(value, Mapping):
        if value and all(isinstance(key, type) for key in value):
            return {key: _runner(bridge, run) for key, run in value.items()}
        return value
    if inspect.iscoroutinefunction(value) or inspect.iscoroutinefunction(kind.__call__):
        return _runner(bridge, value)
    return value


@lru_cache(maxsize=1024)
def _may_be_async(kind: type) -> bool:
    return kind in (Proxy, list, tuple) or issubclass(kind, Mapping | Callable)


def _runner(bridge: Bridge, run: Any) -> Any:
    if isinstance(run, Runner):
        return attrs.evolve(run, run=_runner(bridge, run.run))
    if not callable(run) or (inspect.isfunction(run) and run in TRIO_FUNCTIONS):
        return run
    return _Callback(bridge, run)


@attrs.frozen
class _Callback:
    """Equal for the same function, so that a repeated deploy is recognised."""

    bridge: Bridge
    function: Callable[..., Awaitable[Any]]

    async def __call__(self, *args: Any) -> Any:
        return await call_on_loop(self.function, *(for_asyncio(self.bridge, arg) for arg in args))
