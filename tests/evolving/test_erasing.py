from datetime import UTC, datetime

import pytest
import trio
from versions import box, diary

import wow


async def test_an_erased_aggregate_leaves_nothing_and_its_id_starts_afresh(deployed, either_clock):
    program = diary(str, indexes={"count": lambda count: count})
    async with deployed(program, snapshot_every=2) as diaries:
        for number in range(5):
            await diaries.send("gone", "old", request_id=f"r-{number}")
        await diaries.send("kept", "other")
        assert await diaries.erase("gone")
        assert not await diaries.erase("gone", compact=False)
        with pytest.raises(wow.NotFound):
            await diaries.read("gone")
        assert (await diaries.ids(), await diaries.count("count")) == (["kept"], 1)
        assert await diaries.send("gone", "new", request_id="r-4") == wow.Committed(1, ("new",))
    async with deployed(program) as diaries:
        assert [it.event for it in await diaries.history("gone")] == ["new"]
        assert (await diaries.read("gone"), await diaries.read("kept")) == (1, 1)
        assert not (await diaries.send("gone", "new", request_id="r-0")).duplicate


async def test_its_bytes_are_in_none_of_the_files(on_files, tmp_path, autojump_clock):
    def everything():
        return b"".join(it.read_bytes() for it in tmp_path.rglob("*") if it.is_file())

    program = box(str, indexes={"text": lambda it: it}, topics={"text": lambda it: it})
    async with wow.open_runtime(on_files) as runtime:
        boxes, diaries = await runtime.deploy(program), await runtime.deploy(diary(str))
        await boxes.create("secret-id", "secret-state", request_id="secret-request")
        await boxes.create("public-id", "public-state")
        await diaries.send("secret-id", "secret-event", request_id="secret-request")
    assert b"secret" in everything()
    async with wow.open_runtime(on_files) as runtime:
        await (await runtime.deploy(program)).erase("secret-id", compact=False)
        await (await runtime.deploy(diary(str))).erase("secret-id")
    assert b"secret" not in everything()
    assert b"public-state" in everything()


async def test_commands_around_an_erase_keep_their_order(deployed, either_clock):
    async with deployed(diary(str)) as diaries:
        await diaries.send("d-1", "first")
        async with diaries.open_pipeline() as pipeline, trio.open_nursery() as nursery:
            await pipeline.send("d-1", "before", request_id="r")

            async def erase(task_status):
                task_status.started()
                await diaries.erase("d-1", compact=False)

            await nursery.start(erase)
            await pipeline.send("d-1", "after", request_id="r")
        assert [(it.version, it.event) for it in await diaries.history("d-1")] == [(1, "after")]


async def test_work_ends_with_its_id_and_a_new_life_has_new_keys(location, autojump_clock):
    keys, reports = [], []

    async def run(operation, key):
        keys.append(key)
        with trio.CancelScope(shield=True):
            await trio.sleep(10)
        return key

    def react(state: int, report: str, ctx: wow.Context):
        reports.append(report)
        return state

    def work(state):
        alarm = wow.Timer(datetime(2025, 1, 2, tzinfo=UTC), "alarm")
        return {"run": wow.Run("job")} | ({} if state else {"alarm": alarm})

    async with wow.open_runtime(location) as runtime:
        boxes = await runtime.deploy(box(int, work=work, react=react), operations={str: run})
        await boxes.create("b-1", 0)
        await trio.sleep(1)
        await boxes.erase("b-1")
        await boxes.create("b-1", 1)
        await trio.sleep(3 * 86400)
    assert len(set(keys)) == 2
    assert reports == keys[1:]


@pytest.mark.parametrize("stored", [False, True])
async def test_a_crash_in_an_erase_leaves_the_old_life_whole_or_gone(tap, autojump_clock, stored):
    async with tap.open_runtime(snapshot_every=2) as runtime:
        diaries = await runtime.deploy(diary(str))
        for number in range(3):
            await diaries.send("d-1", "old", request_id=f"r-{number}")
        await trio.sleep(1)
        if stored:
            tap.error_after_commit = wow.OutcomeUnknown("the power went")
        else:
            tap.errors["commit"] = wow.OutcomeUnknown("the power went")
        with pytest.raises(wow.OutcomeUnknown):
            await diaries.erase("d-1")
    tap.error_after_commit = None
    async with tap.open_runtime() as runtime:
        diaries = await runtime.deploy(diary(str))
        assert (await diaries.send("d-1", "old", request_id="r-0")).duplicate is not stored
        assert await diaries.read("d-1") == (1 if stored else 3)


@pytest.fixture(params=["{}/wow.db", "journal:{}/journal"])
def on_files(request, tmp_path):
    return request.param.format(tmp_path)
