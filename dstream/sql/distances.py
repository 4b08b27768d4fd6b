"""Conditions on the distance between two times, such as `abs(epoch(a) - epoch(b)) < 60`, as bounds for a join.

A bound may be wider than its condition, and never narrower. The condition itself is still tested on each pair.
"""

from collections.abc import Iterator

from dstream.expr.syntax import Tree
from dstream.expr.trees import filled, function_of, readings
from dstream.operators.aggregate.grids import DAY_US
from dstream.planner.times import interval, unit_of

_UNITS_US = {"millisecond": 1_000, "second": 1_000_000, "minute": 60_000_000, "hour": 3_600_000_000, "day": DAY_US}
_EPOCHS_US = {"epoch": 1_000_000, "epoch_ms": 1_000, "epoch_us": 1}


def bounds_in(condition: Tree) -> Iterator[Tree]:
    """Comparisons `one time <= another + a constant` that hold wherever the condition does."""
    for side, sign, other in readings(condition):
        function, arguments = function_of(side)
        is_absolute = function == "abs"
        if not (distance := _distance(arguments[0] if is_absolute else side)):
            continue
        later, earlier, unit_us = distance
        length = interval(filled(f"to_microseconds((x::DOUBLE * {unit_us})::BIGINT)", x=other) if unit_us else other)
        if length is None:
            continue
        limit_us = length[0] * 30 * DAY_US + length[1]  # As DuckDB compares intervals.
        if sign in ("<", "<=", "="):
            yield _at_most(later, earlier, limit_us + unit_us)
            if is_absolute:
                yield _at_most(earlier, later, limit_us + unit_us)
        if sign in (">", ">=", "=") and not is_absolute:
            yield _at_most(earlier, later, unit_us - limit_us)


def _distance(tree: Tree) -> tuple[Tree, Tree, int] | None:
    """A time, the one taken from it, and the result's unit, by which rounding may move it. An interval's is 0."""
    function, arguments = function_of(tree)
    if function in ("date_diff", "datediff", "date_sub", "datesub"):
        unit_us = _UNITS_US.get(unit_of(arguments[0]))
        return (arguments[2], arguments[1], unit_us) if unit_us else None
    if function == "-" and len(arguments) == 2:
        (later, unit_us), (earlier, other_us) = map(_counted, arguments)
        return (later, earlier, unit_us) if unit_us == other_us else None
    length, unit_us = _counted(tree)
    inner = _distance(length) if unit_us else None
    return (inner[0], inner[1], unit_us) if inner and not inner[2] else None


def _counted(tree: Tree) -> tuple[Tree, int]:
    """What `epoch` or one of its kin counts, and in what unit. Anything else stands for itself, with no unit."""
    function, arguments = function_of(tree)
    if function in ("date_part", "datepart") and unit_of(arguments[0]) == "epoch":
        function = "epoch"
    return (arguments[-1], _EPOCHS_US[function]) if function in _EPOCHS_US else (tree, 0)


def _at_most(later: Tree, earlier: Tree, most_us: int) -> Tree:
    return filled(f"x <= y + to_microseconds({most_us})", x=later, y=earlier)
