"""Tests that import trio-asyncio, and so need a process of their own: see test_libraries.py."""

import asyncio
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import pytest
import trio
from aiohttp import web
from bank import Deposit, account

import wow
from wow.aio import from_asyncio

sys.path.append(str(Path(__file__).parents[2] / "docs/tutorials"))
from order import ORDER, Charge, Charged, Closed, Email, Pay, Place, email

# From Python 3.12, trio-asyncio subclasses asyncio's deprecated child watcher as it is imported.
pytestmark = pytest.mark.filterwarnings("ignore:.*ChildWatcher:DeprecationWarning")


@asynccontextmanager
async def serving(handler):
    async def start():
        runner = web.ServerRunner(web.Server(handler, handler_cancellation=True))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    async with wow.aio.open_loop():
        runner = await from_asyncio(start)()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/"
        finally:
            await from_asyncio(runner.cleanup)()


@from_asyncio
async def post(url, key=""):
    async with aiohttp.ClientSession(raise_for_status=True) as session:  # noqa: SIM117
        async with session.post(url, data=key) as response:
            return await response.text()


async def test_an_operation_calls_aiohttp_and_is_retried_with_its_key():
    keys = []

    async def provider(request):
        keys.append(await request.text())
        return web.Response(status=500 if len(keys) == 1 else 200, text="approved")

    async def charge(operation, key):
        return Charged(await post(url, key) == "approved")

    async with serving(provider) as url, wow.open_runtime("memory:") as runtime:
        orders = await runtime.deploy(ORDER, operations={Charge: charge, Email: email})
        await orders.create("o", Place(5))
        await orders.send("o", Pay("card"))
        async for state in orders.watch("o"):
            if isinstance(state, Closed):
                break
    assert (state, len(keys), len(set(keys))) == (Closed("paid"), 2, 1)


async def test_cancelling_an_operation_hangs_up_its_request():
    arrived, hung_up = trio.Event(), trio.Event()

    async def provider(request):
        arrived.set()
        try:
            await asyncio.Event().wait()
        finally:
            hung_up.set()

    async with serving(provider) as url, wow.open_runtime("memory:") as runtime:
        orders = await runtime.deploy(ORDER, operations={Charge: lambda _, key: post(url, key)})
        await orders.create("o", Place(5))
        await orders.send("o", Pay("card"))
        await arrived.wait()
        assert not hung_up.is_set()
        await orders.erase("o")
        await hung_up.wait()


async def test_a_librarys_exception_leaves_the_loop_as_itself():
    async def provider(request):
        return web.Response(status=404)

    with pytest.raises(aiohttp.ClientResponseError):
        async with serving(provider) as url:
            await post(url)


async def test_a_cancellation_waits_for_asyncio_to_clean_up_and_leaves_plain():
    steps = []

    async def slow_to_stop():
        try:
            scope.cancel()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            steps.append("cleaned up")

    with trio.CancelScope() as scope, pytest.raises(trio.Cancelled):
        async with wow.aio.open_loop():
            try:
                await from_asyncio(slow_to_stop)()
            finally:
                steps.append("returned")
    assert steps == ["cleaned up", "returned"]


async def test_a_cancellation_from_within_asyncio_is_an_ordinary_failure():
    async def cancels_itself():
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    async with wow.aio.open_loop():
        with pytest.raises(RuntimeError, match="cancelled by other asyncio code"):
            await from_asyncio(cancels_itself)()


async def test_a_consumer_calls_aiohttp():
    received = []

    async def webhook(request):
        received.append(await request.text())
        return web.Response()

    async with serving(webhook) as url, wow.open_runtime("memory:") as runtime:
        accounts = await runtime.deploy(account)
        await accounts.consumers.subscribe("hook", lambda record: post(url, record.id))
        await accounts.send("a", Deposit(1))
        await accounts.consumers.wait_for("hook")
    assert received == ["a"]
