"""Random samples. A seed is fixed when the step is made, so a task that runs again draws the same rows.

Draws are taken from `random.Random` in the order in which PySpark takes them, so a seed gives the rows it gives there.
"""

import itertools
import math
import secrets
import sys
from collections.abc import Iterable, Mapping, Sequence
from random import Random
from typing import Any, Self

from dstream.core.errors import JobError
from dstream.core.task import Task
from dstream.rdd import loops
from dstream.rdd.actions import Actions
from dstream.rdd.base import Function

_LARGEST_SAMPLE = sys.maxsize - int(10 * math.sqrt(sys.maxsize))
_SHORTFALL_ODDS = 0.00005


class NegativeFraction(JobError, AssertionError):
    """PySpark raises `ValueError` for this in one method, and `AssertionError` in another."""


class Sampling(Actions):
    """Samples and splits."""

    def sample(self, withReplacement: bool, fraction: float, seed: int | None = None) -> Self:
        """Keep each row with the odds `fraction`; with replacement, that many times on average.

        >>> sc.range(10, numSlices=1).sample(False, 0.4, seed=7).collect()
        [0, 2, 4, 9]
        """
        _check([fraction])
        return self._drawn("sample", seed, lambda random, row: _copies(random, withReplacement, fraction))

    def sampleByKey(self, withReplacement: bool, fractions: Mapping[Any, float], seed: int | None = None) -> Self:
        """`sample`, with a fraction for each key.

        >>> sc.parallelize([("a", 1), ("b", 2)]).sampleByKey(False, {"a": 1.0, "b": 0.0}).collect()
        [('a', 1)]
        """
        _check(fractions.values())
        return self._drawn("sampleByKey", seed, lambda random, row: _copies(random, withReplacement, fractions[row[0]]))

    def randomSplit(self, weights: Sequence[float], seed: int | None = None) -> list[Self]:
        """An RDD for each weight. Every row is in exactly one of them.

        >>> train, test = sc.range(100).randomSplit([4, 1])
        >>> train.count() + test.count()
        100
        """
        if not all(weight >= 0 for weight in weights) or not (total := float(sum(weights))):
            raise JobError(f"weights must not be negative, and one must be positive: {weights!r}.")
        shared = _fixed(seed)

        def between(low: float, high: float) -> Any:
            return self._drawn("randomSplit", shared, lambda random, row: low <= random.random() < high)

        edges = itertools.accumulate((weight / total for weight in weights), initial=0.0)
        return [between(low, high) for low, high in itertools.pairwise(edges)]

    def takeSample(self, withReplacement: bool, num: int, seed: int | None = None) -> list[Any]:
        """`num` rows in random order; without replacement, at most all of them.

        >>> sorted(sc.range(3).takeSample(False, 5))
        [0, 1, 2]
        """
        if not 0 <= num <= _LARGEST_SAMPLE:
            raise JobError(f"a sample's size must be between 0 and {_LARGEST_SAMPLE}, not {num}.")
        if num == 0 or (count := self.count()) == 0:
            return []
        random = Random(seed)
        if num >= count and not withReplacement:
            rows = self.collect()
        else:
            fraction = _ample_fraction(num, count, withReplacement)
            while len(rows := self.sample(withReplacement, fraction, seed).collect()) < num:
                if self.count() != count:
                    raise JobError("takeSample needs an RDD that is the same each time it is read.", "Cache it first.")
                seed = random.randint(0, sys.maxsize)
        random.shuffle(rows)
        return rows[:num]

    def _drawn(self, method: str, seed: int | None, copies: Function) -> Self:
        """Repeat each row `copies(random, row)` times."""
        fixed = _fixed(seed)

        def loop(task: Task, step: str, index: int, rows: Iterable[Any]) -> Iterable[Any]:
            random = Random(fixed ^ index)
            for _ in range(10):  # Neighbouring seeds start alike.
                random.randint(0, 1)
            return loops.flattened(task, step, index, rows, lambda row: [row] * int(copies(random, row)))

        return self._pipe(method, loop, keeps_keys=True)


def _fixed(seed: int | None) -> int:
    return secrets.randbits(63) if seed is None else int(seed)


def _check(fractions: Iterable[float]) -> None:
    for fraction in fractions:
        if not fraction >= 0:
            raise NegativeFraction(f"a fraction must be nonnegative, not {fraction}.")


def _copies(random: Random, replace: bool, mean: float) -> int:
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
