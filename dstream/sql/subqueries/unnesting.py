"""A subquery as the right side of a join, in which each outer row matches exactly the rows that it gives that row."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from dstream.core.columns import PREFIX
from dstream.core.hashing import hashable
from dstream.expr.calls import has, reference
from dstream.expr.database import quote
from dstream.expr.syntax import Tree, parse_query, select_node, unparse_query
from dstream.expr.trees import column_of, columns_in, conjuncts, filled, function_of, readings, renamed
from dstream.operators.grouping import digest_sql
from dstream.planner.nodes import Lookup, PlanNode, as_stream
from dstream.sql.binder import Names, expand, output_name
from dstream.sql.errors import unsupported
from dstream.sql.joins import key_type, tagged
from dstream.sql.relations import Column, Relation, fresh
from dstream.sql.subqueries import decorrelation
from dstream.sql.subqueries.decorrelation import KEY, Domain
from dstream.sql.subqueries.scopes import parameters_in
from dstream.sql.tables import StaticTables
from dstream.sql.validator import ValidatedQuery, parts_of

ZERO_IF_EMPTY = frozenset(["approx_count_distinct", "count", "count_star", "entropy", "regr_count"])
"""Every other aggregate of no rows is null."""


@dataclass(frozen=True)
class Unnested:
    """`on` and `columns` read the `left` side, which is the outer query's rows, and the `right` side, tagged.

    If it `is_total`, each outer row has one row, and `columns` give that row too where a left join finds no match.
    """

    left: Relation
    right: Relation
    on: Sequence[Tree]
    columns: Sequence[Column]
    is_total: bool = False

    @property
    def values(self) -> list[Tree]:
        """Those of the columns."""
        return [column.value for column in self.columns]

    @property
    def keys(self) -> list[str]:
        """The right side's own names for the columns that `on` reads."""
        read = columns_in(*self.on)
        return [name for tag, name in sorted(untags(self.right).items()) if tag in read]

    @property
    def is_keyed(self) -> bool:
        """Whether the right side is a stream that `on` reads only in equalities, and that can be grouped by those."""
        theirs = untags(self.right).keys()
        signs = [[sign for _, sign, _ in readings(test)] for test in self.on if columns_in(test) & theirs]
        can_group = all(hashable(self.right.rows.schema.field(name).type) for name in self.keys)
        return self.right.is_stream and can_group and all("=" in own for own in signs)

    def but(self, **changes: Any) -> Self:
        """A copy with changes."""
        return dataclasses.replace(self, **changes)


def tags(right: Relation) -> dict[str, str]:
    """What a join's conditions call each of the right side's columns."""
    columns = tagged(right.but(columns=[Column("", name, reference(name)) for name in right.names]))
    return {column.name: str(column_of(column.value)) for column in columns}


def untags(right: Relation) -> dict[str, str]:
    """The reverse."""
    return {tag: name for name, tag in tags(right).items()}


class Unnester:
    """`query` compiles a query, and `source` only the FROM and WHERE of one. `named` are what those may read too."""

    def __init__(
        self,
        validated: ValidatedQuery,
        inputs: Mapping[str, PlanNode],
        tables: StaticTables,
        query: Callable[[Tree], Relation],
        source: Callable[[Tree], Relation],
    ) -> None:
        self._validated, self._tables, self._query, self._source = validated, tables, query, source
        self._lookups = {name for name, given in inputs.items() if isinstance(given, Lookup)}
        self._updating: dict[str, Relation] = {}
        self.named: dict[str, Relation] = {}

    def rows(self, left: Relation, query: Tree, values: Mapping[str, Tree], *, uses_columns: bool = True) -> Unnested:
        """Any subquery, whose parameters have these `values` in the `left` rows."""
        if decorrelation.is_plain(query) and not parameters_in(query["from_table"]):
            if query["from_table"]["type"] != "JOIN" and self._reads_lookup(query["from_table"]):
                return self.as_written(left, query, values)
            rest, conditions = decorrelation.split_where(query)
            if values and not has({"": conditions}, "SUBQUERY"):
                items = query["select_list"] if uses_columns else []
                right = self._source({**rest, "select_list": [*items, *conditions]})
                return _plain(left, right, conditions, items, values)
        if not uses_columns and decorrelation.is_plain(query) and not has(query["where_clause"] or {}, "SUBQUERY"):
            query = {**query, "select_list": [filled("true")]}
        return self.keyed(left, query, values)

    def as_written(self, left: Relation, query: Tree, values: Mapping[str, Tree]) -> Unnested:
        """A plain subquery, all of whose WHERE is left to the join."""
        right = self._source(select_node(from_table=query["from_table"]))
        return _plain(left, right, conjuncts(query["where_clause"]), query["select_list"], values)

    def can_run_as_written(self, item: Tree) -> bool:
        """Whether a FROM needs nothing from WHERE or the outer query, as a comma between two streams would."""
        commas = (part for part in parts_of(item) if part.get("ref_type") == "CROSS")
        has_tables = all(self._tables.suffice(join["left"]) or self._tables.suffice(join["right"]) for join in commas)
        return has_tables and not parameters_in(item)

    def total(self, left: Relation, query: Tree, values: Mapping[str, Tree]) -> Unnested | None:
        """A subquery that only works out expressions of its aggregates, as a GROUP BY. Any other gives nothing."""
        if not decorrelation.is_total(query):
            return None
        aggregates, rest = decorrelation.split_total(query)
        if not decorrelation.is_one_row(rest):
            return None
        own = {name: value for name, value in values.items() if name in parameters_in(aggregates)}
        found, columns = self.keyed(left, aggregates, own, has_empty_groups=False), []
        for call, column in zip(aggregates["select_list"], found.columns, strict=True):
            is_count = function_of(call)[0] in ZERO_IF_EMPTY
            columns.append(Column("", call["alias"], filled("coalesce(x, 0)" if is_count else "x", x=column.value)))
        items = _items(found.right.but(columns=columns), rest["select_list"], values)
        return found.but(columns=items, is_total=True)

    def keyed(
        self, left: Relation, query: Tree, values: Mapping[str, Tree], *, has_empty_groups: bool = True
    ) -> Unnested:
        """A subquery as rows with keys, so that the outer rows which have one key have the same rows."""
        if not values:
            return _by_keys(left, self._shared(query, query), [])
        if not (has_empty_groups and decorrelation.is_total(query)) and (found := self._equated(left, query, values)):
            return found
        if self._reads_lookup(query):
            raise unsupported(
                "a correlated subquery of an ssc.table()",
                "its answer would be kept after the table is loaded again",
                "Use a JOIN with that table, or EXISTS with a plain SELECT ... FROM ... WHERE.",
            )
        left, key, rows = self.domain(left, values)
        groupable = [column.name for column in rows.columns[1:] if _is_plain_key(rows, column.value)]
        domain = Domain(self._name(rows), [*values], groupable)
        right = self._query(decorrelation.by_domain(query, domain, has_empty_groups=has_empty_groups))
        return _by_keys(left, right, [key])

    def domain(self, left: Relation, values: Mapping[str, Tree]) -> tuple[Relation, Tree, Relation]:
        """The rows with a digest of the values; that digest; and a row for each digest, with it and the values.

        Unlike the values themselves, their digest is never null, and can be a key whatever their types are.
        """
        left, stored = left.but(rows=as_stream(left.rows)).storing([*values.values()])
        fields = [left.rows.schema.field(column_of(value)) for value in stored]
        digest = filled(digest_sql("", [(quote(field.name), field.type) for field in fields]))
        key = reference(name := fresh("outer values", left.names))
        left = left.projected({**{old: reference(old) for old in left.names}, name: digest})
        names = [f"c{at}" for at in range(len(stored) + 1)]
        if left.updates:
            items = [n if hashable(field.type) else f"min({n})" for n, field in zip(names[1:], fields, strict=True)]
            sql = f"SELECT c0, {', '.join(items)} FROM t GROUP BY ALL"
        else:
            sql = "SELECT DISTINCT ON (c0) * FROM t"
        return left, key, self._select(sql, left, [key, *stored]).aliased("", [KEY, *values])

    def summary(self, found: Unnested, value: Tree, *calls: str) -> Unnested:
        """The right side by its keys, with these aggregates of `x`, the value; with none, its distinct values."""
        keys, right = found.keys, found.right.but(rows=as_stream(found.right.rows))
        names = [f"c{at}" for at in range(1, len(keys) + 1)]
        items = ", ".join([*names, *(call.replace("(x)", "(c0)") for call in calls or ["c0"])])
        sql = f"SELECT {items} FROM t GROUP BY ALL" if calls else f"SELECT DISTINCT {items} FROM t"
        result = self._select(sql, right, [renamed(value, untags(right)), *map(reference, keys)])
        columns, old = tagged(result), tags(right)
        new = {old[key]: str(column_of(column.value)) for key, column in zip(keys, columns, strict=False)}
        return found.but(right=result, on=[renamed(test, new) for test in found.on], columns=columns[len(keys) :])

    def _equated(self, left: Relation, query: Tree, values: Mapping[str, Tree]) -> Unnested | None:
        """With no domain, if each outer value equals at most one of the keys."""
        if (found := decorrelation.by_equalities(query)) is None:
            return None
        if self._tables.suffice(query) and decorrelation.modifier(query, "LIMIT"):  # DuckDB has no limit for each key.
            return None
        keyed, sought, tests = found
        names = _names([], values)
        sought = [*map(names.bind, sought)]
        if not all(key_type(kind, kind) for kind in left.kinds(*sought)):
            return None
        right = self._shared(query, keyed)
        theirs = right.kinds(*(column.value for column in right.columns if column.name.startswith(KEY)))
        for ours, own in zip(left.kinds(*sought), theirs, strict=True):
            if (common := key_type(ours, own)) != own and common in (None, "FLOAT", "DOUBLE"):
                return None
        result = _by_keys(left, right, sought)
        return result.but(on=[*result.on, *map(names.bind, tests)])

    def _shared(self, query: Tree, rewritten: Tree) -> Relation:
        """A subquery that updates has one plan, however often it is written, as in BETWEEN or through an alias."""
        rows = self._updating.get(text := unparse_query(query)) or self._query(rewritten)
        if rows.is_stream and rows.updates:
            self._updating[text] = rows
        return rows

    def _select(self, sql: str, rows: Relation, values: Sequence[Tree]) -> Relation:
        """A query of `t`, which has these values of the rows as `c0`, `c1` and so on."""
        table = rows.but(columns=[Column("", f"c{at}", value) for at, value in enumerate(values)])
        return self._query({**parse_query(sql, "sql"), "from_table": decorrelation.named_table(self._name(table))})

    def _name(self, rows: Relation) -> str:
        self.named[name := f"{PREFIX}rows{len(self.named)}"] = rows
        return name

    def _reads_lookup(self, tree: Tree) -> bool:
        return bool(self._validated.reads(tree) & self._lookups)


def _is_plain_key(rows: Relation, value: Tree) -> bool:
    """Whether a column can be grouped by, and would not make the groups wait for a window to close."""
    timing = rows.timing(value)
    return hashable(rows.rows.schema.field(column_of(value)).type) and not (timing and timing.closing)


def _by_keys(left: Relation, right: Relation, sought: Sequence[Tree]) -> Unnested:
    columns = tagged(right)
    keys = [column for column in columns if sought and column.name.startswith(KEY)]
    on = [filled("x = y", x=value, y=key.value) for value, key in zip(sought, keys, strict=True)]
    return Unnested(left, right, on, [column for column in columns if column not in keys])


def _plain(
    left: Relation, right: Relation, conditions: Sequence[Tree], items: Sequence[Tree], values: Mapping[str, Tree]
) -> Unnested:
    theirs = right.but(columns=tagged(right))
    return Unnested(left, right, [*map(_names(theirs.columns, values).bind, conditions)], _items(theirs, items, values))


def _items(rows: Relation, items: Sequence[Tree], values: Mapping[str, Tree]) -> list[Column]:
    """A select list, bound."""
    aliases: dict[str, Tree] = {}
    names, found = _names(rows.columns, values, aliases), []
    for item in items:
        if item["class"] == "STAR":
            found += expand(item, rows, names)
        else:
            found.append((output_name(item, names), value := names.bind(item)))
            aliases[item["alias"].lower()] = value
    return [Column("", name, value) for name, value in found]


def _names(columns: Sequence[Column], values: Mapping[str, Tree], aliases: Mapping[str, Tree] | None = None) -> Names:
    """For expressions that hold no subquery."""
    return Names([*columns, *(Column("", name, value) for name, value in values.items())], _no_subquery, aliases)


def _no_subquery(node: Tree, names: Names) -> Tree:
    raise unsupported("a subquery", "it is in a condition on an ssc.table()", "Test it after the join with that table.")
