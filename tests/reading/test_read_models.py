import shutil
import sqlite3
import threading
from contextlib import closing, suppress

import pytest
import trio
from bank import account
from following import deposit, published

import wow


def setup(db):
    db["deposits"].create({"id": str, "cents": int})


def keep(db, batch):
    for id in batch.erased:
        db["deposits"].delete_where("id = ?", [id])
    db["deposits"].insert_all(
        {"id": it.id, "cents": getattr(it.event, "cents", it.event)} for it in batch
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.db"


@pytest.fixture
def start(path):
    async def start(accounts, handler=keep, **options):
        return await accounts.consumers.read_model("all", path, handler, setup=setup, **options)

    return start


async def amounts(model, accounts=None):
    if accounts is not None:
        await accounts.consumers.wait_for(model.name)
    return [row["cents"] for row in await model.query("SELECT cents FROM deposits")]


async def test_a_read_model_follows_writes_erasures_and_restarts(deployed, start, either_clock):
    async with deployed() as accounts:
        model = await start(accounts)
        assert await amounts(model) == []
        await deposit(accounts, a=[1], b=[2])
        assert await amounts(model, accounts) == [1, 2]
    with pytest.raises(wow.ClosedError):
        await amounts(model)
    async with deployed() as accounts:
        await accounts.erase("a")
        await deposit(accounts, a=[3])
        assert await amounts(await start(accounts), accounts) == [2, 3]


async def test_a_crash_after_the_rows_and_before_the_cursor_repeats_nothing(
    tap, start, autojump_clock, caplog
):
    async with tap.open_runtime() as runtime:
        accounts = await runtime.deploy(account)
        await deposit(accounts, a=[1, 2])

        def keep_and_break_the_store(db, batch):
            keep(db, batch)
            tap.errors["commit"] = wow.StoreError("the disk is full.")

        await start(accounts, keep_and_break_the_store, batch_size=1)
        with pytest.raises(wow.StoreError):
            await accounts.consumers.wait_for("all")
    async with tap.open_runtime() as runtime:
        accounts = await runtime.deploy(account)
        assert await amounts(await start(accounts), accounts) == [1, 2]
    assert "rebuilt" not in caplog.text


@pytest.mark.parametrize("slip", [lambda db: 1 / 0, lambda db: db.conn.commit()])
async def test_a_failed_batch_leaves_nothing_and_comes_again(deployed, start, autojump_clock, slip):
    slips = [slip]

    def handler(db, batch):
        keep(db, batch)
        for slip in slips:
            slip(db)

    async with deployed() as accounts:
        await deposit(accounts, a=range(250))
        model = await start(accounts, handler)
        await trio.sleep(1)
        assert await amounts(model) == []
        assert isinstance(model.error, ZeroDivisionError | sqlite3.DatabaseError)
        slips.clear()
        assert await amounts(model, accounts) == list(range(250))


async def test_the_old_tables_serve_and_follow_during_a_rebuild(deployed, start, path):
    held, go = threading.Event(), threading.Event()

    def handler(db, batch):
        assert threading.current_thread() is not threading.main_thread()
        keep(db, batch)
        if db.execute("PRAGMA database_list").fetchone()[2].endswith("-rebuild"):
            db.execute("UPDATE deposits SET cents = -abs(cents)")
            held.set()
            go.wait(20)

    async with deployed() as accounts:
        await deposit(accounts, a=[1])
        model = await start(accounts, handler)
        with closing(sqlite3.connect(path)) as outsider:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(model.rebuild)
                assert await trio.to_thread.run_sync(held.wait, 20)
                await deposit(accounts, a=[2])
                assert await amounts(model, accounts) == [1, 2]
                go.set()
            assert outsider.execute("SELECT sum(cents) FROM deposits").fetchall() == [(-3,)]
        await deposit(accounts, a=[3])
        assert await amounts(model, accounts) == [-1, -2, 3]
    assert [it.name for it in path.parent.glob("model*")] == ["model.db"]


async def test_a_new_version_is_built_while_the_old_one_serves(deployed, start, autojump_clock):
    def double(db, batch):
        db["deposits"].insert_all({"id": it.id, "cents": 2 * it.event.cents} for it in batch)

    async with deployed() as accounts:
        await deposit(accounts, a=[1, 2])
        await amounts(model := await start(accounts), accounts)
        await model.stop()
        model = await start(accounts, lambda db, batch: 1 / 0, version=2)
        await trio.sleep(1)
        assert await amounts(model) == [1, 2]
    async with deployed() as accounts:
        assert await amounts(await start(accounts, double, version=2), accounts) == [2, 4]


@pytest.mark.parametrize("mishap", ["deleted", "restored", "reset"])
async def test_a_file_out_of_step_is_built_again(deployed, start, path, autojump_clock, mishap):
    for cents in 1, 2:
        async with deployed() as accounts:
            await deposit(accounts, a=[cents])
            await amounts(await start(accounts), accounts)
        shutil.copy(path, f"{path}.{cents}")
    async with deployed() as accounts:
        if mishap == "deleted":
            path.unlink()
        elif mishap == "restored":
            shutil.copy(f"{path}.1", path)
        else:
            await accounts.consumers.reset("all")
        assert await amounts(await start(accounts), accounts) == [1, 2]


async def test_a_pruned_topic_is_not_rebuilt_from(deployed, start, tmp_path, autojump_clock):
    async with deployed(published) as accounts:
        model = await start(accounts, topic="balance")
        await deposit(accounts, a=[1, 2])
        await trio.sleep(301)
        with pytest.raises(wow.DefinitionError, match="'balance' has been pruned"):
            await model.rebuild()
        with pytest.raises(wow.DefinitionError, match="'balance' has been pruned"):
            await accounts.consumers.read_model("new", tmp_path / "new.db", keep, topic="balance")
        assert await amounts(model) == [1, 3]
        assert [it.name for it in await accounts.consumers.list()] == ["all"]


async def test_a_file_that_holds_something_else_is_left_alone(deployed, start, path, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("not a database, " * 100)
    async with deployed() as accounts:
        await start(accounts)
        with pytest.raises(wow.DefinitionError, match="holds something other"):
            await accounts.consumers.read_model("other", path, keep)
        with pytest.raises(wow.StoreError, match=r"notes\.txt"):
            await accounts.consumers.read_model("other", notes, keep)
        assert [it.name for it in await accounts.consumers.list()] == ["all"]


async def test_another_applications_database_keeps_every_byte(deployed, start, path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE theirs (n)")
    before = path.read_bytes()
    async with deployed() as accounts:
        with pytest.raises(wow.DefinitionError, match="was left as it is"):
            await start(accounts)
    assert path.read_bytes() == before


async def test_a_reader_cannot_write(deployed, start):
    async with deployed() as accounts:
        model = await start(accounts)
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            await model.read(lambda db: db.execute("DELETE FROM deposits"))


async def test_scripts_and_nested_transactions_work_inside_a_handler(deployed, path):
    def setup(db):
        db.executescript("CREATE TABLE deposits (id, cents); CREATE INDEX ids ON deposits (id);")

    def handler(db, batch):
        keep(db, batch)
        with suppress(ZeroDivisionError), db.atomic():
            keep(db, batch)
            raise ZeroDivisionError

    async with deployed() as accounts:
        model = await accounts.consumers.read_model("all", path, handler, setup=setup)
        await deposit(accounts, a=[1])
        assert await amounts(model, accounts) == [1]


async def test_a_cancelled_runtime_leaves_no_thread_of_a_read_model(deployed, start):
    with trio.CancelScope() as scope:
        async with deployed() as accounts:
            await start(accounts)
            await deposit(accounts, a=[1])
            scope.cancel()
    assert [it.name for it in threading.enumerate() if it.name.startswith("wow")] == []
    async with deployed() as accounts:
        assert await amounts(await start(accounts), accounts) == [1]
