"""What the simulation has found, each as a test that needs no simulation."""

import trio
from town import ACCOUNT, Move

import wow


async def test_a_match_that_changes_during_a_query_has_its_states_value_and_place(
    location, autojump_clock
):
    async def swap_places(accounts, id):
        for _ in range(20):
            await accounts.send(id, Move("", 10))
            await accounts.send(id, Move("", -10))

    async with wow.open_runtime(location) as runtime, trio.open_nursery() as nursery:
        accounts = await runtime.deploy(ACCOUNT)
        await accounts.send("a", Move("", 1))
        await accounts.send("b", Move("", 5))
        nursery.start_soon(swap_places, accounts, "a")
        while nursery.child_tasks:
            matches = (await accounts.query("balance")).matches
            assert [it.value for it in matches] == sorted(it.state for it in matches)
            assert [it.value for it in matches] == [it.state for it in matches]
            assert sorted(it.id for it in matches) == ["a", "b"]
