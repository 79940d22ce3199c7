"""Reading annotations that Python has put off: strings, and from 3.14 all of them."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    def signature(function: Callable[..., object]) -> inspect.Signature:
        """An annotation that wow does not read may name what only a type checker imports."""
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

else:
    signature = inspect.signature


def local_names(definition: Any) -> dict[str, object]:
    """The variables of the functions around a class or a function, as far as they still run.

    A string annotation keeps no hold on its scope, so the stack is the only place to find them.
    """
    scopes = set()
    scope = definition.__qualname__
    while scope := scope.rpartition(".<locals>.")[0]:
        scopes.add(scope)
    names: dict[str, object] = {}
    frame = sys._getframe().f_back
    while frame and scopes:
        scope = frame.f_code.co_qualname
        if scope in scopes and frame.f_globals.get("__name__") == definition.__module__:
            scopes.remove(scope)
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return names
