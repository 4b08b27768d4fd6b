"""`DataStreamReader`, which is `spark.readStream`, and `DataStreamWriter`, which is `df.writeStream`."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from dstream.core import codes
from dstream.core.errors import JobError
from dstream.spark.errors import IllegalArgumentException, PySparkTypeError, PySparkValueError, analysis, unsupported
from dstream.spark.expressions.ddl import parse_schema
from dstream.spark.queries import callbacks, generated, python_source, starting
from dstream.spark.queries.options import Options, location
from dstream.spark.queries.triggers import Schedule
from dstream.spark.relations.output_modes import MODES
from dstream.spark.relations.sources import stream_source
from dstream.spark.relations.time_windows import duration_us
from dstream.spark.sql import types as T
from dstream.spark.sql.dataframe import DataFrame
from dstream.spark.sql.streaming.query import StreamingQuery

if TYPE_CHECKING:
    from dstream.spark.sql.session import SparkSession

_GENERATED = {"rate": generated.rate, "rate-micro-batch": generated.rate_micro_batch, "socket": generated.socket}
_FULL_NAMES = {"org.apache.spark.sql.kafka010.kafkasourceprovider": "kafka"}


class DataStreamReader:
    """Says what a streaming DataFrame reads."""

    def __init__(self, session: "SparkSession") -> None:
        self._session, self._format = session, _format(session.conf.get("spark.sql.sources.default"))
        self._schema: T.StructType | None = None
        self._options: dict[str, Any] = {}

    def format(self, source: str) -> Self:
        """Choose kafka, socket, rate, rate-micro-batch, delta, or a format of files."""
        self._format = _format(source)
        return self

    def schema(self, schema: T.StructType | str) -> Self:
        """Give the columns of files."""
        self._schema = parse_schema(schema)
        return self

    def option(self, key: str, value: Any) -> Self:
        """Set an option of the source."""
        return self.options(**{key: value})

    def options(self, **options: Any) -> Self:
        """Set several options."""
        self._options |= options
        return self

    def load(self, path: Any = None, format: str | None = None, schema: Any = None, **options: Any) -> DataFrame:
        """The streaming DataFrame."""
        name = self._format if format is None else _format(format)
        given = {**self._options, **_given(path=path and os.fspath(path), **options)}
        columns, make = self._source(name, self._schema if schema is None else parse_schema(schema), given)
        return DataFrame(stream_source(self._session, columns, make, name))

    def json(self, path: str, schema: Any = None, **options: Any) -> DataFrame:
        """The records of the JSON files that are in a folder, or arrive there."""
        return self.load(path, "json", schema, **options)

    def csv(self, path: str, schema: Any = None, sep: str | None = None, **options: Any) -> DataFrame:
        """The same for CSV files."""
        return self.load(path, "csv", schema, sep=sep, **options)

    def parquet(self, path: str, **options: Any) -> DataFrame:
        """The same for Parquet files."""
        return self.load(path, "parquet", **options)

    def text(self, path: str, wholetext: bool | None = None, **options: Any) -> DataFrame:
        """The lines of text files, in a column `value`."""
        return self.load(path, "text", wholetext=wholetext, **options)

    def table(self, tableName: str) -> DataFrame:
        """A temporary view of a streaming DataFrame."""
        if not (frame := self._session.table(tableName)).isStreaming:
            raise analysis(codes.UNSUPPORTED_QUERY, f"The view {tableName} is not streaming.", "Use spark.table.")
        return frame

    def _source(self, name: str, schema: T.StructType | None, given: dict[str, Any]) -> generated.Leaves:
        options = Options(given, f"the {name} source")
        if own := self._session.dataSource._classes.get(name):
            return python_source.source(own, schema, options)
        if name not in (*starting.FILE_FORMATS, *_GENERATED, "kafka", "delta"):
            raise unsupported(f"the streaming source {name}")
        if schema is not None and name not in starting.FILE_FORMATS:
            raise analysis(codes.INVALID_SCHEMA, f"The {name} source has columns of its own.", "Leave out the schema.")
        if name in _GENERATED:
            return _GENERATED[name](options)
        if name == "kafka":
            from dstream.spark.queries import kafka

            return kafka.source(options)
        if not (path := options.text("path")):
            raise IllegalArgumentException(f"The {name} source needs a path.", "Pass it to load().")
        if name == "delta":
            from dstream.spark.queries import delta

            return delta.source(location(path), options)
        from dstream.spark.queries import file_source

        return file_source.source(self._session, name, location(path), schema, options)


class DataStreamWriter:
    """Says where a streaming DataFrame goes, and starts its query."""

    def __init__(self, frame: DataFrame) -> None:
        if not frame.isStreaming:
            raise analysis(codes.UNSUPPORTED_QUERY, "This DataFrame is not streaming.", "Use write for writeStream.")
        self._frame = frame
        self._output = starting.Output(_format(frame.sparkSession.conf.get("spark.sql.sources.default")))

    def outputMode(self, outputMode: str) -> Self:
        """Emit final rows (`append`), the rows that changed (`update`), or all rows (`complete`)."""
        if str(outputMode).lower() not in MODES:
            raise IllegalArgumentException(f"{outputMode!r} is not an output mode.", f"Use one of: {', '.join(MODES)}.")
        self._output.mode = outputMode.lower()
        return self

    def format(self, source: str) -> Self:
        """Choose console, memory, kafka, delta, noop, or a format of files."""
        self._output.format = _format(source)
        return self

    def option(self, key: str, value: Any) -> Self:
        """Set an option of the sink, or `checkpointLocation`."""
        return self.options(**{key: value})

    def options(self, **options: Any) -> Self:
        """Set several options."""
        self._output.options |= options
        return self

    def partitionBy(self, *cols: Any) -> Self:
        """Write files in `column=value` folders."""
        self._output.partition_by = list(cols[0] if len(cols) == 1 and not isinstance(cols[0], str) else cols)
        return self

    def queryName(self, queryName: str) -> Self:
        """Name the query, and the table of a memory sink."""
        if not (isinstance(queryName, str) and queryName.strip()):
            raise PySparkValueError(f"A query's name is some text, not {queryName!r}.")
        return self.option("queryName", queryName)

    def trigger(
        self,
        *,
        processingTime: str | None = None,
        once: bool | None = None,
        continuous: str | None = None,
        availableNow: bool | None = None,
    ) -> Self:
        """Run a batch at an interval, or take the input that is there in one batch or several, and stop."""
        if len(_given(a=processingTime, b=once, c=continuous, d=availableNow)) != 1 or False in (once, availableNow):
            raise PySparkValueError("trigger takes one of processingTime, once=True and availableNow=True.")
        if continuous is not None:
            raise unsupported("continuous processing", "Leave out the trigger, and batches follow each other at once.")
        try:
            interval_ms = 0 if processingTime is None else duration_us(processingTime) // 1000
        except JobError:
            raise IllegalArgumentException(f'{processingTime!r} is not an interval such as "5 seconds".') from None
        self._output.schedule = Schedule(interval_ms, bool(once), bool(availableNow))
        return self

    def foreach(self, f: Any) -> Self:
        """Pass each row to a function, or to an object with `open`, `process` and `close`, on the workers."""
        self._output.format, self._output.function = "foreach", callbacks.each_row(f)
        return self

    def foreachBatch(self, func: Callable[[DataFrame, int], object]) -> Self:
        """Pass each batch, and its id, to a function on the driver. After a failure it may see a batch again."""
        if not callable(func):
            raise PySparkTypeError(f"foreachBatch takes a function, not {type(func).__name__}.")
        self._output.format, self._output.function = "foreachbatch", func
        return self

    def start(
        self,
        path: Any = None,
        format: str | None = None,
        outputMode: str | None = None,
        partitionBy: Any = None,
        queryName: str | None = None,
        **options: Any,
    ) -> StreamingQuery:
        """Start the query in the background. It resumes from its checkpoint, if that has commits."""
        for method, value in _given(format=format, outputMode=outputMode, partitionBy=partitionBy).items():
            getattr(self, method)(value)
        self.options(**_given(path=path and os.fspath(path), queryName=queryName, **options))
        return starting.start(self._frame, self._output)

    def toTable(self, tableName: str, *arguments: Any, **options: Any) -> StreamingQuery:
        """Not supported."""
        raise unsupported("toTable, as there is no catalog of lasting tables", "Pass the table's path to start().")


def _format(name: str) -> str:
    return _FULL_NAMES.get(name.lower(), name.lower())


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
