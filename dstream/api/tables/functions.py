"""The methods of `TableStream` that hand rows to a user's function."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from dstream.api.tables.base import Shape, TableBase
from dstream.api.tables.lanes import keeping_source_partitions
from dstream.core.errors import JobError
from dstream.execution.functions import code_fingerprint, step_name
from dstream.expr.schemas import SchemaLike, parse_schema
from dstream.operators.aggregate.results import WINDOW_END
from dstream.operators.mapping import Function, Mapping
from dstream.operators.results import Results
from dstream.operators.row_errors import Rejecting

if TYPE_CHECKING:
    import pandas as pd


class FunctionSteps(TableBase):
    """A function gets any share of a batch's rows, and may get a row again, so it should treat each row alone."""

    def mapPandas(
        self, fn: Callable[["pd.DataFrame"], Any], schema: SchemaLike | None = None, onError: str = "fail"
    ) -> Self:
        """Replace rows by the frame that `fn(frame)` returns, which may have more rows or fewer.

        With no `schema`, `fn` is called once now, on an empty frame. With `onError="reject"`, the rows on which it
        fails go to the rejected rows, and the others go on; but what looks like an outage of a service that it calls
        stops the job. `"reject-all"` rejects rows even then.

        >>> parse = lambda frame: frame.assign(n=frame["text"].map(int))
        >>> rows(stream(text=["1", "two"]).mapPandas(parse, "n bigint", onError="reject"))
        [{'n': 1}]
        """
        return self._apply("mapPandas", fn, schema, onError)

    def mapArrow(self, fn: Callable[[pa.Table], Any], schema: SchemaLike | None = None, onError: str = "fail") -> Self:
        """Like `mapPandas`, for a function that takes an Arrow table. Nothing is converted.

        >>> rows(stream(n=[1], m=[2]).mapArrow(lambda table: table.drop_columns("m")))
        [{'n': 1}]
        """
        return self._apply("mapArrow", fn, schema, onError)

    def _apply(self, method: str, fn: Callable[[Any], Any], schema: SchemaLike | None, on_error: str) -> Self:
        # Taking a row back would need the function to give exactly one row for it, and the same one as before.
        self._require_appending(method)
        if not callable(fn):
            raise JobError(f"{method} needs a function, not {type(fn).__name__}.")
        rejecting = Rejecting.of(on_error)
        function = Function(step_name(method, fn), fn, on_pandas=method == "mapPandas")
        columns = function.infer(self.schema) if schema is None else parse_schema(schema)
        by_window = WINDOW_END in self._shape.window_columns
        results = Results.of(columns, WINDOW_END, 1) if by_window else Results.of(columns, self._shape.time_column)
        step = Mapping(function, results, inferred=schema is None, rejecting=rejecting)
        mapping, shape = keeping_source_partitions(
            self, step, Shape(results.schema, None if by_window else results.time_column)
        )
        return self._map(function.label, mapping, shape, fingerprint=code_fingerprint(fn))
