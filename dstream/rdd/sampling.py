"""Random samples. A seed is fixed when the step is made, so a task that runs again draws the same rows.

Draws are taken from `random.Random` in the order in which PySpark takes them, so a seed gives the rows it gives there.
"""

import itertools
import math
import secrets
import sys
from collections.abc import Iterable, Sequence
from random import Random
from typing import TYPE_CHECKING, Any

from dstream.core import codes
from dstream.core.errors import JobError
from dstream.core.task import Task
from dstream.rdd.loops import Function, Kind

if TYPE_CHECKING:
    from dstream.rdd.rdd import RDD

_LARGEST_SAMPLE = sys.maxsize - int(10 * math.sqrt(sys.maxsize))
_SHORTFALL_ODDS = 0.00005


class NegativeFraction(JobError, AssertionError):
    """PySpark raises `ValueError` for this in one method, and `AssertionError` in another."""

    code = "INVALID_ARGUMENT"


def check(fractions: Iterable[float]) -> None:
    """Refuse a fraction that is negative or NaN."""
    for fraction in fractions:
        if not fraction >= 0:
            raise NegativeFraction(f"a fraction must be nonnegative, not {fraction}.")


def random_split(rdd: "RDD", weights: Sequence[float], seed: int | None) -> list["RDD"]:
    """Every split makes the same draws, and keeps the rows whose draws fall in its own range."""
    if not all(weight >= 0 for weight in weights) or not (total := float(sum(weights))):
        raise codes.INVALID_ARGUMENT(f"weights must not be negative, and one must be positive: {weights!r}.")
    shared = secrets.randbits(63) if seed is None else seed

    def between(low: float, high: float) -> Any:
        return drawn(rdd, "randomSplit", shared, lambda random, row: low <= random.random() < high)

    edges = itertools.accumulate((weight / total for weight in weights), initial=0.0)
    return [between(low, high) for low, high in itertools.pairwise(edges)]


def take_sample(rdd: "RDD", with_replacement: bool, num: int, seed: int | None) -> list[Any]:
    """Sample a little more than `num` rows, again if that falls short, and shuffle them."""
    if not 0 <= num <= _LARGEST_SAMPLE:
        raise codes.INVALID_ARGUMENT(f"a sample's size must be between 0 and {_LARGEST_SAMPLE}, not {num}.")
    if num == 0 or (count := rdd.count()) == 0:
        return []
    random = Random(seed)
    if num >= count and not with_replacement:
        rows = rdd.collect()
    else:
        fraction = _ample_fraction(num, count, with_replacement)
        while len(rows := rdd.sample(with_replacement, fraction, seed).collect()) < num:
            if rdd.count() != count:
                raise codes.INVALID_STATE(
                    "takeSample needs an RDD that is the same each time it is read.", "Cache it first."
                )
            seed = random.randint(0, sys.maxsize)
    random.shuffle(rows)
    return rows[:num]


def drawn(rdd: "RDD", method: str, seed: int | None, times: Function) -> "RDD":
    """Repeat each row `times(random, row)` times."""
    fixed = secrets.randbits(63) if seed is None else int(seed)

    def loop(task: Task, step: str, index: int, rows: Iterable[Any]) -> Iterable[Any]:
        random = Random(fixed ^ index)
        for _ in range(10):  # Neighbouring seeds start alike.
            random.randint(0, 1)
        return Kind.FLAT_MAP(task, step, index, rows, lambda row: [row] * int(times(random, row)))

    return rdd._pipe(method, loop, keeps_keys=True)


def copies(random: Random, replace: bool, mean: float) -> int:
    """A Bernoulli draw, or a Poisson one: by Knuth's product, or by arrival times where that would underflow."""
    if not replace:
        return random.random() < mean
    count = 0
    if mean < 20:
        product, floor = 1.0, math.exp(-mean)
        while (product := product * random.random()) > floor:
            count += 1
    else:
        elapsed = 0.0
        while (elapsed := elapsed + random.expovariate(mean)) < 1:
            count += 1
    return count


def _ample_fraction(wanted: int, count: int, replace: bool) -> float:
    """A fraction that nearly always yields `wanted` rows."""
    exact = wanted / count
    if replace:
        return exact + (9 if wanted < 12 else 5) * math.sqrt(exact / count)
    margin = -math.log(_SHORTFALL_ODDS) / count
    return min(1.0, exact + margin + math.sqrt(margin * margin + 2 * margin * exact))
