"""What every supported type comes down to: a way to plain JSON values, and a way back."""

import enum
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import attrs
import msgspec

MAX_DEPTH = 100

Dump = Callable[[Any, int], Any]  # takes a value and the number of levels around it
Load = Callable[[Any], Any]
Reload = Callable[[Any, Any], Any]  # takes a value and its dump

to_json = msgspec.json.Encoder().encode


class Style(enum.Enum):
    STORED = enum.auto()
    CANONICAL = enum.auto()  # only hashed, never loaded: terse, and with mappings sorted
    PUBLIC = enum.auto()  # classes are tagged only in unions


class Fidelity(enum.IntEnum):
    """What the types alone prove about a value that dumps without complaint."""

    IDENTICAL = 0  # a reload cannot be told from the value
    EQUAL = 1  # a reload is equal, but is a copy or has tidier types
    UNKNOWN = 2  # the user's code runs on a reload, so only trying it will tell


@attrs.define(eq=False)
class Form:
    """How one annotation is written and read. Both directions raise `Misfit`."""

    shape: str
    types: tuple[type, ...]  # the exact types of its values, by which a union tells members apart
    dump: Dump
    load: Load
    tag: str | None = None  # the key that wraps it where its JSON alone would be ambiguous
    name: str | None = None  # the stored name of a class or an enum
    parts: tuple["Form", ...] = ()
    fidelity: Fidelity = Fidelity.IDENTICAL
    textual: bool = False  # always a JSON string, so it can be an object's key
    describe: Callable[[bool], object] | None = None  # its definition, with or without defaults
    also: type | tuple[type, ...] = ()  # other types that it takes, subclasses included
    shortcut: Callable[[], Reload | None] | None = None  # see `reloader`
    # Values of these exact types are their own JSON, numbers as long as a finite float holds them.
    verbatim: frozenset[type] = frozenset()
    # A class has these too. They are made on demand, since few classes need them.
    draft: Callable[[], type] | None = None
    outermost: Callable[[], Dump] | None = None  # a `dump` that trusts the type and the depth
    _reload: Reload | None = attrs.field(default=None, init=False)

    @classmethod
    def pending(cls, shape: str, types: tuple[type, ...] = ()) -> Self:
        """A form that its own parts can refer to, until its `dump` and `load` are replaced."""
        form: Self = cls(shape, types, lambda v, depth: form.dump(v, depth), lambda p: form.load(p))
        return form

    @property
    def is_class(self) -> bool:
        return self.name is not None and self.tag is None

    def reachable(self) -> Iterator["Form"]:
        seen, waiting = {self}, [self]
        while waiting:
            yield (form := waiting.pop())
            waiting += [part for part in form.parts if part not in seen]
            seen.update(form.parts)

    def overall_fidelity(self) -> Fidelity:
        return max(form.fidelity for form in self.reachable())

    def is_identical(self) -> bool:
        return self.overall_fidelity() is Fidelity.IDENTICAL

    def is_recursive(self) -> bool:
        return any(self in part.reachable() for part in self.parts)

    def reloader(self) -> Reload:
        """Gives what `load` would, reusing the parts of the value that it would only copy."""
        if self.is_identical():
            return lambda value, plain: value
        self._reload = self._reload or (self.shortcut and self.shortcut())
        return self._reload or (lambda value, plain: self.load(plain))

    def definitions(self, *, defaults: bool) -> dict[str, object]:
        found = {form.shape: form.describe(defaults) for form in self.reachable() if form.describe}
        return dict(sorted(found.items()))

    def dump_tagged(self) -> Dump:
        """Like `dump`, with a result that says what type it is."""
        dump, tag, name = self.dump, self.tag, self.name
        if tag is None:
            return dump
        if name is None:
            return lambda value, depth: {tag: dump(value, depth)}
        return lambda value, depth: {"$type": name, tag: dump(value, depth)}


class Misfit(Exception):
    """A value that does not fit its form. It gathers its path on the way out."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.steps: list[str] = []
        self.owner: str | None = None

    def at(self, step: str, owner: str | None = None) -> Self:
        self.steps.append(step)
        self.owner = owner
        return self

    def __str__(self) -> str:
        return self.explain("the value")

    def explain(self, whole: str) -> str:
        """`whole` is what to call the outermost value, unless its class names it."""
        steps = self.steps[::-1]
        if len(steps) > 10:
            steps[5:-3] = [" ... "]
        return f"{self.owner or whole}{''.join(steps)} {self.problem}"


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() < 2000 else f"<{x.bit_length()} bits>"


def brief(value: object) -> str:
    """A repr that is short and safe to print."""
    shortener = _Brief()
    shortener.maxlevel, shortener.maxstring, shortener.maxother = 2, 60, 80
    text = shortener.repr(value)
    text = text if len(text) <= 100 else text[:97] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def expected(what: str, value: object) -> Misfit:
    kind, got = type(value).__name__, brief(value)
    if isinstance(value, type):
        got = f"the class {value.__name__} itself"
    elif value is not None and not got.startswith(f"{kind}("):
        got = f"{kind} {got}"
    return Misfit(f"must be {what}, got {got}")


def a(noun: str) -> str:
    return f"an {noun}" if noun[0] in "aeioAEIO" else f"a {noun}"


def too_deep() -> Misfit:
    return Misfit(f"is nested more than {MAX_DEPTH} levels deep, or contains itself")


def untag(plain: Any, tag: str, kind: type, what: str) -> Any:
    """The content of a tagged value. Every form reads its tagged JSON as well as its bare JSON."""
    if type(plain) is dict and len(plain) == 1 and type(plain.get(tag)) is kind:
        return plain[tag]
    raise expected(what, plain)


def convert_all(convert: Callable[..., Any], items: Iterable[Any], depth: int | None) -> list[Any]:
    """Dump each item at `depth`, or load each if that is None, naming the index of a misfit."""
    done: list[Any] = []
    try:
        if depth is None:
            done.extend(map(convert, items))
        else:
            for item in items:
                done.append(convert(item, depth))
    except Misfit as misfit:
        misfit.at(f"[{len(done)}]")
        raise
    return done
