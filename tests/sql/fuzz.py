"""Compares generated queries with DuckDB: `python -m tests.sql.fuzz FIRST COUNT`. It exits with 1 if any differs."""

import argparse
import contextlib
import logging
import re
import sys
import tempfile
from collections import Counter

import duckdb

from dstream.sql.errors import is_refusal
from tests.sql.comparing import STREAMS, compare, inputs, one_shot
from tests.sql.generating import generate

_MOST_ROWS = 5_000
_IN_EVERY_JOB = {*STREAMS, "watermark", "memory"}


def case(seed):
    """A query and its tables. Queries are drawn until DuckDB answers one, and for nine seeds in ten, with some rows."""
    tables = inputs(seed, sizes=(*[16] * 15, 1, 0) if seed % 10 == 1 else (16,), zone="UTC" if seed % 5 == 0 else None)
    for attempt in range(100):
        text = generate(f"{seed}/{attempt}")
        with contextlib.suppress(duckdb.Error):
            if (seed % 10 != 1) <= len(one_shot(text, tables)) <= _MOST_ROWS:
                return text, tables
    raise RuntimeError(f"DuckDB answers no query of seed {seed}")


def trial(seed, steps=None):
    """How the seed's query fares, in a few words. One that is accepted and differs from DuckDB raises.

    The kinds of stateful step that it ran are counted in `steps`.
    """
    text, tables = case(seed)
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = compare(text, tables, seed, folder)
        except Exception as error:
            if is_refusal(error):
                return "refused: " + re.match(r"sql refuses (OVER|the name|.*?(?=: ))", str(error))[1]
            error.add_note(f"seed {seed}: {text}")
            raise
        if steps is not None:
            steps.update({name.partition("-")[0] for name in result.checkpoint.steps()["name"]} - _IN_EVERY_JOB)
    return "accepted, and equal" if len(result.output) else "accepted, and equal, with no rows"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    arguments, outcomes, steps = parser.parse_args(), Counter(), Counter()
    logging.disable(logging.WARNING)
    for seed in range(arguments.first, arguments.first + arguments.count):
        try:
            outcomes[trial(seed, steps)] += 1
        except Exception as error:
            outcomes["FAILED"] += 1
            print(
                f"{type(error).__name__}: {str(error)[:500]}",
                *getattr(error, "__notes__", [seed]),
                "",
                sep="\n",
                flush=True,
            )
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:6,} {outcome}")
    print("Accepted queries with each kind of step:", ", ".join(f"{kind} {n:,}" for kind, n in steps.most_common()))
    return int("FAILED" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
