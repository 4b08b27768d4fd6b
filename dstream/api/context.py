"""`StreamingContext`: where a job's streams begin, and what runs and stops it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any, ClassVar, Self

import pyarrow as pa

from dstream.api.dstream import DStream, nodes_of
from dstream.api.get_or_create.recovery import Setup, being_set_up, get_or_create, require_callable
from dstream.api.listener import Listeners, StreamingListener
from dstream.api.lookup_table import LookupTable
from dstream.api.table import TableStream, plan_of
from dstream.api.udf_registry import make_udf, takes_sql
from dstream.connectors.adapters import CustomSource
from dstream.connectors.custom import Source
from dstream.connectors.delta.source import DeltaSource
from dstream.connectors.files.files import Files
from dstream.connectors.files.lines import RowSource
from dstream.connectors.files.listing import Watched
from dstream.connectors.files.options import inferred_earlier, make_options, reader_type, table_source
from dstream.connectors.files.schemas import infer_schema
from dstream.connectors.kafka import consumers
from dstream.connectors.kafka.access import TIMEOUT, Access, topic_names
from dstream.connectors.kafka.discovery import Discovery
from dstream.connectors.kafka.offsets import Start
from dstream.connectors.kafka.parsers import HIDDEN_KEY, Arguments, make_parser
from dstream.connectors.kafka.registry import RegistryLike
from dstream.connectors.kafka.source import KafkaNode, KafkaSource, as_pairs, release_workers
from dstream.connectors.metadata import Metadata
from dstream.connectors.queue import FrameSource, queue_node
from dstream.connectors.rate import RateSource
from dstream.connectors.snapshots import SnapshotSource, saved_schema
from dstream.connectors.socket import SocketSource
from dstream.core import codes, launch
from dstream.core.durations import Duration, to_ms, to_us
from dstream.core.progress import Progress
from dstream.core.settings import whole
from dstream.core.storage import Location
from dstream.driver.job import Job
from dstream.driver.recent import Recent
from dstream.execution.dataset import Dataset
from dstream.execution.unions import bounded
from dstream.expr.schemas import SchemaLike, parse_schema
from dstream.expr.udfs import Udfs
from dstream.graph.batch import Batch
from dstream.graph.nodes import Node, Transform
from dstream.graph.rejected_stream import RejectedNode
from dstream.graph.rejects import SCHEMA as REJECTED_SCHEMA
from dstream.graph.source import SourceNode
from dstream.operators.python.nodes import Combined, describe, transformed
from dstream.planner.lower import lower
from dstream.planner.nodes import ChangeEvents, Changelog, Scan
from dstream.rdd.conf import StorageLevel
from dstream.rdd.context import DaskContext
from dstream.rdd.rdd import RDD
from dstream.ui.notebook.cells import kernel_shell
from dstream.ui.notebook.context import InNotebook
from dstream.ui.page.server import Page, serve
from dstream.ui.watch import Watch


class StreamingContext:
    """Cuts input into micro-batches, and runs them on Dask. As a context manager, it stops on exit.

    Args:
        sparkContext: The `DaskContext` that runs the batches. By default, the context makes its own.
        batchDuration: The batch interval, in seconds or as text such as `"500ms"`.
        checkpoint: A path or an fsspec URL. The job resumes from it if it has commits. By default it is temporary.
        partitions: How many partitions shuffles and state have. By default, that follows the size of the data.
        storageOptions: fsspec's options for the checkpoint.
        acceptSinkChangeAt: The batch that the error names, when a job is refused for keeping none of the
            checkpoint's sinks or for bringing one back.

    >>> from dstream import StreamingContext
    >>> with StreamingContext(batchDuration="1s", checkpoint="ckpt") as ssc:
    ...     ssc.queueStream([[1, 2, 3]]).foreachRDD(lambda rdd: print(rdd.sum()))
    ...     ssc.processAllAvailable()
    6
    """

    _started: ClassVar[list["StreamingContext"]] = []

    def __init__(
        self,
        sparkContext: DaskContext | None = None,
        batchDuration: Duration = 1,
        *,
        checkpoint: Location | None = None,
        partitions: int | None = None,
        storageOptions: Mapping[str, Any] | None = None,
        acceptSinkChangeAt: int | None = None,
    ) -> None:
        if not isinstance(sparkContext, DaskContext | None):
            raise codes.INVALID_ARGUMENT(
                f"StreamingContext takes a DaskContext first, not {sparkContext!r}.",
                'Name the rest: batchDuration="1s".',
            )
        interval_ms = to_ms(batchDuration, "batchDuration")
        self._sc, self._owns_sc = sparkContext or DaskContext(), sparkContext is None
        settings, self._partitions = self._sc.settings, partitions
        if partitions is not None:
            settings = dataclasses.replace(settings, partitions=whole(partitions, "partitions"))
        options = launch.current
        if acceptSinkChangeAt is not None and options.accept_sink_change is None:
            options = dataclasses.replace(options, accept_sink_change=whole(acceptSinkChangeAt, "acceptSinkChangeAt"))
        self._job = Job(self._sc.engine, settings, interval_ms, options)
        self._job.set_checkpoint(*(being_set_up.get() or (checkpoint or settings.checkpoint, storageOptions)))
        self._listeners, self._recent = Listeners(self._job), Recent()
        self._job.observers.append(self._listeners)
        self._udfs: Udfs = {}
        self._watch = Watch(self._job, self._sc.appName)
        self._notebook = InNotebook(self, self._job) if kernel_shell() else None

    @classmethod
    def getOrCreate(
        cls, checkpointPath: Location, setupFunc: Setup, *, storageOptions: Mapping[str, Any] | None = None
    ) -> "StreamingContext":
        """The context that `setupFunc()` builds. Once it has committed a batch, a saved copy, without that call.

        If the program's source or arguments have changed, `setupFunc` is called again, and the state is kept.
        A job that could hold a secret, such as a value from the environment, is never saved, and is set up each time.

        Args:
            checkpointPath: The job's checkpoint.
            setupFunc: Makes a context, adds its streams, and returns it without starting it.
            storageOptions: fsspec's options for the checkpoint.

        >>> from dstream import StreamingContext
        >>> def setup():
        ...     print("setting up")
        ...     ssc = StreamingContext()
        ...     ssc.queueStream([[1], [2]]).foreachRDD(lambda rdd: print(rdd.collect()))
        ...     return ssc
        >>> for _ in range(2):
        ...     with StreamingContext.getOrCreate("ckpt", setup) as ssc:
        ...         _ = ssc.step()
        setting up
        [1]
        [2]
        """
        return get_or_create(cls, StreamingContext, setupFunc, checkpointPath, storageOptions, launch.current)

    @classmethod
    def getActive(cls) -> "StreamingContext | None":
        """The context that was started last, of those that are still running."""
        return next((ssc for ssc in reversed(cls._started) if not ssc._job.ended.is_set()), None)

    @classmethod
    def getActiveOrCreate(cls, checkpointPath: Location | None, setupFunc: Setup) -> "StreamingContext":
        """The running context if there is one, and otherwise what `getOrCreate` returns.

        Args:
            checkpointPath: The job's checkpoint. With `None`, `setupFunc` is simply called.
            setupFunc: As for `getOrCreate`.
        """
        require_callable(setupFunc)
        if (active := cls.getActive()) is not None:
            return active
        return setupFunc() if checkpointPath is None else cls.getOrCreate(checkpointPath, setupFunc)

    @property
    def sparkContext(self) -> DaskContext:
        """The `DaskContext` that runs the batches."""
        return self._sc

    def checkpoint(self, directory: Location, storageOptions: Mapping[str, Any] | None = None) -> None:
        """Set the job's checkpoint, as the constructor can. Call it before making streams.

        Args:
            directory: A path or an fsspec URL.
            storageOptions: fsspec's options for it.
        """
        self._job.set_checkpoint(*(being_set_up.get() or (directory, storageOptions)))

    def remember(self, duration: Duration) -> None:
        """Keep each DStream's batches in memory, so that `slice` can return them.

        Args:
            duration: How long a batch is kept.
        """
        if self._job.driver is not None:
            raise codes.INVALID_STATE("remember() comes too late: the job has begun to run.")
        self._recent.remember(to_ms(duration, "duration"))

    def addStreamingListener(self, streamingListener: StreamingListener) -> None:
        """Report the job's later events to a listener.

        Args:
            streamingListener: An instance of your subclass of `StreamingListener`.
        """
        if not isinstance(streamingListener, StreamingListener):
            raise codes.INVALID_ARGUMENT(f"addStreamingListener takes a StreamingListener, not {streamingListener!r}.")
        self._listeners.added.append(streamingListener)

    # Sources of tables

    def fileStream(
        self,
        path: Location,
        format: str,
        schema: SchemaLike | None = None,
        maxFilesPerBatch: int | None = None,
        onBadRecord: str = "reject",
        *,
        header: bool | None = None,
        delimiter: str | None = None,
        quote: str | None = None,
        escape: str | None = None,
        decimal: str | None = None,
        nullValues: str | Sequence[str] | None = None,
        timestampFormat: str | None = None,
        timezone: str | None = None,
        encoding: str | None = None,
        skipRows: int | None = None,
        allowMissingColumns: bool = False,
        allowAllRejected: bool = False,
        skipFiles: Collection[Location] = (),
        settleTime: Duration | None = None,
        metadata: Metadata = (),
        bounded: bool = False,
        storageOptions: Mapping[str, Any] | None = None,
    ) -> TableStream:
        """The records of the files that are in a folder or arrive there, each exactly once.

        Files are taken in natural name order, and files of lines are followed as they grow.

        Args:
            path: A folder, a file or a glob, as a path or an fsspec URL. It need not exist yet.
            format: `"csv"`, `"json"`, `"parquet"`, or `"text"`, which gives the column `value`.
            schema: DuckDB column text or an Arrow schema. By default it is inferred, and saved in the checkpoint.
            maxFilesPerBatch: The most files in a batch. By default, batches are sized by bytes.
            onBadRecord: `"reject"` keeps a malformed record among the rejected rows, and `"fail"` stops the job.
            header: For CSV, `False` if there is no header row. `True` lets numbers be column names.
            delimiter: For CSV, the character between fields. By default it is detected.
            quote: For CSV, the quote character, or `""` for none. By default it is detected.
            escape: For CSV, the escape character, or `""` for none. By default it is detected.
            decimal: For CSV, the decimal mark, `"."` or `","`. By default it is detected.
            nullValues: For CSV, further texts that mean null.
            timestampFormat: For CSV and JSON, a `strptime` format, or a unit since 1970 such as `"epoch_ms"`.
            timezone: For CSV and JSON, the zone of times that have none. The default is UTC.
            encoding: A Python codec. The default is UTF-8, or what a byte-order mark names.
            skipRows: For CSV, the lines to skip before the header. By default, title lines are recognised.
            allowMissingColumns: Read a column that a file lacks as null, without a warning or an error.
            allowAllRejected: Go on even if every record of the first input is malformed.
            skipFiles: The names of files to give up, even if a batch has planned them.
            settleTime: How long a file must be unchanged before a last line without a newline is read.
            metadata: `["file"]` adds a column with each record's file, and `{"file": "source"}` renames it.
            bounded: All the files are there. The watermark waits until they are read, and then goes on without them.
            storageOptions: fsspec's options for `path`. They are never saved.

        >>> from dstream import StreamingContext, testing
        >>> from pathlib import Path
        >>> _ = Path("orders.csv").write_text("Item;Price\\ntea;2,5\\n")
        >>> testing.rows(StreamingContext().fileStream("orders.csv", "csv", "item varchar, price double"))
        [{'item': 'tea', 'price': 2.5}]
        """
        reader = reader_type(format)
        locale = {
            "header": header,
            "delimiter": delimiter,
            "quote": quote,
            "escape": escape,
            "decimal": decimal,
            "nullValues": nullValues,
            "timestampFormat": timestampFormat,
            "timezone": timezone,
            "encoding": encoding,
            "skipRows": skipRows,
        }
        options = make_options(reader.format, onBadRecord, allowMissingColumns, locale, allowAllRejected)
        files = Files(Watched(path, storageOptions, skipFiles), reader, options)
        source = table_source(files, schema, self._infer_schema, maxFilesPerBatch, settleTime, metadata)
        return self._table(SourceNode("fileStream", source, bounded=bounded), source.schema)

    def kafkaStream(
        self,
        servers: str | Sequence[str],
        topics: str | Sequence[str],
        format: str,
        schema: Any = None,
        startingOffsets: Start = "earliest",
        options: Mapping[str, Any] | None = None,
        *,
        schemaRegistry: RegistryLike | None = None,
        keySchema: Any = None,
        upserts: bool = False,
        key: str | Sequence[str] | None = None,
        metadata: Metadata = (),
        group: str | None = None,
        onBadRecord: str | None = None,
        allowAllRejected: bool = False,
        delimiter: str | None = None,
        decimal: str | None = None,
        nullValues: str | Sequence[str] | None = None,
        timestampFormat: str | None = None,
        timezone: str | None = None,
        decimalHandlingMode: str | None = None,
        timeout: Duration = TIMEOUT,
        acceptLossAt: int | None = None,
    ) -> TableStream:
        """The messages of Kafka topics, each exactly once. Offsets are kept in the checkpoint.

        Args:
            servers: The brokers' `host:port`, as a list or separated by commas.
            topics: The topics' names, as a list or separated by commas.
            format: What a message's value is: `"json"`, `"csv"`, `"text"`, `"bytes"`, `"avro"` or `"protobuf"`. Or
                `"debezium-json"` or `"debezium-avro"`, which give the captured table as an updating stream.
            schema: The columns, as DuckDB column text or an Arrow schema; or an Avro schema; or a Protobuf message's
                class. By default it comes from the registry, or from Debezium's messages.
            startingOffsets: `"earliest"`, `"latest"` or `{topic: {partition: offset}}`, for a topic not yet read.
            options: librdkafka's settings, such as those for logging in.
            schemaRegistry: A schema registry's URL, or a dict of the settings of confluent-kafka's client for it.
            keySchema: The Avro schema or Protobuf class of the keys. By default it comes from the registry.
            upserts: Read a compacted topic as an updating stream, by message key. A tombstone deletes its key.
            key: In an updating stream, the columns that a message's key holds, if the key does not name them.
            metadata: Columns to add, of `key`, `rawKey`, `topic`, `partition`, `offset`, `timestamp` and `headers`.
            group: A consumer group that gets a copy of the offsets, for tools that monitor lag.
            onBadRecord: `"reject"` keeps a malformed message among the rejected rows, and `"fail"` stops the job.
                By default it is rejected, unless an updating stream would then keep a key's older row.
            allowAllRejected: Go on even if every one of the first messages is malformed.
            delimiter: For CSV, the character between fields. The default is a comma.
            decimal: For CSV, the decimal mark, `"."` or `","`. The default is a point.
            nullValues: For CSV, further texts that mean null.
            timestampFormat: For CSV and JSON, a `strptime` format, or a unit since 1970 such as `"epoch_ms"`.
            timezone: For CSV and JSON, the zone of times that have none. The default is UTC.
            decimalHandlingMode: For `debezium-json` without schemas, the connector's `decimal.handling.mode`.
            timeout: How long to wait for a broker's answer, or the registry's.
            acceptLossAt: The batch that the error names, to go on past offsets that the broker has deleted.

        >>> from dstream import StreamingContext
        >>> StreamingContext().kafkaStream("localhost:9092", "orders", "json", "item varchar", metadata=["key"]).columns
        ['item', 'key']
        """
        access = Access("kafkaStream", servers, options, timeout, consumers.FIXED, consumers.REFUSED)
        locale = {
            "delimiter": delimiter,
            "decimal": decimal,
            "nullValues": nullValues,
            "timestampFormat": timestampFormat,
            "timezone": timezone,
        }
        given = Arguments(
            format=format,
            schema=schema,
            key_schema=keySchema,
            registry=schemaRegistry,
            upserts=upserts,
            key=key,
            metadata=metadata,
            on_bad_record=onBadRecord,
            allow_all_rejected=allowAllRejected,
            decimals=decimalHandlingMode,
            locale=locale,
        )
        names = topic_names("kafkaStream", topics)
        discovery = Discovery(access, names, format, lambda: self._job.saved_steps().values())
        parser = make_parser(given, discovery)
        source = KafkaSource(access, names, parser, discovery.signature(), startingOffsets, group, acceptLossAt)
        self._job.on_close.append(functools.partial(release_workers, self._job.engine.executor, access.name))
        rows = self._table(KafkaNode(source), source.schema)
        if keys := parser.upsert_key:
            label = f"upsert {names[0]} by {', '.join(keys)}"
            rows = rows._then(ChangeEvents(rows._plan, keys, (), None, label, names[0], parser.strict))
        return rows.select(f"* EXCLUDE ({HIDDEN_KEY})") if HIDDEN_KEY in keys else rows

    def deltaStream(
        self,
        path: Location,
        changes: bool = False,
        startingVersion: int | str | None = None,
        *,
        skipChangeCommits: bool = False,
        storageOptions: Mapping[str, Any] | None = None,
    ) -> TableStream:
        """A Delta table's snapshot, and then the rows that are appended to it, each exactly once.

        Args:
            path: The table's folder, as a path or an fsspec URL. The table must exist.
            changes: Follow deletes and updates too, as an updating stream. Otherwise they stop the job.
            startingVersion: For a new job, the first version whose appends are read, or `"latest"` for only new ones.
                With `changes`, the version whose snapshot is read.
            skipChangeCommits: Leave out each commit that deletes or updates rows, with any rows that it adds.
            storageOptions: fsspec's options for `path`. They are never saved.

        >>> import pandas as pd
        >>> from deltalake import write_deltalake
        >>> from dstream import StreamingContext, testing
        >>> write_deltalake("orders", pd.DataFrame({"item": ["tea", "jam"]}))
        >>> testing.rows(StreamingContext().deltaStream("orders"))
        [{'item': 'tea'}, {'item': 'jam'}]
        """
        source = DeltaSource(path, storageOptions, changes, startingVersion, skipChangeCommits)
        scan = Scan(SourceNode("deltaStream", source), source.schema)
        return TableStream(self, Changelog(scan) if changes else scan)

    def tableStream(
        self, frames: Iterable[Any], schema: SchemaLike | None = None, *, bounded: bool = False
    ) -> TableStream:
        """A stream of tables that the program holds. A restarted job is given the same ones, and skips those it read.

        Args:
            frames: pandas or Arrow tables, one for each batch. A list may be appended to later.
            schema: DuckDB column text or an Arrow schema. By default it is that of the frames.
            bounded: No frame will be added. The watermark waits until all are read, and then goes on without them.

        >>> import pandas as pd
        >>> from dstream import StreamingContext, testing
        >>> testing.rows(StreamingContext().tableStream([pd.DataFrame({"n": [1]}), pd.DataFrame({"n": [2]})]))
        [{'n': 1}, {'n': 2}]
        """
        if hasattr(frames, "columns"):
            raise codes.INVALID_ARGUMENT(
                "tableStream takes a list of tables, one for each batch.", "For one batch, pass [table]."
            )
        frames = frames if isinstance(frames, list) else list(frames)
        source = FrameSource(frames, None if schema is None else parse_schema(schema))
        return self._table(SourceNode("tableStream", source, bounded=bounded), source.schema)

    def rateStream(self, rowsPerSecond: float) -> TableStream:
        """A steady stream with a `timestamp` and a `value` that counts from 0. A restart makes up what it missed.

        Args:
            rowsPerSecond: How many rows it gives each second.
        """
        source = RateSource(rowsPerSecond, self._job.interval_ms)
        return self._table(SourceNode("rateStream", source), source.schema)

    def sourceStream(self, source: Source) -> TableStream:
        """A stream of what a connector of your own reads. Each row is processed exactly once.

        Args:
            source: An instance of your subclass of `Source`.

        >>> import pandas as pd
        >>> from dstream import Source, StreamingContext, testing
        >>> class Squares(Source):
        ...     name, schema = "squares", "n bigint"
        ...     def latest(self):
        ...         return 3
        ...     def read(self, start, end):
        ...         return pd.DataFrame({"n": [n * n for n in range(start, end)]})
        >>> testing.rows(StreamingContext().sourceStream(Squares()))
        [{'n': 0}, {'n': 1}, {'n': 4}]
        """
        adapted = CustomSource(source)
        return self._table(adapted.node(), adapted.schema)

    def rejectedStream(self) -> TableStream:
        """The job's rejected rows, for a dead-letter sink, as `batch`, `reason`, `origin`, `detail` and `record`.

        Each comes once, in the batch that rejects it. What the steps that read this stream reject is kept in the
        checkpoint alone.

        >>> import pandas as pd
        >>> from dstream import StreamingContext, testing
        >>> ssc = StreamingContext()
        >>> view = ssc.tableStream([pd.DataFrame({"t": [None]})], "t timestamp").withWatermark("t", "1m").toMemory()
        >>> testing.rows(ssc.rejectedStream().select("reason", "record"))
        [{'reason': 'no time', 'record': '{"t":null}'}]
        """
        return self._table(RejectedNode(), REJECTED_SCHEMA)

    def table(self, loader: Callable[[], Any], refresh: Duration, schema: SchemaLike | None = None) -> LookupTable:
        """A lookup table to `join` with. Each snapshot is checkpointed, so a retried batch sees the same rows.

        Args:
            loader: Returns the whole table, as pandas or Arrow.
            refresh: How often `loader` is called again.
            schema: DuckDB column text or an Arrow schema. By default it is that of the first snapshot.

        >>> import pandas as pd
        >>> from dstream import StreamingContext, testing
        >>> ssc = StreamingContext()
        >>> prices = ssc.table(lambda: pd.DataFrame({"item": ["tea"], "price": [3]}), refresh="10m")
        >>> testing.rows(ssc.tableStream([pd.DataFrame({"item": ["tea"]})]).join(prices, on="item"))
        [{'item': 'tea', 'price': 3}]
        """
        if not callable(loader):
            raise codes.INVALID_ARGUMENT(
                f"table takes a function that loads the table, not {type(loader).__name__}.",
                "A table that never changes can be passed to join as it is.",
            )
        job, refresh_ms = self._job, to_ms(refresh, "refresh", allow_zero=True)
        if schema is None and job.launch.replaying and job.storage:  # A replay must not call the loader.
            schema = saved_schema(loader, job.saved_steps().values(), job.storage)
        return LookupTable(job, SnapshotSource(loader, refresh_ms, None if schema is None else parse_schema(schema)))

    def registerFunction(
        self, name: str, fn: Callable[..., Any], returns: str | pa.DataType, vectorized: bool = False
    ) -> None:
        """Let every SQL expression of this job call a Python function (a UDF).

        Registering a name again changes the streams that are built from then on.

        Args:
            name: Its name in SQL, in any letter case. The name of a built-in function is refused.
            fn: Takes one value for each argument, with `None` for a null. Each worker process loads it once.
            returns: The SQL or Arrow type of its result, such as `"double"`. A result of another type is an error.
            vectorized: Pass it an Arrow array for each argument. It returns an array, a series or a list as long.

        >>> import pandas as pd
        >>> from dstream import StreamingContext, testing
        >>> ssc = StreamingContext()
        >>> ssc.registerFunction("title", lambda text: text.title(), "varchar")
        >>> testing.rows(ssc.tableStream([pd.DataFrame({"item": ["green tea"]})]).select("title(item) AS item"))
        [{'item': 'Green Tea'}]
        """
        udf = make_udf(self._job.engine, name, fn, returns, vectorized)
        self._udfs = {**self._udfs, udf.signature.name: udf}

    @takes_sql
    def sql(self, query: str, /, *, emit: Any = None, ttl: Any = None, **streamsAndTables: Any) -> TableStream:
        """The stream that a SQL query gives. Once the input ends, the result is what DuckDB gives for the same text.

        A query that could not be kept right is refused here. Windows and joins take their watermarks from the streams.

        Args:
            query: One SELECT, in DuckDB's dialect.
            emit: The output mode of each `GROUP BY` with a window, as for `agg`: `"final"` or `"updates"`. With
                `"updates"`, the first row of each key by event time is an updating top of one too.
            ttl: How long each `GROUP BY` with no window keeps a key that has no rows, as for `agg`.
            **streamsAndTables: The streams, lookup tables, and pandas or Arrow tables that it reads, by name. One may
                be named `emit` or `ttl`.

        >>> import pandas as pd
        >>> from dstream import StreamingContext, testing
        >>> ssc = StreamingContext()
        >>> sales = ssc.tableStream([pd.DataFrame({"item": ["tea", "tea"]})])
        >>> testing.rows(ssc.sql("SELECT item, count(*) AS n FROM sales GROUP BY item", sales=sales))
        [{'item': 'tea', 'n': 2}]
        """
        from dstream.sql.compiler import plan_query  # Jobs without SQL start sooner.
        from dstream.sql.options import query_options

        if not isinstance(emit, str | None):
            streamsAndTables["emit"], emit = emit, None
        if not isinstance(ttl, str | int | float | timedelta | None):
            streamsAndTables["ttl"], ttl = ttl, None
        inputs = {name: functools.partial(plan_of, self, v, f"sql's {name}") for name, v in streamsAndTables.items()}
        with query_options(emit, None if ttl is None else to_us(ttl, "ttl"), functools.cache(self._job.saved_steps)):
            plan, names = plan_query(query, inputs)
        for node, name in names.items():
            lower(node).node.give_name(name)
        return TableStream(self, plan)

    # Sources of DStreams

    def queueStream(self, rdds: Iterable[Any], oneAtATime: bool = True, default: Any = None) -> DStream[Any]:
        """A stream of batches that the program holds. A restarted job is given the same ones, and skips those it took.

        Args:
            rdds: The batches, each an RDD or a list of rows.
            oneAtATime: Take one for each batch. With `False`, the first batch takes them all.
            default: An RDD or a list that is every batch once the others are used up.

        >>> from dstream import StreamingContext, testing
        >>> testing.batches(StreamingContext().queueStream([[1, 2], [3]]))
        [[1, 2], [3]]
        """
        return self._dstream(queue_node(self._sc, rdds, oneAtATime, default, self._job.interval_ms))

    def socketTextStream(
        self, hostname: str, port: int, storageLevel: StorageLevel = StorageLevel.MEMORY_AND_DISK_2
    ) -> DStream[str]:
        """The lines that a TCP server sends. They go to a write-ahead log in the checkpoint before a batch uses them.

        Args:
            hostname: The server. The job connects when it starts, and again whenever it must.
            port: The server's port.
            storageLevel: Accepted as in PySpark, and ignored.
        """
        if not isinstance(hostname, str) or not hostname or whole(port, "port") > 65535:
            raise codes.INVALID_ARGUMENT(
                f"socketTextStream needs a host name and a port up to 65535, not {hostname!r} and {port}."
            )
        address = f"{hostname}:{port}"
        report = functools.partial(self._listeners.receiver, len(self._listeners.streams), address)
        node = SourceNode(f"socketTextStream({address})", SocketSource(hostname, port, report), self._job.interval_ms)
        node.fingerprint, node.disposable = address, True
        return self._dstream(node)

    def textFileStream(
        self, directory: Location, *, skipFiles: Sequence[str] = (), storageOptions: Mapping[str, Any] | None = None
    ) -> DStream[str]:
        """The lines of the files in a folder, including those that are there at the start.

        Args:
            directory: A folder, a file or a glob, as a path or an fsspec URL.
            skipFiles: The names of files to give up, even if a batch has planned them.
            storageOptions: fsspec's options for `directory`.

        >>> from dstream import StreamingContext, testing
        >>> from pathlib import Path
        >>> _ = Path("a.txt").write_text("one\\ntwo\\n")
        >>> testing.batches(StreamingContext().textFileStream("*.txt"))
        [['one', 'two']]
        """
        source = RowSource(Watched(directory, storageOptions, skipFiles))
        return self._dstream(SourceNode("textFileStream", source, self._job.interval_ms))

    def binaryRecordsStream(
        self,
        directory: Location,
        recordLength: int,
        *,
        skipFiles: Sequence[str] = (),
        storageOptions: Mapping[str, Any] | None = None,
    ) -> DStream[bytes]:
        """The fixed-length records of the files in a folder.

        Args:
            directory: As for `textFileStream`.
            recordLength: The bytes in each record.
            skipFiles: As for `textFileStream`.
            storageOptions: fsspec's options for `directory`.
        """
        source = RowSource(Watched(directory, storageOptions, skipFiles), whole(recordLength, "recordLength"))
        return self._dstream(SourceNode("binaryRecordsStream", source, self._job.interval_ms))

    def kafkaPairStream(
        self, servers: str | Sequence[str], topics: str | Sequence[str], format: str = "text", **settings: Any
    ) -> DStream[tuple[Any, Any]]:
        """A `DStream` of each Kafka message's `(key, value)`. Either may be `None`.

        Args:
            servers: As for `kafkaStream`.
            topics: As for `kafkaStream`.
            format: `"text"` or `"bytes"`, for both the key and the value.
            **settings: `kafkaStream`'s other arguments, except `schema`, `keySchema`, `metadata` and `upserts`.
        """
        if format not in ("text", "bytes") or {"schema", "metadata", "keySchema", "upserts"} & settings.keys():
            raise codes.INVALID_ARGUMENT(
                "kafkaPairStream gives a key and a value, as text or bytes.",
                "For rows with other columns, use kafkaStream(...).toDStream().",
            )
        messages = self.kafkaStream(servers, topics, format, metadata=["key"], **settings)
        return DStream(self, Transform("kafkaPairStream", [messages._node], as_pairs, self._job.interval_ms))

    def union(self, *dstreams: DStream[Any]) -> DStream[Any]:
        """The rows of several streams in one.

        Args:
            *dstreams: Streams of this context, with the same slide duration.
        """
        nodes, sc = nodes_of(self, dstreams, "union", in_step=True), self._sc
        if len(nodes) == 1:
            return dstreams[0]

        def compute(batch: Batch, *inputs: Dataset) -> Dataset:
            return bounded(sc.union([RDD(dataset, sc) for dataset in inputs])._dataset)

        return DStream(self, Combined("union", nodes, compute, nodes[0].period_ms))

    def transform(self, dstreams: Sequence[DStream[Any]], transformFunc: Callable[..., Any]) -> DStream[Any]:
        """Make each batch from the RDDs of several streams.

        Args:
            dstreams: Streams of this context, with the same slide duration.
            transformFunc: Takes a sequence with one RDD of each stream, and returns an RDD.

        >>> from dstream.testing import batches, queue
        >>> numbers, letters = queue([1]), queue(["a"])
        >>> batches(numbers.context().transform([numbers, letters], lambda rdds: rdds[0].cartesian(rdds[1])))
        [[(1, 'a')]]
        """
        nodes = nodes_of(self, dstreams, "transform", in_step=True)
        label, fingerprint = describe("transform", [transformFunc])
        compute = functools.partial(transformed, label, lambda *rdds: transformFunc(rdds), False, self._sc)
        return DStream(self, Combined(label, nodes, compute, nodes[0].period_ms, fingerprint=fingerprint, eager=True))

    # Running

    def start(self, *, standby: bool = False) -> None:
        """Run a batch at every interval, on a background thread, until `stop()` or a failure.

        Args:
            standby: First wait in the background until no other driver is running this checkpoint.

        >>> from dstream import StreamingContext
        >>> ssc = StreamingContext(batchDuration="10ms")
        >>> ssc.queueStream([[1, 2]]).foreachRDD(lambda rdd: ssc.stop())
        >>> ssc.start()
        >>> ssc.awaitTerminationOrTimeout(60)
        True
        """
        if not standby:
            self._take_checkpoint()
        (self._notebook or self._job).start(standby)
        self._started[:] = [ssc for ssc in (*self._started, self) if not ssc._job.ended.is_set()]

    def awaitTermination(self, timeout: float | None = None) -> None:
        """Wait until the job stops, and raise its error if it failed.

        Args:
            timeout: The most seconds to wait. By default there is no limit.
        """
        self._job.wait(timeout)

    def awaitTerminationOrTimeout(self, timeout: float) -> bool:
        """Wait as `awaitTermination` does, and return whether the job has stopped.

        Args:
            timeout: The most seconds to wait.
        """
        return self._job.wait(timeout)

    def stop(self, stopSparkContext: bool = True, stopGraceFully: bool = False) -> None:
        """Finish and commit the current batch, flush what is buffered, and stop. A stop is always graceful.

        Args:
            stopSparkContext: Also stop the `DaskContext`. One that this context made is stopped in any case.
            stopGraceFully: A started job with DStreams first runs one more batch, as it does in PySpark.
        """
        if stopSparkContext or self._owns_sc:
            self._job.on_close.append(self._sc.stop)
        self._job.stop(last_tick=stopGraceFully)
        if self._job.ended.is_set() and (stopSparkContext or self._owns_sc):
            self._sc.stop()

    def step(self) -> Progress | None:
        """Run one batch now, through publishing, and advance the clock by one interval. It needs no `start()`.

        Returns:
            The batch's progress, or `None` if a job of tables had nothing to do.

        >>> from dstream import StreamingContext
        >>> ssc = StreamingContext()
        >>> view = ssc.rateStream(3).toMemory()
        >>> ssc.step().batch, view.toPandas()["value"].tolist()
        (0, [0, 1, 2])
        """
        self._take_checkpoint()
        return self._job.step()

    def processAllAvailable(self, finish: bool = False) -> None:
        """Run batches back to back until the input that was there is used up and what is due is emitted.

        Args:
            finish: Also close every window, and seal the checkpoint against further input.
        """
        self._take_checkpoint()
        self._job.drain(finish)

    def explain(self) -> str:
        """The job's steps, and the stages that a batch runs as.

        >>> from dstream import StreamingContext
        >>> ssc = StreamingContext()
        >>> view = ssc.rateStream(3).where("value > 0").toMemory()
        >>> "where(value > 0)" in ssc.explain()
        True
        """
        return self._job.explain()

    def status(self) -> dict[str, Any]:
        """The job's metrics, as JSON: its `status`, `totals`, `rates`, `lag_ms`, recent `batches` and more.

        >>> from dstream import StreamingContext, testing
        >>> ssc = StreamingContext()
        >>> _ = testing.batches(ssc.queueStream([[1, 2]]))
        >>> ssc.status()["status"], ssc.status()["totals"]["rows_in"]
        ('idle', {'queue': 2})
        """
        return self._watch.summary()

    def serveUI(self, address: str | int = 4040) -> Page:
        """Serve the job's web UI, until the returned page is closed or the program ends. Its `url` says where.

        Args:
            address: `PORT`, on loopback, or `"HOST:PORT"`. Port 0 takes any free port.
        """
        return serve(self._job, address)

    def _table(self, node: Node, schema: pa.Schema) -> TableStream:
        return TableStream(self, Scan(node, schema))

    def _dstream(self, node: SourceNode) -> DStream[Any]:
        self._listeners.streams.append(node)
        return DStream(self, node)

    def _infer_schema(self, files: Files) -> pa.Schema:
        job = self._job
        earlier = inferred_earlier(files, job.saved_steps().values())
        return earlier or job.with_retries("inferring a schema", lambda: infer_schema(files, job.storage))

    def __repr__(self) -> str:
        job = self.status()
        return f"<StreamingContext {job['name']!r}, {job['status']}: {self._job.totals}>"

    def _ipython_display_(self) -> None:
        if self._notebook:
            self._notebook.show_card()
        else:
            print(repr(self))

    def _take_checkpoint(self) -> None:
        if self._notebook:
            if self._job.driver is None:  # A job that will be refused must not stop the one that is running.
                self._job.with_retries("the start", self._job.check_sinks)
            self._notebook.take_checkpoint()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.stop(stopSparkContext=False)
        if error is None and not self._job.error_seen:
            self._job.raise_error()
