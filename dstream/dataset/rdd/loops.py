"""The loops that run users' functions over a partition, on a worker.

Each guards only the call, so an error names the step and the row that raised it, and a `StopIteration` from user code
is an error like any other. A `try` costs nothing until it catches, so these are as fast as unguarded loops.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dstream.core.errors import NO_ROW, blame
from dstream.core.task import Task

Rows = Iterable[Any]
Function = Callable[..., Any]

_ABSENT = object()


def call(task: Task, step: str, fn: Function, *args: Any) -> Rows:
    """The rows of `fn(*args)`, which is called at once, whether or not anyone reads them."""
    try:
        rows = fn(*args)
    except Exception as error:
        blame(step, error, origin=task.origin)
    return rows if type(rows) is list else _drawn(task, step, rows, NO_ROW)


def mapped(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Iterator[Any]:
    """`fn(row)` for each row."""
    for row in rows:
        try:
            yield fn(row)
        except Exception as error:
            blame(step, error, row, task.origin)


def filtered(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Iterator[Any]:
    """The rows for which `fn` is true."""
    for row in rows:
        try:
            if fn(row):
                yield row
        except Exception as error:
            blame(step, error, row, task.origin)


def flattened(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Iterator[Any]:
    """The rows of each `fn(row)`. A list cannot fail as it is read, so no Python code touches its items."""

    def groups() -> Iterator[Rows]:
        for row in rows:
            try:
                group = fn(row)
            except Exception as error:
                blame(step, error, row, task.origin)
            yield group if type(group) is list else _drawn(task, step, group, row)

    return itertools.chain.from_iterable(groups())


def keyed(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Iterator[Any]:
    """`(fn(row), row)` for each row."""
    for row in rows:
        try:
            yield fn(row), row
        except Exception as error:
            blame(step, error, row, task.origin)


def values_mapped(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Iterator[Any]:
    """`(key, fn(value))` for each row."""
    for row in rows:
        try:
            yield row[0], fn(row[1])
        except Exception as error:
            blame(step, error, row, task.origin)


def values_flattened(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Iterator[Any]:
    """`(key, item)` for each item of each `fn(value)`."""
    for row in rows:
        try:
            for item in fn(row[1]):
                yield row[0], item
        except Exception as error:
            blame(step, error, row, task.origin)


def combined(task: Task, step: str, index: int, rows: Rows, merge: Function, create: Function | None = None) -> Rows:
    """A pair for each key, in order of first appearance. Without `create`, a key's first value starts its total."""
    totals: dict[Any, Any] = {}
    find, absent = totals.get, _ABSENT
    for row in rows:
        try:
            key, value = row
            total = find(key, absent)
            if total is not absent:
                totals[key] = merge(total, value)
            else:
                totals[key] = value if create is None else create(value)
        except Exception as error:
            blame(step, error, row, task.origin)
    return totals.items()


def grouped(task: Task, step: str, index: int, rows: Rows) -> Rows:
    """`(key, list of values)` for each key, both in order of appearance."""
    groups: dict[Any, list[Any]] = {}
    for row in rows:
        try:
            key, value = row
            if key in groups:
                groups[key].append(value)
            else:
                groups[key] = [value]
        except Exception as error:
            blame(step, error, row, task.origin)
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


def _drawn(task: Task, step: str, rows: Rows, source: object) -> Iterator[Any]:
    try:
        yield from rows
    except Exception as error:
        blame(step, error, source, task.origin)
