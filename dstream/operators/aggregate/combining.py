"""Partial aggregation on the map side: from a partition of input to summaries and values."""

from typing import Any, NamedTuple

import pyarrow as pa

from dstream.core.columns import TIME
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.database import quote
from dstream.expr.pipeline import ROWS, then
from dstream.expr.schemas import sql_type
from dstream.operators.aggregate.columns import DIGEST, END, HIGH, KEPT, LOW, PANE, ROW, START
from dstream.operators.aggregate.plan import AggregateSpec, Members
from dstream.operators.grouping import digest_sql, digest_words

_FEW_ROWS, _FEW_TEXTS = 1 << 14, 1 << 11
"""Up to about these many rows, by their kind of key, hashing and sorting each costs less than a query."""


class Combiner:
    """With `paned`, input has a `PANE` that splits each key's rows. With `spans`, each row that comes out has the
    least event time behind it as `START`, and a summary has the greatest as `END`."""

    def __init__(self, plan: AggregateSpec, *, paned: bool, spans: bool = False) -> None:
        self._label, self._has_values = plan.label, plan.has_values
        self._by = [*(key.column for key in plan.keys), *([PANE] if paned else [])]
        self._carried = [*(key.sql for key in plan.keys), *map(quote, sorted(plan.reads)), *([TIME] * plan.timed)]
        self._first = [f"min({TIME}) AS {START}"] if spans else []
        starts = [f"{partial.start} AS {column}" for column, partial in plan.partials.items()]
        numbered = f"(SELECT *, row_number() OVER () AS {ROW} FROM {ROWS})" if ROW in "".join(starts) else ROWS
        listed = [*self._by, *self._first, *([f"max({TIME}) AS {END}"] if spans else []), *starts]
        self._summaries = f"SELECT {', '.join(listed or ['count(*)'])} FROM {numbered} GROUP BY ({', '.join(self._by)})"
        self._sets = [self._members_sql(members) for members in plan.sets.values()]
        self._kept = plan.kept if plan.over_rows else None
        self._singly = None if spans else _Singly.of(plan, paned)

    def summarise(self, task: Task, data: Any, *, even_empty: bool = False) -> tuple[pa.Table, list[pa.Table]]:
        """`combine` for input that is not yet `keyed`. A key may have several summaries."""
        if self._singly and isinstance(data, pa.Table) and data.num_rows <= self._singly.most_rows:
            return self._singly.summaries(data), []
        panes = [PANE] if PANE in self._by else []
        return self.combine(task, self.keyed(task, data, *panes), even_empty=even_empty)

    def keyed(self, task: Task, data: Any, *more: str) -> Any:
        """Input cut down to the keys, what the calls read, and `more` hidden columns."""
        return then(data, task, self._label, f"SELECT {', '.join([*self._carried, *more]) or 'true'} FROM {ROWS}")

    def combine(self, task: Task, keyed: Any, *, even_empty: bool = False) -> tuple[pa.Table, list[pa.Table]]:
        """The summaries, and tables of values. With `even_empty`, a total has a summary though it has no rows."""
        if self._has_values:
            keyed = materialize(keyed)
        having = "" if self._by or even_empty else " HAVING count(*) > 0"
        summaries = materialize(then(keyed, task, self._label, self._summaries + having))
        values = []
        for sql in self._sets:
            members = materialize(then(keyed, task, self._label, sql))
            high, low = digest_words(members[DIGEST])
            values.append(members.append_column(HIGH, pa.array(high)).append_column(LOW, pa.array(low)))
        if self._kept is not None:
            columns = {name: keyed[name] for name in self._by} | {new: keyed[old] for old, new in self._kept.items()}
            start = {START: keyed[TIME]} if self._first else {}
            values.append(pa.table({**columns, **start, KEPT: pa.repeat(True, keyed.num_rows)}))
        return summaries, values

    def _members_sql(self, members: Members) -> str:
        value = f"({members.value})::{sql_type(members.kind)}"
        listed = [
            *self._by,
            *self._first,
            f"struct_pack(v := {value}) AS {members.column}",
            f"{digest_sql(members.column, [(value, members.kind)])} AS {DIGEST}",
            *(f"{partial.start} AS {column}" for column, partial in members.partials.items()),
        ]
        by = ", ".join([*self._by, value])
        return f"SELECT {', '.join(listed)} FROM {ROWS} WHERE {members.condition or 'true'} GROUP BY {by}"


class _Singly(NamedTuple):
    """Counts and sums of plain columns by plain keys, for which each row of a small batch serves as a summary."""

    keys: dict[str, str]
    partials: dict[str, tuple[str, str, pa.DataType]]
    most_rows: int

    @classmethod
    def of(cls, plan: AggregateSpec, paned: bool) -> "_Singly | None":
        types = {field.name: field.type for field in plan.input}
        keys, partials = {PANE: PANE} if paned else {}, {}
        for key in plan.keys:
            name = key.expression.column or ""
            if types.get(name) != key.field.type or pa.types.is_floating(key.field.type):  # SQL would respell it.
                return None
            keys[key.column] = name
        for column, partial in plan.partials.items():
            function, name = partial.simply or ("", "")
            is_summable = name in types and (pa.types.is_integer(types[name]) or pa.types.is_float64(types[name]))
            if not ((function == "sum" and is_summable) or (function == "count" and (name == "*") != (name in types))):
                return None
            partials[column] = function, name, plan.saved[column][1]
        is_fixed = all(pa.types.is_primitive(key.field.type) for key in plan.keys)
        return cls(keys, partials, _FEW_ROWS if is_fixed else _FEW_TEXTS) if keys and not plan.has_values else None

    def summaries(self, rows: pa.Table) -> pa.Table:
        columns = {column: rows[name] for column, name in self.keys.items()}
        for column, (function, name, kind) in self.partials.items():
            values = rows[name] if function == "sum" else rows[name].is_valid() if name != "*" else None
            columns[column] = pa.repeat(1, rows.num_rows) if values is None else values.cast(kind)
        return pa.table(columns)
