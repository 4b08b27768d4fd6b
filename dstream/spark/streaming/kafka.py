"""`pyspark.streaming.kafka`, as Spark 2 had it. Both kinds of stream keep their offsets in the checkpoint."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from dstream.api.context import StreamingContext
from dstream.api.dstream import DStream
from dstream.connectors.kafka.offsets import Start, spans_of
from dstream.core import codes
from dstream.core.task import Task
from dstream.execution.dataset import Dataset
from dstream.execution.formats import ROWS
from dstream.graph.batch import Batch
from dstream.graph.nodes import Transform
from dstream.graph.source import SourceNode
from dstream.spark.errors import unsupported
from dstream.spark.kafka_settings import client_settings

__all__ = ["KafkaMessageAndMetadata", "KafkaUtils", "OffsetRange", "TopicAndPartition", "utf8_decoder"]

Decoder = Callable[[bytes | None], Any]

_STARTS = {"smallest": "earliest", "earliest": "earliest", "largest": "latest", "latest": "latest"}
_ZOOKEEPER_PORT = ":2181"


def utf8_decoder(s: bytes | None) -> str | None:
    """A key or a value as text."""
    return None if s is None else s.decode()


class TopicAndPartition(NamedTuple):
    """A key of `fromOffsets`."""

    topic: str
    partition: int


class OffsetRange(NamedTuple):
    """What a batch has of one partition. `untilOffset` is not included."""

    topic: str
    partition: int
    fromOffset: int
    untilOffset: int


class KafkaMessageAndMetadata(NamedTuple):
    """What a `messageHandler` gets."""

    topic: str
    partition: int
    offset: int
    key: Any
    message: Any


class KafkaUtils:
    """Makes DStreams of Kafka's `(key, value)` pairs."""

    @staticmethod
    def createDirectStream(
        ssc: StreamingContext,
        topics: Sequence[str],
        kafkaParams: Mapping[str, Any],
        fromOffsets: Mapping[TopicAndPartition, int] | None = None,
        keyDecoder: Decoder = utf8_decoder,
        valueDecoder: Decoder = utf8_decoder,
        messageHandler: Callable[[KafkaMessageAndMetadata], Any] | None = None,
    ) -> DStream[Any]:
        """The messages of topics. Each batch's RDD has `offsetRanges()`."""
        servers, settings = client_settings(kafkaParams)
        group, reset = settings.pop("group.id", None), settings.pop("auto.offset.reset", "latest")
        if reset not in _STARTS:
            raise codes.INVALID_ARGUMENT(f"auto.offset.reset is one of {', '.join(_STARTS)}, not {reset!r}.")
        offsets: dict[str, dict[int, int]] = {}
        for (topic, partition), offset in (fromOffsets or {}).items():
            offsets.setdefault(topic, {})[partition] = offset
        start: Start = offsets or _STARTS[reset]
        metadata = ["key", "topic", "partition", "offset"]
        source = ssc.kafkaStream(
            servers, topics, "bytes", startingOffsets=start, options=settings, metadata=metadata, group=group
        )._node
        assert isinstance(source, SourceNode)
        ssc._listeners.streams.append(source)
        decode = functools.partial(_decoded, keyDecoder, valueDecoder, messageHandler)
        compute = functools.partial(_with_ranges, source, decode)
        return DStream(ssc, Transform("createDirectStream", [source], compute, ssc._job.interval_ms))

    @staticmethod
    def createStream(
        ssc: StreamingContext,
        zkQuorum: str,
        groupId: str,
        topics: Mapping[str, int],
        kafkaParams: Mapping[str, Any] | None = None,
        storageLevel: object = None,
        keyDecoder: Decoder = utf8_decoder,
        valueDecoder: Decoder = utf8_decoder,
    ) -> DStream[Any]:
        """The same by ZooKeeper's address, whose hosts are taken to be brokers at port 9092 unless some are given."""
        settings = {**(kafkaParams or {}), "group.id": groupId}
        if not {"bootstrap.servers", "metadata.broker.list"} & settings.keys():
            settings["bootstrap.servers"] = brokers_beside(zkQuorum)
        return KafkaUtils.createDirectStream(ssc, list(topics), settings, None, keyDecoder, valueDecoder)

    @staticmethod
    def createRDD(*arguments: object, **options: object) -> None:
        """Not supported."""
        raise unsupported("KafkaUtils.createRDD", "Use createDirectStream with fromOffsets.")


def brokers_beside(quorum: str) -> str:
    """Brokers have not registered with ZooKeeper since Kafka 4. An address with another port is taken as a broker's.

    >>> brokers_beside("a:2181,b:2181/kafka"), brokers_beside("c:9093")
    ('a:9092,b:9092', 'c:9093')
    """
    hosts = (host.strip().removesuffix(_ZOOKEEPER_PORT) for host in quorum.partition("/")[0].split(","))
    return ",".join(host if ":" in host else f"{host}:9092" for host in hosts)


def _with_ranges(source: SourceNode, decode: Callable[..., Any], batch: Batch, messages: Dataset) -> Dataset:
    rows = messages.map("createDirectStream", decode, ROWS)
    if entry := source.planned(batch):
        rows.offset_ranges = [OffsetRange(*span[:4]) for span in spans_of(entry["range"])]
    else:
        places = sorted((batch.values.get(source) or {"topics": {}})["topics"].items())
        rows.offset_ranges = [OffsetRange(t, n, at, at) for t, own in places for n, at in enumerate(own["offsets"])]
    return rows


def _decoded(
    of_key: Decoder, of_value: Decoder, handler: Callable[..., Any] | None, task: Task, index: int, messages: pa.Table
) -> Iterator[Any]:
    for chunk in messages.to_batches():
        pairs = map(of_key, chunk["key"].to_pylist()), map(of_value, chunk["value"].to_pylist())
        if handler is None:
            yield from zip(*pairs, strict=True)
        else:
            places = (chunk[name].to_pylist() for name in ("topic", "partition", "offset"))
            yield from map(handler, map(KafkaMessageAndMetadata, *places, *pairs))
