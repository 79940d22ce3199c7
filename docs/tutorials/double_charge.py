"""A simulation finds the double charge in a runner that ignores its idempotency key."""

import uuid
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from order import ORDER, Charge, Charged, Closed, Email, Emailed, Pay, Place

import wow
from wow_testing import Simulation, SimulationFailed, simulate


class Provider:
    """A fake payment provider. Like a real one, it charges once for each key."""

    def __init__(self) -> None:
        self.charges: dict[str, int] = {}

    async def charge(self, cents: int, *, key: str) -> None:
        self.charges.setdefault(key, cents)
        await trio.sleep(0.2)  # The reply is on its way.


ChargeWith = Callable[[Provider, Charge, str], Awaitable[Charged]]


async def careless(provider: Provider, operation: Charge, key: str) -> Charged:
    await provider.charge(operation.cents, key=uuid.uuid4().hex)
    return Charged(approved=True)


async def careful(provider: Provider, operation: Charge, key: str) -> Charged:
    await provider.charge(operation.cents, key=key)
    return Charged(approved=True)


async def email(operation: Email, key: str) -> Emailed:
    return Emailed(surely=True)


def buying_boots(charge: ChargeWith) -> Callable[[Simulation], Awaitable[None]]:
    async def scenario(simulation: Simulation) -> None:
        provider = Provider()  # It is outside the app, so it outlives the crashes.
        operations: wow.Runners = {Charge: partial(charge, provider), Email: email}

        async def app(runtime: wow.Runtime) -> None:
            orders = await runtime.deploy(ORDER, operations=operations)
            await orders.create("boots", Place(9000), request_id="place")
            try:
                await orders.send("boots", Pay("card-1"), request_id="pay")
            except wow.Rejected:
                return  # The machine was down for so long that the order lapsed.
            async for order in orders.watch("boots"):
                if isinstance(order, Closed):
                    return

        await simulation.run(app)
        lapsed = simulation.states(ORDER)["boots"] == Closed("lapsed")
        charged = list(provider.charges.values())
        assert charged == ([] if lapsed else [9000]), f"charged {charged}"

    return scenario


if __name__ == "__main__":
    try:
        simulate(buying_boots(careless), seeds=range(100))
    except SimulationFailed as failure:
        print(failure)
    simulate(buying_boots(careful), seeds=range(100))
    print("\nWith the key passed on, 100 seeds pass.")
