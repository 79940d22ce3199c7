"""A served application, and a peer that speaks the protocol from the manual alone."""

import json
import struct
from contextlib import asynccontextmanager

import trio
from bank import Deposit, account

import wow
import wow.query


@asynccontextmanager
async def serving(program=account, location="memory:", **options):
    """The account a-1 holds 5 cents."""
    async with wow.open_runtime(location) as runtime:
        handle = await runtime.deploy(program)
        await handle.send("a-1", Deposit(5))
        async with wow.query.open_server([handle], **{"port": 0} | options) as server:
            yield handle, server


def request(number, body):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return struct.pack(">IIIQ", 16 + len(content), 1, 0, number) + content


def get(id="a-1", **changes):
    return {"op": "get", "program": "account", "id": id} | changes


class Peer:
    def __init__(self, stream):
        self.stream = stream
        self.send = stream.send_all

    async def take(self, count):
        data = b""
        while len(data) < count:
            more = await self.stream.receive_some(count - len(data))
            assert more, "the connection was closed"
            data += more
        return data

    async def frame(self):
        length, version, kind = struct.unpack(">III", await self.take(12))
        assert version == 1
        content = await self.take(length - 8)
        if kind == 3:
            return kind, None, json.loads(content)
        return kind, int.from_bytes(content[:8]), json.loads(content[8:])

    async def ask(self, body, number=1):
        await self.send(request(number, body))
        return await self.frame()

    async def fatal_failure(self):
        kind, _, failure = await self.frame()
        assert (kind, set(failure)) == (3, {"error", "message"})
        assert await self.stream.receive_some() == b""
        return failure["error"]


@asynccontextmanager
async def connected(server):
    async with await trio.open_tcp_stream("127.0.0.1", server.port) as stream:
        yield Peer(stream)


async def until(condition):
    with trio.fail_after(20):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)
