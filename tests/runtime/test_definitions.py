import dataclasses
import functools

import attrs
import pytest
from bank import Account, Command, Deposit, Deposited, Event, account, decide, define, evolve

import wow


def with_state(kind, initial):
    def keep(state: kind, event: Event):
        return state

    return define(initial=initial, evolve=keep)


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ({"decide": lambda state, command, ctx: []}, "decide.*'command'.*annotation"),
        ({"evolve": lambda state, event: state}, "evolve.*'state'.*annotation"),
        ({"decide": evolve}, r"decide.*\(state, command, ctx\)"),
        ({"evolve": None}, r"evolve.*\(state, event\)"),
        ({"initial": 5}, "initial"),
        ({"initial": Account("5")}, "cents"),
        ({"creates": [Deposited]}, "creates"),
        ({"creates": Deposit}, "creates"),
        ({"creates": None}, "creates"),
        ({"creates": [Deposit(1)]}, "creates"),
        ({"migrations": [print]}, "migrations"),
    ],
)
def test_a_faulty_part_is_named_at_definition(part, named):
    with pytest.raises(wow.DefinitionError, match=f"account.*{named}"):
        define(**part)


@pytest.mark.parametrize("name", ["", "a\0", None, "x" * 1025], ids=range(4))
def test_a_program_needs_a_proper_name(name):
    with pytest.raises(wow.DefinitionError, match="name"):
        define(name)


@pytest.mark.parametrize(
    ("kind", "fix"), [(list[int], "tuple"), (set[int], "frozenset"), (dict[str, int], "Mapping")]
)
def test_a_mutable_container_in_a_state_is_refused_with_its_fix(kind, fix):
    @attrs.frozen
    class Cart:
        lines: kind

    with pytest.raises(wow.DefinitionError, match=f"lines.*{fix}"):
        with_state(Cart, Cart(kind()))


@pytest.mark.parametrize("unfrozen", [attrs.define, dataclasses.dataclass])
def test_an_unfrozen_class_is_refused(unfrozen):
    @unfrozen
    class Cart:
        size: int

    with pytest.raises(wow.DefinitionError, match=r"Cart.*frozen"):
        with_state(Cart, Cart(0))


def test_two_types_with_one_name_are_refused():
    @attrs.frozen
    class Deposit:
        size: int

    with pytest.raises(wow.DefinitionError, match="named Deposit"):
        with_state(Deposit, Deposit(0))


def test_evolve_must_not_be_async():
    async def later(state: Account, event: Event):
        return state

    with pytest.raises(wow.DefinitionError, match="evolve must not be async"):
        define(evolve=later)


async def test_frozen_dataclasses_work_as_attrs_classes_do(deployed):
    @dataclasses.dataclass(frozen=True)
    class Count:
        n: int

    def add(state: Count, command: Count, ctx):
        return [command]

    def total(state: Count, event: Count):
        return Count(state.n + event.n)

    counter = wow.Aggregate("counter", initial=Count(0), decide=add, evolve=total)
    for expected in 2, 4:
        async with deployed(counter) as counters:
            await counters.send("c", Count(2))
            assert await counters.read("c") == Count(expected)


class Teller:
    async def __call__(self, state: Account, command: "Command", ctx):
        return decide(state, command, ctx)


@pytest.mark.parametrize("function", [Teller(), Teller().__call__, functools.partial(decide)])
async def test_decide_may_be_any_annotated_callable(deployed, function):
    async with deployed(define(decide=function)) as accounts:
        assert (await accounts.send("a", Deposit(1))).events == (Deposited(1),)


async def test_a_name_belongs_to_one_program_of_a_runtime(location):
    async with wow.open_runtime(location) as runtime:
        await (await runtime.deploy(account)).send("a", Deposit(1))
        assert await (await runtime.deploy(account)).read("a") == Account(1)
        with pytest.raises(wow.DefinitionError, match="already deployed"):
            await runtime.deploy(define())
        with pytest.raises(TypeError, match="Aggregate"):
            await runtime.deploy(decide)


async def test_programs_keep_their_own_ids_in_any_order_of_deploys(location):
    programs = [(account, 1), (define("savings"), 10)]
    for times, order in enumerate([programs, programs[::-1]], 1):
        async with wow.open_runtime(location) as runtime:
            for program, cents in order:
                handle = await runtime.deploy(program)
                await handle.send("a", Deposit(cents), request_id=str(times))
                assert await handle.read("a") == Account(times * cents)
