"""Node processes move money, while the worst is done to them and to their database."""

import signal
import subprocess
import sys
import time
from collections import Counter

import paying_node
import trio
from paying_node import ACCOUNT, ACCOUNTS, OPTIONS, Advanced, Debited, Notify

import wow

PATIENCE_SECONDS = 40  # Only a test that has already failed waits this long.


class Nodes:
    def __init__(self, postgres, url, directory):
        self.postgres, self.url, self.directory = postgres, url, directory
        self.schema = url.rpartition("=")[2]
        self.processes = {}

    def add(self, name):
        diary = self.directory / name
        diary.touch()
        url = f"{self.url}&application_name=node-{name}"
        command = [sys.executable, paying_node.__file__, url, name, diary]
        self.processes[name] = subprocess.Popen(command, stdin=subprocess.PIPE)

    def noted(self, verb, names=None):
        texts = [(self.directory / name).read_text() for name in names or self.processes]
        lines = [line.partition(" ") for text in texts for line in text.splitlines()]
        return [rest for first, _, rest in lines if first == verb]

    def wait_until_shared_by(self, *names):
        """Until these alone have the lanes, in even shares, and each has paid some more."""
        before = {name: len(self.noted("paid", [name])) for name in names}
        shares = [(OPTIONS["partitions"] // len(names),)] * len(names)
        query = f"SELECT count(*) FROM {self.schema}.leases WHERE role = '' GROUP BY node"
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (
            all(len(self.noted("paid", [name])) > before[name] + 15 for name in names)
            and self.postgres.execute(query) == shares
        ):
            assert time.monotonic() < deadline
            assert all(self.processes[name].poll() is None for name in names)
            time.sleep(0.05)

    def cut_connections(self, name):
        return self.postgres.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s",
            f"node-{name}",
        )

    def stop(self, name):
        self.processes[name].communicate(timeout=PATIENCE_SECONDS)
        assert self.processes[name].returncode == 0


async def finish_and_read(url):
    """Finish what the nodes left, and give every record, and what was notified and consumed."""
    notified, consumed = [], []

    async def notify(operation, key):
        notified.append(operation.payment)
        return Advanced(operation.payment, "notified")

    async def consume(record):
        consumed.append(f"{record.id} {record.version}")

    with trio.fail_after(PATIENCE_SECONDS):
        async with wow.open_runtime(url, **OPTIONS) as runtime:
            accounts = await runtime.deploy(ACCOUNT, operations={Notify: notify})
            await accounts.consumers.subscribe("audit", consume)
            for id in ACCOUNTS:
                async for account in accounts.watch(id):
                    if not account.paying:
                        break
            await accounts.consumers.wait_for("audit")
            assert sum([(await accounts.read(id)).cents for id in ACCOUNTS]) == 0
            return [it for id in ACCOUNTS for it in await accounts.history(id)], notified, consumed


def test_no_failure_of_nodes_or_database_loses_or_repeats_anything(postgres, new_url, tmp_path):
    nodes = Nodes(postgres, new_url(), tmp_path)
    try:
        for name in "abc":
            nodes.add(name)
        nodes.wait_until_shared_by("a", "b", "c")

        nodes.processes["b"].send_signal(signal.SIGSTOP)
        nodes.wait_until_shared_by("a", "c")
        nodes.processes["b"].send_signal(signal.SIGCONT)
        nodes.wait_until_shared_by("a", "b", "c")

        for name in "cacb":
            assert nodes.cut_connections(name)
            nodes.wait_until_shared_by("a", "b", "c")

        postgres.crash()
        postgres.start()
        nodes.wait_until_shared_by("a", "b", "c")

        nodes.processes["a"].kill()
        nodes.wait_until_shared_by("b", "c")
        nodes.add("d")
        nodes.wait_until_shared_by("b", "c", "d")
        for name in "bcd":
            nodes.stop(name)
    finally:
        for process in nodes.processes.values():
            process.kill()
            process.stdin.close()
            process.wait()

    records, notified, consumed = trio.run(finish_and_read, nodes.url)
    debited = {it.event.payment for it in records if isinstance(it.event, Debited)}
    assert debited >= set(nodes.noted("paid"))
    assert nodes.noted("withdrawn") and debited.isdisjoint(nodes.noted("withdrawn"))
    stages = Counter((it.event.payment, getattr(it.event, "stage", "credited")) for it in records)
    every_stage = "debited", "due", "credited", "sent", "notified"
    assert stages == {(payment, stage): 1 for payment in debited for stage in every_stage}
    assert set(Counter(nodes.noted("notified") + notified).values()) == {1}
    assert {*nodes.noted("consumed"), *consumed} == {f"{it.id} {it.version}" for it in records}
    assert all(nodes.noted("consumed", [name]) for name in "abcd")
