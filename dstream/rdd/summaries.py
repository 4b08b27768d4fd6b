"""Small values that describe many numbers: running moments, histogram buckets and a sketch of distinct rows."""

import bisect
import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from dstream.core.errors import JobError
from dstream.core.hashing import Hashes, hash_columns
from dstream.core.keys import encode_keys

_SKETCHED_TOGETHER = 1 << 16


class StatCounter:
    """The count, mean, spread and range of some numbers, kept by Welford's method.

    The fields have PySpark's names: `n` numbers, their mean `mu`, and `m2`, the sum of their squared distances from it.

    >>> StatCounter([1, 3]).mergeStats(StatCounter([5]))
    (count: 3, mean: 3.0, stdev: 1.63..., max: 5.0, min: 1.0)
    """

    def __init__(self, values: Iterable[float] | None = None) -> None:
        self.n = 0
        self.mu: Any = 0.0
        self.m2: Any = 0.0
        self.minValue: Any = math.inf
        self.maxValue: Any = -math.inf
        for value in () if values is None else values:
            self.merge(value)

    def merge(self, value: float) -> Self:
        """Take in a number, or an array of them, which is treated element by element."""
        offset = value - self.mu
        self.n += 1
        self.mu = self.mu + offset / self.n
        self.m2 = self.m2 + offset * (value - self.mu)
        # NumPy is slow on one number, so it is skipped where it would change nothing.
        if type(value) not in (int, float) or not self.minValue <= value <= self.maxValue:
            self._widen(value, value)
        return self

    def mergeStats(self, other: "StatCounter") -> Self:
        """Take in all that `other` has."""
        if not isinstance(other, StatCounter):
            raise TypeError(f"mergeStats takes a StatCounter, not {type(other).__name__}.")
        if not self.n:
            vars(self).update(vars(other))
        elif other.n:
            ours, theirs, gap = self.n, other.n, other.mu - self.mu
            total = ours + theirs
            # Moving the larger side's mean a little loses fewer digits than a weighted sum does.
            if ours > 10 * theirs:
                self.mu = self.mu + gap * theirs / total
            elif theirs > 10 * ours:
                self.mu = other.mu - gap * ours / total
            else:
                self.mu = (self.mu * ours + other.mu * theirs) / total
            self.m2 = self.m2 + (other.m2 + gap * gap * ours * theirs / total)
            self.n = total
            self._widen(other.minValue, other.maxValue)
        return self

    def copy(self) -> Self:
        """An independent copy."""
        return copy.deepcopy(self)

    def count(self) -> int:
        """How many numbers there are."""
        return self.n

    def mean(self) -> float:
        """Their mean; 0.0 if there are none."""
        return self.mu

    def sum(self) -> float:
        """Their sum, as the count times the mean."""
        return self.n * self.mu

    def min(self) -> float:
        """The least."""
        return self.minValue

    def max(self) -> float:
        """The greatest."""
        return self.maxValue

    def variance(self) -> float:
        """The variance, dividing by the count."""
        return self.m2 / self.n if self.n else math.nan

    def sampleVariance(self) -> float:
        """The variance, dividing by one less than the count."""
        return self.m2 / (self.n - 1) if self.n > 1 else math.nan

    def stdev(self) -> float:
        """The root of `variance`."""
        return np.sqrt(self.variance())

    def sampleStdev(self) -> float:
        """The root of `sampleVariance`."""
        return np.sqrt(self.sampleVariance())

    def asDict(self, sample: bool = False) -> dict[str, float]:
        """Every figure by name. As in PySpark, the spread is the sample's unless `sample` is true."""
        variance = self.variance() if sample else self.sampleVariance()
        figures = {name: getattr(self, name)() for name in ("count", "mean", "sum", "min", "max")}
        return {**figures, "stdev": np.sqrt(variance), "variance": variance}

    def __repr__(self) -> str:
        figures = (f"{name}: {getattr(self, name)()!s}" for name in ("count", "mean", "stdev", "max", "min"))
        return f"({', '.join(figures)})"

    def _widen(self, least: Any, most: Any) -> None:
        self.minValue, self.maxValue = np.minimum(self.minValue, least), np.maximum(self.maxValue, most)


class BoundedFloat(float):
    """An estimate and its bounds. Ours are always exact."""

    confidence = 1.0

    @property
    def low(self) -> float:
        """The lower bound."""
        return float(self)

    high = low


def is_present(value: Any) -> bool:
    """Whether a value is neither `None` nor NaN."""
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def checked_edges(edges: Sequence[Any]) -> float | None:
    """Check a histogram's edges, and return the width of its buckets if they all have the same."""
    if len(edges) < 2:
        raise JobError("a histogram needs at least two bucket edges.")
    if not all(map(is_present, edges)):
        raise JobError("a histogram's bucket edges cannot be None or NaN.")
    if not all(low < high for low, high in itertools.pairwise(edges)):
        raise JobError("a histogram's bucket edges must be sorted, without duplicates.")
    if not all(isinstance(edge, int | float) for edge in edges):
        return None
    widths = [high - low for low, high in itertools.pairwise(edges)]
    even = max(widths) - min(widths) < 1e-10 * min(1, max(widths))
    return (edges[-1] - edges[0]) / len(widths) if even else None


def even_edges(least: Any, most: Any, buckets: int) -> tuple[list[Any], Any]:
    """The edges and the width of equal buckets. Whole numbers stay whole where they can."""
    try:
        num_partitions = (most - least) / buckets
        endless = math.isinf(num_partitions)
    except TypeError:
        raise TypeError("only numbers can be cut into equal buckets. Give histogram a list of edges.") from None
    if endless:
        raise JobError("an infinite range cannot be cut into equal buckets.", "Give histogram a list of edges.")
    if int(num_partitions) * buckets == most - least:
        num_partitions = int(num_partitions)
    return [*(least + index * num_partitions for index in range(buckets)), most], num_partitions


def bucket_counts(edges: Sequence[Any], num_partitions: Any, values: Iterable[Any]) -> list[int]:
    """How many values fall in each bucket. Only the last includes its upper edge."""
    least, most, last = edges[0], edges[-1], len(edges) - 2
    counts = [0] * (last + 1)
    for value in values:
        if value is not None and least <= value <= most:
            place = int((value - least) / num_partitions) if num_partitions else bisect.bisect_right(edges, value) - 1
            counts[min(place, last)] += 1
    return counts


def least_hashes(size: int, rows: Iterator[Any]) -> Hashes | None:
    """The `size` least hashes of the distinct rows; `None` if only the rows' own code can tell them apart."""
    least = np.empty(0, np.uint64)
    while chunk := set(itertools.islice(rows, _SKETCHED_TOGETHER)):
        try:
            encoded = encode_keys(chunk)
        except JobError:
            return None
        least = np.union1d(least, hash_columns([encoded], len(encoded)))[:size]
    return least


def distinct_estimate(size: int, sketches: Sequence[Hashes]) -> int:
    """The more distinct rows there are, the closer to zero their `size` least hashes lie. Fewer are just counted."""
    least = np.unique(np.concatenate([np.empty(0, np.uint64), *sketches]))
    return len(least) if len(least) < size else round((size - 1) * 2**64 / int(least[size - 1]))
