"""What can be learned from a program's functions: their annotations, and their source."""

import collections.abc
import functools
import inspect
import linecache
import operator
import secrets
import sys
import types
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from typing import Any, Final

from .._codec import scopes
from .._errors import DefinitionError

_CONSTANTS: Final = (str, bytes, int, float, Decimal, date, timedelta)


def annotation(function: Callable[..., object], role: str, form: str, parameter: str) -> object:
    """The type of one parameter of a function whose parameters should be those listed in `form`."""
    expected = form.split(", ")
    signature = check_call(function, role, form)
    found = list(signature.parameters.values())[expected.index(parameter) :][:1]
    if not found or found[0].annotation is inspect.Parameter.empty:
        name = found[0].name if found else parameter
        raise DefinitionError(
            f"{role}'s parameter {name!r} has no annotation. wow reads the {parameter} type from "
            f"it, so write {name}: YourType"
        )
    return _resolve(function, role, found[0].annotation)


def result_annotation(function: Callable[..., object], role: str) -> object:
    """The type that a function of the state returns, or `object` if it does not say."""
    written = check_call(function, role, "state").return_annotation
    return object if written is inspect.Signature.empty else _resolve(function, role, written)


def check_call(function: Callable[..., object], role: str, form: str) -> inspect.Signature:
    if isinstance(function, operator.attrgetter):
        return inspect.signature(lambda state: None)  # It has none of its own before Python 3.13.
    try:
        signature = scopes.signature(function)
        signature.bind(*form.split(", "))
    except (TypeError, ValueError):
        raise DefinitionError(f"{role} must be a function of ({form}), got {function!r}") from None
    if role != "decide" and is_async(function):
        raise DefinitionError(f"{role} must not be async. Return a Run from work to do I/O")
    return signature


def is_async(function: Callable[..., object]) -> bool:
    """Whether calling it gives an awaitable, by its definition or by its annotation."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(_innermost(function)):
        return True
    written = scopes.signature(function).return_annotation
    if isinstance(written, typing.ForwardRef):
        written = written.__forward_arg__
    if isinstance(written, str):
        return written.partition("[")[0].endswith(("Awaitable", "Coroutine"))
    return typing.get_origin(written) in (collections.abc.Awaitable, collections.abc.Coroutine)


def source_of(function: Callable[..., object]) -> str:
    """Text that changes when the function, or anything else in its module, does."""
    if isinstance(function, operator.attrgetter):
        return repr(function)
    inner = _innermost(function)
    try:
        module, line = inspect.findsource(inner)
    except (OSError, TypeError):
        # With no source there is no telling what has changed, so assume that something has.
        return secrets.token_hex()
    return f"{inner.__qualname__}:{line}\n{''.join(module)}"


def source_and_constants_of(function: Callable[..., object]) -> str:
    """`source_of`, for a function that may have been made by a factory."""
    inner, given = _innermost(function), inspect.unwrap(function)
    values = [*(getattr(inner, "__defaults__", None) or ())]
    values += (getattr(inner, "__kwdefaults__", None) or {}).values()
    if isinstance(given, functools.partial):
        values += [*given.args, *given.keywords.values()]
    for cell in getattr(inner, "__closure__", None) or ():
        with suppress(ValueError):  # Its variable has yet to be assigned.
            values.append(cell.cell_contents)
    return source_of(function) + repr([it for it in values if isinstance(it, _CONSTANTS)])


def module_sources(classes: Iterable[type]) -> list[list[str]]:
    modules = [sys.modules.get(name) for name in sorted({cls.__module__ for cls in classes})]
    return [linecache.getlines(getattr(module, "__file__", None) or "") for module in modules]


def _innermost(function: Callable[..., object]) -> Any:
    inner = inspect.unwrap(function)
    if isinstance(inner, functools.partial):
        return _innermost(inner.func)
    return inner if inspect.isroutine(inner) or inspect.isclass(inner) else type(inner).__call__


def _resolve(function: Callable[..., object], role: str, written: object) -> object:
    holder = types.SimpleNamespace(__annotations__={"it": written})
    inner = _innermost(function)
    names, local = getattr(inner, "__globals__", {}), scopes.local_names(inner)
    try:
        return typing.get_type_hints(holder, names, local, include_extras=True)["it"]
    except Exception as error:
        raise DefinitionError(
            f"{role}'s annotation {written!r} cannot be resolved ({error}). Define or import its "
            "types at the top level of the module, before the program and not under TYPE_CHECKING"
        ) from None
