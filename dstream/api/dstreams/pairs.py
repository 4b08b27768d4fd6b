"""The methods of `DStream` that group or join `(key, value)` rows within one batch."""

from dstream.api.dstreams.base import Function, Stream
from dstream.api.dstreams.rows import RowSteps
from dstream.rdd.placement import portable_hash


class PairSteps(RowSteps):
    """Unless `numPartitions` is given, a result has the job's `partitions`, or else `defaultParallelism`."""

    def mapValues(self, f: Function) -> Stream:
        """Replace each value with `f(value)`.

        >>> batches(ssc.queueStream([[("a", "xy")]]).mapValues(len))
        [[('a', 2)]]
        """
        return self._step("mapValues", lambda rdd: rdd.mapValues(f), f)

    def flatMapValues(self, f: Function) -> Stream:
        """Make a pair for each item of `f(value)`.

        >>> batches(ssc.queueStream([[("a", 2)]]).flatMapValues(range))
        [[('a', 0), ('a', 1)]]
        """
        return self._step("flatMapValues", lambda rdd: rdd.flatMapValues(f), f)

    def reduceByKey(self, func: Function, numPartitions: int | None = None) -> Stream:
        """Combine each key's values with `func(a, b)`.

        >>> batches(ssc.queueStream([[("a", 1), ("b", 2), ("a", 3)]]).reduceByKey(max))
        [[('a', 3), ('b', 2)]]
        """
        num_partitions = self._num_partitions(numPartitions)
        return self._step("reduceByKey", lambda rdd: rdd.reduceByKey(func, num_partitions), func)

    def combineByKey(
        self, createCombiner: Function, mergeValue: Function, mergeCombiners: Function, numPartitions: int | None = None
    ) -> Stream:
        """Combine each key's values into something of another type.

        >>> pairs = ssc.queueStream([[("a", 1), ("a", 2)]])
        >>> batches(pairs.combineByKey(str, lambda text, n: f"{text}{n}", str.__add__))
        [[('a', '12')]]
        """
        functions, num_partitions = (createCombiner, mergeValue, mergeCombiners), self._num_partitions(numPartitions)
        return self._step("combineByKey", lambda rdd: rdd.combineByKey(*functions, num_partitions), *functions)

    def groupByKey(self, numPartitions: int | None = None) -> Stream:
        """Pair each key with an iterable of its values.

        >>> batches(ssc.queueStream([[("a", 1), ("a", 2)]]).groupByKey().mapValues(list))
        [[('a', [1, 2])]]
        """
        num_partitions = self._num_partitions(numPartitions)
        return self._step("groupByKey", lambda rdd: rdd.groupByKey(num_partitions))

    def partitionBy(self, numPartitions: int, partitionFunc: Function = portable_hash) -> Stream:
        """Put each pair in partition `partitionFunc(key) % numPartitions`; by default, by the key's hash.

        >>> batches(ssc.queueStream([[(1, "a"), (2, "b")]]).partitionBy(2, lambda key: key).glom())
        [[[(1, 'a')], [(2, 'b')]]]
        """
        num_partitions = self._num_partitions(numPartitions)
        return self._step("partitionBy", lambda rdd: rdd.partitionBy(num_partitions, partitionFunc), partitionFunc)

    def cogroup(self, other: Stream, numPartitions: int | None = None) -> Stream:
        """Pair each key with two iterables: its values in this stream, and those in the other.

        >>> both = ssc.queueStream([[("a", 1)]]).cogroup(ssc.queueStream([[("a", 2), ("a", 3)]]))
        >>> batches(both.mapValues(lambda sides: [list(side) for side in sides]))
        [[('a', [[1], [2, 3]])]]
        """
        return self._by_key("cogroup", other, numPartitions)

    def join(self, other: Stream, numPartitions: int | None = None) -> Stream:
        """Make `(key, (value, otherValue))` for each two pairs of a batch that have the same key.

        >>> batches(ssc.queueStream([[("a", 1), ("b", 2)]]).join(ssc.queueStream([[("a", 3)]])))
        [[('a', (1, 3))]]
        """
        return self._by_key("join", other, numPartitions)

    def leftOuterJoin(self, other: Stream, numPartitions: int | None = None) -> Stream:
        """Like `join`, and this stream's pairs that match nothing get `None`.

        >>> batches(ssc.queueStream([[("a", 1)]]).leftOuterJoin(ssc.queueStream([[("b", 2)]])))
        [[('a', (1, None))]]
        """
        return self._by_key("leftOuterJoin", other, numPartitions)

    def rightOuterJoin(self, other: Stream, numPartitions: int | None = None) -> Stream:
        """Like `join`, and the other stream's pairs that match nothing get `None`.

        >>> batches(ssc.queueStream([[("a", 1)]]).rightOuterJoin(ssc.queueStream([[("b", 2)]])))
        [[('b', (None, 2))]]
        """
        return self._by_key("rightOuterJoin", other, numPartitions)

    def fullOuterJoin(self, other: Stream, numPartitions: int | None = None) -> Stream:
        """Like `join`, and either stream's pairs that match nothing get `None`.

        >>> batches(ssc.queueStream([[("a", 1)]]).fullOuterJoin(ssc.queueStream([[("b", 2)]])))
        [[('a', (1, None)), ('b', (None, 2))]]
        """
        return self._by_key("fullOuterJoin", other, numPartitions)

    def _by_key(self, method: str, other: Stream, numPartitions: int | None) -> Stream:
        num_partitions = self._num_partitions(numPartitions)
        return self._combine(method, lambda left, right: getattr(left, method)(right, num_partitions), other)
