"""The store's settings and its programs.

A store knows a program only by its number, so renaming one moves a single row.
"""

from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from .._errors import DefinitionError, StoreError
from .._model.program import AnyProgram
from .._stores.protocol import RowWrite
from .cluster.solo import Mutex
from .committer import Committer
from .evolving.fitting import Fitting
from .layout import PROGRAMS, RENAMED, SETTINGS, Listing, Settings, encode
from .names import Names, read_names
from .storage import Storage

FORMAT: Final = 1  # of all rows, records and receipts that the runtime writes


class Catalog:
    def __init__(
        self, storage: Storage, committer: Committer, lock: Mutex, partitions: int
    ) -> None:
        self._storage = storage
        self._committer = committer
        self._lock = lock
        self._settings = Settings(FORMAT, partitions, revision=-1)
        self.names = Names()

    async def open(self, renames: Mapping[str, str]) -> None:
        self.names.retired = renames
        async with self._lock:
            await self.refresh()
            if self.revision < 0:
                await self._save()
            await self._rename(renames)

    @property
    def revision(self) -> int:
        return self._settings.revision

    async def refresh(self) -> None:
        """Read what other nodes have changed."""
        stored = await self._storage.get(SETTINGS, b"store")
        if stored is None:
            return
        _check_settings(msgspec.json.decode(stored), self._settings.partitions)
        settings = msgspec.json.decode(stored, type=Settings)
        if settings.revision > self.revision:
            names = await self._storage.read(read_names, self._storage.store)
            if settings.revision > self.revision:
                self._settings = settings
                self.names.programs, self.names.renamed = names.programs, names.renamed

    def current_name(self, name: str) -> str:
        return self.names.current(name)

    async def register(self, program: AnyProgram, operations: Iterable[type] = ()) -> Listing:
        """Check a program against what is stored under its name, and then record it."""
        name = program.name
        fitting = Fitting(program, operations)
        async with self._lock:
            await self.refresh()
            if self.current_name(name) != name:
                raise DefinitionError(
                    f"program {name!r} has been renamed. Deploy it as {self.current_name(name)!r}."
                )
            numbers = count(self._settings.next_log)
            stored = self.names.programs.get(name)
            if stored is not None:
                await self._check_fit(program, fitting, stored)
            listing = stored or Listing(
                next(numbers), fitting.kind, next(numbers), index_code=program.index_code
            )
            new_topics = {it: next(numbers) for it in program.topics if it not in listing.topics}
            listing = replace(
                listing,
                topics=listing.topics | new_topics,
                index_code=program.index_code if program.index_code == listing.index_code else None,
                schema=program.schema,
                shapes=fitting.shapes,
                index_target=program.index_code,
            )
            if listing != stored:
                settings = replace(self._settings, next_log=next(numbers))
                await self._save(settings=settings, programs={name: listing})
            return listing

    async def note_indexed(self, program: AnyProgram) -> None:
        async with self._lock:
            await self.refresh()
            stored = self.names.programs.get(program.name)
            if stored is not None and stored.index_target == program.index_code:
                indexed = replace(stored, index_code=program.index_code)
                await self._save(programs={program.name: indexed})

    async def _check_fit(self, program: AnyProgram, fitting: Fitting, stored: Listing) -> None:
        fitting.check_listing(stored)
        if not fitting.may_misfit(stored):
            return
        async for page in self._storage.walk(fitting.misfits(self._storage.store, self.names)):
            for id, problem in page:
                raise DefinitionError(
                    f"{program.at(id)} does not fit this program: {problem}. Nothing was changed."
                )

    async def _rename(self, renames: Mapping[str, str]) -> None:
        programs: dict[str, Listing | None] = {}
        for old, new in renames.items():
            if old not in self.names.programs:
                continue
            programs[old] = None
            rival = programs.get(new) or self.names.programs.get(new)
            if rival is None or not await self._holds_data(rival):
                programs[new] = self.names.programs[old]
            elif await self._holds_data(self.names.programs[old]):
                raise DefinitionError(
                    f"renames: {old!r} cannot become {new!r}, because data is stored under both. "
                    "Nothing was changed. Choose a name that holds nothing."
                )
        if programs:
            moved = {old: new for old, new in renames.items() if old in programs}
            renamed = {old: moved.get(new, new) for old, new in self.names.renamed.items()} | moved
            await self._save(
                programs=programs,
                renamed={
                    old: None if old in moved.values() else new for old, new in renamed.items()
                },
            )

    async def _holds_data(self, listing: Listing) -> bool:
        storage = self._storage
        spaces = await storage.read(storage.store.spaces)
        return any(space.startswith(f"{listing.number}/") for space in spaces) or bool(
            await storage.read(storage.store.stream_ids, listing.number, "", 1)
        )

    async def _save(
        self,
        *,
        settings: Settings | None = None,
        programs: Mapping[str, Listing | None] | None = None,
        renamed: Mapping[str, str | None] | None = None,
    ) -> None:
        """Write these in one commit, and then to memory. None removes a name."""
        tables: list[tuple[str, dict[str, Any], Mapping[str, object]]] = [
            (PROGRAMS, self.names.programs, programs or {}),
            (RENAMED, self.names.renamed, renamed or {}),
        ]
        settings = replace(settings or self._settings, revision=self.revision + 1)
        rows: list[RowWrite] = [(SETTINGS, b"store", encode(settings))]
        for space, _, changes in tables:
            rows += [
                (space, k.encode(), None if v is None else encode(v)) for k, v in changes.items()
            ]
        await self._committer.write(rows, self._lock.lease)
        self._settings = settings
        for _, table, changes in tables:
            table.update(changes)
            for name in [name for name, value in changes.items() if value is None]:
                del table[name]


def _check_settings(stored: dict[str, int], partitions: int) -> None:
    if stored["format"] > FORMAT:
        raise StoreError(
            f"The store's records are of format {stored['format']}, and this wow reads up to "
            f"{FORMAT}. Upgrade wow."
        )
    if stored["partitions"] != partitions:
        raise StoreError(
            f"The store was created with partitions={stored['partitions']}, and cannot be opened "
            f"with partitions={partitions}, which would reorder its log. Pass the first number."
        )
