"""A really full disk: a small tmpfs, which needs the right to mount."""

import errno
import os
import random
import subprocess
from collections import Counter
from contextlib import contextmanager

import attrs
import trio

import wow

from .shop import Shop, Site, Tally, audit


class CannotMount(Exception):
    pass


@contextmanager
def small_disk(path, size_bytes):
    path.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", f"size={size_bytes}", "tmpfs", path]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise CannotMount(f"a tmpfs cannot be mounted here: {result.stderr.strip()}")
    try:
        yield path
    finally:
        subprocess.run(["umount", path], check=True)


def fill_rounds(kind, directory, rounds, seed=0):
    """Trade until the disk is full, try again while it is, then make room and go on."""
    chance, outcomes = random.Random(seed), Counter()
    with small_disk(directory / "disk", 48 << 20) as disk:
        for number in range(rounds):
            site, tally = Site(kind, disk / "live", small=bool(number % 2)), Tally(16)
            site.replace_files({})
            copy = attrs.evolve(site, directory=directory / "copy")
            ballast = disk / "ballast"
            room = chance.randrange(1 << 19)
            for before_opening in False, True:
                if before_opening:
                    _fill(ballast, 0)
                outcomes.update(trio.run(_trade_until_full, site, tally, ballast, room))
                copy.replace_files(site.files())
                audit(copy, tally)
            ballast.unlink()
            trio.run(_pay_once_more, site, tally)
            assert audit(site, tally) == sum(tally.answered)
            outcomes.update({"rounds": 1, "payments answered": sum(tally.answered)})
    return outcomes


def _fill(ballast, room):
    with ballast.open("ab", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        file.truncate(max(0, os.fstat(file.fileno()).st_size - room))


async def _trade_until_full(site, tally, ballast, room):
    failures = set()
    try:
        async with site.open_runtime() as runtime:
            shop = await Shop.deploy(runtime, tally)
            for id in tally.ids:
                await _pay(shop, id)
            if not ballast.exists():
                _fill(ballast, room)
            async with trio.open_nursery() as nursery:
                for id in tally.ids:
                    nursery.start_soon(_pay_until_refused, shop, id, failures)
    except (wow.StoreError, wow.OutcomeUnknown) as error:
        failures.add(type(error))
    assert failures and wow.CorruptStoreError not in failures
    return [f"ended in {failure.__name__}" for failure in failures]


async def _pay(shop, id):
    in_doubt = shop.tally.sent[id]
    try:
        await shop.pay(id)
    except wow.StoreError:
        shop.tally.sent[id] = in_doubt  # it promises that this try stored nothing
        raise


async def _pay_until_refused(shop, id, failures):
    try:
        while True:
            await _pay(shop, id)
    except (wow.StoreError, wow.OutcomeUnknown) as error:
        failures.add(type(error))


async def _pay_once_more(site, tally):
    async with site.open_runtime() as runtime:
        shop = await Shop.deploy(runtime, tally)
        for id in tally.ids:
            await shop.pay(id)
