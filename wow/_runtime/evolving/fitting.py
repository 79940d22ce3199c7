"""Whether what is stored still fits a program: the check that `deploy` makes.

A deploy that changes no shape, or only adds, reads nothing. Otherwise every stored value that the
change could touch is migrated and loaded, once, so that the answer is exact.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from ..._codec import Codec
from ..._codec.drift import Drift
from ..._errors import DefinitionError, InvalidValueError
from ..._model.program import Aggregate, AnyProgram
from ..._stores.protocol import Store
from ..layout import Listing
from ..names import Names
from . import stored
from .stored import Stored

_ADVICE = (
    "Restore the type, or add a Migration: rename_type, rename_field, add_field, remove_field or a "
    "function"
)


class Fitting:
    def __init__(self, program: AnyProgram, operations: Iterable[type]) -> None:
        self._program = program
        self.kind = "aggregate" if isinstance(program, Aggregate) else "entity"
        self._codecs: dict[str, Codec[Any]] = {
            "messages": program.messages,
            "reports": program.reports,
            "operations": program.operation_codec(*operations, type(None)),
            **{f"topic {name}": codec for name, (_, codec) in program.topics.items()},
        }
        if isinstance(program, Aggregate):
            self._codecs["events"] = program.events
        else:
            self._codecs |= {"state": program.states, "flags": program.flags}
        # As they will be read back, so that they compare equal to stored ones.
        self.shapes: dict[str, Any] = msgspec.json.decode(
            msgspec.json.encode({role: codec.shapes for role, codec in self._codecs.items()})
        )

    def misfits(self, store: Store, names: Names) -> Iterator[list[tuple[str, str]]]:
        """Blocks, and yields the (id, problem) of each value that does not fit, page by page."""
        listing = names.programs[self._program.name]
        drifts = self._drifts(listing)
        for page in self._pages(store, listing, names, set(drifts)):
            problems = [
                (it.id, self._problem(it, listing, drifts)) for it in page if it.role in drifts
            ]
            yield [(id, problem) for id, problem in problems if problem]

    def may_misfit(self, listing: Listing) -> bool:
        return listing.schema != self._program.schema or listing.shapes != self.shapes

    def check_listing(self, listing: Listing) -> None:
        if listing.kind != self.kind:
            raise DefinitionError(
                f"program {self._program.name!r} is stored as an {listing.kind}, and cannot become "
                f"an {self.kind}. Give the new program a name of its own."
            )
        if listing.schema > self._program.schema:
            raise DefinitionError(
                f"program {self._program.name!r} has {self._program.schema} migrations, but has "
                f"been deployed with {listing.schema}, so this is older code. Nothing was changed. "
                "Deploy the newer code. Migrations are never removed."
            )

    def _drifts(self, listing: Listing) -> dict[str, Drift]:
        """For each role whose values have to be read."""
        added = self._program.migrations[listing.schema :]
        # A value with no annotation may hold any class of the program.
        old_classes = {
            name: it for shapes in listing.shapes.values() for name, it in shapes.items()
        }
        new_classes = {name: it for shapes in self.shapes.values() for name, it in shapes.items()}
        drifts = {}
        for role, new in self.shapes.items():
            old = listing.shapes.get(role, new)
            if new["$root"] == "object":
                old, new = old_classes | old, new_classes | new
            drift = Drift(old, new, added)
            if role not in listing.shapes or not drift.is_harmless:
                drifts[role] = drift
        return drifts

    def _pages(
        self, store: Store, listing: Listing, names: Names, roles: set[str]
    ) -> Iterator[list[Stored]]:
        logs = {"events": listing.number} | {f"topic {it}": n for it, n in listing.topics.items()}
        for role, log in logs.items():
            if role in roles:
                yield from stored.in_log(store, log, role)
        if roles & {"state", "reports", "operations", "messages", "flags"}:
            yield from stored.in_heads(store, listing.number)
        if roles & {"messages", "flags"}:
            for sender in names.programs.values():
                yield from stored.on_their_way(
                    store, sender.number, names.all_of(self._program.name)
                )

    def _problem(self, value: Stored, listing: Listing, drifts: Mapping[str, Drift]) -> str | None:
        codec = self._codecs[value.role]
        try:
            plain = codec.upgrade(value.plain, value.schema)
            if value.role == "operations" and self._awaits_a_runner(plain, listing):
                return None
            codec.load(plain, self._program.schema)
        except InvalidValueError as error:
            return f"in its {value.role}, {error}. {_ADVICE}"
        harm = drifts[value.role].harm(plain)
        return harm and f"in its {value.role}, {harm}"

    def _awaits_a_runner(self, operation: Any, listing: Listing) -> bool:
        """An operation may be left with no runner, unless a new runner suggests a rename."""
        before, now = listing.shapes.get("operations", {}), self.shapes["operations"]
        name = operation.get("$type") if isinstance(operation, dict) else None
        return name not in now and (name not in before or now.keys() <= before.keys())
