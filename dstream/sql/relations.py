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
from dstream.expr.calls import bare, reference, rewrite
from dstream.expr.database import quote
from dstream.expr.pipeline import ROWS
from dstream.expr.queries import column_types
from dstream.expr.schemas import check_names, sql_type
from dstream.expr.syntax import Tree
from dstream.expr.trees import cast, column_of, columns_in, conjunction, varies
from dstream.graph.graph import digest
from dstream.operators.aggregate.results import WINDOW_END, WINDOW_START
from dstream.operators.timing import Timing
from dstream.operators.windows import Window
from dstream.sql.errors import UnsupportedQuery, unsupported
from dstream.sql.flow import Flow, Lookup
from dstream.sql.tables import StaticTable
from dstream.sql.times import timing_of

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

    def misuse(self, cause: str) -> UnsupportedQuery:
        """The error for a query that does anything else with it."""
        return unsupported(
            f"{self.function}()",
            cause,
            "GROUP BY window_start in the SELECT that has it in FROM. Filter and join in a CTE before, or after.",
        )


@dataclass(frozen=True)
class Relation:
    """`casts` has the SQL type of each of the stream's columns whose Arrow type stands in for it."""

    rows: Flow | StaticTable | Lookup
    columns: Sequence[Column] = ()
    timings: Mapping[str, Timing] = field(default_factory=dict)
    casts: Mapping[str, str] = field(default_factory=dict)
    pending: PendingWindow | None = None

    @classmethod
    def of(cls, rows: Flow | StaticTable | Lookup, kinds: Sequence[str] = ()) -> Self:
        """All of the columns, under their own names. `kinds` are their SQL types, if those may differ."""
        check_names(rows.schema.names)
        columns = [Column("", name, reference(name)) for name in rows.schema.names]
        timings = {} if isinstance(rows, StaticTable | Lookup) else rows.timings
        return cls(rows, columns, timings, casts_for(rows.schema, dict(zip(rows.schema.names, kinds, strict=False))))

    @functools.cached_property
    def names(self) -> list[str]:
        """The stream's own columns."""
        return self.rows.schema.names

    @property
    def is_stream(self) -> bool:
        """Whether the rows are a stream's, and not a table's."""
        return not isinstance(self.rows, StaticTable | Lookup)

    @property
    def flow(self) -> Flow:
        """The stream."""
        if isinstance(self.rows, StaticTable | Lookup):
            raise unsupported(
                "a query of an ssc.table()",
                "a table that is loaded again can only be joined, as it is, with a stream",
                "Name it in the JOIN itself, or do the work in its loader.",
            )
        return self.rows

    def but(self, **changes: Any) -> Self:
        """A copy with changes."""
        return dataclasses.replace(self, **changes)

    def typed(self, tree: Tree) -> Tree:
        """An expression in which each column has its SQL type."""
        if self.pending and columns_in(tree) & set(UNMADE):
            raise self.pending.misuse("its bounds are used before they are grouped by")
        return rewrite(tree, lambda node: cast(node, kind) if (kind := self.casts.get(column_of(node) or "")) else None)

    def sql(self, tree: Tree) -> str:
        """That as text."""
        return bare(self.typed(tree))

    def kinds(self, *trees: Tree) -> list[str]:
        """The SQL type of each expression."""
        schema, kinds = self.rows.schema, []
        plain = [column_of(tree) in schema.names for tree in trees]
        if computed := tuple(self.sql(tree) for tree, is_plain in zip(trees, plain, strict=True) if not is_plain):
            kinds = list(_kinds(schema, computed))
        if len(kinds) != len(computed):
            raise unsupported("unnest() of a struct", "it gives several columns", "Write name.* or name.field instead.")
        names = [str(column_of(tree)) if is_plain else "" for tree, is_plain in zip(trees, plain, strict=True)]
        return [self.casts.get(name) or sql_type(schema.field(name).type) if name else kinds.pop(0) for name in names]

    def timing(self, tree: Tree) -> Timing | None:
        """How an expression follows event time, if it is known to."""
        return timing_of(tree, self.timings, self.rows.schema)

    def where(self, conditions: list[Tree]) -> Self:
        """The rows that meet all of the conditions."""
        if not conditions:
            return self
        test = conjunction(conditions)
        is_boolean = test["class"] in ("COMPARISON", "CONJUNCTION") or self.kinds(test) == ["BOOLEAN"]
        return self.but(rows=self._steps.where(self.sql(test if is_boolean else cast(test, "BOOLEAN"))))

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
        same = [column_of(tree) == name for name, tree in items.items()]
        if all(same) and list(items) == self.names:
            return self
        kinds = dict(zip(items, self.kinds(*items.values()), strict=True))
        texts = [
            quote(plain) if (plain := column_of(tree)) in self.names else self.sql(tree) for tree in items.values()
        ]
        listed = zip(texts, items, same, strict=True)
        rows = self._steps.select([text if is_same else f"{text} AS {quote(name)}" for text, name, is_same in listed])
        timings = {name: timing for name, tree in items.items() if (timing := self.timing(tree))}
        return self.but(rows=rows, timings=timings, casts=casts_for(rows.schema, kinds))

    def has(self, tree: Tree) -> bool:
        """Whether the stream has all that an expression reads."""
        return all(name in self.names or name.startswith(PREFIX) for name in columns_in(tree))

    def aliased(self, table: str, names: Sequence[str] = ()) -> Self:
        """The relation as an item of FROM, with other `names` for its first columns."""
        given = [*names, *(column.name for column in self.columns[len(names) :])]
        pairs = zip(told_apart(given), self.columns, strict=True)
        return self.but(columns=[Column(table, name, column.value) for name, column in pairs])

    @property
    def _steps(self) -> Flow | StaticTable:
        return self.rows if isinstance(self.rows, StaticTable) else self.flow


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
def _kinds(schema: pa.Schema, items: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(kind for _, kind in column_types(f"SELECT {', '.join(items)} FROM {ROWS}", **{ROWS: schema}))
