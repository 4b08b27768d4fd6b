"""`DaskContext`: where a program meets its threads or its cluster."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from dstream.core import launch
from dstream.core.settings import Settings, whole
from dstream.core.storage import Location
from dstream.dataset.accumulators import Accumulator, AccumulatorParam
from dstream.dataset.broadcast import Broadcast
from dstream.dataset.conf import SparkConf
from dstream.dataset.dataset import Dataset, union
from dstream.dataset.engine import Engine
from dstream.dataset.masters import connect
from dstream.dataset.rdd import placement, reading
from dstream.dataset.rdd.partitions import union_of
from dstream.dataset.rdd.rdd import RDD

T = TypeVar("T")


class DaskContext:
    """Stands where `SparkContext` does."""

    def __init__(
        self, master: Any = None, appName: str | None = None, conf: SparkConf | Mapping[str, Any] | None = None
    ) -> None:
        given = dict(conf.getAll() if isinstance(conf, SparkConf) else conf or {})
        self.appName = appName or given.get("spark.app.name") or "dstream"
        self.settings = Settings.load(
            {k.removeprefix("dstream."): v for k, v in given.items() if k.startswith("dstream.")}
        )
        self._parallelism = int(given.get("spark.default.parallelism", 0))
        master = launch.current.master or master or given.get("spark.master") or self.settings.scheduler
        self.engine = Engine(connect(master))

    @property
    def defaultParallelism(self) -> int:
        return self._parallelism or self.engine.executor.threads

    def parallelize(self, c: Iterable[Any], numSlices: int | None = None) -> RDD:
        width = self.defaultParallelism if numSlices is None else whole(int(numSlices), "numSlices")
        return RDD(placement.sliced(c, width), self)

    def range(self, start: int, end: int | None = None, step: int = 1, numSlices: int | None = None) -> RDD:
        return self.parallelize(range(0, start, step) if end is None else range(start, end, step), numSlices)

    def emptyRDD(self) -> RDD:
        return RDD(union([], "emptyRDD"), self)

    def union(self, rdds: Iterable[RDD]) -> RDD:
        return RDD(union_of(rdds), self)

    def textFile(self, name: Location, minPartitions: int | None = None, use_unicode: bool = True) -> RDD:
        least = minPartitions or min(self.defaultParallelism, 2)
        return RDD(lambda: reading.text_files(reading.list_files(name), least, use_unicode), self)

    def broadcast(self, value: T) -> Broadcast[T]:
        return Broadcast(self.engine.parcel(value))

    def accumulator(
        self, value: T, accum_param: AccumulatorParam[T] | None = None, *, name: str | None = None
    ) -> Accumulator[T]:
        return self.engine.accumulators.create(value, accum_param, name)

    def stop(self) -> None:
        """Release the threads, or the connection to the cluster. A `Client` that was passed in stays open."""
        self.engine.executor.close()

    def _collect(self, dataset: Dataset, partitions: Iterable[int] | None) -> list[Any]:
        return self.engine.collect(dataset, partitions)
