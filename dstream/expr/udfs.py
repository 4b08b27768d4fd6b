"""Python functions (UDFs) in SQL. A query can call those that are in scope on its thread, and no others.

So SQL text spells a call as its user did, and means one job's function. A query's cursor gets a temporary macro for
each function, which leads to `dispatch`. DuckDB itself knows only that one, once for each type of result.
"""

import contextlib
import hashlib
import inspect
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

import pyarrow as pa

from dstream.core.errors import DStreamError, blame
from dstream.core.secrets import scrub
from dstream.expr.udf_values import WrongType, from_values, from_vector, is_vector, to_values

MOST_VARIADIC = 100
"""How many values a function can get as `*args`. A macro has a definition for each number of arguments."""

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


class Signature(NamedTuple):
    """All that binding a query needs to know of a function. `returns` is an SQL type."""

    name: str
    returns: str
    counts: range

    def dispatcher(self, *, volatile: bool) -> str:
        """The name under which DuckDB knows `dispatch` for this type. If `volatile`, no call is moved or left out."""
        return f"_ds_udf_{hashlib.sha256(repr((self.returns, volatile)).encode()).hexdigest()[:16]}"

    def macro(self, *, volatile: bool) -> str:
        """The statement that defines it for one cursor."""
        overloads = []
        for count in self.counts:
            names = [f"_ds_a{at}" for at in range(count)]
            # Arrow has a decimal for a hugeint, such as any sum of integers, so the call says which arguments are.
            header = " || ".join([f"'{self.name} '", *(f"(typeof({name}) = 'HUGEINT')::INTEGER" for name in names)])
            arguments = ", ".join([header, *(names or ["NULL"])])  # DuckDB wants one for `*columns`.
            overloads.append(f"({', '.join(names)}) AS {self.dispatcher(volatile=volatile)}({arguments})")
        return f'CREATE OR REPLACE TEMP MACRO "{self.name}"{", ".join(overloads)}'


class Shared(Protocol):
    """A broadcast value, which a process unpickles once."""

    @property
    def value(self) -> Callable[..., Any]:
        """The function."""


@dataclass(frozen=True)
class Udf:
    """A registered function. `kind` is the Arrow type of its result."""

    signature: Signature
    kind: pa.DataType
    vectorized: bool
    code: Shared


Udfs = Mapping[str, Udf]
"""By their names, in lower case."""


@dataclass
class _Scope:
    udfs: Udfs
    step: str
    origin: str | None
    failures: list[BaseException] = field(default_factory=list)


_scope: ContextVar[_Scope | None] = ContextVar("udfs", default=None)


@contextlib.contextmanager
def scope(udfs: Udfs, step: str, origin: str | None = None) -> Iterator[None]:
    """Let this thread's queries call these functions. One that fails is blamed on `step`."""
    token = _scope.set(_Scope(udfs, step, origin))
    try:
        yield
    finally:
        _scope.reset(token)


def in_scope() -> Udfs:
    """The functions that this thread's queries can call."""
    return current.udfs if (current := _scope.get()) else {}


def signatures(*sql: str) -> tuple[Signature, ...]:
    """Those of the functions in scope that some SQL may call. They belong in the key of any cache of what it gives."""
    if not (udfs := in_scope()):
        return ()
    words = set(re.findall(r"\w+", " ".join(sql).lower()))
    return tuple(udf.signature for name, udf in udfs.items() if name in words)


def raise_failure() -> None:
    """After a query has failed: raise what a function did, of which DuckDB keeps only the text."""
    if (current := _scope.get()) and current.failures:
        failure = current.failures.pop()
        raise failure from failure.__cause__


def dispatch(header: pa.ChunkedArray, *columns: pa.ChunkedArray) -> pa.Array:
    """What DuckDB calls, with up to 2,048 rows."""
    current = _scope.get()
    assert current is not None
    name, _, are_huge = header[0].as_py().partition(" ")
    try:
        arguments = [_argument(column, flag == "1") for column, flag in zip(columns, are_huge, strict=False)]
        call = _Call(current, current.udfs[name], arguments, len(header))
        return call.vectorized() if call.udf.vectorized else call.by_value()
    except BaseException as error:
        current.failures.append(error)
        raise


def parameters_of(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """Many functions that are written in C do not say what they take."""
    try:
        return list(inspect.signature(fn).parameters.values())
    except ValueError:
        return [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]


def _argument(column: pa.ChunkedArray, is_huge: bool) -> pa.Array:
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    with contextlib.suppress(pa.ArrowInvalid):  # What is too large stays a decimal.
        return array.cast(pa.int64()) if is_huge else array
    return array


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


class _Call:
    """One function over some rows."""

    def __init__(self, current: _Scope, udf: Udf, arguments: Sequence[pa.Array], count: int) -> None:
        self._scope, self.udf, self._arguments, self._count = current, udf, arguments, count
        self._fn = udf.code.value

    def by_value(self) -> pa.Array:
        fn, results = self._fn, list[Any]()
        try:
            # After an error, the list has the results that came before it.
            results.extend(map(fn, *map(to_values, self._arguments)) if self._arguments else self._without_arguments())
        except Exception as error:
            self._fail(error, len(results), 1)
        if len(results) < self._count:  # `map` took the function's StopIteration for the end of the rows.
            self._fail(RuntimeError("the function raised StopIteration"), len(results), 1)
        return self._searching(lambda start, count: from_values(results[start : start + count], self.udf.kind))

    def vectorized(self) -> pa.Array:
        def attempt(start: int, count: int) -> pa.Array:
            result = self._fn(*(argument.slice(start, count) for argument in self._arguments))
            if not is_vector(result) or len(result) != count:
                found = f"{len(result):,} values" if is_vector(result) else f"one {type(result).__name__}"
                remedy = "It must return an Arrow or NumPy array, a pandas series or a list, with a value for each row."
                self._fail(ValueError(f"it returned {found} for {count:,} rows.\n  {remedy}"), start, count)
            return from_vector(result, self.udf.kind)

        return self._searching(attempt)

    def _without_arguments(self) -> Iterator[Any]:
        return (self._fn() for _ in range(self._count))

    def _searching(self, attempt: Callable[[int, int], pa.Array]) -> pa.Array:
        """What `attempt` gives for all the rows. If it fails, they are halved for as long as a half fails too."""
        failure, spans = None, [(0, self._count)]
        while spans:
            start, count = spans.pop()
            try:
                result = attempt(start, count)
            except DStreamError:
                raise
            except Exception as error:
                failure = error, start, count
                spans = [(start + count // 2, count - count // 2), (start, count // 2)] if count > 1 else []
            if failure is None:
                return result
        assert failure is not None
        self._fail(*failure)

    def _fail(self, error: Exception, start: int, count: int) -> NoReturn:
        name, returns, _ = self.udf.signature
        if isinstance(error, WrongType):
            remedy = "Convert the value in the function, or declare another type."
            error = TypeError(f"its result is not the {returns.lower()} that it declares: {error}.\n  {remedy}")
        shown = f"{name}({self._row(start)})" if count == 1 else f"{name}() of {count:,} rows"
        blame(self._scope.step, error, _Shown(shown), self._scope.origin)

    def _row(self, at: int) -> str:
        """Each value with its parameter's name, which may mark it as a secret. Masking comes before any is cut."""
        names = [each.name for each in parameters_of(self._fn) if each.kind < each.VAR_POSITIONAL]
        values = [to_values(argument.slice(at, 1))[0] for argument in self._arguments]
        texts = [f"{name}={value!r}" for name, value in zip(names, values, strict=False)]
        return ", ".join(_short.repr(_Shown(scrub(text))) for text in [*texts, *map(repr, values[len(names) :])])
