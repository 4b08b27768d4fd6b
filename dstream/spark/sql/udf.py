"""`pyspark.sql.udf`: Python functions of columns.

For `spark.udf.register`, put a `UserDefinedFunction` in `Scope.functions`: `registered(name, f, returnType)` makes it.
"""

import copy
import functools
import hashlib
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from dstream.core.pickles import dumps_code
from dstream.spark.errors import PySparkTypeError, unsupported
from dstream.spark.expressions import tree, udf_values
from dstream.spark.expressions.ddl import parse_type
from dstream.spark.expressions.values import STRING, PythonFunction, Scope, Value, variable
from dstream.spark.sql.column import Column, node_of
from dstream.spark.sql.types import DataType

_BY_ROW = 100
_namesakes: defaultdict[str, dict[bytes, int]] = defaultdict(dict)
"""Numbers the different functions of one name. So SQL names a function alike in each run, even after it is edited."""


class PandasUDFType:
    """The kinds of `pandas_udf`, for a function without type hints."""

    SCALAR, GROUPED_MAP, GROUPED_AGG, SCALAR_ITER = 200, 201, 202, 204


class UserDefinedFunction:
    """A Python function, which makes a column when it is called on columns."""

    def __init__(
        self,
        func: Callable[..., Any],
        returnType: DataType | str = STRING,
        name: str | None = None,
        evalType: int = _BY_ROW,
        deterministic: bool = True,
        *,
        useArrow: bool | None = None,
    ) -> None:
        if not callable(func):
            raise PySparkTypeError(f"A udf is made from a function, not {type(func).__name__}.")
        self.func, self.returnType, self.evalType = func, parse_type(returnType), evalType
        self.deterministic, self._use_arrow = deterministic, useArrow
        self.__name__: str = name or str(getattr(func, "__name__", type(func).__name__))

    def __call__(self, *args: Any, **kwargs: Any) -> Column:
        return Column(tree.PythonCall(self, tuple(map(node_of, [*args, *kwargs.values()])), tuple(kwargs)))

    def asNondeterministic(self) -> "UserDefinedFunction":
        """Mark it as one that may give other values for the same row. dstream assumes that of every udf."""
        self.deterministic = False
        return self

    def resolve(self, args: Sequence[Value], keywords: Sequence[str], scope: Scope) -> Value:
        """A call, of which the last arguments go by `keywords`."""
        returns = self.returnType
        call = udf_values.Call(self.func, [arg.type for arg in args], keywords, returns, scope.timezone)
        run: Callable[..., Any]
        if self.evalType == _BY_ROW:
            run, option = udf_values.by_row, scope.arrow_udfs if self._use_arrow is None else self._use_arrow
        elif args:
            run, option = udf_values.by_series, self.evalType == PandasUDFType.SCALAR_ITER
        else:
            raise PySparkTypeError(f"The pandas_udf {self.__name__} needs a column, to know how many rows there are.")
        stem = f"udf_{re.sub(r'[^a-z0-9_]', '', self.__name__.lower())}"
        stem += variable(call.takes, keywords, returns, scope.timezone, self.evalType, option)
        name = f"{stem}_{_namesakes[stem].setdefault(self._digest, len(_namesakes[stem]))}"
        labels = [""] * (len(args) - len(keywords)) + [f"{keyword} => " for keyword in keywords]
        text = f"{self.__name__}({', '.join(label + arg.text for label, arg in zip(labels, args, strict=True))})"
        function = PythonFunction(name, functools.partial(run, call, option), returns)
        sql = f"{name}({', '.join(map(str, args)) or 0})"
        return Value(sql, self.returnType, True, text, text, tuple(args), python=function)

    @functools.cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(dumps_code(self.func)).digest()


def udf(f: Any = None, returnType: DataType | str = STRING, *, useArrow: bool | None = None) -> Any:
    """Make a function of Python values into one of columns. It works as a decorator too, with or without a type."""
    if f is None or isinstance(f, str | DataType):
        return functools.partial(udf, returnType=returnType if f is None else f, useArrow=useArrow)
    return UserDefinedFunction(f, returnType, useArrow=useArrow)


def pandas_udf(f: Any = None, returnType: Any = None, functionType: int | None = None) -> Any:
    """Make a function of pandas series into one of columns. It works as a decorator too."""
    if f is None or isinstance(f, str | DataType):
        given = returnType if isinstance(returnType, int) else functionType
        return functools.partial(pandas_udf, returnType=returnType if f is None else f, functionType=given)
    if returnType is None:
        raise PySparkTypeError("A pandas_udf needs a return type.", 'Give one, as in @pandas_udf("double").')
    kind = functionType or _hinted_kind(f)
    if kind not in (PandasUDFType.SCALAR, PandasUDFType.SCALAR_ITER):
        raise unsupported("a pandas_udf of groups", "Gather each group with collect_list, and give that to a udf.")
    return UserDefinedFunction(f, returnType, evalType=kind)


def registered(name: str, f: Any, returnType: DataType | str | None = None) -> UserDefinedFunction:
    """A function or a udf, under the name by which SQL calls it."""
    if not isinstance(f, UserDefinedFunction):
        return UserDefinedFunction(f, STRING if returnType is None else returnType, name)
    if returnType is not None:
        raise PySparkTypeError(f"{f.__name__} is a udf, which has its return type already.", "Leave the type out.")
    renamed = copy.copy(f)
    renamed.__name__ = name
    return renamed


def _hinted_kind(f: Callable[..., Any]) -> int:
    hint = inspect.signature(f).return_annotation
    if re.search("Iterator|Generator|Iterable", str(hint)):
        return PandasUDFType.SCALAR_ITER
    is_scalar = hint is inspect.Signature.empty or re.search("Series|DataFrame", str(hint))
    return PandasUDFType.SCALAR if is_scalar else PandasUDFType.GROUPED_AGG
