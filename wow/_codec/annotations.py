"""From annotations to forms, refusing whatever could not be stored faithfully."""

import collections.abc as abc
import enum
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Final, Literal, NewType, TypeVar, get_args, get_origin

from .._errors import DefinitionError
from .classes import complete_class_form
from .containers import FrozenDict, collection_form, fixed_tuple_form, mapping_form
from .fields import evaluate, fields_of, has_fields
from .form import MAX_DEPTH, Form, Style
from .registered import Registration, registered_form
from .scalars import NONE, SCALARS, enum_form, literal_form
from .unions import union_form
from .untyped import untyped_form

Bindings = Mapping[object, object]

# For each annotation: what a value is read as, and what it may be given as.
_COLLECTIONS: dict[object, tuple[type, tuple[type, ...]]] = {
    tuple: (tuple, (tuple,)),
    list: (list, (list,)),
    set: (set, (set,)),
    frozenset: (frozenset, (frozenset,)),
    abc.Sequence: (tuple, (tuple, list)),
    abc.Set: (frozenset, (frozenset, set)),
}
_FROZEN_COUNTERPARTS = {list: "tuple[X, ...]", set: "frozenset[X]", dict: "Mapping[K, V]"}


class Resolver:
    """Builds the forms of one graph of types, in one style."""

    def __init__(self, style: Style, known: Mapping[str, type] | None, *, immutable: bool) -> None:
        self.classes: dict[str, type] = dict(known or {})
        self._style = style
        self._immutable = immutable
        self._open = known is None
        self._forms: dict[object, Form] = {}
        self._unfinished = 0

    def resolve(self, annotation: object) -> Form:
        members = self.members(annotation)
        return members[0] if len(members) == 1 else union_form(members, self._style)

    def members(self, annotation: object) -> list[Form]:
        """The forms of a union's members, or the one form of anything else."""
        forms: list[Form] = []
        literals: dict[type, list[object]] = {}
        for member in _flatten(annotation):
            if member is object or member is Any or isinstance(member, TypeVar):
                return [self._untyped()]
            if get_origin(member) is Literal:
                for choice in get_args(member):
                    literals.setdefault(type(choice), []).append(choice)
            else:
                forms.append(self._member(member))
        for kind, choices in literals.items():
            if (base := self._member(kind)) not in forms:
                forms.append(base if base is NONE else literal_form(base, choices))
        return list({form.shape: form for form in forms}.values())

    def _part(self, annotation: object) -> Form:
        """Resolves what a container holds, which is where an alias can refer to itself."""
        aliases = [each for each in _mentions(annotation) if _is_alias(each)]
        if not aliases:
            return self.resolve(annotation)
        if annotation in self._forms:
            return self._forms[annotation]
        pending = self._forms[annotation] = Form.pending(aliases[0].__name__)
        form = self._forms[annotation] = self.resolve(annotation)
        pending.dump, pending.load, pending.parts = form.dump, form.load, (form,)
        return form

    def _untyped(self) -> Form:
        def form_of(cls: type) -> Form:
            # A resolver of its own, so that a refused class leaves nothing half built here.
            return Resolver(self._style, known, immutable=self._immutable).resolve(cls)

        known = None if self._open else self.classes
        if object not in self._forms:
            self._forms[object] = untyped_form(
                known, form_of, self._style, immutable=self._immutable
            )
        return self._forms[object]

    def _member(self, annotation: Any) -> Form:
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if origin is Annotated:
            return self._registered(arguments[0], _registration(annotation))
        if isinstance(origin, type):
            if origin in SCALARS:
                return SCALARS[origin]
            if origin in _COLLECTIONS or origin in (dict, abc.Mapping):
                return self._container(annotation, origin, arguments)
            if issubclass(origin, enum.Enum):
                self._claim_name(origin)
                return self._forms.setdefault(origin, enum_form(origin))
            if has_fields(origin):
                return self._forms.get(annotation) or self._class(annotation, origin, arguments)
        raise DefinitionError(
            f"wow cannot store {_spell(annotation)}. Use a frozen attrs class or dataclass, "
            "a supported type, or wow.register_type."
        )

    def _container(self, annotation: object, origin: type, arguments: tuple[Any, ...]) -> Form:
        if self._immutable and origin in _FROZEN_COUNTERPARTS:
            raise DefinitionError(
                f"a state cannot hold a {origin.__name__}, which could be changed in place. "
                f"Use {_FROZEN_COUNTERPARTS[origin]}."
            )
        if origin is tuple and hasattr(annotation, "__args__") and arguments[1:] != (...,):
            return fixed_tuple_form([self._part(each) for each in arguments])
        is_mapping = origin not in _COLLECTIONS
        if len(arguments) != (2 if is_mapping or origin is tuple else 1):
            example = "str, int" if is_mapping else "int, ..." if origin is tuple else "int"
            raise DefinitionError(
                f"{_spell(annotation)} does not say what it holds. "
                f"Write it like {origin.__name__}[{example}]."
            )
        first = self._part(arguments[0])
        if is_mapping:
            kind = dict if origin is dict else FrozenDict
            return mapping_form(kind, first, self._part(arguments[1]), self._style)
        shape = f"{origin.__name__}[{first.shape}{', ...' if origin is tuple else ''}]"
        return collection_form(shape, *_COLLECTIONS[origin], first)

    def _registered(self, annotation: Any, registration: Any) -> Form:
        cls = get_origin(annotation) or annotation
        if not isinstance(cls, type) or cls is types.UnionType:
            raise DefinitionError(f"register_type must annotate a class, not {_spell(annotation)}.")
        if self._immutable and cls.__hash__ is None:
            raise DefinitionError(
                f"a state cannot hold {cls.__name__}, which is unhashable and so may change in "
                "place. Use an immutable type."
            )
        # The stored type never reaches the program, so it may be mutable.
        immutable, self._immutable = self._immutable, False
        outer, self._forms = self._forms, {} if immutable else self._forms
        inner = self.resolve(registration.stored_as)
        self._immutable, self._forms = immutable, outer
        return registered_form(cls, registration, inner)

    def _class(self, annotation: object, cls: type, arguments: tuple[object, ...]) -> Form:
        self._claim_name(cls)
        self._unfinished += 1
        if self._unfinished > MAX_DEPTH:
            raise DefinitionError(f"classes are nested more than {MAX_DEPTH} deep. Flatten them.")
        form = self._forms[annotation] = Form.pending(cls.__name__, (cls,))
        form.name = cls.__name__
        if arguments:
            form.shape += f"[{', '.join(self._part(each).shape for each in arguments)}]"
        bindings = _bindings(cls, arguments)
        fields = fields_of(cls, self.classes)
        for field in fields:
            try:
                bound = _substitute(field.annotation, bindings.get(field.owner, {}))
                form.parts += (self.resolve(bound),)
            except DefinitionError as error:
                raise DefinitionError(f"{cls.__name__}.{field.name}: {error}") from None
        complete_class_form(form, fields, self._style)
        self._unfinished -= 1
        return form

    def _claim_name(self, cls: type) -> None:
        if (other := self.classes.setdefault(cls.__name__, cls)) is not cls:
            raise DefinitionError(
                f"two types are named {cls.__name__}: {other.__module__}.{other.__qualname__} and "
                f"{cls.__module__}.{cls.__qualname__}. Types are stored by name, so rename one."
            )


def _is_alias(annotation: object) -> bool:
    # By name, as typing has it only from Python 3.12 and typing_extensions has its own.
    return type(get_origin(annotation) or annotation).__name__ == "TypeAliasType"


def _mentions(annotation: object) -> Iterator[Any]:
    yield annotation
    if get_origin(annotation) in (typing.Union, types.UnionType):
        yield from get_args(annotation)


def _registration(annotation: object) -> Registration | None:
    return next((e for e in get_args(annotation)[::-1] if isinstance(e, Registration)), None)


def _flatten(annotation: Any) -> Iterator[object]:
    """A union's members, seen through aliases, NewType, Final and others' Annotated."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        for member in arguments:
            yield from _flatten(member)
    elif origin is Final or (origin is Annotated and not _registration(annotation)):
        yield from _flatten(arguments[0])
    elif isinstance(annotation, NewType):
        yield from _flatten(annotation.__supertype__)
    elif _is_alias(annotation):
        alias = origin or annotation
        module = sys.modules.get(alias.__module__)
        value = evaluate(alias.__value__, module, {}, {alias.__name__: alias})
        bindings = dict(zip(alias.__type_params__, arguments, strict=False))
        yield from _flatten(_substitute(value, bindings))
    elif isinstance(annotation, str | typing.ForwardRef):
        yield from _flatten(evaluate(annotation, None, {}, {}))
    else:
        yield type(None) if annotation is None else annotation


def _substitute(annotation: Any, bindings: Bindings) -> object:
    if isinstance(annotation, TypeVar):
        return bindings.get(annotation, annotation)
    if bindings and get_origin(annotation) and getattr(annotation, "__parameters__", ()):
        return annotation[tuple(bindings.get(each, each) for each in annotation.__parameters__)]
    return annotation


def _bindings(cls: type, arguments: tuple[object, ...]) -> dict[type, Bindings]:
    """What the type variables stand for, in a class and in each of its bases."""
    own = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
    found: dict[type, Bindings] = {cls: own}
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        if isinstance(origin := get_origin(base) or base, type):
            found |= _bindings(origin, tuple(_substitute(each, own) for each in get_args(base)))
    return found


def _spell(annotation: object) -> str:
    return annotation.__name__ if isinstance(annotation, type) else repr(annotation)
