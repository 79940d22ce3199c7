"""The workloads, each as wow's side and its peer's. A side is (module, function, arguments)."""

from typing import NamedTuple


class Workload(NamedTuple):
    title: str
    wow: tuple[str, str, dict]
    peer: tuple[str, str, dict]


def _deposits(callers, aggregates, count):
    return "commands", "deposits", {"callers": callers, "aggregates": aggregates, "count": count}


def _peer_deposits(aggregates, count=6_000, per_save=1):
    arguments = {"aggregates": aggregates, "count": count, "per_save": per_save}
    return "peer_eventsourcing", "deposits", arguments


WORKLOADS = {
    "spread": Workload(
        "256 callers, 1,000 aggregates", _deposits(256, 1000, 200_000), _peer_deposits(1000)
    ),
    "batched": Workload(
        "the same; peer saves 256 at a time",
        _deposits(256, 1000, 200_000),
        _peer_deposits(1000, count=60_000, per_save=256),
    ),
    "hot": Workload("256 callers, one aggregate", _deposits(256, 1, 200_000), _peer_deposits(1)),
    "alone": Workload("one caller", _deposits(1, 1000, 6_000), _peer_deposits(1000)),
    "consumer": Workload(
        "a consumer catching up, decoded",
        ("catching_up", "consume", {"count": 200_000}),
        ("catching_up", "peer", {"count": 100_000}),
    ),
    "orders": Workload(
        "orders, placed to emailed (DBOS)",
        ("orders", "orders", {"callers": 256, "count": 20_000}),
        ("peer_dbos", "orders", {"count": 600}),
    ),
    "replay": Workload(
        "replay of 50,000 events",
        ("commands", "replay", {"count": 50_000}),
        ("peer_eventsourcing", "replay", {"count": 50_000}),
    ),
}
