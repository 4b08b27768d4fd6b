"""`mapPandas` and `mapArrow`: a user's function over each partition, and the search for the rows that make it fail."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.columns import visible
from dstream.core.errors import JobError, Unavailable, blame
from dstream.core.frames import to_pandas
from dstream.core.task import Task
from dstream.dataset.formats import settle
from dstream.graph.rejects import reject_rows
from dstream.kernel.nested import is_sequence
from dstream.kernel.schemas import canonical, format_schema
from dstream.operators.results import BadResult, Results, as_table

MANY_ROWS = 1000
"""A partition of more rows than this is not searched once `_SAMPLES` rows from all over it have each failed."""

_SAMPLES = 200
_DETAIL_CHARACTERS = 500
_PASS_SCHEMA = 'Pass the columns that it returns, as schema="name type, ...".'


@dataclass(frozen=True)
class Function:
    """A user's function from table to table, which takes pandas if `on_pandas`."""

    label: str
    fn: Callable[[Any], Any]
    on_pandas: bool

    def __call__(self, rows: pa.Table) -> pa.Table:
        return as_table(self.fn(to_pandas(rows) if self.on_pandas else rows))

    def infer(self, given: pa.Schema) -> pa.Schema:
        """The columns that it returns for no rows. Made-up rows could reach whatever the function talks to."""
        try:
            found = self(given.empty_table()).schema
        except Exception as error:
            raise JobError(
                f"{self.label} has no schema, and fails on the empty table that would show it: "
                f"{type(error).__name__}: {error}",
                _PASS_SCHEMA,
            ) from error
        # pandas holds dates, decimals and bytes as objects, which have no type when there are none.
        fields = [given.field(f.name) if _kind(f.type) == "null" and f.name in given.names else f for f in found]
        if unknown := [field.name for field in fields if _kind(field.type) == "null" and field not in given]:
            raise JobError(f"{self.label} has no schema, and an empty table gives {unknown[0]} no type.", _PASS_SCHEMA)
        if not fields:
            raise JobError(f"{self.label} has no schema, and returns no columns for an empty table.", _PASS_SCHEMA)
        return canonical(pa.schema(fields))


@dataclass(frozen=True)
class Mapping:
    """The narrow step. With `inferred`, the columns are a guess, which real results must bear out."""

    function: Function
    results: Results
    inferred: bool
    rejects: bool

    def __call__(self, task: Task, index: int, data: Any) -> pa.Table:
        rows = settle(data)
        rows, label = rows.select(visible(rows.schema).names), self.function.label
        try:
            fitted = self._isolate(task, rows) if self.rejects else [self._call(rows)] if rows.num_rows else []
        except Exception as error:
            blame(label, error, origin=task.origin)
        return self.results.gather(task, label, fitted)

    def _call(self, rows: pa.Table) -> pa.Table:
        result = self.function(rows)
        return self._fit_guess(result) if self.inferred and result.num_rows else self.results.fit(result)

    def _try(self, rows: pa.Table) -> pa.Table | Exception:
        try:
            return self._call(rows)
        except (WrongSchema, Unavailable):
            raise
        except Exception as error:
            return error

    def _isolate(self, task: Task, rows: pa.Table) -> list[pa.Table]:
        """Halve what fails, down to single rows. That takes at most two calls a row, and rejects no row unfairly."""
        fitted, failed, details = [], [], []
        spans = [(0, rows.num_rows)] if rows.num_rows else []
        while spans:
            start, count = spans.pop()
            outcome = self._try(rows.slice(start, count))
            if not isinstance(outcome, Exception):
                fitted.append(outcome)
            elif count > 1:
                spans += [(start + count // 2, count - count // 2), (start, count // 2)]
            else:
                failed.append(start)
                details.append(_describe(outcome))
                if not fitted and len(failed) == 1 and self._always_fails(rows):
                    raise BadResult(f"it fails on every row tried, so none is rejected. {details[0]}") from outcome
        reject_rows(task, "error", self.function.label, details, rows.take(pa.array(failed, pa.int64())))
        return fitted

    def _always_fails(self, rows: pa.Table) -> bool:
        if rows.num_rows <= MANY_ROWS:
            return False
        picks = np.random.default_rng(0).choice(rows.num_rows, _SAMPLES, replace=False)  # Bad rows may have a period.
        return all(isinstance(self._try(rows.slice(at, 1)), Exception) for at in picks)

    def _fit_guess(self, result: pa.Table) -> pa.Table:
        """A cast would hide a wrong guess, turning "007" into 7, and `fit` would drop a column that is new."""
        guessed = self.results.columns
        if set(result.column_names) == set(guessed.names) and all(
            result[name].null_count == result.num_rows or _kind(result[name].type) == _kind(guessed.field(name).type)
            for name in guessed.names
        ):
            with contextlib.suppress(BadResult):
                return self.results.fit(result)
        raise WrongSchema(
            f"it returns ({format_schema(result.schema)}), but ({format_schema(guessed)}) for an empty table. "
            + _PASS_SCHEMA
        )


class WrongSchema(BadResult):
    """No row is to blame for this, so it stops the job."""


def _kind(kind: pa.DataType) -> object:
    """Equal for types between which a cast keeps a value's meaning, or else fails."""
    if pa.types.is_dictionary(kind):
        return _kind(kind.value_type)
    if pa.types.is_integer(kind) or pa.types.is_float64(kind):
        return "number"
    if is_sequence(kind):
        return "list", _kind(kind.value_type)
    if pa.types.is_struct(kind):
        return [(field.name, _kind(field.type)) for field in kind]
    if pa.types.is_duration(kind) or pa.types.is_interval(kind):
        return "interval"
    return re.split(r"\W|_view", str(kind).removeprefix("large_"))[0]


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:_DETAIL_CHARACTERS].encode(errors="replace").decode()
