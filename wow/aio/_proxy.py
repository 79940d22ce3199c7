"""Objects that live on the Trio thread, as asyncio holds them.

No method is named here. Each crosses by its shape, so a handle's new method needs no new code.
"""

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from functools import lru_cache, partial
from typing import Any, get_args, get_origin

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
    """It runs on the Trio thread, and the callbacks that it awaits run back on the loop."""
    signature = inspect.signature(function)
    callbacks = [it.name for it in signature.parameters.values() if _is_awaited(it.annotation)]

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        if callbacks:
            bound = signature.bind(*args, **kwargs)
            for name in bound.arguments.keys() & callbacks:
                bound.arguments[name] = _on_loop(bridge, bound.arguments[name])
            args, kwargs = bound.args, bound.kwargs
        return partial(function, *args, **kwargs)

    async def call(*args: Any, **kwargs: Any) -> Any:
        return for_asyncio(bridge, await bridge.call(bind(args, kwargs)))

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


def unwrap(value: Any) -> Any:
    """The Trio object behind a proxy, or behind each of a list's."""
    if type(value) in (list, tuple):
        return type(value)(map(unwrap, value))
    return value._target if isinstance(value, Proxy) else value


def _is_awaited(annotation: object) -> bool:
    """Only the annotation can tell: a lambda does not show that it returns a coroutine."""
    return get_origin(annotation) is Awaitable or any(map(_is_awaited, get_args(annotation)))


def _on_loop(bridge: Bridge, given: Any) -> Any:
    if isinstance(given, Mapping):
        return {key: _on_loop(bridge, run) for key, run in given.items()}
    if isinstance(given, Runner):
        return attrs.evolve(given, run=_on_loop(bridge, given.run))
    if not callable(given) or (inspect.isfunction(given) and given in TRIO_FUNCTIONS):
        return given
    return _Callback(bridge, given)


@attrs.frozen
class _Callback:
    """Equal for the same function, so that a repeated deploy is recognised."""

    bridge: Bridge
    function: Callable[..., Awaitable[Any]]

    async def __call__(self, *args: Any) -> Any:
        return await call_on_loop(self.function, *(for_asyncio(self.bridge, arg) for arg in args))
