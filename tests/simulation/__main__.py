"""Run many seeds: python -m tests.simulation [COUNT [FIRST]]. The tests run only the first few."""

import collections
import logging
import sys

from tests.simulation.seeds import simulate

count, first = (*map(int, sys.argv[1:]), *(1000, 0)[len(sys.argv) - 1 :])
logging.getLogger("dstream").setLevel(logging.ERROR)
fired = collections.Counter()
for seed in range(first, first + count):
    try:
        fired += simulate(seed).fired
    except BaseException:
        print(f"seed {seed} failed", file=sys.stderr)
        raise
print(f"{count} seeds passed, under:", ", ".join(f"{times} x {fault}" for fault, times in fired.most_common()))
