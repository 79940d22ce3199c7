"""The pytest plugin. It is loaded by every project's tests, so it imports wow only on demand."""

from collections.abc import AsyncIterator, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ._seeds import CHOICE, Choice
from ._unchecked import OWED, OwedCheck

if TYPE_CHECKING:
    import wow

pytest.register_assert_rewrite("wow_testing.store_contract")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("wow", "crash simulation with wow")
    group.addoption(
        "--wow-seed", type=int, metavar="SEED", help="simulate this seed, or start from it"
    )
    group.addoption("--wow-seeds", type=int, metavar="COUNT", help="simulate this many seeds")


def pytest_configure(config: pytest.Config) -> None:
    _chosen_seeds(config)


def _chosen_seeds(config: pytest.Config) -> range | None:
    first, count = config.getoption("wow_seed"), config.getoption("wow_seeds")
    if first is None and count is None:
        return None
    first, count = first or 0, 1 if count is None else count
    if first < 0 or count < 1:
        raise pytest.UsageError("--wow-seed must be at least 0, and --wow-seeds at least 1")
    return range(first, first + count)


def _address_of(item: pytest.Item) -> str:
    """What selects the test from where pytest was started, which may not be its root."""
    path, start = item.path, item.config.invocation_params.dir
    path = path.relative_to(start) if path.is_relative_to(start) else path
    return f"{path}::{item.nodeid.partition('::')[2]}"


@pytest.fixture
async def wow_runtime() -> AsyncIterator["wow.Runtime"]:
    """A runtime on a `memory:` store, on the clock that the test asks for."""
    import wow

    async with wow.open_runtime("memory:") as runtime:
        yield runtime


@pytest.fixture
def wow_store(tmp_path: Path) -> Path:
    """The path of a new SQLite store, for a test that opens runtimes itself."""
    return tmp_path / "wow.db"


# Not `wrapper=True`, which would stop an older pytest from starting in any project.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    owed: list[OwedCheck] = []
    token = OWED.set(owed)
    choice = CHOICE.set(Choice(_address_of(item), _chosen_seeds(item.config)))
    result = yield
    CHOICE.reset(choice)
    OWED.reset(token)
    complaints = [check.complaint for check in owed if check.pay()]
    if complaints and result.excinfo is None:
        result.force_exception(pytest.fail.Exception(complaints[0], pytrace=False))
