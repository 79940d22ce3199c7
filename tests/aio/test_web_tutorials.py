"""The two web tutorials, each under its real server."""

import importlib
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

import wow

TUTORIALS = Path(__file__).parents[2] / "docs/tutorials"
SERVERS = {
    "starlette": "hypercorn --worker-class trio --bind fd://{} starlette_orders:app",
    "fastapi": "uvicorn --fd {} fastapi_orders:app",
}

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the server inherits its socket")


@contextmanager
def serving(server, store):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/orders/"
        process = subprocess.Popen(
            [sys.executable, "-m", *server.format(listener.fileno()).split()],
            cwd=TUTORIALS,
            env=os.environ | {"ORDERS_STORE": str(store)},
            pass_fds=[listener.fileno()],
        )
    with process, httpx.Client(base_url=url, timeout=30, trust_env=False) as client:
        try:
            yield client
        finally:
            client.close()
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def key(value):
    return {"Idempotency-Key": value}


@pytest.mark.parametrize("server", SERVERS.values(), ids=SERVERS)
def test_an_order_is_placed_and_paid_once_across_retries_and_a_restart(server, tmp_path):
    def place(id, cents, request):
        return client.put(id, json={"cents": cents}, headers=key(request)).status_code

    def pay(id, request):
        return client.post(f"{id}/payment", json={"card": "c"}, headers=key(request))

    with serving(server, tmp_path / "orders.db") as client:
        assert client.get("o").status_code == pay("o", "early").status_code == 404
        assert [place("o", 5, "first"), place("o", 5, "first")] == [201, 201]
        assert [place("o", 6, "first"), place("o", 5, "second")] == [422, 409]
        assert [place("free", 0, "r"), place("p", "5", "r"), place("p", 5, "k" * 2000)] == [
            409,
            422,
            400,
        ]
        assert client.put("p", content=b"{").status_code == 422
        assert client.get("o").json().keys() == {"state", "cents", "until"}
        assert pay("o", "pay").status_code == 202
        for _ in range(1000):
            if (order := client.get("o").json())["state"] == "Closed":
                break
            assert "card" not in order
            time.sleep(0.02)
        assert order == {"state": "Closed", "outcome": "paid"}

    with serving(server, tmp_path / "orders.db") as client:
        assert pay("o", "pay").status_code == 202
        again = pay("o", "again")
        assert again.status_code == 409
        assert again.json() == {"error": "Rejected", "message": "not awaiting payment"}


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (wow.Busy, 429),
        (wow.Withdrawn, 503),
        (wow.CorruptStoreError, 503),
        (wow.OutcomeUnknown, 504),
    ],
)
async def test_a_passing_failure_asks_for_a_retry_and_a_fault_hides_its_text(
    error, status, monkeypatch
):
    monkeypatch.syspath_prepend(TUTORIALS)
    response = await importlib.import_module("orders_http").refuse(None, error("/srv/orders.db"))
    assert (response.status_code, response.headers["Retry-After"]) == (status, "1")
    assert (b"orders.db" in response.body) == (status < 500)
