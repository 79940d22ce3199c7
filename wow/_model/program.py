"""The two kinds of program. Defining one reads its types from its annotations and checks them."""

import hashlib
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, Generic, TypeAlias, TypeVar, Union, cast

from .._codec import Codec, Migration
from .._errors import DefinitionError, InvalidValueError
from .._limits import encode_name
from . import functions
from .context import Context
from .work import Work

S = TypeVar("S")  # state
C = TypeVar("C")  # what callers send
E = TypeVar("E")  # event
F = TypeVar("F")  # what an entity is created with

Projections: TypeAlias = Mapping[str, Callable[[S], object]]
_NONE: Projections[Any] = MappingProxyType({})


class Program(Generic[S, C]):
    """What aggregates and entities have in common, which is all but what they store."""

    states: Codec[S]
    messages: Codec[C]
    awaits = False
    _message_noun = "message"

    def __init__(
        self,
        name: str,
        *,
        state_type: object,
        message_type: object,
        work: Callable[[S], Mapping[str, Work]] | None,
        react: Callable[[S, Any, Context], object] | None,
        view: Callable[[S], object] | None,
        indexes: Projections[S],
        topics: Projections[S],
        migrations: Sequence[Migration],
    ) -> None:
        encode_name("the name", name)
        self.name = name
        self.work = work
        self.react = react
        self.view = view
        if not isinstance(migrations, Sequence) or not all(
            isinstance(it, Migration) for it in migrations
        ):
            raise DefinitionError("migrations must be a sequence of wow.Migration")
        self.migrations = tuple(migrations)
        self.schema = len(self.migrations)
        self.classes: dict[str, type] = {}
        self._operations: dict[tuple[type, ...], Codec[Any]] = {}

        self.states = self._codec(state_type, "state", immutable=True)
        self.messages = self._codec(message_type, self._message_noun)
        if work is not None:
            functions.check_call(work, "work", "state")
            if react is None:
                raise DefinitionError("work needs a react function, to take what it reports")
        self.reports = self._codec(
            react and functions.annotation(react, "react", "state, report, ctx", "report"), "report"
        )
        self.indexes = _check_projections("indexes", indexes)
        self._topic_functions = _check_projections("topics", topics)
        self.has_consequences = bool(work or indexes or topics)

    def _finish(self, *state_code: object) -> None:
        """Called once all annotated types are known. `state_code` is what a state depends on."""
        self.views = self._result_codec(self.view, "view") if self.view else self.states
        self.topics = {
            name: (function, self._result_codec(function, f"topic {name!r}"))
            for name, function in self._topic_functions.items()
        }
        migrations = [functions.source_and_constants_of(it.rewrite) for it in self.migrations]
        self.state_code = _digest(self.states.shapes, migrations, *state_code)
        self.index_code = ""
        if self.indexes:
            # An index may call a method of the state, so the state's own source counts too.
            self.index_code = _digest(
                self.state_code,
                {name: functions.source_and_constants_of(it) for name, it in self.indexes.items()},
                functions.module_sources(self.states.classes.values()),
            )

    def __repr__(self) -> str:
        return f"<wow.{type(self).__name__} {self.name!r}>"

    def at(self, id: str) -> str:
        """How messages name one of the program's ids."""
        return f"{self.name} {id!r}"

    def operation_codec(self, *kinds: type) -> Codec[Any]:
        """Operations have no annotation to be read from, so their types are learned when met."""
        if kinds not in self._operations:
            self._operations[kinds] = Codec(Union[kinds], migrations=self.migrations)  # noqa: UP007
        return self._operations[kinds]

    def codec_for(self, *, creating: bool) -> Codec[Any]:
        return self.messages

    def can_compare(self, digest: int) -> bool:
        """Whether a receipt's digest is of a message type that is still as it was then."""
        return any(self.codec_for(creating=flag).knows(digest) for flag in (False, True))

    def _result_codec(self, function: Callable[[S], object], role: str) -> Codec[Any]:
        kind = functions.result_annotation(function, role)
        if kind in (object, Any):
            return Codec(object, classes=self.classes, migrations=self.migrations)
        return self._codec(kind, "value")

    def _codec(self, kind: object, noun: str, *, immutable: bool = False) -> Codec[Any]:
        codec: Codec[Any] = Codec(kind, immutable=immutable, migrations=self.migrations, noun=noun)
        for name, cls in codec.classes.items():
            if (other := self.classes.get(name, cls)) is not cls:
                raise DefinitionError(
                    f"two types are named {name}: {other.__module__}.{other.__qualname__} and "
                    f"{cls.__module__}.{cls.__qualname__}. Types are stored by name, so rename one"
                )
        self.classes.update(codec.classes)
        return codec


class Aggregate(Program[S, C], Generic[S, C, E]):
    """An event-sourced program: its events are stored, and its state is their fold.

    Args:
        name: What the program's data is stored under.
        initial: The state before any event.
        decide: Gives the events that a command causes, or raises `Rejected`. It may be async.
            It must have no effects, since its result may be thrown away and asked for again.
        evolve: Gives the state after one event. It must be pure, because it is replayed.
        creates: Command types that need a new id. If given, all others need an existing one.
        work: Gives the timers, operations and sends that a state holds, by key.
        react: Gives the events that follow from what work reports.
        view: What the query server shows of a state.
        indexes: Functions of the state whose values can be queried, by name.
        topics: Functions of the state whose changes can be consumed, by name.
        migrations: Rewrites of stored values, oldest first.
        snapshot_version: Change it when ``evolve`` changes its meaning through another module.

    Raises:
        DefinitionError: An annotation is missing, or a type cannot be stored.
    """

    _message_noun = "command"

    def __init__(
        self,
        name: str,
        *,
        initial: S,
        decide: Callable[[S, C, Context], Sequence[E] | Awaitable[Sequence[E]]],
        evolve: Callable[[S, E], S],
        creates: Sequence[type] = (),
        work: Callable[[S], Mapping[str, Work]] | None = None,
        react: Callable[[S, Any, Context], Sequence[E]] | None = None,
        view: Callable[[S], object] | None = None,
        indexes: Projections[S] = _NONE,
        topics: Projections[S] = _NONE,
        migrations: Sequence[Migration] = (),
        snapshot_version: int | str = 0,
    ) -> None:
        with _defining(name):
            super().__init__(
                name,
                state_type=functions.annotation(evolve, "evolve", "state, event", "state"),
                message_type=functions.annotation(
                    decide, "decide", "state, command, ctx", "command"
                ),
                work=work,
                react=react,
                view=view,
                indexes=indexes,
                topics=topics,
                migrations=migrations,
            )
            self.decide = decide
            self.evolve = evolve
            self.awaits = functions.is_async(decide)
            self.events: Codec[E] = self._codec(
                functions.annotation(evolve, "evolve", "state, event", "event"), "event"
            )
            try:
                initial_json, self.initial = self.states.check(initial)
            except InvalidValueError as error:
                raise DefinitionError(
                    f"initial is not a state: {error}. "
                    "The state's type is that of evolve's first parameter"
                ) from None
            members = self.messages.members
            if not isinstance(creates, Collection) or any(it not in members for it in creates):
                raise DefinitionError(
                    f"creates must be a list of the command types that decide takes, got {creates}"
                )
            self.creates = frozenset(creates)
            try:
                self.state_may_be_none = bool(self.states.encode(cast(S, None)))
            except InvalidValueError:
                self.state_may_be_none = False

            self._finish(
                self.events.shapes, initial_json, functions.source_of(evolve), snapshot_version
            )


class Entity(Program[S, C], Generic[S, F, C]):
    """A state machine: its state is stored, and nothing is replayed.

    Args:
        name: What the program's data is stored under.
        init: Gives the first state, or raises `Rejected`, and then no entity exists.
        update: Gives the state after a caller's message, or raises `Rejected`.
        work: Gives the timers, operations and sends that a state holds, by key.
        react: Gives the state after something that work reports.
        view: What the query server shows of a state.
        indexes: Functions of the state whose values can be queried, by name.
        topics: Functions of the state whose changes can be consumed, by name.
        migrations: Rewrites of stored values, oldest first.

    Raises:
        DefinitionError: An annotation is missing, or a type cannot be stored.
    """

    def __init__(
        self,
        name: str,
        *,
        init: Callable[[F, Context], S],
        update: Callable[[S, C, Context], S],
        work: Callable[[S], Mapping[str, Work]] | None = None,
        react: Callable[[S, Any, Context], S] | None = None,
        view: Callable[[S], object] | None = None,
        indexes: Projections[S] = _NONE,
        topics: Projections[S] = _NONE,
        migrations: Sequence[Migration] = (),
    ) -> None:
        with _defining(name):
            form = "state, message, ctx"
            super().__init__(
                name,
                state_type=functions.annotation(update, "update", form, "state"),
                message_type=functions.annotation(update, "update", form, "message"),
                work=work,
                react=react,
                view=view,
                indexes=indexes,
                topics=topics,
                migrations=migrations,
            )
            self.init = init
            self.update = update
            self.flags: Codec[F] = self._codec(
                functions.annotation(init, "init", "flags, ctx", "flags"), "flags"
            )
            self._finish()

    def codec_for(self, *, creating: bool) -> Codec[Any]:
        return self.flags if creating else self.messages


AnyProgram = Aggregate[Any, Any, Any] | Entity[Any, Any, Any]


def _check_projections(option: str, projections: Projections[S]) -> Projections[S]:
    if not isinstance(projections, Mapping):
        raise DefinitionError(f"{option} must map names to functions of the state")
    for name, function in projections.items():
        encode_name(f"a name in {option}", name)
        functions.check_call(function, f"{option}[{name!r}]", "state")
    return dict(projections)


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


@contextmanager
def _defining(name: str) -> Iterator[None]:
    try:
        yield
    except (DefinitionError, InvalidValueError) as error:
        raise DefinitionError(f"program {name!r}: {str(error).rstrip('.')}.") from None
