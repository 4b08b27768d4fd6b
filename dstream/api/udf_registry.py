"""A job's Python functions (UDFs): the checks as one is registered, and their scope while a stream is built."""

import functools
import re
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import pyarrow as pa

from dstream.core import codes
from dstream.core.errors import JobError
from dstream.execution.engine import Engine
from dstream.expr import udfs
from dstream.expr.schemas import parse_schema, sql_type
from dstream.expr.syntax import is_builtin

_TABLE_FUNCTIONS = ("tumble", "hop", "session")


class _Builder(Protocol):
    @property
    def _udfs(self) -> udfs.Udfs: ...


B = TypeVar("B", bound=_Builder)
P = ParamSpec("P")
R = TypeVar("R")


def takes_sql(method: Callable[Concatenate[B, P], R]) -> Callable[Concatenate[B, P], R]:
    """Mark a method whose SQL can call the job's functions. Its steps keep those that are registered by then."""

    @functools.wraps(method)
    def scoped(self: B, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with udfs.scope(self._udfs, method.__name__):
            return method(self, *args, **kwargs)

    return scoped


def make_udf(
    engine: Engine, name: str, fn: Callable[..., Any], returns: str | pa.DataType, vectorized: bool
) -> udfs.Udf:
    """Check the arguments of `registerFunction`."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise codes.INVALID_NAME(
            f"{name!r} cannot name a function.", "Begin with a letter, and go on with letters, digits and _."
        )
    if name.lower() in _TABLE_FUNCTIONS or is_builtin(name.lower()):
        raise codes.INVALID_NAME(
            f"{name} is one of SQL's own functions or keywords.", f'Choose another name, such as "my_{name}".'
        )
    if not callable(fn):
        raise codes.INVALID_ARGUMENT(f"registerFunction needs a function, not {type(fn).__name__}.")
    if not isinstance(vectorized, bool):
        raise codes.INVALID_ARGUMENT(f"vectorized is True or False, not {vectorized!r}.")
    kind = _result_type(returns)
    signature = udfs.Signature(name.lower(), sql_type(kind), _argument_counts(name, fn, vectorized))
    return udfs.Udf(signature, kind, vectorized, engine.broadcast_value(fn))


def _result_type(returns: str | pa.DataType) -> pa.DataType:
    try:
        [field] = parse_schema(pa.schema([("x", returns)]) if isinstance(returns, pa.DataType) else f"x {returns}")
    except (JobError, ValueError):
        raise codes.INVALID_SCHEMA(
            f"a function cannot return {returns!r}.",
            'Give one SQL or Arrow type, such as "double", "varchar[]" or "struct(lat double, lon double)".',
        ) from None
    return field.type


def _argument_counts(name: str, fn: Callable[..., Any], vectorized: bool) -> range:
    parameters = udfs.parameters_of(fn)
    for each in (each for each in parameters if each.kind is each.KEYWORD_ONLY and each.default is each.empty):
        raise codes.INVALID_ARGUMENT(
            f"{name} needs {each.name} by keyword, and SQL passes arguments by position.",
            "Give it a default, or fix its value with functools.partial.",
        )
    named = [each for each in parameters if each.kind < each.VAR_POSITIONAL]
    most = len(named) + udfs.MOST_VARIADIC * any(each.kind is each.VAR_POSITIONAL for each in parameters)
    if not (counts := range(max(sum(each.default is each.empty for each in named), vectorized), most + 1)):
        raise codes.INVALID_ARGUMENT(
            f"{name} takes no array, so it could not know how many values to return.", "Leave out vectorized=True."
        )
    return counts
