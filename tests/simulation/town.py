"""The programs that the simulation runs wow on. They record whatever would betray a fault."""

from datetime import datetime, timedelta

import attrs
import trio

import wow


@attrs.frozen
class Move:
    tag: str  # unique, so that one applied twice, or not at all, shows
    cents: int


def decide(balance: int, move: Move, ctx: wow.Context) -> list[Move]:
    if balance + move.cents < 0:
        raise wow.Rejected("short", balance=balance)
    return [move]


async def decide_slowly(balance: int, move: Move, ctx: wow.Context) -> list[Move]:
    await trio.sleep(0.01 * (move.cents % 3))
    return decide(balance, move, ctx)


def evolve(balance: int, move: Move) -> int:
    return balance + move.cents


def is_rich(balance: int) -> bool:
    return balance >= 20


ACCOUNT = wow.Aggregate(
    "account",
    initial=0,
    decide=decide,
    evolve=evolve,
    indexes={"balance": lambda balance: balance},
    topics={"rich": is_rich},
)
VAULT = wow.Aggregate("vault", initial=0, decide=decide_slowly, evolve=evolve)
NOTE = wow.Aggregate(
    "note",
    initial=0,
    decide=decide,
    evolve=evolve,
    indexes={"total": abs},
    topics={"rich": is_rich},
)


def decide_with_a_defect(balance: int, move: Move, ctx: wow.Context) -> list[Move]:
    if move.cents % 2:
        raise ZeroDivisionError
    return [move]


async def decide_slowly_with_a_defect(balance: int, move: Move, ctx: wow.Context) -> list[Move]:
    await trio.sleep(0.01)
    return decide_with_a_defect(balance, move, ctx)


TILL, SLOW_TILL, DEFECTIVE_TILL, SLOW_DEFECTIVE_TILL = (
    wow.Aggregate("till", initial=0, decide=it, evolve=evolve)
    for it in (decide, decide_slowly, decide_with_a_defect, decide_slowly_with_a_defect)
)


def award_points(record):
    return [wow.Command(VAULT, "points", Move(f"{record.event.tag}/{n}", n)) for n in (1, 2)]


@attrs.frozen
class Transfer:
    tag: str
    source: str
    cents: int
    stage: str = "taking"


def begin_transfer(transfer: Transfer, ctx: wow.Context) -> Transfer:
    return transfer


def ignore(transfer: Transfer, message: None, ctx: wow.Context) -> Transfer:
    return transfer


def transfer_work(it: Transfer) -> dict[str, wow.Work]:
    if it.stage == "taking":
        program, id, cents, then = ACCOUNT, it.source, -it.cents, "giving"
    elif it.stage == "giving":
        program, id, cents, then = TILL, "a", it.cents, "done"
    else:
        return {}
    move = Move(f"{it.tag}/{it.stage}", cents)
    return {it.stage: wow.Send(program, id, move, accepted=then, rejected=lambda _: "refused")}


def advance(transfer: Transfer, stage: str, ctx: wow.Context) -> Transfer:
    return attrs.evolve(transfer, stage=stage)


TRANSFER = wow.Entity(
    "transfer", init=begin_transfer, update=ignore, work=transfer_work, react=advance
)


@attrs.frozen
class Job:
    """It is quoted for while open. A timer closes it, and it is then charged, mailed and filed."""

    id: str
    closes: datetime
    stage: str = "open"
    revision: int = 0
    log: tuple[str, ...] = ()


@attrs.frozen
class Quote:
    id: str
    revision: int


@attrs.frozen
class Charge:
    id: str


@attrs.frozen
class Mail:
    id: str


def open_job(seconds: float, ctx: wow.Context) -> Job:
    return Job(ctx.id, ctx.now + timedelta(seconds=seconds))


def revise(job: Job, seconds: float, ctx: wow.Context) -> Job:
    if job.stage != "open":
        raise wow.Rejected("closed")
    log = job.log if ctx.now < job.closes else (*job.log, "revised after its time")
    closes = job.closes + timedelta(seconds=seconds)
    return attrs.evolve(job, closes=closes, revision=job.revision + 1, log=log)


def job_work(job: Job) -> dict[str, wow.Work]:
    if job.stage == "open":
        quote = wow.Run(Quote(job.id, job.revision), droppable=True)
        return {"quote": quote, "close": wow.Timer(job.closes, "closed")}
    if job.stage == "closed":
        return {"charge": wow.Run(Charge(job.id))}
    if job.stage == "charged":
        return {"mail": wow.RunOnce(Mail(job.id), unknown="perhaps mailed")}
    if job.stage.endswith("mailed"):
        record = Transfer(job.id, "", 0, "done")
        return {"file": wow.Create(TRANSFER, job.id, record, accepted="filed", rejected=repr)}
    return {}


def react(job: Job, report: Quote | str, ctx: wow.Context) -> Job:
    if isinstance(report, Quote):
        is_current = job.stage == "open" and report.revision == job.revision
        return job if is_current else attrs.evolve(job, log=(*job.log, "stale quote"))
    early = ("closed early",) if report == "closed" and ctx.now < job.closes else ()
    return attrs.evolve(job, stage=report, log=(*job.log, *early, report))


def react_with_a_defect(job: Job, report: Quote | str, ctx: wow.Context) -> Job:
    if report in ("charged", "mailed"):
        raise ZeroDivisionError
    return react(job, report, ctx)


def job_program(name, react, *, migrations=(), **indexes):
    return wow.Entity(
        name,
        init=open_job,
        update=revise,
        work=job_work,
        react=react,
        indexes={"stage": lambda job: job.stage, **indexes},
        migrations=migrations,
    )


JOB = job_program("job", react)
DEFECTIVE_JOB = job_program("job", react_with_a_defect)
RENAMED_JOB = job_program(
    "task",
    react,
    migrations=[wow.Migration(lambda name, fields: (name, fields))],
    steps=lambda job: len(job.log),
)
