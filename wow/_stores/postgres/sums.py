"""The checksums that are stored, and the hashes that keep index entries short."""

from functools import lru_cache
from hashlib import blake2b
from zlib import crc32


def record_checksum(log: int, id: bytes, version: int, body: bytes) -> int:
    return crc32(body, crc32(id, log)) + version


def row_checksum(space: bytes, key: bytes, value: bytes) -> int:
    return crc32(value, crc32(key, crc32(space)))


def receipt_checksum(request_hash: int, body: bytes) -> int:
    return crc32(body, request_hash)


def request_hashes(program: int, id: bytes, request: bytes) -> tuple[int, int]:
    """Of the id, and of the whole request. They only narrow a search, so they may collide."""
    owner = crc32(id, program)
    return owner, crc32(request, owner)


@lru_cache(maxsize=4096)
def space_hash(space: str) -> int:
    """A space's name and a key together could be too long for an index."""
    return int.from_bytes(blake2b(space.encode(), digest_size=8).digest(), signed=True)
