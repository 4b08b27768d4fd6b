"""Small values that describe many numbers: running moments, histogram buckets and a sketch of distinct rows."""

import bisect
import copy
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dstream.core import codes
from dstream.core.errors import JobError
from dstream.core.hashing import Hashes, encode_keys, hash_columns

if TYPE_CHECKING:
    from dstream.rdd.rdd import RDD

_SKETCHED_TOGETHER = 1 << 16
_LEAST_ERROR = 0.000017
_LEAST_SKETCH = 1024


class StatCounter:
    """The count, mean, spread and range of some numbers, kept by Welford's method.

    The fields have PySpark's names: `n` numbers, their mean `mu`, and `m2`, the sum of their squared distances from it.

    Args:
        values: The numbers to start with.

    >>> from dstream import StatCounter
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
        """Add a number.

        Args:
            value: A number, or an array of them, which is treated element by element.
        """
        offset = value - self.mu
        self.n += 1
        self.mu = self.mu + offset / self.n
        self.m2 = self.m2 + offset * (value - self.mu)
        # NumPy is slow on one number, so it is skipped where it would change nothing.
        if type(value) not in (int, float) or not self.minValue <= value <= self.maxValue:
            self._widen(value, value)
        return self

    def mergeStats(self, other: "StatCounter") -> Self:
        """Add all the numbers of another counter.

        Args:
            other: The other counter, which is not changed.
        """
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
        """Every figure by name.

        Args:
            sample: As in PySpark, false gives the sample's variance and deviation, and true the population's.
        """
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


def histogram(rdd: "RDD", buckets: int | Sequence[Any]) -> tuple[Sequence[Any], list[int]]:
    """The edges and counts. Equal buckets take a first pass, to find the range."""
    if isinstance(buckets, list | tuple):
        edges, width = buckets, _checked_edges(buckets)
    elif not isinstance(buckets, int):
        raise TypeError(f"buckets must be a whole number, or a list or tuple of edges, not {buckets!r}.")
    elif buckets < 1:
        raise codes.INVALID_ARGUMENT(f"a histogram needs at least 1 bucket, not {buckets}.")
    else:
        ranges = rdd._whole("histogram", _range_of)._rows()
        if not ranges:
            raise codes.INVALID_ARGUMENT(
                "an empty RDD has no range to cut into buckets.", "Give histogram a list of edges."
            )
        least, most = min(ranges), max(ranges)
        single = buckets == 1 or least == most
        edges, width = ([least, most], None) if single else _even_edges(least, most, buckets)
    counts = rdd._summaries("histogram", functools.partial(_bucket_counts, edges, width))
    return edges, [sum(found[bucket] for found in counts) for bucket in range(len(edges) - 1)]


def count_distinct(rdd: "RDD", relative_sd: float) -> int:
    """Estimate from the least hashes of the rows, or count exactly if they cannot be hashed."""
    if relative_sd < _LEAST_ERROR:
        raise codes.INVALID_ARGUMENT(
            f"relativeSD must be at least {_LEAST_ERROR:f}.", "For no error, use distinct().count()."
        )
    size = max(math.ceil(relative_sd**-2) + 2, _LEAST_SKETCH)
    sketches = rdd._summaries("countApproxDistinct", functools.partial(_least_hashes, size))
    if any(sketch is None for sketch in sketches):
        return rdd.distinct().count()
    # The more distinct rows there are, the closer to zero their `size` least hashes lie. Fewer are just counted.
    least = np.unique(np.concatenate([np.empty(0, np.uint64), *sketches]))
    return len(least) if len(least) < size else round((size - 1) * 2**64 / int(least[size - 1]))


def _range_of(rows: Any) -> list[Any]:
    values = list(filter(_is_present, rows))
    return [min(values), max(values)] if values else []


def _is_present(value: Any) -> bool:
    """Whether a value is neither `None` nor NaN."""
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def _checked_edges(edges: Sequence[Any]) -> float | None:
    """Check a histogram's edges, and return the width of its buckets if they all have the same."""
    if len(edges) < 2:
        raise codes.INVALID_ARGUMENT("a histogram needs at least two bucket edges.")
    if not all(map(_is_present, edges)):
        raise codes.INVALID_ARGUMENT("a histogram's bucket edges cannot be None or NaN.")
    if not all(low < high for low, high in itertools.pairwise(edges)):
        raise codes.INVALID_ARGUMENT("a histogram's bucket edges must be sorted, without duplicates.")
    if not all(isinstance(edge, int | float) for edge in edges):
        return None
    widths = [high - low for low, high in itertools.pairwise(edges)]
    even = max(widths) - min(widths) < 1e-10 * min(1, max(widths))
    return (edges[-1] - edges[0]) / len(widths) if even else None


def _even_edges(least: Any, most: Any, buckets: int) -> tuple[list[Any], Any]:
    """The edges and the width of equal buckets. Whole numbers stay whole where they can."""
    try:
        width = (most - least) / buckets
        endless = math.isinf(width)
    except TypeError:
        raise TypeError("only numbers can be cut into equal buckets. Give histogram a list of edges.") from None
    if endless:
        raise codes.INVALID_ARGUMENT(
            "an infinite range cannot be cut into equal buckets.", "Give histogram a list of edges."
        )
    if int(width) * buckets == most - least:
        width = int(width)
    return [*(least + index * width for index in range(buckets)), most], width


def _bucket_counts(edges: Sequence[Any], width: Any, values: Iterable[Any]) -> list[int]:
    """How many values fall in each bucket. Only the last includes its upper edge."""
    least, most, last = edges[0], edges[-1], len(edges) - 2
    counts = [0] * (last + 1)
    for value in values:
        if value is not None and least <= value <= most:
            place = int((value - least) / width) if width else bisect.bisect_right(edges, value) - 1
            counts[min(place, last)] += 1
    return counts


def _least_hashes(size: int, rows: Iterator[Any]) -> Hashes | None:
    """The `size` least hashes of the distinct rows; `None` if only the rows' own code can tell them apart."""
    least = np.empty(0, np.uint64)
    while chunk := set(itertools.islice(rows, _SKETCHED_TOGETHER)):
        try:
            encoded = encode_keys(chunk)
        except JobError:
            return None
        least = np.union1d(least, hash_columns([encoded], len(encoded)))[:size]
    return least
