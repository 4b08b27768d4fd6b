"""How an expression follows event time: which are the bounds of windows, and what a comparison says of two streams.

Nothing here may claim too much. An expression that is not understood is an ordinary value, which is always right.
"""

import dataclasses
import functools
from collections.abc import Mapping

import pyarrow as pa

from dstream.core.durations import format_us
from dstream.expr.calls import bare, has
from dstream.expr.database import SqlError, fetch, query
from dstream.expr.syntax import Tree, udfs_in
from dstream.expr.trees import column_of, filled, function_of, varies
from dstream.operators.aggregate.grids import DAY_US, EvenGrid, MonthGrid
from dstream.operators.aggregate.results import WINDOW_END, WINDOW_START
from dstream.operators.timing import Timing, extent
from dstream.operators.windows import TumblingWindow

LONGEST_US = 1000 * 365 * DAY_US
"""A longer interval is no bound and no window."""

_MOST_HOURS = 2_500_000
"""With more, an interval's nanoseconds wrap around in Arrow."""

_UNITS = frozenset(["millisecond", "second", "minute", "hour", "day", "week", "month", "quarter", "year"])
_TIMES = frozenset(["timestamp", "datetime", "timestamptz", "timestamp with time zone"])
_EPOCH = "TIMESTAMP '1970-01-01'"


def timing_of(tree: Tree, timings: Mapping[str, Timing], schema: pa.Schema) -> Timing | None:
    """How an expression follows event time, given how the columns of `schema` do."""
    if not timings:
        return None
    if name := column_of(tree):
        return timings.get(name)
    if tree["class"] == "CAST":
        kind = tree["type_expr"]
        inner = timing_of(tree["child"], timings, schema)
        if inner and inner.nanoseconds and kind["type_name"].lower() == "timestamp_ns":
            return inner
        if inner and kind["type_name"].lower() == "date":
            return Timing(inner.low + 1 - DAY_US, inner.high)
        is_kept = inner and kind["type_name"].lower() in _TIMES and not kind["children"]
        return dataclasses.replace(inner, nanoseconds=False) if inner and is_kept else None
    function, arguments = function_of(tree) if tree["class"] == "FUNCTION" else ("", [])
    if function == "make_timestamp" and len(arguments) == 1 and function_of(arguments[0])[0] == "epoch_us":
        inner = timing_of(function_of(arguments[0])[1][0], timings, schema)
        return Timing(0, 0) if inner and inner.nanoseconds else inner
    function = "+" if function == "date_add" else function
    if function in ("+", "-") and len(arguments) == 2:
        for time, amount in (arguments, arguments[::-1]) if function == "+" else (arguments,):
            if (inner := timing_of(time, timings, schema)) and (length := interval(amount, or_text=function == "+")):
                return _shifted(inner, *(part if function == "+" else -part for part in length))
    if function in ("time_bucket", "date_trunc", "datetrunc") and len(arguments) >= 2:
        inner = timing_of(arguments[1], timings, schema)
        if inner and (window := _window(function, arguments)):
            return _bucketed(inner, window, _is_date(arguments[1], schema))
    return None


def interval(tree: Tree, *, or_text: bool = False) -> tuple[int, int] | None:
    """The months and the microseconds of a constant interval. A day is 24 hours, as all times are in UTC."""
    if has(tree, "COLUMN_REF", "SUBQUERY", "WINDOW") or varies(tree) or udfs_in(tree):
        return None
    return _interval(bare(tree), ("INTERVAL", "VARCHAR") if or_text else ("INTERVAL",))


def unit_of(tree: Tree) -> str:
    """The unit that a constant such as `'Minutes'` names, in the singular."""
    return tree["literal"].get("text", "").lower().removesuffix("s") if tree["class"] == "CONSTANT" else ""


@functools.lru_cache(maxsize=256)
def _interval(sql: str, kinds: tuple[str, ...]) -> tuple[int, int] | None:
    try:
        found = query(f"SELECT typeof({sql}), ({sql})::INTERVAL AS length, hour(length)")
    except SqlError:
        return None
    kind, value, hours = (column[0].as_py() for column in found.columns)
    if kind not in kinds or value is None or abs(hours) > _MOST_HOURS:
        return None
    length_us = value.days * DAY_US + value.nanoseconds // 1000
    return (value.months, length_us) if abs(length_us) <= LONGEST_US and abs(value.months) <= 12_000 else None


def _shifted(timing: Timing, months: int, length_us: int) -> Timing | None:
    if (window := timing.window) and timing.bound == WINDOW_START and (months, length_us) == _size(window):
        longest = 1 if timing.closed and isinstance(window.grid, MonthGrid) else _longest(window)
        return Timing(1, min(longest, timing.high + _longest(window)), window, WINDOW_END, timing.closed)
    least, most = sorted(months * days * DAY_US + length_us for days in (28, 31))
    return Timing(timing.low + least, timing.high + most, closed=timing.closed)


def _window(function: str, arguments: list[Tree]) -> TumblingWindow | None:
    """The windows whose starts a call gives. DuckDB says where they lie, by the start that it gives for the epoch."""
    size, _, *origin = arguments
    if function == "time_bucket":
        length = interval(size, or_text=True)
    else:
        length = interval(filled(f"INTERVAL 1 {unit}")) if (unit := unit_of(size)) in _UNITS else None
    if (
        not length
        or min(length) != 0
        or not max(length)
        or any(has(part, "COLUMN_REF") or varies(part) or udfs_in(part) for part in origin)
    ):
        return None
    months, size_us = length
    found = _start_of_epoch(function, bare(size), *map(bare, origin))
    if found is None:
        return None
    if months:
        return TumblingWindow(f"tumbling({months}mo)", MonthGrid(months)) if found == (0, False) else None
    shift = f" + {format_us(origin_us)}" if (origin_us := found[0] % size_us) else ""
    return TumblingWindow(f"tumbling({format_us(size_us)}{shift})", EvenGrid(size_us, origin_us))


@functools.lru_cache(maxsize=256)
def _start_of_epoch(function: str, size: str, origin: str | None = None) -> tuple[int, bool] | None:
    """That start, and whether the last argument is an offset. A zone, or anything else, gives nothing."""
    start = f"{function}({size}, {_EPOCH}{f', {origin}' if origin else ''})"
    try:
        [(start_us, kind)] = fetch(f"SELECT epoch_us({start}), typeof({origin or _EPOCH})")
    except SqlError:
        return None
    is_known = start_us is not None and kind in ("INTERVAL", "TIMESTAMP", "TIMESTAMP WITH TIME ZONE")
    return (start_us, kind == "INTERVAL") if is_known else None


def _bucketed(timing: Timing, window: TumblingWindow, is_date: bool) -> Timing | None:
    if is_date and not _nests(EvenGrid(DAY_US), window):  # DuckDB would round the start down to a date.
        return None
    is_start = timing.window is not None and timing.bound == WINDOW_START and _nests(timing.window.grid, window)
    if is_start or (timing.low, timing.high) == (0, 0):
        return Timing(1 - _longest(window), 0, window)
    return None


def _nests(inner: object, window: TumblingWindow) -> bool:
    """Whether each window begins where a pane of `inner` does."""
    outer = window.grid
    if isinstance(inner, MonthGrid):
        return isinstance(outer, MonthGrid) and outer.months % inner.months == 0
    outer = outer if isinstance(outer, EvenGrid) else EvenGrid(DAY_US)
    if not isinstance(inner, EvenGrid):
        return False
    return outer.size_us % inner.size_us == 0 == (outer.origin_us - inner.origin_us) % inner.size_us


def _is_date(tree: Tree, schema: pa.Schema) -> bool:
    if name := column_of(tree):
        return bool(pa.types.is_date(schema.field(name).type))
    function, arguments = function_of(tree)
    return function == "time_bucket" and _is_date(arguments[1], schema)


def _size(window: TumblingWindow) -> tuple[int, int]:
    return (window.grid.months, 0) if isinstance(window.grid, MonthGrid) else (0, _longest(window))


def _longest(window: TumblingWindow) -> int:
    lengths = extent(window)
    assert lengths is not None
    return lengths[1]
