"""Programs whose annotations are strings, and the errors of values that do not fit them."""

from __future__ import annotations

import sys
from dataclasses import dataclass

import attrs
import pytest
from bank import Deposit, Deposited, account, define

import wow
import wow.query
from wow_testing import Rehearsal, given


@dataclass(frozen=True)
class Line:
    shadowed: str


def define_basket():
    @dataclass(frozen=True)
    class Line:
        units: int

    Lines = tuple[Line, ...]

    @attrs.frozen
    class Basket:
        lines: Lines

    def assemble():
        def init(line: Line, ctx: wow.Context) -> Basket:
            return Basket((line,))

        def update(basket: Basket, line: Line, ctx: wow.Context) -> Basket:
            return Basket((*basket.lines, line))

        return wow.Entity("basket", init=init, update=update)

    return assemble(), Line


async def test_local_types_hide_the_modules_and_outlast_their_function():
    program, line = define_basket()
    async with wow.open_runtime("memory:") as runtime:
        baskets = await runtime.deploy(program)
        await baskets.create("b", line(1))
        await baskets.send("b", line(2))
        async with (
            wow.query.open_server([baskets], port=0) as server,
            wow.query.open_client(port=server.port) as client,
        ):
            got = await client.get("basket", "b")
    assert got.value == {"lines": [{"units": 1}, {"units": 2}]}


def test_each_call_of_a_function_has_its_own_types():
    (_, earlier_line), (program, line) = define_basket(), define_basket()
    assert Rehearsal(program).create(program, "b", line(1)).state.lines == (line(1),)
    with pytest.raises(wow.InvalidValueError, match="the flags must be a Line"):
        Rehearsal(program).create(program, "b", earlier_line(1))


def test_a_type_whose_function_returned_before_the_program_is_refused_with_the_fix():
    def make_decide():
        @attrs.frozen
        class Gone:
            pass

        def decide(state, command: Gone, ctx):
            return []

        return decide

    with pytest.raises(wow.DefinitionError, match=r"'Gone' cannot be resolved.*top level"):
        define(decide=make_decide())


def test_annotations_that_wow_does_not_read_need_not_resolve():
    source = "def decide(state: Absent, command: Deposit, ctx: Absent) -> Absent[int]: return []"
    names = {"Deposit": Deposit}
    # Python 3.14 puts annotations off by itself. Earlier ones inherit this file's future import.
    exec(compile(source, "<test>", "exec", dont_inherit=sys.version_info >= (3, 14)), names)
    given(define(decide=names["decide"], creates=[])).when(Deposit(1)).then()


@pytest.mark.parametrize(
    ("command", "said"),
    [(Deposit, "the class Deposit itself"), (Deposited(1), r"Deposited\(cents=1\)")],
)
def test_a_wrong_command_is_called_a_command(command, said):
    with pytest.raises(wow.InvalidValueError, match=f"the command must be .*, got {said}"):
        given(account).when(command)


def test_a_wrong_event_is_called_an_event():
    def echo(state, command: Deposit, ctx):
        return [command]

    with pytest.raises(wow.InvalidValueError, match="the event must be"):
        given(define(decide=echo, creates=[])).when(Deposit(1))


def test_a_migration_outside_a_list_is_refused():
    with pytest.raises(wow.DefinitionError, match="migrations must be a sequence"):
        define(migrations=wow.Migration.rename_type("Old", "New"))
