"""What the tests of consumers share."""

import trio
from bank import Account, Deposit, define


def balance(state: Account) -> int:
    return state.cents


published = define(topics={"balance": balance})


async def deposit(accounts, **amounts):
    for id, each in amounts.items():
        for cents in each:
            await accounts.send(id, Deposit(cents))


def deposits_in(records):
    return [(record.id, record.event.cents) for record in records]


async def backlog(handle, name, *, ack=True, **options):
    """All that a consumer is given before it has to wait. It needs a mock clock."""
    records = []
    async with handle.consume(name, **options) as batches:
        with trio.move_on_after(1):
            async for batch in batches:
                records += batch
                if ack:
                    await batch.ack()
    return records


async def status(handle, name):
    [found] = [it for it in await handle.consumers.list() if it.name == name]
    return found


class Handler:
    """Notes the deposits that it has handled, and fails on the amounts that it is told to."""

    def __init__(self, *poison):
        self.poison = set(poison)
        self.handled = []
        self.failed_at = []

    async def __call__(self, record):
        cents = getattr(record.event, "cents", record.event)
        if cents in self.poison:
            self.failed_at.append(trio.current_time())
            raise ValueError(f"cannot take {cents}")
        self.handled.append((record.id, cents))

    async def erased(self, id):
        if id in self.poison:
            raise ValueError("cannot forget")
        self.handled.append((id, "erased"))
