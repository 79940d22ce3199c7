"""Run wow and its peer in turn, each in a fresh process on the same disk, and print the ratios."""

import argparse
from pathlib import Path
from statistics import median

from .chart import draw
from .harness import measure, parse_arguments
from .workloads import WORKLOADS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="paired runs to take the median of")
    parser.add_argument("--chart", type=Path, help="also draw the ratios in this SVG file")
    options = parse_arguments(parser, WORKLOADS)

    print(f"{'':38}{'peer':>12}" + "".join(f"{store:>20}" for store in options.store))
    ratios = {}
    for name in options.names:
        title, ours, peer = WORKLOADS[name]
        sides = [(peer, None), *((ours, store) for store in options.store)]
        runs = [
            [measure(side, store, options.directory) for side, store in sides]
            for _ in range(options.runs)
        ]
        row = f"{title:38}{median(rates[0] for rates in runs):>10,.0f}/s"
        for column, store in enumerate(options.store, 1):
            ratio = median(rates[column] / rates[0] for rates in runs)
            ratios.setdefault(title, {})[store] = ratio
            row += f"{median(rates[column] for rates in runs):>11,.0f}/s{ratio:>6.1f}x"
        print(row, flush=True)
    if options.chart:
        options.chart.write_text(draw(ratios), "utf-8")


if __name__ == "__main__":
    main()
