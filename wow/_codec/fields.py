"""One view of the fields of attrs classes and dataclasses."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import attrs

from .._errors import DefinitionError
from .scopes import local_names, signature

# A class is resolved more than once, and the function that defined it may have returned by then.
_found_in_scope: WeakKeyDictionary[type, dict[str, object]] = WeakKeyDictionary()


@attrs.frozen
class Field:
    name: str
    annotation: object
    owner: type  # the class that declares it
    parameter: str | None  # its name in __init__, if it is there
    default: object  # attrs.NOTHING if there is none
    factory: object


def has_fields(cls: type) -> bool:
    return attrs.has(cls) or dataclasses.is_dataclass(cls)


def fields_of(cls: Any, known: Mapping[str, type]) -> list[Field]:
    """The fields of a frozen class. String annotations may also name the `known` classes."""
    name = cls.__name__
    if "__attrs_attrs__" in vars(cls):
        if cls.__setattr__ is not Field.__setattr__:  # attrs gives all frozen classes the same one
            raise DefinitionError(f"{name} is not frozen. Define it with @attrs.frozen.")
        fields = [_from_attrs(cls, field, known) for field in attrs.fields(cls)]
    elif "__dataclass_fields__" in vars(cls):
        if not cls.__dataclass_params__.frozen:
            raise DefinitionError(f"{name} is not frozen. Define it with @dataclass(frozen=True).")
        fields = [_from_dataclass(cls, field, known) for field in dataclasses.fields(cls)]
    else:
        raise DefinitionError(
            f"{name} only inherits its fields. Give it @attrs.frozen or @dataclass(frozen=True)."
        )
    try:
        signature(cls).bind(**{f.parameter: None for f in fields if f.parameter})
    except TypeError as error:
        raise DefinitionError(
            f"{name} cannot be rebuilt from its fields ({error}). "
            "Let __init__ take the fields by name, and require nothing else."
        ) from None
    return fields


def only_assigns(cls: Any, fields: Sequence[Field]) -> bool:
    """Whether making an instance sets its fields and does nothing else."""
    code = getattr(cls.__init__, "__code__", None)
    generated = code and (
        code.co_filename.startswith("<attrs generated")
        or code.co_qualname.startswith("__create_fn__.")
    )
    hooks = ("__attrs_pre_init__", "__attrs_post_init__", "__post_init__")
    attributes = [inspect.getattr_static(cls, field.name, None) for field in fields]
    return bool(
        generated
        and "_attrs_cached_hash" not in (*cls.__init__.__code__.co_consts, *dir(cls))
        and all(is_slot(each) or not hasattr(each, "__set__") for each in attributes)
        and cls.__new__ is object.__new__
        and type(cls).__call__ is type.__call__
        and not any(hasattr(cls, hook) for hook in hooks)
        and not any(f.converter or f.validator for f in getattr(cls, "__attrs_attrs__", ()))
    )


def is_slot(attribute: object) -> TypeGuard[types.MemberDescriptorType]:
    return type(attribute) is types.MemberDescriptorType


def _from_attrs(cls: type, field: "attrs.Attribute[Any]", known: Mapping[str, type]) -> Field:
    default: Any = field.default
    factory = default.factory if type(default) is attrs.Factory else None
    annotation, owner = _annotation(cls, field.name, field.type, known)
    parameter = field.alias if field.init else None
    default = attrs.NOTHING if factory else default
    return Field(field.name, annotation, owner, parameter, default, factory)


def _from_dataclass(cls: type, field: dataclasses.Field[Any], known: Mapping[str, type]) -> Field:
    default = attrs.NOTHING if field.default is dataclasses.MISSING else field.default
    factory = None if field.default_factory is dataclasses.MISSING else field.default_factory
    annotation, owner = _annotation(cls, field.name, field.type, known)
    return Field(
        field.name, annotation, owner, field.name if field.init else None, default, factory
    )


def _annotation(
    cls: type, name: str, declared: object, known: Mapping[str, type]
) -> tuple[object, type]:
    try:
        owner = next((base for base in cls.__mro__ if name in inspect.get_annotations(base)), None)
    except NameError as error:  # from Python 3.14, this is when annotations are evaluated
        raise DefinitionError(
            f"an annotation of {cls.__name__} cannot be resolved ({error}). Define or import it."
        ) from None
    if owner is None and declared is None:
        raise DefinitionError(f"{cls.__name__}.{name} has no annotation. Give it a type.")
    owner = owner or cls
    if name in (found := _found_in_scope.get(cls, {})):
        return found[name], owner
    local = local_names(owner)
    nested = {key: value for key, value in vars(owner).items() if isinstance(value, type)}
    parameters = {each.__name__: each for each in getattr(owner, "__type_params__", ())}
    inner = {**local, **nested, **parameters, owner.__name__: owner}
    try:
        annotation = evaluate(declared, inspect.getmodule(owner), known, inner)
    except DefinitionError as error:
        raise DefinitionError(f"{cls.__name__}.{name}: {error}") from None
    if local:
        _found_in_scope[cls] = {**found, name: annotation}
    return annotation, owner


def evaluate(
    annotation: object, module: object, outer: Mapping[str, object], inner: Mapping[str, object]
) -> object:
    """Resolves the strings in an annotation from `inner`, then the module, then `outer`."""
    names = {**outer, **getattr(module, "__dict__", {}), **inner}
    holder = type("Holder", (), {"__annotations__": {"it": annotation}})
    try:
        return typing.get_type_hints(holder, {}, names, include_extras=True)["it"]
    except Exception as error:
        raise DefinitionError(
            f"the annotation {annotation!r} cannot be resolved ({error}). "
            "Define or import what it names at the top level of its module, before the program "
            "and not under TYPE_CHECKING."
        ) from None
