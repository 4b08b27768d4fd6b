"""`mapPandas` and `mapArrow`: a user's function over each partition."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dstream.core import codes
from dstream.core.columns import visible
from dstream.core.errors import blame
from dstream.core.frames import to_pandas
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.schemas import canonical, format_schema
from dstream.formats.records import is_sequence
from dstream.graph.rejects import reject_rows
from dstream.operators.results import BadResult, Results, as_table
from dstream.operators.row_errors import Rejecting, WrongSchema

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
            raise codes.MISSING_SCHEMA(
                f"{self.label} has no schema, and fails on the empty table that would show it: "
                f"{type(error).__name__}: {error}",
                _PASS_SCHEMA,
            ) from error
        # pandas holds dates, decimals and bytes as objects, which have no type when there are none.
        fields = [given.field(f.name) if _kind(f.type) == "null" and f.name in given.names else f for f in found]
        if unknown := [field.name for field in fields if _kind(field.type) == "null" and field not in given]:
            raise codes.MISSING_SCHEMA(
                f"{self.label} has no schema, and an empty table gives {unknown[0]} no type.", _PASS_SCHEMA
            )
        if not fields:
            raise codes.MISSING_SCHEMA(
                f"{self.label} has no schema, and returns no columns for an empty table.", _PASS_SCHEMA
            )
        return canonical(pa.schema(fields))


@dataclass(frozen=True)
class Mapping:
    """The narrow step. With `inferred`, the columns are a guess, which real results must bear out."""

    function: Function
    results: Results
    inferred: bool
    rejecting: Rejecting | None

    def __call__(self, task: Task, index: int, data: Any) -> pa.Table:
        rows = materialize(data)
        rows, label = rows.select(visible(rows.schema).names), self.function.label
        try:
            fitted = self._results(task, rows)
        except Exception as error:
            blame(label, error, origin=task.origin)
        return self.results.gather(task, label, fitted)

    def _call(self, rows: pa.Table) -> pa.Table:
        return self._fit(self.function(rows))

    def _fit(self, result: pa.Table) -> pa.Table:
        return self._fit_guess(result) if self.inferred and result.num_rows else self.results.fit(result)

    def _results(self, task: Task, rows: pa.Table) -> list[pa.Table]:
        if self.rejecting is None:
            return [self._call(rows)] if rows.num_rows else []
        results, bad, details = self.rejecting.split(self._call, rows)
        reject_rows(task, "error", self.function.label, details, bad)
        return results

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
