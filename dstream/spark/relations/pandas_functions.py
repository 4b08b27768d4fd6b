"""Steps that call a user's function with pandas frames: of a partition, of a group, or of a group with its state."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core import codes
from dstream.core.hashing import hashable
from dstream.execution.functions import step_name
from dstream.graph.global_watermark import TimeColumn
from dstream.operators.mapping import Function
from dstream.operators.process.group_state import GroupCall
from dstream.planner import nodes, structured
from dstream.spark.errors import IllegalArgumentException, PySparkTypeError, analysis, unsupported
from dstream.spark.expressions import tree
from dstream.spark.expressions.ddl import parse_schema
from dstream.spark.expressions.resolver import resolve_all
from dstream.spark.expressions.storage import arrow_type, from_rows, to_rows
from dstream.spark.expressions.values import Attribute
from dstream.spark.relations.actions import to_pandas
from dstream.spark.relations.creation import from_pandas
from dstream.spark.relations.ordering import NUMBERED, per_batch
from dstream.spark.relations.relation import (
    Query,
    Relation,
    delay_of,
    new_attributes,
    stored,
    stored_apart,
    stored_schema,
)
from dstream.spark.relations.selection import extend, only_shown
from dstream.spark.relations.time_windows import time_path
from dstream.spark.sql import types as T
from dstream.spark.sql.group_state import GroupState, GroupStateTimeout
from dstream.state.layout import BATCH_DUE, EVENT_DUE

_FRAME_ROWS = 10_000


@dataclass(frozen=True)
class _Frames:
    """How a function's input and output are converted. A step's rows have the `given` columns, and then the `keys`."""

    given: T.StructType
    keys: T.StructType
    result: T.StructType
    zone: str

    def of(self, rows: pa.Table) -> Any:
        return to_pandas(rows.select(range(len(self.given))), self.given, self.zone)

    def key(self, rows: pa.Table, first: int) -> tuple[Any, ...]:
        keys = to_pandas(rows.slice(0, 1).select(range(first, first + len(self.keys))), self.keys, self.zone)
        return tuple(column.iloc[0] for _, column in keys.items())

    def back(self, frames: Any) -> list[pa.Table]:
        """Columns are matched by name, or by position if their labels are not text."""
        tables, columns = [], stored_schema(new_attributes(self.result))
        for frame in frames:
            if not hasattr(frame, "iloc"):
                raise PySparkTypeError(f"The function must give pandas frames, not {type(frame).__name__}.")
            if len(frame):
                named = frame[self.result.names] if any(isinstance(name, str) for name in frame.columns) else frame
                tables.append(from_pandas(named, self.result, self.zone).rename_columns(columns.names).cast(columns))
        return tables or [columns.empty_table()]


def map_partitions(relation: Relation, fn: Callable[..., Any], schema: Any) -> Relation:
    """`mapInPandas`."""
    relation, frames = _prepared(relation, [], schema)
    return _mapped(relation, step_name("mapInPandas", fn), functools.partial(_of_partition, fn, frames), frames)


def map_groups(relation: Relation, keys: Sequence[tree.Node], fn: Callable[..., Any], schema: Any) -> Relation:
    """`applyInPandas`. In a stream, a group is a key's rows in one batch."""
    relation, frames = _prepared(relation, keys, schema)
    by, label = [each.sql for each in relation.attributes[len(frames.given) :]], step_name("applyInPandas", fn)
    [number] = added = stored_apart([Attribute("group", T.LongType(), "")], relation.attributes)
    sql = f"SELECT *, dense_rank() OVER (ORDER BY {', '.join(by) or 'true'}) AS {number.sql} FROM {NUMBERED}"
    sql = f"SELECT * EXCLUDE (_ds_place) FROM ({sql}) ORDER BY {number.sql}, _ds_place"
    groups = per_batch(relation, "groups", label, sql, by, attributes=[*relation.attributes, *added])
    return _mapped(groups, label, functools.partial(_of_groups, fn, frames), frames)


def map_with_state(
    relation: Relation,
    keys: Sequence[tree.Node],
    fn: Callable[..., Any],
    schemas: Sequence[Any],
    mode: str,
    timeout: str,
) -> Relation:
    """`applyInPandasWithState`. `schemas` are those of its output and of its state."""
    if mode.lower() not in ("append", "update") or not hasattr(GroupStateTimeout, timeout):
        raise IllegalArgumentException("applyInPandasWithState takes append or update, and a GroupStateTimeout.")
    if not relation.is_streaming:
        raise analysis(codes.UNSUPPORTED_QUERY, "applyInPandasWithState needs a stream.", "Use applyInPandas.")
    relation, frames = _prepared(relation, keys, schemas[0])
    time = next((each for each in relation.shown if delay_of(each) is not None), None)
    by_event, label = timeout == GroupStateTimeout.EventTimeTimeout, step_name("applyInPandasWithState", fn)
    if by_event and time is None:
        raise analysis(codes.MISSING_WATERMARK, "EventTimeTimeout needs withWatermark before groupBy.")
    by, attributes = relation.attributes[len(frames.given) :], new_attributes(frames.result)
    if not by or not all(hashable(arrow_type(each.type)) for each in by):
        raise unsupported("applyInPandasWithState with no key, or with a nested one", "Group by plain columns.")
    call = functools.partial(_with_state, fn, frames, parse_schema(schemas[1]), timeout, time is not None)

    def plan(query: Query, rows: nodes.PlanNode) -> nodes.PlanNode:
        if by_event and time:
            rows = structured.AssignTime(rows, TimeColumn(time_path(time), 0, 0, keeps_nulls=True), label)
        clock = EVENT_DUE if by_event else BATCH_DUE
        return structured.MapGroups(rows, list(map(stored, by)), call, stored_schema(attributes), clock, label)

    return relation.then("process", label, plan, attributes=attributes, detail=(mode.lower(), by_event))


def _prepared(relation: Relation, keys: Sequence[tree.Node], schema: Any) -> tuple[Relation, _Frames]:
    relation = only_shown(relation)
    values = resolve_all(keys, relation.scope)
    frames = _Frames(
        relation.schema, T.StructType([v.field for v in values]), parse_schema(schema), relation.scope.timezone
    )
    return extend(relation, values, "keys")[0] if values else relation, frames


def _mapped(relation: Relation, label: str, fn: Callable[..., Any], frames: _Frames) -> Relation:
    attributes, function = new_attributes(frames.result), Function(label, fn, False)
    columns = stored_schema(attributes)
    return relation.then(
        "map", label, lambda _, rows: nodes.Map(rows, function, columns, False, None), attributes=attributes
    )


def _of_partition(fn: Callable[..., Any], frames: _Frames, rows: pa.Table) -> pa.Table:
    given = (frames.of(rows.slice(start, _FRAME_ROWS)) for start in range(0, rows.num_rows, _FRAME_ROWS))
    return pa.concat_tables(frames.back(fn(given)))


def _of_groups(fn: Callable[..., Any], frames: _Frames, rows: pa.Table) -> pa.Table:
    _, starts, counts = np.unique(rows.columns[-1].to_numpy(), return_index=True, return_counts=True)
    takes_key = len(inspect.getfullargspec(fn).args) == 2
    groups = map(rows.slice, starts, counts)
    results = (fn(*[frames.key(own, len(frames.given))] * takes_key, frames.of(own)) for own in groups)
    return pa.concat_tables(frames.back(results))


def _with_state(
    fn: Callable[..., Any], frames: _Frames, saved: T.StructType, timeout: str, is_timed: bool, call: GroupCall
) -> tuple[list[pa.Table], Any, int | None]:
    import pandas as pd

    watermark_ms = call.watermark_us // 1000 if is_timed else None
    state = GroupState(call.value, call.rows is None, timeout, watermark_ms, call.time_us // 1000)
    given = pd.DataFrame(columns=frames.given.names) if call.rows is None else frames.of(call.rows)
    made = frames.back(fn(frames.key(call.key, 0), iter([given]), state))
    value = tuple(to_rows(from_rows([state.get], saved), saved)[0]) if state.exists else None
    return made, value, None if state._timeout_ms is None else (state._timeout_ms + 1) * 1000
