"""A Trio application that calls asyncio libraries."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

import wow


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="trio-asyncio does not run there")
def test_aiohttp_works_through_trio_asyncio():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("with_aiohttp.py")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr


async def test_a_call_with_no_loop_says_to_open_one():
    with pytest.raises(RuntimeError, match="open_loop"):
        await wow.aio.from_asyncio(asyncio.sleep)(0)


async def test_a_missing_trio_asyncio_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "trio_asyncio", None)
    with pytest.raises(ImportError, match=r"wow\[asyncio\]"):
        async with wow.aio.open_loop():
            pytest.fail("opened")
