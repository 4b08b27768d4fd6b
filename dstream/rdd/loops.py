"""The loops that run users' functions over a partition, on a worker.

An error names the step and the row that raised it, and a `StopIteration` from user code is an error like any other.
A row step only adds itself to a `Chain`, which becomes one loop when something reads it.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from dstream.core.errors import NO_ROW, blame
from dstream.core.task import Task
from dstream.rdd import bytecode
from dstream.rdd.fusion import Chain, Kind, RowStep, drawn

Rows = Iterable[Any]
Function = Callable[..., Any]

_ABSENT = object()


def call(task: Task, step: str, fn: Function, *args: Any) -> Rows:
    """The rows of `fn(*args)`, which is called at once, whether or not anyone reads them."""
    try:
        rows = fn(*args)
    except Exception as error:
        blame(step, error, origin=task.origin)
    return rows if type(rows) is list else drawn(task, step, rows, NO_ROW)


def mapped(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Rows:
    """`fn(row)` for each row."""
    if constant := bytecode.paired_with(fn):  # It cannot fail and has no effects, so it need not be called.
        return Chain.of(task, rows).then(RowStep(Kind.PAIR, step, *constant))
    return Chain.of(task, rows).then(RowStep(Kind.MAP, step, fn))


def indexed(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Rows:
    """The rows of `fn(index, iterator of rows)`."""
    return call(task, step, fn, index, iter(rows))


def filtered(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Rows:
    """The rows for which `fn` is true."""
    return Chain.of(task, rows).then(RowStep(Kind.FILTER, step, fn))


def flattened(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Rows:
    """The rows of each `fn(row)`."""
    return Chain.of(task, rows).then(RowStep(Kind.FLAT_MAP, step, fn))


def keyed(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Rows:
    """`(fn(row), row)` for each row."""
    return Chain.of(task, rows).then(RowStep(Kind.KEY_BY, step, fn))


def values_mapped(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Rows:
    """`(key, fn(value))` for each row."""
    return Chain.of(task, rows).then(RowStep(Kind.MAP_VALUES, step, fn))


def values_flattened(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Rows:
    """`(key, item)` for each item of each `fn(value)`."""
    return Chain.of(task, rows).then(RowStep(Kind.FLAT_MAP_VALUES, step, fn))


def combined(task: Task, step: str, index: int, rows: Rows, merge: Function, create: Function | None = None) -> Rows:
    """A pair for each key, in order of first appearance. Without `create`, a key's first value starts its total."""
    chain, totals = Chain.of(task, rows), dict[Any, Any]()
    last = RowStep(Kind.ADD if merge is operator.add else Kind.COMBINE, step, merge)
    match chain.steps:
        case [*earlier, RowStep(Kind.PAIR, _, number)] if (
            type(number) is int and create is None and bytecode.adds(merge)
        ):
            chain, last = Chain(task, chain.source, earlier), RowStep(Kind.COUNT, step, number)
    chain.fill(totals, last, create)
    return totals.items()


def grouped(task: Task, step: str, index: int, rows: Rows) -> Rows:
    """`(key, list of values)` for each key, both in order of appearance."""
    groups: dict[Any, list[Any]] = {}
    Chain.of(task, rows).fill(groups, RowStep(Kind.GROUP, step))
    return groups.items()


def folded(task: Task, step: str, index: int, rows: Rows, fn: Function, start: Function | None = None) -> list[Any]:
    """One row: the fold of the partition from `start()`. Without `start`, from its first row, if it has one."""
    rows = iter(rows)
    total = next(rows, _ABSENT) if start is None else start()
    for row in rows:
        try:
            total = fn(total, row)
        except Exception as error:
            blame(step, error, row, task.origin)
    return [] if total is _ABSENT else [total]
