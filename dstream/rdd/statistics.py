"""Actions that describe an RDD of numbers, and the approximate counts."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from dstream.core.errors import JobError
from dstream.rdd import loops, summaries
from dstream.rdd.actions import Actions
from dstream.rdd.reductions import Reductions
from dstream.rdd.summaries import BoundedFloat, StatCounter

_LEAST_ERROR = 0.000017
_LEAST_SKETCH = 1024


class Statistics(Reductions, Actions):
    """Moments, histograms and estimates."""

    def stats(self) -> StatCounter:
        """The count, mean, spread and range, in one pass.

        >>> sc.parallelize([1, 3]).stats()
        (count: 2, mean: 2.0, stdev: 1.0, max: 3.0, min: 1.0)
        """
        counters = self._own("stats", loops.folded, StatCounter.merge, StatCounter)._rows()
        return functools.reduce(StatCounter.mergeStats, counters, StatCounter())

    def mean(self) -> float:
        """The mean.

        >>> sc.parallelize([1, 2]).mean()
        1.5
        """
        return self.stats().mean()

    def variance(self) -> float:
        """The variance, dividing by the count.

        >>> sc.parallelize([1, 5]).variance()
        4.0
        """
        return self.stats().variance()

    def sampleVariance(self) -> float:
        """The variance, dividing by one less than the count.

        >>> sc.parallelize([1, 5]).sampleVariance()
        8.0
        """
        return self.stats().sampleVariance()

    def stdev(self) -> float:
        """The root of `variance`.

        >>> print(sc.parallelize([1, 5]).stdev())
        2.0
        """
        return self.stats().stdev()

    def sampleStdev(self) -> float:
        """The root of `sampleVariance`.

        >>> print(sc.parallelize([1, 3, 5]).sampleStdev())
        2.0
        """
        return self.stats().sampleStdev()

    def histogram(self, buckets: int | Sequence[Any]) -> tuple[Sequence[Any], list[int]]:
        """Bucket edges and counts, for the given edges or for so many equal buckets. `None` and NaN are skipped.

        >>> sc.parallelize([0, 1, 9, 10, None]).histogram(2)
        ([0, 5, 10], [2, 2])
        """
        if isinstance(buckets, list | tuple):
            edges, num_partitions = buckets, summaries.checked_edges(buckets)
        elif not isinstance(buckets, int):
            raise TypeError(f"buckets must be a whole number, or a list or tuple of edges, not {buckets!r}.")
        elif buckets < 1:
            raise JobError(f"a histogram needs at least 1 bucket, not {buckets}.")
        else:
            ranges = self._whole("histogram", _range_of)._rows()
            if not ranges:
                raise JobError("an empty RDD has no range to cut into buckets.", "Give histogram a list of edges.")
            least, most = min(ranges), max(ranges)
            single = buckets == 1 or least == most
            edges, num_partitions = ([least, most], None) if single else summaries.even_edges(least, most, buckets)
        counts = self._summaries("histogram", functools.partial(summaries.bucket_counts, edges, num_partitions))
        return edges, [sum(found[bucket] for found in counts) for bucket in range(len(edges) - 1)]

    def countApprox(self, timeout: int, confidence: float = 0.95) -> int:
        """The exact count, however long it takes.

        >>> sc.range(9).countApprox(1000)
        9
        """
        return self.count()

    def sumApprox(self, timeout: int, confidence: float = 0.95) -> BoundedFloat:
        """The exact sum, however long it takes.

        >>> total = sc.range(4).sumApprox(1000)
        >>> total, total.low, total.high
        (6.0, 6.0, 6.0)
        """
        return BoundedFloat(self.sum())

    def meanApprox(self, timeout: int, confidence: float = 0.95) -> BoundedFloat:
        """The exact mean, however long it takes.

        >>> sc.range(4).meanApprox(1000)
        1.5
        """
        return BoundedFloat(self.map(float).mean())

    def countApproxDistinct(self, relativeSD: float = 0.05) -> int:
        """About how many distinct rows there are, without a shuffle. Below 1,024 it is exact.

        >>> sc.parallelize("banana").countApproxDistinct()
        3
        """
        if relativeSD < _LEAST_ERROR:
            raise JobError(f"relativeSD must be at least {_LEAST_ERROR:f}.", "For no error, use distinct().count().")
        size = max(math.ceil(relativeSD**-2) + 2, _LEAST_SKETCH)
        sketches = self._summaries("countApproxDistinct", functools.partial(summaries.least_hashes, size))
        if any(sketch is None for sketch in sketches):
            return self.distinct().count()
        return summaries.distinct_estimate(size, sketches)


def _range_of(rows: Any) -> list[Any]:
    values = list(filter(summaries.is_present, rows))
    return [min(values), max(values)] if values else []
