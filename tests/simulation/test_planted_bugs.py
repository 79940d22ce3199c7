"""The simulation can fail: each of these bugs is planted in wow, and the town must betray it."""

import itertools
from contextlib import suppress
from functools import partial

import pytest
from town_life import Callers, Jobs, Transfers, a_day_in_town

from wow._model import answers
from wow._model.ledger import Ledger
from wow._runtime.committer import Committer
from wow._runtime.deployment import Deployment
from wow._runtime.lane import Lane
from wow._runtime.letter import Letter
from wow._runtime.operations import Operations
from wow._runtime.performing import Performer
from wow._stores.journal import store
from wow.journal._appender import Appender
from wow.journal._core import BlockingJournal
from wow_testing import SimulationFailed, simulate
from wow_testing.disk import FakeDisk

BUGS = []


def planted_in(owner, name, part, *, shows_as=""):
    """The decorated function replaces `owner.name`, and is first given the real one.

    Only the part of the town that should betray it is run, which takes fewer seeds.
    """

    def register(bug):
        BUGS.append(pytest.param(owner, name, bug, part, shows_as, id=bug.__name__))

    return register


@planted_in(BlockingJournal, "flush", Callers)
def a_commit_skips_its_sync(real, journal):
    pass


@planted_in(FakeDisk, "sync_directory", Callers)
def a_new_file_is_not_synced_into_its_directory(real, disk, path):
    pass


@planted_in(Appender, "flush", Callers, shows_as="CorruptStoreError")
def a_failed_write_is_passed_over(real, appender):
    with suppress(OSError):
        real(appender)
    appender._parts.clear()
    appender.segment.end = appender.offset


@planted_in(Committer, "stage", Callers)
def an_answer_comes_before_its_commit(real, committer, *letters):
    for letter in letters:
        if letter.message is not None and letter.request is None:
            letter.finish()
            letter.waiter = None
    real(committer, *letters)


@planted_in(Deployment, "standing_in_memory", Callers, shows_as="a read showed")
def a_read_sees_what_is_only_decided(real, deployment, id):
    lane = deployment.lanes.get(id)
    return lane.decided if lane else real(deployment, id)


@planted_in(Ledger, "current", Jobs, shows_as="stale quote")
def a_stale_report_is_let_through(real, ledger, key, incarnation):
    return real(ledger, key, ledger.work[key].incarnation if key in ledger.work else incarnation)


@planted_in(Performer, "_may_run", Jobs, shows_as="mails went out")
async def a_run_once_starts_with_no_claim_stored(real, performer):
    return performer.entry.kind == "run_once" or await real(performer)


@planted_in(Ledger, "idempotency_key", Jobs, shows_as="key")
def a_retry_gets_a_new_idempotency_key(real, ledger, entry):
    return f"{real(ledger, entry)}{entry.failures}"


@planted_in(store, "conflicts_among", Callers)
def the_store_ignores_receipts(real, changes, found):
    return {}


@planted_in(answers, "delivery_key", Transfers)
def a_send_forgets_its_earlier_try(real, request_id, tries=itertools.count()):  # noqa: B008
    return real(f"{request_id}{next(tries)}")


@planted_in(Letter, "_withdraw", Callers, shows_as="a cancelled message took effect")
def a_caller_is_cancelled_after_its_change_is_staged(real, letter, raise_cancel):
    real(letter, raise_cancel)
    return letter._look_away(raise_cancel)


@planted_in(Lane, "_must_catch_up", Jobs, shows_as="revised after its time")
def a_message_overtakes_a_due_timer(real, lane, letter, before):
    return letter.chore is not None and real(lane, letter, before)


@planted_in(Operations, "scan", Transfers, shows_as="stuck")
def work_is_not_taken_up_after_a_restart(real, operations, deployment, *, after_restart=False):
    if not after_restart:
        real(operations, deployment)


@pytest.mark.parametrize(("owner", "name", "bug", "part", "shows_as"), BUGS)
def test_a_planted_bug_is_caught(owner, name, bug, part, shows_as, monkeypatch):
    real, scenario = getattr(owner, name), partial(a_day_in_town, only=part)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: bug(real, *args, **kwargs))
    with pytest.raises(SimulationFailed) as caught:
        simulate(scenario, seeds=range(2000), shrink=False)
    headline = str(caught.value).partition("\n")[0]
    assert shows_as in headline
    monkeypatch.undo()
    simulate(scenario, seeds=[caught.value.seed])
