"""Run any number of seeds: python tests/simulation/run_seeds.py --seeds 100000 --processes 2"""

import argparse
import gc
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from town_life import a_day_in_town

from wow_testing import simulate

sys.path.append(str(Path(__file__).parents[2] / "docs/tutorials"))
from double_charge import buying_boots, careful

SCENARIOS = {"town": a_day_in_town, "order": buying_boots(careful)}
CHUNK = 250
# The simulation cannot stop a loop that never yields, or a wait that cannot be cancelled.
PATIENCE_SECONDS = 120


def give_up(signal_number, frame):
    raise SystemExit("the seed hung")


def run_chunk(name, seeds):
    failures, crashes, started = {}, 0, time.process_time()

    async def counted(simulation):
        nonlocal crashes
        await SCENARIOS[name](simulation)
        crashes += simulation.crashes

    signal.signal(signal.SIGALRM, give_up)
    for seed in seeds:
        signal.alarm(PATIENCE_SECONDS)
        try:
            simulate(counted, seeds=[seed], shrink=False)
        except (Exception, SystemExit) as failure:
            failures[seed] = str(failure).partition("\n")[0].removeprefix(f"seed {seed} failed: ")
    signal.alarm(0)
    return failures, Counter(crashes=crashes, cpu=time.process_time() - started)


def run_many(name, seeds, processes):
    chunks = [seeds[start : start + CHUNK] for start in range(0, len(seeds), CHUNK)]
    failed, totals, started = 0, Counter(), time.monotonic()
    # Unfrozen, every module would be walked by each full collection.
    with ProcessPoolExecutor(processes, initializer=gc.freeze) as pool:
        for failures, counts in pool.map(partial(run_chunk, name), chunks):
            failed += len(failures)
            totals += counts
            for seed, problem in failures.items():
                print(f"seed {seed}: {problem}", flush=True)
    print(
        f"{len(seeds):,} seeds, {failed:,} failed, {totals['crashes']:,} crashes, "
        f"{time.monotonic() - started:.0f} s, {len(seeds) / totals['cpu']:.0f} seeds a CPU second"
    )
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--scenario", choices=SCENARIOS, default="town")
    parser.add_argument("--explain", type=int, metavar="SEED", help="show one seed's failure")
    options = parser.parse_args()
    if options.seeds < 1 or options.processes < 1 or options.first < 0:
        parser.error("--seeds and --processes must be at least 1, and --first at least 0")
    if options.explain is not None:
        simulate(SCENARIOS[options.scenario], seeds=[options.explain])
        print(f"seed {options.explain} passes")
        return
    seeds = range(options.first, options.first + options.seeds)
    if run_many(options.scenario, seeds, options.processes):
        sys.exit("Show a failure's faults and timeline with --explain SEED.")


if __name__ == "__main__":
    main()
