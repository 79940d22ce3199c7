"""A new consumer reads a stored log to its end, decoded, in pages of 1,000."""

import random
import time

import wow

from . import commands, peer_eventsourcing

AGGREGATES = 1000
PAGE = 1000


async def consume(location, *, count):
    """The cursor is made durable after each batch, which the peer does not do."""
    async with wow.open_runtime(location) as runtime:
        accounts = await runtime.deploy(commands.ACCOUNT)
        await commands.fill(accounts, commands.random_requests(count, AGGREGATES))
    async with wow.open_runtime(location) as runtime:
        accounts = await runtime.deploy(commands.ACCOUNT)
        start, cents = time.perf_counter(), 0
        async with accounts.consume("total", batch_size=PAGE) as batches:
            async for batch in batches:
                for record in batch:
                    cents += record.event.cents
                await batch.ack()
                if cents >= count:
                    break
        elapsed = time.perf_counter() - start
        assert (cents, (await accounts.consumers.list())[0].lag) == (count, 0)
    return count / elapsed


def peer(directory, *, count):
    bank = peer_eventsourcing.open_bank(directory)
    ids = peer_eventsourcing.open_accounts(bank, AGGREGATES)
    peer_eventsourcing.deposit_all(bank, random.choices(ids, k=count), per_save=1000)
    reopened = peer_eventsourcing.open_bank(directory)
    start, cents, position = time.perf_counter(), 0, AGGREGATES
    while page := reopened.recorder.select_notifications(position + 1, PAGE):
        for notification in page:
            cents += reopened.mapper.to_domain_event(notification).cents
        position = page[-1].id
    elapsed = time.perf_counter() - start
    assert cents == count
    return count / elapsed
