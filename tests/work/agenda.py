"""Programs whose state is simply the work that they were told to hold, and what they have heard."""

from datetime import datetime, timedelta

import attrs
import trio

import wow

# The id and the text of each message on which the programs raise. A fixture empties it.
BUGS = set()


@attrs.frozen
class Job:
    name: str


@attrs.frozen
class Said:
    text: str


@attrs.frozen
class Item:
    key: str
    kind: str
    text: str
    seconds: float = 0
    at: datetime | None = None
    to: tuple[str, str] = ("", "")
    lasts: bool = False  # stays in the state after it has reported


@attrs.frozen
class Hold:
    items: tuple[Item, ...] = ()
    drop: tuple[str, ...] = ()


@attrs.frozen
class Reported:
    text: str


@attrs.frozen
class Agenda:
    items: tuple[Item, ...] = ()
    heard: tuple[str, ...] = ()
    senders: tuple[str, ...] = ()


def hold(*items):
    return Hold(items)


def drop(*keys):
    return Hold(drop=keys)


def item(kind, text, *, key=None, **fields):
    return Item(key or text, kind, text, **fields)


def timer(text, seconds, **fields):
    return item("timer", text, seconds=float(seconds), **fields)


def send(text, id, program="agenda", **fields):
    return item("send", text, to=(program, id), **fields)


def work_for(item):
    job, text = Job(item.text), item.text
    match item.kind:
        case "timer":
            return wow.Timer(item.at, Reported(text))
        case "run" | "droppable":
            return wow.Run(job, droppable=item.kind == "droppable")
        case "once":
            return wow.RunOnce(job, unknown=Reported(f"{text} unknown"))
    kind, message = (wow.Send, Said(text)) if item.kind == "send" else (wow.Create, Hold())
    return kind(
        PROGRAMS[item.to[0]],
        item.to[1],
        message,
        accepted=Reported(f"{text} accepted"),
        rejected=lambda rejection: Reported(f"{text} {rejection.reason}"),
    )


def work(agenda):
    return {item.key: work_for(item) for item in agenda.items}


def chained_work(agenda):
    """The report of "first" starts a `RunOnce`."""
    follows = [item("once", "next")] if "first" in agenda.heard else []
    return work(Agenda((*agenda.items, *follows)))


def init(flags: Hold, ctx: wow.Context) -> Agenda:
    if flags.drop:
        raise wow.Rejected("nothing to drop")
    return update(Agenda(), flags, ctx)


def update(agenda: Agenda, message: Hold | Said, ctx: wow.Context) -> Agenda:
    if isinstance(message, Said):
        if message.text == "rude":
            raise wow.Rejected("refused")
        senders = (*agenda.senders, ctx.sender) if ctx.sender else agenda.senders
        return attrs.evolve(hear(agenda, message.text, ctx), senders=senders)
    gone = {*message.drop, *(it.key for it in message.items)}
    new = [attrs.evolve(it, at=it.at or ctx.now + timedelta(0, it.seconds)) for it in message.items]
    return attrs.evolve(agenda, items=(*(it for it in agenda.items if it.key not in gone), *new))


def react(agenda: Agenda, report: Reported, ctx: wow.Context) -> Agenda:
    items = tuple(it for it in agenda.items if it.lasts or it.text != report.text.split()[0])
    return attrs.evolve(hear(agenda, report.text, ctx), items=items)


def hear(agenda, text, ctx):
    if (ctx.id, text) in BUGS:
        raise ZeroDivisionError(f"a bug on {text}")
    return attrs.evolve(agenda, heard=(*agenda.heard, text))


def decide(agenda: Agenda, command: Hold | Said, ctx: wow.Context):
    return [update(agenda, command, ctx)]


async def decide_slowly(agenda: Agenda, command: Hold | Said, ctx: wow.Context):
    await trio.sleep(60 if command == Said("slow") else 0)
    return decide(agenda, command, ctx)


def evolve(agenda: Agenda, event: Agenda):
    return event


def react_with_events(agenda: Agenda, report: Reported, ctx: wow.Context):
    return [react(agenda, report, ctx)]


def entity(name="agenda", work=work):
    return wow.Entity(name, init=init, update=update, work=work, react=react)


def aggregate(name, decide):
    return wow.Aggregate(
        name, initial=Agenda(), decide=decide, evolve=evolve, work=work, react=react_with_events
    )


AGENDA, OTHER = entity(), entity("other")
CHAINED = entity(work=chained_work)
SOURCED, AWAITING = aggregate("sourced", decide), aggregate("awaiting", decide_slowly)
PROGRAMS = {it.name: it for it in (AGENDA, OTHER, SOURCED, AWAITING)}


class Jobs:
    """A runner that records its calls. A job's script holds one action for each attempt."""

    def __init__(self):
        self.scripts = {}
        self.names, self.keys, self.times, self.cancelled = [], [], [], []
        self.running = self.most_running = 0

    def script(self, name, *actions):
        """An action is seconds to take, an exception to raise, or an event to wait for."""
        self.scripts[name] = list(actions)

    async def __call__(self, job, key):
        self.names.append(job.name)
        self.keys.append(key)
        self.times.append(trio.current_time())
        action = (self.scripts.get(job.name) or [0]).pop(0)
        if isinstance(action, Exception):
            raise action
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            if isinstance(action, trio.Event):
                await action.wait()
            else:
                await trio.sleep(action)
        except trio.Cancelled:
            self.cancelled.append(job.name)
            raise
        finally:
            self.running -= 1
        return Reported(job.name)


async def begin(handle, id, *items):
    start = handle.create if isinstance(handle, wow.Entities) else handle.send
    await start(id, hold(*items))


async def heard(handle, id="a"):
    return list((await handle.read(id)).heard)


async def until_heard(handle, id, count):
    """For the real clock. Only a test that has already failed waits for long."""
    with trio.fail_after(20):
        while len(texts := await heard(handle, id)) < count:  # noqa: ASYNC110
            await trio.sleep(0.002)
    return texts
