"""The step: (standing, message, context) -> (next standing, what to store).

A step is pure. It raises `Rejected`, `NotFound` or `AlreadyExists` to refuse its message,
`InvalidValueError` for a value that cannot be stored, and `DefectError` for whatever else the
program raises. The runtime and the test kit both run these functions.
"""

import inspect
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import Any, cast

import msgspec

from .._errors import DefectError, InvalidValueError, Rejected
from .._limits import MAX_CHANGE_BYTES, too_large
from . import derived
from .context import Context
from .faults import already_exists, call, defect, invalid, not_found
from .ledger import Ledger, Standing
from .program import Aggregate, AnyProgram, Entity
from .reconcile import BrokenRule, reconcile
from .records import seal


class Step(msgspec.Struct, gc=False):
    after: Standing
    events: tuple[Any, ...] = ()  # as a replay will give them
    records: list[bytes] = []  # as they are stored
    size: int = 0  # of those
    state_json: bytes | None = None  # an entity's new state
    receipt: tuple[bytes, bytes] | None = None  # (request, body) for a message that was held
    index_values: Mapping[str, bytes] | None = None  # the JSON of those that have changed
    published: Sequence[tuple[str, bytes]] = ()  # topic, record


def unborn(program: AnyProgram, life: str) -> Standing:
    return Standing(0, program.initial if isinstance(program, Aggregate) else None, Ledger(life))


def take(
    program: AnyProgram, before: Standing, message: Any, ctx: Context, creating: bool = False
) -> Step:
    """Step on a caller's message, or another id's."""
    if isinstance(program, Aggregate):
        if program.creates:
            _check_existence(program, before, ctx, type(message) in program.creates)
        try:
            events = program.decide(before.state, message, ctx)
        except Exception as error:
            raise _refusal_or_defect(program, ctx, "decide", error)  # noqa: B904
        return _append(program, before, events, ctx)

    _check_existence(program, before, ctx, creating)
    try:
        state = (
            program.init(message, ctx) if creating else program.update(before.state, message, ctx)
        )
    except Exception as error:
        raise _refusal_or_defect(program, ctx, "init" if creating else "update", error)  # noqa: B904
    return _become(program, before, state, ctx)


async def take_async(program: AnyProgram, before: Standing, command: Any, ctx: Context) -> Step:
    """`take`, for an aggregate whose `decide` is async."""
    assert isinstance(program, Aggregate)
    if program.creates:
        _check_existence(program, before, ctx, type(command) in program.creates)
    try:
        events = await cast(Awaitable[object], program.decide(before.state, command, ctx))
    except Exception as error:
        raise _refusal_or_defect(program, ctx, "decide", error)  # noqa: B904
    return _append(program, before, events, ctx)


def react(program: AnyProgram, before: Standing, key: str, report: Any, ctx: Context) -> Step:
    """Step on what the work under `key` reports, which finishes that work."""
    before = Standing(before.version, before.state, before.ledger.amend(key, status="finished"))
    if program.react is None:
        raise DefectError(f"{program.at(ctx.id)}: work {key!r} reported, but there is no react.")
    result = call(program, ctx.id, "react", program.react, before.state, report, ctx)
    if isinstance(program, Aggregate):
        return _append(program, before, result, ctx)
    return _become(program, before, result, ctx)


def reindex(program: AnyProgram, before: Standing, ctx: Context) -> Step:
    """Bring the index values up to date with the code, and change nothing else."""
    if not before.version:
        return Step(before)
    ledger, values = derived.index(program, ctx.id, before.state, before.ledger)
    return Step(Standing(before.version, before.state, ledger), index_values=values)


def erase(program: AnyProgram, before: Standing, life: str) -> Step:
    # The count goes on, so that a late report from the old life matches no work of the new one.
    ledger = Ledger(life, incarnations=before.ledger.incarnations)
    return Step(Standing(0, unborn(program, life).state, ledger))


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


def _check_existence(program: AnyProgram, before: Standing, ctx: Context, creating: bool) -> None:
    if creating and before.version:
        raise already_exists(program, ctx.id)
    if not creating and not before.version:
        raise not_found(program, ctx.id)


def _append(program: Aggregate[Any, Any, Any], before: Standing, result: Any, ctx: Context) -> Step:
    if type(result) is not list and not isinstance(result, Sequence):
        raise _not_events(program, ctx, result)
    if not result:
        return Step(before)
    version, ledger = before.version, before.ledger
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
    state = fold(program, ctx.id, before.state, events)
    step = Step(Standing(version, state, ledger), tuple(events), records, size)
    if program.has_consequences or ledger.work or ledger.indexed:
        return _follow(program, before, step, ctx)
    return step


def _not_events(program: AnyProgram, ctx: Context, result: object) -> DefectError:
    advice = "Return [] for none."
    if inspect.iscoroutine(result):
        result.close()
        advice = "Define it with async def if it awaits."
    return DefectError(
        f"{program.at(ctx.id)}: the program must return a list of events, got "
        f"{type(result).__name__}. Nothing was stored. {advice}"
    )


def _become(program: Entity[Any, Any, Any], before: Standing, state: Any, ctx: Context) -> Step:
    try:
        state_json, state = program.states.check(state)
    except InvalidValueError as error:
        raise invalid(program, ctx.id, error) from None
    after = Standing(before.version + 1, state, before.ledger)
    return _follow(program, before, Step(after, state_json=state_json), ctx)


def _follow(program: AnyProgram, before: Standing, step: Step, ctx: Context) -> Step:
    """Add to a step all that follows from its new state."""
    version, state, ledger = step.after.version, step.after.state, step.after.ledger
    size = step.size + len(step.state_json or b"")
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
        ledger, step.index_values = derived.index(program, ctx.id, state, ledger)
    step.after = Standing(version, state, ledger)
    if program.topics:
        step.published = derived.publish(program, before, step.after, ctx)
        size += sum(len(record) for _, record in step.published)
    if size > MAX_CHANGE_BYTES:
        raise invalid(program, ctx.id, too_large())
    return step
