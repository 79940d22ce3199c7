"""Consumers under a seeded mix of writes, erasures, failures, sweeps and crashes."""

import random
from collections import Counter
from itertools import count

import pytest
import trio
from bank import Annotate, Deposit, decide_slowly, define
from following import published

import wow

fund = define("fund", decide=decide_slowly)
RETRY = wow.Retry(attempts=2)


@pytest.mark.parametrize("seed", range(8))
async def test_nothing_is_lost_and_sagas_and_read_models_repeat_nothing(
    location, tmp_path, autojump_clock, seed
):
    chance, serials = random.Random(seed), count(1)
    handled, flakiness = {}, 0.4

    async def stumble():
        await trio.sleep(chance.random() / 10)
        if chance.random() < flakiness:
            raise ValueError("not now")

    async def handle(record):
        await stumble()
        handled.setdefault(record.id, {})[record.version] = record.event

    async def forget(id):
        await stumble()
        handled.pop(id, None)

    def copy_twice(record):
        if chance.random() < flakiness:
            raise ValueError("not now")
        note = Annotate(str(record.event.cents))
        pause = wow.Command(fund, "pauses", Deposit(0, pause=0.05))
        return [wow.Command(fund, "first", note), pause, wow.Command(fund, "second", note)]

    def setup(db):
        db.execute("CREATE TABLE seen (id, cents)")

    def keep(db, batch):
        db.conn.executemany("DELETE FROM seen WHERE id = ?", [[id] for id in batch.erased])
        db["seen"].insert_all({"id": it.id, "cents": it.event.cents} for it in batch)

    async def start(runtime):
        accounts, funds = await runtime.deploy(published), await runtime.deploy(fund)
        consumers, options = (
            accounts.consumers,
            {"retry": RETRY, "batch_size": chance.randint(1, 5)},
        )
        await consumers.subscribe("handler", handle, topic="balance", erased=forget, **options)
        await consumers.saga("saga", copy_twice, **options)
        return (
            accounts,
            funds,
            await consumers.read_model("model", tmp_path / "m", keep, setup=setup),
        )

    for _ in range(6):
        with trio.move_on_after(chance.uniform(0.5, 3)):
            async with wow.open_runtime(location, sweep=0.3, keep_receipts=0.1) as runtime:
                accounts, _, model = await start(runtime)
                while True:
                    id, dice = chance.choice("abcd"), chance.random()
                    if dice < 0.1:
                        await accounts.erase(id, compact=False)
                    elif dice < 0.3:
                        await accounts.consumers.resume(chance.choice(["handler", "saga"]), id)
                    elif dice < 0.32:
                        await model.rebuild()
                    else:
                        await accounts.send(id, Deposit(next(serials)))
                    await trio.sleep(chance.choice([0, 0, 0.2]))

    flakiness = 0
    async with wow.open_runtime(location) as runtime:
        accounts, funds, model = await start(runtime)
        for name in "handler", "saga", "model":
            await accounts.consumers.resume(name)
            await accounts.consumers.wait_for(name)
        stored = {
            id: [it.event.cents for it in await accounts.history(id)] for id in await accounts.ids()
        }
        rows = [(it["id"], it["cents"]) for it in await model.query("SELECT * FROM seen")]
        assert sorted(rows) == [(id, cents) for id, each in stored.items() for cents in each]
        assert {id: list(balances.values()) for id, balances in handled.items()} == {
            id: [sum(each[: n + 1]) for n in range(len(each))] for id, each in stored.items()
        }
        for copies in "first", "second":
            sent = [int(it.event.text) for it in await funds.history(copies)]
            assert set(Counter(sent).values()) == {1}
            assert all([it for it in sent if it in each] == each for each in stored.values())
