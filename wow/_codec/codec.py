"""Values of one annotation, to JSON bytes and back."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Generic, Literal, Protocol, TypeVar, Union

import msgspec
from xxhash import xxh32_intdigest as xxh32

from .._errors import DefinitionError, InvalidValueError
from .annotations import Resolver
from .faults import FAILURES, difference, lone_surrogate
from .form import Dump, Fidelity, Form, Misfit, Style, brief, to_json, too_deep
from .migrations import Migration, migrate
from .unions import union_form
from .untyped import is_flat


class Carrier(Protocol):
    """A msgspec Struct that holds the JSON of a value."""

    schema: int
    data: Any


T = TypeVar("T")
C = TypeVar("C", bound=Carrier)
_Decode = Callable[[bytes], list[Any]]

_UNKNOWN = Fidelity.UNKNOWN


class Codec(Generic[T]):
    """Stores the values of one annotation, which is checked here and now.

    `immutable` refuses lists, sets and dicts. `classes` are those that an `object` in the
    annotation may hold, besides the ones that the annotation names. `noun` is what errors call a
    value.
    """

    def __init__(
        self,
        annotation: object,
        *,
        immutable: bool = False,
        migrations: Sequence[Migration] = (),
        classes: Mapping[str, type] | None = None,
        noun: str = "value",
    ) -> None:
        self._noun = noun
        self._annotation = annotation
        self._immutable = immutable
        self._migrations = tuple(migrations)
        self._schema = len(self._migrations)
        for migration in self._migrations:
            if not isinstance(migration, Migration):
                raise DefinitionError(f"migrations must be wow.Migration, got {brief(migration)}.")
        self.classes: Mapping[str, type] = classes or {}
        self._root, members, self.classes = self._resolve(Style.STORED)
        named = [member for member in members if member.name]
        self.members: tuple[type, ...] = tuple(member.types[0] for member in named)

        # The hot paths go straight to a member, and leave the rest to the root.
        self._checks = {}
        for member in members:
            dump = self._direct(member, self._root)
            reload = (member if member.name else self._root).reloader()
            for kind in member.types:
                self._checks[kind] = (dump, member.overall_fidelity(), reload)
        self._other_check = (self._root.dump, self._root.overall_fidelity(), self._root.reloader())
        self._identical = {
            kind: dump
            for kind, (dump, fidelity, _) in self._checks.items()
            if fidelity is Fidelity.IDENTICAL
        }
        self._loads = {member.name: member.load for member in named}
        self._drafts = [member.draft for member in members]
        self._decoders: dict[type, tuple[_Decode, _Decode | None]] = {}
        # The annotation under "$root", and the definition of each named type under its name.
        self.shapes = {"$root": self._root.shape, **self._root.definitions(defaults=True)}
        self._public: Form | None = None

        canonical, members, _ = self._resolve(Style.CANONICAL)
        self._digests = {
            kind: (self._direct(member, canonical), _shape_hash(member) << 32)
            for member in members
            for kind in member.types
        }
        self._other_digest = (canonical.dump, 0)
        self._canonical_members = members
        self._shape_hashes = {_shape_hash(member) for member in members}

    def _resolve(self, style: Style) -> tuple[Form, list[Form], Mapping[str, type]]:
        resolver = Resolver(style, self.classes, immutable=self._immutable)
        try:
            members = resolver.members(self._annotation)
        except RecursionError:
            raise DefinitionError("the annotation expands without end. Simplify it.") from None
        root = members[0] if len(members) == 1 else union_form(members, style)
        return root, members, resolver.classes

    @staticmethod
    def _direct(member: Form, root: Form) -> Dump:
        """A named member is tagged even when it is alone, since it may be in a union later."""
        if member.outermost:
            return member.outermost()
        return member.dump_tagged() if member.name else root.dump

    def check(self, value: T) -> tuple[bytes, T]:
        """The JSON of `value`, and what loading it would give, which must be the same."""
        plain, reloaded = self.prepare(value)
        try:
            return to_json(plain), reloaded
        except UnicodeEncodeError as failure:
            raise self._invalid(failure, value) from None

    def prepare(self, value: T) -> tuple[object, T]:
        """`check`, with the JSON left for msgspec to encode. Only that finds a lone surrogate."""
        try:
            dump = self._identical.get(type(value))
            if dump:
                return dump(value, 0), value
            dump, fidelity, reload = self._checks.get(type(value), self._other_check)
            reloaded = reload(value, plain := dump(value, 0))
            if fidelity is not _UNKNOWN or reloaded is value:
                return plain, reloaded
            if (stored := to_json(plain)) != to_json(again := dump(reloaded, 0)):
                raise difference(plain, again)
            return msgspec.Raw(stored), reloaded
        except FAILURES as failure:
            raise self._invalid(failure, value) from failure.__cause__

    def encode(self, value: T) -> bytes:
        """The JSON of `value`, with its types checked but without reading it back."""
        try:
            return to_json(self._checks.get(type(value), self._other_check)[0](value, 0))
        except FAILURES as failure:
            raise self._invalid(failure, value) from failure.__cause__

    def load(self, plain: Any, schema: int) -> T:
        """The value of decoded JSON that was written when there were `schema` migrations."""
        try:
            if schema != self._schema:
                plain = self._migrate(plain, schema)
            try:
                load = self._loads[plain["$type"]] if self._loads else self._root.load
            except (KeyError, TypeError):
                load = self._root.load
            value: T = load(plain)
        except FAILURES as failure:
            raise self._invalid(failure) from failure.__cause__
        return value

    def load_all(self, carrier: type[C], array: bytes) -> tuple[list[C], list[T]]:
        """Decode a JSON array of carriers, and give them and the value of each."""
        if carrier not in self._decoders:
            self._decoders[carrier] = self._make_decoders(carrier)
        decode, decode_drafts = self._decoders[carrier]
        try:
            if decode_drafts:
                carriers = decode_drafts(array)
                return carriers, [it.data.build() for it in carriers]
        except msgspec.ValidationError:
            pass  # One of them was written by older code, or does not fit at all.
        except FAILURES as failure:
            raise self._invalid(failure) from failure.__cause__
        carriers, load = decode(array), self.load
        return carriers, [load(it.data, it.schema) for it in carriers]

    def _make_decoders(self, carrier: Any) -> tuple[_Decode, _Decode | None]:
        decode = msgspec.json.Decoder(list[carrier]).decode
        drafts = tuple(draft() for draft in self._drafts if draft)
        if len(drafts) < len(self._drafts):
            return decode, None
        fields: Any = [("schema", Literal[self._schema]), ("data", Union[drafts])]  # noqa: UP007
        current: Any = msgspec.defstruct(carrier.__name__, fields, bases=(carrier,))
        return decode, msgspec.json.Decoder(list[current]).decode

    def upgrade(self, plain: Any, schema: int) -> Any:
        """Decoded JSON as today's code would have written it."""
        try:
            return self._migrate(plain, schema)
        except FAILURES as failure:
            raise self._invalid(failure) from failure.__cause__

    def _migrate(self, plain: object, schema: int) -> object:
        if not 0 <= schema <= self._schema:
            raise Misfit(
                f"was written by code with {schema} migrations, and this code has {self._schema}. "
                "Run the newer code"
            )
        for number, migration in enumerate(self._migrations[schema:], schema + 1):
            plain = migrate(plain, migration, number)
        return plain

    def digest(self, value: T) -> int:
        """31 bits for the shape of the value's member, above 32 for its content."""
        try:
            dump, shape = self._digests[type(value)]
        except KeyError:
            dump, shape = self._digest_of_unlisted(value)
        try:
            return shape | xxh32(to_json(dump(value, 0)))
        except FAILURES as failure:
            raise self._invalid(failure, value) from failure.__cause__

    def _digest_of_unlisted(self, value: object) -> tuple[Dump, int]:
        for member in self._canonical_members:
            if isinstance(value, member.also):
                return self._digests[member.types[0]]
        return self._other_digest

    def knows(self, digest: int) -> bool:
        """Whether a member of today's shape could have made `digest`."""
        return digest >> 32 in self._shape_hashes

    def _public_form(self) -> Form:
        self._public = self._public or self._resolve(Style.PUBLIC)[0]
        return self._public

    def public(self, value: T) -> object:
        """Plain JSON values for other processes, in which only a union's members are tagged."""
        try:
            return self._public_form().dump(value, 0)
        except FAILURES as failure:
            raise self._invalid(failure, value) from failure.__cause__

    def from_public(self, plain: object) -> T:
        try:
            value: T = self._public_form().load(plain)
        except FAILURES as failure:
            raise self._invalid(failure) from failure.__cause__
        self.encode(value)  # loading alone does not hold it to the limits
        return value

    def _invalid(self, failure: BaseException, value: object = None) -> InvalidValueError:
        if isinstance(failure, UnicodeEncodeError):
            failure = lone_surrogate(failure.object, value, self._root)
        misfit = failure if isinstance(failure, Misfit) else too_deep()
        return InvalidValueError(misfit.explain(f"the {self._noun}"))


def _shape_hash(member: Form) -> int:
    if not member.types:
        return 0
    described = [member.shape, member.definitions(defaults=False)]
    return xxh32(msgspec.json.encode(described, order="sorted")) >> 1


@lru_cache(maxsize=1)
def _open_form() -> Form:
    return Resolver(Style.STORED, None, immutable=False).resolve(object)


@lru_cache(maxsize=256)
def _untyped_codec(classes: tuple[tuple[str, type], ...]) -> Codec[object]:
    return Codec(object, classes=dict(classes))


def dump_any(value: object) -> bytes:
    """Self-describing JSON for a value with no annotation."""
    try:
        return to_json(_open_form().dump(value, 0))
    except FAILURES as failure:
        raise _untyped_codec(())._invalid(failure, value) from failure.__cause__


def load_any(plain: object, classes: Mapping[str, type]) -> object:
    return _untyped_codec(tuple(classes.items())).load(plain, 0)


def check_any(value: object, classes: Mapping[str, type]) -> tuple[bytes, object]:
    if is_flat(value):  # as a rejection's reason and details nearly always are
        try:
            return to_json(value), dict(value) if type(value) is dict else value
        except UnicodeEncodeError:
            pass  # The codec says where it is.
    return _untyped_codec(tuple(classes.items())).check(value)
