"""The results of a large group of changing rows, kept up to date from its changes alone.

Sums are Python integers, in which a float counts as a multiple of the least one there is. So a retraction takes out
exactly what its row put in, and a result is rounded once, however many rows have come and gone. A minimum or a maximum
stands until its own row is retracted and no better one comes. For `count(DISTINCT x)`, a group has a member for each
value, which counts its rows.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dstream.core.hashing import Indices
from dstream.core.matching import Mask, column, group_rows
from dstream.expr.calls import AggregateCall, bare, has, reference, rewrite
from dstream.expr.database import describe, query
from dstream.expr.pipeline import ROWS
from dstream.expr.queries import column_types
from dstream.expr.schemas import sql_type
from dstream.expr.syntax import Expression, is_aggregate, walk
from dstream.operators.aggregate.columns import GROUP, HIGH, LOW, saved_as
from dstream.operators.aggregate.partial_functions import ALIASES
from dstream.operators.aggregate.rows import assign
from dstream.operators.grouping import digest_sql, digest_words
from dstream.operators.multiset import COUNT
from dstream.state.store import Store

SUMMARY, MEMBERS = -(2**62) - 1, 2**62
"""The `HIGH` of a summary, and the least of a member. That of a row's digest lies between them."""

_FLOAT_BITS = 1074 + 52
"""Every finite double, as `frexp` splits it, is a whole multiple of two to the minus this."""

_SPREADS = {"var_pop": 0, "var_samp": 1, "stddev_pop": 0, "stddev_samp": 1}
_BETTER = {"min": ("least", "<="), "max": ("greatest", ">=")}

Integers = NDArray[np.object_]


@dataclass(frozen=True)
class _Call:
    """`value` is SQL for its argument, which is null in the rows that it skips. `kind` is that value's type.

    The value of a `distinct` call is a digest.
    """

    function: str
    value: str
    kind: pa.DataType
    distinct: bool

    def partials(self, values: pa.ChunkedArray, weights: Indices, starts: Indices) -> list[Any]:
        """For each stretch of rows: how many have a value; then their sum, and what else the function needs."""
        weights = weights * values.is_valid().to_numpy()
        counts = [np.add.reduceat(weights, starts)]
        if self.function == "count":
            return counts
        if pa.types.is_floating(self.kind):
            floats = pc.fill_null(values.cast(pa.float64()), 0).to_numpy()
            counts += [np.add.reduceat(weights * odd, starts) for odd in (floats == np.inf, floats == -np.inf)]
            counts += [np.add.reduceat(weights * np.isnan(floats), starts)]
            fractions, exponents = np.frexp(np.where(np.isfinite(floats), floats, 0))
            least = int(exponents.min())  # Short integers are the faster to add, so the sums are scaled afterwards.
            numbers = np.ldexp(fractions, 53).astype(np.int64).astype(object) << (exponents - least).astype(object)
            shift = least - 53 + _FLOAT_BITS
        else:
            counts += [np.zeros(len(starts), np.int64)] * 3
            numbers, shift = _unscaled(values), 0
        terms = numbers * weights.astype(object)
        squares = [np.add.reduceat(terms * numbers, starts) << 2 * shift] if self.function in _SPREADS else []
        return [*counts, np.add.reduceat(terms, starts) << shift, *squares]

    def result(
        self, count: int, above: int = 0, below: int = 0, nans: int = 0, total: int = 0, squares: int = 0
    ) -> Any:
        """Its value as text, from the partials of one group."""
        if self.function == "count" or count <= _SPREADS.get(self.function, 0):
            return str(count) if self.function == "count" else None
        if above or below or nans:
            return "nan" if nans or (above and below) or self.function in _SPREADS else "inf" if above else "-inf"
        scale = getattr(self.kind, "scale", 0)
        if self.function == "sum" and not pa.types.is_floating(self.kind):
            return f"{total}e-{scale}"
        unit = 1 << _FLOAT_BITS if pa.types.is_floating(self.kind) else 10**scale
        if self.function not in _SPREADS:
            return repr(_divided(total, unit * (count if self.function == "avg" else 1)))
        variance = _divided(count * squares - total * total, count * (count - _SPREADS[self.function]) * unit * unit)
        return repr(math.sqrt(variance) if self.function.startswith("stddev") else variance)


class Advanced(NamedTuple):
    """The `fields` of summaries, their groups' `sizes`, which have lost a leader, and their changed `members`."""

    fields: pa.Table
    sizes: Indices
    is_lost: Mask
    members: list[pa.Table]


class Totals:
    """A summary has a group's `results`, under `fields`, and in the last of those its partials, as JSON.

    The names of the fields follow from what they hold, so a summary that other aggregates have left is never used.
    """

    def __init__(self, schema: pa.Schema, items: Sequence[Expression], calls: Sequence[_Call]) -> None:
        self._calls, listed = calls, ", ".join(item.sql for item in items)
        kinds = describe(f"SELECT {listed} FROM {ROWS}", **{ROWS: schema}).types
        self.results = [saved_as(f"{bare(item.tree)} {kind}") for item, kind in zip(items, kinds, strict=True)]
        self._partials = saved_as(" ".join(self.results))
        self.fields = pa.schema({**dict(zip(self.results, kinds, strict=True)), self._partials: pa.string()})
        values = ", ".join(f"{call.value} AS v{at}" for at, call in enumerate(calls))
        self._values = f"SELECT {values}, {GROUP}, {COUNT} FROM {ROWS}"
        finals, lost, self.leaders = {}, ["false"], []
        for at, (item, call, name) in enumerate(zip(items, calls, self.results, strict=True)):
            if call.function in _BETTER:
                best, sign = _BETTER[call.function]
                for side, test in (("came", ">"), ("went", "<")):
                    self.leaders.append(f"{call.function}(v{at}) FILTER ({COUNT} {test} 0) AS {side}{at}")
                finals[name] = f"{best}({name}, came{at})"
                lost.append(f"coalesce(went{at} {sign} {name} AND NOT coalesce(came{at} {sign} {name}, false), false)")
            else:
                [(_, kind)] = column_types(f"SELECT {bare(_call_in(item))} FROM {ROWS}", **{ROWS: schema})
                typed = rewrite(item.tree, lambda node: reference("raw") if is_aggregate(node) else None)
                finals[name] = f"list_transform([raw{at}::{kind}], lambda raw: {bare(typed)})[1]"
        self._finals = f"SELECT {', '.join(finals.values())}, {' OR '.join(lost)} FROM t"

    @classmethod
    def of(cls, schema: pa.Schema, items: Sequence[Expression]) -> "Totals | None":
        """Those of `items`, each a call or the cast of one, if all of them can be kept so."""
        calls = [call for item in items if (call := _incremental(schema, item))]
        return cls(schema, items, calls) if len(calls) == len(items) else None

    def are_in(self, summaries: pa.Table) -> Mask:
        """Which rows of state are summaries of these aggregates."""
        return summaries[self._partials].is_valid().to_numpy()

    def advanced(self, summaries: pa.Table, rows: pa.Table, store: Store | None) -> Advanced:
        """Take in `rows`. Each has the place of its summary as `GROUP`, and its weight as `COUNT`.

        Every summary has at least one. Their members are in the `store`, unless the summaries are new.
        """
        values = query(self._values, **{ROWS: rows})
        values = values.take(np.argsort(column(values, GROUP), kind="stable"))
        weights, starts = column(values, COUNT), np.flatnonzero(np.diff(column(values, GROUP), prepend=-1))
        summed = {at: call for at, call in enumerate(self._calls) if call.function not in _BETTER}
        parts = [[np.add.reduceat(weights, starts)]]
        members = []
        for at, call in summed.items():
            if call.distinct:
                own, gained = _members(summaries, values.filter(values[at].is_valid()), at, store)
                members.append(own)
                parts.append([np.bincount(column(own, GROUP), gained, len(starts)).astype(np.int64)])
            else:
                parts.append(call.partials(values[at], weights, starts))
        totals = np.array([part.astype(object) for own in parts for part in own]).T
        for place, saved in enumerate(summaries[self._partials].to_pylist()):
            totals[place] += json.loads(saved) if saved else 0
        known = {name: summaries[name] for name in self.results}
        edges = np.cumsum([len(own) for own in parts])
        for (at, call), first, end in zip(summed.items(), edges, edges[1:], strict=False):
            known[f"raw{at}"] = pa.array([call.result(*own) for own in totals[:, first:end].tolist()], pa.string())
        if self.leaders:
            leaders = query(f"SELECT {', '.join(self.leaders)} FROM t GROUP BY {GROUP} ORDER BY {GROUP}", t=values)
            known |= zip(leaders.column_names, leaders.columns, strict=True)
        *results, is_lost = query(self._finals, t=pa.table(known)).columns
        texts = pa.array(map(json.dumps, totals.tolist()), pa.string())
        fields = pa.table([*results, texts], self.fields.names).cast(self.fields)
        return Advanced(fields, totals[:, 0].astype(np.int64), is_lost.to_numpy(), members)


def _members(summaries: pa.Table, values: pa.Table, at: int, store: Store | None) -> tuple[pa.Table, Indices]:
    """The members for the digests in a column, with their new `COUNT`, and whether each has come (1) or gone (-1)."""
    high, low = digest_words(values[at])
    owners = summaries.take(column(values, GROUP))
    rows = assign(owners, {HIGH: MEMBERS + (high + 2**62 >> 2), LOW: low, GROUP: values[GROUP]})
    order, begins = group_rows(rows, [GROUP], (HIGH, LOW))
    rows, before = rows.take(order[begins]), np.zeros(np.count_nonzero(begins), np.int64)
    if store is not None:
        found, saved = store.get_each(rows)
        before[found] = column(saved, COUNT)
    after = before.copy()
    np.add.at(after, np.cumsum(begins) - 1, column(values, COUNT)[order])
    return assign(rows, {COUNT: after}), np.sign(after) - np.sign(before)


def _call_in(item: Expression) -> Any:
    return next(filter(is_aggregate, walk(item.tree)))


def _incremental(schema: pa.Schema, item: Expression) -> _Call | None:
    call = AggregateCall.of(_call_in(item))
    function = "count" if call.function == "count_star" else ALIASES.get(call.function, call.function)
    if (
        (call.distinct and function != "count")
        or len(call.arguments) > 1
        or has(item.tree, "COLLATE")
        or not call.is_plain
    ):
        return None
    value = call.arguments[0] if call.arguments else "1"
    if function == "count":
        [field] = describe(f"SELECT {value} FROM {ROWS}", **{ROWS: schema})
        seen = digest_sql(call.text, [(f"({value})", field.type)]) if call.distinct else "true"
        value = f"CASE WHEN ({value}) IS NOT NULL THEN {seen} END"
    value = f"CASE WHEN {call.condition} THEN {value} END" if call.condition else value
    sql = f"SELECT {value} FROM {ROWS}"
    [kind], [(_, declared)] = describe(sql, **{ROWS: schema}), column_types(sql, **{ROWS: schema})
    if function in _BETTER:  # A leader is compared as it was saved, so it must be saved as it was.
        fits = declared == sql_type(kind.type) and is_aggregate(item.tree)
    else:
        is_number = any(test(kind.type) for test in (pa.types.is_integer, pa.types.is_decimal, pa.types.is_floating))
        fits = function == "count" or (is_number and function in ("sum", "avg", *_SPREADS))
    return _Call(function, value, kind.type, call.distinct) if fits else None


def _unscaled(values: pa.ChunkedArray) -> Integers:
    """Integers, or decimals without their point. A null is anything."""
    array = values.cast(pa.decimal128(38, getattr(values.type, "scale", 0))).combine_chunks()
    low, high = np.frombuffer(array.buffers()[1], "<i8", 2 * len(array), 16 * array.offset).reshape(-1, 2).T
    return low.view(np.uint64).astype(object) + (high.astype(object) << 64)


def _divided(total: int, by: int) -> float:
    try:
        return total / by
    except OverflowError:
        return math.inf if total > 0 else -math.inf
