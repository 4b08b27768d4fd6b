"""From one summary for each group, and the groups' values, to the rows that users see."""

import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dstream.core import codes
from dstream.core.errors import blame
from dstream.core.hashing import Indices
from dstream.core.matching import expand
from dstream.core.task import Task
from dstream.expr.database import SqlError, describe, query, quote
from dstream.expr.schemas import canonical, check_names
from dstream.operators.aggregate.columns import BAND, END, GROUP, HIGH, KEPT, LOW, SLOT, START
from dstream.operators.aggregate.plan import AggregateSpec

WINDOW_START, WINDOW_END = "window_start", "window_end"

_VALUES_PER_QUERY = 1 << 20


def result_schema(spec: AggregateSpec, bounds: pa.DataType | None) -> pa.Schema:
    """The columns that users see, whichever operator keeps the state."""
    numbers = [(name, pa.int64()) for name in (SLOT, HIGH, LOW, START, END)]
    saved = [(name, kind) for name, (_, kind) in spec.saved.items()]
    state = pa.schema([*((key.column, key.field.type) for key in spec.keys), *numbers, *saved])
    return AggregateResults(spec, state, bounds).schema


class AggregateResults:
    """`state` is the schema of summaries and values. `bounds` is the type of a window's start and end, if any."""

    def __init__(self, plan: AggregateSpec, state: pa.Schema, bounds: pa.DataType | None) -> None:
        self._plan, self._bounds = plan, bounds
        self._leading = {key.column: key.field for key in plan.keys}
        if bounds is not None:
            self._leading = {START: pa.field(WINDOW_START, bounds), END: pa.field(WINDOW_END, bounds), **self._leading}
        names = [output.name for output in plan.outputs]
        check_names([*(field.name for field in self._leading.values()), *names])
        self._sql = self._query([f"{output.sql} AS {quote(output.name)}" for output in plan.outputs])
        numbered = state.append(pa.field(GROUP, pa.int64()))
        typed = ", ".join(f"typeof(first({quote(name)}))" for name in names)
        try:
            fields = canonical(describe(self._sql, summaries=numbered, vals=numbered))
            kinds = query(
                f"SELECT {typed} FROM ({self._sql})", summaries=numbered.empty_table(), vals=numbered.empty_table()
            )
        except SqlError as error:
            raise codes.INVALID_EXPRESSION(
                f"{plan.label}: {error}", "Outside an aggregate, an expression can use only the keys and the window."
            ) from None
        narrowed = [
            field.with_type(pa.int64()) if kind[0].as_py() == "HUGEINT" and not output.wide else field
            for field, kind, output in zip(fields, kinds.columns, plan.outputs, strict=True)
        ]
        self._narrowed = {new.name for old, new in zip(fields, narrowed, strict=True) if old != new}
        self._aggregates = pa.schema(narrowed)
        self.schema = pa.schema([*self._leading.values(), *narrowed])

    def of(self, task: Task, summaries: pa.Table, values: tuple[pa.Table, Indices, Indices] | None = None) -> pa.Table:
        """A row for each summary. `values` are sorted rows, and the range of them that belongs to each summary."""
        if not summaries.num_rows:
            return self.schema.empty_table()
        try:
            computed = self._compute(task, summaries, values)
            aggregates = [self._narrow(*pair) for pair in zip(computed, self._aggregates, strict=True)]
        except (SqlError, OverflowError) as error:
            blame(self._plan.label, error)
        leading = [summaries[name].cast(field.type) for name, field in self._leading.items()]
        return pa.table([*leading, *aggregates], schema=self.schema)

    def view(self, is_summary: str) -> str:
        """The same as one query over a table `state`, for the summaries that meet a condition."""
        conditions = [f"s.{key.column} IS NOT DISTINCT FROM v.{key.column}" for key in self._plan.keys]
        conditions.append(f"v.{SLOT} > {BAND // 2}")
        if self._bounds is not None:
            conditions.append(f"v.{SLOT} - {BAND} >= s.{START} AND v.{SLOT} - {BAND} < s.{END}")
        values = f", vals AS (SELECT s.{GROUP}, v.* FROM summaries s JOIN state v ON {' AND '.join(conditions)})"
        listed = [quote(field.name) for field in self._leading.values()] + [
            f"({output.sql}){'::BIGINT' if output.name in self._narrowed else ''} AS {quote(output.name)}"
            for output in self._plan.outputs
        ]
        order = ", ".join(self._leading)
        summaries = (
            f"SELECT *, row_number() OVER ({order and f'ORDER BY {order}'}) AS {GROUP} FROM state WHERE {is_summary}"
        )
        return f"WITH summaries AS ({summaries}){values if self._plan.reads_values else ''} {self._query(listed)}"

    def _compute(
        self, task: Task, summaries: pa.Table, values: tuple[pa.Table, Indices, Indices] | None
    ) -> Sequence[pa.ChunkedArray]:
        if all(output.partial for output in self._plan.outputs):
            return [summaries[output.partial] for output in self._plan.outputs]
        summaries = summaries.append_column(GROUP, [np.arange(summaries.num_rows)])
        if values is None:
            return query(self._sql, task.batch.time_ms, summaries=summaries).columns
        # Sliding windows share values, so all groups together may have far more than the state does.
        rows, starts, ends = values
        edges = np.flatnonzero(np.diff(np.cumsum(ends - starts) // _VALUES_PER_QUERY)) + 1
        parts = []
        for first, last in itertools.pairwise([0, *edges, len(starts)]):
            groups, positions = expand(starts[first:last], ends[first:last])
            taken = rows.take(positions).append_column(GROUP, [groups + first])
            parts.append(query(self._sql, task.batch.time_ms, summaries=summaries[first:last], vals=taken))
        return pa.concat_tables(parts).columns

    def _narrow(self, column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
        try:
            return column.cast(field.type)
        except pa.ArrowInvalid:
            raise OverflowError(
                f"{field.name} has outgrown bigint; cast it, as in sum(x)::hugeint, and the saved state carries on"
            ) from None

    def _query(self, listed: Sequence[str]) -> str:
        plan, source = self._plan, "summaries"
        # DuckDB cannot hand Arrow a list of the null type.
        casts = {name: "::INTEGER" if pa.types.is_null(plan.input.field(name).type) else "" for name in plan.kept}
        kept = "".join(f", {saved}{casts[name]} AS {quote(name)}" for name, saved in plan.kept.items())
        rows = f"(SELECT {GROUP}, {HIGH}, {LOW}{kept} FROM vals WHERE {KEPT})"
        for calls, table in ((plan.over_members, "vals"), (plan.over_rows, rows)):
            if calls:
                computed = ", ".join(f"{sql} AS {name}_raw" for name, sql in calls.items())
                source += f" LEFT JOIN (SELECT {GROUP}, {computed} FROM {table} GROUP BY {GROUP}) USING ({GROUP})"
        known = [GROUP, *(key.column for key in plan.keys), *(f"{sql} AS {name}" for name, sql in plan.finals.items())]
        for name, field in self._leading.items():
            is_time = name in (START, END) and pa.types.is_timestamp(field.type)
            maker = "" if not is_time else "make_timestamptz" if field.type.tz else "make_timestamp"
            known.append(f"{maker}({name}) AS {quote(field.name)}")
        order = f" ORDER BY {GROUP}" if plan.reads_values or "SELECT" in "".join(listed) else ""  # Joins reorder.
        return f"SELECT {', '.join(listed)} FROM (SELECT {', '.join(known)} FROM {source}){order}"
