"""Gets from a second process, through wow.query and through Starlette on Hypercorn.

Both servers run on Trio in this process, beside one runtime, and read the same warm accounts. Each
measurement is made by a fresh process, which checks every answer.
"""

import argparse
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

import hypercorn
import hypercorn.trio
import msgspec
import trio
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import wow
import wow.query
from tests.bank import Deposit, account
from wow.query._frames import REQUEST, RESULT, FrameParser, frame

HOST = "127.0.0.1"
ACCOUNTS = 1000  # the account a-N holds N cents
DEPTH = 256  # gets in flight on wow's one connection
HTTP_CONNECTIONS = 16


def check(answer, number):
    if answer != {"version": 1, "value": {"cents": number}}:
        raise SystemExit(f"a-{number} was read as {answer}")


async def rate(seconds, tasks, read):
    """`read(numbers)` gets each account that the shared iterator names."""
    count, began = 0, time.perf_counter()

    def numbers():
        nonlocal count
        while count % DEPTH or time.perf_counter() - began < seconds:
            count += 1
            yield count % ACCOUNTS

    shared = numbers()
    async with trio.open_nursery() as nursery:
        for _ in range(tasks):
            nursery.start_soon(read, shared)
    return count / (time.perf_counter() - began)


async def over_http(port, seconds):
    """A client that does next to nothing, so that the figure is the server's."""

    async def read(numbers):
        async with await trio.open_tcp_stream(HOST, port) as stream:
            for number in numbers:
                await stream.send_all(b"GET /account/a-%d HTTP/1.1\r\nHost: wow\r\n\r\n" % number)
                response = b""
                while not response.endswith(b"}}"):
                    response += await stream.receive_some() or sys.exit(f"HTTP gave {response}")
                check(msgspec.json.decode(response.partition(b"\r\n\r\n")[2]), number)

    return await rate(seconds, HTTP_CONNECTIONS, read)


async def with_the_client(port, seconds):
    async def read(numbers):
        for number in numbers:
            got = await client.get("account", f"a-{number}")
            check({"version": got.version, "value": got.value}, number)

    async with wow.query.open_client(HOST, port=port) as client:
        return await rate(seconds, DEPTH, read)


async def with_bare_frames(port, seconds):
    """As light a client as the HTTP one. Each reply makes room for another request."""
    template = b'{"op":"get","program":"account","id":"a-%d"}'

    async def read(numbers):
        parser, unanswered = FrameParser.of_replies(), 0
        async with await trio.open_tcp_stream(HOST, port) as stream:
            while (batch := list(islice(numbers, DEPTH - unanswered))) or unanswered:
                await stream.send_all(b"".join(frame(REQUEST, n, template % n) for n in batch))
                unanswered += len(batch)
                parser.receive(await stream.receive_some() or sys.exit("The server closed."))
                for kind, number, content in iter(parser.next_frame, None):
                    check(kind == RESULT and msgspec.json.decode(content), number)
                    unanswered -= 1

    return await rate(seconds, 1, read)


READERS = {
    "Starlette on Hypercorn": over_http,
    "wow.query, its client": with_the_client,
    "wow.query, bare frames": with_bare_frames,
}


async def serve_http(accounts, task_status):
    async def get(request):
        standing = await accounts._deployment.standing(request.path_params["id"])
        return JSONResponse({"version": standing.version, "value": {"cents": standing.state.cents}})

    config = hypercorn.Config.from_mapping(
        bind=f"{HOST}:0", loglevel="WARNING", keep_alive_max_requests=sys.maxsize
    )
    app = Starlette(routes=[Route("/account/{id}", get)])
    await hypercorn.trio.serve(app, config, task_status=task_status)


async def compare(directory, runs, seconds):
    async def measure(name, port):
        command = [sys.executable, "-m", __spec__.name, "--seconds", str(seconds)]
        process = await trio.run_process([*command, "--read", name, port], capture_stdout=True)
        return float(process.stdout)

    async with wow.open_runtime(directory / "wow.db") as runtime, trio.open_nursery() as nursery:
        accounts = await runtime.deploy(account)
        for number in range(ACCOUNTS):
            await accounts.send(f"a-{number}", Deposit(number))
        (url,) = await nursery.start(serve_http, accounts)
        async with wow.query.open_server([accounts], host=HOST, port=0) as server:
            ports = [url.rpartition(":")[2], str(server.port), str(server.port)]
            results = [
                [await measure(name, port) for name, port in zip(READERS, ports, strict=True)]
                for _ in range(runs)
            ]
        nursery.cancel_scope.cancel()
    for column, name in enumerate(READERS):
        ratio = median(rates[column] / rates[0] for rates in results)
        print(f"{name:26}{median(rates[column] for rates in results):>10,.0f}/s{ratio:>7.1f}x")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.gets", description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="paired runs to take the median of")
    parser.add_argument("--seconds", type=float, default=2, help="for each measurement")
    parser.add_argument("--read", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        name, port = options.read
        print(trio.run(READERS[name], int(port), options.seconds))
        return
    with tempfile.TemporaryDirectory(prefix="wow-benchmark-") as directory:
        trio.run(compare, Path(directory), options.runs, options.seconds)


if __name__ == "__main__":
    main()
