"""The programs that a store holds, under their present names and their old ones."""

from collections.abc import Mapping
from typing import Any

import attrs
import msgspec

from .._model.ledger import Ledger
from .._stores.protocol import Store
from .layout import PROGRAMS, RENAMED, Listing, row_pages


@attrs.define
class Names:
    programs: dict[str, Listing] = attrs.Factory(dict)
    renamed: dict[str, str] = attrs.Factory(dict)  # each old name, and the name that it has now
    retired: Mapping[str, str] = attrs.Factory(dict)  # the option, also for names that held nothing

    def current(self, name: str) -> str:
        name = self.renamed.get(name, name)
        return self.retired.get(name, name)

    def all_of(self, name: str) -> set[str]:
        return {it for it in (name, *self.renamed, *self.retired) if self.current(it) == name}

    def with_current_receivers(self, ledger: Ledger) -> Ledger:
        if self.renamed or self.retired:
            for key, entry in ledger.work.items():
                if entry.receiver is not None:
                    name, id = entry.receiver
                    ledger = ledger.amend(key, receiver=(self.current(name), id))
        return ledger


def read_names(store: Store) -> Names:
    """Blocks."""

    def read(space: str, kind: type) -> dict[str, Any]:
        rows = [row for page in row_pages(store, space) for row in page]
        return {name.decode(): msgspec.json.decode(value, type=kind) for name, value in rows}

    return Names(read(PROGRAMS, Listing), read(RENAMED, str))
