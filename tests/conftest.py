import inspect
import itertools
import os
import random
import threading
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing
from bank import account
from throwaway_postgres import WHY_MISSING, find_programs, running_postgres

import wow
from wow._runtime.options import Options
from wow._runtime.runtime import run_on_store
from wow._stores.locations import store_opener

# Every store that can be reopened, as a function from an unused path to a location.
STORES = {"sqlite": lambda path: f"{path}.db", "journal": lambda path: f"journal:{path}"}
_SCHEMAS = (f"store_{number}" for number in itertools.count())

# Only a test that has already failed waits this long.
PATIENCE_SECONDS = 20


@pytest.fixture(scope="session")
def postgres():
    if not find_programs():
        (pytest.fail if os.environ.get("WOW_REQUIRE_POSTGRES") else pytest.skip)(WHY_MISSING)
    with running_postgres("fsync = off", "full_page_writes = off") as server:
        yield server


@pytest.fixture
def new_url(postgres):
    return lambda **parameters: postgres.url(next(_SCHEMAS), **parameters)


@pytest.fixture(params=[*STORES, "postgres"])
def new_location(request, tmp_path):
    numbers = itertools.count()
    if request.param == "postgres":
        postgres = request.getfixturevalue("postgres")
        return lambda: postgres.emptied(f"reused_{next(numbers)}")
    return lambda: STORES[request.param](tmp_path / f"store-{next(numbers)}")


@pytest.fixture
def location(new_location):
    return new_location()


@pytest.fixture(params=["mock clock", "real clock"])
def either_clock(request):
    """The store is called inline under a mock clock, and on threads under the real one."""
    return trio.testing.MockClock(autojump_threshold=0) if request.param == "mock clock" else None


@pytest.fixture
def deployed(location):
    """Opens a runtime on the location, and gives the handle of one program."""

    @asynccontextmanager
    async def deployed(program=account, **options):
        async with wow.open_runtime(location, **options) as runtime:
            yield await runtime.deploy(program)

    return deployed


class TappedStore:
    """A real store whose methods can be made to fail and, on the real clock, its commits held."""

    def __init__(self, location):
        self.errors = {}  # by method, each raised once in place of a call
        self.error_after_commit = None
        self._location = location
        self._go = threading.Event()
        self._go.set()
        self._holding = threading.Event()

    def open_runtime(self, **options):
        parameters = inspect.signature(wow.open_runtime).parameters.values()
        defaults = {it.name: it.default for it in parameters if it.kind is it.KEYWORD_ONLY}
        del defaults["tables"]
        return run_on_store(self._open, Options(**defaults | options), random.Random(0))

    def hold(self):
        self._holding.clear()
        self._go.clear()

    async def wait_until_holding(self):
        assert await trio.to_thread.run_sync(self._holding.wait, PATIENCE_SECONDS)

    def release(self):
        self._go.set()

    def commit(self, changes, now):
        if not self._go.is_set():
            self._holding.set()
            self._go.wait(PATIENCE_SECONDS)
        commit = self.__getattr__("commit")(changes, now)
        if self.error_after_commit is not None:
            raise self.error_after_commit
        return commit

    def __getattr__(self, name):
        method = getattr(self._store, name)

        def call(*args, **kwargs):
            if name in self.errors:
                raise self.errors.pop(name)
            return method(*args, **kwargs)

        return call

    def _open(self):
        self._store = store_opener(self._location)()
        return self


@pytest.fixture
def tap(location):
    return TappedStore(location)
