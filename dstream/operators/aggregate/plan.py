"""`groupBy(keys).agg(items)`, checked against the schema and taken apart into what must be saved.

Each call is answered in the first way that fits: by merging partials, from a set of its distinct values,
or from the input columns that it reads, which are then kept row by row.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from dstream.core import codes
from dstream.core.columns import TIME, visible
from dstream.core.hashing import hashable
from dstream.expr.calls import AggregateCall, alike, bare, expand_macro, reference, respell, rewrite
from dstream.expr.database import SqlError, query, quote
from dstream.expr.pipeline import ROWS
from dstream.expr.schemas import format_schema, sql_type
from dstream.expr.syntax import Expression, Tree, is_aggregate, walk
from dstream.expr.udfs import Signature, signatures
from dstream.operators.aggregate.columns import HIGH, KEPT, LOW, ROW, saved_as
from dstream.operators.aggregate.partial_functions import Partial, Recipe, distinct_recipe, filter_clause, recipe_for
from dstream.operators.grouping import Key, require_scalar
from dstream.operators.projection import columns_read

_ORDERED = frozenset(["list", "array_agg", "string_agg", "group_concat", "listagg", "variant_group_object"])
_PICKING = ("first", "last", "any_value", "arbitrary", "arg_m", "argm", "min_by", "max_by")


@dataclass
class Members:
    """A DISTINCT set. Each member brings its own share of the `partials`."""

    value: str
    kind: pa.DataType
    condition: str | None
    partials: dict[str, Partial] = field(default_factory=dict)

    @property
    def meaning(self) -> str:
        """What it holds."""
        return f"DISTINCT {self.value}{filter_clause(self.condition)}"

    @property
    def column(self) -> str:
        """Its column in the state: a struct of the member, so that a null member differs from a row of another kind."""
        return saved_as(self.meaning)


@dataclass(frozen=True)
class Output:
    """One result column, as `sql` over the keys and the calls. It may be nothing more than a `partial`'s column."""

    name: str
    sql: str
    partial: str | None
    wide: bool


@dataclass(frozen=True)
class Copies:
    """For grouping sets, each row comes once for each value of `column`. Its own columns are the `originals`."""

    column: str
    first: int
    originals: tuple[str, ...]

    def once(self, rows: pa.Table) -> pa.Table:
        """The rows as they were."""
        return rows.filter(pc.equal(rows[self.column], self.first)).select(self.originals)


class AggregateSpec:
    """With `tallies`, a DISTINCT count or sum is kept up to date as new members come, so that none is read again."""

    def __init__(
        self, schema: pa.Schema, keys: Sequence[Key], items: Sequence[Expression], label: str, *, tallies: bool
    ) -> None:
        self.input, self.keys, self.label, self._tallies = schema, list(keys), label, tallies
        self.timed = TIME in schema.names
        self.partials: dict[str, Partial] = {}
        self.sets: dict[str, Members] = {}
        self.kept: dict[str, str] = {}
        """For each input column that is kept, its column in the state."""
        self.reads: set[str] = set()
        """The input columns that the calls read."""
        self.finals: dict[str, str] = {}
        """The SQL of each call over one summary, and over the two kinds of result that follow."""
        self.over_members: dict[str, str] = {}
        self.over_rows: dict[str, str] = {}
        self.saved: dict[str, tuple[str, pa.DataType]] = {}
        """For each column of the state, the first call that needs it, and its type."""
        self._direct: dict[str, str] = {}
        self.varies = False
        """Whether a result could change while its group does not."""
        self.outputs = [self._output(item) for item in items]

    @property
    def has_values(self) -> bool:
        """Whether the state has values beside its summaries."""
        return bool(self.sets or self.over_rows)

    @property
    def reads_values(self) -> bool:
        """Whether a result needs its group's values."""
        return bool(self.over_members or self.over_rows)

    @property
    def is_tallied(self) -> bool:
        """Whether a new member of a set adds to its group's summary."""
        return any(members.partials for members in self.sets.values())

    def _output(self, item: Expression) -> Output:
        require_scalar(item, self.label)
        tree = rewrite(respell(item.tree, visible(self.input).names), self._replace)
        self.varies |= Expression("", tree).varies
        wide = any(node.get("type_name", "").lower() in ("hugeint", "int128") for node in walk(item.tree))
        name = item.alias or item.column or bare(item.tree)
        return Output(name, bare(tree), self._direct.get(Expression("", tree).column or ""), wide)

    def _replace(self, node: Tree) -> Tree | None:
        if not is_aggregate(node):
            keys = (key for key in self.keys if node["class"] != "CONSTANT" and alike(node, key.expression.tree))
            return next((reference(key.column) for key in keys), None)
        call = AggregateCall.of(node)
        name = f"{saved_as(call.text)}_call"
        if name not in self.finals:
            self._probe(call, [f"typeof({call.text})"])
            if (expansion := expand_macro(node)) is not None:
                return rewrite({"body": expansion}, self._replace)["body"]
            self.reads |= call.expression.mentions(visible(self.input).names)
            self.finals[name] = self._answer(call, name)
        return reference(name)

    def _answer(self, call: AggregateCall, name: str) -> str:
        parts = [*call.arguments, *(value for value, _ in call.orders)]
        probes = [f"{call.text} IS NULL", f"typeof({call.text})", *(f"typeof(first({part}))" for part in parts)]
        probes += [f"first({part})" for part in parts]
        found = self._probe(call, probes)
        is_null, result, *kinds = (column[0].as_py() for column in found.columns[: 2 + len(parts)])
        types, saved_types = dict(zip(parts, kinds, strict=True)), found.schema.types[2 + len(parts) :]
        # A type that Arrow lacks, such as an enum, would compare differently once saved.
        savable = call.is_plain and all(
            kind in (sql_type(saved), "HUGEINT") for kind, saved in zip(kinds, saved_types, strict=True)
        )
        counts = call.function == "count" and not call.distinct
        if (savable or counts) and (recipe := recipe_for(call, types, self.timed)):
            return self._merged(call, name, recipe, result, self.partials)
        if savable and _needs_only_a_set(call) and hashable(saved_types[0]):
            members = Members(call.arguments[0], saved_types[0], call.condition)
            members = self.sets.setdefault(members.column, members)
            self.saved.setdefault(members.column, (call.text, pa.struct([("v", members.kind)])))
            if self._tallies and (recipe := distinct_recipe(call, types)):
                return self._merged(call, name, recipe, result, members.partials)
            self.over_members[name] = _over_members(call, members, kinds[0])
        else:
            self.over_rows[name] = self._over_rows(call)
        return f"{name}_raw" if is_null else f"coalesce({name}_raw, 0)"

    def _merged(self, call: AggregateCall, name: str, recipe: Recipe, result: str, partials: dict[str, Partial]) -> str:
        kinds = self._probe(call, [partial.start for partial in recipe.partials]).schema.types
        for partial, kind in zip(recipe.partials, kinds, strict=True):
            partials[partial.column] = partial
            self.saved.setdefault(partial.column, (call.text, kind))
        if recipe.final in partials:
            self._direct[name] = recipe.final
        return f"({recipe.final})::{result}"

    def _over_rows(self, call: AggregateCall) -> str:
        if call.expression.varies:
            raise codes.NONDETERMINISTIC_EXPRESSION(
                f"{self.label} recomputes {call.text} from saved rows, so its value would change as time passes.",
                "Make its argument a column first, with withColumn().",
            )
        self.saved.setdefault(KEPT, (call.text, pa.bool_()))
        time = [TIME] if self.timed else []
        for name in [*sorted(call.expression.mentions(visible(self.input).names)), *time]:
            self.kept[name] = saved_as(f"kept {name}")
            self.saved.setdefault(self.kept[name], (call.text, self.input.field(name).type))
        return call.ordered_by([*time, HIGH, LOW]) if _minds_order(call) and not call.distinct else call.text

    def _probe(self, call: AggregateCall, aggregates: Sequence[str]) -> pa.Table:
        """The values over no rows of aggregates that read only what `call` does, however wide the input."""
        read = columns_read([call.expression], self.input.names) | {TIME}
        try:
            return _over_no_rows(
                pa.schema(f for f in self.input if f.name in read), tuple(aggregates), signatures(*aggregates)
            )
        except SqlError as error:
            raise codes.INVALID_EXPRESSION(
                f"{self.label}: {error}", f"The columns are: {format_schema(visible(self.input))}"
            ) from None


@functools.lru_cache(maxsize=1024)
def _over_no_rows(schema: pa.Schema, aggregates: tuple[str, ...], functions: tuple[Signature, ...]) -> pa.Table:
    listed = ", ".join(f"{sql} AS _ds_{at}" for at, sql in enumerate(aggregates))
    return query(f"SELECT {listed} FROM {ROWS}", **{ROWS: schema.append(pa.field(ROW, pa.int64())).empty_table()})


def _needs_only_a_set(call: AggregateCall) -> bool:
    """Whether the call's value follows from the distinct values of its first argument."""
    constants = all(item["expression"]["class"] == "CONSTANT" for item in call.expression.tree["arguments"][1:])
    by_itself = call.distinct and all(value == call.arguments[0] for value, _ in call.orders)
    return constants and (by_itself or call.function == "approx_count_distinct")


def _minds_order(call: AggregateCall) -> bool:
    return call.function in _ORDERED or call.function.startswith(_PICKING)


def _over_members(call: AggregateCall, members: Members, kind: str) -> str:
    """Members are in no order of their own, so one that matters is by value."""
    value = f"{members.column}.v::{kind}"
    directions = [direction for _, direction in call.orders]
    if not directions and _minds_order(call):
        directions = ["ASC"]
    order = f" ORDER BY {value} {directions[0]}" if directions else ""
    arguments = ", ".join([value, *call.arguments[1:]])
    return f"{quote(call.function)}(DISTINCT {arguments}{order}){filter_clause(f'{members.column} IS NOT NULL')}"
