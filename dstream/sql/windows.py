"""`tumble`, `hop` and `session` in FROM. None adds a step: GROUP BY does, once it meets their bounds."""

from collections.abc import Callable
from datetime import timedelta

import pyarrow as pa

from dstream.expr.calls import bare, reference, rewrite
from dstream.expr.syntax import Tree
from dstream.expr.trees import cast, expression, filled, function_of
from dstream.operators.aggregate.results import WINDOW_END, WINDOW_START
from dstream.operators.timing import Timing
from dstream.operators.windows import SlidingWindow, session, sliding
from dstream.planner import nodes
from dstream.planner.times import interval, timing_of
from dstream.planner.validate import TAKE_WINDOWS_FIRST, checked, require_appending
from dstream.sql.errors import unsupported
from dstream.sql.relations import UNMADE, Column, PendingWindow, Relation, fresh

_NOW = ("now", "get_current_timestamp", "transaction_timestamp")
_ZONED = "TIMESTAMP WITH TIME ZONE"


def windowed(source: Relation, function: str, arguments: list[Tree]) -> Relation:
    """The source with the bounds of its windows. `arguments` are bound, and begin with the time."""
    time, size, *rest = arguments
    if function == "session":
        require_appending(source.stream, "session()", TAKE_WINDOWS_FIRST)
    if not source.updates:
        source, [time] = with_clock(source, [time], lambda timing: True)
    [kind] = source.kinds(time)
    if kind == "TIMESTAMPTZ_NS":
        time, kind = filled("make_timestamp(epoch_us(x::TIMESTAMP_NS))::TIMESTAMPTZ", x=time), _ZONED
    elif kind in ("DATE", "TIMESTAMP_NS") if source.updates else _is_inexact(source.timing(time), kind):
        time = filled("make_timestamp(epoch_us(x))", x=time)
    if function == "tumble":
        _length(function, size, in_months=True)
        size = cast(size, "INTERVAL") if size["class"] == "CONSTANT" else size
        start = filled("time_bucket(size, x, TIMESTAMP '1970-01-01')", size=size, x=time)
        bounds, pending = [start, filled("x + size", x=start, size=size)], None
        is_timely = source.updates or source.timing(start) is not None
    elif source.updates:  # A changing row may be in a window at any time, so it is put in each one that it has.
        window, kind = sliding(_length(function, size), _length(function, rest[0])), _bound_type(kind)
        assert isinstance(window, SlidingWindow)
        last = f"epoch_us(x) - (epoch_us(x) % {window.every_us} + {window.every_us}) % {window.every_us}"
        starts = f"unnest(range({last}, epoch_us(x) - {window.size_us}, -{window.every_us}))"
        source, [start] = source.storing([cast(filled(f"make_timestamp({starts})", x=time), kind)])
        bounds, pending, is_timely = [start, filled(f"x + to_microseconds({window.size_us})", x=start)], None, True
    else:
        bounds, kind = [*map(reference, UNMADE)], _bound_type(kind)
        if function == "hop":
            pending = PendingWindow(function, sliding(_length(function, size), _length(function, rest[0])), kind)
        else:
            name, parts = function_of(rest[0]) if rest else ("row", [])
            pending = PendingWindow(
                function, session(_length(function, size)), kind, (*(parts if name == "row" else rest),)
            )
        is_timely = (timing := source.timing(time)) is not None and (timing.low, timing.high) == (0, 0)
    if not is_timely:
        raise unsupported(
            f"{function}()",
            f"{bare(arguments[0])} is not the event time of its stream, so no window would ever close",
            'Pass the stream with withWatermark("t", "10s") on that column. For the results of earlier windows, '
            "give window_end - INTERVAL 1 MICROSECOND. For processing time, give now().",
        )
    others = [column for column in source.columns if column.name.lower() not in (WINDOW_START, WINDOW_END)]
    added = [Column("", name, value) for name, value in zip((WINDOW_START, WINDOW_END), bounds, strict=True)]
    return source.but(columns=[*others, *added], pending=pending)


def with_clock(source: Relation, trees: list[Tree], suits: Callable[[Timing], bool]) -> tuple[Relation, list[Tree]]:
    """Make the batch's time the event time, and a column in place of `now()`, if an expression then `suits`."""
    name = fresh("now()", source.names)
    changed = [rewrite(tree, lambda node: reference(name) if function_of(node)[0] in _NOW else None) for tree in trees]
    timings, schema = {name: Timing(0, 0)}, pa.schema([(name, pa.timestamp("us", "UTC"))])
    if not any((timing := timing_of(tree, timings, schema)) and suits(timing) for tree in changed):
        return source, trees
    columns = [*(expression(reference(old)) for old in source.names), expression(filled("now()"), name)]
    clocked = checked(nodes.Project(source.stream, columns, f"withColumn({name}, now())"))
    return source.then(nodes.Watermark(clocked, name, 0, 1)), changed


def _is_inexact(timing: Timing | None, kind: str) -> bool:
    return timing is not None and (timing.nanoseconds or kind == "DATE")


def _bound_type(kind: str) -> str:
    return _ZONED if kind == _ZONED else "TIMESTAMP"


def _length(function: str, tree: Tree, *, in_months: bool = False) -> timedelta:
    months, length_us = interval(tree, or_text=True) or (0, 0)
    if min(months, length_us) != 0 or not (length_us or (months and in_months)):
        raise unsupported(
            f"{function}()",
            f"{bare(tree)} is not a positive, constant length{'' if in_months else ' in days or less'}",
            "Give an interval such as INTERVAL 10 SECOND, of up to 1,000 years.",
        )
    return timedelta(microseconds=length_us)
