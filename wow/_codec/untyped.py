"""The self-describing form, for values that have no annotation."""

import enum
from collections.abc import Callable, Mapping
from types import MappingProxyType, NoneType
from typing import Any

from .._errors import DefinitionError
from .containers import FrozenDict, collection_form, mapping_form
from .fields import has_fields
from .form import Dump, Fidelity, Form, Misfit, Style, brief, expected
from .scalars import FLOAT, INT, SCALARS, STR

_JSON_SCALARS = frozenset([NoneType, bool, int, float, str])
_TEXT = frozenset([str])


def is_flat(value: Any) -> bool:
    """Whether it is a simple value, or a dict of them, that is its own JSON."""
    for key, item in value.items() if type(value) is dict else [("", value)]:
        if type(key) is not str or "$" in key or type(item) not in _JSON_SCALARS:
            return False
        if type(item) in (int, float) and not -1e300 < item < 1e300:
            return False
    return True


def untyped_form(
    classes: Mapping[str, type] | None,
    form_of: Callable[[type], Form],
    style: Style,
    *,
    immutable: bool,
) -> Form:
    """Classes are looked for in `classes`. With None, any can be dumped and none loaded."""
    form = Form.pending("object")
    form.verbatim = _JSON_SCALARS
    public = style is Style.PUBLIC
    kinds = (tuple, frozenset) if immutable else (tuple, frozenset, list, set)
    simple = dict(SCALARS)
    for kind in kinds:
        simple[kind] = collection_form(kind.__name__, kind, (kind,), form)
    # A state's dict is read as a Mapping, so that nothing can change it in place.
    dict_kind = FrozenDict if immutable else dict
    as_object = mapping_form(dict_kind, STR, form, style)
    as_pairs = mapping_form(dict_kind, form, form, style)
    frozen_object = mapping_form(FrozenDict, STR, form, style)
    frozen_pairs = mapping_form(FrozenDict, form, form, style)
    named: dict[type, Form] = {}

    def dump_mapping(value: Any, depth: int) -> object:
        textual = _TEXT.issuperset(map(type, value))
        if public and not textual and all(type(key) is int for key in value):
            return mapping_form(FrozenDict, INT, form, style).dump(value, depth)
        plain = (frozen_object if textual else frozen_pairs).dump(value, depth)
        if public or (textual and (immutable or type(value) is dict)):
            return plain
        return {"$dict" if type(value) is dict and not immutable else "$mapping": plain}

    dumps: dict[type, Dump] = {
        kind: each.dump
        if public or (kind is list and style is Style.STORED)
        else each.dump_tagged()
        for kind, each in simple.items()
    }
    dumps.update(dict.fromkeys((dict, FrozenDict, MappingProxyType), dump_mapping))
    by_tag = {each.tag: each for each in simple.values() if each.tag}
    by_tag |= {"$int": INT, "$float": FLOAT, "$dict": as_pairs}

    def named_form(cls: type) -> Form:
        if cls not in named:
            try:
                named[cls] = form_of(cls)
            except DefinitionError as error:
                raise Misfit(f"cannot be stored: {error}") from None
        return named[cls]

    def dump(value: Any, depth: int) -> object:
        cls = type(value)
        if chosen := dumps.get(cls):
            return chosen(value, depth)
        if cls in (list, set):
            raise expected("a tuple or a frozenset, as a state must not change in place", value)
        if not has_fields(cls) and not issubclass(cls, enum.Enum):
            raise expected("of a type that wow can store", value)
        if classes is not None and not public and classes.get(cls.__name__) is not cls:
            raise expected("of a class that one of the program's annotations names", value)
        member = named_form(cls)
        return (member.dump if public else member.dump_tagged())(value, depth)

    def load(plain: Any) -> object:
        if type(plain) is list:
            return simple[tuple if immutable else list].load(plain)
        if type(plain) is not dict:
            if type(plain) in _JSON_SCALARS:
                return plain
            raise expected("a JSON value", plain)
        if not public and "$type" in plain:
            name = plain["$type"]
            if type(name) is not str or not classes or name not in classes:
                raise Misfit(f"has the type {brief(name)}, which the program does not name")
            return named_form(classes[name]).load(plain)
        if not public and len(plain) == 1:
            ((tag, content),) = plain.items()
            if tag == "$mapping":
                return (frozen_object if type(content) is dict else frozen_pairs).load(content)
            if tag in by_tag:
                return by_tag[tag].load(plain)
        return as_object.load(plain)

    form.dump, form.load, form.fidelity = dump, load, Fidelity.UNKNOWN
    return form
