"""The eventsourcing library on SQLite, set up to be as fast as it can be."""

import random
import time
from itertools import islice

import msgspec
from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event
from eventsourcing.persistence import Transcoder


class Account(Aggregate):
    def __init__(self):
        self.balance = 0

    @event("Deposited")
    def deposit(self, cents):
        self.balance += cents


class MsgpackTranscoder(Transcoder):
    def encode(self, obj):
        return msgspec.msgpack.encode(obj)

    def decode(self, data):
        return msgspec.msgpack.decode(data)


class Bank(Application):
    def construct_transcoder(self):
        return MsgpackTranscoder()


def open_bank(directory):
    return Bank(
        env={
            "PERSISTENCE_MODULE": "eventsourcing.sqlite",
            "SQLITE_DBNAME": str(directory / "peer.db"),
            "AGGREGATE_CACHE_MAXSIZE": "0",
            "AGGREGATE_CACHE_FASTFORWARD": "n",
            "DEEPCOPY_FROM_AGGREGATE_CACHE": "n",
        }
    )


def deposit_all(bank, ids, per_save):
    remaining = iter(ids)
    while chunk := list(islice(remaining, per_save)):
        touched = {}
        for id in chunk:
            touched[id] = account = bank.repository.get(id)
            account.deposit(1)
        bank.save(*touched.values())


def open_accounts(bank, aggregates):
    accounts = [Account() for _ in range(aggregates)]
    bank.save(*accounts)
    return [account.id for account in accounts]


def deposits(directory, *, aggregates, count, per_save=1):
    bank = open_bank(directory)
    ids = open_accounts(bank, aggregates)
    chosen = random.choices(ids, k=count)
    start = time.perf_counter()
    deposit_all(bank, chosen, per_save)
    elapsed = time.perf_counter() - start
    reopened = open_bank(directory)
    assert sum(reopened.repository.get(id).balance for id in ids) == count
    return count / elapsed


def replay(directory, *, count):
    bank = open_bank(directory)
    [id] = open_accounts(bank, 1)
    deposit_all(bank, [id] * count, per_save=1000)
    reopened = open_bank(directory)
    start = time.perf_counter()
    account = reopened.repository.get(id)
    elapsed = time.perf_counter() - start
    assert account.balance == count
    return count / elapsed
