"""Seeded fuzzing of the journal's reader and of the codec. Each trial is a function of its seed."""

import enum
import json
import random
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import count
from time import monotonic
from typing import Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec

import wow
from wow._codec import Codec
from wow.journal import BlockingJournal, Options

from .shop import Site


def fuzz(trial, seed=0, *, trials=None, seconds=float("inf")):
    outcomes, deadline = Counter(), monotonic() + seconds
    for each in count(seed) if trials is None else range(seed, seed + trials):
        if monotonic() > deadline:
            break
        try:
            outcomes[trial(random.Random(each))] += 1
        except Exception as error:
            outcomes[f"FAILED seed {each}: {error!r}"] += 1
    return outcomes


def mangle(content, other, chance):
    """Overwrite, zero, insert, remove or swap in a stretch, as a bad disk or a bad copy might."""
    start = chance.randrange(len(content.rstrip(b"\0")) + 1)
    size, source = chance.choice([1, 2, 4, 8, 38, 512]), chance.randrange(len(other) + 1)
    new = chance.choice(
        [chance.randbytes(size), bytes(size), b"\xff" * size, other[source : source + size], b""]
    )
    end = chance.choice([start + len(new), start + len(new), start + size, start, len(content)])
    return content[:start] + new + content[end:]


def journal_trials(directory):
    site, options = Site("journal", directory / "fuzzed"), Options(segment_bytes=1024)

    def records(**how):
        with closing(BlockingJournal(site.directory, options, **how)) as journal:
            return list(journal.load()), journal.prepared

    site.replace_files({})
    with closing(BlockingJournal(site.directory, options)) as journal:
        for id in range(40):
            transaction = journal.begin() if id % 3 else 0
            journal.add(id, 1, b"%d " % id * id, transaction)
            journal.update(id, 2, b"updated", transaction)
            if id == 38:
                journal.prepare(transaction, b"extra")
            elif transaction:
                (journal.commit if id % 4 else journal.rollback)(transaction)
            if id % 5 == 4:
                journal.try_delete(id - 4)
            journal.flush()
            if id == 20:
                journal.compact()
    files, expected = site.files(), records(read_only=True)
    # Without its mark, a journal cannot tell damage at its end from a torn write.
    names = [name for name in files if name != "mark"]

    def trial(chance):
        spoiled = dict(files)
        for name in chance.choices(names, k=chance.randint(1, 3)):
            other = files[chance.choice(names)]
            spoiled[name] = mangle(spoiled[name], other, chance) if chance.random() < 0.9 else other
        site.replace_files(spoiled)
        try:
            assert records(read_only=chance.random() < 0.5) == expected, "the records differ"
        except wow.CorruptStoreError:
            return "reported"
        return "intact"

    return trial


class Colour(enum.Enum):
    RED = "red"
    BLUE = (0, 0, 255)


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@attrs.frozen
class Link:
    next: "Link | None"
    weight: float = 0.5


SAMPLES = [
    (int, 2**70),
    (float, float("inf")),
    (bytes, b"\0\xff"),
    (Decimal, Decimal("1.50")),
    (UUID, UUID(int=7)),
    (datetime, datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))),
    (tuple[date, time, timedelta], (date(2020, 1, 2), time(3, 4, tzinfo=UTC), timedelta(1, 2, 3))),
    (tuple[Colour, Access, Literal["a", 1]], (Colour.BLUE, Access(3), "a")),
    (frozenset[tuple[int, str]], frozenset({(1, "a"), (2, "$type")})),
    (Mapping[date, list[str | None]], {date(2020, 1, 2): ["é", None]}),
    (dict[str, int | Decimal | Link], {"$type": 1, "b": Decimal(2), "c": Link(Link(None))}),
    (Link | Colour | None, Link(Link(None, 2.0))),
    (object, {"a": (1, {2}, b"3", UUID(int=4), Decimal(5), date(2020, 1, 2)), 6: timedelta(7)}),
]
ODD = [None, True, -1, 2**63, 10**400, 1e308, "", "NaN", "sNaN", "9" * 5000, "\0", "../x", [], {}]


def _parts(plain):
    yield plain
    if isinstance(plain, dict | list):
        for child in [*plain, *plain.values()] if isinstance(plain, dict) else plain:
            yield from _parts(child)


def _graft(plain, parts, chance):
    """The JSON value with one part replaced, dropped or misspelt."""
    if isinstance(plain, dict | list) and plain and chance.random() < 0.8:
        copy = plain.copy()
        key = chance.choice(list(plain) if isinstance(plain, dict) else range(len(plain)))
        copy[key] = _graft(plain[key], parts, chance)
        if chance.random() < 0.1:
            del copy[key]
        return copy
    if isinstance(plain, str) and chance.random() < 0.6:
        at = chance.randrange(len(plain) + 1)
        new = chance.choice("09-+:.[]/TZe$é ") * chance.choice([0, 1, 1, 30])
        return plain[:at] + new + plain[at + chance.randrange(3) :]
    return chance.choice(parts)


def codec_trials():
    """Stored and public JSON gives a value that survives storing, or `InvalidValueError`."""
    cases = []
    for annotation, value in SAMPLES:
        codec = Codec(annotation)
        stored = msgspec.json.decode(codec.encode(value))
        cases.append((codec, lambda plain, codec=codec: codec.load(plain, 0), stored))
        cases.append((codec, codec.from_public, json.loads(json.dumps(codec.public(value)))))
    parts = [part for _, _, plain in cases for part in _parts(plain)] + ODD * 5

    def trial(chance):
        codec, load, plain = chance.choice(cases)
        for _ in range(chance.randint(1, 3)):
            plain = _graft(plain, parts, chance)
        try:
            stored, _ = codec.check(load(plain))
        except wow.InvalidValueError:
            return "refused"
        assert codec.encode(codec.load(msgspec.json.decode(stored), 0)) == stored, plain
        return "loaded"

    return trial
