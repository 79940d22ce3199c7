import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import bank
import pytest
import trio
from bank import Account, Deposit, Withdraw, account, start

import wow


async def test_a_failed_commit_takes_with_it_all_that_was_decided_on_top(tap, deployed):
    async with tap.open_runtime() as runtime:
        accounts = await runtime.deploy(account)
        await accounts.send("a", Deposit(1))
        async with trio.open_nursery() as nursery:
            tap.hold()
            calls = [await start(nursery, accounts.send, "a", Deposit(10), request_id="r")]
            await tap.wait_until_holding()
            calls += [await start(nursery, accounts.send, "a", Withdraw(n)) for n in (5, 99)]
            tap.errors["commit"] = wow.StoreError("The disk is full.")
            tap.release()
        for call in calls:
            assert isinstance(call.outcome, wow.StoreError)
            assert "account 'a'" in str(call.outcome)
        assert await accounts.read("a") == Account(1)
        with pytest.raises(wow.StoreError, match=r"account 'b'.*disk is full"):
            await accounts.send("b", Deposit(1))
        assert runtime.statistics().in_flight == 0
    async with deployed() as accounts:
        assert (await accounts.send("a", Deposit(10), request_id="r")).version == 2


async def test_a_retry_settles_an_unknown_outcome(tap, deployed, either_clock):
    async with tap.open_runtime() as runtime:
        accounts = await runtime.deploy(account)
        tap.error_after_commit = wow.OutcomeUnknown("The sync failed.")
        with pytest.raises(wow.OutcomeUnknown, match="account 'a'"):
            await accounts.send("a", Deposit(1), request_id="r")
        with pytest.raises(wow.StoreError):
            await accounts.send("a", Deposit(1))
    async with deployed() as accounts:
        assert (await accounts.send("a", Deposit(1), request_id="r")).duplicate
        assert await accounts.read("a") == Account(1)


@pytest.mark.parametrize("max_batch", [7, 1000])
async def test_nothing_is_stored_of_those_in_a_burst_who_are_told_so(tap, deployed, max_batch):
    async def send():
        with suppress(wow.StoreError):
            with pytest.raises(wow.OutcomeUnknown):
                await accounts.send("a", Deposit(1))
            in_doubt.append(1)

    in_doubt = []
    async with tap.open_runtime(max_batch=max_batch) as runtime:
        accounts = await runtime.deploy(account)
        await accounts.send("a", Deposit(1000))
        tap.error_after_commit = wow.OutcomeUnknown("The sync failed.")
        async with trio.open_nursery() as nursery:
            for _ in range(100):
                nursery.start_soon(send)
    async with deployed() as accounts:
        assert await accounts.read("a") == Account(1000 + len(in_doubt))
    assert in_doubt


async def test_a_failed_load_fails_its_caller_and_the_next_tries_again(tap, autojump_clock):
    async with tap.open_runtime(passivate=1, cache_count=0) as runtime:
        accounts = await runtime.deploy(account)
        await accounts.send("a", Deposit(1))
        await trio.sleep(2)
        tap.errors["streams"] = wow.CorruptStoreError("A checksum is wrong.")
        with pytest.raises(wow.CorruptStoreError, match=r"account 'a'.*checksum"):
            await accounts.send("a", Deposit(1))
        assert (await accounts.send("a", Deposit(1))).version == 2


@pytest.mark.parametrize("method", ["commit", "tidy"])
def test_an_unexpected_error_from_the_store_hangs_nobody(tap, method):
    async def use():
        with suppress(MemoryError, ExceptionGroup, wow.WowError):
            async with tap.open_runtime() as runtime:
                accounts = await runtime.deploy(account)
                tap.errors[method] = MemoryError()
                for _ in range(3):
                    await accounts.send("a", Deposit(1))

    # Such a hang could not be cancelled, so the run has a thread that can be left behind.
    thread = threading.Thread(target=trio.run, args=[use], daemon=True)
    thread.start()
    thread.join(5)
    assert not thread.is_alive()
    assert not tap.errors


WRITER = """
import itertools, os, sys, trio, wow
from bank import DepositEach, account

async def deposit(accounts, id):
    for n in itertools.count(1):
        answer = await accounts.send(id, DepositEach((1, 1, 1)), request_id=str(n))
        if not answer.duplicate:
            os.write(1, f"{id} {n}\\n".encode())

async def main():
    async with wow.open_runtime(sys.argv[1], snapshot_every=10) as runtime:
        accounts = await runtime.deploy(account)
        async with trio.open_nursery() as nursery:
            for id in "abcd":
                nursery.start_soon(deposit, accounts, id)

trio.run(main)
"""


def test_a_killed_process_loses_nothing_answered_and_stores_no_half_step(location, deployed):
    async def check(answered):
        async with deployed() as accounts:
            for id, n in answered.items():
                history = await accounts.history(id)
                assert len(history) in (3 * int(n), 3 * int(n) + 3)
                assert [it.request_id for it in history] == [
                    str(index // 3 + 1) for index in range(len(history))
                ]
                assert await accounts.read(id) == Account(len(history))

    command = [sys.executable, "-c", WRITER, location]
    env = os.environ | {"PYTHONPATH": str(Path(bank.__file__).parent)}
    for answers in 30, 101:
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as writer:
            lines = [writer.stdout.readline() for _ in range(answers)]
            writer.kill()
            lines += writer.stdout.readlines()
        assert all(lines)
        trio.run(check, dict(line.split() for line in lines if line.endswith("\n")))
