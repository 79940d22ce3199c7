"""A sample of each trial. `python -m tests.damage` runs them at any length."""

import sqlite3
from contextlib import closing

import pytest
import trio

import wow

from .filling import CannotMount, fill_rounds
from .fuzzing import codec_trials, fuzz, journal_trials
from .killing import kill_rounds
from .shop import STORES, Shop, Site, Tally, audit
from .spoiling import ENDINGS, spoil_each_file

each_store = pytest.mark.parametrize("kind", STORES)


@each_store
def test_kill_9_under_load_loses_nothing_that_was_answered(kind, tmp_path):
    assert kill_rounds(kind, tmp_path, rounds=3)["payments answered"] > 0


@each_store
def test_a_full_disk_refuses_writes_and_loses_nothing(kind, tmp_path):
    try:
        assert fill_rounds(kind, tmp_path, rounds=2)["payments answered"] > 0
    except CannotMount as refusal:
        pytest.skip(str(refusal))


@each_store
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_changed_byte_or_a_cut_tail_is_never_a_silently_different_state(kind, ending, tmp_path):
    outcomes = spoil_each_file(kind, tmp_path, ending, sample=4)
    assert [outcome for outcome in outcomes if outcome.startswith("FAILED")] == []
    assert outcomes["reported"] > 0


def test_a_mangled_journal_is_read_whole_or_reported(tmp_path):
    assert set(fuzz(journal_trials(tmp_path), trials=300)) == {"intact", "reported"}


def test_mangled_json_is_loaded_for_good_or_refused():
    assert set(fuzz(codec_trials(), trials=10_000)) == {"loaded", "refused"}


async def pay_everyone(site, tally):
    async with site.open_runtime() as runtime:
        shop = await Shop.deploy(runtime, tally)
        for id in tally.ids:
            await shop.pay(id)
        await shop.consume(forever=False)


@pytest.mark.parametrize(
    ("space", "finding"), [("due", "timer"), ("index/cents", "index"), ("cursors", "cursor")]
)
def test_the_audit_notices_rows_that_vanish(tmp_path, space, finding):
    site, tally = Site("sqlite", tmp_path), Tally(2)
    trio.run(pay_everyone, site, tally)
    with closing(sqlite3.connect(site.path)) as connection, connection:
        connection.execute(
            "UPDATE rows SET space = 'x' || space WHERE space LIKE ?", [f"%/{space}"]
        )
    with pytest.raises(AssertionError, match=finding):
        audit(site, tally)


@each_store
def test_an_older_copy_is_accepted_only_without_the_newer_mark(kind, tmp_path):
    site, tally = Site(kind, tmp_path / "live", small=True), Tally(2)
    site.replace_files({})
    trio.run(pay_everyone, site, tally)
    older, counts = site.files(), (tally.answered[:], tally.acked[:])
    trio.run(pay_everyone, site, tally)
    site.replace_files(older | {site.mark.name: site.mark.read_bytes()})
    with pytest.raises(wow.CorruptStoreError):
        audit(site, tally)
    site.mark.unlink()
    tally.answered[:], tally.acked[:] = counts
    assert audit(site, tally) == 2
