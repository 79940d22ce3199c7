"""The wire format, with no I/O. The server and the client both speak through this.

A frame is its length, the protocol's version, its type and its content, all big-endian. The content
is a request number and then JSON, except that a server failure has no number. Each field is judged
as soon as it is whole, so a peer cannot make us wait for, or hold, bytes that we would refuse.
"""

import struct
from typing import Final, TypeAlias

import msgspec

from ._errors import DisconnectedError, QueryError

VERSION: Final = 1

REQUEST: Final = 0
RESULT: Final = 1
REQUEST_FAILURE: Final = 2
SERVER_FAILURE: Final = 3

# The greatest values of the length field.
MAX_REQUEST_BYTES: Final = 1024 * 1024
MAX_REPLY_BYTES: Final = 16 * 1024 * 1024

_WORD: Final = struct.Struct(">I")
_HEADER: Final = struct.Struct(">IIIQ")
_UNNUMBERED_HEADER: Final = struct.Struct(">III")

# How much of the length is not JSON.
OVERHEAD_BYTES: Final = _HEADER.size - _WORD.size
_UNNUMBERED_OVERHEAD_BYTES: Final = _UNNUMBERED_HEADER.size - _WORD.size

Frame: TypeAlias = tuple[int, int, bytearray]  # type, request number (0 if it has none), JSON

to_json: Final = msgspec.json.Encoder().encode

# Everything that msgspec raises on bytes that are not the JSON that was expected.
BAD_JSON: Final = (msgspec.DecodeError, UnicodeError, RecursionError)


class Failure(msgspec.Struct):
    error: str
    message: str


def frame(kind: int, number: int, json: bytes) -> bytes:
    return _HEADER.pack(OVERHEAD_BYTES + len(json), VERSION, kind, number) + json


def request_failure(number: int, error: QueryError) -> bytes:
    return frame(REQUEST_FAILURE, number, to_json(Failure(error.error, error.message)))


def server_failure(error: QueryError) -> bytes:
    json = to_json(Failure(error.error, error.message))
    length = _UNNUMBERED_OVERHEAD_BYTES + len(json)
    return _UNNUMBERED_HEADER.pack(length, VERSION, SERVER_FAILURE) + json


class FrameParser:
    """Takes bytes however they are split, and gives whole frames."""

    def __init__(self, kinds: frozenset[int], least_bytes: int, most_bytes: int) -> None:
        self._kinds = kinds
        self._least_bytes = least_bytes
        self._most_bytes = most_bytes
        self._buffer = bytearray()

    @classmethod
    def of_requests(cls) -> "FrameParser":
        return cls(frozenset({REQUEST}), OVERHEAD_BYTES, MAX_REQUEST_BYTES)

    @classmethod
    def of_replies(cls) -> "FrameParser":
        kinds = frozenset({RESULT, REQUEST_FAILURE, SERVER_FAILURE})
        return cls(kinds, _UNNUMBERED_OVERHEAD_BYTES, MAX_REPLY_BYTES)

    @property
    def buffered_bytes(self) -> int:
        return len(self._buffer)

    def receive(self, data: bytes | bytearray) -> None:
        self._buffer += data

    def next_frame(self) -> Frame | None:
        """The next frame, or None until more bytes are received.

        Raises:
            DisconnectedError: The bytes are not a frame. Every later call raises the same.
        """
        buffer = self._buffer
        held = len(buffer)
        # A header that is still arriving is filled out, and the filling is never judged.
        header = buffer if held >= _HEADER.size else buffer.ljust(_HEADER.size, b"\0")
        length, version, kind, number = _HEADER.unpack_from(header)
        if held >= 4 and not self._least_bytes <= length <= self._most_bytes:
            raise self._bad_length(length, self._least_bytes)
        if held >= 8 and version != VERSION:
            problem = f"A frame has version {version}, and only version {VERSION} is spoken here."
            raise DisconnectedError("unknown_version", problem)
        if held < 12:
            return None
        if kind not in self._kinds:
            problem = f"A frame has type {kind}, which is not among {sorted(self._kinds)}."
            raise DisconnectedError("bad_type", problem)
        if kind == SERVER_FAILURE:
            start, number = _UNNUMBERED_HEADER.size, 0
        elif length < OVERHEAD_BYTES:
            raise self._bad_length(length, OVERHEAD_BYTES)
        else:
            start = _HEADER.size
        end = _WORD.size + length
        if held < end:
            return None
        json = buffer[start:end]
        del buffer[:end]
        return kind, number, json

    def _bad_length(self, length: int, least: int) -> DisconnectedError:
        return DisconnectedError(
            "bad_length",
            f"A frame has length {length:,}, which must be from {least} to {self._most_bytes:,}. "
            "Check that both ends speak wow's query protocol, and agree about TLS.",
        )
