"""The forms that input messages can have. The peers read only `json`.

Each is a context manager that takes the input topic's name. It gives a function from a row, as a tuple in the order of
`SCHEMA`, to a message's value, and the arguments with which `kafkaStream` reads that. They must be fit for JSON.
"""

import contextlib
import io
import json

import fastavro
from confluent_kafka.schema_registry import Schema

from tests.messages.registry import Registry

SCHEMA = "id bigint, t bigint, page varchar, user_id varchar, ms bigint"


@contextlib.contextmanager
def as_json(topic):
    yield '{"id": %d, "t": %d, "page": "%s", "user_id": "%s", "ms": %d}'.__mod__, {"format": "json", "schema": SCHEMA}


@contextlib.contextmanager
def as_avro(topic):
    """With a schema registry, from which the job takes its columns."""
    kinds = {name: {"bigint": "long", "varchar": "string"}[kind] for name, kind in map(str.split, SCHEMA.split(","))}
    schema = {"type": "record", "name": "View", "fields": [{"name": n, "type": kind} for n, kind in kinds.items()]}
    with contextlib.closing(Registry()) as registry:
        id = registry.client.register_schema(f"{topic}-value", Schema(json.dumps(schema), "AVRO"))
        head, parsed = b"\0" + id.to_bytes(4), fastavro.parse_schema(schema)

        def encode(row):
            fastavro.schemaless_writer(body := io.BytesIO(), parsed, dict(zip(kinds, row, strict=True)))
            return head + body.getvalue()

        yield encode, {"format": "avro", "schemaRegistry": registry.url}


FORMATS = {"json": as_json, "avro": as_avro}
