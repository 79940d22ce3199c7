import json
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import bank
import pytest
import trio
from bank import Account, Deposit

import wow


@pytest.fixture
def location(tmp_path):
    return tmp_path / "bank.db"


async def test_a_second_runtime_is_locked_out_and_the_first_goes_on(deployed):
    async with deployed() as accounts:
        with pytest.raises(wow.StoreLockedError):
            async with deployed():
                pass
        assert (await accounts.send("a", Deposit(1))).version == 1


async def test_another_reader_sees_the_events_as_plain_rows(location, deployed):
    async with deployed() as accounts:
        await accounts.send("a-1", Deposit(4321))
        with closing(sqlite3.connect(location)) as reader:
            [row] = reader.execute("SELECT * FROM events")
    assert all(text in str(row) for text in ("a-1", "Deposited", "4321"))


async def test_a_foreign_file_is_refused_untouched(location, deployed):
    with closing(sqlite3.connect(location)) as other:
        other.execute("CREATE TABLE notes (text)")
    content, threads = location.read_bytes(), set(threading.enumerate())
    with pytest.raises(wow.StoreError, match=r"bank\.db"):
        async with deployed():
            pass
    assert location.read_bytes() == content
    assert set(threading.enumerate()) <= threads


FILLER = """
import json, resource, sys, trio, wow
from bank import Deposit, account

async def main():
    answered, errors = 0, []
    async with wow.open_runtime(sys.argv[1]) as runtime:
        accounts = await runtime.deploy(account)
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
        while len(errors) < 2:
            try:
                await accounts.send("a", Deposit(1), request_id=str(answered), sender="x" * 1000)
                answered += 1
            except (wow.StoreError, wow.OutcomeUnknown) as error:
                errors.append((type(error).__name__, str(error)))
    print(json.dumps([answered, errors]))

trio.run(main)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_fails_commands_clearly_and_loses_nothing_answered(location, deployed):
    env = os.environ | {"PYTHONPATH": str(Path(bank.__file__).parent)}
    output = subprocess.check_output([sys.executable, "-c", FILLER, location], env=env, timeout=60)
    answered, ((_, first), (kind, later)) = json.loads(output)
    assert answered > 0
    assert "account 'a'" in first
    assert kind == "StoreError"
    assert "open the runtime again" in later

    async def retry():
        async with deployed() as accounts:
            await accounts.send("a", Deposit(1), request_id=str(answered), sender="x" * 1000)
            return await accounts.read("a")

    assert trio.run(retry) == Account(answered + 1)
