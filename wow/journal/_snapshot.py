"""The files of a journal at one moment, to be checked or copied while appends go on."""

from contextlib import closing
from pathlib import Path

from .._errors import StoreError
from ._directory import SLICE_BYTES, Directory, explaining, write_file
from ._recovery import read_synced


class Snapshot:
    """It is good until the journal is resumed. Its methods block, and may run on any thread.

    Attributes:
        files: Each segment's path, and how many of its first bytes count. Copy the rest as zeros.
        control: The content of the control file that goes with them.
    """

    def __init__(self, directory: Directory, summary: bytes) -> None:
        self._disk = directory.disk
        self._path = directory.path
        self._ends = {segment: segment.end for segment in directory.segments}
        self.files = [(segment.path, end) for segment, end in self._ends.items()]
        self.control = directory.control.encode(directory.segments, summary)

    def verify(self) -> None:
        """Check every record, live or not, and raise `CorruptStoreError` at the first damage."""
        with explaining(self._path):
            for segment, end in self._ends.items():
                with closing(self._disk.open(segment.path, "read")) as file:
                    for _ in read_synced(segment, file, end, bodies=True):
                        pass

    def copy(self, destination: Path) -> None:
        """Write a journal to a new directory, which has its name only once it is checked whole."""
        disk = self._disk
        if disk.exists(destination):
            raise StoreError(f"{destination} already exists. Choose a new name for the backup.")
        if self._path.resolve() in destination.resolve().parents:
            raise StoreError(f"{destination} is inside the journal. Choose a place outside it.")
        partial = destination.with_name(f"{destination.name}.{disk.random_bytes(4).hex()}.partial")
        with explaining(destination):
            disk.make_directory(partial)
            try:
                self._copy_files(partial)
                disk.rename(partial, destination)
            except Exception:
                for name in disk.names(partial):
                    disk.remove(partial / name)
                disk.remove(partial)
                raise
            disk.sync_directory(destination.parent)

    def _copy_files(self, directory: Path) -> None:
        for segment, end in self._ends.items():
            with (
                closing(self._disk.open(segment.path, "read")) as source,
                closing(self._disk.open(directory / segment.path.name, "create")) as target,
            ):
                for offset in range(0, end, SLICE_BYTES):
                    target.write(offset, source.read(offset, min(SLICE_BYTES, end - offset)))
                target.resize(segment.size)
                for _ in read_synced(segment, target, end, bodies=True):
                    pass
        write_file(self._disk, directory / "control", self.control)
        self._disk.sync_directory(directory)
