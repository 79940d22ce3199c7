"""A disk in memory that fails as real ones do, for the journal and the store built on it."""

import errno
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeAlias

from wow.journal._disk import Mode

Fault: TypeAlias = Literal["crash", "error"]


class Crash(BaseException):
    """The process died in a file operation. All others raise this too, until `restart`."""


class _Content:
    def __init__(self) -> None:
        self.cached = bytearray()
        self.durable = bytearray()
        self.unsynced: list[tuple[int, bytes]] = []


def _overwrite(content: bytearray, offset: int, data: bytes) -> None:
    content.extend(bytes(max(0, offset - len(content))))
    content[offset : offset + len(data)] = data


def _error(number: int, path: Path) -> OSError:
    return OSError(number, os.strerror(number), str(path))


_Node: TypeAlias = _Content | None  # None is a directory
_Names: TypeAlias = dict[Path, _Node]


class FakeDisk:
    """The same seed and the same calls give the same results. At first it holds only ``/``.

    A write is two operations, the write and its sync, and a fault can come at either. What a
    failed sync was to store stays readable, and no later sync stores it.

    Attributes:
        operations: How many operations have changed, or tried to change, the disk.
        faults: What happens in place of the operation with a given number, counted from 0.
        on_operation: Called with each operation's name and path. It may give a fault.
        capacity_bytes: The total size of files past which a write finds the disk full.
        clock: Gives the time in seconds. By default time stands still.
        skips_syncs: Makes the disk lie, to show that a test notices.
    """

    def __init__(self, seed: int = 0, *, sector_bytes: int = 512) -> None:
        self.operations = 0
        self.faults: dict[int, Fault] = {}
        self.on_operation: Callable[[str, Path], Fault | None] = lambda name, path: None
        self.capacity_bytes: int | None = None
        self.clock: Callable[[], float] = lambda: 0.0
        self.skips_syncs = False
        self.has_crashed = False
        self._random = random.Random(seed)
        self._sector_bytes = sector_bytes
        self._names: _Names = {Path("/"): None}
        self._durable_names = dict(self._names)
        # Each is whole or absent after a power loss: its directory, the names gone, the names new.
        self._unsynced_names: list[tuple[Path, list[Path], _Names]] = []
        self._locks: set[Path] = set()
        self._life = 0

    def crash(self) -> None:
        """Kill the process now."""
        self.has_crashed = True

    def restart(self, *, power_loss: bool = True) -> None:
        """Begin a new process, with no locks or open files.

        A power loss keeps any subset of the unsynced sectors and directory operations.
        """
        self.has_crashed = False
        self._life += 1
        self._locks.clear()
        if not power_loss:
            return
        odds = self._random.choice([0, 0.5, 0.5, 0.9, 1])
        for _, gone, new in self._unsynced_names:
            if self._random.random() < odds:
                _rename(self._durable_names, gone, new)
        self._unsynced_names.clear()
        self._names = {
            path: node
            for path, node in self._durable_names.items()
            if all(parent in self._durable_names for parent in path.parents)
        }
        self._durable_names = dict(self._names)
        for content in filter(None, self._names.values()):
            for offset, data in content.unsynced:
                size = self._sector_bytes
                for start in range(-(offset % size), len(data), size):
                    if self._random.random() < odds:
                        sector = data[max(0, start) : start + size]
                        _overwrite(content.durable, offset + max(0, start), sector)
            content.unsynced.clear()
            content.cached = content.durable.copy()

    def contents(self) -> dict[Path, bytes]:
        """Every file, as a reader would see it."""
        return {path: bytes(node.cached) for path, node in self._names.items() if node}

    def _check_alive(self, life: int | None = None) -> None:
        if self.has_crashed or life not in (None, self._life):
            raise Crash

    def _operate(self, name: str, path: Path) -> None:
        self._check_alive()
        fault = self.faults.pop(self.operations, None) or self.on_operation(name, path)
        self.operations += 1
        if fault == "error":
            raise _error(errno.EIO, path)
        if fault == "crash":
            self.crash()
            raise Crash

    def _check_room(self, growth: int, path: Path) -> None:
        if self.capacity_bytes is not None and growth > 0:
            used = sum(len(node.cached) for node in self._names.values() if node)
            if used + growth > self.capacity_bytes:
                raise _error(errno.ENOSPC, path)

    def _find(self, path: Path) -> _Node:
        self._check_alive()
        if path not in self._names:
            raise _error(errno.ENOENT, path)
        return self._names[path]

    def _change_names(self, name: str, path: Path, gone: list[Path], new: _Names) -> None:
        self._find(parent := path.parent)
        self._operate(name, path)
        _rename(self._names, gone, new)
        self._unsynced_names.append((parent, gone, new))

    def open(self, path: Path, mode: Mode) -> "FakeFile":
        if mode == "create":
            self._change_names("create", path, [], {path: _Content()})
        if (content := self._find(path)) is None:
            raise _error(errno.EISDIR, path)
        return FakeFile(self, path, content)

    def exists(self, path: Path) -> bool:
        self._check_alive()
        return path in self._names

    def names(self, directory: Path) -> list[str]:
        if self._find(directory) is not None:
            raise _error(errno.ENOTDIR, directory)
        parts = directory.parts
        return sorted(it.name for it in self._names if it.parts[:-1] == parts)

    def make_directory(self, path: Path) -> None:
        if self.exists(path):
            raise _error(errno.EEXIST, path)
        self._change_names("make_directory", path, [], {path: None})

    def rename(self, source: Path, target: Path) -> None:
        moved = {source: self._find(source)}
        if moved[source] is None:
            moved |= {path: node for path, node in self._names.items() if source in path.parents}
        new = {
            target if path == source else target / path.relative_to(source): node
            for path, node in moved.items()
        }
        self._change_names("rename", target, list(moved), new)

    def remove(self, path: Path) -> None:
        self._find(path)
        self._change_names("remove", path, [path], {})

    def sync_directory(self, path: Path) -> None:
        self._operate("sync_directory", path)
        if not self.skips_syncs:
            for directory, gone, new in self._unsynced_names:
                if directory == path:
                    _rename(self._durable_names, gone, new)
            self._unsynced_names = [it for it in self._unsynced_names if it[0] != path]

    def lock(self, path: Path) -> Callable[[], None]:
        self._check_alive()
        if path in self._locks:
            raise _error(errno.EAGAIN, path)
        self._locks.add(path)
        life = self._life
        return lambda: self._locks.discard(path) if life == self._life else None

    def random_bytes(self, count: int) -> bytes:
        return self._random.randbytes(count)

    def seconds(self) -> float:
        return self.clock()


def _rename(names: _Names, gone: list[Path], new: _Names) -> None:
    for path in gone:
        names.pop(path, None)
    names.update(new)


class FakeFile:
    def __init__(self, disk: FakeDisk, path: Path, content: _Content) -> None:
        self._disk = disk
        self._life = disk._life
        self._path = path
        self._content = content

    def read(self, offset: int, size: int) -> bytes:
        self._disk._check_alive(self._life)
        return bytes(self._content.cached[offset : offset + size])

    def size(self) -> int:
        self._disk._check_alive(self._life)
        return len(self._content.cached)

    def write(self, offset: int, data: bytes) -> None:
        disk, content = self._disk, self._content
        disk._check_room(offset + len(data) - self.size(), self._path)
        disk._operate("write", self._path)
        _overwrite(content.cached, offset, data)
        content.unsynced.append((offset, data))
        disk._operate("sync", self._path)
        if disk.skips_syncs:
            return
        content.unsynced.pop()
        _overwrite(content.durable, offset, data)
        # What an older write had for these bytes can no longer reach the disk.
        stop = offset + len(data)
        content.unsynced = [
            (start, part)
            for at, old in content.unsynced
            for start, part in (
                (at, old[: max(0, offset - at)]),
                (max(at, stop), old[max(0, stop - at) :]),
            )
            if part
        ]

    def resize(self, size: int) -> None:
        self._disk._check_room(size - self.size(), self._path)
        self._disk._operate("resize", self._path)
        for content in self._content.cached, self._content.durable:
            content[size:] = b""
            _overwrite(content, size, b"")

    def close(self) -> None:
        pass
