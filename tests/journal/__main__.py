"""Update one entity many times, and check that its directory stays bounded.

python -m tests.journal [UPDATES]
"""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path

import trio

import wow

CALLERS = 250
# Compaction starts past ten files. Its output, the spares and a new segment come on top.
BOUND_BYTES = 16 * 10 * 2**20


def init(text: str, ctx: wow.Context) -> tuple[int, str]:
    return 0, text


def update(state: tuple[int, str], text: str, ctx: wow.Context) -> tuple[int, str]:
    return state[0] + 1, text


def size_of(directory):
    total = 0
    for path in directory.iterdir():
        with suppress(FileNotFoundError):  # reclaimed meanwhile
            total += path.stat().st_size
    return total


async def main(directory, updates):
    rounds, largest = updates // CALLERS, 0

    async def call(notes, measures):
        nonlocal largest
        for n in range(rounds):
            await notes.send("note", f"{n:500}")
            if measures:
                largest = max(largest, size_of(directory))

    async with wow.open_runtime(f"journal:{directory}", keep_receipts=1, sweep=1) as runtime:
        notes = await runtime.deploy(wow.Entity("note", init=init, update=update))
        await notes.create("note", "")
        async with trio.open_nursery() as nursery:
            for caller in range(CALLERS):
                nursery.start_soon(call, notes, caller == 0)
        count, _ = await notes.read("note")
    print(f"{count:,} updates of 500 bytes; the directory peaked at {largest / 2**20:.0f} MiB")
    assert count == rounds * CALLERS
    assert largest < BOUND_BYTES


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("updates", type=int, nargs="?", default=1_000_000)
    with tempfile.TemporaryDirectory() as directory:
        trio.run(main, Path(directory, "store"), parser.parse_args().updates)
