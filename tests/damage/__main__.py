"""Long runs of the trials: `python -m tests.damage --help`."""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

from .filling import fill_rounds
from .fuzzing import codec_trials, fuzz, journal_trials
from .killing import kill_rounds
from .shop import STORES
from .spoiling import ENDINGS, spoil_each_file


def runs(options, scratch):
    seed = options.seed
    if options.trial == "fuzz":
        yield "journal", fuzz(journal_trials(scratch()), seed, seconds=options.seconds)
        yield "codec", fuzz(codec_trials(), seed, seconds=options.seconds)
        return
    for kind in options.store or STORES:
        if options.trial == "spoil":
            for ending in options.ending or ENDINGS:
                outcomes = spoil_each_file(kind, scratch(), ending, options.sample, seed)
                yield f"{kind}, {ending}", outcomes
        else:
            rounds = kill_rounds if options.trial == "kill" else fill_rounds
            yield kind, rounds(kind, scratch(), options.rounds, seed)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.damage")
    parser.add_argument("trial", choices=["kill", "fill", "spoil", "fuzz"])
    parser.add_argument("--store", choices=STORES, action="append", help="default: both")
    parser.add_argument("--rounds", type=int, default=200, help="for kill and fill")
    parser.add_argument("--ending", choices=ENDINGS, action="append", help="for spoil")
    parser.add_argument("--sample", type=int, help="for spoil: bytes in each file; default: all")
    parser.add_argument("--seconds", type=float, default=60, help="for each target of fuzz")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("wow").addHandler(logging.NullHandler())
    failed = False
    with tempfile.TemporaryDirectory() as root:
        for name, outcomes in runs(options, lambda: Path(tempfile.mkdtemp(dir=root))):
            print(name)
            for outcome, count in outcomes.most_common():
                print(f"{count:>12,}  {outcome}", flush=True)
                failed |= outcome.startswith("FAILED")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
