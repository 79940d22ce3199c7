"""Commits over a connection that fails at the worst moment."""

import select
import socket
import socketserver
import threading
from contextlib import closing, suppress

import pytest
import trio
from bank import Deposit, account, slow_account, start

import wow
from wow._stores.locations import store_opener
from wow_testing.store_contract import event, whole_stream

PATIENCE_SECONDS = 20  # Only a test that has already failed waits this long.


class Relay(socketserver.BaseRequestHandler):
    """Passes bytes on, and does what the proxy's `fault` says to the next that carry the mark."""

    def handle(self):
        proxy, fault = self.server, None
        with socket.create_connection(proxy.target) as server, suppress(OSError):
            while not proxy.is_down:
                source = select.select([self.request, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if source is self.request and b"marked" in data:
                    fault, proxy.fault = proxy.fault, None
                if fault == "lose the request" or (source is server and fault == "lose the answer"):
                    return
                if source is server and fault == "go down":
                    proxy.is_down = True
                elif not (source is server and fault == "fall silent"):
                    (server if source is self.request else self.request).sendall(data)


@pytest.fixture
def proxy(postgres):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.target, proxy.fault, proxy.is_down = ("127.0.0.1", postgres.port), None, False
        thread = threading.Thread(target=proxy.serve_forever, args=[0.01])
        thread.start()
        yield proxy
        proxy.shutdown()
        thread.join()


@pytest.fixture
def store(proxy, new_url):
    with closing(store_opener(new_url(port=proxy.server_address[1], patience=2))()) as store:
        store.commit([event("a", 1)], 0)
        yield store


@pytest.mark.parametrize("fault", ["lose the request", "lose the answer", "fall silent"])
def test_a_commit_in_doubt_is_settled_and_applies_once(store, proxy, fault):
    proxy.fault = fault
    assert store.commit([event("a", 2, b"marked")], 0).conflicts == {}
    assert proxy.fault is None
    assert whole_stream(store, "a") == [b"[1]", b"[2]"]


def test_the_outcome_is_unknown_only_if_it_cannot_be_read_back(store, proxy):
    proxy.fault = "go down"
    with pytest.raises(wow.OutcomeUnknown):
        store.commit([event("a", 2, b"marked")], 0)
    with pytest.raises(wow.StoreError):
        store.last_position()
    proxy.is_down = False
    assert whole_stream(store, "a") == [b"[1]", b"[2]"]
    with pytest.raises(wow.StoreError, match="Open it again"):
        store.commit([event("a", 3)], 0)


async def test_no_call_outwaits_the_patience_and_the_node_says_that_it_has_failed(proxy, new_url):
    url = new_url(port=proxy.server_address[1], patience=1)
    async with wow.open_runtime(url) as runtime:
        accounts = await runtime.deploy(account)
        await accounts.send("a", Deposit(1))
        proxy.is_down = True
        with pytest.raises(wow.OutcomeUnknown):
            await accounts.send("a", Deposit(1))
        with pytest.raises(wow.StoreError):
            await accounts.read("b")
        assert not runtime.health().ok


async def test_a_forwarded_call_ends_if_the_database_goes_away_while_it_waits(
    proxy, postgres, new_url
):
    url = new_url()
    schema = url.rpartition("=")[2]
    by_proxy = postgres.url(schema, port=proxy.server_address[1], patience=0.5)
    async with (
        wow.open_runtime(url, partitions=1, drain=0) as owner,
        wow.open_runtime(by_proxy, partitions=1, lease=1) as sender,
    ):
        there, here = await owner.deploy(slow_account), await sender.deploy(slow_account)
        with trio.move_on_after(PATIENCE_SECONDS) as patience:
            async with trio.open_nursery() as callers:
                call = await start(callers, here.send, "a", Deposit(1, pause=3600.0))
                while "a" not in there._deployment.lanes:  # noqa: ASYNC110
                    await trio.sleep(0.005)
                cluster = sender._kernel.cluster
                await cluster.leases.next_round()
                async with cluster.mail._exchanging:  # so that no exchange meets the outage
                    proxy.is_down = True
        assert not patience.cancel_called
        assert isinstance(call.outcome, wow.OutcomeUnknown)
