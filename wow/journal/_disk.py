"""All that the journal asks of the outside world, and the operating system's answer to it."""

import errno
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

Mode: TypeAlias = Literal["read", "write", "create"]


class File(Protocol):
    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes come back only at the end of the file."""

    def write(self, offset: int, data: bytes) -> None:
        """Write and sync. If this does not return, any of the sectors may have been written."""

    def size(self) -> int: ...

    def resize(self, size: int) -> None:
        """Cut the file or extend it with zeros, and sync."""

    def close(self) -> None: ...


class Disk(Protocol):
    """Every failure is an `OSError`. Changes of names last only once their directory is synced."""

    def open(self, path: Path, mode: Mode) -> File:
        """With "create", the file is new or is emptied."""

    def exists(self, path: Path) -> bool: ...

    def names(self, directory: Path) -> list[str]:
        """In order."""

    def make_directory(self, path: Path) -> None: ...

    def rename(self, source: Path, target: Path) -> None: ...

    def remove(self, path: Path) -> None:
        """Remove a file or an empty directory."""

    def sync_directory(self, path: Path) -> None: ...

    def lock(self, path: Path) -> Callable[[], None]:
        """Give the call that unlocks, or raise `BlockingIOError`. A crash unlocks too."""

    def random_bytes(self, count: int) -> bytes: ...

    def seconds(self) -> float:
        """A monotonic time."""


def _drain_drive_cache(descriptor: int) -> None:
    # On macOS neither O_DSYNC nor fsync goes further than the drive's cache.
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        _drain_drive_cache(descriptor)
    finally:
        os.close(descriptor)


def await_writes(path: Path) -> None:
    """Return once all that can be read from a real file is synced, whoever wrote it."""
    try:
        _sync(path)
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EINVAL):  # a medium that takes no writes
            raise


class RealFile:
    def __init__(self, path: Path, mode: Mode) -> None:
        # With O_DSYNC a write and its sync are one call, and so let go of the GIL only once.
        flags = os.O_RDONLY if mode == "read" else os.O_RDWR | os.O_DSYNC
        if mode == "create":
            flags |= os.O_CREAT | os.O_TRUNC
        self._descriptor = os.open(path, flags, 0o666)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def write(self, offset: int, data: bytes) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], offset + written)
        _drain_drive_cache(self._descriptor)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def resize(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)
        os.fsync(self._descriptor)
        _drain_drive_cache(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class RealDisk:
    def open(self, path: Path, mode: Mode) -> File:
        return RealFile(path, mode)

    def exists(self, path: Path) -> bool:
        return os.path.lexists(path)

    def names(self, directory: Path) -> list[str]:
        return sorted(os.listdir(directory))

    def make_directory(self, path: Path) -> None:
        path.mkdir()

    def rename(self, source: Path, target: Path) -> None:
        source.replace(target)

    def remove(self, path: Path) -> None:
        (os.rmdir if path.is_dir() else os.unlink)(path)

    def sync_directory(self, path: Path) -> None:
        _sync(path)

    def lock(self, path: Path) -> Callable[[], None]:
        import filelock  # it imports asyncio, which is slow

        lock = filelock.FileLock(path, thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise BlockingIOError(f"{path} is locked") from None
        return lock.release

    def random_bytes(self, count: int) -> bytes:
        return os.urandom(count)

    def seconds(self) -> float:
        return time.monotonic()
