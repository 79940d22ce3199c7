"""DBOS on SQLite: an order is a workflow of two steps, called directly."""

import sqlite3
import time
from contextlib import closing

from dbos import DBOS


def orders(directory, *, count):
    path = directory.absolute() / "peer.db"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode=WAL")
    DBOS(
        config={
            "name": "orders",
            "system_database_url": f"sqlite:///{path}",
            "enable_otlp": False,
            "run_admin_server": False,
            "log_level": "ERROR",
        }
    )

    @DBOS.step()
    def charge(cents, card):
        return True

    @DBOS.step()
    def email(cents):
        return "paid"

    @DBOS.workflow()
    def order(cents, card):
        return email(cents) if charge(cents, card) else "declined"

    DBOS.launch()
    try:
        order(1, "card")  # The first call compiles its SQL.
        start = time.perf_counter()
        outcomes = [order(n, "card") for n in range(count)]
        elapsed = time.perf_counter() - start
        assert outcomes == ["paid"] * count
        assert len(DBOS.list_workflows(status="SUCCESS")) == count + 1
    finally:
        DBOS.destroy()
    return count / elapsed
