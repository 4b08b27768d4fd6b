"""The functions that these tests register, both with a job and with the DuckDB that it is compared with."""

import random

import pyarrow.compute as pc

from tests import oracle

FUNCTIONS = {
    "twice": (lambda n: None if n is None else 2 * n, "bigint"),
    "shout": (lambda text: "nothing" if text is None else text.upper(), "varchar"),
    "near": (lambda one, other: None not in (one, other) and abs(one - other) <= 1, "boolean"),
    "share": (lambda n: None if n is None else 6 // n, "bigint"),
    "upto": (lambda n: list(range(n or 0)), "bigint[]"),
}

for name, (fn, returns) in {**FUNCTIONS, "plus": (lambda n: None if n is None else n + 1, "bigint")}.items():
    oracle._database.create_function(name, fn, None, returns, null_handling="special")


def register(ssc, seed=0):
    """`share` fails on 0, `plus` is vectorized, and `coin` and `noise` never mind their arguments."""
    for name, (fn, returns) in FUNCTIONS.items():
        ssc.registerFunction(name, fn, returns)
    ssc.registerFunction("plus", lambda numbers: pc.add(numbers, 1), "bigint", vectorized=True)
    draws = random.Random(seed)
    ssc.registerFunction("coin", lambda *values: draws.random() < 0.6, "boolean")
    ssc.registerFunction("noise", lambda *values: draws.randrange(3), "bigint")
    return ssc
