"""The limits on what callers pass in, and the checks that name what is wrong."""

import math
import reprlib
import sys
from typing import Final

from ._errors import InvalidValueError

MAX_NAME_BYTES: Final = 1024
MAX_CHANGE_BYTES: Final = 64 * 1024 * 1024


def encode_name(what: str, name: str) -> bytes:
    """The UTF-8 of an id, a request id or the like, if it is within the limits."""
    if not isinstance(name, str):
        problem = f"must be a str, got {type(name).__name__} {reprlib.repr(name)}"
    elif not name:
        problem = "must not be empty"
    elif "\0" in name:
        problem = "must not contain NUL"
    else:
        try:
            if len(name) <= MAX_NAME_BYTES and len(encoded := str.encode(name)) <= MAX_NAME_BYTES:
                return encoded
            problem = f"must be at most {MAX_NAME_BYTES:,} bytes of UTF-8"
        except UnicodeEncodeError:
            problem = "must not contain a lone surrogate"
    raise InvalidValueError(f"{what} {problem}")


def too_large() -> InvalidValueError:
    return InvalidValueError(f"a change can be up to {MAX_CHANGE_BYTES:,} bytes, and this is more")


def check_count(name: str, value: float, *, least: int = 1, unbounded: bool = False) -> None:
    if unbounded and value == math.inf:
        return
    if isinstance(value, bool) or not isinstance(value, int):
        expected = "an int or math.inf" if unbounded else "an int"
        raise TypeError(f"{name} must be {expected}, got {reprlib.repr(value)}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_seconds(name: str, value: float, *, zero: bool = True) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, got {reprlib.repr(value)}")
    if sys.float_info.max < value < math.inf:
        raise ValueError(f"{name} is too large. Pass math.inf for no limit")
    if not (value >= 0 if zero else value > 0):
        raise ValueError(f"{name} must be {'at least' if zero else 'more than'} 0, got {value}")
