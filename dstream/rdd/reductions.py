"""Actions that boil an RDD down to one value: each partition first, then their results in order on the driver."""

import functools
import math
from collections.abc import Iterable
from typing import Any, Self

from dstream.core.errors import JobError
from dstream.core.task import Task
from dstream.rdd import loops
from dstream.rdd.base import Function
from dstream.rdd.keyed import KeyedSteps, copier


class Reductions(KeyedSteps):
    """Reducing, folding and aggregating."""

    def reduce(self, f: Function) -> Any:
        """Merge all rows with `f`, which must be associative.

        >>> sc.parallelize("abc").reduce(lambda a, b: a + b)
        'abc'
        """
        return _merged("reduce", f, self._pipe("reduce", loops.folded, f)._rows())

    def treeReduce(self, f: Function, depth: int = 2) -> Any:
        """`reduce`, with partitions' results merged on the workers, in about `depth` rounds and in no useful order.

        >>> sc.range(100, numSlices=10).treeReduce(max)
        99
        """
        return _merged("treeReduce", f, self._pipe("treeReduce", loops.folded, f)._thinned(f, depth))

    def fold(self, zeroValue: Any, op: Function) -> Any:
        """`aggregate` with one function for both jobs.

        >>> sc.range(1, 5).fold(1, lambda a, b: a * b)
        24
        """
        return self._aggregate("fold", copier(zeroValue), op, op)

    def aggregate(self, zeroValue: Any, seqOp: Function, combOp: Function) -> Any:
        """Fold each partition into a copy of `zeroValue` with `seqOp`, then those into another with `combOp`.

        >>> sc.parallelize("abca").aggregate(set(), lambda seen, x: seen | {x}, set.union) == {"a", "b", "c"}
        True
        """
        return self._aggregate("aggregate", copier(zeroValue), seqOp, combOp)

    def treeAggregate(self, zeroValue: Any, seqOp: Function, combOp: Function, depth: int = 2) -> Any:
        """`aggregate`, merging as `treeReduce` does.

        >>> sc.parallelize(["ab", "c"]).treeAggregate(0, lambda n, text: n + len(text), int.__add__)
        3
        """
        totals = self._pipe("treeAggregate", loops.folded, seqOp, copier(zeroValue))._thinned(combOp, depth)
        return functools.reduce(combOp, totals) if totals else zeroValue

    def reduceByKeyLocally(self, func: Function) -> dict[Any, Any]:
        """`reduceByKey`, finished on the driver as a dictionary.

        >>> sc.parallelize([("a", 1), ("a", 2)]).reduceByKeyLocally(max)
        {'a': 2}
        """
        totals: dict[Any, Any] = {}
        for key, value in self._pipe("reduceByKeyLocally", loops.combined, func)._rows():
            totals[key] = func(totals[key], value) if key in totals else value
        return totals

    def max(self, key: Function | None = None) -> Any:
        """The greatest row; of equals, the first.

        >>> sc.parallelize(["be", "ant"]).max(key=len)
        'ant'
        """
        return self._extreme(max, key)

    def min(self, key: Function | None = None) -> Any:
        """The least row; of equals, the first.

        >>> sc.parallelize([2, 1, 3]).min()
        1
        """
        return self._extreme(min, key)

    def sum(self) -> Any:
        """The sum of the rows.

        >>> sc.range(5).sum()
        10
        """
        return sum(self._summaries("sum", sum))

    def _aggregate(self, method: str, zero: Function, add: Function, merge: Function) -> Any:
        return functools.reduce(merge, self._pipe(method, loops.folded, add, zero)._rows(), zero())

    def _extreme(self, pick: Function, key: Function | None) -> Any:
        def best(rows: Iterable[Any], by: Function | None) -> list[Any]:
            found = pick(rows, key=by, default=rows)
            return [] if found is rows else [found]

        return _merged(pick.__name__, functools.partial(pick, key=key), self._whole(pick.__name__, best, key)._rows())

    def _thinned(self, merge: Function, depth: int) -> list[Any]:
        """Merge partitions of at most one row, for as long as a round saves the driver more work than it makes."""
        if depth < 1:
            raise JobError(f"depth must be at least 1, not {depth}.")
        rdd, num_partitions = self, float(self.getNumPartitions())
        fan_in = max(math.ceil(num_partitions ** (1 / depth)), 2)
        while num_partitions > fan_in + num_partitions / fan_in:
            num_partitions /= fan_in
            rdd = rdd._merge_into(int(num_partitions), merge)
        return rdd._rows()

    def _merge_into(self, num_partitions: int, merge: Function) -> Self:
        def address(task: Task, step: str, index: int, rows: Iterable[Any]) -> list[Any]:
            return [(index % num_partitions, row) for row in rows]

        return self._pipe("tree", address).reduceByKey(merge, num_partitions, int).values()


def _merged(method: str, merge: Function, totals: list[Any]) -> Any:
    if not totals:
        raise ValueError(f"{method}() of an empty RDD has no answer. Check isEmpty() first, or use fold.")
    return functools.reduce(merge, totals)
