"""The steps of `TableStream` that remember something for each key."""

from collections.abc import Sequence
from typing import Any, Self, TypeVar

import pyarrow as pa

from dstream.api.tables.base import Shape, TableBase
from dstream.api.tables.rows import listed
from dstream.core.durations import Duration, to_us
from dstream.core.errors import JobError
from dstream.execution.functions import code_fingerprint, given, step_name
from dstream.expr.schemas import SchemaLike, find_column, parse_schema
from dstream.graph.stateful import Stateful
from dstream.operators.deduplicate import Distinct, DistinctWithin
from dstream.operators.process.key_state import Rules
from dstream.operators.process.operator import Process
from dstream.operators.results import Results

S = TypeVar("S", bound=TableBase)


class KeyedSteps(TableBase):
    """Keys are equal as in `GROUP BY`: null equals null, and NaN equals NaN."""

    def dropDuplicates(self, *columns: str | Sequence[str], within: Duration | None = None) -> Self:
        """Keep the first row to arrive for each value of `columns`, by default all of them.

        With `within`, a row is a duplicate only of a kept row at most that far from it in event time. Keys are then
        forgotten as the watermark passes, and rows from before the watermark are rejected as late.

        >>> rows(stream(id=[1, 2, 1], n=[10, 20, 30]).dropDuplicates("id"))
        [{'id': 1, 'n': 10}, {'id': 2, 'n': 20}]
        """
        self._require_appending("dropDuplicates")
        keys = _key_schema(self.schema, listed(*columns) or self.columns, "dropDuplicates")
        keys = pa.schema(sorted(keys, key=lambda field: field.name))  # Their order means nothing, so it may be edited.
        if within is not None:
            self._require_time("dropDuplicates with within")
        operator = Distinct(keys) if within is None else DistinctWithin(keys, to_us(within, "within", allow_zero=True))
        label = f"dropDuplicates({', '.join(keys.names)})"
        return self._derive(
            Stateful(label, [self._node], operator, fingerprint=given(label, within=within)), self._shape
        )


def process(stream: S, keys: list[str], processor: Any, schema: SchemaLike, ttl: Duration | None) -> S:
    """What `groupBy(*keys).process(...)` builds."""
    stream._require_appending("process")
    if isinstance(processor, type):
        raise JobError(f"process needs an object, not the class {processor.__name__}.", f"Pass {processor.__name__}().")
    if not callable(getattr(processor, "process", None)):
        raise JobError(
            f"process needs an object with a method process(key, frame, state), not {type(processor).__name__}."
        )
    shape, label = stream._shape, step_name("process", processor.process)
    times = [field for field in stream.schema if pa.types.is_timestamp(field.type)]
    zone = next((field.type.tz for field in times if shape.time_column in (field.name, None)), None)
    rules = Rules(processor, shape.timed, zone, None if ttl is None else to_us(ttl, "ttl"))
    results = Results.of(parse_schema(schema), shape.time_column)
    operator = Process(label, shape.schema, _key_schema(stream.schema, keys, "process").names, rules, results)
    node = Stateful(
        label,
        [stream._node],
        operator,
        fingerprint=given(code_fingerprint(type(processor)), processor=processor, ttl=ttl),
    )
    return stream._derive(node, Shape(results.schema, results.time_column))


def _key_schema(schema: pa.Schema, names: Sequence[str], step: str) -> pa.Schema:
    return pa.schema(map(schema.field, dict.fromkeys(find_column(schema, name, step) for name in names)))
