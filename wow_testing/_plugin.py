"""The pytest plugin. It is loaded by every project's tests, so it imports wow only on demand."""

from collections.abc import AsyncIterator, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ._unchecked import OWED, OwedCheck

if TYPE_CHECKING:
    import wow

pytest.register_assert_rewrite("wow_testing.store_contract")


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
def pytest_runtest_call() -> Generator[None, Any, None]:
    owed: list[OwedCheck] = []
    token = OWED.set(owed)
    result = yield
    OWED.reset(token)
    complaints = [check.complaint for check in owed if check.pay()]
    if complaints and result.excinfo is None:
        result.force_exception(pytest.fail.Exception(complaints[0], pytrace=False))
