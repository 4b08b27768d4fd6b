"""The methods of `StreamingContext` that make tables from Kafka, or from what the program itself provides."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from dstream.api.context_base import ContextBase
from dstream.api.dstreams.stream import DStream
from dstream.api.tables.base import Shape
from dstream.api.tables.stream import TableStream
from dstream.connectors.files.options import make_options
from dstream.connectors.frames import FrameSource
from dstream.connectors.kafka import consumers
from dstream.connectors.kafka.access import TIMEOUT, Access, topic_names
from dstream.connectors.kafka.offsets import Start, check_start
from dstream.connectors.kafka.payloads import Parser, message_columns, payload_schema
from dstream.connectors.kafka.source import KafkaNode, KafkaSource, release_workers
from dstream.connectors.metadata import Metadata
from dstream.connectors.rate import RateSource
from dstream.core import codes
from dstream.core.durations import Duration
from dstream.core.settings import whole
from dstream.core.task import Task
from dstream.execution.dataset import Dataset
from dstream.execution.formats import ROWS
from dstream.expr.schemas import SchemaLike, parse_schema
from dstream.graph.batch import Batch
from dstream.graph.nodes import Transform
from dstream.graph.source import SourceNode


class TableSources(ContextBase):
    """Sources other than files."""

    def tableStream(self, frames: Iterable[Any], schema: SchemaLike | None = None) -> TableStream:
        """A stream of pandas or Arrow tables, one for each batch. A list may be appended to later.

        A restarted job is given the same frames, and goes on after those that it has read.

        >>> rows(ssc.tableStream([pd.DataFrame({"n": [1]}), pd.DataFrame({"n": [2]})]))
        [{'n': 1}, {'n': 2}]
        """
        if hasattr(frames, "columns"):
            raise codes.INVALID_ARGUMENT(
                "tableStream takes a list of tables, one for each batch.", "For one batch, pass [table]."
            )
        source = FrameSource(
            frames if isinstance(frames, list) else list(frames), None if schema is None else parse_schema(schema)
        )
        return TableStream(self, SourceNode("tableStream", source), Shape(source.schema))

    def rateStream(self, rowsPerSecond: float) -> TableStream:
        """A steady stream with a `timestamp` and a `value` that counts from 0. A restart makes up what it missed.

        >>> view = ssc.rateStream(3).toMemory()
        >>> _ = ssc.step()
        >>> view.toPandas()["value"].tolist()
        [0, 1, 2]
        """
        source = RateSource(rowsPerSecond, self._job.interval_ms)
        return TableStream(self, SourceNode("rateStream", source), Shape(source.schema))

    def kafkaStream(
        self,
        servers: str | Sequence[str],
        topics: str | Sequence[str],
        format: str,
        schema: SchemaLike | None = None,
        startingOffsets: Start = "earliest",
        options: Mapping[str, Any] | None = None,
        *,
        metadata: Metadata = (),
        group: str | None = None,
        onBadRecord: str = "reject",
        allowAllRejected: bool = False,
        delimiter: str | None = None,
        decimal: str | None = None,
        nullValues: str | Sequence[str] | None = None,
        timestampFormat: str | None = None,
        timezone: str | None = None,
        timeout: Duration = TIMEOUT,
        acceptLossAt: int | None = None,
    ) -> TableStream:
        """The messages of Kafka topics, each once, with values that are `json`, `csv`, `text` or `bytes`.

        Offsets are kept in the checkpoint, and copied to the consumer `group` if one is named. `metadata` adds
        columns such as the key and the timestamp. `options` are librdkafka's settings. See `docs/kafka.md`.

        >>> ssc.kafkaStream("localhost:9092", "orders", "json", "item varchar", metadata=["key", "offset"]).columns
        ['item', 'key', 'offset']
        """
        access = Access("kafkaStream", servers, options, timeout, consumers.FIXED, consumers.REFUSED)
        names, payload = topic_names("kafkaStream", topics), payload_schema(format, schema)
        locale = {
            "delimiter": delimiter,
            "decimal": decimal,
            "nullValues": nullValues,
            "timestampFormat": timestampFormat,
            "timezone": timezone,
        }
        reading = dataclasses.replace(
            make_options(format, onBadRecord, False, locale, allowAllRejected), schema=payload
        )
        if group is not None and not (isinstance(group, str) and group):
            raise codes.INVALID_ARGUMENT(f"group is the name of a consumer group, not {group!r}.")
        parser, start = (
            Parser(format, reading, message_columns(metadata, payload)),
            check_start(startingOffsets, names),
        )
        accepted = None if acceptLossAt is None else whole(acceptLossAt, "acceptLossAt", 0)
        source = KafkaSource(access, names, parser, start, group, accepted)
        self._job.on_close.append(functools.partial(release_workers, self._job.engine.executor, access.name))
        return TableStream(self, KafkaNode(source), Shape(source.schema))

    def kafkaPairStream(
        self, servers: str | Sequence[str], topics: str | Sequence[str], format: str = "text", **settings: Any
    ) -> DStream[tuple[Any, Any]]:
        """A `DStream` of each message's `(key, value)`, both as `text` or as `bytes`. Either may be `None`.

        It takes `kafkaStream`'s other arguments, by name.

        >>> ssc.kafkaPairStream("localhost:9092", "lines", startingOffsets="latest")
        <DStream: kafkaPairStream>
        """
        if format not in ("text", "bytes") or {"schema", "metadata"} & settings.keys():
            raise codes.INVALID_ARGUMENT(
                "kafkaPairStream gives a key and a value, as text or bytes.",
                "For rows with other columns, use kafkaStream(...).toDStream().",
            )
        messages = self.kafkaStream(servers, topics, format, metadata=["key"], **settings)
        return DStream(self, Transform("kafkaPairStream", [messages._node], _as_pairs, self._job.interval_ms))


def _as_pairs(batch: Batch, messages: Dataset) -> Dataset:
    return messages.map("", _pairs, ROWS)


def _pairs(task: Task, index: int, messages: pa.Table) -> Iterator[tuple[Any, Any]]:
    for chunk in messages.to_batches():
        yield from zip(chunk["key"].to_pylist(), chunk["value"].to_pylist(), strict=True)
