"""What a type checker infers and refuses. It is checked, never run.

Each ``type: ignore`` is an expected error: strict mypy fails on one that is not needed.
"""

from typing import assert_type

import attrs

import wow


@attrs.frozen
class Add:
    amount: int


@attrs.frozen
class Reset:
    pass


@attrs.frozen
class Changed:
    total: int


def decide(total: int, command: Add | Reset, ctx: wow.Context) -> list[Changed]:
    return [Changed(total + command.amount if isinstance(command, Add) else 0)]


async def decide_slowly(total: int, command: Add, ctx: wow.Context) -> list[Changed]:
    return [Changed(total + command.amount)]


def evolve(total: int, event: Changed) -> int:
    return event.total


def evolve_text(text: str, event: Changed) -> str:
    return text


COUNTER = wow.Aggregate("counter", initial=0, decide=decide, evolve=evolve)
SLOW = wow.Aggregate("slow", initial=0, decide=decide_slowly, evolve=evolve)
assert_type(COUNTER, wow.Aggregate[int, Add | Reset, Changed])
assert_type(SLOW, wow.Aggregate[int, Add, Changed])

wow.Aggregate("mismatched", initial=0, decide=decide, evolve=evolve_text)  # type: ignore[arg-type]
wow.open_runtime("memory:", drain=None)  # type: ignore[arg-type]


async def use_a_handle() -> None:
    async with wow.open_runtime("memory:") as runtime:
        counters = await runtime.deploy(COUNTER)
        assert_type(counters, wow.Aggregates[int, Add | Reset, Changed])
        assert_type((await counters.send("c", Add(1))).events, tuple[Changed, ...])
        assert_type(await counters.read("c", version=1), int)
        assert_type(await counters.history("c"), list[wow.Recorded[Changed]])
        assert_type(runtime.statistics(), wow.Statistics)

        await counters.send("c", Changed(1))  # type: ignore[arg-type]
        await counters.send(1, Add(1))  # type: ignore[arg-type]
        await counters.create("c", Add(1))  # type: ignore[attr-defined]

        async with counters.open_pipeline() as pipeline:
            await pipeline.send("c", Reset())
            await pipeline.send("c", Changed(1))  # type: ignore[arg-type]
