"""A source of tables that the program holds, one for each batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core import codes
from dstream.core.errors import JobError
from dstream.core.frames import to_arrow
from dstream.core.hashing import hash_columns, hashable
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, from_partitions
from dstream.execution.formats import TABLES
from dstream.expr.schemas import canonical, conform
from dstream.graph.contracts import EngineSource, Request, RequiredColumns, Slice


class FrameSource(EngineSource):
    """A position counts the tables read, with a checksum of the last, since a restart must be given the same ones."""

    default_name = "tables"
    schema: pa.Schema

    def __init__(self, frames: Sequence[Any], schema: pa.Schema | None) -> None:
        self._frames, self._known = frames, 0
        self.schema = schema or _common_schema([to_arrow(frame, "each of tableStream's frames") for frame in frames])
        self.origin = f"tables of {', '.join(self.schema.names)}"
        self._verified = False

    def open(self) -> None:
        self._verified = False

    def plan(self, position: Json, request: Request) -> Slice | None:
        if request.stopping:
            return None
        done = position["count"] if position else 0
        if done and not self._verified and (len(self._frames) < done or self._checksum(done - 1) != position["last"]):
            raise codes.INPUT_CHANGED(
                f"this checkpoint has read {done} of tableStream's frames, and the list no longer begins with those.",
                "Give the same frames again, followed by the new ones, or use a new checkpoint.",
            )
        self._verified = True
        self._known = len(self._frames) if request.look else self._known
        return Slice(done) if done < self._known else None

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        table = self._table(range)
        parts = num_partitions(table.nbytes)
        # Copies, because a pickled slice would carry the whole table.
        pieces = [table] if parts == 1 else [table.take(rows) for rows in np.array_split(np.arange(len(table)), parts)]
        return from_partitions("tableStream", TABLES, pieces)

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return {"count": range + 1, "last": self._checksum(range)}

    def is_drained(self, position: Json) -> bool:
        return (position["count"] if position else 0) >= self._known

    def describe(self, range: Json) -> str:
        return f"frame {range} of tableStream"

    def _table(self, index: int) -> pa.Table:
        what = self.describe(index)
        if index >= len(self._frames):
            raise codes.INPUT_CHANGED(f"{what} was planned before the restart, and is no longer in the list.")
        try:
            return conform(to_arrow(self._frames[index], what), self.schema)
        except JobError as error:
            raise codes.SCHEMA_MISMATCH(f"{what} does not fit the stream's schema: {error}") from None

    def _checksum(self, index: int) -> int:
        table = self._table(index)
        return int(hash_columns([column for column in table.columns if hashable(column.type)], table.num_rows).sum())


def _common_schema(tables: Sequence[pa.Table]) -> pa.Schema:
    """A column with no value has a say only where no frame has one, since pandas gives it an arbitrary type."""
    types: dict[str, list[tuple[bool, pa.DataType]]] = {}
    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            kind = pa.timestamp(kind.unit, "UTC") if pa.types.is_timestamp(kind) and kind.tz else kind
            types.setdefault(name, []).append((column.null_count < len(column), kind))
    if not types:
        raise codes.MISSING_SCHEMA("tableStream has no frame to infer a schema from.", 'Pass schema="name type, ...".')
    fields = []
    for name, seen in types.items():
        kinds = {kind for has_values, kind in seen if has_values} or {seen[0][1]}
        try:
            fields += pa.unify_schemas([pa.schema([(name, kind)]) for kind in kinds], promote_options="permissive")
        except pa.ArrowException as error:
            raise codes.TYPE_MISMATCH(f"tableStream's frames disagree about a column's type: {error}") from None
    return canonical(pa.schema(fields))
