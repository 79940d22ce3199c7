"""Types to bytes and back, their shapes, and migrations.

An annotation is resolved once into a graph of forms. A form checks a value's exact types as it
turns it into plain JSON values, which msgspec writes, and checks those as it rebuilds the value.
"""

from .codec import Codec, check_any, dump_any, load_any
from .containers import FrozenDict
from .migrations import Migration
from .ordering import sort_key
from .registered import register_type

__all__ = [
    "Codec",
    "FrozenDict",
    "Migration",
    "check_any",
    "dump_any",
    "load_any",
    "register_type",
    "sort_key",
]
