"""Running aggregates: the partial results of the rows that have been dropped, merged with those of a row's frame."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from dstream.core.errors import blame
from dstream.core.hashing import Indices
from dstream.expr.calls import bare, rewrite
from dstream.expr.database import SqlError, query
from dstream.expr.pipeline import ROWS
from dstream.expr.syntax import Tree, is_aggregate
from dstream.expr.trees import expression, filled
from dstream.operators.aggregate.columns import GROUP, ROW
from dstream.operators.aggregate.merging import Merger
from dstream.operators.aggregate.plan import AggregateSpec
from dstream.operators.aggregate.rows import assign

_NAMING = ("function_name", "qualified_name", "arguments", "distinct")


class RunningTotals:
    """For named calls of aggregates whose frames begin with the partition. Those with no recipe are left out."""

    def __init__(self, schema: pa.Schema, calls: Mapping[str, Tree], label: str) -> None:
        items = {name: expression(_as_aggregate(call), name) for name, call in calls.items()}
        specs = {name: AggregateSpec(schema, [], [item], label, tallies=False) for name, item in items.items()}
        self.specs, self._label = {name: spec for name, spec in specs.items() if not spec.has_values}, label
        self._all = AggregateSpec(schema, [], [items[name] for name in self.specs], label, tallies=False)
        self.fields = [pa.field(name, self._all.saved[name][1]) for name in self._all.partials]
        """The columns of a summary."""
        self._places = {name: at for at, name in enumerate(self.specs)}

    def partials(self, name: str, call: Tree) -> dict[str, Tree]:
        """What `merged` needs for a call: each of its partials, over its frame."""
        return {
            f"{column} {self._places[name]}": _over(filled(partial.start), call)
            for column, partial in self.specs[name].partials.items()
        }

    def merged(self, name: str, found: pa.Table, summaries: pa.Table, owners: Indices) -> pa.ChunkedArray:
        """A call's values, from its `partials` and from the place in `summaries` of each row's own, or else -1."""
        spec, count = self.specs[name], len(owners)
        before = summaries.select(list(spec.partials))
        parts = pa.table({column: found[f"{column} {self._places[name]}"] for column in spec.partials})
        parts = parts.cast(before.schema)
        if before.num_rows:
            pairs = np.stack([np.where(owners < 0, -1, owners + count), np.arange(count)], axis=1).ravel()
            order = pairs[pairs >= 0]
            parts = Merger(spec).fold(pa.concat_tables([parts, before]), order, np.append(True, order[:-1] < count))
        [output] = spec.outputs
        if output.partial:
            return parts[output.partial]
        finals = ", ".join(f"{sql} AS {call}" for call, sql in spec.finals.items())
        return self._query(f"SELECT {output.sql} FROM (SELECT {finals} FROM {ROWS})", parts)[0]

    def summarise(
        self, old: pa.Table, old_groups: Indices, rows: pa.Table, groups: Indices
    ) -> dict[str, pa.ChunkedArray]:
        """The partials of each of the rows' `groups` in rising order, given the `old` summaries of some of those."""
        if not self.fields:
            return {}
        starts = ", ".join(f"{partial.start} AS {name}" for name, partial in self._all.partials.items())
        rows = assign(rows.select(self._all.input.names), {GROUP: groups, ROW: np.arange(len(groups))})
        new = self._query(f"SELECT {starts}, {GROUP} FROM {ROWS} GROUP BY {GROUP}", rows)
        schema = pa.schema(self.fields)
        both = pa.concat_tables([old.select(schema.names), new.select(schema.names).cast(schema)])
        numbers = np.concatenate([old_groups, new[GROUP].to_numpy()])
        order = np.argsort(numbers, kind="stable")
        merged = Merger(self._all).fold(both, order, np.diff(numbers[order], prepend=-1) > 0)
        return dict(zip(schema.names, merged.columns, strict=True))

    def _query(self, sql: str, rows: pa.Table) -> pa.Table:
        try:
            return query(sql, **{ROWS: rows})
        except SqlError as error:
            blame(self._label, error)


def _as_aggregate(call: Tree) -> Tree:
    plain = filled("count(x)")
    orders = {**plain["order_bys"], "orders": call["arg_orders"]}
    return {**plain, **{part: call[part] for part in _NAMING}, "filter": call["filter_expr"], "order_bys": orders}


def _over(tree: Tree, call: Tree) -> Tree:
    """An expression in which each aggregate has the window of `call`."""

    def replace(node: Tree) -> Tree | None:
        if not is_aggregate(node):
            return None
        own = {**{part: node[part] for part in _NAMING}, "filter_expr": node["filter"], "arg_orders": []}
        if orders := node["order_bys"]["orders"]:  # It is `first` or `last`, which take no FILTER beside an OVER.
            value, wanted = bare(node["arguments"][0]["expression"]), bare(node["filter"] or filled("true"))
            picked = filled(f"{node['function_name']}(CASE WHEN {wanted} THEN {value} END)")
            own |= {"arguments": picked["arguments"], "filter_expr": None, "arg_orders": orders}
            own |= {"ignore_nulls": True, "has_ignore_nulls": True}
        return {**call, **own}

    return rewrite(tree, replace)
