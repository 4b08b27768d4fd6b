"""`RDD`: PySpark's interface to a dataset of Python rows. The modules beside this one have its algorithms."""

import functools
import heapq
import itertools
import operator
import shlex
import warnings
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import GenericAlias
from typing import TYPE_CHECKING, Any, NoReturn

from dstream.core import codes
from dstream.core.errors import JobError
from dstream.core.settings import whole
from dstream.core.storage import Location, Options, Storage
from dstream.core.task import Task
from dstream.execution.closures import Frozen
from dstream.execution.dask_collections import as_bag
from dstream.execution.dataset import Dataset, Leaf, current_scope
from dstream.execution.formats import ROWS
from dstream.execution.functions import step_name
from dstream.rdd import actions, files, keyed, loops, placement, sampling, summaries
from dstream.rdd.conf import StorageLevel
from dstream.rdd.loops import Function, Kind
from dstream.rdd.placement import portable_hash
from dstream.rdd.summaries import BoundedFloat, StatCounter

if TYPE_CHECKING:
    from dstream.rdd.context import DaskContext

_WRITE = "Use saveAsTextFile or saveAsPickleFile, or write each partition yourself with foreachPartition."

_GROWTH = 4
_NO_MATCH = (None,)
"""The values of the side of an outer join that lacks the key."""

_ids = itertools.count()
_unfinished: weakref.WeakKeyDictionary[Dataset, Frozen] = weakref.WeakKeyDictionary()


class Unsupported(JobError, NotImplementedError):
    """A part of PySpark that is tied to the JVM, Hadoop or Spark SQL."""

    code = "UNSUPPORTED_FEATURE"


def left_out(name: str, needs: str, remedy: str) -> Callable[..., NoReturn]:
    """A method that only says what to use in its place."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(f"{name} needs {needs}, which dstream does not have.", remedy)

    refuse.__name__ = name
    refuse.__doc__ = f"Not available. {remedy}\n\nArgs:\n    *args: Ignored.\n    **kwargs: Ignored."
    return refuse


class RDD:
    """An immutable, partitioned collection of Python objects, computed only when an action asks for it.

    A `DaskContext` makes RDDs, and a `DStream` has one for each batch. Methods that work by key need rows that are
    `(key, value)` pairs. Their `numPartitions` defaults to `spark.default.parallelism`, or else to the input's.

    >>> from dstream import DaskContext
    >>> with DaskContext("local[2]") as sc:
    ...     words = sc.parallelize(["to be", "or not to be"]).flatMap(str.split)
    ...     words.map(lambda word: (word, 1)).reduceByKey(lambda a, b: a + b).sortByKey().take(2)
    [('be', 2), ('not', 1)]
    """

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    is_cached = False
    is_checkpointed = False
    """Whether `checkpoint` has been called. `isCheckpointed` says whether it has happened."""

    def __init__(self, dataset: Dataset | Callable[[], Dataset], ctx: "DaskContext") -> None:
        self.ctx = ctx
        self._built = dataset if isinstance(dataset, Dataset) else None
        self._recipe = None if isinstance(dataset, Dataset) else dataset
        self._id = next(_ids)
        self._name: str | None = None
        self._level, self._is_local, self._is_cut = StorageLevel.NONE, False, False
        self._folder: Storage | None = None

    @property
    def context(self) -> "DaskContext":
        """The context that made this RDD."""
        return self.ctx

    @property
    def partitioner(self) -> placement.Partitioner | None:
        """How the pairs are partitioned by key, or `None`. Call it with a key to get that key's partition."""
        dataset = self._dataset
        by = portable_hash if dataset.partitioner == placement.BY_PORTABLE_HASH else dataset.partitioner
        return placement.Partitioner(dataset.num_partitions, by) if callable(by) and dataset.num_partitions else None

    def toDF(self, schema: Any = None, sampleRatio: float | None = None) -> Any:
        """The rows as a DataFrame of `dstream.spark.sql`. The context needs a `SparkSession`.

        Args:
            schema: The columns' names, or their names and types. By default both are inferred.
            sampleRatio: The share of rows that types are inferred from. By default, the first rows.
        """
        if self.ctx._to_frame is None:
            raise Unsupported("toDF needs a SparkSession.", "Call SparkSession.builder.getOrCreate() first.")
        return self.ctx._to_frame(self, schema, sampleRatio)

    def id(self) -> int:
        """A number that no other RDD has."""
        return self._id

    def name(self) -> str | None:
        """The name given by `setName`, or the path that was read."""
        return self._name

    def setName(self, name: str) -> "RDD":
        """Name this RDD, for `repr` and `toDebugString`.

        Args:
            name: The name.
        """
        self._name = name
        return self

    def getNumPartitions(self) -> int:
        """How many partitions there are."""
        return self._pending()[0].num_partitions

    def offsetRanges(self) -> list[Any]:
        """Of a batch from `KafkaUtils`: an `OffsetRange` for each of Kafka's partitions."""
        dataset = self._dataset
        while dataset.offset_ranges is None and len(dataset.parents) == 1:
            [dataset] = dataset.parents
        if dataset.offset_ranges is None:
            raise codes.INVALID_ARGUMENT("offsetRanges needs an RDD of a stream that KafkaUtils has made.")
        return list(dataset.offset_ranges)

    def toDebugString(self) -> bytes:
        """The stages that an action would run, as bytes, which is what PySpark gives."""
        return "\n".join([f"({self.getNumPartitions()}) {self!r}", *self.ctx.engine.explain([self._dataset])]).encode()

    def __repr__(self) -> str:
        return f"{self._name} RDD[{self._id}]" if self._name else f"RDD[{self._id}]"

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "An RDD cannot be used inside a function that runs on workers. Collect and broadcast it, or use a join."
        )

    # Transformations of each row or partition

    def map(self, f: Function, preservesPartitioning: bool = False) -> "RDD":
        """Apply `f` to each row.

        Args:
            f: Takes a row and returns the new row.
            preservesPartitioning: Whether `f` leaves every key as it is, which can save a later shuffle.
        """
        return self._pipe("map", Kind.MAP, f, keeps_keys=preservesPartitioning)

    def flatMap(self, f: Function, preservesPartitioning: bool = False) -> "RDD":
        """Replace each row by the items of `f(row)`.

        Args:
            f: Takes a row and returns an iterable of rows.
            preservesPartitioning: Whether `f` leaves every key as it is, which can save a later shuffle.
        """
        return self._pipe("flatMap", Kind.FLAT_MAP, f, keeps_keys=preservesPartitioning)

    def filter(self, f: Function) -> "RDD":
        """Keep the rows for which `f` is true.

        Args:
            f: Takes a row and returns whether to keep it.
        """
        return self._pipe("filter", Kind.FILTER, f, keeps_keys=True)

    def mapPartitions(self, f: Function, preservesPartitioning: bool = False) -> "RDD":
        """Replace each partition by the rows that `f` makes of it.

        Args:
            f: Takes an iterator over a partition's rows and returns an iterable of rows.
            preservesPartitioning: Whether `f` leaves every key as it is, which can save a later shuffle.

        >>> from dstream import DaskContext
        >>> with DaskContext("local[2]") as sc:
        ...     sc.range(4, numSlices=2).mapPartitions(lambda rows: [sum(rows)]).collect()
        [1, 5]
        """
        return self._whole("mapPartitions", lambda rows, fn: fn(rows), f, keeps_keys=preservesPartitioning)

    def mapPartitionsWithIndex(self, f: Function, preservesPartitioning: bool = False) -> "RDD":
        """Like `mapPartitions`, and `f` is also given the partition's index.

        Args:
            f: Takes a partition's index and an iterator over its rows, and returns an iterable of rows.
            preservesPartitioning: Whether `f` leaves every key as it is, which can save a later shuffle.
        """
        return self._pipe("mapPartitionsWithIndex", loops.indexed, f, keeps_keys=preservesPartitioning)

    def mapPartitionsWithSplit(self, f: Function, preservesPartitioning: bool = False) -> "RDD":
        """A deprecated name for `mapPartitionsWithIndex`.

        Args:
            f: Takes a partition's index and an iterator over its rows, and returns an iterable of rows.
            preservesPartitioning: Whether `f` leaves every key as it is, which can save a later shuffle.
        """
        warnings.warn("Use mapPartitionsWithIndex instead of mapPartitionsWithSplit.", FutureWarning, stacklevel=2)
        return self.mapPartitionsWithIndex(f, preservesPartitioning)

    def glom(self) -> "RDD":
        """Turn each partition into one row, a list."""
        return self._whole("glom", lambda rows: [list(rows)])

    def keyBy(self, f: Function) -> "RDD":
        """Pair each row with the key `f(row)`.

        Args:
            f: Takes a row and returns its key.
        """
        return self._pipe("keyBy", Kind.KEY_BY, f)

    def keys(self) -> "RDD":
        """The first item of each row."""
        return self._own("keys", Kind.MAP, operator.itemgetter(0))

    def values(self) -> "RDD":
        """The second item of each row."""
        return self._own("values", Kind.MAP, operator.itemgetter(1))

    def mapValues(self, f: Function) -> "RDD":
        """Apply `f` to each pair's value. Keys stay in their partitions.

        Args:
            f: Takes a value and returns the new value.
        """
        return self._pipe("mapValues", Kind.MAP_VALUES, f, keeps_keys=True)

    def flatMapValues(self, f: Function) -> "RDD":
        """Pair each key with every item of `f(value)`. Keys stay in their partitions.

        Args:
            f: Takes a value and returns an iterable of values.
        """
        return self._pipe("flatMapValues", Kind.FLAT_MAP_VALUES, f, keeps_keys=True)

    # Unions, zips and repartitioning

    def union(self, other: "RDD") -> "RDD":
        """The rows of this RDD, then those of `other`.

        Args:
            other: The other RDD.
        """
        return self.ctx.union([self, other])

    def __add__(self, other: "RDD") -> "RDD":
        return self.union(other)

    def repartition(self, numPartitions: int) -> "RDD":
        """Shuffle the rows round-robin, ten at a time, into new partitions.

        Args:
            numPartitions: How many partitions the result has.
        """
        return self.coalesce(numPartitions, shuffle=True)

    def coalesce(self, numPartitions: int, shuffle: bool = False) -> "RDD":
        """Join neighbouring partitions, without a shuffle.

        Args:
            numPartitions: The most partitions that the result may have.
            shuffle: Whether to shuffle the rows as `repartition` does, which can also add partitions.
        """
        rearrange = placement.partitioned if shuffle else placement.coalesced
        return self._wrap(rearrange(self._dataset, whole(numPartitions, "numPartitions")))

    def cartesian(self, other: "RDD") -> "RDD":
        """Every pair of a row of this RDD and a row of `other`.

        Args:
            other: The other RDD.
        """
        return self._wrap(placement.cartesian(self._dataset, checked(other)._dataset))

    def zip(self, other: "RDD") -> "RDD":
        """Pair the rows by position. Both RDDs need as many partitions, and as many rows in each.

        Args:
            other: The other RDD.
        """
        return self._wrap(placement.zipped(self._dataset, checked(other)._dataset))

    def zipWithIndex(self) -> "RDD":
        """Pair each row with its position. Unless there is one partition, this counts the rows at once."""
        sizes = self._summaries("zipWithIndex", loops.size) if self.getNumPartitions() > 1 else []
        starts = [0, *itertools.accumulate(sizes)]
        return self._pipe("zipWithIndex", lambda task, step, index, rows: zip(rows, itertools.count(starts[index])))

    def zipWithUniqueId(self) -> "RDD":
        """Pair each row with a number of its own, without counting: partition `i` of `n` gives `i`, `i + n`, ..."""
        stride = self.getNumPartitions()
        return self._pipe("zipWithUniqueId", lambda task, step, index, rows: zip(rows, itertools.count(index, stride)))

    # Aggregations by key

    def partitionBy(self, numPartitions: int | None, partitionFunc: Function = portable_hash) -> "RDD":
        """Shuffle the pairs so that those with equal keys are in one partition.

        Args:
            numPartitions: How many partitions the result has.
            partitionFunc: Returns a whole number for a key. That number modulo `numPartitions` is the key's partition.
        """
        num_partitions = keyed.partitions_after(self, numPartitions)
        if self.partitioner == (num_partitions, partitionFunc):
            return self
        pairs = self._own("partitionBy", Kind.MAP, keyed.as_pair)
        return self._wrap(placement.by_key(pairs._dataset, "partitionBy", num_partitions, partitionFunc))

    def combineByKey(
        self,
        createCombiner: Function,
        mergeValue: Function,
        mergeCombiners: Function,
        numPartitions: int | None = None,
        partitionFunc: Function = portable_hash,
    ) -> "RDD":
        """Combine each key's values into a total, which may have another type.

        Args:
            createCombiner: Makes a total from a key's first value in a partition.
            mergeValue: Takes a total and a value, and returns the new total.
            mergeCombiners: Merges two totals into one.
            numPartitions: How many partitions the result has.
            partitionFunc: Returns a whole number for a key. That number modulo `numPartitions` is the key's partition.

        >>> from dstream import DaskContext
        >>> with DaskContext("local[2]") as sc:
        ...     pairs = sc.parallelize([("a", 1), ("a", 2), ("a", 3)])
        ...     pairs.combineByKey(str, lambda text, n: text + str(n), str.__add__).collect()
        [('a', '123')]
        """
        return keyed.combine(
            self, "combineByKey", createCombiner, mergeValue, mergeCombiners, numPartitions, partitionFunc
        )

    def reduceByKey(
        self, func: Function, numPartitions: int | None = None, partitionFunc: Function = portable_hash
    ) -> "RDD":
        """Merge each key's values into one. Each partition is combined before the shuffle.

        Args:
            func: Merges two values into one. It must be associative.
            numPartitions: How many partitions the result has.
            partitionFunc: Returns a whole number for a key. That number modulo `numPartitions` is the key's partition.
        """
        return keyed.combine(self, "reduceByKey", None, func, func, numPartitions, partitionFunc)

    def aggregateByKey(
        self,
        zeroValue: Any,
        seqFunc: Function,
        combFunc: Function,
        numPartitions: int | None = None,
        partitionFunc: Function = portable_hash,
    ) -> "RDD":
        """Fold each key's values into a copy of `zeroValue`.

        Args:
            zeroValue: The total to start from. It is used many times, so merging it in must change nothing.
            seqFunc: Takes a total and a value, and returns the new total.
            combFunc: Merges two totals into one.
            numPartitions: How many partitions the result has.
            partitionFunc: Returns a whole number for a key. That number modulo `numPartitions` is the key's partition.
        """
        start = keyed.starter(zeroValue, seqFunc)
        return keyed.combine(self, "aggregateByKey", start, seqFunc, combFunc, numPartitions, partitionFunc)

    def foldByKey(
        self, zeroValue: Any, func: Function, numPartitions: int | None = None, partitionFunc: Function = portable_hash
    ) -> "RDD":
        """`aggregateByKey` with one function for both jobs.

        Args:
            zeroValue: The total to start from. It is used many times, so merging it in must change nothing.
            func: Merges two values into one. It must be associative.
            numPartitions: How many partitions the result has.
            partitionFunc: Returns a whole number for a key. That number modulo `numPartitions` is the key's partition.
        """
        start = keyed.starter(zeroValue, func)
        return keyed.combine(self, "foldByKey", start, func, func, numPartitions, partitionFunc)

    def groupByKey(self, numPartitions: int | None = None, partitionFunc: Function = portable_hash) -> "RDD":
        """Gather each key's values.

        Args:
            numPartitions: How many partitions the result has.
            partitionFunc: Returns a whole number for a key. That number modulo `numPartitions` is the key's partition.
        """
        return keyed.group(self, "groupByKey", numPartitions, partitionFunc, Kind.MAP_VALUES, keyed.ResultIterable)

    def groupBy(self, f: Function, numPartitions: int | None = None, partitionFunc: Function = portable_hash) -> "RDD":
        """Gather the rows that have the same `f(row)`.

        Args:
            f: Takes a row and returns its key.
            numPartitions: How many partitions the result has.
            partitionFunc: Returns a whole number for a key. That number modulo `numPartitions` is the key's partition.
        """
        return self._pipe("groupBy", Kind.KEY_BY, f).groupByKey(numPartitions, partitionFunc)

    def distinct(self, numPartitions: int | None = None) -> "RDD":
        """One of each set of equal rows.

        Args:
            numPartitions: How many partitions the result has.
        """
        pairs = self._whole("distinct", lambda rows: list(dict.fromkeys(rows).items()))
        shuffled = keyed.shuffle(pairs, numPartitions, portable_hash)
        return shuffled._whole("distinct", lambda rows: list(dict(rows)))

    # Joins and set operations

    def join(self, other: "RDD", numPartitions: int | None = None) -> "RDD":
        """`(key, (left, right))` for every two pairs with equal keys.

        Args:
            other: The other RDD.
            numPartitions: How many partitions the result has.

        >>> from dstream import DaskContext
        >>> with DaskContext("local[2]") as sc:
        ...     sc.parallelize([("a", 1), ("b", 2)]).join(sc.parallelize([("a", "x")])).collect()
        [('a', (1, 'x'))]
        """
        return self._join("join", [other], numPartitions, itertools.product)

    def leftOuterJoin(self, other: "RDD", numPartitions: int | None = None) -> "RDD":
        """`join`, with `None` on the right for keys that `other` lacks.

        Args:
            other: The other RDD.
            numPartitions: How many partitions the result has.
        """
        return self._join("leftOuterJoin", [other], numPartitions, lambda a, b: itertools.product(a, b or _NO_MATCH))

    def rightOuterJoin(self, other: "RDD", numPartitions: int | None = None) -> "RDD":
        """`join`, with `None` on the left for keys that this RDD lacks.

        Args:
            other: The other RDD.
            numPartitions: How many partitions the result has.
        """
        return self._join("rightOuterJoin", [other], numPartitions, lambda a, b: itertools.product(a or _NO_MATCH, b))

    def fullOuterJoin(self, other: "RDD", numPartitions: int | None = None) -> "RDD":
        """`join`, with `None` on whichever side lacks the key.

        Args:
            other: The other RDD.
            numPartitions: How many partitions the result has.
        """
        return self._join(
            "fullOuterJoin", [other], numPartitions, lambda a, b: itertools.product(a or _NO_MATCH, b or _NO_MATCH)
        )

    def cogroup(self, other: "RDD", numPartitions: int | None = None) -> "RDD":
        """For each key of either RDD, its values in each.

        Args:
            other: The other RDD.
            numPartitions: How many partitions the result has.

        >>> from dstream import DaskContext
        >>> with DaskContext("local[2]") as sc:
        ...     sc.parallelize([("a", 1), ("a", 2)]).cogroup(sc.emptyRDD()).collect()
        [('a', (ResultIterable([1, 2]), ResultIterable([])))]
        """
        return self._join("cogroup", [other], numPartitions, keyed.cogrouped)

    def groupWith(self, other: "RDD", *others: "RDD") -> "RDD":
        """`cogroup` for any number of RDDs.

        Args:
            other: The other RDD.
            *others: Any further RDDs.
        """
        return self._join("groupWith", [other, *others], None, keyed.cogrouped)

    def subtractByKey(self, other: "RDD", numPartitions: int | None = None) -> "RDD":
        """The pairs whose keys `other` lacks.

        Args:
            other: The other RDD.
            numPartitions: How many partitions the result has.
        """
        return self._join("subtractByKey", [other], numPartitions, lambda ours, theirs: () if theirs else ours)

    def subtract(self, other: "RDD", numPartitions: int | None = None) -> "RDD":
        """The rows that `other` lacks, repeats included.

        Args:
            other: The other RDD.
            numPartitions: How many partitions the result has.
        """
        return self._as_keys("subtract").subtractByKey(checked(other)._as_keys("subtract"), numPartitions).keys()

    def intersection(self, other: "RDD") -> "RDD":
        """The rows that both RDDs have, once each.

        Args:
            other: The other RDD.
        """
        left, right = self._as_keys("intersection"), checked(other)._as_keys("intersection")
        return left._join("intersection", [right], None, lambda a, b: a[:1] if b else ()).keys()

    # Sorting

    def sortByKey(
        self, ascending: bool = True, numPartitions: int | None = None, keyfunc: Function = keyed.identity
    ) -> "RDD":
        """Order the pairs by key. For more than one partition, this reads the RDD at once to sample it.

        Args:
            ascending: Whether the least comes first.
            numPartitions: How many partitions the result has.
            keyfunc: Takes a key and returns what to sort by.
        """
        return keyed.sort_by_key(self, ascending, numPartitions, keyfunc)

    def sortBy(self, keyfunc: Function, ascending: bool = True, numPartitions: int | None = None) -> "RDD":
        """Order the rows by `keyfunc(row)`.

        Args:
            keyfunc: Takes a row and returns what to sort by.
            ascending: Whether the least comes first.
            numPartitions: How many partitions the result has.
        """
        return self._pipe("sortBy", Kind.KEY_BY, keyfunc).sortByKey(ascending, numPartitions).values()

    def repartitionAndSortWithinPartitions(
        self,
        numPartitions: int | None = None,
        partitionFunc: Function = portable_hash,
        ascending: bool = True,
        keyfunc: Function = keyed.identity,
    ) -> "RDD":
        """`partitionBy`, then order each partition by `keyfunc(key)`.

        Args:
            numPartitions: How many partitions the result has.
            partitionFunc: Returns a whole number for a key. That number modulo `numPartitions` is the key's partition.
            ascending: Whether the least comes first.
            keyfunc: Takes a key and returns what to sort by.
        """
        placed = self.partitionBy(numPartitions, partitionFunc)
        return keyed.sort_partitions(placed, "repartitionAndSortWithinPartitions", ascending, keyfunc)

    # Sampling

    def sample(self, withReplacement: bool, fraction: float, seed: int | None = None) -> "RDD":
        """A random sample of the rows.

        Args:
            withReplacement: Whether a row can be drawn more than once.
            fraction: The probability of keeping a row; with replacement, how often it is drawn on average.
            seed: Makes the draws repeatable. By default they differ from run to run.
        """
        sampling.check([fraction])
        return sampling.drawn(self, "sample", seed, lambda rng, row: sampling.copies(rng, withReplacement, fraction))

    def sampleByKey(self, withReplacement: bool, fractions: Mapping[Any, float], seed: int | None = None) -> "RDD":
        """`sample`, with a fraction for each key.

        Args:
            withReplacement: Whether a row can be drawn more than once.
            fractions: The fraction for each key.
            seed: Makes the draws repeatable. By default they differ from run to run.
        """
        sampling.check(fractions.values())
        return sampling.drawn(
            self, "sampleByKey", seed, lambda rng, row: sampling.copies(rng, withReplacement, fractions[row[0]])
        )

    def randomSplit(self, weights: Sequence[float], seed: int | None = None) -> list["RDD"]:
        """An RDD for each weight. Every row is in exactly one of them.

        Args:
            weights: The relative sizes of the RDDs.
            seed: Makes the draws repeatable. By default they differ from run to run.
        """
        return sampling.random_split(self, weights, seed)

    def takeSample(self, withReplacement: bool, num: int, seed: int | None = None) -> list[Any]:
        """A list of random rows, in random order. Without replacement, it has at most all of them.

        Args:
            withReplacement: Whether a row can be drawn more than once.
            num: How many rows to return.
            seed: Makes the draws repeatable. By default they differ from run to run.
        """
        return sampling.take_sample(self, withReplacement, num, seed)

    # Actions

    def collect(self) -> list[Any]:
        """All rows, in order."""
        return self._rows()

    def collectAsMap(self) -> dict[Any, Any]:
        """The pairs as a dictionary, in which a key's last value wins."""
        return dict(self._rows())

    def toLocalIterator(self, prefetchPartitions: bool = False) -> Iterator[Any]:
        """Iterate over the rows, with one partition on the driver at a time.

        Args:
            prefetchPartitions: Whether to fetch two partitions at a time.
        """
        num_partitions, stride = self.getNumPartitions(), 2 if prefetchPartitions else 1
        with actions.shuffled_once(self):
            for start in range(0, num_partitions, stride):
                yield from self._rows(range(start, min(start + stride, num_partitions)))

    def toBag(self) -> Any:
        """A Dask bag of the rows, which are computed now. On a cluster they stay there, for its client to use.

        >>> from dstream import DaskContext
        >>> with DaskContext("local[2]") as sc:
        ...     sc.range(4).toBag().sum().compute(scheduler="threads")
        6
        """
        return as_bag(self.ctx.engine, self._dataset)

    def take(self, num: int) -> list[Any]:
        """The first `num` rows. It reads the first partition, then more and more of them while rows are missing.

        Args:
            num: How many rows to return.
        """
        taken: list[Any] = []
        num_partitions, done = self.getNumPartitions(), 0
        if num <= 0:
            return taken
        with actions.shuffled_once(self):
            while len(taken) < num and done < num_partitions:
                missing = num - len(taken)
                likely = missing * done // len(taken) + 1 if taken else num_partitions
                end = min(num_partitions, done + max(1, min(likely, done * _GROWTH)))
                heads = self._whole("take", lambda rows, count=missing: list(itertools.islice(rows, count)))
                taken += heads._rows(range(done, end))
                done = end
        return taken[:num]

    def first(self) -> Any:
        """The first row."""
        if not (rows := self.take(1)):
            raise ValueError("RDD is empty")
        return rows[0]

    def isEmpty(self) -> bool:
        """Whether there are no rows."""
        return not self._own("isEmpty", Kind.MAP, lambda row: None).take(1)

    def top(self, num: int, key: Function | None = None) -> list[Any]:
        """The `num` greatest rows, greatest first.

        Args:
            num: How many rows to return.
            key: Takes a row and returns what to compare. By default, rows themselves are compared.
        """
        return actions.best(self, "top", heapq.nlargest, num, key)

    def takeOrdered(self, num: int, key: Function | None = None) -> list[Any]:
        """The `num` least rows, least first.

        Args:
            num: How many rows to return.
            key: Takes a row and returns what to compare. By default, rows themselves are compared.
        """
        if num < 0:
            raise ValueError(f"takeOrdered cannot take a negative number of rows: {num}.")
        return actions.best(self, "takeOrdered", heapq.nsmallest, num, key) if num else []

    def lookup(self, key: Any) -> list[Any]:
        """The values of `key`. If the RDD is partitioned by key, only one partition is read.

        Args:
            key: The key to find.
        """
        found = self._whole("lookup", lambda rows: [row[1] for row in rows if row[0] == key], keeps_keys=True)
        if (place := found.partitioner) is None:
            return found._rows()
        with actions.shuffled_once(found):
            return found._rows([place(key)])

    def count(self) -> int:
        """How many rows there are."""
        return sum(self._summaries("count", loops.size))

    def countByValue(self) -> dict[Any, int]:
        """How often each row occurs."""
        totals: dict[Any, int] = defaultdict(int)
        for row, count in self._whole("countByValue", lambda rows: list(Counter(rows).items()))._rows():
            totals[row] += count
        return totals

    def countByKey(self) -> dict[Any, int]:
        """How many pairs each key has."""
        return self.keys().countByValue()

    def foreach(self, f: Function) -> None:
        """Call `f` on each row, on the workers. A task that is retried calls it again.

        Args:
            f: Takes a row.
        """
        self._pipe("foreach", lambda *args: deque(Kind.MAP(*args), maxlen=0), f)._rows()

    def foreachPartition(self, f: Function) -> None:
        """Call `f` on each partition, on the workers. A task that is retried calls it again.

        Args:
            f: Takes an iterator over a partition's rows. A generator function is run to its end.
        """
        self._summaries("foreachPartition", lambda rows, fn: actions.exhaust(fn(rows)), f)

    # Reductions

    def reduce(self, f: Function) -> Any:
        """Merge all rows into one. An empty RDD raises `ValueError`.

        Args:
            f: Merges two rows into one. It must be associative.
        """
        return actions.merged("reduce", f, self._pipe("reduce", loops.folded, f)._rows())

    def treeReduce(self, f: Function, depth: int = 2) -> Any:
        """Like `reduce`, but partitions' results are merged on the workers, in no particular order.

        Args:
            f: Merges two rows into one. It must be associative.
            depth: About how many rounds of merging there are.
        """
        return actions.merged("treeReduce", f, actions.tree_merge(self._pipe("treeReduce", loops.folded, f), f, depth))

    def fold(self, zeroValue: Any, op: Function) -> Any:
        """`aggregate` with one function for both jobs.

        Args:
            zeroValue: The total to start from. It is used many times, so merging it in must change nothing.
            op: Merges two rows into one. It must be associative.
        """
        return actions.aggregate(self, "fold", keyed.copier(zeroValue), op, op)

    def aggregate(self, zeroValue: Any, seqOp: Function, combOp: Function) -> Any:
        """Fold each partition into a copy of `zeroValue` with `seqOp`, then those into another with `combOp`.

        Args:
            zeroValue: The total to start from. It is used many times, so merging it in must change nothing.
            seqOp: Takes a total and a row, and returns the new total.
            combOp: Merges two totals into one.

        >>> from dstream import DaskContext
        >>> with DaskContext("local[2]") as sc:
        ...     sc.parallelize(["ab", "c"]).aggregate(0, lambda n, text: n + len(text), lambda a, b: a + b)
        3
        """
        return actions.aggregate(self, "aggregate", keyed.copier(zeroValue), seqOp, combOp)

    def treeAggregate(self, zeroValue: Any, seqOp: Function, combOp: Function, depth: int = 2) -> Any:
        """`aggregate`, merging as `treeReduce` does.

        Args:
            zeroValue: The total to start from. It is used many times, so merging it in must change nothing.
            seqOp: Takes a total and a row, and returns the new total.
            combOp: Merges two totals into one.
            depth: About how many rounds of merging there are.
        """
        folded = self._pipe("treeAggregate", loops.folded, seqOp, keyed.copier(zeroValue))
        totals = actions.tree_merge(folded, combOp, depth)
        return functools.reduce(combOp, totals) if totals else zeroValue

    def reduceByKeyLocally(self, func: Function) -> dict[Any, Any]:
        """`reduceByKey`, finished on the driver as a dictionary.

        Args:
            func: Merges two values into one. It must be associative.
        """
        totals: dict[Any, Any] = {}
        for key, value in self._pipe("reduceByKeyLocally", loops.combined, func)._rows():
            totals[key] = func(totals[key], value) if key in totals else value
        return totals

    def max(self, key: Function | None = None) -> Any:
        """The greatest row; of equals, the first.

        Args:
            key: Takes a row and returns what to compare. By default, rows themselves are compared.
        """
        return actions.extreme(self, max, key)

    def min(self, key: Function | None = None) -> Any:
        """The least row; of equals, the first.

        Args:
            key: Takes a row and returns what to compare. By default, rows themselves are compared.
        """
        return actions.extreme(self, min, key)

    def sum(self) -> Any:
        """The sum of the rows."""
        return sum(self._summaries("sum", sum))

    # Statistics

    def stats(self) -> StatCounter:
        """The count, mean, spread and range, in one pass."""
        counters = self._own("stats", loops.folded, StatCounter.merge, StatCounter)._rows()
        return functools.reduce(StatCounter.mergeStats, counters, StatCounter())

    def mean(self) -> float:
        """The mean."""
        return self.stats().mean()

    def variance(self) -> float:
        """The variance, dividing by the count."""
        return self.stats().variance()

    def sampleVariance(self) -> float:
        """The variance, dividing by one less than the count."""
        return self.stats().sampleVariance()

    def stdev(self) -> float:
        """The standard deviation: the square root of `variance`."""
        return self.stats().stdev()

    def sampleStdev(self) -> float:
        """The square root of `sampleVariance`."""
        return self.stats().sampleStdev()

    def histogram(self, buckets: int | Sequence[Any]) -> tuple[Sequence[Any], list[int]]:
        """The bucket edges, and how many rows fall in each bucket. `None` and NaN are skipped.

        Args:
            buckets: A list of sorted edges, or how many equal buckets to make.

        >>> from dstream import DaskContext
        >>> with DaskContext("local[2]") as sc:
        ...     sc.parallelize([0, 1, 9, 10, None]).histogram(2)
        ([0, 5, 10], [2, 2])
        """
        return summaries.histogram(self, buckets)

    def countApprox(self, timeout: int, confidence: float = 0.95) -> int:
        """The exact count, however long it takes.

        Args:
            timeout: Ignored.
            confidence: Ignored.
        """
        return self.count()

    def sumApprox(self, timeout: int, confidence: float = 0.95) -> BoundedFloat:
        """The exact sum, however long it takes.

        Args:
            timeout: Ignored.
            confidence: Ignored.
        """
        return BoundedFloat(self.sum())

    def meanApprox(self, timeout: int, confidence: float = 0.95) -> BoundedFloat:
        """The exact mean, however long it takes.

        Args:
            timeout: Ignored.
            confidence: Ignored.
        """
        return BoundedFloat(self.map(float).mean())

    def countApproxDistinct(self, relativeSD: float = 0.05) -> int:
        """About how many distinct rows there are, without a shuffle. Below 1,024 it is exact.

        Args:
            relativeSD: The standard error to aim for, as a fraction of the count.
        """
        return summaries.count_distinct(self, relativeSD)

    # Writing files

    def saveAsTextFile(
        self, path: Location, compressionCodecClass: str | None = None, *, storageOptions: Options = None
    ) -> None:
        """Write a new folder with a file for each partition, and a line for each row.

        Args:
            path: The folder, as a path or URL. It must not exist.
            compressionCodecClass: `"GzipCodec"` or `"BZip2Codec"`, with or without Hadoop's package name.
            storageOptions: Options for the fsspec file system, such as credentials.

        >>> from dstream import DaskContext
        >>> with DaskContext("local[2]") as sc:
        ...     sc.parallelize([1, "b"]).saveAsTextFile("out", "GzipCodec")
        ...     sc.textFile("out").collect()
        ['1', 'b']
        """
        files.save_text(self, path, compressionCodecClass, storageOptions)

    def saveAsPickleFile(self, path: Location, batchSize: int = 10, *, storageOptions: Options = None) -> None:
        """Write a new folder that `sc.pickleFile` reads, with one pickle for each partition.

        Args:
            path: The folder, as a path or URL. It must not exist.
            batchSize: Ignored.
            storageOptions: Options for the fsspec file system, such as credentials.
        """
        files.save(self, "saveAsPickleFile", Storage(path, storageOptions))

    # Caching and checkpointing

    def cache(self) -> "RDD":
        """Compute each partition at most once from now on."""
        return self.persist()

    def persist(self, storageLevel: StorageLevel = StorageLevel.MEMORY_ONLY) -> "RDD":
        """Like `cache`, with a storage level.

        Args:
            storageLevel: The level that `getStorageLevel` reports. Every level but `NONE` caches in memory.
        """
        if not isinstance(storageLevel, StorageLevel):
            raise TypeError(f"persist takes a StorageLevel, not {storageLevel!r}.")
        if self._level not in (StorageLevel.NONE, storageLevel) and not self._is_local:
            raise codes.INVALID_STATE(f"this RDD is already persisted as {self._level}.", "Call unpersist() first.")
        if storageLevel != StorageLevel.NONE:
            self._persist_dataset()
        self._level, self.is_cached = storageLevel, True
        return self

    def unpersist(self, blocking: bool = False) -> "RDD":
        """Free the cached partitions, unless a checkpoint needs them.

        Args:
            blocking: Ignored.
        """
        if self._level != StorageLevel.NONE and not self._is_local and self not in self.ctx._marked:
            self._dataset.release()
        self._level, self.is_cached = StorageLevel.NONE, False
        return self

    def getStorageLevel(self) -> StorageLevel:
        """The level that was asked for."""
        return self._level

    def checkpoint(self) -> None:
        """After the next action, write this RDD under `sc.setCheckpointDir`'s folder and drop its lineage."""
        root = self.ctx._checkpoints
        if root is None and current_scope.get() is None:
            raise codes.MISSING_CHECKPOINT(
                "there is nowhere to checkpoint this RDD.", "Call sc.setCheckpointDir(path) first."
            )
        if root is None:  # PySpark would use the stream's checkpoint, and never clean these files out of it.
            self.localCheckpoint()
        elif not (self.is_checkpointed or self._is_local):
            self._persist_dataset()
            self.ctx._marked.add(self)
            self._folder = Storage(f"{root[0]}/rdd-{self._id}", root[1])
        self.is_checkpointed = True

    def localCheckpoint(self) -> None:
        """`checkpoint` without files: the cached partitions take the place of the lineage."""
        if not (self._is_cut or self._is_local):
            self._persist_dataset()
            self.ctx._marked.add(self)
            self._is_local, self._folder, self._level = True, None, StorageLevel.MEMORY_AND_DISK_DESER

    def isCheckpointed(self) -> bool:
        """Whether a checkpoint of either kind has been taken."""
        return self._is_cut

    def isLocallyCheckpointed(self) -> bool:
        """Whether `localCheckpoint` has been called."""
        return self._is_local

    def getCheckpointFile(self) -> str | None:
        """The folder that `checkpoint` has written, if it has."""
        return self._folder.url if self._folder and self._is_cut else None

    def cleanShuffleDependencies(self, blocking: bool = False) -> None:
        """Nothing to do: a shuffle's data is freed when its action ends.

        Args:
            blocking: Ignored.
        """

    # Other programs, and methods that need Spark

    def pipe(self, command: str, env: Mapping[str, str] | None = None, checkCode: bool = False) -> "RDD":
        """Feed each partition's rows, as lines, to a program. The lines that it prints are the new rows.

        Args:
            command: The program and its arguments. No shell is involved.
            env: All the environment variables that the program gets.
            checkCode: Whether to fail if the program's exit status is not zero.
        """
        words, variables = shlex.split(command), dict(env or {})
        return self._whole(
            f"pipe({words[0] if words else ''})", lambda rows: loops.pipe(words, variables, checkCode, rows)
        )

    def collectWithJobGroup(self, groupId: str, description: str, interruptOnCancel: bool = False) -> list[Any]:
        """`collect`. There are no job groups to cancel.

        Args:
            groupId: Ignored.
            description: Ignored.
            interruptOnCancel: Ignored.
        """
        return self.collect()

    def getResourceProfile(self) -> None:
        """Always `None`."""

    saveAsHadoopFile = left_out("saveAsHadoopFile", "Hadoop", _WRITE)
    saveAsHadoopDataset = left_out("saveAsHadoopDataset", "Hadoop", _WRITE)
    saveAsNewAPIHadoopFile = left_out("saveAsNewAPIHadoopFile", "Hadoop", _WRITE)
    saveAsNewAPIHadoopDataset = left_out("saveAsNewAPIHadoopDataset", "Hadoop", _WRITE)
    saveAsSequenceFile = left_out("saveAsSequenceFile", "Hadoop", _WRITE)
    barrier = left_out("barrier", "Spark's scheduler", "Use mapPartitions, or distributed.Client.run for all workers.")
    withResources = left_out("withResources", "Spark's scheduler", "Use Dask workers that have what the job needs.")

    # What the methods above, and the functions that they call, build on

    @property
    def _dataset(self) -> Dataset:
        if self._built is None:
            assert self._recipe is not None
            self._built = self._recipe()
        return self._built

    def _unbuilt(self) -> Callable[[], Dataset] | None:
        """The recipe, unless later steps must read this very dataset, because it is persisted."""
        return self._recipe if self._built is None or self._built.held is None else None

    def _pending(self) -> tuple[Dataset, list["_Piped"]]:
        """The nearest dataset that must be shared, and the narrow steps from there to here."""
        rdd, steps = self, []
        while isinstance(step := rdd._unbuilt(), _Piped):
            steps.append(step)
            rdd = step.parent
        return rdd._dataset, steps[::-1]

    def _wrap(self, dataset: Dataset | Callable[[], Dataset]) -> "RDD":
        return RDD(dataset, self.ctx)

    def _pipe(self, method: str, loop: Function, *functions: Any, keeps_keys: bool = False) -> "RDD":
        """Add a narrow step, which is named after the first of the user's `functions`."""
        name = step_name(method, functions[0]) if functions and functions[0] is not None else method
        return self._wrap(_Piped(self, name, loop, functions, keeps_keys))

    def _own(self, method: str, loop: Function, *functions: Function, keeps_keys: bool = False) -> "RDD":
        """Add a narrow step whose functions are ours, and so are left out of its name."""
        return self._pipe(method, lambda *args: loop(*args, *functions), keeps_keys=keeps_keys)

    def _whole(self, method: str, fn: Function, *functions: Any, keeps_keys: bool = False) -> "RDD":
        """Add a step whose rows are `fn(rows, *functions)`."""

        def loop(task: Task, step: str, index: int, rows: Iterable[Any], *given: Any) -> Iterable[Any]:
            return loops.call(task, step, fn, iter(rows), *given)

        return self._pipe(method, loop, *functions, keeps_keys=keeps_keys)

    def _summaries(self, method: str, fn: Function, *functions: Any) -> list[Any]:
        """Run `fn(rows, *functions)` on each partition, and return the results in order."""
        return self._whole(method, lambda *args: [fn(*args)], *functions)._rows()

    def _rows(self, partitions: Iterable[int] | None = None) -> list[Any]:
        """Compute some partitions, by default all, and return their rows."""
        return actions.compute(self, partitions)

    def _join(self, method: str, others: Sequence["RDD"], num_partitions: int | None, emit: Function) -> "RDD":
        return keyed.join(method, [self, *map(checked, others)], num_partitions, emit)

    def _as_keys(self, method: str) -> "RDD":
        """Pair each row with `None`."""
        return self._wrap(self._whole(method, lambda rows: zip(rows, itertools.repeat(None)))._dataset)

    def _persist_dataset(self) -> None:
        is_persisted = self._level != StorageLevel.NONE or self._is_local or self in self.ctx._marked
        if not is_persisted and self._dataset.held is not None:  # Whoever has persisted that one may release it.
            self._built = self._dataset.map("cache", lambda task, index, rows: rows, keeps_keys=True)
        self._dataset.persist()

    def _cut_lineage(self) -> None:
        """Take the checkpoint that was asked for, once an action has computed some of this RDD."""
        old, folder = self._dataset, self._folder
        new: Dataset
        if folder is None:
            self.ctx.engine.collect(actions.drained(old))
            new = Leaf("localCheckpoint", ROWS, [None] * old.num_partitions, _lost)
            new.held = dict(old.held or {})
        else:
            paths = [folder.path(part) for part in files.save(self, "checkpoint", folder)]
            new = files.pickle_files("checkpoint", [files.File(folder, p, folder.fs.size(p)) for p in paths])
            new.held = None if self._level == StorageLevel.NONE else {}
        new.partitioner = old.partitioner
        self._built, self._recipe, self._is_cut = new, None, True


def checked(rdd: object) -> RDD:
    if not isinstance(rdd, RDD):
        raise TypeError(f"an RDD is needed here, not {type(rdd).__name__}. Make one with sc.parallelize.")
    return rdd


@dataclass(frozen=True, eq=False)
class _Piped:
    """A step that has yet to be put on its parent's dataset: `loop(task, name, index, rows, *functions)`.

    An RDD makes its dataset only when an action, a shuffle, a union or `cache` needs it. That is when PySpark lists
    files and pickles functions, so it is when we do.
    """

    parent: RDD
    name: str
    loop: Function
    functions: tuple[Any, ...]
    keeps_keys: bool

    def __call__(self) -> Dataset:
        dataset, earlier = self.parent._pending()
        steps, frozen = [*earlier, self], _unfinished.pop(dataset, None) or Frozen()
        end = frozen.add([function for step in steps for function in step.functions])
        for step in steps:
            fn = _Bound(step.name, step.loop, frozen, slice(end, end := end + len(step.functions)))
            dataset = dataset.map(step.name, fn, keeps_keys=step.keeps_keys)
        return dataset


@dataclass(frozen=True, eq=False)
class _Bound:
    name: str
    loop: Function
    frozen: Frozen
    own: slice

    def __call__(self, task: Task, index: int, rows: Any) -> Any:
        return self.loop(task, self.name, index, rows, *self.frozen.of(task)[self.own])


def unfinished(dataset: Dataset) -> Dataset:
    """Let the next step's functions be frozen with this one's, as neighbouring steps of a DStream are in PySpark."""
    if isinstance(fn := getattr(dataset, "fn", None), _Bound):
        _unfinished[dataset] = fn.frozen
    return dataset


def _lost(*task_and_part: Any) -> NoReturn:
    raise RuntimeError("A partition of a local checkpoint is gone.")
