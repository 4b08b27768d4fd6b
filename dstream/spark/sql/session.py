"""`pyspark.sql.SparkSession`, with its builder and its settings."""

import functools
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from dstream.core.messages import log
from dstream.rdd.conf import SparkConf
from dstream.rdd.context import DaskContext
from dstream.spark import __version__
from dstream.spark.errors import PySparkValueError, unsupported
from dstream.spark.expressions.values import Attribute, Scope, tzinfo
from dstream.spark.relations import creation
from dstream.spark.sql.catalog import Catalog
from dstream.spark.sql.dataframe import DataFrame
from dstream.spark.sql.datasource import DataSourceRegistration

if TYPE_CHECKING:
    from dstream.spark.sql.readwriter import DataFrameReader
    from dstream.spark.sql.streaming import DataStreamReader, StreamingQueryManager

_TIME_ZONE, _NO_DEFAULT = "spark.sql.session.timeZone", object()
_ARROW_UDFS = "spark.sql.execution.pythonUDF.arrow.enabled"
_DEFAULTS = {
    _ARROW_UDFS: "true",
    "spark.sql.ansi.enabled": "true",
    "spark.sql.shuffle.partitions": "200",
    "spark.sql.sources.default": "parquet",
    "spark.sql.sources.partitionOverwriteMode": "STATIC",
    "spark.sql.streaming.multipleWatermarkPolicy": "min",
    "spark.sql.streaming.noDataMicroBatches.enabled": "true",
}
_FIXED = {
    "spark.sql.caseSensitive": "false",
    "spark.sql.timestampType": "TIMESTAMP_LTZ",
    "spark.sql.retainGroupColumns": "true",
    "spark.sql.mapKeyDedupPolicy": "EXCEPTION",
    "spark.sql.decimalOperations.allowPrecisionLoss": "true",
    "spark.sql.parser.escapedStringLiterals": "false",
}
"""Settings that would change results, with the one value that each may have."""


class RuntimeConfig:
    """A session's settings. Those that only tune the JVM or Spark's planner are kept, and do nothing."""

    def __init__(self) -> None:
        self._values = {**_DEFAULTS, **_FIXED, _TIME_ZONE: _local_zone()}

    def set(self, key: str, value: Any) -> None:
        """Change a setting, for the DataFrames that are made from now on."""
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if text.lower() != _FIXED.get(key, text).lower():
            raise unsupported(f"the setting {key}={text}", f"Leave it at {_FIXED[key]}.")
        if key == _TIME_ZONE:
            try:
                tzinfo(text)
            except (KeyError, ValueError, OSError):
                raise PySparkValueError(f"{text!r} is not a time zone.", 'For example: "Europe/Paris".') from None
        self._values[key] = text

    def get(self, key: str, default: Any = _NO_DEFAULT) -> Any:
        """A setting, as text."""
        if key not in self._values and default is _NO_DEFAULT:
            raise PySparkValueError(f"The setting {key} has no value.", "Pass a default.")
        return self._values.get(key, default)

    @property
    def getAll(self) -> dict[str, str]:
        """Every setting."""
        return dict(self._values)

    def unset(self, key: str) -> None:
        """Put a setting back to its default."""
        self._values.pop(key, None)
        self._values = {**RuntimeConfig()._values, **self._values}


class Builder:
    """The settings of a session that is yet to be made."""

    def __init__(self) -> None:
        self._options: dict[str, Any] = {}

    def config(self, key: Any = None, value: Any = None, conf: SparkConf | None = None, *, map: Any = None) -> Self:
        """Add one setting, those of a `SparkConf`, or those of a dict."""
        self._options |= dict(conf.getAll()) if conf is not None else map if map is not None else {key: value}
        return self

    def master(self, master: str) -> Self:
        """Say where to run: on threads, as with `local[4]`, or on a Dask scheduler."""
        return self.config("spark.master", master)

    def appName(self, name: str) -> Self:
        """Name the program."""
        return self.config("spark.app.name", name)

    def enableHiveSupport(self) -> Self:
        """Do nothing. Only temporary views can be read by name."""
        return self

    def getOrCreate(self) -> "SparkSession":
        """The active session, with these settings added, or else a new one."""
        if re.match(r"(spark|k8s|mesos)://|yarn", str(self._options.get("spark.master"))):
            del self._options["spark.master"]
            log.warning("the program's master is a Spark cluster, so dstream's own settings say where it runs")
        with SparkSession._lock:
            session = SparkSession.getActiveSession() or SparkSession(DaskContext.getOrCreate(self._options))
            for key, value in self._options.items():
                session.conf.set(key, value)
            return session


class _NewBuilder:
    def __get__(self, instance: object, owner: object) -> Builder:
        return Builder()


class SparkSession:
    """Where DataFrames begin."""

    Builder, builder, version = Builder, _NewBuilder(), __version__
    _active: ClassVar["SparkSession | None"] = None
    _lock: ClassVar = threading.RLock()

    def __init__(self, sparkContext: DaskContext) -> None:
        self.sparkContext, self.conf, self.catalog = sparkContext, RuntimeConfig(), Catalog()
        self._functions: dict[str, Any] = {}
        for key, value in sparkContext.getConf().getAll():
            self.conf.set(key, value)
        SparkSession._active = self.getActiveSession() or self
        sparkContext._to_frame = sparkContext._to_frame or self.createDataFrame

    @classmethod
    def getActiveSession(cls) -> "SparkSession | None":
        """The session that was made first, unless it has stopped."""
        return cls._active if cls._active and not cls._active.sparkContext._stopped else None

    @classmethod
    def active(cls) -> "SparkSession":
        """The active session, which must exist."""
        if (session := cls.getActiveSession()) is None:
            raise PySparkValueError("There is no active session.", "Call SparkSession.builder.getOrCreate().")
        return session

    def newSession(self) -> "SparkSession":
        """A session on the same context, with settings, views and functions of its own."""
        return SparkSession(self.sparkContext)

    def createDataFrame(
        self, data: Any, schema: Any = None, samplingRatio: float | None = None, verifySchema: bool = True
    ) -> DataFrame:
        """A batch DataFrame of a list or an RDD of rows, tuples or dicts, or of a pandas or Arrow table."""
        return DataFrame(creation.create(self, data, schema, samplingRatio))

    def range(self, start: int, end: int | None = None, step: int = 1, numPartitions: int | None = None) -> DataFrame:
        """A batch DataFrame of whole numbers, in a column `id`."""
        values = range(0, int(start), step) if end is None else range(int(start), int(end), step)
        return DataFrame(creation.numbers(self, values, numPartitions))

    def table(self, tableName: str) -> DataFrame:
        """A temporary view."""
        return DataFrame(self.catalog._find(tableName))

    def sql(self, sqlQuery: str, args: Any = None, **kwargs: Any) -> DataFrame:
        """The DataFrame that a query over temporary views gives."""
        from dstream.spark.relations.queries import run_statement  # Jobs without SQL start sooner.

        return DataFrame(run_statement(self, sqlQuery, args, kwargs))

    @property
    def read(self) -> "DataFrameReader":
        """What reads batch DataFrames."""
        from dstream.spark.sql.readwriter import DataFrameReader

        return DataFrameReader(self)

    @property
    def readStream(self) -> "DataStreamReader":
        """What reads streaming DataFrames."""
        from dstream.spark.sql.streaming import DataStreamReader

        return DataStreamReader(self)

    @functools.cached_property
    def streams(self) -> "StreamingQueryManager":
        """Its streaming queries."""
        from dstream.spark.sql.streaming import StreamingQueryManager

        return StreamingQueryManager()

    @property
    def udf(self) -> "UDFRegistration":
        """What lets SQL call Python functions."""
        return UDFRegistration(self)

    @functools.cached_property
    def dataSource(self) -> DataSourceRegistration:
        """Its streaming sources that are written in Python."""
        return DataSourceRegistration()

    def stop(self) -> None:
        """Stop its queries, each after its current batch, and then its context."""
        for query in self.streams.active if "streams" in vars(self) else ():
            query.stop()
        self.sparkContext.stop()

    def _scope(self, attributes: Sequence[Attribute] = ()) -> Scope:
        is_ansi, arrow_udfs = (self.conf.get(key).lower() == "true" for key in ("spark.sql.ansi.enabled", _ARROW_UDFS))
        return Scope(attributes, self.conf.get(_TIME_ZONE), is_ansi, dict(self._functions), arrow_udfs=arrow_udfs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def __reduce__(self) -> Any:
        raise TypeError("A SparkSession cannot be used inside a function that runs on workers.")


class UDFRegistration:
    """What `SparkSession.udf` gives."""

    def __init__(self, session: SparkSession) -> None:
        self._session = session

    def register(self, name: str, f: Any, returnType: Any = None) -> Any:
        """Let the session's SQL call a function or a udf by a name."""
        from dstream.spark.sql.udf import registered

        function = self._session._functions[name.lower()] = registered(name, f, returnType)
        return function


def _local_zone() -> str:
    """The name of the process's own time zone."""
    name = os.environ.get("TZ", "").lstrip(":") or str(Path("/etc/localtime").resolve())
    return name.rpartition("zoneinfo/")[2] if name and (name[0] != "/" or "zoneinfo/" in name) else "UTC"
