"""Kafka as a query's source and sink, with Spark's options and columns."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dstream.api.context import StreamingContext
from dstream.api.table import TableStream
from dstream.checkpoint.records import Json
from dstream.connectors.kafka import consumers
from dstream.connectors.kafka.access import TIMEOUT, Access, Trouble, topic_names
from dstream.connectors.kafka.metadata import Extent, MetadataClient
from dstream.connectors.kafka.source import KafkaNode, KafkaSource
from dstream.core import codes
from dstream.core.task import Task
from dstream.expr.database import literal, quote
from dstream.graph.contracts import Request, Slice
from dstream.spark.errors import IllegalArgumentException, analysis, unsupported
from dstream.spark.expressions.ddl import parse_schema
from dstream.spark.kafka_settings import client_settings
from dstream.spark.queries.generated import Leaves
from dstream.spark.queries.options import Options
from dstream.spark.sql import types as T

_COLUMNS = (
    "key BINARY, value BINARY, topic STRING, partition INT, offset BIGINT, timestamp TIMESTAMP, timestampType INT"
)
_HEADERS = "headers ARRAY<STRUCT<key: STRING, value: BINARY>>"
_TUNING = (
    "minPartitions maxRecordsPerPartition groupIdPrefix kafkaConsumer.pollTimeoutMs fetchOffset.numRetries "
    "fetchOffset.retryIntervalMs checkpointLocation"
)
_LATEST = -1


@dataclass(frozen=True)
class _Subscription:
    """The `topics`, or those that match a `pattern`; of those in `assigned`, only some partitions."""

    topics: Sequence[str] = ()
    pattern: re.Pattern[str] | None = None
    assigned: Mapping[str, Sequence[int]] = field(default_factory=dict)


class _Metadata(MetadataClient):
    """A partition that is not assigned looks empty."""

    def __init__(self, access: Access, subscription: _Subscription) -> None:
        super().__init__(access)
        self._subscription = subscription

    def topics(self) -> list[str]:
        if (pattern := self._subscription.pattern) is None:
            return sorted(self._subscription.topics)
        with self._asking():
            names = self._admin.list_topics(timeout=self._left_s()).topics
        return sorted(name for name in names if pattern.fullmatch(name) and not name.startswith("__"))

    def extents(self, topics: Sequence[str]) -> dict[str, Extent]:
        found = super().extents(topics)
        for topic, assigned in self._subscription.assigned.items():
            if (extent := found.get(topic)) is not None:
                if max(assigned) >= len(extent.lows):
                    raise codes.OFFSET_OUT_OF_RANGE(f'assign names partition {max(assigned)}, which "{topic}" lacks.')
                lows, highs, epochs = (
                    [each if n in assigned else blank for n, each in enumerate(values)]
                    for values, blank in ((extent.lows, 0), (extent.highs, 0), (extent.epochs, None))
                )
                found[topic] = Extent(extent.cluster, extent.id, lows, highs, epochs)  # type: ignore[arg-type]
        return found


class _Source(KafkaSource):
    """`per_trigger` is the most offsets in a batch."""

    _metadata: _Metadata

    def __init__(
        self, plain: KafkaSource, metadata: _Metadata, given: Any, per_trigger: int | None, fails_on_loss: bool
    ) -> None:
        """It reads as `plain` would. `given` is the option startingOffsets."""
        super().__init__(plain.access, plain._topics, plain._parser, None, plain._start, plain._group, None)
        self._metadata, self.per_trigger, self._fails_on_loss = metadata, per_trigger, fails_on_loss
        self._given, self._found = given if isinstance(given, dict) else {}, dict[str, Extent]()
        if pattern := metadata._subscription.pattern:
            self.default_name, self.origin = "kafka", f"kafka:{pattern.pattern}"

    def plan(self, position: Json, request: Request) -> Slice | None:
        if request.stopping:
            return super().plan(position, request)
        if request.look or not self._extents:
            self._topics = sorted({*self._metadata.topics(), *(self._topics if self._fails_on_loss else ())})
            self._found = self._metadata.extents(self._topics) if self._topics else {}
        self._extents = self._found
        if not self._topics:
            return None
        if self.per_trigger:
            self._extents = _limited(self._found, self._places(position, request.task), self.per_trigger)
        return super().plan(position, dataclasses.replace(request, look=False))

    def _places(self, position: Json, task: Task) -> dict[str, Json]:
        if position is not None:  # A topic that appears later is read whole.
            self._start, self._given = "earliest", {}
        return super()._places(position, task)

    def _first_place(self, topic: str, task: Task) -> Json:
        if _LATEST not in (given := self._given.get(topic, {})).values():
            return super()._first_place(topic, task)
        if topic not in self._firsts:
            place, highs = super()._first_place(topic, task), self._extents[topic].highs
            place["offsets"] = [highs[n] if given.get(n) == _LATEST else at for n, at in enumerate(place["offsets"])]
            self._firsts[topic] = place
        return self._firsts[topic]

    def _give_up(self, losses: list[str], batch: int, allowed: bool) -> None:
        if losses and self._fails_on_loss:
            raise codes.DATA_LOSS(
                f"Kafka no longer has input that batch {batch} needs: {losses[0]}.",
                "To give that up and read on from what is left, set the option failOnDataLoss to false.",
            )
        super()._give_up(losses, batch, True)


def _limited(extents: Mapping[str, Extent], places: Mapping[str, Json], most: int) -> dict[str, Extent]:
    """Each partition gives the same part of its backlog, rounded down, and at least one offset."""
    waiting = {
        topic: [
            max(high - max(low, at), 0)
            for low, high, at in zip(
                own.lows, own.highs, [*places[topic]["offsets"], *[0] * len(own.lows)], strict=False
            )
        ]
        for topic, own in extents.items()
    }
    total = max(sum(map(sum, waiting.values())), most)
    return {
        topic: own._replace(
            highs=[
                high - n + min(n, max(n * most // total, 1)) for high, n in zip(own.highs, waiting[topic], strict=True)
            ]
        )
        for topic, own in extents.items()
    }


def source(options: Options) -> Leaves:
    subscription, given = _subscription(options), _starting_offsets(options.text("startingOffsets", "latest"))
    servers, settings = client_settings(options.prefixed("kafka."))
    if "auto.offset.reset" in settings:
        raise IllegalArgumentException("kafka.auto.offset.reset cannot be set.", "Use the option startingOffsets.")
    group, has_headers = settings.pop("group.id", None), options.flag("includeHeaders")
    per_trigger, fails_on_loss = options.number("maxOffsetsPerTrigger"), options.flag("failOnDataLoss", True)
    options.finish(_TUNING)
    start = (
        given
        if isinstance(given, str)
        else {t: {n: at for n, at in own.items() if at >= 0} for t, own in given.items()}
    )
    fields = ["key", "topic", "partition", "offset", "timestamp", *["headers"] * has_headers]

    def make(ssc: StreamingContext) -> TableStream:
        access = Access("The Kafka source", servers, settings, TIMEOUT, consumers.FIXED, consumers.REFUSED)
        metadata = _Metadata(access, subscription)
        if not (topics := ssc._job.with_retries("the start", metadata.topics)):
            raise codes.INVALID_ARGUMENT("No topic matches subscribePattern.", "Correct it, or create a topic first.")
        appended = ssc._job.with_retries("the start", lambda: _stamped_by_broker(metadata, topics))
        plain: Any = ssc.kafkaStream(
            servers, topics, "bytes", None, start, settings, metadata=fields, group=group
        )._node
        own = _Source(plain.source, metadata, given, per_trigger, fails_on_loss)
        kind = f"list_contains([{', '.join(map(literal, appended))}], topic)" if appended else "0"
        headers = ["CASE WHEN cardinality(headers) > 0 THEN map_entries(headers) END AS headers"] * has_headers
        items = ["key", "value", *map(quote, fields[1:5]), f"{kind}::integer AS timestampType", *headers]
        return ssc._table(KafkaNode(own), own.schema).select(items)

    return parse_schema(", ".join([_COLUMNS, *[_HEADERS] * has_headers])), make


def _stamped_by_broker(metadata: MetadataClient, topics: Sequence[str]) -> list[str]:
    return [topic for topic in topics if metadata.settings(topic).get("message.timestamp.type") == "LogAppendTime"]


def _subscription(options: Options) -> _Subscription:
    names, pattern, assigned = given = [options.text(name) for name in ("subscribe", "subscribePattern", "assign")]
    if sum(each is not None for each in given) != 1:
        raise IllegalArgumentException("Kafka needs one of the options subscribe, subscribePattern and assign.")
    if names is not None:
        return _Subscription(topic_names("subscribe", names))
    try:
        if pattern is not None:
            return _Subscription(pattern=re.compile(pattern))
        partitions = {topic: [int(n) for n in own] for topic, own in json.loads(assigned).items() if own}
    except (re.error, ValueError, TypeError, AttributeError):
        example = 'a regular expression such as "orders-.*"' if pattern else 'JSON such as {"orders": [0, 1]}'
        raise IllegalArgumentException(f"{pattern or assigned!r} is not {example}.") from None
    return _Subscription(topic_names("assign", list(partitions)), assigned=partitions)


def _starting_offsets(text: str) -> str | dict[str, dict[int, int]]:
    if text.strip().lower() in ("earliest", "latest"):
        return text.strip().lower()
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        return {topic: {int(n): int(at) for n, at in own.items()} for topic, own in json.loads(text).items()}
    raise IllegalArgumentException(
        f'startingOffsets is earliest, latest or JSON such as {{"orders": {{"0": 12}}}}, not {text!r}.'
    )


def write(rows: TableStream, schema: T.StructType, options: Options) -> None:
    """Send the columns `key` and `value`. Keys go to the partitions that Java's producer would choose."""
    servers, settings = client_settings(options.prefixed("kafka."))
    topic, guarantee = options.text("topic"), options.text("guarantee", "exactly-once")
    options.finish("failOnDataLoss startingOffsets truncate")
    columns = {each.name.lower(): (name, each.dataType) for name, each in zip(rows.columns, schema, strict=True)}
    if topic is None:
        raise unsupported("a Kafka sink without the option topic", "Start a query for each topic.")
    for name in columns.keys() & {"headers", "partition"}:
        raise unsupported(f"the column {name} in a Kafka sink", "Select only key and value.")
    if "value" not in columns:
        raise analysis(codes.COLUMN_NOT_FOUND, "A Kafka sink needs a column named value.", "Make one with to_json.")
    items = {}
    for part in (part for part in ("key", "value") if part in columns):
        name, kind = columns[part]
        if kind not in (T.StringType(), T.BinaryType()):
            raise analysis(
                codes.TYPE_MISMATCH, f"A Kafka sink's {part} is a string or binary, not {kind.simpleString()}."
            )
        items[part] = f"{'encode' * (kind == T.StringType())}({quote(name)}) AS {part}"
    settings = {"partitioner": "murmur2_random", **settings}
    key = "key" if "key" in items else None
    rows.select(*items.values()).toKafka(servers, topic, key, "bytes", guarantee=guarantee, options=settings)
    # A broker that creates topics on demand does so when a producer asks for one, as Spark's would.
    access = Access("The Kafka sink", servers, settings, TIMEOUT, {}, {})
    if not rows._job.launch.replaying:
        asking = {"allow.auto.create.topics": "true"}
        access.introduce(access.connect(access.library().Producer, Trouble(access), overrides=asking), topic)
