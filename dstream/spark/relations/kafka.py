"""A batch DataFrame as Kafka messages, which each task sends for itself, at least once."""

import functools
from typing import Any

from dstream.connectors.kafka.access import TIMEOUT, Access, Trouble
from dstream.core import codes
from dstream.spark.errors import analysis
from dstream.spark.expressions.values import BINARY, NULL, STRING
from dstream.spark.kafka_settings import client_settings
from dstream.spark.queries.options import Options
from dstream.spark.sql.dataframe import DataFrame

_PARTS = ("topic", "key", "value", "partition", "headers")


def write(frame: DataFrame, mode: str, options: Options) -> None:
    """Send the columns `value`, `key`, `topic`, `partition` and `headers`, of which only the first must be there."""
    servers, settings = client_settings(options.prefixed("kafka."))
    topic, types = options.text("topic"), {field.name.lower(): field.dataType for field in frame.schema}
    options.finish("checkpointLocation")
    if mode in ("overwrite", "ignore"):
        raise analysis(codes.INVALID_ARGUMENT, f"Kafka cannot take the mode {mode}.", 'Use mode("append").')
    if "value" not in types or not (topic or "topic" in types):
        raise analysis(codes.COLUMN_NOT_FOUND, "Kafka needs a column named value, and an option or a column topic.")
    for part in (part for part in _PARTS[:3] if types.get(part, STRING) not in (STRING, BINARY, NULL)):
        raise analysis(codes.TYPE_MISMATCH, f"Kafka's {part} is a string or binary, not {types[part].simpleString()}.")
    access = Access("The Kafka writer", servers, {"partitioner": "murmur2_random", **settings}, TIMEOUT, {}, {})
    frame.select(*(part for part in _PARTS if part in types)).foreachPartition(functools.partial(_send, access, topic))


def _send(access: Access, topic: str | None, rows: Any) -> None:
    failures: list[Any] = []
    defaults = {"enable.idempotence": True, "message.timeout.ms": int(access.timeout_s * 1000)}
    producer = access.connect(access.library().Producer, Trouble(access), defaults)
    for row in rows:
        message = {name: value for name, value in row.asDict().items() if value is not None}
        message |= {"topic": topic} if topic else {}
        message["headers"] = list(map(tuple, message.get("headers", ())))
        while True:
            try:
                producer.produce(**message, on_delivery=lambda error, _: failures.extend(filter(None, [error])))
                break
            except BufferError:
                producer.poll(0.1)
    producer.flush()
    if failures:
        raise codes.WRITE_FAILED(f"Kafka did not take {len(failures):,} of the messages: {access.say(failures[0])}")
