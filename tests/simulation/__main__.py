"""Runs a range of seeds: python -m tests.simulation FIRST [COUNT]."""

import argparse
import sys
import time
from collections import Counter

from tests.simulation.history import STORIES, simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="how many seeds")
    parser.add_argument("--story", action="append", choices=STORIES, help="instead of the seed's")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    options = parser.parse_args()
    failed, events, faults = 0, 0, Counter()
    for seed in range(options.first, options.first + options.count):
        try:
            ledger = simulate(seed, options.story)
        except BaseException as error:
            error.add_note(f"in seed {seed}")
            raise
        events += len(ledger.entries())
        faults += ledger.faults
        if options.trace:
            print(*ledger.trace(), sep="\n")
        if ledger.violations:
            failed += 1
            invariant, detail = ledger.violations[0]
            print(f"seed {seed} breaks '{invariant}': {detail:.300}", flush=True)
    struck = ", ".join(f"{fault} {count:,}" for fault, count in sorted(faults.items()))
    print(f"{options.count:,} histories, {failed:,} failed, {events:,} events; faults: {struck}")
    print(f"{time.process_time():.0f} s of CPU", file=sys.stderr)
    return 1 if failed else 0


sys.exit(main())
