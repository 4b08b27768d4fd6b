"""The methods of `DStream` that combine recent batches. Durations are in batch time."""

import operator
from typing import Any

from dstream.api.dstreams.base import Function, Stream, describe
from dstream.api.dstreams.pairs import PairSteps
from dstream.api.dstreams.rows import count_rows
from dstream.core.durations import Duration, to_ms
from dstream.core.errors import JobError
from dstream.graph.window import WindowNode
from dstream.operators.python.nodes import WindowTotals
from dstream.operators.python.state import ReduceWindow
from dstream.rdd.keyed import ResultIterable

_INVERSE_FROM_SLIDES = 5
"""A window shorter than this is reduced afresh, as in PySpark. It shows: only the inverse leaves spent keys behind."""


class WindowSteps(PairSteps):
    """A window's duration and its slide are multiples of the stream's own slide, which is the default for its slide."""

    def window(self, windowDuration: Duration, slideDuration: Duration | None = None) -> Stream:
        """Every `slideDuration`, the rows of the last `windowDuration`.

        >>> batches(ssc.queueStream([[1], [2], [3]]).window(2))
        [[1], [1, 2], [2, 3]]
        """
        return self._derive(WindowNode(self._node, *self._spans_ms(windowDuration, slideDuration)))

    def reduceByKeyAndWindow(
        self,
        func: Function,
        invFunc: Function | None,
        windowDuration: Duration,
        slideDuration: Duration | None = None,
        numPartitions: int | None = None,
        filterFunc: Function | None = None,
    ) -> Stream:
        """Combine each key's values in the window with `func(a, b)`.

        With `invFunc(total, leaving)`, a slide costs what enters and leaves, and a key stays until
        `filterFunc((key, total))` is false. Without it, `filterFunc` is ignored, as in PySpark.

        >>> from operator import add, sub
        >>> batches(ssc.queueStream([[("a", 1)], [("a", 2)], [("a", 4)]]).reduceByKeyAndWindow(add, sub, 2))
        [[('a', 1)], [('a', 3)], [('a', 6)]]
        """
        length_ms, slide_ms = self._spans_ms(windowDuration, slideDuration)
        reduced, num_partitions = self.reduceByKey(func, numPartitions), self._num_partitions(numPartitions)
        if invFunc and length_ms >= _INVERSE_FROM_SLIDES * slide_ms:
            label, fingerprint = describe("reduceByKeyAndWindow", [func, invFunc, *filter(None, [filterFunc])])
            deltas = WindowNode(reduced._node, length_ms, slide_ms, deltas=True)
            totals = ReduceWindow(f"totals-{deltas.default_name}", label, num_partitions)
            return self._derive(WindowTotals(deltas, totals, [func, invFunc, filterFunc], fingerprint))
        afresh = reduced.window(windowDuration, slideDuration).reduceByKey(func, num_partitions)
        return afresh.filter(filterFunc) if invFunc and filterFunc else afresh

    def reduceByWindow(
        self,
        reduceFunc: Function,
        invReduceFunc: Function | None,
        windowDuration: Duration,
        slideDuration: Duration | None,
    ) -> Stream:
        """Combine all the rows in the window into one.

        >>> batches(ssc.queueStream([[9, 1], [2], [3]]).reduceByWindow(max, None, 2, 1))
        [[9], [9], [3]]
        """
        keyed = self._step("reduceByWindow", lambda rdd: rdd.map(lambda row: (None, row)))
        totals = keyed.reduceByKeyAndWindow(reduceFunc, invReduceFunc, windowDuration, slideDuration, 1)
        return totals._step("values", lambda rdd: rdd.values())

    def countByWindow(self, windowDuration: Duration, slideDuration: Duration | None) -> Stream:
        """The number of rows in the window.

        >>> batches(ssc.queueStream([["a", "b"], ["c"], ["d"]]).countByWindow(2, 1))
        [[2], [3], [2]]
        """
        counts = self._step("countByWindow", lambda rdd: rdd.mapPartitions(count_rows).filter(bool))
        return counts.reduceByWindow(operator.add, operator.sub, windowDuration, slideDuration)

    def countByValueAndWindow(
        self, windowDuration: Duration, slideDuration: Duration | None, numPartitions: int | None = None
    ) -> Stream:
        """`(row, times seen)` for each distinct row in the window.

        >>> batches(ssc.queueStream([["a"], ["a", "b"], []]).countByValueAndWindow(2, 1))
        [[('a', 1)], [('a', 2), ('b', 1)], [('a', 1), ('b', 1)]]
        """
        ones = self._step("countByValueAndWindow", lambda rdd: rdd.map(lambda row: (row, 1)))
        return ones.reduceByKeyAndWindow(
            operator.add, operator.sub, windowDuration, slideDuration, numPartitions, operator.itemgetter(1)
        )

    def groupByKeyAndWindow(
        self, windowDuration: Duration, slideDuration: Duration | None, numPartitions: int | None = None
    ) -> Stream:
        """Pair each key with an iterable of its values in the window, oldest first.

        >>> batches(ssc.queueStream([[("a", 1)], [("a", 2)]]).groupByKeyAndWindow(2, 1).mapValues(list))
        [[('a', [1])], [('a', [1, 2])]]
        """
        lists = self._step("groupByKeyAndWindow", lambda rdd: rdd.mapValues(lambda value: [value]))
        grouped = lists.reduceByKeyAndWindow(operator.iadd, _drop_oldest, windowDuration, slideDuration, numPartitions)
        return grouped.mapValues(ResultIterable)

    def _spans_ms(self, length: Duration, slide: Duration | None) -> tuple[int, int]:
        length_ms = self._multiple(length, "windowDuration")
        return length_ms, self._period_ms if slide is None else self._multiple(slide, "slideDuration")

    def _multiple(self, duration: Duration, what: str) -> int:
        ms = to_ms(duration, what)
        if ms % self._period_ms:
            raise JobError(
                f"{what} must be a multiple of the stream's slide (batch) duration, {self._period_ms} ms, not {ms} ms."
            )
        return ms


def _drop_oldest(values: list[Any], leaving: list[Any]) -> list[Any]:
    return values[len(leaving) :]
