"""Types to bytes and back, their shapes, and migrations.

An annotation is resolved once into a graph of forms. A form checks a value's exact types as it
turns it into plain JSON values, which msgspec writes, and checks those as it rebuilds the value.
"""

from wow._codec.codec import Codec, check_any, dump_any, load_any
from wow._codec.containers import FrozenDict
from wow._codec.migrations import Migration
from wow._codec.ordering import sort_key
from wow._codec.registered import register_type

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
