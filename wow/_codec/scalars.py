"""The forms of values that hold no others."""

import binascii
import enum
import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from .._errors import DefinitionError
from .form import Fidelity, Form, Misfit, a, brief, expected, untag

# Python can be set to refuse decimal conversions of 640 digits or more; hexadecimal has no limit.
_INT_BOUND = 10**600

_Moment = TypeVar("_Moment", datetime, time)
_MOMENT = re.compile(r"([^~\[(]+)(~fold)?(?:\[(.+)\]|\((.*)\))?", re.DOTALL)
_DURATION = re.compile(r"(-?)P(\d+)DT(\d+)(?:\.(\d{1,6}))?S")


def _native(kind: type, shape: str, what: str) -> Form:
    def convert(value: Any, depth: int = 0) -> Any:
        if type(value) is not kind:
            raise expected(what, value)
        return value

    return Form(shape, (kind,), convert, convert, textual=kind is str, verbatim=frozenset([kind]))


def _dump_int(value: Any, depth: int) -> object:
    if type(value) is not int:
        raise expected("an int", value)
    return value if abs(value) < _INT_BOUND else {"$int": hex(value)}


def _load_int(plain: Any) -> int:
    if type(plain) is int:
        return plain
    try:
        return int(untag(plain, "$int", str, "an int"), 16)
    except ValueError:
        raise expected("an int", plain) from None


def _widen(value: int) -> float:
    if value.bit_length() > 1023 or float(value) != value:
        raise expected("a float, or an int that a float holds exactly", value)
    return float(value)


def _dump_float(value: Any, depth: int) -> object:
    if type(value) is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if type(value) is int:
        return _widen(value)
    raise expected("a float", value)


def _load_float(plain: Any) -> float:
    if type(plain) is float:
        return plain
    if type(plain) is int:
        return _widen(plain)
    if (text := untag(plain, "$float", str, "a float")) not in ("nan", "inf", "-inf"):
        raise expected("a float", plain)
    return float(text)


def _textual(kind: type, write: Callable[[Any], str], read: Callable[[str], Any]) -> Form:
    tag = f"${kind.__name__.lower()}"
    what = "bytes" if kind is bytes else a(kind.__name__)

    def dump(value: Any, depth: int) -> str:
        if type(value) is not kind:
            raise expected(what, value)
        return write(value)

    def load(plain: Any) -> Any:
        try:
            return read(plain if type(plain) is str else untag(plain, tag, str, what))
        except (ValueError, ArithmeticError):
            raise expected(what, plain) from None

    return Form(kind.__name__, (kind,), dump, load, tag, textual=True)


def _find_zone(key: str) -> ZoneInfo:
    try:
        return ZoneInfo(key)
    except (KeyError, ValueError, OSError):
        raise Misfit(f"is in the zone {brief(key)}, which this machine does not know") from None


def _zone_suffix(value: datetime | time) -> str:
    zone = value.tzinfo
    if zone is None:
        return ""
    if type(zone) is ZoneInfo and zone.key:
        known = _find_zone(zone.key)
        if known is zone or value.replace(tzinfo=known).utcoffset() == value.utcoffset():
            return f"[{zone.key}]"
    elif type(zone) is timezone and not (offset := zone.utcoffset(None)).microseconds:
        name = zone.tzname(None)
        return "" if name == timezone(offset).tzname(None) else f"({name})"
    raise expected("in a ZoneInfo found by its key, or a timezone of whole seconds", zone)


def _write_moment(value: datetime | time) -> str:
    if value.fold:
        return f"{value.isoformat()}~fold{_zone_suffix(value)}"
    if value.tzinfo is UTC:
        return f"{msgspec.to_builtins(value)[:-1]}+00:00"  # `isoformat` takes four times as long
    return value.isoformat() + _zone_suffix(value)


def _moment_reader(parse: Callable[[str], _Moment]) -> Callable[[str], _Moment]:
    def read(text: str) -> _Moment:
        if text[-1:].isdigit():
            return parse(text)
        if not (match := _MOMENT.fullmatch(text)):
            raise ValueError(text)
        iso, fold, key, name = match.groups()
        value = parse(iso)
        zone = value.tzinfo
        if key:
            zone = _find_zone(key)
        elif name is not None and (offset := value.utcoffset()) is not None:
            zone = timezone(offset, name)
        return value.replace(tzinfo=zone, fold=1 if fold else 0)

    return read


def _write_duration(value: timedelta) -> str:
    size = abs(value)
    fraction = f".{size.microseconds:06}" if size.microseconds else ""
    return f"{'-' if value.days < 0 else ''}P{size.days}DT{size.seconds}{fraction}S"


def _read_duration(text: str) -> timedelta:
    if not (match := _DURATION.fullmatch(text)):
        raise ValueError(text)
    sign, days, seconds, fraction = match.groups("")
    size = timedelta(int(days), int(seconds), int(fraction.ljust(6, "0")))
    return -size if sign else size


NONE = _native(type(None), "None", "None")
BOOL = _native(bool, "bool", "a bool")
STR = _native(str, "str", "a str")
INT = Form("int", (int,), _dump_int, _load_int, verbatim=frozenset([int]))
FLOAT = Form(
    "float",
    (float,),
    _dump_float,
    _load_float,
    fidelity=Fidelity.EQUAL,
    also=int,
    verbatim=frozenset([float]),
)

SCALARS = {
    form.types[0]: form
    for form in (
        *(NONE, BOOL, STR, INT, FLOAT),
        _textual(
            bytes,
            lambda value: binascii.b2a_base64(value, newline=False).decode(),
            lambda text: binascii.a2b_base64(text, strict_mode=True),
        ),
        _textual(Decimal, str, Decimal),
        _textual(UUID, msgspec.to_builtins, lambda text: msgspec.convert(text, UUID)),
        _textual(date, date.isoformat, date.fromisoformat),
        _textual(time, _write_moment, _moment_reader(time.fromisoformat)),
        _textual(datetime, _write_moment, _moment_reader(datetime.fromisoformat)),
        _textual(timedelta, _write_duration, _read_duration),
    )
}


def enum_form(cls: type[enum.Enum]) -> Form:
    """A member is stored as its value if that is a str or an int, and otherwise as its name."""
    name, is_flag = cls.__name__, issubclass(cls, enum.Flag)
    stored = {
        member.name: member.value if type(member.value) in (str, int) else member.name
        for member in cls.__members__.values()
    }
    members = {plain: cls[key] for key, plain in stored.items()}
    if len(members) < len(stored):
        raise DefinitionError(f"one member of {name} has another's name as its value. Change it.")

    def dump(value: Any, depth: int) -> object:
        if type(value) is cls:
            if is_flag:
                return value._value_
            if value._name_ in stored:
                return stored[value._name_]
        raise expected(f"a member of {name}", value)

    def load(plain: Any) -> enum.Enum:
        if type(plain) is dict and len(plain) == 2 and plain.get("$type") == name:
            plain = plain.get("$value")
        try:
            if is_flag and type(plain) is int:
                return cls(plain)
            if type(plain) in (str, int):
                return members[plain]
        except (KeyError, ValueError):
            pass
        raise expected(f"a member of {name}", plain)

    textual = not is_flag and all(type(plain) is str for plain in members)
    form = Form(name, (cls,), dump, load, "$value", name, textual=textual)
    form.describe = lambda defaults: {"kind": "flag" if is_flag else "enum", "members": stored}
    return form


def literal_form(base: Form, choices: Sequence[object]) -> Form:
    """Some values of the one type that `base` stores."""
    allowed = frozenset(choices)
    listed = ", ".join(sorted(str(c) if base.name else repr(c) for c in allowed))

    def dump(value: Any, depth: int) -> object:
        if type(value) not in base.types or value not in allowed:
            raise expected(f"one of {listed}", value)
        return base.dump(value, depth)

    def load(plain: Any) -> object:
        if (value := base.load(plain)) not in allowed:
            raise expected(f"one of {listed}", value)
        return value

    shape = f"Literal[{listed}]"
    return Form(shape, base.types, dump, load, base.tag, base.name, (base,), textual=base.textual)
