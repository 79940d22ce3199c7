"""The step: (standing, message, context) -> (next standing, what to store).

A step touches nothing but its `Step`. It raises `Rejected`, `NotFound` or `AlreadyExists` to refuse
its message, `InvalidValueError` for a value that cannot be stored, and `DefectError` for whatever
else the program raises. The runtime and the test kit both run this code.
"""

import inspect
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import Any, Self, cast

from .._errors import DefectError, InvalidValueError, Rejected
from .._limits import MAX_CHANGE_BYTES, too_large
from . import derived
from .context import Context
from .faults import already_exists, call, defect, invalid, not_found
from .ledger import Ledger, Standing
from .program import Aggregate, AnyProgram, Entity
from .reconcile import BrokenRule, reconcile
from .records import seal


class Step:
    """What is made of a standing. It begins as no change, and can take several messages in a row.

    A message that raises leaves it as it was. Once one has changed the ledger or has published,
    it must take no more, since it keeps only the last index values and topic records.
    """

    __slots__ = (
        "events",
        "index_values",
        "ledger",
        "published",
        "receipt",
        "records",
        "size",
        "state",
        "state_json",
        "version",
    )

    def __init__(self, before: Standing) -> None:
        self.version, self.state, self.ledger = before.version, before.state, before.ledger
        self.events: tuple[Any, ...] = ()  # of the last message, as a replay will give them
        self.records: list[bytes] = []  # of all the messages, as they are stored
        self.size = 0  # of those
        self.state_json: bytes | None = None  # an entity's new state
        self.receipt: tuple[bytes, bytes] | None = None  # (request, body) of a message once held
        self.index_values: Mapping[str, bytes] | None = None  # the JSON of those that have changed
        self.published: Sequence[tuple[str, bytes]] = ()  # topic, record

    @property
    def after(self) -> Standing:
        return Standing(self.version, self.state, self.ledger)

    def take(self, program: AnyProgram, message: Any, ctx: Context, creating: bool = False) -> Self:
        """Take a caller's message, or another id's."""
        if isinstance(program, Aggregate):
            if program.creates:
                self._check_existence(program, ctx, type(message) in program.creates)
            decide = program.decide
            try:
                events = decide(self.state, message, ctx)
            except Exception as error:
                raise _refusal_or_defect(program, ctx, "decide", error)  # noqa: B904
            return self._append(program, events, ctx)

        self._check_existence(program, ctx, creating)
        try:
            state = (
                program.init(message, ctx) if creating else program.update(self.state, message, ctx)
            )
        except Exception as error:
            raise _refusal_or_defect(program, ctx, "init" if creating else "update", error)  # noqa: B904
        return self._become(program, state, ctx)

    async def take_async(self, program: AnyProgram, command: Any, ctx: Context) -> Self:
        """`take`, for an aggregate whose `decide` is async."""
        assert isinstance(program, Aggregate)
        if program.creates:
            self._check_existence(program, ctx, type(command) in program.creates)
        try:
            events = await cast(Awaitable[object], program.decide(self.state, command, ctx))
        except Exception as error:
            raise _refusal_or_defect(program, ctx, "decide", error)  # noqa: B904
        return self._append(program, events, ctx)

    def _check_existence(self, program: AnyProgram, ctx: Context, creating: bool) -> None:
        if creating and self.version:
            raise already_exists(program, ctx.id)
        if not creating and not self.version:
            raise not_found(program, ctx.id)

    def _append(self, program: Aggregate[Any, Any, Any], result: Any, ctx: Context) -> Self:
        if type(result) is not list and not isinstance(result, Sequence):
            raise _not_events(program, ctx, result)
        version, ledger = self.version, self.ledger
        events, records, size = [], [], 0
        try:
            for event in result:
                plain, event = program.events.prepare(event)
                version += 1
                try:
                    record = seal(ctx, version, program.schema, plain)
                except UnicodeEncodeError:
                    program.events.check(event)  # which says where the lone surrogate is
                    raise
                events.append(event)
                records.append(record)
                size += len(record)
                if size > MAX_CHANGE_BYTES:
                    raise too_large()
        except InvalidValueError as error:
            raise invalid(program, ctx.id, error) from None
        state = fold(program, ctx.id, self.state, events)
        if events and (program.has_consequences or ledger.work or ledger.indexed):
            self._follow(program, version, state, size, ctx)
        self.version, self.state, self.events = version, state, tuple(events)
        self.records += records
        self.size += size
        return self

    def _become(self, program: Entity[Any, Any, Any], state: Any, ctx: Context) -> Self:
        try:
            state_json, state = program.states.check(state)
        except InvalidValueError as error:
            raise invalid(program, ctx.id, error) from None
        self._follow(program, self.version + 1, state, len(state_json), ctx)
        self.version, self.state, self.state_json = self.version + 1, state, state_json
        return self

    def _follow(
        self, program: AnyProgram, version: int, state: Any, size: int, ctx: Context
    ) -> None:
        """Add all that follows from the state that it is about to have."""
        ledger, index_values, published = self.ledger, None, self.published
        if program.work or ledger.work:
            wanted = call(program, ctx.id, "work", program.work, state) if program.work else {}
            try:
                ledger = reconcile(program, ledger, wanted, ctx, version)
            except InvalidValueError as error:
                raise invalid(program, ctx.id, error) from None
            except BrokenRule as error:
                raise DefectError(f"{program.at(ctx.id)}: {error}. Nothing was stored.") from None
            for entry in ledger.work.values():
                size += len(entry.value) + len(entry.unknown)
        if program.indexes or ledger.indexed:
            ledger, index_values = derived.index(program, ctx.id, state, ledger)
        if program.topics:
            published = derived.publish(program, self.after, Standing(version, state, ledger), ctx)
            size += sum(len(record) for _, record in published)
        if size > MAX_CHANGE_BYTES:
            raise invalid(program, ctx.id, too_large())
        self.ledger, self.index_values, self.published = ledger, index_values, published


def unborn(program: AnyProgram, life: str) -> Standing:
    return Standing(0, program.initial if isinstance(program, Aggregate) else None, Ledger(life))


def react(program: AnyProgram, before: Standing, key: str, report: Any, ctx: Context) -> Step:
    """Step on what the work under `key` reports, which finishes that work."""
    if program.react is None:
        raise DefectError(f"{program.at(ctx.id)}: work {key!r} reported, but there is no react.")
    step = Step(before)
    step.ledger = before.ledger.amend(key, status="finished")
    result = call(program, ctx.id, "react", program.react, before.state, report, ctx)
    if isinstance(program, Aggregate):
        return step._append(program, result, ctx)
    return step._become(program, result, ctx)


def reindex(program: AnyProgram, before: Standing, ctx: Context) -> Step:
    """Bring the index values up to date with the code, and change nothing else."""
    step = Step(before)
    if before.version:
        step.ledger, step.index_values = derived.index(program, ctx.id, before.state, before.ledger)
    return step


def erase(program: AnyProgram, before: Standing, life: str) -> Step:
    step = Step(unborn(program, life))
    # The count goes on, so that a late report from the old life matches no work of the new one.
    step.ledger = Ledger(life, incarnations=before.ledger.incarnations)
    return step


def fold(program: Aggregate[Any, Any, Any], id: str, state: Any, events: Iterable[Any]) -> Any:
    evolve = program.evolve
    try:
        for event in events:
            state = evolve(state, event)
            if state is None and not program.state_may_be_none:
                raise TypeError(f"it returned None for {type(event).__name__}")
    except Exception as error:
        raise defect(program, id, "evolve", error) from error
    return state


def _refusal_or_defect(program: AnyProgram, ctx: Context, role: str, error: Exception) -> Exception:
    # A nursery inside an async decide wraps a rejection in a group.
    sole: BaseException = error
    while isinstance(sole, ExceptionGroup) and len(sole.exceptions) == 1:
        sole = sole.exceptions[0]
    return sole if isinstance(sole, Rejected) else defect(program, ctx.id, role, error)


def _not_events(program: AnyProgram, ctx: Context, result: object) -> DefectError:
    advice = "Return [] for none."
    if inspect.iscoroutine(result):
        result.close()
        advice = "Define it with async def if it awaits."
    return DefectError(
        f"{program.at(ctx.id)}: the program must return a list of events, got "
        f"{type(result).__name__}. Nothing was stored. {advice}"
    )
