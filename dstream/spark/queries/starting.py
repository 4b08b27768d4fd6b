"""`start()`: from a streaming DataFrame and what its writer was told, to a job that runs."""

import dataclasses
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dstream.api.context import StreamingContext
from dstream.api.table import TableStream
from dstream.core import codes, launch
from dstream.core.storage import Storage
from dstream.driver.job import Job
from dstream.execution.functions import step_name
from dstream.graph.global_watermark import GlobalWatermark
from dstream.graph.graph import Graph
from dstream.graph.source import SourceNode
from dstream.spark.errors import IllegalArgumentException, analysis, unsupported
from dstream.spark.queries import callbacks
from dstream.spark.queries.options import Options, location
from dstream.spark.queries.python_source import PythonSource
from dstream.spark.queries.triggers import Schedule
from dstream.spark.sql.dataframe import DataFrame
from dstream.spark.sql.streaming.query import StreamingQuery

FILE_FORMATS = ("parquet", "json", "csv", "text")
_DURABLE = (*FILE_FORMATS, "kafka", "delta")
_SINKS = (*_DURABLE, "console", "memory", "noop", "foreach", "foreachbatch")
_TICK_MS = 1


@dataclass
class Output:
    """What a `DataStreamWriter` has been told. `function` is that of `foreach` or `foreachBatch`."""

    format: str
    mode: str = "append"
    schedule: Schedule = field(default_factory=Schedule)
    options: dict[str, Any] = field(default_factory=dict)
    partition_by: list[str] = field(default_factory=list)
    function: Any = None


def start(frame: DataFrame, output: Output) -> StreamingQuery:
    session, options = frame.sparkSession, Options(output.options, f"the {output.format} sink")
    if output.format not in _SINKS:
        raise unsupported(f"the streaming sink {output.format}", "Write each batch in foreachBatch.")
    if (name := options.text("queryName")) and name in (query.name for query in session.streams.active):
        raise IllegalArgumentException(f"A query named {name} is already running.", "Stop it, or use another name.")
    ssc = StreamingContext(session.sparkContext, f"{_TICK_MS}ms", checkpoint=_checkpoint(frame, output, options, name))
    job, schedule = ssc._job, output.schedule
    if job.launch.until_idle:
        schedule = Schedule(available_now=True, finish=job.launch.finish)
    # A failed batch stops a Spark query, whose functions do not expect to be called again in the same run.
    job.launch = dataclasses.replace(job.launch, until_idle=False)
    job.settings = dataclasses.replace(job.settings, retries=0)
    if output.format in _DURABLE:
        computed, add_sink = _durable(frame, output, options)
        add_sink(computed._stream(ssc, output.mode))
    else:
        callbacks.add(frame._stream(ssc, output.mode), frame, *_callback(job, frame, output, options, name))
        options.finish("truncate numRows path header failOnDataLoss")
    _replace_earlier_run(frame, job)
    graph = Graph(job.outputs)
    limited: list[Any] = [n.source for n in graph.of_kind(SourceNode) if getattr(n.source, "per_trigger", None)]
    if schedule.available_now and any(isinstance(source, PythonSource) for source in limited):
        schedule = Schedule(once=True)  # As in Spark, since it cannot say where its input ends now.
    if schedule.once:  # It takes all that there is, and runs no batch for the watermark's sake.
        while limited:
            limited.pop().per_trigger = None
        for clock in graph.of_kind(GlobalWatermark):
            clock._group.runs_without_data = False
    kept = int(session.conf.get("spark.sql.streaming.numRecentProgressUpdates", 100))
    query = StreamingQuery(session.streams, job, name, schedule, bool(limited), kept)
    try:
        job.start()
    except BaseException:
        job.stop()
        raise
    return query


def _checkpoint(frame: DataFrame, output: Output, options: Options, name: str | None) -> str | None:
    path, root = (
        options.text("checkpointLocation"),
        frame.sparkSession.conf.get("spark.sql.streaming.checkpointLocation", None),
    )
    path = launch.current.checkpoint or path or (root and f"{root.rstrip('/')}/{name or uuid.uuid4()}")
    if not path:
        if output.format in _DURABLE:
            raise analysis(
                codes.MISSING_CHECKPOINT,
                f"The {output.format} sink needs a checkpoint.",
                "Set the option checkpointLocation.",
            )
        return None
    if (storage := Storage(location(path))).exists("metadata") and storage.exists("offsets"):
        raise analysis(
            codes.UNSUPPORTED_FEATURE,
            f"Spark has written the checkpoint {storage.url}, and dstream cannot resume from it.",
            "Give the query a new checkpointLocation. It starts with no state; for Kafka, pass the offsets in the "
            "newest file of the old checkpoint's offsets folder as startingOffsets.",
        )
    return location(path)


def _replace_earlier_run(frame: DataFrame, job: Job) -> None:
    """As in Spark, starting a query again stops its earlier run."""
    for query in frame.sparkSession.streams.active:
        if job.storage and query._job.storage and query._job.storage.url == job.storage.url:
            if job.launch.checkpoint:
                raise IllegalArgumentException(
                    "--checkpoint names the checkpoint of one query, and this program runs several.",
                    "Leave it out, and give each query the option checkpointLocation.",
                )
            query.stop()


def _callback(
    job: Job, frame: DataFrame, output: Output, options: Options, name: str | None
) -> tuple[str, callbacks.EachBatch]:
    if output.partition_by and output.format != "console":
        raise analysis(codes.INVALID_ARGUMENT, f"The {output.format} sink has no partitionBy.")
    if output.format == "foreachbatch":
        return step_name("foreachBatch", output.function), output.function
    if output.format == "foreach":
        return "foreach", output.function
    if output.format != "memory":
        return output.format, callbacks.console(options) if output.format == "console" else lambda rows, number: None
    if not name:
        raise analysis(codes.INVALID_ARGUMENT, "The memory sink needs a name for its table.", "Call queryName.")
    if output.mode != "complete" and job.newest_commit():
        raise analysis(
            codes.UNSUPPORTED_QUERY,
            f"The memory sink cannot resume in the {output.mode} mode, as its earlier rows are gone.",
            "Leave out checkpointLocation, or give a new one.",
        )
    table = callbacks.MemoryTable(frame, output.mode == "complete")
    job.on_open.append(lambda driver: frame.sparkSession.catalog._add(name, table.relation))
    return "memory", table


def _durable(frame: DataFrame, output: Output, options: Options) -> tuple[DataFrame, Callable[[TableStream], None]]:
    """What the query must compute, and what adds the sink to its stream."""
    if output.format == "kafka":
        from dstream.spark.queries import kafka

        return frame, lambda rows: kafka.write(rows, frame.schema, options)
    if output.mode not in ("append", *["complete"] * (output.format == "delta")):
        raise analysis(
            codes.UNSUPPORTED_QUERY,
            f"The {output.format} sink cannot be in the {output.mode} mode.",
            "Use the append mode, or write each batch in foreachBatch.",
        )
    if not (path := location(options.text("path", ""))):
        raise IllegalArgumentException(f"The {output.format} sink needs a path.", "Pass it to start().")
    if len({name.lower() for name in frame.columns}) < len(frame.columns):
        raise analysis(codes.DUPLICATE_COLUMN, f"A file cannot have the columns {frame.columns}.", "Rename some.")
    if output.format != "delta":
        from dstream.spark.queries import file_sink

        return file_sink.prepare(frame, output.format, path, output.partition_by, options)
    options.finish("mergeSchema overwriteSchema")
    folders = output.partition_by or None
    if output.mode == "append":
        return frame, lambda rows: rows.toDelta(path, partitionBy=folders, ifExists="append")

    def overwrite(batch: DataFrame, number: int) -> None:
        batch.write.save(path, "delta", "overwrite", folders)

    return frame, lambda rows: callbacks.add(rows, frame, "delta", overwrite)
