"""Actions that bring rows to the driver, or run a function for its effect. They compute no more than they need."""

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from dstream.core.task import Task
from dstream.rdd import loops
from dstream.rdd.base import Function
from dstream.rdd.partitions import size
from dstream.rdd.rows import RowSteps

_GROWTH = 4


class Actions(RowSteps):
    """Collecting, taking and counting."""

    def collect(self) -> list[Any]:
        """All rows, in order.

        >>> sc.range(3).collect()
        [0, 1, 2]
        """
        return self._rows()

    def collectAsMap(self) -> dict[Any, Any]:
        """The pairs as a dictionary, in which a key's last value wins.

        >>> sc.parallelize([("a", 1), ("a", 2)]).collectAsMap()
        {'a': 2}
        """
        return dict(self._rows())

    def toLocalIterator(self, prefetchPartitions: bool = False) -> Iterator[Any]:
        """All rows, with one partition on the driver at a time; two with `prefetchPartitions`.

        >>> next(sc.range(3).toLocalIterator())
        0
        """
        num_partitions, stride = self.getNumPartitions(), 2 if prefetchPartitions else 1
        with self._shuffled_once():
            for start in range(0, num_partitions, stride):
                yield from self._rows(range(start, min(start + stride, num_partitions)))

    def take(self, num: int) -> list[Any]:
        """The first `num` rows. It reads the first partition, then more and more of them while rows are missing.

        >>> sc.range(10**12).take(2)
        [0, 1]
        """
        taken: list[Any] = []
        num_partitions, done = self.getNumPartitions(), 0
        if num <= 0:
            return taken
        with self._shuffled_once():
            while len(taken) < num and done < num_partitions:
                missing = num - len(taken)
                likely = missing * done // len(taken) + 1 if taken else num_partitions
                end = min(num_partitions, done + max(1, min(likely, done * _GROWTH)))
                heads = self._whole("take", lambda rows, count=missing: list(itertools.islice(rows, count)))
                taken += heads._rows(range(done, end))
                done = end
        return taken[:num]

    def first(self) -> Any:
        """The first row.

        >>> sc.range(5, 9).first()
        5
        """
        if not (rows := self.take(1)):
            raise ValueError("RDD is empty")
        return rows[0]

    def isEmpty(self) -> bool:
        """Whether there are no rows.

        >>> sc.parallelize([]).isEmpty()
        True
        """
        return not self._own("isEmpty", loops.mapped, lambda row: None).take(1)

    def top(self, num: int, key: Function | None = None) -> list[Any]:
        """The `num` greatest rows, greatest first.

        >>> sc.parallelize([3, 9, 5]).top(2)
        [9, 5]
        """
        return self._best("top", heapq.nlargest, num, key)

    def takeOrdered(self, num: int, key: Function | None = None) -> list[Any]:
        """The `num` least rows, least first.

        >>> sc.parallelize([3, 9, 5]).takeOrdered(2)
        [3, 5]
        """
        if num < 0:
            raise ValueError(f"takeOrdered cannot take a negative number of rows: {num}.")
        return self._best("takeOrdered", heapq.nsmallest, num, key) if num else []

    def lookup(self, key: Any) -> list[Any]:
        """The values of `key`. If the RDD is partitioned by key, only one partition is read.

        >>> sc.parallelize([("a", 1), ("b", 2), ("a", 3)]).lookup("a")
        [1, 3]
        """
        found = self._whole("lookup", lambda rows: [row[1] for row in rows if row[0] == key], keeps_keys=True)
        if (place := found.partitioner) is None:
            return found._rows()
        with found._shuffled_once():
            return found._rows([place(key)])

    def count(self) -> int:
        """How many rows there are.

        >>> sc.range(7).count()
        7
        """
        return sum(self._summaries("count", size))

    def countByValue(self) -> dict[Any, int]:
        """How often each row occurs.

        >>> dict(sc.parallelize("aba").countByValue())
        {'a': 2, 'b': 1}
        """
        totals: dict[Any, int] = defaultdict(int)
        for row, count in self._whole("countByValue", lambda rows: list(Counter(rows).items()))._rows():
            totals[row] += count
        return totals

    def countByKey(self) -> dict[Any, int]:
        """How many pairs each key has.

        >>> dict(sc.parallelize([("a", 5), ("a", 7)]).countByKey())
        {'a': 2}
        """
        return self.keys().countByValue()

    def foreach(self, f: Function) -> None:
        """Call `f` on each row, on the workers. A task that is retried calls it again.

        >>> total = sc.accumulator(0)
        >>> sc.range(4).foreach(total.add)
        >>> total.value
        6
        """
        self._pipe("foreach", _visited, f)._rows()

    def foreachPartition(self, f: Function) -> None:
        """Call `f` on an iterator over each partition, on the workers. A generator function is run to its end.

        >>> total = sc.accumulator(0)
        >>> sc.range(4).foreachPartition(lambda rows: total.add(sum(rows)))
        >>> total.value
        6
        """
        self._summaries("foreachPartition", lambda rows, fn: _exhaust(fn(rows)), f)

    def _best(self, method: str, choose: Function, num: int, key: Function | None) -> list[Any]:
        return choose(num, self._whole(method, lambda rows, by: choose(num, rows, key=by), key)._rows(), key=key)


def _visited(task: Task, step: str, index: int, rows: Iterable[Any], fn: Function) -> list[Any]:
    _exhaust(loops.mapped(task, step, index, rows, fn))
    return []


def _exhaust(result: object) -> None:
    if isinstance(result, Iterable):
        deque(result, maxlen=0)
