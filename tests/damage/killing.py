"""`kill -9` under load."""

import random
import signal
import time
from collections import Counter

import attrs
import trio

from .shop import PROCESSES, Shop, Site, Tally, audit

ROUNDS_A_STORE = 20
PATIENCE_SECONDS = 60


def kill_rounds(kind, directory, rounds, seed=0):
    """Each round takes up the files that the last one left. The audit works on a copy."""
    chance, outcomes = random.Random(seed), Counter()
    for number in range(rounds):
        stores, age = divmod(number, ROUNDS_A_STORE)
        if not age:
            site, tally = Site(kind, directory / "live", small=bool(stores % 2)), Tally(64)
            site.replace_files({})
        before = sum(tally.answered)
        process = PROCESSES.Process(target=_trade, args=(site, tally))
        process.start()
        try:
            if age % 5 == 4:  # while it opens and recovers
                time.sleep(chance.uniform(0, 0.1))
            else:
                _wait_for_load(process, tally, before)
                time.sleep(chance.uniform(0, 0.4))
        finally:
            process.kill()
            process.join()
        assert process.exitcode == -signal.SIGKILL, "the process failed before it was killed"
        copy = attrs.evolve(site, directory=directory / "copy")
        copy.replace_files(site.files())
        unanswered = audit(copy, tally) - sum(tally.answered)
        outcomes.update(
            {
                "rounds": 1,
                "payments answered": sum(tally.answered) - before,
                "rounds that kept an unanswered commit": int(unanswered > 0),
            }
        )
    return outcomes


def _wait_for_load(process, tally, before):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while sum(tally.answered) == before:
        assert process.is_alive() and time.monotonic() < deadline, "nothing was answered"
        time.sleep(0.002)


def _trade(site, tally):
    async def main():
        async with site.open_runtime() as runtime:
            await (await Shop.deploy(runtime, tally)).trade()

    trio.run(main)
