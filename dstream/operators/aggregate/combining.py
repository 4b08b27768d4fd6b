"""From a partition of input to summaries and values: the map side of an aggregate."""

from typing import Any

import pyarrow as pa

from dstream.core.columns import TIME
from dstream.core.task import Task
from dstream.dataset.formats import settle
from dstream.kernel.database import quote
from dstream.kernel.pipeline import ROWS, then
from dstream.kernel.schemas import sql_type
from dstream.operators.aggregate.columns import DIGEST, END, HIGH, KEPT, LOW, PANE, ROW, START
from dstream.operators.aggregate.plan import Members, Plan
from dstream.operators.grouping import digest_sql, digest_words


class Combiner:
    """With `paned`, input has a `PANE` that splits each key's rows. With `spans`, each row that comes out has the
    least event time behind it as `START`, and a summary has the greatest as `END`."""

    def __init__(self, plan: Plan, *, paned: bool, spans: bool = False) -> None:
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

    def keyed(self, task: Task, data: Any, *more: str) -> Any:
        """Input cut down to the keys, what the calls read, and `more` hidden columns."""
        return then(data, task, self._label, f"SELECT {', '.join([*self._carried, *more]) or 'true'} FROM {ROWS}")

    def combine(self, task: Task, keyed: Any, *, even_empty: bool = False) -> tuple[pa.Table, list[pa.Table]]:
        """The summaries, and tables of values. With `even_empty`, a total has a summary though it has no rows."""
        if self._has_values:
            keyed = settle(keyed)
        having = "" if self._by or even_empty else " HAVING count(*) > 0"
        summaries = settle(then(keyed, task, self._label, self._summaries + having))
        values = []
        for sql in self._sets:
            members = settle(then(keyed, task, self._label, sql))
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
