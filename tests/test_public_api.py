"""What `import wow` gives, and what it leaves alone."""

import subprocess
import sys

import pytest

import wow

ERRORS = """
    AlreadyExists Busy ClosedError CorruptStoreError DefectError DefinitionError InvalidValueError
    NotFound OutcomeUnknown Rejected RequestReusedError StoreError StoreLockedError Suspended
    VersionConflict Withdrawn WowError
"""
DEFINING = "Aggregate Context Create Entity Migration Run RunOnce Send Timer Work register_type"
RUNNING = """
    Aggregates Committed Entities Failure Filter Finding Health Inspection Match Page
    Pipeline Recorded Runner Runners Runtime
    Statistics Suspension WorkStatus open_runtime
"""
READING = "Batch Command ConsumerStatus Consumers ParkedId ReadModel Retry Subscription"
HANDLE = """
    consume consumers
    count discard erase ids inspect name open_pipeline query read resume send sum suspended version
    watch
"""


def test_the_public_names_are_these():
    assert sorted(wow.__all__) == sorted(f"{ERRORS} {DEFINING} {RUNNING} {READING}".split())


def test_nothing_else_looks_public():
    names = {name for name in vars(wow) if not name.startswith("_")}
    assert {name for name in names if f"wow.{name}" not in sys.modules} == set(wow.__all__)


@pytest.mark.parametrize(
    ("cls", "members"),
    [
        (wow.Runtime, "check compact deploy health statistics sweep"),
        (wow.Consumers, "list read_model remove reset resume saga skip subscribe wait_for"),
        (wow.ReadModel, "query read rebuild stop"),
        (wow.Aggregates, f"{HANDLE} history"),
        (wow.Entities, f"{HANDLE} create"),
        (wow.Pipeline, "create flush send"),
        (wow.Committed, "duplicate events version"),
        (
            wow.Recorded,
            "at causation_id correlation_id event id request_id sender traceparent version",
        ),
        (wow.Context, "causation_id correlation_id id now request_id sender traceparent"),
    ],
)
def test_the_public_members_are_these(cls, members):
    assert {name for name in dir(cls) if not name.startswith("_")} == set(members.split())


@pytest.mark.parametrize("name", ERRORS.split())
def test_an_error_is_a_wow_error_that_shows_its_public_name(name):
    error = getattr(wow, name)
    assert issubclass(error, wow.WowError)
    assert f"{error.__module__}.{error.__qualname__}" == f"wow.{name}"


def test_importing_wow_loads_no_bridge_command_line_or_test_kit():
    command = [sys.executable, "-c", "import sys, wow; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert "wow" in loaded
    assert not loaded & {
        "click",
        "opentelemetry",
        "psycopg",
        "pytest",
        "rich",
        "sqlite_utils",
        "trio_asyncio",
        "wow_testing",
    }
