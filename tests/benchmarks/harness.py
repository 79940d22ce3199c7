"""What the benchmarks share: the stores, a fresh process for each run, and concurrent callers."""

import argparse
import contextlib
import importlib
import inspect
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import trio

LOCAL_STORES = "sqlite", "journal"
ALL_STORES = *LOCAL_STORES, "postgres"


@contextlib.contextmanager
def new_location(store, directory):
    """With no store, the directory itself. PostgreSQL keeps its files in the temporary one."""
    if store == "postgres":
        from ..throwaway_postgres import running_postgres  # Only this needs psycopg.

        with running_postgres() as server:
            yield server.url()
    else:
        files = {"sqlite": directory / "wow.db", "journal": f"journal:{directory / 'journal'}"}
        yield directory if store is None else files[store]


def parse_arguments(parser, names, stores=LOCAL_STORES):
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)}")
    parser.add_argument("--store", action="append", choices=stores, help="default: all")
    parser.add_argument("--directory", default=".", help="a place on the disk to measure")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"no such workload: {', '.join(unknown)}")
    options.names, options.store = options.names or list(names), options.store or list(stores)
    return options


def measure(side, store, parent):
    """Run (module, function, arguments) in a new process and directory. A peer has no store."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return pool.submit(_measure_here, side, store, Path(parent).absolute()).result()


def _measure_here(side, store, parent):
    module, name, arguments = side
    function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    with (
        tempfile.TemporaryDirectory(dir=parent, prefix="wow-benchmark-") as directory,
        new_location(store, Path(directory)) as location,
        contextlib.chdir(directory),
    ):
        call = partial(function, location, **arguments)
        return trio.run(call) if inspect.iscoroutinefunction(function) else call()


def run_cases(module, cases, form, stores=LOCAL_STORES):
    """The command line of a module whose cases have no peer."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}")
    options = parse_arguments(parser, [case.__name__ for case in cases], stores)
    for name in options.names:
        for store in options.store:
            result = measure((module.rpartition(".")[2], name, {}), store, options.directory)
            print(f"{name:22}{store:9}{form.format(result)}", flush=True)


def run_python(*arguments):
    """The seconds that it takes, and what it prints. Bytecode is cached, as an install's is."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONUNBUFFERED": ""}
    command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
    ran = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert not ran.returncode, ran.stderr
    return time.perf_counter() - start, ran.stdout


async def timed_callers(callers, requests, call):
    """Share the requests among tasks that each wait for one answer before they ask again."""
    remaining = iter(requests)

    async def caller():
        for id, request_id in remaining:
            await call(id, request_id)

    return len(requests) / await seconds_for_tasks(callers, caller)


async def seconds_for_tasks(count, run):
    start = time.perf_counter()
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(run)
    return time.perf_counter() - start
