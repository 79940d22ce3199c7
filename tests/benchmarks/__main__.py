"""Run wow and its peer in turn, each in a fresh process on the same disk, and print the ratios."""

import argparse
import importlib
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import trio

from .workloads import WORKLOADS

STORES = {
    "sqlite": lambda directory: directory / "wow.db",
    "journal": lambda directory: f"journal:{directory}/wow",
}


def measure(side, store, parent):
    module, name, arguments = side
    function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    with tempfile.TemporaryDirectory(dir=parent, prefix="wow-benchmark-") as directory:
        if store is None:
            return function(Path(directory), **arguments)
        return trio.run(partial(function, STORES[store](Path(directory)), **arguments))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--store", action="append", choices=STORES, help="default: all")
    parser.add_argument("--runs", type=int, default=3, help="paired runs to take the median of")
    parser.add_argument("--directory", default=".", help="a place on the disk to measure")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    stores = options.store or list(STORES)

    print(f"{'':38}{'peer':>12}" + "".join(f"{store:>20}" for store in stores))
    # The workers import `measure` by name, which they cannot do from a module named __main__.
    run = importlib.import_module(f"{__package__}.__main__").measure
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in options.workloads or WORKLOADS:
            title, ours, peer = WORKLOADS[name]
            sides = [(peer, None), *((ours, store) for store in stores)]
            runs = [
                [pool.submit(run, side, store, options.directory).result() for side, store in sides]
                for _ in range(options.runs)
            ]
            row = f"{title:38}{median(rates[0] for rates in runs):>10,.0f}/s"
            for column in range(1, len(sides)):
                rate = median(rates[column] for rates in runs)
                ratio = median(rates[column] / rates[0] for rates in runs)
                row += f"{rate:>11,.0f}/s{ratio:>6.1f}x"
            print(row, flush=True)


if __name__ == "__main__":
    main()
