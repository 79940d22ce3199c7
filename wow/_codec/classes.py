"""The form of a frozen class.

Every command and every replayed event passes through here, so each class gets functions written for
its own fields, as attrs writes `__init__`. Only field names enter their source, never a value.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import attrs

from wow._codec.fields import Field, is_slot, only_assigns
from wow._codec.form import (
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
from wow._codec.scalars import BOOL, INT, STR
from wow._codec.scopes import signature

_NEEDS_NO_CALL = {STR: "type({0}) is str", BOOL: "type({0}) is bool", INT: "type({0}) is int"}
_SMALL = 2**30 - 1  # CPython compares ints of one digit fastest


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
        "new": object.__new__,
        "assign": object.__setattr__,
        "load_irregular": lambda plain: _load_irregular(form, fields, plain),
        **{f"dump{i}": part.dump for i, part in enumerate(form.parts)},
        **{f"load{i}": part.load for i, part in enumerate(form.parts)},
    }
    source = "\n".join(_dump_source(form, fields, style) + _load_source(form, fields, style))
    exec(compile(source, f"<wow codec for {cls.__name__}>", "exec"), scope)
    form.dump, form.load = scope["dump"], scope["load"]  # type: ignore[assignment]
    form.shortcut = lambda: _reloader(form, fields)
    form.describe = lambda defaults: {
        "kind": "class",
        "fields": {
            field.name: {"type": part.shape, **(_default(field, part) if defaults else {})}
            for field, part in zip(fields, form.parts, strict=True)
        },
    }


def _reloader(form: Form, fields: Sequence[Field]) -> Reload | None:
    if form.fidelity is not Fidelity.IDENTICAL or any(form in p.reachable() for p in form.parts):
        return None
    reloads = [(f.name, part.reloader()) for f, part in zip(fields, form.parts, strict=True)]

    def reload(value: object, plain: dict[str, object]) -> object:
        copy = object.__new__(type(value))
        for name, reload_field in reloads:
            object.__setattr__(copy, name, reload_field(getattr(value, name), plain[name]))
        return copy

    return reload


def _conversion(i: int, field: Field, call: str, unless: str | None) -> list[str]:
    lines = [
        f"try: x{i} = {call}",
        f"except Misfit as misfit: misfit.at({'.' + field.name!r}, name); raise",
    ]
    if unless:
        lines = [f"if not ({unless.format(f'x{i}')}):", *(f" {line}" for line in lines)]
    return [f" {line}" for line in lines]


def _dump_source(form: Form, fields: Sequence[Field], style: Style) -> list[str]:
    lines = [
        "def dump(value, depth):",
        " if type(value) is not cls: raise expected(what, value)",
        f" if depth >= {MAX_DEPTH}: raise too_deep()",
    ]
    entries = [] if style is Style.PUBLIC else ["'$type': name"]
    for i, (field, part) in enumerate(zip(fields, form.parts, strict=True)):
        test = _NEEDS_NO_CALL.get(part)
        if part is INT:
            test = f"{test} and -{_SMALL} < {{0}} < {_SMALL}"
        lines += [
            f" try: x{i} = value.{field.name}",
            f" except AttributeError: raise Misfit('is not set').at({'.' + field.name!r}, name)",
            *_conversion(i, field, f"dump{i}(x{i}, depth + 1)", test),
        ]
        entries.append(f"{field.name!r}: x{i}")
    if style is Style.CANONICAL:
        ordered = sorted(range(len(fields)), key=lambda i: fields[i].name)
        return [*lines, f" return (name, {', '.join(f'x{i}' for i in ordered)})"]
    return [*lines, f" return {{{', '.join(entries)}}}"]


def _load_source(form: Form, fields: Sequence[Field], style: Style) -> list[str]:
    if style is not Style.STORED:
        return ["load = load_irregular"]
    lines = [
        "def load(plain):",
        " try:",
        f"  if plain['$type'] != name or len(plain) != {len(fields) + 1}: raise KeyError",
        *(f"  x{i} = plain[{field.name!r}]" for i, field in enumerate(fields)),
        " except (KeyError, TypeError): return load_irregular(plain)",
    ]
    for i, (field, part) in enumerate(zip(fields, form.parts, strict=True)):
        lines += _conversion(i, field, f"load{i}(x{i})", _NEEDS_NO_CALL.get(part))
    (cls,) = form.types
    if skips_init := form.fidelity is Fidelity.IDENTICAL:
        lines.append(" value = new(cls)")
    else:
        lines += [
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
