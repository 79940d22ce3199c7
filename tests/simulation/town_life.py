"""A workload that uses everything together, and the model that it is checked against.

Each part lives outside the app, and so remembers across crashes what it has been told. It `act`s,
lets its work `finish`, and then `audit`s. A drain and an upgrade may come after the acting.
"""

import itertools
import math
from collections import Counter, defaultdict
from contextlib import suppress

import town
import trio
from town import Move

import wow

OPTIONS = {
    "capacity": [1, 2, 10_000],
    "passivate": [0, 0.05, 30],
    "cache_count": [0, 1, math.inf],
    "snapshot_every": [1, 3, 100],
    "max_batch": [1, 32],
    "max_operations": [1, 1000],
    "lane_capacity": [2, 4096, 4096],
    "drain": [0, 0.02, 10, 10],
    "max_in_flight": [3, 65536, 65536, 65536],
    "keep_receipts": [0.05, 604_800, 604_800],  # Callers keep theirs; sends and sagas must cope.
    "sweep": [math.inf, math.inf, 0.25, 3600],
    "retry": [0.25],
    "partitions": [1, 4],
}


class Part:
    def __init__(self, simulation):
        self.simulation, self.random = simulation, simulation.random

    async def start(self, runtime, *, upgraded):
        pass

    async def act(self, runtime):
        pass

    async def straggle(self):
        """Begins, outside the app, as the old version begins its drain."""

    async def finish(self):
        pass

    async def audit(self, books):
        pass

    async def pause(self):
        if seconds := self.random.choice([0, 0, 0, 0.01, 0.02, 0.5]):
            await trio.sleep(seconds)


async def patiently(send, *arguments, **options):
    while True:
        try:
            return await send(*arguments, keep_receipt=math.inf, **options)
        except wow.Busy:
            await trio.sleep(0.25)


async def history(handle, id):
    try:
        return [record.event for record in await handle.history(id)]
    except wow.NotFound:
        return []


def balances(moves):
    return list(itertools.accumulate(move.cents for move in moves))


def records_of(moves, topic):
    """The (version, value) of all that a consumer should get for these moves."""
    if topic is None:
        return list(enumerate(moves, 1))
    flags = enumerate((balance >= 20 for balance in balances(moves)), 1)
    return [next(run) for _, run in itertools.groupby(flags, lambda it: it[1])]


class Callers(Part):
    """They retry, give up, and read. What any of them was told must stay true."""

    def __init__(self, simulation):
        super().__init__(simulation)
        choice = self.random.choice
        self.places = self.random.sample([("account", "a"), ("account", "b"), ("vault", "a")], 2)
        self.requests = [
            (choice(self.places), Move(f"r{n}", self.random.randint(-12, 20)))
            for n in range(choice([2, 4, 6]))
        ]
        self.answers = {}  # by tag: the version, or the rejection's details
        self.never = set()
        self.readings = []
        self.tags = (f"t{n}" for n in itertools.count())

    async def start(self, runtime, *, upgraded):
        self.handles = {it.name: await runtime.deploy(it) for it in (town.ACCOUNT, town.VAULT)}

    async def act(self, runtime):
        async with trio.open_nursery() as nursery:
            for place, move in self.requests:
                for _ in range(self.random.choice([0, 1] if move.tag in self.answers else [1, 2])):
                    nursery.start_soon(self.request, place, move)
            for _ in range(2):
                caller = self.random.choice(
                    [self.give_up, self.read_beside_a_write] * 2 + [self.pipe]
                )
                nursery.start_soon(caller, self.random.choice(self.places))

    async def request(self, place, move):
        await self.pause()
        await self.ask(place, move)

    async def ask(self, place, move):
        send = self.handles[place[0]].send
        try:
            committed = await patiently(send, place[1], move, request_id=move.tag)
            assert committed.events == (move,)
            answer = committed.version
        except wow.Rejected as rejection:
            answer = dict(rejection.details)
        assert self.answers.setdefault(move.tag, answer) == answer, "a retry got another answer"

    async def give_up(self, place):
        move = Move(next(self.tags), self.random.randint(1, 5))
        within = self.random.choice([math.inf, math.inf, 0, 0.005])

        async def send():
            try:
                committed = await self.handles[place[0]].send(place[1], move, within=within)
                self.answers[move.tag] = committed.version
            except wow.StoreError:
                self.never.add(move.tag)
                raise
            except (wow.Busy, wow.Withdrawn):
                pass

        await self.pause()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send)
            await self.dawdle()
            nursery.cancel_scope.cancel()
        await trio.lowlevel.checkpoint()  # After a crash, nobody is left to draw a conclusion.
        if move.tag not in self.answers:
            self.never.add(move.tag)

    async def dawdle(self):
        """Land at any point of a message's way through a lane and a commit."""
        if self.random.random() < 0.3:
            await trio.sleep(0.01)
        for _ in range(self.random.randint(0, 8)):
            await trio.lowlevel.checkpoint()

    async def straggle(self):
        async def send_into_the_drain(place):
            move = Move(next(self.tags), self.random.randint(1, 5))
            try:
                self.answers[move.tag] = (await self.handles[place[0]].send(place[1], move)).version
            except wow.OutcomeUnknown:
                pass
            except (wow.ClosedError, wow.Withdrawn, wow.Busy, wow.StoreError):
                self.never.add(move.tag)

        async with trio.open_nursery() as nursery:
            for place in self.random.choices(self.places, k=3):
                nursery.start_soon(send_into_the_drain, place)

    async def read_beside_a_write(self, place):
        await self.pause()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.ask, place, Move(next(self.tags), 3))
            await self.dawdle()
            await self.read(place)

    async def read(self, place):
        handle, id = self.handles[place[0]], place[1]
        known = [self.answers.get(move.tag) for at, move in self.requests if at == place]
        newest = max((it for it in known if isinstance(it, int)), default=0)
        version = await handle.version(id)
        assert version >= newest, "a read missed an answered write"
        assert version <= len(await history(handle, id)), "a read showed what was not yet stored"
        with suppress(wow.NotFound):
            self.readings.append((place, await handle.read(id)))
        for match in (await self.handles["account"].query("balance")).matches:
            assert match.value == match.state, "a query's state does not match its index"
            self.readings.append((("account", match.id), match.state))

    async def pipe(self, place):
        moves = [Move(next(self.tags), 1) for _ in range(3)]
        async with self.handles[place[0]].open_pipeline(window=2) as pipeline:
            for move in moves:
                await pipeline.send(place[1], move, request_id=move.tag)
        tags = [move.tag for move in await history(self.handles[place[0]], place[1])]
        versions = [tags.index(move.tag) + 1 for move in moves]
        assert versions == sorted(versions), "a pipeline lost its order"
        self.answers.update(zip((move.tag for move in moves), versions, strict=True))

    async def audit(self, books):
        versions = {move.tag: n for moves in books.values() for n, move in enumerate(moves, 1)}
        assert not self.never & set(versions), "a cancelled message took effect"
        for tag, answer in self.answers.items():
            expected = answer if isinstance(answer, int) else None
            assert versions.get(tag) == expected, f"{tag} was answered {answer}, and is not so"
        for place, move in self.requests:
            if isinstance(answer := self.answers[move.tag], dict):
                assert answer["balance"] in [0, *balances(books[place])], "a baseless rejection"
        for place, balance in self.readings:
            assert balance in balances(books[place]), "a read showed what was never stored"


class Transfers(Part):
    """Two sends in a row, to a receiver that may be suspended by one until it is fixed."""

    def __init__(self, simulation):
        super().__init__(simulation)
        self.transfers = [
            town.Transfer(f"x{n}", self.random.choice("aab"), self.random.randint(1, 15))
            for n in range(self.random.choice([1, 2, 3]))
        ]
        self.old, self.new = self.random.choice(
            [
                (town.TILL, town.TILL),
                (town.SLOW_TILL, town.SLOW_TILL),
                (town.DEFECTIVE_TILL, town.TILL),
                (town.SLOW_DEFECTIVE_TILL, town.SLOW_TILL),
            ]
        )

    async def start(self, runtime, *, upgraded):
        till = self.new if upgraded else self.old
        programs = self.random.sample([town.TRANSFER, town.ACCOUNT, till], 3)
        handles = {it: await runtime.deploy(it) for it in programs}
        self.handle, self.accounts = handles[town.TRANSFER], handles[town.ACCOUNT]
        self.tills = handles[till]

    async def act(self, runtime):
        await patiently(self.accounts.send, "a", Move("funds", 20), request_id="funds")
        for transfer in self.transfers:
            await patiently(self.handle.create, transfer.tag, transfer, request_id="begin")
        await self.pause()

    async def finish(self):
        for id in await self.tills.suspended():
            assert self.old is not self.new
            assert await self.tills.resume(id) == "resumed"
        for transfer in self.transfers:
            async for state in self.handle.watch(transfer.tag):
                if state.stage in ("done", "refused"):
                    break

    async def audit(self, books):
        moves = [*itertools.chain(*books.values()), *await history(self.tills, "a")]
        tags = Counter(move.tag for move in moves)
        for transfer in self.transfers:
            is_done = (await self.handle.read(transfer.tag)).stage == "done"
            halves = [tags[f"{transfer.tag}/{half}"] for half in ("taking", "giving")]
            assert halves == [is_done, is_done], "money was made or lost"


class Jobs(Part):
    """Timers and every kind of operation, through a defect and its fix, or a rename."""

    def __init__(self, simulation):
        super().__init__(simulation)
        self.ids = ["j0", "j1"][: self.random.choice([1, 1, 2])]
        self.old = self.random.choice([town.JOB, town.JOB, town.DEFECTIVE_JOB])
        self.new = self.random.choice([town.JOB, town.JOB, town.RENAMED_JOB])
        self.keys = defaultdict(set)
        self.mails = Counter()
        self.revisions = defaultdict(set)

    async def start(self, runtime, *, upgraded):
        self.program = self.new if upgraded else self.old
        runner = wow.Runner(self.perform, time_limit=2)
        operations = dict.fromkeys([town.Quote, town.Charge, town.Mail], runner)
        self.handle = await runtime.deploy(self.program, operations=operations)
        self.files = await runtime.deploy(town.TRANSFER)

    async def perform(self, operation, key):
        self.keys[operation].add(key)
        if isinstance(operation, town.Quote):
            await self.pause()
            return operation
        is_mail = isinstance(operation, town.Mail)
        self.mails[operation.id] += is_mail
        stored = self.simulation.states(self.program)[operation.id].stage
        self.keys[operation].add(key if stored == ("charged" if is_mail else "closed") else stored)
        await self.pause()
        luck = self.random.random()
        if luck < 0.1:
            raise ConnectionResetError
        if luck < 0.15:
            await trio.sleep_forever()
        return "mailed" if is_mail else "charged"

    async def act(self, runtime):
        async with trio.open_nursery() as nursery:
            for id in self.ids:
                nursery.start_soon(self.order, id)

    async def order(self, id):
        seconds = self.random.choice([0.02, 0.5])
        with suppress(wow.RequestReusedError, wow.Suspended):
            await patiently(self.handle.create, id, seconds, request_id="open")
        for request in "first", "second":
            await self.pause()
            with suppress(wow.Rejected, wow.Suspended):
                await patiently(self.handle.send, id, 0.01, request_id=request)
                self.revisions[id].add(request)
        await self.pause()

    async def finish(self):
        for id in await self.handle.suspended():
            assert self.old is town.DEFECTIVE_JOB
            assert await self.handle.resume(id) == "resumed"
        for id in self.ids:
            async for job in self.handle.watch(id):
                if job.stage == "filed":
                    break

    async def audit(self, books):
        for id in self.ids:
            job = await self.handle.read(id)
            mail = "mailed" if "mailed" in job.log else "perhaps mailed"
            assert job.log == ("closed", "charged", mail, "filed"), f"the job's log is {job.log}"
            assert job.revision == len(self.revisions[id]), "a revision was lost or repeated"
            assert (mail == "mailed") <= self.mails[id] <= 1, f"{self.mails[id]} mails went out"
            assert len(self.keys[town.Charge(id)]) == 1, "a charge came early, or changed its key"
            assert await self.files.version(id) == 1
        keys = [key for keys in self.keys.values() for key in keys]
        assert len(keys) == len(set(keys)) == len(self.keys), "a key was shared, or changed"
        assert await self.handle.count("stage", equal="filed") == len(self.ids)
        assert await self.handle.count("stage") == len(self.ids)
        if self.new is town.RENAMED_JOB:
            assert await self.handle.sum("steps") == 4 * len(self.ids), "a new index is wrong"


class Followers(Part):
    """A saga, a handler of a topic, or a loop that acks, behind whatever moves the accounts."""

    def __init__(self, simulation):
        super().__init__(simulation)
        self.kind = self.random.choice(["saga", "topic", "loop"])
        self.seen = defaultdict(dict)  # by id, then by version in the order first seen
        self.acked = set()

    async def start(self, runtime, *, upgraded):
        self.accounts = await runtime.deploy(town.ACCOUNT)
        await runtime.deploy(town.VAULT)
        consumers = self.accounts.consumers
        options = {"start": "beginning", "batch_size": self.random.choice([1, 2, 1000])}
        options["retry"] = wow.Retry(attempts=math.inf)
        if self.kind == "saga":
            await consumers.saga("follower", town.award_points, **options)
        elif self.kind == "topic":
            options["retry"] = wow.Retry(attempts=self.random.choice([1, 3]))
            await consumers.subscribe("follower", self.handle, topic="rich", **options)

    async def handle(self, record):
        await self.pause()
        if self.random.random() < 0.15:
            raise ConnectionResetError
        self.seen[record.id][record.version] = record.event

    async def act(self, runtime):
        for tag, cents in ("up", 25), ("down", -10):
            await patiently(self.accounts.send, "c", Move(tag, cents), request_id=tag)
        if self.kind == "loop" and not self.acked:
            await self.take_a_batch()

    async def take_a_batch(self):
        async with self.accounts.consume("follower", batch_size=3) as batches:
            with trio.move_on_after(60):
                batch = await anext(batches)
                places = {(record.id, record.version) for record in batch}
                assert not places & self.acked, "an acked record came again"
                for record in batch:
                    self.seen[record.id][record.version] = record.event
                await batch.ack()
                self.acked |= places

    async def finish(self):
        consumers = self.accounts.consumers
        while self.kind == "loop":
            if not (await consumers.list())[0].lag:
                return
            await self.take_a_batch()
        while True:
            with suppress(wow.Suspended):
                await consumers.wait_for("follower")
                return
            await consumers.resume("follower")

    async def audit(self, books):
        accounts = {id: moves for (name, id), moves in books.items() if name == "account" and moves}
        if self.kind == "saga":
            awarded = [move.tag for move in books["vault", "points"]]
            for moves in accounts.values():
                due = [f"{move.tag}/{n}" for move in moves for n in (1, 2)]
                assert [tag for tag in awarded if tag in due] == due, "the saga slipped"
            assert len(awarded) == 2 * sum(map(len, accounts.values()))
            return
        topic = "rich" if self.kind == "topic" else None
        expected = {id: records_of(moves, topic) for id, moves in accounts.items()}
        seen = {id: list(records.items()) for id, records in self.seen.items()}
        assert seen == expected, "a consumer missed a record, or got it out of order"


class Caretaker(Part):
    """Erases an id and uses it again, and sweeps and compacts under everyone's feet."""

    def __init__(self, simulation):
        super().__init__(simulation)
        self.is_erased = False
        self.scribbles = itertools.count()
        self.topic = self.random.choice([None, "rich"])
        self.mirror = {}  # by version

    async def start(self, runtime, *, upgraded):
        self.notes = await runtime.deploy(town.NOTE)
        await self.notes.consumers.subscribe(
            "mirror",
            self.copy,
            erased=self.forget,
            topic=self.topic,
            batch_size=self.random.choice([1, 1000]),
        )

    async def copy(self, record):
        await self.pause()
        self.mirror[record.version] = record.event

    async def forget(self, id):
        self.mirror.clear()

    async def scribble(self):
        for _ in range(2):
            await self.pause()
            with suppress(wow.NotFound):
                await self.notes.read("n")
            await patiently(self.notes.send, "n", Move(f"s{next(self.scribbles)}", 1))

    async def act(self, runtime):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.scribble)
            await self.renew(runtime)

    async def finish(self):
        await self.notes.consumers.wait_for("mirror")

    async def renew(self, runtime):
        if not self.is_erased:
            await patiently(self.notes.send, "n", Move("old life", 25), request_id="same")
            await self.notes.erase("n", compact=self.random.random() < 0.3)
            self.is_erased = True
        await patiently(self.notes.send, "n", Move("new life", 7), request_id="same")
        await self.pause()
        await self.random.choice([runtime.sweep, runtime.sweep, runtime.compact])()

    async def audit(self, books):
        moves = await history(self.notes, "n")
        assert [it.tag for it in moves if "life" in it.tag] == ["new life"], "an old life shows"
        assert await self.notes.read("n") == await self.notes.sum("total") == balances(moves)[-1]
        assert list(self.mirror.items()) == records_of(moves, self.topic), "a mirror is wrong"


# In the order in which they finish: consumers can catch up only once the accounts are still.
PARTS = (Callers, Transfers, Jobs, Caretaker, Followers)


async def audit_accounts(simulation, runtime):
    """Give the moves of each account, once all the ways of reading it have agreed."""
    books = defaultdict(list)
    for program in town.ACCOUNT, town.VAULT:
        for id, stored in simulation.states(program).items():
            handle = await runtime.deploy(program)
            moves = books[program.name, id] = await history(handle, id)
            assert len({move.tag for move in moves}) == len(moves), "a message applied twice"
            assert min(balances(moves)) >= 0, "two steps overlapped"
            assert await handle.read(id) == stored == balances(moves)[-1], "a state is not its fold"
    if totals := [balances(moves)[-1] for (name, _), moves in books.items() if name == "account"]:
        assert await (await runtime.deploy(town.ACCOUNT)).sum("balance") == sum(totals)
    return books


async def a_day_in_town(simulation, only=None):
    random = simulation.random
    options = {name: random.choice(values) for name, values in OPTIONS.items()}
    chosen = (
        [only] if only else random.sample(PARTS, random.choices([1, 2, 3, 5], [72, 23, 3, 2])[0])
    )
    parts = [part(simulation) for part in PARTS if part in chosen]
    simulation.note(f"{[type(part).__name__ for part in parts]} with {options}")

    async def start(runtime, *, upgraded):
        for part in parts:
            await part.start(runtime, upgraded=upgraded)

    async def act(runtime):
        async with trio.open_nursery() as nursery:
            for part in parts:
                nursery.start_soon(part.act, runtime)

    async def old_version(runtime):
        await start(runtime, upgraded=False)
        await act(runtime)
        for part in parts:
            outside.start_soon(part.straggle)
        for _ in range(3):
            await trio.lowlevel.checkpoint()

    async def new_version(runtime):
        await start(runtime, upgraded=True)
        if not has_upgrade:
            await act(runtime)
        for part in parts:
            await part.finish()
        books = await audit_accounts(simulation, runtime)
        for part in parts:
            await part.audit(books)

    # Half have no planned restart, which would hide work that a running runtime had forgotten.
    if has_upgrade := random.random() < 0.5:
        async with trio.open_nursery() as outside:
            await simulation.run(old_version, **options)
        await trio.sleep(random.choice([0, 0, 30 * 86400]))
    if any(isinstance(part, Jobs) and part.new is town.RENAMED_JOB for part in parts):
        options["renames"] = {"job": "task"}
    await simulation.run(new_version, **options)
