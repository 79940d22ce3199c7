import trio
from agenda import AWAITING, OTHER, Said, begin, heard, hold, item, send, until_heard

import wow

DAY = 86400


async def test_a_send_applies_once_and_names_its_origin(running, program, autojump_clock):
    async with running(OTHER) as (runtime, origins):
        receivers = await runtime.deploy(program)
        await begin(receivers, "b")
        await begin(origins, "a", send("x", "b", program.name, lasts=True))
        await trio.sleep(DAY)
        await origins.send("a", Said("y"))
        await trio.sleep(DAY)
        assert await heard(origins) == ["x accepted", "y"]
        receiver = await receivers.read("b")
        assert (receiver.heard, receiver.senders) == (("x",), ("other/a",))


async def test_refusals_come_back_as_rejections(running, autojump_clock):
    async with running() as (_, agendas):
        await begin(agendas, "b")
        await begin(
            agendas,
            "a",
            send("rude", "b"),
            send("lost", "nobody"),
            item("create", "twin", to=("agenda", "b")),
            item("create", "child", to=("agenda", "c")),
        )
        await trio.sleep(1)
        assert sorted(await heard(agendas)) == [
            "child accepted",
            "lost not found",
            "rude refused",
            "twin already exists",
        ]
        assert await heard(agendas, "b") == await heard(agendas, "c") == []


async def test_ids_that_send_to_each_other_and_to_themselves_do_not_deadlock(running, program):
    ids = "abcd"
    async with running(program, lane_capacity=1, max_operations=1, retry=0.001) as (_, agendas):
        for id in ids:
            await begin(agendas, id)
        async with trio.open_nursery() as nursery:
            for id in ids:
                sends = [send(f"{id}{to}", to, program.name) for to in ids]
                nursery.start_soon(agendas.send, id, hold(*sends))
        for id in ids:
            expected = [f"{it}{id}" for it in ids] + [f"{id}{it} accepted" for it in ids]
            assert sorted(await until_heard(agendas, id, 8)) == sorted(expected)


async def test_a_full_receiver_is_tried_again_without_holding_a_slot(running, autojump_clock):
    async with running(lane_capacity=1) as (runtime, origins), trio.open_nursery() as nursery:
        receivers = await runtime.deploy(AWAITING)
        nursery.start_soon(receivers.send, "b", Said("slow"))
        await trio.sleep(59)
        await begin(origins, "a", send("x", "b", "awaiting"))
        await trio.sleep(0.995)
        assert (runtime.statistics().refused, runtime.statistics().running_operations) == (100, 0)
        await trio.sleep(0.02)
        assert await heard(receivers, "b") == ["slow", "x"]


async def test_sends_to_a_program_not_yet_deployed_wait_at_no_cost(running, autojump_clock):
    ids = [str(n) for n in range(50)]
    async with running(max_operations=2, capacity=3) as (runtime, origins):
        for id in ids:
            await begin(origins, id, item("create", "x", to=("other", id)))
        await begin(origins, "a", item("run", "job"))
        await trio.sleep(100)
        parked = runtime.statistics()
        assert (parked.activations, parked.running_operations) == (0, 0)
        assert await heard(origins) == ["job"]
        await trio.sleep(DAY)
        assert runtime.statistics() == parked
        await runtime.deploy(OTHER)
        await trio.sleep(0.001)
        assert [await heard(origins, id) for id in ids] == [["x accepted"]] * len(ids)


async def test_parked_sends_and_slow_operations_together_do_not_poll(running, jobs, autojump_clock):
    jobs.script("slow", 200, 200, 200)
    async with running(max_operations=2, capacity=1, cache_bytes=0) as (runtime, origins):
        for n in range(20):
            await begin(origins, f"parked-{n}", send("x", "b", "other"))
        for n in range(3):
            await begin(origins, f"slow-{n}", item("run", "slow"))
    jobs.script("slow", 200, 200, 200)
    async with running(max_operations=2, capacity=1, cache_bytes=0) as (runtime, origins):
        await trio.sleep(100)
        assert runtime.statistics().activations == 3


async def test_sends_to_a_suspended_receiver_wait_at_no_cost_and_apply_once(
    running, program, bugs, autojump_clock
):
    bugs.add(("b", "first"))
    async with running(OTHER) as (runtime, origins):
        receivers = await runtime.deploy(program)
        await begin(receivers, "b")
        for text in ("first", "second"):
            await begin(origins, text, send(text, "b", program.name))
            await trio.sleep(100)
        suspension = (await receivers.inspect("b")).suspension
        assert (suspension.sender, suspension.message["text"]) == ("other/first", "first")
        parked = runtime.statistics()
        await trio.sleep(30 * DAY)
        assert (runtime.statistics(), parked.activations) == (parked, 0)
        bugs.clear()
        assert await receivers.resume("b") == "resumed"
        await trio.sleep(0.001)
        assert sorted(await heard(receivers, "b")) == ["first", "second"]
        for text in ("first", "second"):
            assert await heard(origins, text) == [f"{text} accepted"]


async def test_a_discarded_message_is_a_rejection_to_its_sender(
    running, program, bugs, autojump_clock
):
    bugs.add(("b", "x"))
    async with running(OTHER) as (runtime, origins):
        await begin(await runtime.deploy(program), "b")
        await begin(origins, "a", send("x", "b", program.name))
        await trio.sleep(1)
    async with running(program) as (_, receivers):
        assert await receivers.discard("b") == "discarded"
    bugs.clear()
    await trio.sleep(30 * DAY)
    async with running(OTHER) as (runtime, origins):
        receivers = await runtime.deploy(program)
        await trio.sleep(1)
        assert (await heard(origins), await heard(receivers, "b")) == (["x discarded"], [])


async def test_a_receipt_outlives_keep_receipts_until_the_origin_commits(
    tap, running, autojump_clock
):
    commit = tap.commit

    def fail_after_the_delivery(changes, now):
        result = commit(changes, now)
        if any(change.id == "b" for change in changes):
            tap.errors["commit"] = wow.StoreError("the disk is full.")
        return result

    async with tap.open_runtime(keep_receipts=1) as runtime:
        others = await runtime.deploy(OTHER)
        await begin(others, "b")
        tap.commit = fail_after_the_delivery
        await begin(others, "a", send("x", "b", "other"))
        await trio.sleep(1)
        assert (await heard(others, "a"), await heard(others, "b")) == ([], ["x"])
    await trio.sleep(365 * DAY)
    async with tap.open_runtime(keep_receipts=1) as runtime:
        tap.commit = commit
        others = await runtime.deploy(OTHER)
        await trio.sleep(10)
        assert (await heard(others, "a"), await heard(others, "b")) == (["x accepted"], ["x"])
        now = runtime._kernel.clock.seconds()
        receipts, _ = tap.scan_receipts(b"", 100)
        assert [receipt for _, receipt in receipts if receipt.expires > now] == []


async def test_a_caller_cannot_collide_with_a_send(running, autojump_clock):
    async with running() as (runtime, origins):
        await begin(origins, "a", send("x", "b", "other"))
        key = (await origins.inspect("a")).work["x"].idempotency_key
    async with running(OTHER) as (runtime, others):
        await begin(others, "b")
        await others.send("b", Said("caller"), request_id=key, sender="agenda/a")
        await others.send("b", Said("caller"), request_id=key)
    async with running() as (runtime, origins):
        others = await runtime.deploy(OTHER)
        await trio.sleep(1)
        assert await heard(others, "b") == ["caller", "caller", "x"]


async def test_an_aggregate_sends_too(running, program, autojump_clock):
    async with running(program) as (runtime, origins):
        await runtime.deploy(OTHER)
        await begin(origins, "a", item("create", "x", to=("other", "b")))
        await trio.sleep(1)
        assert await heard(origins) == ["x accepted"]
