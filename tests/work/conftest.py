from contextlib import asynccontextmanager

import pytest
from agenda import AGENDA, AWAITING, BUGS, SOURCED, Job, Jobs

import wow


@pytest.fixture
def jobs():
    return Jobs()


@pytest.fixture
def bugs():
    yield BUGS
    BUGS.clear()


@pytest.fixture(params=[AGENDA, SOURCED, AWAITING], ids=lambda program: program.name)
def program(request):
    """An entity, an aggregate, and an aggregate whose decide is async."""
    return request.param


@pytest.fixture
def running(location, jobs):
    """Opens a runtime on the location, and gives it with the handle of one program."""

    @asynccontextmanager
    async def running(program=AGENDA, runner=jobs, **options):
        async with wow.open_runtime(location, **options) as runtime:
            yield runtime, await runtime.deploy(program, operations={Job: runner})

    return running
