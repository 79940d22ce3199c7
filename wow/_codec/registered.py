"""Users' own types, stored by way of a supported one."""

from collections.abc import Callable
from typing import Any

import attrs

from .._errors import DefinitionError
from .form import Fidelity, Form, Misfit, a, brief, expected


@attrs.frozen(eq=False)
class Registration:
    stored_as: object
    dump: Callable[[Any], object]
    load: Callable[[Any], object]


def register_type(
    stored_as: object, *, dump: Callable[[Any], object], load: Callable[[Any], object]
) -> Registration:
    """Says how to store a type of your own. Put the result in an ``Annotated``::

        Ratio = Annotated[Fraction, wow.register_type(str, dump=str, load=Fraction)]

    ``dump`` turns a value into one of the type ``stored_as``, and ``load`` turns it back. A value
    that does not come back equal, and of the same type, is refused. The registration holds only
    where the annotation is used.
    """
    if not callable(dump) or not callable(load):
        raise DefinitionError("register_type needs functions as its dump and load.")
    return Registration(stored_as, dump, load)


def registered_form(cls: type, registration: Registration, inner: Form) -> Form:
    name = cls.__name__

    def call(function: Callable[[Any], object], role: str, argument: object) -> Any:
        try:
            return function(argument)
        except Exception as error:
            raise Misfit(f"made the {role} of {name} raise {brief(error)}") from error

    def dump(value: Any, depth: int) -> object:
        if not isinstance(value, cls):
            raise expected(a(name), value)
        plain = inner.dump(stored := call(registration.dump, "dump", value), depth)
        if plain is None:
            raise Misfit(f"made the dump of {name} return None, which stands for no value")
        back = call(registration.load, "load", stored)
        if type(back) is not type(value) or not call(lambda b: bool(b == value), "==", back):
            raise Misfit(f"would be read back as {brief(back)}, not {brief(value)}")
        return plain

    def load(plain: Any) -> object:
        if type(plain) is dict and plain.keys() == {"$type", "$value"} and plain["$type"] == name:
            plain = plain["$value"]
        value = call(registration.load, "load", inner.load(plain))
        if not isinstance(value, cls):
            raise Misfit(f"would be read back as {brief(value)}, which is not {a(name)}")
        return value

    shape = f"{name} as {inner.shape}"
    return Form(
        shape,
        (cls,),
        dump,
        load,
        "$value",
        name,
        (inner,),
        Fidelity.UNKNOWN,
        inner.textual,
        also=cls,
    )
