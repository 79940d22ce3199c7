import pytest
import trio
from versions import box, diary

import wow


async def fill(location, *names):
    async with wow.open_runtime(location) as runtime:
        for name in names:
            await (await runtime.deploy(diary(str, name))).send("d-1", name, request_id="r")


async def events_of(location, name, **options):
    async with wow.open_runtime(location, **options) as runtime:
        diaries = await runtime.deploy(diary(str, name))
        return [it.event for id in await diaries.ids() for it in await diaries.history(id)]


async def test_a_rename_moves_events_and_receipts_and_the_option_can_stay(location, autojump_clock):
    await fill(location, "old")
    for renames in [{"old": "new"}, {"old": "new"}, {}]:
        async with wow.open_runtime(location, renames=renames) as runtime:
            diaries = await runtime.deploy(diary(str, "new"))
            assert (await diaries.send("d-1", "old", request_id="r")).duplicate
            with pytest.raises(wow.DefinitionError, match=r"renamed. Deploy it as 'new'"):
                await runtime.deploy(diary(str, "old"))


async def test_several_old_names_may_map_to_one_new_name(location, autojump_clock):
    await fill(location, "second")
    renames = {"first": "third", "second": "third"}
    assert await events_of(location, "third", renames=renames) == ["second"]
    with pytest.raises(wow.DefinitionError, match="renamed"):
        await events_of(location, "first", renames=renames)


async def test_a_new_name_that_was_deployed_but_holds_nothing_is_free(location, autojump_clock):
    await fill(location, "old")
    assert await events_of(location, "new") == []
    assert await events_of(location, "new", renames={"old": "new"}) == ["old"]


async def test_a_program_can_be_renamed_again_and_back(location, autojump_clock):
    await fill(location, "a")
    for old, new in ["ab", "bc", "ca"]:
        assert await events_of(location, new, renames={old: new}) == ["a"]
    with pytest.raises(wow.DefinitionError, match="Deploy it as 'a'"):
        await events_of(location, "b")


@pytest.mark.parametrize("renames", [{"c": "d", "a": "b"}, {"c": "d", "a": "x", "b": "x"}])
async def test_two_names_that_hold_data_cannot_merge_and_nothing_moves(
    location, autojump_clock, renames
):
    await fill(location, "a", "b", "c")
    with pytest.raises(wow.DefinitionError, match="data is stored under both"):
        await events_of(location, "d", renames=renames)
    for name in "abc":
        assert await events_of(location, name) == [name]


@pytest.mark.parametrize(
    ("renames", "complaint"),
    [
        ({"": "a"}, "must not be empty"),
        ({"a": ""}, "must not be empty"),
        ({"a": "a"}, "mapped to itself"),
        ({"a": "b", "b": "c"}, "both an old name and a new one"),
        (None, "must map old names"),
    ],
)
def test_a_senseless_rename_is_refused(renames, complaint):
    with pytest.raises((TypeError, ValueError), match=f"renames.*{complaint}"):
        wow.open_runtime("memory:", renames=renames)


async def test_work_keeps_its_keys_and_finds_its_receiver_after_a_rename(location, autojump_clock):
    keys = []

    async def hang(operation, key):
        keys.append(key)
        await trio.sleep_forever()

    def react(state: int, report: int, ctx: wow.Context):
        return state + report

    def sender(name, receiver):
        send = wow.Send(receiver, "d-1", "hello", accepted=1, rejected=lambda _: 100)
        return box(int, name, work=lambda _: {"run": wow.Run("job"), "send": send}, react=react)

    async with wow.open_runtime(location) as runtime:
        boxes = await runtime.deploy(sender("box", diary(str)), operations={str: hang})
        await boxes.create("b-1", 0)
        await trio.sleep(1)
    await events_of(location, "diary")
    for _ in range(2):
        async with wow.open_runtime(location, renames={"box": "crate", "diary": "log"}) as runtime:
            log = diary(str, "log")
            logs = await runtime.deploy(log)
            crates = await runtime.deploy(sender("crate", log), operations={str: hang})
            await trio.sleep(1)
            await crates.send("b-1", await crates.read("b-1"))
            await trio.sleep(1)
            assert (await crates.read("b-1"), await logs.read("d-1")) == (1, 1)
    assert keys == [keys[0]] * 3
