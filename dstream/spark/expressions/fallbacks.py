"""What definitions do where plain SQL will not serve: fail as ANSI mode asks, or call Python for each row."""

import functools
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from dstream.spark.expressions.definitions import Invocation
from dstream.spark.expressions.storage import arrow_type
from dstream.spark.expressions.values import Value, fail, variable
from dstream.spark.sql import types as T


def is_strict(call: Invocation) -> bool:
    """Whether a bad value fails the query, and does not give a null."""
    return call.scope.ansi and not call.name.startswith("try_")


def invalid(call: Invocation, condition: str, *message: str) -> str:
    """SQL for what a bad value gives."""
    return fail(condition, *message) if is_strict(call) else "NULL"


def by_batch(call: Invocation, fn: Callable[..., Any], returns: T.DataType, *args: Value | str, **fixed: Any) -> str:
    """SQL that calls a function of Arrow arrays. The `repr` of `fixed` must be the same in every run."""
    name = fn.__name__.strip("_") + variable(fixed)
    return call.python(name, functools.partial(fn, **fixed), returns, *args)


def by_row(call: Invocation, fn: Callable[..., Any], returns: T.DataType, *args: Value | str, **fixed: Any) -> str:
    """The same for a function of Python values. A row with a null argument gives a null."""
    each = functools.partial(_each, functools.partial(fn, **fixed), arrow_type(returns))
    return call.python(fn.__name__.strip("_") + variable(fixed), each, returns, *args)


def _each(fn: Callable[..., Any], kind: pa.DataType, *columns: pa.Array) -> pa.Array:
    rows = zip(*(column.to_pylist() for column in columns), strict=True)
    return pa.array([None if None in row else fn(*row) for row in rows], kind)
