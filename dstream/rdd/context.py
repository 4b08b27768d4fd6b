"""`DaskContext`: where a program meets its threads or its cluster."""

import getpass
import importlib
import importlib.metadata
import logging
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NoReturn, Self, TypeVar

from dstream.core import launch, pickles
from dstream.core.errors import JobError
from dstream.core.settings import Settings, whole
from dstream.core.storage import Location, Storage, redact
from dstream.execution.accumulators import Accumulator, AccumulatorParam
from dstream.execution.broadcast import Broadcast
from dstream.execution.dataset import Dataset
from dstream.execution.engine import Engine
from dstream.execution.masters import connect
from dstream.rdd.conf import SparkConf
from dstream.rdd.external import left_out
from dstream.rdd.inputs import Inputs
from dstream.rdd.persistence import Persistence
from dstream.rdd.rdd import RDD
from dstream.rdd.reading import Options

T = TypeVar("T")

Conf = SparkConf | Mapping[str, Any] | None

_LOG_LEVELS = {"ALL": 1, "TRACE": 5, "DEBUG": 10, "INFO": 20, "WARN": 30, "ERROR": 40, "FATAL": 50, "OFF": 51}
_SHIP = "Read the file on the driver and use sc.broadcast, or put it where all workers can open it."
_CANCEL = "Use ssc.stop(), or interrupt the action."
_WATCH = "Use a StreamingListener, or Dask's dashboard."


class DaskContext(Inputs):
    """Stands where `SparkContext` does.

    `master` is `"local[N]"` for threads, a scheduler's address, or a `distributed.Client`. By default it is the active
    client, or else threads. The `dstream.*` keys of `conf` are settings.

    >>> with DaskContext("local[3]", "squares") as context:
    ...     context.range(4).map(lambda x: x * x).sum(), context.defaultParallelism
    (14, 3)
    """

    _active: ClassVar[list["DaskContext"]] = []
    _lock: ClassVar = threading.RLock()

    def __init__(
        self, master: Any = None, appName: str | None = None, conf: Conf = None, *, pyFiles: Iterable[Location] = ()
    ) -> None:
        given = dict(conf.getAll() if isinstance(conf, SparkConf) else conf or {})
        self._arguments = master, appName, given
        self.appName: str = appName or given.get("spark.app.name") or "dstream"
        ours = {
            key.removeprefix("dstream."): _typed(value) for key, value in given.items() if key.startswith("dstream.")
        }
        self.settings = Settings.load(ours)
        parallelism = given.get("spark.default.parallelism")
        self._parallelism = 0 if parallelism is None else whole(_typed(parallelism), "spark.default.parallelism")
        master = launch.current.master or master or given.get("spark.master") or self.settings.scheduler
        self.engine = Engine(launch.current.connect(self.settings, lambda: connect(master)))
        self._client = getattr(self.engine.executor, "client", None)
        threads = master if isinstance(master, str) else "local[*]"
        self.master: str = self._client.scheduler.address if self._client else threads
        self.startTime = time.time_ns() // 1_000_000
        self.applicationId = f"dstream-{uuid.uuid4().hex[:12]}"
        self._conf = {**given, "spark.master": self.master, "spark.app.name": self.appName}
        self._checkpoints: tuple[str, Options] | None = None
        self._marked: weakref.WeakSet[Persistence] = weakref.WeakSet()
        self._properties = threading.local()
        self._stopped = False
        for path in pyFiles or ():
            self.addPyFile(path)
        self._active.append(self)

    @classmethod
    def getOrCreate(cls, conf: Conf = None) -> "DaskContext":
        """The newest context that has not been stopped, or else a new one.

        >>> DaskContext.getOrCreate() is sc
        True
        """
        with cls._lock:
            return cls._active[-1] if cls._active else cls(conf=conf)

    def stop(self) -> None:
        """Release the threads, or the connection to the cluster. A `Client` that was passed in stays open."""
        with self._lock:
            if self._stopped:
                return
            self._stopped = True
            self._active.remove(self)
        self.engine.executor.close()

    @property
    def defaultParallelism(self) -> int:
        """`spark.default.parallelism`, or else the number of threads that run tasks."""
        return self._parallelism or self.engine.executor.threads

    @property
    def version(self) -> str:
        """The version of dstream."""
        return importlib.metadata.version("dask-dstream")

    @property
    def uiWebUrl(self) -> str | None:
        """The cluster's dashboard. Threads have none."""
        return self._client.dashboard_link if self._client else None

    def sparkUser(self) -> str:
        """Who runs the driver."""
        return getpass.getuser()

    def getConf(self) -> SparkConf:
        """A copy of the configuration.

        >>> sc.getConf().get("spark.master")
        'local[2]'
        """
        return SparkConf().setAll(self._conf.items())

    def broadcast(self, value: T) -> Broadcast[T]:
        """Wrap a copy of `value`, which each worker receives once.

        >>> names = sc.broadcast({1: "one"})
        >>> sc.parallelize([1]).map(lambda n: names.value[n]).collect()
        ['one']
        """
        return Broadcast(self.engine.broadcast_value(pickles.loads(pickles.dumps(value))))

    def accumulator(
        self, value: T, accum_param: AccumulatorParam[T] | None = None, *, name: str | None = None
    ) -> Accumulator[T]:
        """A total that tasks add to. A stream's checkpoint saves it, under `name` if it has one.

        >>> blanks = sc.accumulator(0, name="blanks")
        >>> sc.parallelize(["", "a", ""]).foreach(lambda line: blanks.add(not line))
        >>> blanks.value
        2
        """
        return self.engine.accumulators.create(value, accum_param, name, sys._getframe(1))

    def runJob(
        self,
        rdd: RDD,
        partitionFunc: Callable[[Iterator[Any]], Iterable[Any]],
        partitions: Iterable[int] | None = None,
        allowLocal: bool = False,
    ) -> list[Any]:
        """The items of `partitionFunc(rows)` for some partitions, by default all.

        >>> sc.runJob(sc.range(6, numSlices=3), lambda rows: [sum(rows)], [2, 0])
        [9, 1]
        """
        every = range(rdd.getNumPartitions())
        wanted = list(every if partitions is None else partitions)
        if missing := [index for index in wanted if index not in every]:
            raise JobError(f"there is no partition {missing[0]!r} in an RDD of {len(every)}.")
        with rdd._shuffled_once():
            return rdd.mapPartitions(partitionFunc)._rows(wanted)

    def setCheckpointDir(self, dirName: Location, *, storageOptions: Options = None) -> None:
        """Say where `RDD.checkpoint` writes. All workers must be able to reach it."""
        storage = Storage(dirName, storageOptions)
        base = storage.url if storage.local else os.fspath(dirName).rstrip("/")
        self._checkpoints = f"{base}/{self.applicationId}", storageOptions

    def getCheckpointDir(self) -> str | None:
        """This context's own folder in the one given to `setCheckpointDir`."""
        return redact(self._checkpoints[0]) if self._checkpoints else None

    def setLogLevel(self, logLevel: str) -> None:
        """Set the level of the `dstream` logger, by one of Spark's names for it."""
        if (level := _LOG_LEVELS.get(logLevel.upper())) is None:
            raise JobError(f"{logLevel!r} is not a log level.", f"Use one of: {', '.join(_LOG_LEVELS)}")
        logging.getLogger("dstream").setLevel(level)

    def addPyFile(self, path: Location) -> None:
        """Make a local `.py` or `.zip` file importable, here and on the workers."""
        path = os.path.abspath(path)
        if not os.path.isfile(path):
            raise JobError(f"addPyFile found no file at {path}.")
        sys.path.insert(1, os.path.dirname(path) if path.endswith(".py") else path)
        importlib.invalidate_caches()
        if self._client:
            self._client.upload_file(path)

    def setLocalProperty(self, key: str, value: str | None) -> None:
        """Keep a value for this thread. It has no effect on scheduling."""
        vars(self._properties)[key] = value

    def getLocalProperty(self, key: str) -> str | None:
        """What this thread has set."""
        return vars(self._properties).get(key)

    def setJobDescription(self, value: str | None) -> None:
        """Set the local property `spark.job.description`."""
        self.setLocalProperty("spark.job.description", value)

    def setJobGroup(self, groupId: str, description: str, interruptOnCancel: bool = False) -> None:
        """Set the local property `spark.jobGroup.id`, and the description."""
        self.setLocalProperty("spark.jobGroup.id", groupId)
        self.setJobDescription(description)

    addFile = left_out("addFile", "Spark's file server", _SHIP)
    addArchive = left_out("addArchive", "Spark's file server", _SHIP)
    cancelAllJobs = left_out("cancelAllJobs", "Spark's scheduler", _CANCEL)
    cancelJobGroup = left_out("cancelJobGroup", "Spark's scheduler", _CANCEL)
    statusTracker = left_out("statusTracker", "Spark's scheduler", _WATCH)
    setSystemProperty = left_out("setSystemProperty", "a JVM", "Use SparkConf, or Dask's configuration.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<DaskContext master={self.master} appName={self.appName}>"

    def __reduce__(self) -> NoReturn:
        raise RuntimeError("A DaskContext can be used only on the driver, not inside a function that runs on workers.")

    def _collect(self, dataset: Dataset, partitions: Iterable[int] | None) -> list[Any]:
        """Run an action, then take the checkpoints that were waiting for it."""
        if self._stopped:
            raise JobError("this DaskContext has been stopped.", "To keep it, use ssc.stop(stopSparkContext=False).")
        results = self.engine.collect(dataset, partitions)
        for rdd in list(self._marked):
            if rdd in self._marked and (rdd._dataset.held or not rdd._dataset.num_partitions):
                self._marked.discard(rdd)
                rdd._cut_lineage()
        return results


def _typed(value: Any) -> Any:
    """A `SparkConf` keeps numbers as text."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value
