"""The work that a state can hold. What it reports goes to `react`, which callers cannot reach."""

from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from .._errors import Rejected

if TYPE_CHECKING:
    from .program import Aggregate, Entity

M = TypeVar("M")


class Work:
    """Something that goes on for as long as ``work(state)`` returns an equal value by its key."""

    __slots__ = ()


@attrs.frozen
class Timer(Work):
    """Reports ``message`` once, at the time ``at``, which must have a time zone."""

    at: datetime
    message: object

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.at, datetime):
            raise TypeError(f"a Timer is set to a datetime, got {type(self.at).__name__}")
        if self.at.utcoffset() is None:
            raise ValueError("a Timer cannot be set to a naive datetime; derive it from ctx.now")


@attrs.frozen
class Run(Work):
    """An operation that runs again after a failure or a crash, with the same idempotency key.

    A state must hold it until it has reported, unless it is ``droppable``: then dropping or
    changing it cancels the runner.
    """

    operation: object
    droppable: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen
class RunOnce(Work):
    """An operation that never runs twice; ``unknown`` is reported if its outcome was lost."""

    operation: object
    unknown: object = attrs.field(kw_only=True)


@attrs.frozen
class Delivery(Work):
    """What `Send` and `Create` have in common."""

    program: "Aggregate[Any, Any, Any] | Entity[Any, Any, Any]"
    id: str
    message: object
    accepted: object = attrs.field(kw_only=True, eq=False)
    rejected: Callable[[Rejected], object] = attrs.field(kw_only=True, eq=False)


class Send(Delivery):
    """A message to another aggregate or entity, applied there exactly once.

    It is stored and compared by program name, id and message. ``accepted`` and ``rejected`` are
    taken from the current ``work(state)``. `NotFound` and `AlreadyExists` arrive as `Rejected`,
    with the reasons ``"not found"`` and ``"already exists"``.
    """

    __slots__ = ()

    if TYPE_CHECKING:

        def __init__(
            self,
            program: "Aggregate[Any, M, Any] | Entity[Any, Any, M]",
            id: str,
            message: M,
            *,
            accepted: object,
            rejected: Callable[[Rejected], object],
        ) -> None: ...


class Create(Delivery):
    """The twin of `Send` that creates an entity. Its message goes to ``init``."""

    __slots__ = ()

    if TYPE_CHECKING:

        def __init__(
            self,
            program: "Entity[Any, M, Any]",
            id: str,
            message: M,
            *,
            accepted: object,
            rejected: Callable[[Rejected], object],
        ) -> None: ...
