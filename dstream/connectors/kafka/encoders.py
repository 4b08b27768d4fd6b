"""The encoder for a format. Avro's schemas are registered under the subjects `TOPIC-value` and `TOPIC-key`."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.kafka.registry import Registry, RegistryLike
from dstream.connectors.kafka.sink import Encoder
from dstream.core import codes
from dstream.core.durations import Duration, to_us
from dstream.formats.avro import writing
from dstream.graph.contracts import IS_DELETED


class AvroEncoder(Encoder):
    """The value is a record of every column, and the key a record of its own."""

    def __init__(
        self,
        schema: pa.Schema,
        key: str | Sequence[str] | None,
        own_key: tuple[str, ...] | None,
        registry: Registry,
    ) -> None:
        super().__init__(schema, "json", key, own_key)
        parts = {"value": schema, **({"key": pa.schema(map(schema.field, self.key))} if self.key else {})}
        self._registry, self._ids = registry, dict.fromkeys(parts, 0)
        self._schemas = {part: writing.schema_of(columns, part.title()) for part, columns in parts.items()}

    def open(self, topic: str) -> None:
        self._ids = {part: self._registry.register(f"{topic}-{part}", text) for part, text in self._schemas.items()}

    def keys(self, rows: pa.Table) -> pa.ChunkedArray:
        return self._write(rows.select(self.key), "key") if self.key else super().keys(rows)

    def values(self, rows: pa.Table) -> pa.ChunkedArray:
        values = self._write(rows.select(self._schema.names), "value")
        return pc.if_else(rows[IS_DELETED], pa.scalar(None, values.type), values) if self.updates else values

    def _write(self, rows: pa.Table, part: str) -> pa.ChunkedArray:
        return writing.write(rows, b"\0" + self._ids[part].to_bytes(4))


def make_encoder(
    schema: pa.Schema,
    format: str,
    key: str | Sequence[str] | None,
    own_key: tuple[str, ...] | None,
    registry: RegistryLike | None,
    timeout: Duration,
) -> Encoder:
    """The encoder for any of `toKafka`'s formats."""
    if (format == "avro") != (registry is not None):
        raise codes.INVALID_ARGUMENT(
            "toKafka uses a schema registry for Avro, so that readers can find the schema, and for no other format.",
            'Pass both format="avro" and schemaRegistry=..., or neither.',
        )
    if registry is None:
        return Encoder(schema, format, key, own_key)
    return AvroEncoder(schema, key, own_key, Registry("toKafka", registry, to_us(timeout, "timeout") / 1e6, "avro"))
