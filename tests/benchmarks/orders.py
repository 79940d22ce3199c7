"""wow's side of the order workload: the tutorial's order, from placed to emailed."""

import os
import time

import trio

import wow
from docs.tutorials.order import ORDER, Charge, Charged, Closed, Email, Emailed, Pay, Place


async def orders(location, *, callers, count):
    """Each caller places an order, pays, and waits for its email before it places the next."""
    requests = [(n, os.urandom(16).hex(), os.urandom(16).hex()) for n in range(1, count + 1)]
    remaining, charges, emailed = iter(requests), [], {}

    async def charge(operation, key):
        charges.append(key)
        return Charged(approved=True)

    async def email(operation, key):
        emailed.pop(operation.cents).set()
        return Emailed(surely=True)

    async def caller(handle):
        for n, placing, paying in remaining:
            done = emailed[n] = trio.Event()
            await handle.create(f"order-{n}", Place(n), request_id=placing)
            await handle.send(f"order-{n}", Pay("card"), request_id=paying)
            await done.wait()

    # The drain is timed too, since it commits the last reports.
    async with wow.open_runtime(location) as runtime:
        handle = await runtime.deploy(ORDER, operations={Charge: charge, Email: email})
        start = time.perf_counter()
        async with trio.open_nursery() as nursery:
            for _ in range(callers):
                nursery.start_soon(caller, handle)
    elapsed = time.perf_counter() - start

    assert len(charges) == len(set(charges)) == count
    async with wow.open_runtime(location) as runtime:
        handle = await runtime.deploy(ORDER)
        for n, _, _ in requests:
            assert await handle.read(f"order-{n}") == Closed("paid")
    return count / elapsed
