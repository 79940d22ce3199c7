"""The export format: a header, rows, records by position, receipts, and an end that sums them up.

Bodies and values pass through as the bytes that the store holds, and are never parsed into values.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import IO, Annotated, Final, TypeAlias
from zlib import crc32

import msgspec

from .._errors import WowError
from .._limits import MAX_CHANGE_BYTES

FORMAT: Final = 1

_MAX_LINE_BYTES: Final = 2 * MAX_CHANGE_BYTES
_BOM: Final = b"\xef\xbb\xbf"

Number = Annotated[int, msgspec.Meta(ge=1, lt=2**62)]


class BadExportError(WowError):
    def __init__(self, line: int, problem: object) -> None:
        super().__init__(f"Line {line}: {str(problem).rstrip('.')}. Nothing was imported.")


class Header(msgspec.Struct, tag="wow export"):
    format: int


class _Item(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    pass


class Row(_Item, tag="row", kw_only=True):
    space: str
    key: str | None = None
    key_base64: bytes | None = None  # for a key that is not printable text
    value: msgspec.Raw


class Record(_Item, tag="record"):
    position: Number
    log: Number
    body: msgspec.Raw


class Receipt(_Item, tag="receipt"):
    program: Number
    id: str
    request: str
    expires: float | None
    body: msgspec.Raw


class End(_Item, tag="end"):
    items: int
    crc32: int


Item: TypeAlias = Row | Record | Receipt

_encode_lines: Final = msgspec.json.Encoder().encode_lines
_decode_header: Final = msgspec.json.Decoder(Header).decode
_decode: Final = msgspec.json.Decoder(Row | Record | Receipt | End).decode


def write_lines(file: IO[bytes], pages: Iterable[Sequence[Item]]) -> None:
    file.write(_encode_lines([Header(FORMAT)]))
    count = checksum = 0
    for page in pages:
        chunk = _encode_lines(page)
        count, checksum = count + len(page), crc32(chunk, checksum)
        file.write(chunk)
    file.write(_encode_lines([End(count, checksum)]))


def read_lines(file: IO[bytes]) -> Iterator[tuple[int, Item]]:
    """Each item with its line's number. Only a walk that ends has shown the file to be whole."""
    read = partial(file.readline, _MAX_LINE_BYTES)
    stripped = map(bytes.strip, chain([read().removeprefix(_BOM)], iter(read, b"")))
    lines = (it for it in enumerate(stripped, 1) if it[1])
    number, first = next(lines, (1, b""))
    _check_header(number, first)
    checksum = 0
    for count, (number, line) in enumerate(lines):
        try:
            line.decode()  # A raw body is not checked by its decoder.
            item = _decode(line)
        except (ValueError, RecursionError) as error:
            raise BadExportError(number, f"it is cut short or damaged: {error!s:.200}") from None
        if type(item) is End:
            _check_end(number, item, count, checksum)
            for extra, _ in lines:
                raise BadExportError(extra, "it follows the end. Import one export at a time")
            return
        checksum = crc32(b"\n", crc32(line, checksum))
        yield number, item
    raise BadExportError(number, "the export stops here with no end line, so it was cut short")


def _check_header(number: int, line: bytes) -> None:
    try:
        header = _decode_header(line)
    except (ValueError, RecursionError):
        problem = "this is not the header of a wow export, which is uncompressed UTF-8 JSON Lines"
        raise BadExportError(number, problem) from None
    if header.format != FORMAT:
        problem = f"the export has format {header.format}, and this wow reads {FORMAT}. Upgrade wow"
        raise BadExportError(number, problem)


def _check_end(number: int, end: End, count: int, checksum: int) -> None:
    if end.items != count:
        problem = f"the export was written with {end.items:,} items, and now has {count:,}"
        raise BadExportError(number, problem)
    if end.crc32 != checksum:
        problem = f"the lines above have been changed: their CRC-32 is {checksum}, not {end.crc32}"
        raise BadExportError(number, problem)
