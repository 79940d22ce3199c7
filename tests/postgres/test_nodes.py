"""Two runtimes on one store. They share a process, and know of each other only by the database."""

from contextlib import AsyncExitStack, asynccontextmanager

import attrs
import pytest
import trio
import trio.testing
from bank import Account, Deposit, Deposited, Divide, Withdraw, account, define, slow_account, start

import wow
from wow._runtime.reading.sweep import sweep

IDS = [f"id-{number}" for number in range(24)]
PARTITIONS = 4
PATIENCE_SECONDS = 20  # Only a test that has already failed waits this long.


@pytest.fixture
def url(new_url):
    return new_url()


@pytest.fixture
def node(url):
    @asynccontextmanager
    async def node(program=account, **options):
        with trio.fail_after(PATIENCE_SECONDS):
            async with wow.open_runtime(url, partitions=PARTITIONS, **options) as runtime:
                yield await runtime.deploy(program)

    return node


@pytest.fixture
def pair(node):
    """Two handles, and an id whose lane is with the second."""

    @asynccontextmanager
    async def pair(program=account):
        async with node(program) as here, node(program) as there:
            await until(lambda: owned_by(there) and len(owned_by(here) + owned_by(there)) == 24)
            yield here, there, owned_by(there)[0]

    return pair


def owned_by(handle):
    return [id for id in IDS if handle._deployment.owns(id)]


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await trio.sleep(0.005)


async def test_a_forwarded_command_is_answered_as_a_local_one_is(pair):
    async with pair() as (here, there, id):
        first = await here.send(id, Deposit(5), request_id="r", sender="ann")
        assert first == wow.Committed(1, (Deposited(5),))
        for handle in here, there:
            again = await handle.send(id, Deposit(5), request_id="r", sender="ann")
            assert again == wow.Committed(1, (Deposited(5),), duplicate=True)
        with pytest.raises(wow.Rejected, match="insufficient") as rejection:
            await here.send(id, Withdraw(6))
        assert rejection.value.details == {"balance": 5}
        with pytest.raises(wow.RequestReusedError):
            await here.send(id, Deposit(6), request_id="r", sender="ann")
        with pytest.raises(wow.VersionConflict):
            await here.send(id, Deposit(1), expected_version=0)
        with pytest.raises(wow.DefectError, match="ZeroDivisionError"):
            await here.send(id, Divide(0))
        [record] = await here.history(id)
        assert (record.request_id, record.sender) == ("r", "ann")


async def test_a_forwarded_command_may_have_numbers_past_64_bits(pair):
    async with pair() as (here, _, id):
        assert (await here.send(id, Deposit(1), request_id="r", keep_receipt=10**30)).version == 1
        with pytest.raises(wow.VersionConflict):
            await here.send(id, Deposit(1), expected_version=10**30)


async def test_a_read_on_either_node_sees_every_answered_write(pair):
    async with pair() as (here, there, id):
        for cents in range(1, 20):
            await (here, there)[cents % 2].send(id, Deposit(1))
            assert await there.read(id) == await here.read(id) == Account(cents)


async def test_a_watch_and_a_query_follow_another_nodes_writes(pair):
    async with pair(define(indexes={"cents": lambda it: it.cents})) as (here, there, id):
        watch = here.watch(id)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(there.send, id, Deposit(7))
            assert await anext(watch) == Account(7)
        assert [it.id for it in (await here.query("cents", equal=7)).matches] == [id]


async def test_a_forwarded_command_that_is_cancelled_or_late_never_happens(pair):
    async with pair(slow_account) as (here, there, id):
        with trio.move_on_after(0.1) as scope:
            await here.send(id, Deposit(1, pause=3600.0))
        assert scope.cancelled_caught
        with pytest.raises(wow.Withdrawn):
            await here.send(id, Deposit(2, pause=3600.0), within=0.1)
        assert (await here.send(id, Deposit(4))).version == 1
        assert await there.read(id) == Account(4)


async def test_a_race_between_withdrawing_and_answering_has_one_winner(pair):
    answered = []

    async def send(within):
        with trio.move_on_after(within):
            answered.append(await here.send(id, Deposit(1)))

    async with pair() as (here, there, id):
        for _ in range(20):
            async with trio.open_nursery() as nursery:
                for step in range(20):
                    nursery.start_soon(send, step / 2000)
        assert (await there.send(id, Deposit(1))).version == len(answered) + 1


async def test_a_crash_withdraws_what_the_node_has_forwarded(node):
    async with node(slow_account) as there, trio.open_nursery() as callers:
        with trio.CancelScope() as crash:
            async with node(slow_account) as here:
                await until(lambda: owned_by(here))
                id = owned_by(there)[0]
                call = await start(callers, here.send, id, Deposit(1, pause=3600.0))
                await until(lambda: id in there._deployment.lanes)
                crash.cancel()
        assert (await there.send(id, Deposit(2))).version == 1
    assert isinstance(call.outcome, wow.ClosedError)


async def test_a_pipeline_keeps_its_order_as_nodes_come_and_go(node):
    async def come_and_go():
        for _ in range(3):
            async with node() as other:
                await until(lambda other=other: other._deployment.lanes)
        finished.set()

    finished, sent = trio.Event(), 0
    async with node() as accounts, trio.open_nursery() as nursery:
        nursery.start_soon(come_and_go)
        async with accounts.open_pipeline(window=100) as pipeline:
            while not finished.is_set():
                for id in IDS[:8]:
                    await pipeline.send(id, Deposit(1), expected_version=sent)
                sent += 1
        assert [await accounts.read(id) for id in IDS[:8]] == [Account(sent)] * 8


async def test_a_planned_stop_hands_over_at_once_and_no_old_state_is_used(node):
    async with node(lease=3600, passivate=0) as staying:
        for id in IDS:
            await staying.send(id, Deposit(1))
        async with node(lease=3600) as leaving:
            await until(lambda: owned_by(leaving))
            for id in IDS:
                await leaving.send(id, Deposit(1))
        assert {(await staying.send(id, Deposit(1))).version for id in IDS} == {3}


async def test_a_node_whose_lease_was_taken_commits_and_answers_nothing_under_it(
    node, url, postgres
):
    async with node(lease=3600) as stale:
        await stale.send("a", Deposit(1))
        # Without a word to it, as if it had been frozen: no announcement reaches the dead.
        schema = url.rpartition("=")[2]
        postgres.execute(
            f"UPDATE {schema}.nodes SET expires = '2000-01-01'; DELETE FROM {schema}.members; "
            f"DELETE FROM {schema}.leases"
        )
        async with node() as successor:
            await successor.send("a", Deposit(10))
            assert (await stale.send("a", Withdraw(11))).version == 3


async def test_an_id_is_erased_from_any_node(pair):
    async with pair() as (here, there, id):
        await there.send(id, Deposit(1))
        assert await here.resume(id) == "not suspended"
        assert (await here.erase(id), await here.erase(id)) == (True, False)
        assert await there.version(id) == 0


async def test_a_consumer_is_shared_and_cannot_be_removed_while_it_runs(node):
    seen = [], []

    def handler(records):
        async def handle(record):
            records.append((record.id, record.version))

        return handle

    async with node(lease=0.5) as here, node(lease=0.5) as there:
        first = await here.consumers.subscribe("audit", handler(seen[0]))
        await there.consumers.subscribe("audit", handler(seen[1]))
        sent = []
        while not all(seen):
            sent += [(id, (await here.send(id, Deposit(1))).version) for id in IDS]
            await there.consumers.wait_for("audit")
            assert {*seen[0], *seen[1]} == set(sent)
        await first.stop()
        with pytest.raises(trio.BusyResourceError, match="another node"):
            await here.consumers.remove("audit")


async def test_an_id_parked_on_one_node_is_resumed_from_another(node):
    broken, handled = True, trio.Event()

    async def handle(record):
        assert not broken
        handled.set()

    async with node() as here, node() as there:
        await there.consumers.subscribe("audit", handle, retry=wow.Retry(attempts=1))
        await here.send("a", Deposit(1))
        with pytest.raises(wow.Suspended):
            await here.consumers.wait_for("audit")
        broken = False
        assert await here.consumers.resume("audit") == 1
        await handled.wait()


async def test_a_node_with_older_migrations_stops_stepping_and_misreads_nothing(node):
    newer = define(migrations=[wow.Migration.rename_type("Credited", "Deposited")])
    async with node() as old:
        await old.send("a", Deposit(1))
        async with node(newer) as new:
            await until(lambda: owned_by(new) == IDS)
            assert (await new.send("a", Deposit(1))).version == 2
            with pytest.raises(wow.DefinitionError, match="newer migrations"):
                await old.send("a", Deposit(1))
            with pytest.raises(wow.DefinitionError, match="newer code"):
                await old.read("a")
        assert not owned_by(old)


async def test_after_a_rename_messages_under_the_old_name_reach_the_new_one(node, url):
    renames = {"account": "wallet"}
    async with node() as old, trio.open_nursery() as callers:
        await old.send("a", Deposit(1))
        async with wow.open_runtime(url, partitions=PARTITIONS, renames=renames) as runtime:
            await until(lambda: not owned_by(old))
            call = await start(callers, old.send, "a", Deposit(2))
            wallets = await runtime.deploy(define("wallet"))
            await until(lambda: call.outcome != "in flight")
            assert call.outcome.version == 2
            assert await wallets.read("a") == Account(3)


async def test_a_message_that_no_node_can_take_is_withdrawn(node, url):
    async with node(lease=0.2) as old:
        async with wow.open_runtime(url, partitions=PARTITIONS, renames={"account": "wallet"}):
            await until(lambda: not owned_by(old))
        with pytest.raises(wow.Withdrawn, match="other code has been deployed"):
            await old.send("a", Deposit(1))


async def test_a_new_index_is_built_for_the_ids_of_every_node(node):
    indexed = define(indexes={"cents": lambda it: it.cents})
    async with node() as old:
        for id in IDS:
            await old.send(id, Deposit(1))
        async with node(indexed) as first, node(indexed) as second:
            await old.send(IDS[0], Deposit(1))
            assert await first.sum("cents") == await second.sum("cents") == len(IDS) + 1


async def test_nodes_that_start_at_once_agree_on_the_tables_and_the_programs(node):
    async def run(name):
        async with node(define(name)) as handle:
            versions[name] = (await handle.send("a", Deposit(1))).version

    versions = {}
    async with trio.open_nursery() as nursery:
        for name in "abcd":
            nursery.start_soon(run, name)
    assert versions == dict.fromkeys("abcd", 1)


@attrs.frozen
class Charge:
    pass


async def test_a_partition_does_not_move_while_it_has_a_run_once_running(url):
    def init(flags: int, ctx: wow.Context) -> str:
        return "charging"

    def update(state: str, message: str, ctx: wow.Context) -> str:
        return message

    async def charge(operation, key):
        running.append(key)
        await go.wait()
        return "charged"

    def work(state):
        return {"charge": wow.RunOnce(Charge(), unknown="lost")} if state == "charging" else {}

    running, go = [], trio.Event()
    order = wow.Entity("order", init=init, update=update, react=update, work=work)
    with trio.fail_after(PATIENCE_SECONDS):
        async with AsyncExitStack() as stack:

            async def add_node():
                opening = wow.open_runtime(url, partitions=PARTITIONS, lease=2)
                runtime = await stack.enter_async_context(opening)
                return await runtime.deploy(order, operations={Charge: charge})

            first = await add_node()
            for id in IDS:
                await first.create(id, 0)
            await until(lambda: len(running) == len(IDS))
            second = await add_node()
            await first._deployment.kernel.cluster.leases.next_round()
            assert not owned_by(second)
            go.set()
            await until(lambda: owned_by(second))
            for id in IDS:
                async for state in second.watch(id):
                    if state != "charging":
                        break
                assert state == "charged"


async def test_nodes_that_stop_together_finish_each_others_messages(node):
    async def run(callers):
        async with node(slow_account, drain=3600) as handle:
            handles.append(handle)
            await until(lambda: len(handles) == 2 and all(map(owned_by, handles)))
            calls.extend([await start(callers, handle.send, id, Deposit(1, 0.05)) for id in IDS])
            await trio.testing.wait_all_tasks_blocked()

    handles, calls = [], []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run, nursery)
        nursery.start_soon(run, nursery)
    assert sorted(call.outcome.version for call in calls) == [1] * len(IDS) + [2] * len(IDS)


async def test_a_node_passes_over_a_program_that_another_is_sweeping(node):
    def cents(account: Account) -> int:
        return account.cents

    published = define(topics={"cents": cents})
    async with node(published) as here, node(published, drop_unread_topics=True) as there:
        await here.send("a", Deposit(1))
        kernel, log = there._deployment.kernel, there._deployment.listing.topics["cents"]
        async with here._deployment.kernel.readers.excluding_sweeps(1, wait=True):
            await sweep(kernel)
            assert kernel.storage.store.count_log(log, 0) == 1
        while kernel.storage.store.count_log(log, 0):
            await sweep(kernel)


async def test_a_sweep_that_has_lost_its_lock_prunes_nothing(node, url, postgres, monkeypatch):
    def cents(account: Account) -> int:
        return account.cents

    async with node(define(topics={"cents": cents}), drop_unread_topics=True) as here:
        await here.send("a", Deposit(1))
        kernel, log = here._deployment.kernel, here._deployment.listing.topics["cents"]
        store, prune = kernel.storage.store, kernel.storage.store.prune

        def prune_after_a_freeze(*arguments):
            postgres.execute(f"DELETE FROM {url.rpartition('=')[2]}.leases WHERE program = 0")
            prune(*arguments)
            left.append(store.count_log(log, 0))

        left = []
        monkeypatch.setattr(store, "prune", prune_after_a_freeze)
        await sweep(kernel)
    assert left == [1]


def define_relay(is_broken=lambda: False):
    """An entity that sends to the id that it is created with."""

    def init(to: str, ctx: wow.Context) -> str:
        return to

    def update(state: str, message: str, ctx: wow.Context) -> str:
        assert not is_broken()
        return message

    def react(state: str, report: str, ctx: wow.Context) -> str:
        return report

    def work(state):
        send = wow.Send(relay, state, "heard", accepted="delivered", rejected=lambda _: "refused")
        return {"send": send} if state in IDS else {}

    relay = wow.Entity("relay", init=init, update=update, react=react, work=work)
    return relay


async def test_a_node_drains_while_a_send_is_about_to_be_forwarded(node):
    relay = define_relay()
    async with node(relay) as there:
        async with node(relay) as here:
            await until(lambda: owned_by(here) and len(owned_by(here) + owned_by(there)) == 24)
            sender, receiver = owned_by(here)[0], owned_by(there)[0]
            await there.create(receiver, "waiting")
            here._deployment.kernel.cluster.mail.outbox.post = list  # so that it is still at home
            await here.create(sender, receiver)
            await until(lambda: receiver in here._deployment.lanes)
        async for state in there.watch(sender):
            if state == "delivered":
                break
        assert (await there.read(receiver), await there.version(receiver)) == ("heard", 2)


async def test_a_send_goes_on_once_its_receiver_on_another_node_is_resumed(pair):
    broken = True
    relay = define_relay(lambda: broken)
    async with pair(relay) as (here, there, receiver):
        sender = owned_by(here)[0]
        await here.create(receiver, "waiting")
        await here.create(sender, receiver)
        await until(lambda: here._deployment.lanes[sender].parked)
        assert await here.resume(receiver) == "suspended again"
        broken = False
        assert await here.resume(receiver) == "resumed"
        async for state in there.watch(sender):
            if state == "delivered":
                break
        assert (await here.read(receiver), await here.version(receiver)) == ("heard", 2)


async def test_a_node_whose_commit_failed_leaves_no_call_waiting(node, url, postgres):
    async with node(slow_account, lease=0.5) as accounts:
        postgres.execute(f"ALTER TABLE {url.rpartition('=')[2]}.records ADD CHECK (false)")
        async with trio.open_nursery() as callers:
            call = await start(callers, accounts.send, "a", Deposit(1, pause=3600.0))
            with pytest.raises(wow.StoreError):
                await accounts.send("b", Deposit(1))
        assert isinstance(call.outcome, wow.StoreError)


async def test_a_node_whose_commit_failed_withdraws_what_it_has_forwarded(node, url, postgres):
    async with node(slow_account) as there, node(slow_account, lease=0.5) as here:
        await until(lambda: owned_by(here))
        id = owned_by(there)[0]
        postgres.execute(f"ALTER TABLE {url.rpartition('=')[2]}.records ADD CHECK (false)")
        async with trio.open_nursery() as callers:
            call = await start(callers, here.send, id, Deposit(1, pause=3600.0))
            await until(lambda: id in there._deployment.lanes)
            with pytest.raises(wow.StoreError):
                await here.send(owned_by(here)[0], Deposit(1))
        assert isinstance(call.outcome, wow.StoreError)


async def test_a_load_that_its_partition_has_left_behind_is_not_used(node):
    async def run_and_stall(call):
        del loader.run
        result = await loader.run(call)
        fetched.set()
        await go.wait()
        return result

    fetched, go = trio.Event(), trio.Event()
    async with node() as first, trio.open_nursery() as callers:
        loader = first._deployment.kernel.storage.loader
        loader.run = run_and_stall
        id = max(IDS, key=first._deployment.partition_of)
        call = await start(callers, first.send, id, Deposit(1))
        await fetched.wait()
        async with node():
            await until(lambda: call.outcome != "in flight")
        await until(lambda: id in owned_by(first))
        later = await start(callers, first.send, id, Deposit(1))
        go.set()
        await until(lambda: later.outcome != "in flight")
        assert (call.outcome.version, later.outcome.version) == (1, 2)


async def test_a_new_index_has_the_ids_that_old_code_made_before_it_heard(node):
    async with node(lease=3600) as old:
        cluster = old._deployment.kernel.cluster
        cluster._act_on = lambda news: None
        await cluster.leases.next_round()
        async with node(define(indexes={"cents": lambda it: it.cents})) as new:
            with trio.move_on_after(0.2):  # long enough for a rebuild that does not wait
                await new.count("cents")
            await old.send("a", Deposit(7))
            await cluster.leases.next_round()
            assert await new.sum("cents") == 7
