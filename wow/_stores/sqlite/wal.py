"""Noticing that SQLite has dropped the end of a WAL, which it does without a word.

The layout is that of https://www.sqlite.org/fileformat.html#the_write_ahead_log.
"""

from pathlib import Path
from typing import Final

from .schema import PAGE_SIZE

_HEADER_BYTES: Final = 32
_FRAME_BYTES: Final = 24 + PAGE_SIZE


def has_more_than(wal: Path, frames: int) -> bool:
    """Whether something was written after so many frames, since the WAL last started over."""
    with wal.open("rb") as file:  # SQLite holds no lock on this file
        header = file.read(_HEADER_BYTES)
        if not frames:
            return bool(header)
        file.seek(_HEADER_BYTES + frames * _FRAME_BYTES)
        frame = file.read(16)
    # Frames left from before have two other salts.
    return 0 < len(frame) < 16 or frame[8:12] == header[16:20] or frame[12:] == header[20:24]
