import copy
import dataclasses
import enum
import os
import pickle
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from typing import Annotated, Any, Generic, Literal, NewType, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.json import decode, encode
from typing_extensions import TypeAliasType

from wow._codec import Codec, Migration, check_any, dump_any, load_any, register_type
from wow._errors import DefinitionError, InvalidValueError
from wow._model.records import open_events

T = TypeVar("T")
Ratio = Annotated[Fraction, register_type(str, dump=str, load=Fraction)]
Tree = TypeAliasType("Tree", "int | tuple[Tree, ...]")
PARIS = ZoneInfo("Europe/Paris")
seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)


class Colour(enum.Enum):
    RED = "red"
    GREEN = 2
    BLUE = (0, 0, 255)


class Size(enum.StrEnum):
    SMALL = "s"
    PRICEY = "$type"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@attrs.frozen
class Deposited:
    cents: int


@attrs.frozen
class Bonus(Deposited):
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class Noted:
    type: str
    tags: frozenset[str] = frozenset()


@attrs.frozen
class Link:
    next: "Link | None"
    weight: float = 0.0


@attrs.frozen
class Box(Generic[T]):
    item: T


@attrs.frozen
class DateBox(Box[date]):
    pass


@attrs.frozen
class Ledger:
    entries: tuple[Deposited | Noted, ...]
    totals: Mapping[str, int]


def frozen(name, **fields):
    return attrs.make_class(name, {k: attrs.field(type=v) for k, v in fields.items()}, frozen=True)


def read_log(codec, *records):
    return open_events(codec, [b'["id",1,"",%d,%b]' % record for record in records])


def reloaded(codec, value):
    stored, checked = codec.check(value)
    assert b"\n" not in stored
    assert stored == codec.encode(value) == encode(codec.prepare(value)[0])
    loaded = codec.load(decode(stored), 0)
    assert codec.encode(loaded) == codec.encode(checked) == stored
    assert type(loaded) is type(checked)
    [from_a_log] = read_log(codec, (0, stored))
    assert codec.encode(from_a_log) == stored
    assert codec.digest(loaded) == codec.digest(value)
    assert codec.knows(codec.digest(value))
    return loaded


texts = st.text(max_size=5) | st.sampled_from(["$type", "$$", "$dict", "$mapping", "$int", "\n\0"])
offsets = st.integers(-86399, 86399).map(lambda seconds: timedelta(seconds=seconds))
zones = (
    st.sampled_from([None, UTC, PARIS, ZoneInfo("Etc/GMT+5")])
    | st.builds(timezone, offsets)
    | st.builds(timezone, offsets, texts)
)
SCALARS = {
    None: st.none(),
    bool: st.booleans(),
    int: st.integers() | st.integers(-(10**700), 10**700),
    float: st.floats(),
    str: texts,
    bytes: st.binary(),
    Decimal: st.decimals(allow_nan=False) | st.just(Decimal("NaN")),
    UUID: st.uuids(),
    date: st.dates(),
    time: st.times(timezones=zones),
    datetime: st.datetimes(timezones=zones),
    timedelta: st.timedeltas(),
    Colour: st.sampled_from(Colour),
    Size: st.sampled_from(Size),
    Access: st.integers(0, 15).map(Access),
}
scalars = st.one_of(*SCALARS.values())
deposits = st.builds(Deposited, st.integers())
CASES = [
    *SCALARS.items(),
    (int | str | None, st.integers() | texts | st.none()),
    (float | bool | Decimal | str, st.floats() | st.booleans() | SCALARS[Decimal] | texts),
    (date | datetime | Colour, st.dates() | st.datetimes() | SCALARS[Colour]),
    (Decimal | None, SCALARS[Decimal] | st.none()),
    (Literal[1, True, "a", None, Colour.RED], st.sampled_from([1, True, "a", None, Colour.RED])),
    (NewType("Cents", int), st.integers()),
    (tuple[int, str, date], st.tuples(st.integers(), texts, st.dates())),
    (tuple[()], st.just(())),
    (list[Deposited], st.lists(deposits, max_size=3)),
    (dict[str, bytes], st.dictionaries(texts, st.binary())),
    (Mapping[int, str], st.dictionaries(SCALARS[int], texts)),
    (Mapping[Size, int], st.dictionaries(SCALARS[Size], st.integers())),
    (Mapping[Deposited, float], st.dictionaries(deposits, st.floats())),
    (Mapping[str, int] | Deposited, st.dictionaries(texts, st.integers()) | deposits),
    (Ratio | str, st.fractions() | texts),
    (Box[Decimal], st.builds(Box, SCALARS[Decimal])),
    (DateBox, st.builds(DateBox, st.dates())),
    (Link, st.recursive(st.builds(Link, st.none()), lambda links: st.builds(Link, links))),
    (tuple[float | None, ...], st.lists(st.floats() | st.none()).map(tuple)),
    (tuple[int | str, ...], st.lists(SCALARS[int] | texts).map(tuple)),
    (Mapping[str, Box[float]], st.dictionaries(texts, st.builds(Box, st.floats()))),
    (Tree, st.recursive(st.integers(), lambda trees: st.lists(trees).map(tuple), max_leaves=8)),
]


@pytest.mark.parametrize(("annotation", "values"), CASES, ids=[str(case[0]) for case in CASES])
def test_every_supported_type_reads_back_the_same_alone_and_as_a_field(annotation, values):
    holder = frozen("Holder", it=annotation or type(None))
    alone, held = Codec(annotation), Codec(holder)

    @seeded
    @given(values)
    def reads_back(value):
        # Unlike ==, a repr shows zones, folds, precision, signed zeros, NaN and order.
        assert repr(reloaded(alone, value)) == repr(value)
        assert repr(reloaded(held, holder(value)).it) == repr(value)
        assert repr(held.check(holder(value))[1].it) == repr(value)
        assert repr(alone.from_public(decode(encode(alone.public(value))))) == repr(value)

    reads_back()


@settings(seeded, max_examples=200)
@given(
    st.recursive(
        scalars | deposits,
        lambda inner: (
            st.lists(inner)
            | st.lists(inner).map(tuple)
            | st.dictionaries(texts, inner)
            | st.dictionaries(st.integers() | st.dates(), inner)
        ),
        max_leaves=8,
    )
)
def test_values_with_no_annotation_read_back_the_same(value):
    classes = {cls.__name__: cls for cls in (Colour, Size, Access, Deposited)}
    stored, checked = check_any(value, classes)
    assert stored == dump_any(value)
    assert repr(load_any(decode(stored), classes)) == repr(checked) == repr(value)


@seeded
@given(st.frozensets(st.integers() | texts | st.dates() | deposits))
def test_sets_read_back_equal(value):
    assert reloaded(Codec(frozenset[int | str | date | Deposited]), value) == value
    assert check_any({"set": value}, {"Deposited": Deposited})[1] == {"set": value}


keys = texts | st.sampled_from(["cents", "$value", "$tuple", "$float", "$decimal", "$list"])
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | keys | st.just("Deposited"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=5,
)
ALL_CODECS = [Codec(case[0]) for case in CASES] + [Codec(object)]


@settings(seeded, max_examples=150)
@given(any_json)
def test_arbitrary_json_is_either_refused_or_gives_a_well_typed_value(plain):
    for codec in ALL_CODECS:
        for read in (codec.from_public, lambda plain, codec=codec: codec.load(plain, 0)):
            try:
                value = read(plain)
            except InvalidValueError:
                continue
            assert codec.encode(value)


def test_a_class_is_stored_under_its_name_at_every_level():
    value = Ledger((Deposited(5), Noted("x", frozenset("ba"))), {"z": 1, "$type": 2})
    assert Codec(Ledger).encode(value) == (
        b'{"$type":"Ledger","entries":[{"$type":"Deposited","cents":5},'
        b'{"$type":"Noted","type":"x","tags":["a","b"]}],"totals":{"z":1,"$$type":2}}'
    )


def test_a_lone_class_or_enum_can_become_a_union_later():
    later = Codec(Deposited | Colour | Noted)
    for value in (Deposited(5), Colour.RED):
        assert later.load(decode(Codec(type(value)).encode(value)), 0) == value
    assert later.members == (Deposited, Colour, Noted)


WIDENED = [
    *((kind, values) for kind, values in SCALARS.items() if kind),
    (tuple[int, ...], st.lists(st.integers()).map(tuple)),
    (frozenset[str], st.frozensets(texts)),
    (Literal["a", "b"], st.sampled_from("ab")),
    (Ratio, st.fractions()),
    (
        Annotated[range, register_type(Link, dump=lambda _: Link(None), load=lambda _: range(0))],
        st.just(range(0)),
    ),
]


@pytest.mark.parametrize(("kind", "values"), WIDENED, ids=[str(case[0])[:30] for case in WIDENED])
def test_what_was_stored_still_reads_once_its_type_is_joined_by_none_or_a_class(kind, values):
    def codecs(kind):
        return Codec(Box[kind]), Codec(Mapping[kind, int]), Codec(Box[Mapping[kind, int]] | None)

    old, widened = codecs(kind), [codecs(kind | it) for it in (None, Noted, Noted | None)]
    widened.append((old[0], old[1], Codec(Box[Mapping[kind, int] | Noted])))

    @settings(seeded, max_examples=10)
    @given(values)
    def still_reads(it):
        for i, value in enumerate([Box(it), {it: 1}, Box({it: 1})]):
            for new in widened:
                loaded = new[i].load(decode(stored := old[i].encode(value)), 0)
                assert old[i].encode(loaded) == stored

    still_reads()


def test_ints_past_pythons_digit_limit_are_exact():
    huge = -(7**20_000)
    assert reloaded(Codec(Deposited), Deposited(huge)).cents == huge
    assert reloaded(Codec(Mapping[int, tuple[int, ...]]), {huge: (huge,)}) == {huge: (huge,)}
    with pytest.raises(InvalidValueError, match="must be a str, got int <56148 bits>"):
        Codec(str).check(huge)


class Text(str):
    __slots__ = ()


class Elsewhere(tzinfo):
    def utcoffset(self, moment):
        return timedelta(0)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Deposited, Deposited("5"), "Deposited.cents must be an int, got str '5'"),
        (Deposited, Deposited(True), "Deposited.cents must be an int, got bool True"),
        (Deposited, Bonus(1), "the value must be a Deposited, got Bonus"),
        (Deposited | Noted, 5, "the value must be one of Deposited | Noted, got int 5"),
        (Ledger, Ledger((Deposited(1), Deposited(1.5)), {}), "Ledger.entries[1].cents must be"),
        (Ledger, Ledger([], {}), "Ledger.entries must be a tuple, got list []"),
        (Ledger, Ledger((), {"a": 1, "b": None}), "Ledger.totals['b'] must be an int, got None"),
        (Ledger, Ledger((), {1: 1}), "Ledger.totals.keys()[0] must be a str, got int 1"),
        (Noted, Noted("\ud800"), "Noted.type has a lone surrogate"),
        (frozenset[str | int], frozenset(["\ud800", 1]), "has a lone surrogate"),
        (str, Text("a"), "must be a str, got Text"),
        (int, Access.READ, "must be an int, got Access"),
        (Size, "s", "must be a member of Size"),
        (date, datetime(2020, 1, 1), "must be a date, got datetime"),
        (datetime, datetime(2020, 1, 1, tzinfo=Elsewhere()), "must be in a ZoneInfo"),
        (float, 2**53 + 1, "an int that a float holds exactly"),
        (float, 10**400, "an int that a float holds exactly"),
        (Literal[1], True, "must be one of 1, got bool"),
        (tuple[int, int], (1,), "must be a tuple of length 2"),
        (Sequence[str], "abc", "must be a tuple or a list"),
        (dict[str, int], OrderedDict(), "must be a dict, got OrderedDict"),
        (object, {"a": [print]}, "the value['a'][0] must be of a type that wow can store"),
        (object, Deposited(1), "a class that one of the program's annotations names"),
    ],
)
def test_a_value_of_the_wrong_type_is_refused_with_its_path(annotation, value, message):
    codec = Codec(annotation)
    for use in (codec.check, codec.encode, codec.digest):
        with pytest.raises(InvalidValueError) as caught:
            use(value)
        assert message in str(caught.value)


def test_values_in_messages_are_short_and_escaped():
    class Loud:
        def __repr__(self):
            return "\x1b[2J\n" * 1000

    with pytest.raises(InvalidValueError) as caught:
        Codec(int).check(Loud())
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 250


def test_nesting_stops_at_a_hundred_levels():
    codec, link = Codec(Link), None
    for _ in range(100):
        link = Link(link)
    assert reloaded(codec, link) == link
    with pytest.raises(InvalidValueError, match="more than 100 levels"):
        codec.check(Link(link))
    for depth in (101, 5000):
        plain = None
        for _ in range(depth):
            plain = {"next": plain}
        with pytest.raises(InvalidValueError, match="more than 100 levels"):
            codec.from_public(plain)


def test_a_value_that_contains_itself_is_refused():
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(InvalidValueError, match="contains itself"):
        dump_any(cycle)


def test_check_gives_what_a_reload_would():
    assert repr(Codec(Link).check(Link(None, 3))[1].weight) == "3.0"
    assert repr(Codec(float | str).check(3)[1]) == "3.0"
    assert Codec(Sequence[int]).check([1])[1] == (1,)
    totals = {"a": 1}
    _, checked = Codec(Ledger).check(Ledger((), totals))
    totals["a"] = 2
    assert checked.totals == {"a": 1}


def test_check_tidies_a_value_at_any_depth_and_shares_what_is_tidy_already():
    tidy, loose = Box(1.0), Box(2)
    for annotation, wrap in [
        (tuple[Box[float] | None, ...], lambda *boxes: boxes),
        (Sequence[Box[float] | str], lambda *boxes: list(boxes)),
        (Mapping[int, Box[float]], lambda *boxes: dict(enumerate(boxes))),
    ]:
        _, checked = Codec(Box[annotation]).check(Box(wrap(tidy, loose)))
        assert checked.item[0] is tidy
        assert repr(checked.item[1]) == "Box(item=2.0)"


@pytest.mark.parametrize(
    "item", [1, 10**700, 0.5, float("inf"), None, "text"], ids=lambda it: type(it).__name__
)
@pytest.mark.parametrize("key", ["a", "$type"])
def test_a_flat_dict_with_no_annotation_is_stored_as_any_other(key, item):
    stored, checked = check_any(details := {key: item}, {})
    assert (stored, checked) == (dump_any(details), details)
    assert checked is not details
    with pytest.raises(InvalidValueError, match="lone surrogate"):
        check_any({key: "\ud800"}, {})


def test_a_mapping_is_read_as_a_hashable_dict_that_cannot_change():
    mapping = reloaded(Codec(Mapping[str, int]), OrderedDict(b=1, a=2))
    assert repr(mapping) == "{'b': 1, 'a': 2}"
    assert hash(mapping) == hash(copy.deepcopy(mapping))
    assert pickle.loads(pickle.dumps(mapping)) == mapping
    for method in ("__setitem__", "__delitem__", "clear", "pop", "popitem", "setdefault", "update"):
        with pytest.raises(TypeError, match="read-only"):
            getattr(mapping, method)("a")
    alias = mapping
    alias |= {"c": 3}
    assert (len(mapping), len(alias)) == (2, 3)


def test_private_keyword_and_computed_fields_survive():
    @attrs.frozen(cache_hash=True)
    class Ticket:
        _secret: str
        seat: int = attrs.field(alias="place", converter=int, kw_only=True)
        serial: UUID = attrs.field(init=False, factory=uuid4)

    ticket = Ticket("s", place="4")
    assert {reloaded(Codec(Ticket), ticket)} == {ticket}


@pytest.mark.parametrize("slots", [True, False])
def test_a_class_that_caches_its_hash_can_be_hashed_once_loaded(slots):
    @attrs.frozen(cache_hash=True, slots=slots)
    class Key:
        number: int

    assert hash(reloaded(Codec(Key), Key(1))) == hash(Key(1))


def test_a_value_that_its_class_would_change_on_reading_is_refused():
    @attrs.frozen
    class Price:
        cents: int = attrs.field(converter=lambda euros: euros * 100)

    @dataclasses.dataclass(frozen=True)
    class Shout:
        text: str

        def __post_init__(self):
            object.__setattr__(self, "text", self.text + "!")

    with pytest.raises(InvalidValueError, match=r"Price\.cents would be read back as 10000, not"):
        Codec(Price).check(Price(1))
    with pytest.raises(InvalidValueError, match=r"Box\.item\.text would be read back as 'a!!'"):
        Codec(Box[Shout]).check(Box(Shout("a")))


def test_validators_run_on_loading():
    @attrs.frozen
    class Age:
        years: int = attrs.field(validator=attrs.validators.ge(0))

    with pytest.raises(InvalidValueError, match=r"Age\(\) raised ValueError") as caught:
        Codec(Age).load({"$type": "Age", "years": -1}, 0)
    assert type(caught.value.__cause__) is ValueError


def test_a_missing_key_takes_its_default_and_an_unknown_one_is_an_error():
    codec = Codec(Bonus | Noted)
    assert codec.load({"$type": "Bonus", "cents": 1}, 0) == Bonus(1, "")
    for plain, message in [
        ({"$type": "Bonus"}, r"Bonus\.cents is missing"),
        ({"$type": "Bonus", "cents": 1, "why": ""}, "'why', which is not a field of Bonus"),
        ({"$type": "Bonus", "cents": 1.0, "reason": ""}, r"Bonus\.cents must be an int"),
        ({"$type": "Gone"}, "has the type 'Gone'"),
    ]:
        with pytest.raises(InvalidValueError, match=message):
            codec.load(plain, 0)
        with pytest.raises(InvalidValueError, match=message):
            read_log(codec, (0, encode(plain)))
    assert read_log(codec, (0, b'{"$type":"Bonus","cents":1}')) == [Bonus(1, "")]


def test_a_page_of_a_log_migrates_only_its_older_records():
    codec = Codec(Deposited, migrations=[Migration(lambda name, f: (name, {"cents": 100}))])
    stored = b'{"$type":"Deposited","cents":1}'
    assert read_log(codec, (0, stored), (1, stored)) == [Deposited(100), Deposited(1)]
    with pytest.raises(InvalidValueError, match="Run the newer code"):
        read_log(codec, (1, stored), (2, stored))


@attrs.define
class Loose:
    number: int


@dataclasses.dataclass
class LooseData:
    number: int


@dataclasses.dataclass(frozen=True)
class Seeded:
    seed: dataclasses.InitVar[int]


class Undecorated(Deposited):
    pass


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Loose, "Loose is not frozen. Define it with @attrs.frozen"),
        (frozen("Outer", inner=LooseData), "Outer.inner: LooseData is not frozen"),
        (attrs.make_class("Bare", ["x"], frozen=True), "Bare.x has no annotation"),
        (frozen("Late", x="Nowhere"), "Late.x: the annotation 'Nowhere' cannot be resolved"),
        (Ledger | frozen("Deposited"), "two types are named Deposited"),
        (frozen("Odd", x=complex), "Odd.x: wow cannot store complex"),
        (frozen("Vague", x=tuple), "Vague.x: tuple does not say what it holds"),
        (tuple[int, ...] | Sequence[str], "cannot show whether it is"),
        (Seeded, "Seeded cannot be rebuilt from its fields"),
        (Undecorated, "Undecorated only inherits its fields"),
        (frozen("State", x=list[int]), "State.x: a state cannot hold a list"),
        (Box[tuple[dict[str, int], ...]], "Use Mapping[K, V]"),
        (set[int] | None, "Use frozenset[X]"),
        (Annotated[bytearray, register_type(bytes, dump=bytes, load=bytearray)], "unhashable"),
    ],
)
def test_an_annotation_that_cannot_be_stored_is_refused_at_definition(annotation, message):
    with pytest.raises(DefinitionError) as caught:
        Codec(annotation, immutable=True)
    assert message in str(caught.value)


def test_an_object_field_holds_known_classes_and_stays_immutable_in_a_state():
    state = frozen("State", extra=Any, last=Deposited | None)
    codec = Codec(state, immutable=True)
    loaded = reloaded(codec, state({"a": (Deposited(1),)}, None))
    assert loaded.extra == {"a": (Deposited(1),)}
    with pytest.raises(TypeError, match="read-only"):
        loaded.extra.clear()
    with pytest.raises(InvalidValueError, match=r"State\.extra must be a tuple or a frozenset"):
        codec.check(state([], None))


def test_a_registered_type_must_come_back_equal():
    path = Annotated[PurePath, register_type(str, dump=str, load=PurePath)]
    assert reloaded(Codec(path | int), PurePath("a/b")) == PurePath("a/b")
    rounded = Codec(Annotated[Fraction, register_type(float, dump=float, load=Fraction)])
    assert reloaded(rounded, Fraction(1, 2)) == Fraction(1, 2)
    with pytest.raises(InvalidValueError, match="would be read back as"):
        rounded.check(Fraction(1, 3))
    with pytest.raises(DefinitionError, match="cannot store Fraction"):
        Codec(Fraction)


def test_a_digest_ignores_the_order_of_mappings_but_not_their_content():
    codec = Codec(Ledger)
    digest = codec.digest(Ledger((), {"a": 1, "b": 2}))
    assert 0 <= digest < 2**63
    assert digest == codec.digest(Ledger((), {"b": 2, "a": 1}))
    assert digest != codec.digest(Ledger((), {"a": 2, "b": 1}))


def test_a_digest_is_the_same_in_every_process():
    script = (
        "from wow._codec import Codec;"
        "print(Codec(frozenset[str | int]).digest(frozenset([*'abcdefgh', 1])))"
    )
    here = Codec(frozenset[str | int]).digest(frozenset([*"abcdefgh", 1]))
    env = {**os.environ, "PYTHONHASHSEED": "7"}
    assert int(subprocess.check_output([sys.executable, "-c", script], env=env)) == here


def test_a_digest_is_unknown_once_a_nested_shape_has_changed():
    def codec(cents, *others):
        inner = frozen("Inner", cents=cents)
        outer = frozen("Outer", inner=inner)
        return Codec(outer | Noted if others else outer), outer(inner(1))

    old, value = codec(int)
    assert codec(int, Noted)[0].knows(old.digest(value))
    assert not codec(float)[0].knows(old.digest(value))


def test_shapes_describe_fields_defaults_and_members():
    @attrs.frozen
    class Order:
        size: Size
        lines: tuple[int, ...] = attrs.Factory(tuple)
        price: Decimal | None = Decimal("1.0")
        key: UUID = attrs.Factory(uuid4)

    assert decode(encode(Codec(Order | None).shapes)) == {
        "$root": "None | Order",
        "Order": {
            "kind": "class",
            "fields": {
                "size": {"type": "Size", "required": True},
                "lines": {"type": "tuple[int, ...]", "default": []},
                "price": {"type": "Decimal | None", "default": "1.0"},
                "key": {"type": "UUID", "factory": True},
            },
        },
        "Size": {"kind": "enum", "members": {"SMALL": "s", "PRICEY": "$type"}},
    }


def test_only_a_unions_members_are_tagged_in_public():
    assert Codec(Ledger).public(Ledger((Deposited(5),), {"$a": 1})) == {
        "entries": [{"$type": "Deposited", "cents": 5}],
        "totals": {"$a": 1},
    }
    value = {"a": (Deposited(5), Decimal("1.5"), {1: Size.SMALL})}
    assert Codec(object).public(value) == {"a": [{"cents": 5}, "1.5", {"1": "s"}]}


def test_migrations_reach_nested_classes_and_start_where_the_value_was_written():
    paid = frozen("Paid", cents=int, amount=Decimal, due=Mapping[int, date], size=Size)
    migrations = [
        Migration.rename_type("Deposited", "Paid"),
        Migration.add_field("Paid", "amount", Decimal("1.50")),
        Migration.add_field("Paid", "due", {1: date(2020, 1, 2)}),
        Migration.add_field("Paid", "size", Size.SMALL),
        Migration.rename_field("Box", "content", "item"),
        Migration(lambda name, f: (name, {**f, "cents": f["cents"] * 10} if name == "Paid" else f)),
    ]
    codec = Codec(Box[tuple[paid, ...]], migrations=migrations)
    old = {"$type": "Box", "content": [{"$type": "Deposited", "cents": 5}]}
    untouched = copy.deepcopy(old)
    value = codec.load(old, 0)
    assert value == Box((paid(50, Decimal("1.50"), {1: date(2020, 1, 2)}, Size.SMALL),))
    assert old == untouched
    assert codec.load(decode(codec.encode(value)), 6) == value
    assert codec.load(decode(codec.encode(value)), 5).item[0].cents == 500


def test_a_migration_does_not_take_a_mappings_key_for_a_type():
    codec = Codec(Mapping[str, str], migrations=[Migration.rename_type("Old", "New")])
    assert codec.load(decode(codec.encode({"$type": "Old"})), 0) == {"$type": "Old"}


@pytest.mark.parametrize("rewrite", [lambda name, fields: None, lambda name, fields: fields])
def test_a_migration_is_told_what_to_return(rewrite):
    codec = Codec(Deposited, migrations=[Migration(rewrite)])
    with pytest.raises(InvalidValueError, match=r"must return \(name, fields\)"):
        codec.load({"$type": "Deposited", "cents": 5}, 0)


def test_a_failing_migration_and_a_newer_schema_are_reported():
    codec = Codec(Deposited, migrations=[Migration(lambda name, fields: fields["euros"])])
    plain = {"$type": "Deposited", "cents": 5}
    with pytest.raises(InvalidValueError, match="migration 1 fail on 'Deposited': KeyError"):
        codec.load(plain, 0)
    with pytest.raises(InvalidValueError, match="code with 2 migrations, and this code has 1"):
        codec.load(plain, 2)


@pytest.mark.parametrize(("value", "loaded"), [([1], (1,)), ({"a": 1}, {"a": 1}), ({}, {}), (2, 2)])
def test_a_field_added_to_a_union_takes_any_of_its_members(value, loaded):
    codec = Codec(
        Box[Sequence[int] | Mapping[str, int] | int],
        migrations=[Migration.add_field("Box", "item", value)],
    )
    assert codec.load({"$type": "Box"}, 0) == Box(loaded)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is new in Python 3.12")
def test_type_statements_and_type_parameters_work():
    scope = {"attrs": attrs, "date": date, "Deposited": Deposited, "__name__": __name__}
    exec(
        "type Nest[X] = X | tuple[Nest[X], ...]\n"
        "type Event = Deposited | Pair[date]\n"
        "@attrs.frozen\n"
        "class Pair[X]:\n"
        "    first: X\n"
        "    rest: Nest[X]\n",
        scope,
    )
    codec = Codec(scope["Event"])
    pair = scope["Pair"](date.min, (date.max, (date.min,)))
    assert reloaded(codec, pair) == pair
    assert codec.members == (Deposited, scope["Pair"])
