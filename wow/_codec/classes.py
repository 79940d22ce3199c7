"""The form of a frozen class.

Every command and every replayed event passes through here, so each class gets functions written for
its own fields, as attrs writes `__init__`. Only field names enter their source, never a value.

A class also has a **draft**: a msgspec Struct with the same fields, whose `build` gives the value.
A log is decoded straight to drafts, which spares a dict and a look-up of its tag for each record.
"""

import inspect
import math
from collections.abc import Sequence
from types import NoneType
from typing import Any

import attrs
import msgspec

from .fields import Field, is_slot, only_assigns
from .form import (
    MAX_DEPTH,
    Fidelity,
    Form,
    Misfit,
    Reload,
    Style,
    a,
    brief,
    expected,
    too_deep,
)
from .scopes import signature

_SMALL = 2**30 - 1  # CPython compares ints of one digit fastest
# Tests that a value of a verbatim type needs no call.
_LOADS_AS_IS = {
    str: "type({0}) is str",
    int: "type({0}) is int",
    float: "type({0}) is float",
    bool: "type({0}) is bool",
    NoneType: "{0} is None",
}
_DUMPS_AS_IS = _LOADS_AS_IS | {
    int: f"type({{0}}) is int and {{0}} < {_SMALL} and {{0}} > -{_SMALL}",
    float: "type({0}) is float and isfinite({0})",
}


def complete_class_form(form: Form, fields: Sequence[Field], style: Style) -> None:
    """Gives a pending form its functions, once its `parts` are the forms of its fields."""
    (cls,) = form.types
    form.fidelity = Fidelity.IDENTICAL if only_assigns(cls, fields) else Fidelity.UNKNOWN
    slots = [inspect.getattr_static(cls, field.name, None) for field in fields]
    scope = {
        **{f"set{i}": slot.__set__ for i, slot in enumerate(slots) if is_slot(slot)},
        "cls": cls,
        "name": cls.__name__,
        "what": a(cls.__name__),
        "Misfit": Misfit,
        "expected": expected,
        "too_deep": too_deep,
        "refused": _refused,
        "isfinite": math.isfinite,
        "new": object.__new__,
        "assign": object.__setattr__,
        "load_irregular": lambda plain: _load_irregular(form, fields, plain),
        **{f"dump{i}": part.dump for i, part in enumerate(form.parts)},
        **{f"load{i}": part.load for i, part in enumerate(form.parts)},
    }

    def define(function: str, lines: list[str]) -> Any:
        exec(compile("\n".join(lines), f"<wow codec for {cls.__name__}>", "exec"), scope)
        return scope[function]

    def reloader() -> Reload | None:
        if form.fidelity is not Fidelity.IDENTICAL or form.is_recursive():
            return None
        scope.update({f"reload{i}": part.reloader() for i, part in enumerate(form.parts)})
        reload: Reload = define("reload", _reload_source(form, fields))
        return reload

    def draft() -> type:
        names = {f"x{i}": field.name for i, field in enumerate(fields)}
        return msgspec.defstruct(
            cls.__name__,
            list(names),
            rename=names,
            namespace={"build": define("build", _build_source(form, fields))},
            tag_field="$type",
            tag=cls.__name__,
            forbid_unknown_fields=True,
            gc=False,
        )

    form.dump = define("dump", _dump_source(form, fields, style, guarded=True))
    form.outermost = lambda: define("dump", _dump_source(form, fields, style, guarded=False))
    form.load = define("load", _load_source(form, fields, style))
    form.shortcut, form.draft = reloader, draft
    form.describe = lambda defaults: {
        "kind": "class",
        "fields": {
            field.name: {"type": part.shape, **(_default(field, part) if defaults else {})}
            for field, part in zip(fields, form.parts, strict=True)
        },
    }


def _conversion(i: int, field: Field, part: Form, call: str, tests: dict[type, str]) -> list[str]:
    lines = [
        f"try: x{i} = {call}",
        f"except Misfit as misfit: misfit.at({'.' + field.name!r}, name); raise",
    ]
    if as_is := [test.format(f"x{i}") for kind, test in tests.items() if kind in part.verbatim]:
        lines = [f"if not ({' or '.join(as_is)}):", *(f" {line}" for line in lines)]
    return [f" {line}" for line in lines]


def _dump_source(form: Form, fields: Sequence[Field], style: Style, *, guarded: bool) -> list[str]:
    lines = ["def dump(value, depth):"]
    if guarded:
        lines += [
            " if type(value) is not cls: raise expected(what, value)",
            f" if depth >= {MAX_DEPTH}: raise too_deep()",
        ]
    entries = [] if style is Style.PUBLIC else ["'$type': name"]
    for i, (field, part) in enumerate(zip(fields, form.parts, strict=True)):
        lines += [
            f" try: x{i} = value.{field.name}",
            f" except AttributeError: raise Misfit('is not set').at({'.' + field.name!r}, name)",
            *_conversion(i, field, part, f"dump{i}(x{i}, depth + 1)", _DUMPS_AS_IS),
        ]
        entries.append(f"{field.name!r}: x{i}")
    if style is Style.CANONICAL:
        ordered = sorted(range(len(fields)), key=lambda i: fields[i].name)
        return [*lines, f" return (name, {', '.join(f'x{i}' for i in ordered)})"]
    return [*lines, f" return {{{', '.join(entries)}}}"]


def _load_source(form: Form, fields: Sequence[Field], style: Style) -> list[str]:
    if style is not Style.STORED:
        return ["load = load_irregular"]
    return [
        "def load(plain):",
        " try:",
        f"  if plain['$type'] != name or len(plain) != {len(fields) + 1}: raise KeyError",
        *(f"  x{i} = plain[{field.name!r}]" for i, field in enumerate(fields)),
        " except (KeyError, TypeError): return load_irregular(plain)",
        *_loading(form, fields),
        *_construction(form, fields),
    ]


def _build_source(form: Form, fields: Sequence[Field]) -> list[str]:
    return [
        "def build(draft):",
        *(f" x{i} = draft.x{i}" for i in range(len(fields))),
        *_loading(form, fields),
        *_construction(form, fields),
    ]


def _reload_source(form: Form, fields: Sequence[Field]) -> list[str]:
    """The value itself, unless one of its fields has to be replaced."""
    lines = ["def reload(value, plain):"]
    unchanged = ["True"]
    for i, (field, part) in enumerate(zip(fields, form.parts, strict=True)):
        lines.append(f" x{i} = value.{field.name}")
        if not part.is_identical():
            call = f"reload{i}(x{i}, plain[{field.name!r}])"
            lines += _conversion(i, field, part, call, _LOADS_AS_IS)
            unchanged.append(f"x{i} is value.{field.name}")
    return [*lines, f" if {' and '.join(unchanged)}: return value", *_construction(form, fields)]


def _loading(form: Form, fields: Sequence[Field]) -> list[str]:
    return [
        line
        for i, (field, part) in enumerate(zip(fields, form.parts, strict=True))
        for line in _conversion(i, field, part, f"load{i}(x{i})", _LOADS_AS_IS)
    ]


def _construction(form: Form, fields: Sequence[Field]) -> list[str]:
    (cls,) = form.types
    if skips_init := form.fidelity is Fidelity.IDENTICAL:
        lines = [" value = new(cls)"]
    else:
        lines = [
            f" try: value = cls({_arguments(cls, fields)})",
            " except Exception as error: raise refused(name, error) from error",
        ]
    for i, field in enumerate(fields):
        if skips_init or not field.parameter:
            slot = is_slot(inspect.getattr_static(cls, field.name, None))
            lines.append(
                f" set{i}(value, x{i})" if slot else f" assign(value, {field.name!r}, x{i})"
            )
    return [*lines, " return value"]


def _arguments(cls: type, fields: Sequence[Field]) -> str:
    """Positional as far as they can be, since keywords make a class's call much slower."""
    waiting = {field.parameter: f"x{i}" for i, field in enumerate(fields) if field.parameter}
    positional = []
    for parameter in signature(cls).parameters.values():
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD or parameter.name not in waiting:
            break
        positional.append(waiting.pop(parameter.name))
    return ", ".join(positional + [f"{key}={local}" for key, local in waiting.items()])


def _load_irregular(form: Form, fields: Sequence[Field], plain: Any) -> object:
    """Loads an object whose keys are not exactly those that `dump` stores, or says why not."""
    (cls,) = form.types
    name = cls.__name__
    if type(plain) is not dict:
        raise expected(a(name), plain)
    if (tag := plain.get("$type", name)) != name:
        raise Misfit(f"must be {a(name)}, but has the type {brief(tag)}")
    if unknown := plain.keys() - {"$type", *(field.name for field in fields)}:
        raise Misfit(f"has {brief(min(unknown, key=str))}, which is not a field of {name}")
    values = {}
    for field, part in zip(fields, form.parts, strict=True):
        try:
            if field.name in plain:
                values[field.name] = part.load(plain[field.name])
            elif field.parameter and field.default is attrs.NOTHING and not field.factory:
                raise Misfit("is missing, and has no default")
        except Misfit as misfit:
            misfit.at(f".{field.name}", name)
            raise
    try:
        value = cls(
            **{f.parameter: values.pop(f.name) for f in fields if f.parameter and f.name in values}
        )
    except Exception as error:
        raise _refused(name, error) from error
    for key, item in values.items():
        object.__setattr__(value, key, item)
    return value


def _refused(name: str, error: Exception) -> Misfit:
    return Misfit(f"cannot be read back, because {name}() raised {brief(error)}")


def _default(field: Field, part: Form) -> dict[str, object]:
    default = field.default
    if field.factory in (tuple, frozenset, list, set, dict):
        default = field.factory()
    elif field.factory:
        return {"factory": True}
    elif default is attrs.NOTHING:
        return {"required": bool(field.parameter)}
    try:
        return {"default": part.dump(default, 0)}
    except Misfit:  # it is meant for a converter; other reprs may hold an address
        literal = type(default) in (str, int, float, bool, bytes, type(None))
        return {"unconverted_default": brief(default) if literal else type(default).__name__}
