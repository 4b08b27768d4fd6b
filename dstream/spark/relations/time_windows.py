"""Watermarks, and the calls `window` and `session_window`, each of which becomes a struct column."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dstream.core import codes
from dstream.graph.global_watermark import TimeColumn
from dstream.planner import nodes, structured
from dstream.spark.errors import analysis, unsupported
from dstream.spark.expressions import tree
from dstream.spark.expressions.casts import cast
from dstream.spark.expressions.evaluation import constant_value
from dstream.spark.expressions.resolver import resolve
from dstream.spark.expressions.values import DATE, STRING, TIMESTAMP, TIMESTAMP_NTZ, Attribute, Scope, Value, value_of
from dstream.spark.relations.relation import DELAY, Query, Relation, delay_of, item, stored
from dstream.spark.relations.selection import extend
from dstream.spark.sql import types as T

_DAY_US = 86_400_000_000
_UNITS_US = {"microsecond": 1, "millisecond": 1000, "second": 10**6, "minute": 6 * 10**7, "hour": 36 * 10**8}
_UNITS_US |= {"day": _DAY_US, "week": 7 * _DAY_US, "month": 31 * _DAY_US, "year": 372 * _DAY_US}
_PART = rf"\s*([+-]?)\s*(\d+\.?\d*|\.\d+)\s+({'|'.join(_UNITS_US)})s?\b"
_MOST_WINDOWS = 100_000


@dataclass(frozen=True)
class TimeWindow:
    """A resolved call. For a session, `size_us` is the gap."""

    function: str
    time: Value
    size_us: int
    slide_us: int
    start_us: int
    metadata: dict[str, Any]

    @property
    def is_session(self) -> bool:
        """Whether it is a `session_window`."""
        return self.function == "session_window"

    @property
    def type(self) -> T.StructType:
        """That of its column."""
        return T.StructType().add("start", self.time.type).add("end", self.time.type)

    def value(self, start_us: str, end_us: str) -> Value:
        """Its column, from SQL for the bounds in microseconds."""
        make = "make_timestamptz" if self.time.type == TIMESTAMP else "make_timestamp"
        sql = f'struct_pack("start" := {make}({start_us}), "end" := {make}({end_us}))'
        return Value(sql, self.type, self.slide_us < self.size_us, self.function, self.function, metadata=self.metadata)


def with_watermark(relation: Relation, name: str, delay: str) -> Relation:
    """Mark a column as event time. A batch relation has no use for that."""
    column, delay_us = resolve(tree.parse_name(name), relation.scope), duration_us(delay, has_months=True)
    if delay_us < 0:
        raise analysis(codes.INVALID_DURATION, f"A watermark's delay cannot be negative, as {delay!r} is.")
    if not relation.is_streaming:
        return relation
    if column.attribute is None:
        raise analysis(codes.INVALID_EXPRESSION, f"Event time must be a whole column, and {name} is a part of one.")
    if is_window(column):
        raise unsupported("a watermark on a window", "Put it on the column that the window is made of.")
    if column.type != TIMESTAMP:
        cause = f"Event time must be a timestamp, and {name} is {column.type.simpleString()}."
        raise analysis(codes.TYPE_MISMATCH, cause, f'Cast it first, with col({name!r}).cast("timestamp").')
    time, delay_ms = stored(column.attribute), delay_us // 1000

    def marked(each: Attribute) -> Attribute:
        others = {key: value for key, value in (each.metadata or {}).items() if key != DELAY}
        return replace(each, metadata={**others, DELAY: delay_ms} if each.sql == column.sql else others)

    def plan(query: Query, rows: nodes.PlanNode) -> nodes.PlanNode:
        if _has_watermark(relation):
            raise analysis(codes.UNSUPPORTED_QUERY, "A stream can have only one withWatermark.", "Keep the first.")
        return structured.GlobalWatermark(rows, time, delay_ms * 1000, query.watermarks)

    label = f"withWatermark({name}, {delay})"
    return relation.then("watermark", label, plan, attributes=list(map(marked, relation.attributes)))


def under_one_watermark(*sides: Relation) -> tuple[Relation, ...]:
    """Streams that are to meet. One that has no watermark does not hold back that of another."""
    if not any(map(_has_watermark, sides)):
        return sides
    return tuple(
        side.then("time", "no watermark", lambda query, rows: structured.Untimed(rows))
        if side.is_streaming and not _has_watermark(side)
        else side
        for side in sides
    )


def _has_watermark(relation: Relation) -> bool:
    return any(each.kind == "watermark" for each in relation.lineage())


def duration_us(text: Any, *, has_months: bool = False) -> int:
    """The length of an interval such as "1 hour 30 minutes". Where months are allowed, each has 31 days."""
    if hasattr(text, "total_seconds"):
        return round(text.total_seconds() * 10**6)
    words = str(text).lower().strip().removeprefix("interval")
    parts = re.findall(_PART, words)
    if not re.fullmatch(f"(?:{_PART})+", words) or any("." in n and unit != "second" for _, n, unit in parts):
        raise analysis(codes.INVALID_DURATION, f"{text!r} is not an interval.", 'For example: "10 minutes".')
    if not has_months and any(unit in ("month", "year") for *_, unit in parts):
        raise analysis(codes.INVALID_DURATION, f"A window cannot be {text!r}, as months differ in length.", "Use days.")
    return sum(round(float(sign + number) * _UNITS_US[unit]) for sign, number, unit in parts)


def is_window(column: Value | Attribute) -> bool:
    """Whether it is a struct that `window` or `session_window` has made."""
    marks = column.metadata or {}
    return isinstance(column.type, T.StructType) and ("spark.timeWindow" in marks or "spark.sessionWindow" in marks)


def time_path(column: Attribute) -> tuple[str, ...]:
    """Where an event-time column has the time that the watermark is compared with."""
    return (stored(column), "end") if isinstance(column.type, T.StructType) else (stored(column),)


def window_call(columns: Sequence[tree.Node]) -> tree.Call | None:
    """The one window that a list of expressions may hold, any number of times."""
    calls = [node for column in columns for node in tree.walk(column) if _is_call(node)]
    if any(call != calls[0] for call in calls):
        raise analysis(codes.INVALID_WINDOW, "One step cannot have different time windows.", "Give each its own step.")
    return calls[0] if calls else None  # type: ignore[return-value]


def resolve_window(call: tree.Call, scope: Scope) -> TimeWindow:
    """Check a call."""
    function, (time, *rest) = call.name.lower(), (resolve(arg, scope) for arg in call.args)
    if not 1 <= len(rest) <= (3 if function == "window" else 1):
        raise analysis(codes.INVALID_WINDOW, f"{function} cannot take {len(call.args)} arguments.")
    if not all(each.is_constant for each in rest):
        raise unsupported(f"a {function} whose length is not a constant")
    size_us, *more = (duration_us(constant_value(each)) for each in rest)
    slide_us, start_us = [*more, *(size_us, 0)[len(more) :]]
    if not (0 < slide_us <= size_us <= slide_us * _MOST_WINDOWS and abs(start_us) < slide_us):
        raise analysis(
            codes.INVALID_WINDOW,
            f"{tree.describe(call)} is not a window.",
            f"Its length must be 1 to {_MOST_WINDOWS:,} times its slide, and its start less than the slide.",
        )
    marks = {"spark.timeWindow" if function == "window" else "spark.sessionWindow": True}
    metadata = {**({DELAY: delay // 1000} if (delay := delay_of(time)) is not None else {}), **marks}
    if is_window(time):
        time = resolve(tree.Call("window_time", (time,)), scope)
    if time.type not in (TIMESTAMP, TIMESTAMP_NTZ, DATE, STRING):
        raise analysis(codes.TYPE_MISMATCH, f"{function} needs a time, and {time.text} is {time.type.simpleString()}.")
    time = time if time.type == TIMESTAMP_NTZ else cast(time, TIMESTAMP, scope)
    return TimeWindow(function, time, size_us, slide_us, start_us, metadata)


def with_windows(relation: Relation, columns: Sequence[tree.Node]) -> tuple[Relation, list[tree.Node]]:
    """A row for each window that holds a row's time, and the expressions with that column in place of the call."""
    if (call := window_call(columns)) is None:
        return relation, list(columns)
    window = resolve_window(call, relation.scope)
    if window.is_session:
        raise unsupported("session_window outside groupBy")
    relation, time = with_time(relation, window)
    micros, size, slide = f"epoch_us({time.sql})", window.size_us, window.slide_us
    start = f"{micros} - (({micros} - {window.start_us}) % {slide} + {slide}) % {slide}"
    if slide < size:
        start = f"unnest(range({start}, {micros} - {size}, -{slide}))"
    relation, [first] = extend(relation, [Value(start, T.LongType(), name="window start")], tree.describe(call))
    return relation, replace_call(columns, window.value(first.sql, f"{first} + {size}"))


def with_time(relation: Relation, window: TimeWindow, **timing: Any) -> tuple[Relation, Attribute]:
    """The window's time as a column, without the rows that have none. A stream rejects those."""
    time = window.time
    if time.attribute is None:
        relation, [time] = extend(relation, [replace(time, name="window time", aliases=())], window.function)
    column, label = time.attribute, f"{window.function}({window.time.text})"
    assert column is not None

    def plan(query: Query, rows: nodes.PlanNode) -> nodes.PlanNode:
        if relation.is_streaming:
            return structured.AssignTime(rows, TimeColumn((stored(column),), **timing), label)
        return nodes.Filter(rows, item(f"{value_of(column)} IS NOT NULL"), label)

    return relation.then("time", label, plan), column


def replace_call(columns: Sequence[tree.Node], window: Value) -> list[tree.Node]:
    """The expressions, with a value in place of their window."""
    return [tree.rewrite(column, lambda node: window if _is_call(node) else _resolved(node)) for column in columns]


def _resolved(node: tree.Node) -> tree.Node | None:
    return node if isinstance(node, Value) else None


def _is_call(node: tree.Node) -> bool:
    return isinstance(node, tree.Call) and node.name.lower() in ("window", "session_window")
