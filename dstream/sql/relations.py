"""A query's rows at one point: a stream or a table, and what each of the query's names stands for in it.

The stream's own columns are named after what they hold, such as `lower(name)`, and never after an alias. Saved state
is known by those names, so it outlives any change of aliases, and is refused once a name would mean something else.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from dstream.core.columns import PREFIX
from dstream.core.errors import JobError
from dstream.expr.calls import bare, reference, rewrite
from dstream.expr.database import quote
from dstream.expr.pipeline import ROWS
from dstream.expr.queries import column_types
from dstream.expr.schemas import check_names, sql_type
from dstream.expr.syntax import Expression, Tree
from dstream.expr.trees import cast, column_of, columns_in, conjunction, expression, varies
from dstream.expr.udfs import Signature, signatures
from dstream.graph.graph import digest
from dstream.operators.aggregate.results import WINDOW_END, WINDOW_START
from dstream.operators.timing import Timing
from dstream.operators.windows import Window
from dstream.planner import nodes
from dstream.planner.nodes import Lookup, PlanNode, Values
from dstream.planner.times import timing_of
from dstream.planner.validate import checked
from dstream.sql.errors import unsupported
from dstream.sql.tables import run

UNMADE = {f"{PREFIX}{bound}": bound for bound in (WINDOW_START, WINDOW_END)}
"""Stand-ins for the bounds of a pending window, which no row has until the rows are grouped."""

_STAND_INS = {"HUGEINT": "DECIMAL(38,0)", "UUID": "VARCHAR", "JSON": "VARCHAR"}
_LONGEST_NAME = 48


@dataclass(frozen=True)
class Column:
    """`value` is an expression of the stream's columns. One that is not `starred` is found only by `table.name`."""

    table: str
    name: str
    value: Tree
    starred: bool = True


@dataclass(frozen=True)
class PendingWindow:
    """A `hop` or a `session` that waits for its GROUP BY. `kind` is the type of its bounds, and `keys` a session's."""

    function: str
    window: Window
    kind: str
    keys: tuple[Tree, ...] | None = None

    def misuse(self, cause: str) -> JobError:
        """The error for a query that does anything else with it."""
        return unsupported(
            f"{self.function}()",
            cause,
            "Filter and join in a CTE before it, or after the grouping. "
            "The SELECT that has it in FROM must GROUP BY window_start.",
        )


@dataclass(frozen=True)
class Relation:
    """`casts` has the SQL type of each of the stream's columns whose Arrow type stands in for it.

    `order` is what the rows are shown in order of: each a value, and its entry in ORDER BY.
    """

    rows: PlanNode
    columns: Sequence[Column] = ()
    casts: Mapping[str, str] = field(default_factory=dict)
    pending: PendingWindow | None = None
    order: Sequence[tuple[Tree, Tree]] = ()

    @classmethod
    def of(cls, rows: PlanNode, kinds: Sequence[str] = ()) -> Self:
        """All of the columns, under their own names. `kinds` are their SQL types, if those may differ."""
        check_names(rows.schema.names)
        columns = [Column("", name, reference(name)) for name in rows.schema.names]
        return cls(rows, columns, casts_for(rows.schema, dict(zip(rows.schema.names, kinds, strict=False))))

    @functools.cached_property
    def names(self) -> list[str]:
        """The stream's own columns."""
        return self.rows.schema.names

    @property
    def is_stream(self) -> bool:
        """Whether the rows are a stream's, and not a table's."""
        return not isinstance(self.rows, Values | Lookup)

    @property
    def updates(self) -> bool:
        """Whether the stream retracts rows."""
        return self.stream.properties.updates

    @property
    def stream(self) -> PlanNode:
        """The rows, which must be a stream's."""
        if isinstance(self.rows, Values | Lookup):
            raise unsupported(
                "a query of an ssc.table()",
                "a table that is loaded again can only be joined, as it is, with a stream",
                "Name it in the JOIN itself, or do the work in its loader.",
            )
        return self.rows

    def but(self, **changes: Any) -> Self:
        """A copy with changes."""
        return dataclasses.replace(self, **changes)

    def then(self, node: PlanNode, **changes: Any) -> Self:
        """A copy with the rows of this node."""
        return self.but(rows=checked(node), **changes)

    def typed(self, tree: Tree) -> Tree:
        """An expression in which each column has its SQL type."""
        if self.pending and columns_in(tree) & set(UNMADE):
            raise self.pending.misuse("its bounds are used before they are grouped by")
        return rewrite(tree, lambda node: cast(node, kind) if (kind := self.casts.get(column_of(node) or "")) else None)

    def item(self, tree: Tree, alias: str = "") -> Expression:
        """That as a plan's node takes it."""
        return expression(self.typed(tree), alias)

    def kinds(self, *trees: Tree) -> list[str]:
        """The SQL type of each expression."""
        schema, kinds = self.rows.schema, []
        plain = [column_of(tree) in schema.names for tree in trees]
        if computed := tuple(self.item(tree).text for tree, is_plain in zip(trees, plain, strict=True) if not is_plain):
            kinds = list(_kinds(schema, computed, signatures(*computed)))
        if len(kinds) != len(computed):
            raise unsupported("unnest() of a struct", "it gives several columns", "Write name.* or name.field instead.")
        names = [str(column_of(tree)) if is_plain else "" for tree, is_plain in zip(trees, plain, strict=True)]
        return [self.casts.get(name) or sql_type(schema.field(name).type) if name else kinds.pop(0) for name in names]

    def timing(self, tree: Tree) -> Timing | None:
        """How an expression follows event time, if it is known to."""
        return timing_of(tree, self.rows.properties.all_timings, self.rows.schema)

    def where(self, conditions: list[Tree]) -> Self:
        """The rows that meet all of the conditions."""
        if not conditions:
            return self
        test = conjunction(conditions)
        is_boolean = test["class"] in ("COMPARISON", "CONJUNCTION") or self.kinds(test) == ["BOOLEAN"]
        condition = self.item(test if is_boolean else cast(test, "BOOLEAN"))
        if isinstance(self.rows, Values):
            return self.but(rows=Values(run(f"SELECT * FROM {ROWS} WHERE {condition.text}", {ROWS: self.rows.rows})))
        return self.then(nodes.Filter(self.stream, condition, f"where({condition.text})"))

    def storing(self, trees: Sequence[Tree], keep: Collection[str] | None = None) -> tuple[Self, list[Tree]]:
        """Make each expression a column, and drop the others unless they are to `keep`, as all are by default.

        With `keep`, the columns come in order of name, so that the order of a select list does not show in saved state.
        """
        items = {name: reference(name) for name in self.names if keep is None or name in keep}
        known: dict[str, str] = {}
        stored = []
        for tree in trees:
            if (name := column_of(tree)) not in self.names and (
                (name := known.get(bare(tree))) is None or varies(tree)
            ):
                name = known[bare(tree)] = fresh(name_for(tree), [*self.names, *items])
            items[name] = tree
            stored.append(reference(name))
        result = self.projected(items if keep is None else dict(sorted(items.items()))) if items else self
        return result.but(columns=[column for column in self.columns if result.has(column.value)]), stored

    def projected(self, items: Mapping[str, Tree]) -> Self:
        """A stream of exactly these columns."""
        if list(items) == self.names and all(column_of(tree) == name for name, tree in items.items()):
            return self
        kinds = dict(zip(items, self.kinds(*items.values()), strict=True))
        listed = [self._selected(tree, name) for name, tree in items.items()]
        text, rows = ", ".join(item.text for item in listed), self.rows
        if isinstance(rows, Values):
            rows = Values(run(f"SELECT {text} FROM {ROWS}", {ROWS: rows.rows}))
        else:
            rows = checked(nodes.Project(self.stream, listed, f"select({text})", finds_times=True))
        return self.but(rows=rows, casts=casts_for(rows.schema, kinds))

    def _selected(self, tree: Tree, name: str) -> Expression:
        if (plain := column_of(tree)) not in self.names:
            return self.item(tree, name)
        alias = "" if plain == name else name
        return Expression(f"{quote(plain)}{alias and f' AS {quote(alias)}'}", {**tree, "alias": alias})

    def has(self, tree: Tree) -> bool:
        """Whether the stream has all that an expression reads."""
        return all(name in self.names or name.startswith(PREFIX) for name in columns_in(tree))

    def aliased(self, table: str, names: Sequence[str] = ()) -> Self:
        """The relation as an item of FROM, with other `names` for its first columns."""
        given = [*names, *(column.name for column in self.columns[len(names) :])]
        pairs = zip(told_apart(given), self.columns, strict=True)
        return self.but(columns=[Column(table, name, column.value) for name, column in pairs])


def name_for(tree: Tree) -> str:
    """The name of the column that holds an expression. Names ignore letter case, and expressions do not."""
    if name := column_of(tree):
        return name
    text = bare(tree).replace('"', "")
    shown = text.replace(PREFIX, "")[:_LONGEST_NAME]
    return text if shown == text and (text.islower() or "'" not in text) else f"{shown} {digest(text)[:6]}"


def fresh(name: str, taken: Iterable[str]) -> str:
    """`name`, or else the first of `name_1`, `name_2` and so on that is not taken."""
    lower = set(map(str.lower, taken))
    choices = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
    return next(choice for choice in choices if choice.lower() not in lower)


def told_apart(names: Iterable[str]) -> list[str]:
    """Names as DuckDB gives them to the columns of a subquery."""
    found: list[str] = []
    for name in names:
        found.append(fresh(name, found))
    return found


def casts_for(schema: pa.Schema, kinds: Mapping[str, str]) -> dict[str, str]:
    """Those SQL types that the schema does not say. One that a cast would not bring back is refused."""
    casts = {name: kind for name, kind in kinds.items() if kind != sql_type(schema.field(name).type)}
    for name, kind in casts.items():
        if _stood_in(kind) != _stood_in(sql_type(schema.field(name).type)):
            raise unsupported(name, f"a stream cannot hold the type {kind.lower()}", "Cast it, for example to varchar.")
    return casts


def _stood_in(kind: str) -> str:
    return re.sub(r"\w+", lambda word: _STAND_INS.get(word[0], word[0]), kind)


@functools.lru_cache(maxsize=1024)
def _kinds(schema: pa.Schema, items: tuple[str, ...], functions: tuple[Signature, ...]) -> tuple[str, ...]:
    return tuple(kind for _, kind in column_types(f"SELECT {', '.join(items)} FROM {ROWS}", **{ROWS: schema}))
