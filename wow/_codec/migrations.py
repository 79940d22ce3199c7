"""Rewriting what older code stored, as it is read."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import msgspec

from .._errors import DefinitionError
from .annotations import Resolver
from .form import Misfit, Style, brief, to_json

Fields = dict[str, Any]


class Migration:
    """Rewrites one stored value, as (type name, fields), from the version before to this one.

    ``rewrite`` is called for every class instance in the value, innermost first, with its fields
    in their stored JSON form. It returns those that it does not care about as they are.
    """

    def __init__(self, rewrite: Callable[[str, Fields], tuple[str, Fields]]) -> None:
        if not callable(rewrite):
            raise DefinitionError(f"Migration needs a function, got {brief(rewrite)}.")
        self.rewrite = rewrite

    @classmethod
    def rename_type(cls, old: str, new: str) -> Self:
        """The class or enum stored as ``old`` is now called ``new``."""
        _require_names(old, new)
        return cls(lambda name, fields: (new if name == old else name, fields))

    @classmethod
    def rename_field(cls, type_name: str, old: str, new: str) -> Self:
        """The field ``old`` of a class is now called ``new``."""
        _require_names(type_name, old, new)

        def rewrite(name: str, fields: Fields) -> tuple[str, Fields]:
            if name == type_name and old in fields:
                if new in fields:
                    raise ValueError(f"both {old} and {new} are stored")
                fields[new] = fields.pop(old)
            return name, fields

        return cls(rewrite)

    @classmethod
    def remove_field(cls, type_name: str, name: str) -> Self:
        """A class no longer has the field ``name``, and what is stored in it is passed over."""
        _require_names(type_name, name)

        def rewrite(found: str, fields: Fields) -> tuple[str, Fields]:
            if found == type_name:
                fields.pop(name, None)
            return found, fields

        return cls(rewrite)

    @classmethod
    def add_field(cls, type_name: str, name: str, value: object) -> Self:
        """Instances stored without the field ``name`` get ``value``, an ordinary Python value."""
        _require_names(type_name, name)
        try:
            untyped = Resolver(Style.STORED, None, immutable=False).resolve(object)
            stored = to_json(untyped.dump(value, 0))
        except (Misfit, UnicodeEncodeError) as error:
            raise DefinitionError(f"add_field for {type_name}.{name}: {error}") from None

        def rewrite(found: str, fields: Fields) -> tuple[str, Fields]:
            if found == type_name and name not in fields:
                fields[name] = msgspec.json.decode(stored)
            return found, fields

        return cls(rewrite)


def _require_names(*names: object) -> None:
    for name in names:
        if not isinstance(name, str) or not name.isidentifier():
            raise DefinitionError(f"a migration names types and fields as str, got {brief(name)}.")


def migrate(plain: Any, migration: Migration, number: int) -> Any:
    """A rewritten copy of `plain`."""
    if type(plain) is list:
        return [migrate(item, migration, number) for item in plain]
    if type(plain) is not dict:
        return plain
    fields = {key: migrate(item, migration, number) for key, item in plain.items()}
    if "$type" not in fields:
        return fields
    old = fields.pop("$type")
    try:
        match migration.rewrite(old, fields):
            case str(name), Mapping() as rewritten:
                return {"$type": name, **rewritten}
        raise TypeError("it must return (name, fields), for every type")
    except Exception as error:
        raise Misfit(f"made migration {number} fail on {brief(old)}: {brief(error)}") from error
