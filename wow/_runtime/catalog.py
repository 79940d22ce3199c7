"""The store's settings and its programs. A store knows a program only by its number."""

from typing import Any, Final

import attrs
import msgspec

from .._errors import DefinitionError, StoreError
from .._model.program import Aggregate, AnyProgram
from .._stores.protocol import RowWrite
from .committer import Committer
from .layout import encode
from .storage import Storage

FORMAT: Final = 1  # of all rows, records and receipts that the runtime writes
SETTINGS: Final = "settings"
PROGRAMS: Final = "programs"


class Settings(msgspec.Struct, frozen=True):
    format: int
    partitions: int


class Listing(msgspec.Struct, frozen=True):
    number: int
    kind: str
    shapes: dict[str, Any] = {}


@attrs.define
class Catalog:
    _committer: Committer
    programs: dict[str, Listing]

    @classmethod
    async def open(cls, storage: Storage, committer: Committer, partitions: int) -> "Catalog":
        stored = await storage.get(SETTINGS, b"store")
        if stored is None:
            await committer.write([(SETTINGS, b"store", encode(Settings(FORMAT, partitions)))])
        else:
            _check_settings(msgspec.json.decode(stored), partitions)
        programs = {
            name.decode(): msgspec.json.decode(value, type=Listing)
            async for page in storage.pages(PROGRAMS)
            for name, value in page
        }
        return cls(committer, programs)

    async def register(self, program: AnyProgram) -> Listing:
        """Only one call may run at a time."""
        kind = "aggregate" if isinstance(program, Aggregate) else "entity"
        listing = self.programs.get(program.name)
        if listing is None:
            number = max((other.number for other in self.programs.values()), default=0) + 1
            listing = Listing(number, kind)
            rows: list[RowWrite] = [(PROGRAMS, program.name.encode(), encode(listing))]
            await self._committer.write(rows)
            self.programs[program.name] = listing
        elif listing.kind != kind:
            raise DefinitionError(
                f"program {program.name!r} is stored as an {listing.kind}, and cannot become an "
                f"{kind}. Give the new program a name of its own."
            )
        return listing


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
