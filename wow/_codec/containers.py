"""The forms of tuples, lists, sets and mappings."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, Self

from .form import (
    MAX_DEPTH,
    Fidelity,
    Form,
    Misfit,
    Reload,
    Style,
    a,
    brief,
    convert_all,
    expected,
    to_json,
    too_deep,
    untag,
)
from .scalars import INT, STR

_LIST_TAGS = ("$list", "$tuple", "$set", "$frozenset")
_NUMBERS = frozenset([int, float])


class FrozenDict(dict[Any, Any]):
    """What a ``Mapping`` is read as: a dict that is hashable and cannot be changed."""

    __slots__ = ()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a stored Mapping is read-only; make a new one, as in {**old, key: value}")

    __setitem__ = __delitem__ = clear = pop = popitem = setdefault = update = _refuse

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        return self | other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[type[Self], tuple[dict[Any, Any]]]:
        return type(self), (dict(self),)


def _are_their_own_json(form: Form, items: Collection[Any]) -> bool:
    """Checks a run of simple values with no Python call for each."""
    if not form.verbatim:
        return False
    kinds = list(map(type, items))
    if kinds and kinds.count(kinds[0]) == len(kinds):  # Counting is quicker than hashing.
        del kinds[1:]
    if not form.verbatim.issuperset(kinds):
        return False
    if _NUMBERS.isdisjoint(kinds):
        return True
    numbers = items if len(kinds) == 1 else [it for it in items if type(it) in _NUMBERS]
    try:
        return math.isfinite(sum(numbers, 0.0))
    except OverflowError:
        return False


def _as_list(plain: Any, what: str) -> list[Any]:
    if type(plain) is list:
        return plain
    tag = next(iter(plain), "") if type(plain) is dict else ""
    items: list[Any] = untag(plain, tag if tag in _LIST_TAGS else "$list", list, what)
    return items


def collection_form(shape: str, kind: type, accepted: tuple[type, ...], item: Form) -> Form:
    """Any number of like items, given as one of `accepted` and read as `kind`."""
    what, unordered = " or ".join(a(each.__name__) for each in accepted), kind in (set, frozenset)

    def dump(value: Any, depth: int) -> list[Any]:
        if type(value) not in accepted:
            raise expected(what, value)
        if depth >= MAX_DEPTH:
            raise too_deep()
        simple = _are_their_own_json(item, value)
        plain = list(value) if simple else convert_all(item.dump, value, depth + 1)
        if unordered:
            comparable = item is STR or (item is INT and dict not in map(type, plain))
            plain.sort(key=None if comparable else to_json)
        return plain

    def load(plain: Any) -> Any:
        items = _as_list(plain, what)
        if not _are_their_own_json(item, items):
            items = convert_all(item.load, items, None)
        try:
            return kind(items)
        except TypeError:
            raise expected("a set of hashable items", items) from None

    def shortcut() -> Reload | None:
        if unordered or form.is_recursive():
            return None
        if item.is_identical():
            return lambda value, plain: kind(value)
        reload = item.reloader()
        return lambda value, plain: kind(map(reload, value, plain))

    fixed = accepted in ((tuple,), (frozenset,))
    fidelity = Fidelity.IDENTICAL if fixed else Fidelity.EQUAL
    tag = f"${kind.__name__}"
    form = Form(
        shape, accepted, dump, load, tag, parts=(item,), fidelity=fidelity, shortcut=shortcut
    )
    return form


def fixed_tuple_form(items: Sequence[Form]) -> Form:
    what = f"a tuple of length {len(items)}"

    def dump(value: Any, depth: int) -> list[Any]:
        if type(value) is not tuple or len(value) != len(items):
            raise expected(what, value)
        if depth >= MAX_DEPTH:
            raise too_deep()
        forms = iter(items)
        return convert_all(lambda each, depth: next(forms).dump(each, depth), value, depth + 1)

    def load(plain: Any) -> tuple[Any, ...]:
        if len(plain := _as_list(plain, what)) != len(items):
            raise expected(what, plain)
        forms = iter(items)
        return tuple(convert_all(lambda each: next(forms).load(each), plain, None))

    shape = f"tuple[{', '.join(item.shape for item in items) or '()'}]"
    return Form(shape, (tuple,), dump, load, "$tuple", parts=tuple(items))


def _escape(keys: Collection[str]) -> Collection[str]:
    """Doubles a leading $, so that no key of the user's is taken for a tag."""
    if "$" not in "".join(keys):
        return keys
    return ["$" + key if key.startswith("$") else key for key in keys]


def _unescape(keys: Collection[str]) -> Collection[str]:
    if "$" not in "".join(keys):
        return keys
    if any(key.startswith("$") and not key.startswith("$$") for key in keys):
        raise expected("a Mapping, with the leading $ of any key doubled", list(keys))
    return [key.removeprefix("$") for key in keys]


def _read_int_key(text: str) -> int:
    try:
        return int(text, 0)
    except ValueError:
        raise expected("an int", text) from None


def mapping_form(kind: type[dict[Any, Any]], key: Form, item: Form, style: Style) -> Form:
    """A JSON object if the keys are ints or are stored as text, and otherwise a list of pairs."""
    public, canonical = style is Style.PUBLIC, style is Style.CANONICAL
    frozen, escaped = kind is FrozenDict, key.textual and not public
    label = "Mapping" if frozen else "dict"
    accepted = (dict, FrozenDict)
    # A union of keys is stored in pairs, but may once have been one of its members.
    load_key = _read_int_key if int in key.verbatim and str not in key.verbatim else key.load

    def convert_keys(convert: Any, keys: Collection[Any], depth: int | None) -> Collection[Any]:
        try:
            return convert_all(convert, keys, depth)
        except Misfit as misfit:
            misfit.steps[-1] = ".keys()" + misfit.steps[-1]
            raise

    def convert_items(keys: Collection[Any], items: Collection[Any], depth: int | None) -> Any:
        if _are_their_own_json(item, items):
            return items
        try:
            return convert_all(item.load if depth is None else item.dump, items, depth)
        except Misfit as misfit:
            misfit.steps[-1] = f"[{brief(list(keys)[int(misfit.steps[-1][1:-1])])}]"
            raise

    def join(build: type[dict[Any, Any]], keys: Collection[Any], items: Any) -> dict[Any, Any]:
        try:
            joined = build(zip(keys, items, strict=True))
        except TypeError:
            raise expected(f"a {label} with hashable keys", keys) from None
        if len(joined) != len(keys):
            raise Misfit("has two keys that are stored alike")
        return joined

    def dump(value: Any, depth: int) -> object:
        if type(value) not in accepted and not (frozen and isinstance(value, Mapping)):
            raise expected(a(label), value)
        if depth >= MAX_DEPTH:
            raise too_deep()
        items = convert_items(value, values := value.values(), depth + 1)
        simple = _are_their_own_json(key, value)
        keys: Any = value if simple else convert_keys(key.dump, value, depth + 1)
        if key is INT:
            keys = [str(each) if type(each) is int else each["$int"] for each in keys]
        elif not key.textual:
            pairs = [list(pair) for pair in zip(keys, items, strict=True)]
            return sorted(pairs, key=to_json) if canonical else pairs
        keys = _escape(keys) if escaped else keys
        plain = dict(value) if keys is value and items is values else join(dict, keys, items)
        return dict(sorted(plain.items())) if canonical else plain

    def load(plain: Any) -> dict[Any, Any]:
        if type(plain) is dict and len(plain) == 1 and not public:
            plain = plain.get("$dict", plain.get("$mapping", plain))
        keys: Any
        items: Collection[Any]
        if type(plain) is dict and _are_their_own_json(STR, plain):
            keys, items = plain if public else _unescape(plain), plain.values()
            if key is not STR:
                keys = convert_keys(load_key, keys, None)
        elif type(plain) is list and all(type(pair) is list and len(pair) == 2 for pair in plain):
            keys = convert_keys(key.load, [pair[0] for pair in plain], None)
            items = [pair[1] for pair in plain]
        else:
            raise expected(a(label), plain)
        loaded = convert_items(keys, items, None)
        return kind(plain) if keys is plain and loaded is items else join(kind, keys, loaded)

    def shortcut() -> Reload | None:
        if not key.is_identical() or form.is_recursive():
            return None
        if item.is_identical():
            return lambda value, plain: value if type(value) is kind is FrozenDict else kind(value)
        if not (key.textual or key is INT):
            return None
        reload = item.reloader()
        return lambda value, plain: join(kind, value, map(reload, value.values(), plain.values()))

    form = Form(
        f"{label}[{key.shape}, {item.shape}]",
        accepted,
        dump,
        load,
        f"${label.lower()}",
        parts=(key, item),
        fidelity=Fidelity.EQUAL,
        also=Mapping if frozen else (),
        shortcut=shortcut,
    )
    return form
