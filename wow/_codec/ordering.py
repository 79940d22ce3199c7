"""Index values as bytes that sort as the values do, and so sort alike in every store.

A key is a byte for the kind of value and then the value. No key is a prefix of another, and
0xFF begins neither a key nor an id, so `key + AFTER` is past every row that begins with the key.
"""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Final
from uuid import UUID

from .._errors import InvalidValueError

MAX_SORT_KEY_BYTES: Final = 1024
AFTER: Final = b"\xff"

_MICROSECOND: Final = timedelta(microseconds=1)
_INVERT: Final = bytes(range(255, -1, -1))
_ADD_ONE: Final = bytes([*range(1, 256), 0])  # so that a zero can end the digits
_MAX_DEPTH: Final = 100


def sort_key(value: object) -> bytes:
    key = _key(value, 0)
    if len(key) > MAX_SORT_KEY_BYTES:
        raise _too_long()
    return key


def tuple_prefix(items: tuple[object, ...]) -> bytes:
    """What the keys of all tuples that start with these items begin with."""
    return sort_key(items)[:-1]


def _key(value: object, depth: int) -> bytes:
    match value:
        case None:
            return b"\x01"
        case Enum():
            return _key(value.value, depth)
        case bool():
            return b"\x02%c" % value
        case str():
            try:
                return b"\x04" + _terminated(value[: MAX_SORT_KEY_BYTES + 1].encode())
            except UnicodeEncodeError:
                raise InvalidValueError("an index value must not hold a lone surrogate") from None
        case int() | float() | Decimal():
            return b"\x03" + _number(value)
        case bytes():
            return b"\x05" + _terminated(value[: MAX_SORT_KEY_BYTES + 1])
        case datetime() if value.utcoffset() is None:
            return b"\x07" + _duration(value.replace(tzinfo=None) - datetime.min)
        case datetime():
            return b"\x08" + _duration(value - datetime.min.replace(tzinfo=UTC))
        case date():
            return b"\x06" + value.toordinal().to_bytes(4)
        case timedelta():
            return b"\x09" + _duration(value)
        case UUID():
            return b"\x0a" + value.bytes
        case tuple():
            if depth >= _MAX_DEPTH or len(value) > MAX_SORT_KEY_BYTES:
                raise _too_long()
            key = b"\x0b%b\0" % b"".join([_key(item, depth + 1) for item in value])
            if len(key) > MAX_SORT_KEY_BYTES:
                raise _too_long()
            return key
    raise InvalidValueError(
        "an index value must be None, a bool, a number, a str, bytes, a date, a datetime, a "
        f"timedelta, a UUID, an enum of those or a tuple of them, got {type(value).__name__}"
    )


def _terminated(data: bytes) -> bytes:
    return data.replace(b"\0", b"\0\x02") + b"\0\x01"


def _duration(value: timedelta) -> bytes:
    return (value // _MICROSECOND + (1 << 71)).to_bytes(9)


def _number(value: int | float | Decimal) -> bytes:
    """All numbers are in one order, exactly: by sign, then magnitude, then digits."""
    if isinstance(value, int) and value.bit_length() > 4 * MAX_SORT_KEY_BYTES:
        raise _too_long()
    number = Decimal(value)
    if number.is_nan():
        raise InvalidValueError("an index value must not be NaN, which has no place in an order")
    if number.is_infinite():
        return b"\x01" if number < 0 else b"\x05"
    if not number:
        return b"\x03"
    digits = bytes(number.as_tuple().digits).rstrip(b"\0").translate(_ADD_ONE)
    magnitude = (number.adjusted() + (1 << 63)).to_bytes(8) + digits + b"\0"
    return b"\x02" + magnitude.translate(_INVERT) if number < 0 else b"\x04" + magnitude


def _too_long() -> InvalidValueError:
    return InvalidValueError(f"an index value can take up to {MAX_SORT_KEY_BYTES:,} bytes")
