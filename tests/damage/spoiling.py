"""Single bytes changed, and tails cut, in each file of a small store."""

import logging
import os
import random
import signal
from collections import Counter
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import trio

import wow

from .shop import PROCESSES, Shop, Site, Tally, TimerMissed, audit

# How the store was left. In the last, its mark has not kept up with its second run.
ENDINGS = "closed", "crashed", "crashed-unmarked"
PATIENCE_SECONDS = 20
_SILENT_CUT = AssertionError("commits past the mark were cut without a warning")


def spoil_each_file(kind, directory, ending, sample=None, seed=0):
    """Change every byte, and cut at every 61st. With `sample`, so many of each in each file."""
    site, chance = Site(kind, directory / "live", small=True), random.Random(seed)
    files, tally, payments = _leave_a_store(site, ending)
    outcomes = Counter()
    for name, content in files.items():
        for what, spoiled in _spoilings(content, sample, chance):
            site.replace_files(files | {name: spoiled})
            outcome = _outcome(site, tally, payments)
            if outcome is _SILENT_CUT and _ends_between_frames(name, spoiled, content):
                outcome = "cut between two writes, unseen"
            if isinstance(outcome, Exception):
                outcome = f"FAILED {name} {what}: {outcome!r}"
            outcomes[outcome] += 1
    return outcomes


def _ends_between_frames(name, spoiled, content):
    """Such a WAL is, byte for byte, that of a crash which came earlier."""
    is_whole = not spoiled or (len(spoiled) - 32) % (24 + 4096) == 0
    return name.endswith("-wal") and len(spoiled) < len(content) and is_whole


def _spoilings(content, sample, chance):
    offsets, cuts = range(len(content)), range(0, len(content), 61)
    if sample is not None:
        used = [offset for offset in offsets if content[offset]]  # most of a small store is zeros
        offsets = chance.sample(used, min(sample, len(used)))
        cuts = offsets[: 1 + sample // 10]
    for offset in offsets:
        byte = content[offset] ^ chance.choice([1 << chance.randrange(8), chance.randrange(1, 256)])
        yield f"byte {offset} = {byte}", content[:offset] + bytes([byte]) + content[offset + 1 :]
    for size in {*cuts, 0, len(content) - 1} if content else ():
        yield f"cut to {size}", content[:size]


def _outcome(site, tally, payments):
    """The name of an allowed outcome, or else an exception."""
    with _warnings() as warnings:
        try:
            held = audit(site, tally)
        except wow.CorruptStoreError:
            return "reported"
        except TimerMissed as error:  # a timer has no caller to raise anything in
            return "reported in the log" if any(map(_tells_of_damage, warnings)) else error
        except Exception as error:
            return error
    if held == payments:
        return "intact"
    if warnings:
        return "cut with a warning"
    return _SILENT_CUT


def _tells_of_damage(record):
    text = record.getMessage()
    return record.levelno >= logging.ERROR and ("is damaged" in text or "CorruptStoreError" in text)


@contextmanager
def _warnings():
    handler, logger = BufferingHandler(10_000), logging.getLogger("wow")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _leave_a_store(site, ending):
    """Its files, the tally to audit it by, and how many payments it holds."""
    tally = Tally(4)
    site.replace_files({})
    trio.run(_trade, site, tally, 5, False)
    marked = site.mark.read_bytes(), tally.answered[:], tally.acked[:]
    process = PROCESSES.Process(target=trio.run, args=(_trade, site, tally, 2, ending != "closed"))
    process.start()
    process.join()
    assert process.exitcode == (0 if ending == "closed" else -signal.SIGKILL)
    files, payments = site.files(), sum(tally.answered)
    if ending == "crashed-unmarked":
        files[site.mark.name], tally.answered[:], tally.acked[:] = marked
    assert audit(site, tally) == payments
    return files, tally, payments


async def _trade(site, tally, rounds, crash):
    async with site.open_runtime() as runtime:
        shop = await Shop.deploy(runtime, tally)
        for number in range(rounds):
            if number == rounds - 1:
                await shop.consume(forever=False)
            for id in tally.ids:
                mark = site.mark.read_bytes()
                await shop.pay(id)
        if crash:
            with trio.fail_after(PATIENCE_SECONDS):  # an idle runtime brings its mark up to date
                while site.mark.read_bytes() == mark:  # noqa: ASYNC110
                    await trio.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
