"""Run wow and its peer in turn, each in a fresh process on the same disk, and print the ratios."""

import argparse
from pathlib import Path
from statistics import mean, median
from timeit import timeit
from typing import NamedTuple

from .chart import draw
from .harness import measure, parse_arguments
from .workloads import WORKLOADS


class Run(NamedTuple):
    loop_seconds: float  # of a plain loop around each side, which shows how busy the host was
    rates: list[float]  # the peer's is first


def time_a_plain_loop():
    return timeit("{'a': 1}", number=3_000_000)


def run_in_turn(sides, directory):
    loops, rates = [time_a_plain_loop()], []
    for side, store in sides:
        rates.append(measure(side, store, directory))
        loops.append(time_a_plain_loop())
    return Run(mean(loops), rates)


def report(title, runs, stores):
    """Print a row of medians, and give each store's ratio."""
    row, ratios = f"{title:38}{median(run.rates[0] for run in runs):>10,.0f}/s", {}
    for column, store in enumerate(stores, 1):
        ratios[store] = median(run.rates[column] / run.rates[0] for run in runs)
        row += f"{median(run.rates[column] for run in runs):>11,.0f}/s{ratios[store]:>6.1f}x"
    print(f"{row}{median(run.loop_seconds for run in runs) * 1000:>11.0f} ms", flush=True)
    return ratios


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="paired runs to take the median of")
    parser.add_argument(
        "--quietest", type=int, help="also report so many runs in which a plain loop was fastest"
    )
    parser.add_argument("--chart", type=Path, help="also draw the ratios in this SVG file")
    options = parse_arguments(parser, WORKLOADS)

    stores = "".join(f"{store:>20}" for store in options.store)
    print(f"{'':38}{'peer':>12}{stores}{'plain loop':>14}")
    ratios = {}
    for name in options.names:
        title, ours, peer = WORKLOADS[name]
        sides = [(peer, None), *((ours, store) for store in options.store)]
        runs = [run_in_turn(sides, options.directory) for _ in range(options.runs)]
        ratios[title] = report(title, runs, options.store)
        if count := options.quietest:
            report(f"  the quietest {count} runs", sorted(runs)[:count], options.store)
    if options.chart:
        options.chart.write_text(draw(ratios), "utf-8")


if __name__ == "__main__":
    main()
