import importlib.util
import math

import pytest
import trio
from bank import Account, Deposit, DepositEach, Event, define, define_counting_replays, start

import wow


@pytest.mark.parametrize(
    ("options", "replayed"),
    [({}, 0), ({"snapshot_every": 500}, 150), ({"snapshot_every": math.inf}, 150)],
)
async def test_a_load_begins_at_the_snapshot(deployed, options, replayed):
    program, evolved = define_counting_replays()
    async with deployed(program, **options) as accounts:
        await accounts.send("a", DepositEach((1,) * 150))
    async with deployed(program, **options) as accounts:
        await accounts.send("a", Deposit(1))
    evolved.clear()
    async with deployed(program, **options) as accounts:
        assert await accounts.read("a") == Account(151)
        assert len(evolved) == replayed + 1
        assert await accounts.read("a", version=20) == Account(20)


@pytest.mark.parametrize(
    "change",
    [
        {"snapshot_version": 2},
        {"initial": Account(7)},
        {"migrations": [wow.Migration(lambda name, fields: (name, fields))]},
    ],
    ids=lambda change: next(iter(change)),
)
async def test_a_snapshot_is_ignored_and_replaced_once_the_program_changes(deployed, change):
    async with deployed(define_counting_replays()[0]) as accounts:
        await accounts.send("a", DepositEach((1,) * 150))
    for replayed in 150, 0:
        program, evolved = define_counting_replays(**change)
        async with deployed(program) as accounts:
            await accounts.read("a")
        assert len(evolved) == replayed


MODULE = """
from bank import Account, Event

def worth(event):
    return event.cents * {rate}

def evolve(state: Account, event: Event):
    return Account(state.cents + worth(event))
"""


async def test_a_snapshot_does_not_mask_a_fix_in_the_module_of_evolve(deployed, tmp_path):
    def program_with(rate):
        path = tmp_path / f"rules_{rate}.py"
        path.write_text(MODULE.format(rate=rate))
        spec = importlib.util.spec_from_file_location("rules", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return define(evolve=module.evolve)

    async with deployed(program_with(rate=2)) as accounts:
        await accounts.send("a", DepositEach((1,) * 150))
    async with deployed(program_with(rate=1)) as accounts:
        assert await accounts.read("a") == Account(150)


@pytest.mark.parametrize("changed", ["state", "event"])
async def test_a_snapshot_is_ignored_once_a_shape_changes(deployed, changed):
    evolved = []

    def program_with(state=Account, event=Event):
        def count(state: state, event: event):
            evolved.append(event)
            return Account(state.cents + 1)

        return define(evolve=count)

    async with deployed(program_with()) as accounts:
        await accounts.send("a", DepositEach((1,) * 150))
    evolved.clear()
    wider = {"state": Account | Deposit, "event": Event | Deposit}[changed]
    async with deployed(program_with(**{changed: wider})) as accounts:
        assert await accounts.read("a") == Account(150)
    assert len(evolved) == 150


async def test_commands_are_answered_while_snapshots_are_written(location, deployed, either_clock):
    async with wow.open_runtime(location, snapshot_every=1) as runtime:
        accounts = await runtime.deploy(define())
        await accounts.send("a", Deposit(1))
        async with trio.open_nursery() as nursery:
            calls = [await start(nursery, accounts.send, "a", Deposit(1)) for _ in range(99)]
        assert runtime.statistics().snapshots > 0
    assert [call.outcome.version for call in calls] == list(range(2, 101))
    async with deployed() as accounts:
        assert await accounts.read("a") == Account(100)


async def test_snapshots_wait_while_commands_queue_and_the_last_is_not_missed(
    location, deployed, autojump_clock
):
    async def caller():
        for _ in range(20):
            await accounts.send("a", Deposit(1))

    program, evolved = define_counting_replays()
    async with wow.open_runtime(location) as runtime:
        accounts = await runtime.deploy(program)
        async with trio.open_nursery() as nursery:
            for _ in range(256):
                nursery.start_soon(caller)
        assert 2 <= runtime.statistics().snapshots <= 20
    async with deployed(program) as accounts:
        evolved.clear()
        assert await accounts.read("a") == Account(5120)
        assert len(evolved) < 100


async def test_a_state_that_cannot_be_stored_only_goes_without_a_snapshot(deployed, caplog):
    def halve(state: Account, event: Event):
        return Account(state.cents + event.cents / 2)

    async with deployed(define(evolve=halve)) as accounts:
        await accounts.send("a", DepositEach((1,) * 151))
    assert "account 'a' has no snapshot" in caplog.text
    async with deployed(define(evolve=halve)) as accounts:
        assert await accounts.read("a") == Account(75.5)
