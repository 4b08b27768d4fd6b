"""`DaskContext`: where a program meets its threads or its cluster."""

import contextlib
import functools
import getpass
import importlib
import importlib.metadata
import logging
import os
import re
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NoReturn, Self, TypeVar

from dask.system import CPU_COUNT

from dstream.core import codes, launch, pickles
from dstream.core.settings import Settings, whole
from dstream.core.storage import Location, Options, Storage, redact
from dstream.execution.accumulators import Accumulator, AccumulatorParam
from dstream.execution.broadcast import Broadcast
from dstream.execution.dataset import Dataset, union
from dstream.execution.engine import Engine
from dstream.execution.executors import Executor, Threads
from dstream.rdd import actions, files, placement
from dstream.rdd.conf import SparkConf
from dstream.rdd.files import File
from dstream.rdd.rdd import RDD, checked, left_out

T = TypeVar("T")

Conf = SparkConf | Mapping[str, Any] | None

_LOG_LEVELS = {"ALL": 1, "TRACE": 5, "DEBUG": 10, "INFO": 20, "WARN": 30, "ERROR": 40, "FATAL": 50, "OFF": 51}
_READ = "Use textFile, pickleFile or binaryFiles, or ssc.fileStream for CSV, JSON and Parquet."
_SHIP = "Read the file on the driver and use sc.broadcast, or put it where all workers can open it."
_CANCEL = "Use ssc.stop(), or interrupt the action."
_WATCH = "Use a StreamingListener, or Dask's dashboard."


class DaskContext:
    """A connection to threads or a Dask cluster, which makes RDDs. It stands where PySpark's `SparkContext` does.

    Files are listed when their RDD is first used, not when it is made.

    Args:
        master: `"local[N]"` for N threads, a scheduler's address, or a `distributed.Client`. The default is the active
            client, or else threads.
        appName: The job's name.
        conf: A `SparkConf` or a dictionary. Its `dstream.*` keys are settings.
        pyFiles: Files to pass to `addPyFile`.

    >>> from dstream import DaskContext
    >>> with DaskContext("local[3]", "squares") as sc:
    ...     sc.range(4).map(lambda x: x * x).sum(), sc.defaultParallelism
    (14, 3)
    """

    _active: ClassVar[list["DaskContext"]] = []
    _lock: ClassVar = threading.RLock()
    _to_frame: Callable[..., Any] | None = None
    """The `createDataFrame` of its first `SparkSession`."""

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
        self.engine = Engine(launch.current.connect(self.settings, lambda: _executor_for(master)))
        self._client = getattr(self.engine.executor, "client", None)
        threads = master if isinstance(master, str) else "local[*]"
        self.master: str = self._client.scheduler.address if self._client else threads
        self.startTime = time.time_ns() // 1_000_000
        self.applicationId = f"dstream-{uuid.uuid4().hex[:12]}"
        self._conf = {**given, "spark.master": self.master, "spark.app.name": self.appName}
        self._checkpoints: tuple[str, Options] | None = None
        self._marked: weakref.WeakSet[RDD] = weakref.WeakSet()
        self._properties = threading.local()
        self._stopped = False
        for path in pyFiles or ():
            self.addPyFile(path)
        self._active.append(self)

    @classmethod
    def getOrCreate(cls, conf: Conf = None) -> "DaskContext":
        """The newest context that has not been stopped, or else a new one.

        Args:
            conf: The configuration of a new context.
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
    def defaultMinPartitions(self) -> int:
        """How many partitions files are cut into, at least."""
        return min(self.defaultParallelism, 2)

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
        """A copy of the configuration."""
        return SparkConf().setAll(self._conf.items())

    def parallelize(self, c: Iterable[Any], numSlices: int | None = None) -> RDD:
        """An RDD of a copy of a collection.

        Args:
            c: The rows.
            numSlices: How many partitions to make. The default is `defaultParallelism`.
        """
        num_partitions = self.defaultParallelism if numSlices is None else whole(int(numSlices), "numSlices")
        return RDD(placement.sliced(c, num_partitions), self)

    def range(self, start: int, end: int | None = None, step: int = 1, numSlices: int | None = None) -> RDD:
        """Python's `range`, made on the workers.

        Args:
            start: The first number; or, if there is no `end`, the end of a range that starts at 0.
            end: The end, which is not included.
            step: The difference between neighbours.
            numSlices: How many partitions to make. The default is `defaultParallelism`.
        """
        return self.parallelize(range(0, start, step) if end is None else range(start, end, step), numSlices)

    def emptyRDD(self) -> RDD:
        """An RDD with no partitions."""
        return RDD(union([], "emptyRDD"), self)

    def union(self, rdds: Iterable[RDD]) -> RDD:
        """The rows of all `rdds`, in order.

        Args:
            rdds: The RDDs.
        """
        recipes = [(rdd, checked(rdd)._unbuilt()) for rdd in rdds]
        members = [recipe if isinstance(recipe, placement.Union) else rdd._dataset for rdd, recipe in recipes]
        return RDD(placement.united(members), self)

    def textFile(
        self,
        name: Location,
        minPartitions: int | None = None,
        use_unicode: bool = True,
        *,
        storageOptions: Options = None,
    ) -> RDD:
        """An RDD of the lines of files. Compressed files are unpacked.

        Args:
            name: Files, folders or globs, as paths or URLs separated by commas.
            minPartitions: The least number of partitions to aim for.
            use_unicode: Whether to decode the text as UTF-8. If not, it is given as bytes.
            storageOptions: Options for the fsspec file system, such as credentials.
        """
        least = minPartitions or self.defaultMinPartitions
        return self._files(name, storageOptions, lambda found: files.text_files(found, least, use_unicode))

    def wholeTextFiles(
        self,
        path: Location,
        minPartitions: int | None = None,
        use_unicode: bool = True,
        *,
        storageOptions: Options = None,
    ) -> RDD:
        """A `(url, text)` pair for each file.

        Args:
            path: Files, folders or globs, as paths or URLs separated by commas.
            minPartitions: The least number of partitions to aim for.
            use_unicode: Whether to decode the text as UTF-8. If not, it is given as bytes.
            storageOptions: Options for the fsspec file system, such as credentials.
        """
        least, read = minPartitions or self.defaultMinPartitions, functools.partial(files.whole_text, use_unicode)
        return self._files(path, storageOptions, functools.partial(files.whole_files, "wholeTextFiles", least, read))

    def binaryFiles(self, path: Location, minPartitions: int | None = None, *, storageOptions: Options = None) -> RDD:
        """A `(url, bytes)` pair for each file, as it is stored.

        Args:
            path: Files, folders or globs, as paths or URLs separated by commas.
            minPartitions: The least number of partitions to aim for.
            storageOptions: Options for the fsspec file system, such as credentials.
        """
        least, read = max(minPartitions or 0, self.defaultParallelism), lambda file: file.read(0, file.size)
        return self._files(path, storageOptions, functools.partial(files.whole_files, "binaryFiles", least, read))

    def binaryRecords(self, path: Location, recordLength: int, *, storageOptions: Options = None) -> RDD:
        """A row for each `recordLength` bytes of each file.

        Args:
            path: Files, folders or globs, as paths or URLs separated by commas.
            recordLength: The size of a record in bytes.
            storageOptions: Options for the fsspec file system, such as credentials.
        """
        length = whole(recordLength, "recordLength")
        return self._files(path, storageOptions, lambda found: files.record_files(found, length))

    def pickleFile(self, name: Location, minPartitions: int | None = None, *, storageOptions: Options = None) -> RDD:
        """What `saveAsPickleFile` wrote, in the same partitions. Unpickling runs code, so read only files you trust.

        Args:
            name: Files, folders or globs, as paths or URLs separated by commas.
            minPartitions: Ignored.
            storageOptions: Options for the fsspec file system, such as credentials.
        """
        return self._files(name, storageOptions, functools.partial(files.pickle_files, "pickleFile"))

    def broadcast(self, value: T) -> Broadcast[T]:
        """Wrap a copy of `value`, which each worker receives once.

        Args:
            value: Anything that can be pickled.

        >>> from dstream import DaskContext
        >>> with DaskContext("local[2]") as sc:
        ...     names = sc.broadcast({1: "one"})
        ...     sc.parallelize([1]).map(lambda n: names.value[n]).collect()
        ['one']
        """
        return Broadcast(self.engine.broadcast_value(pickles.loads(pickles.dumps(value))))

    def accumulator(
        self, value: T, accum_param: AccumulatorParam[T] | None = None, *, name: str | None = None
    ) -> Accumulator[T]:
        """Make a total that tasks add to and the driver reads. A stream's checkpoint saves it.

        Args:
            value: The initial total.
            accum_param: How to add values. It is needed for anything but numbers.
            name: The name that it is saved under, so that it keeps its total however the job is edited.

        >>> from dstream import DaskContext
        >>> with DaskContext("local[2]") as sc:
        ...     blanks = sc.accumulator(0, name="blanks")
        ...     sc.parallelize(["", "a", ""]).foreach(lambda line: blanks.add(not line))
        ...     blanks.value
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
        """The items that `partitionFunc` returns for some partitions, as one list.

        Args:
            rdd: The RDD to compute.
            partitionFunc: Takes an iterator over a partition's rows and returns an iterable.
            partitions: The indexes of the partitions. The default is all of them.
            allowLocal: Ignored.
        """
        every = range(rdd.getNumPartitions())
        wanted = list(every if partitions is None else partitions)
        if missing := [index for index in wanted if index not in every]:
            raise codes.INVALID_ARGUMENT(f"there is no partition {missing[0]!r} in an RDD of {len(every)}.")
        with actions.shuffled_once(rdd):
            return rdd.mapPartitions(partitionFunc)._rows(wanted)

    def setCheckpointDir(self, dirName: Location, *, storageOptions: Options = None) -> None:
        """Say where `RDD.checkpoint` writes. All workers must be able to reach it.

        Args:
            dirName: A folder, as a path or URL.
            storageOptions: Options for the fsspec file system, such as credentials.
        """
        storage = Storage(dirName, storageOptions)
        base = storage.url if storage.local else os.fspath(dirName).rstrip("/")
        self._checkpoints = f"{base}/{self.applicationId}", storageOptions

    def getCheckpointDir(self) -> str | None:
        """This context's own folder in the one given to `setCheckpointDir`."""
        return redact(self._checkpoints[0]) if self._checkpoints else None

    def setLogLevel(self, logLevel: str) -> None:
        """Set the level of the `dstream` logger.

        Args:
            logLevel: One of `ALL`, `TRACE`, `DEBUG`, `INFO`, `WARN`, `ERROR`, `FATAL` and `OFF`.
        """
        if (level := _LOG_LEVELS.get(logLevel.upper())) is None:
            raise codes.INVALID_ARGUMENT(f"{logLevel!r} is not a log level.", f"Use one of: {', '.join(_LOG_LEVELS)}")
        logging.getLogger("dstream").setLevel(level)

    def addPyFile(self, path: Location) -> None:
        """Make a local `.py` or `.zip` file importable, here and on the workers.

        Args:
            path: The file's path on the driver.
        """
        path = os.path.abspath(path)
        if not os.path.isfile(path):
            raise codes.INVALID_ARGUMENT(f"addPyFile found no file at {path}.")
        sys.path.insert(1, os.path.dirname(path) if path.endswith(".py") else path)
        importlib.invalidate_caches()
        if self._client:
            self._client.upload_file(path)

    def setLocalProperty(self, key: str, value: str | None) -> None:
        """Keep a value for this thread. It has no effect on scheduling.

        Args:
            key: The property's name.
            value: The property's value.
        """
        vars(self._properties)[key] = value

    def getLocalProperty(self, key: str) -> str | None:
        """What this thread has set.

        Args:
            key: The property's name.
        """
        return vars(self._properties).get(key)

    def setJobDescription(self, value: str | None) -> None:
        """Set the local property `spark.job.description`.

        Args:
            value: The property's value.
        """
        self.setLocalProperty("spark.job.description", value)

    def setJobGroup(self, groupId: str, description: str, interruptOnCancel: bool = False) -> None:
        """Set the local property `spark.jobGroup.id`, and the description.

        Args:
            groupId: The group's name.
            description: The value of `spark.job.description`.
            interruptOnCancel: Ignored.
        """
        self.setLocalProperty("spark.jobGroup.id", groupId)
        self.setJobDescription(description)

    sequenceFile = left_out("sequenceFile", "Hadoop", _READ)
    hadoopFile = left_out("hadoopFile", "Hadoop", _READ)
    hadoopRDD = left_out("hadoopRDD", "Hadoop", _READ)
    newAPIHadoopFile = left_out("newAPIHadoopFile", "Hadoop", _READ)
    newAPIHadoopRDD = left_out("newAPIHadoopRDD", "Hadoop", _READ)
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

    def _files(self, paths: Location, options: Options, read: Callable[[list[File]], Dataset]) -> RDD:
        shown = ",".join(map(redact, os.fspath(paths).split(",")))
        return RDD(lambda: read(files.list_files(paths, options)), self).setName(shown)

    def _collect(self, dataset: Dataset, partitions: Iterable[int] | None) -> list[Any]:
        """Run an action, then take the checkpoints that were waiting for it."""
        if self._stopped:
            raise codes.INVALID_STATE(
                "this DaskContext has been stopped.", "To keep it, use ssc.stop(stopSparkContext=False)."
            )
        results = self.engine.collect(dataset, partitions)
        for rdd in list(self._marked):
            if rdd in self._marked and (rdd._dataset.held or not rdd._dataset.num_partitions):
                self._marked.discard(rdd)
                rdd._cut_lineage()
        return results


def _typed(value: Any) -> Any:
    """A `SparkConf` keeps numbers as text."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _executor_for(master: Any) -> Executor:
    """`None` is the active Dask client, else threads; `"local[N]"` is threads; the rest name a cluster."""
    if isinstance(master, Executor):
        return master
    if master is None and "distributed" in sys.modules:
        with contextlib.suppress(ValueError):  # No client is active.
            master = sys.modules["distributed"].default_client()
    if master is None:
        return Threads(CPU_COUNT)
    if isinstance(master, str):
        if local := re.fullmatch(r"local(?:\[\s*(\*|[1-9]\d*)\s*(?:,\s*\d+\s*)?\])?", master):
            return Threads(CPU_COUNT if local[1] == "*" else int(local[1] or 1))
        if not re.fullmatch(r"(?:tcp|tls|inproc|ucxx?|wss?)://.+|[^/\s]+:\d+", master):
            raise codes.INVALID_ARGUMENT(
                f"master {master!r} is neither threads nor a Dask scheduler.",
                'Use "local[N]", "local[*]", an address such as "tcp://scheduler:8786", or a distributed.Client.',
            )
    from dstream.execution.cluster.executor import Cluster

    return Cluster(master)
