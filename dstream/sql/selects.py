"""One SELECT over a stream, clause by clause in SQL's order. Each clause rewrites the expressions of the later ones."""

from collections.abc import Callable, Sequence

from dstream.expr.calls import bare, has
from dstream.expr.syntax import Tree, is_aggregate, walk
from dstream.expr.trees import column_of, columns_in, conjuncts, filled, readings, whole_number
from dstream.planner.nodes import as_stream
from dstream.sql.binder import Names, expand, output_name
from dstream.sql.errors import refuse_clock, unsupported, within
from dstream.sql.grouping import distinct, substituted
from dstream.sql.grouping_sets import grouped_by_sets, with_own_columns
from dstream.sql.ranking import top, with_overs
from dstream.sql.relations import UNMADE, Column, Relation
from dstream.sql.sources import FromClause, Queries


class Select:
    """`outer` are conditions on the result's columns that a later WHERE will test."""

    def __init__(self, queries: Queries, node: Tree, outer: Sequence[Tree]) -> None:
        self._node, self._outer, self._subqueries = node, outer, queries.subqueries
        self._modifiers = {modifier["type"].removesuffix("_MODIFIER"): modifier for modifier in node["modifiers"]}
        self._distinct_on = self._modifiers.get("DISTINCT", {}).get("distinct_on_targets", [])
        self._source = FromClause(queries, node)
        self._rows = self._source.read()
        if len(node["group_sets"]) > 1:
            self._rows = with_own_columns(self._rows)
        self._aliases: dict[str, Tree] = {}
        self._names = Names(self._rows.columns, self._subqueries.bind, self._aliases)
        self._items: list[tuple[str, Tree]] = []
        for item in self._source.select["select_list"]:
            if item["class"] == "STAR":
                self._items += expand(item, self._rows, self._names)
            else:
                self._items.append((output_name(item, self._names), value := self._names.bind(item)))
                self._aliases.update({item["alias"].lower(): value} if item["alias"] else {})

    def relation(self) -> Relation:
        """The result."""
        node, count = self._node, len(self._items)
        orders, keys = self._orders(), self._keys()
        qualify = [self._names.bind(condition) for condition in conjuncts(node["qualify"])]
        having = self._having(keys)
        limits = self._outer_limits()
        sorted_by = [*(value for value, _ in orders), *map(self._sort_key, self._distinct_on)]
        for clause, trees in (("HAVING", having), ("QUALIFY", qualify), ("ORDER BY or DISTINCT ON", sorted_by)):
            refuse_clock(clause, trees)
        # An item that is ordered by is worked out once, as it may be random.
        values = [value for _, value in self._items]
        values += [value for value in sorted_by if not any(value is item for item in values)]
        places = [next(at for at, item in enumerate(values) if item is value) for value in sorted_by]
        parts = [values, qualify, limits, having]
        with within("WHERE"):
            rows = self._source.filtered(self._rows, self._names, columns_in(*keys, *values, *qualify, *having))
            rows = rows.but(rows=as_stream(rows.rows))  # Only a subquery may read a stream.
        if keys or having or node["group_sets"] or any(map(is_aggregate, walk(parts))):
            with within("GROUP BY"):
                sets = node["group_sets"]
                rows, parts = _each(parts, lambda trees: grouped_by_sets(rows, keys, sets, trees, self._subqueries))
        elif rows.pending:
            raise rows.pending.misuse("its rows are not grouped")
        with within("a subquery"):
            if self._subqueries.joins(*parts[-1]):
                rows = self._subqueries.filtered(rows, parts[-1], columns_in(*parts[0], *parts[1]))
                parts[-1] = []
            rows, parts = _each(parts, lambda trees: self._subqueries.attached(rows, trees))
        values, qualify, limits, having = parts
        with within("HAVING"):
            rows = rows.where(having)
        with within("QUALIFY" if qualify else "OVER"):
            rows, (values, qualify) = _each([values, qualify], lambda trees: with_overs(rows, trees, qualify + limits))
            rows = self._subqueries.filtered(rows, qualify, columns_in(*values))
            rows, values = self._subqueries.attached(rows, values)
        if "DISTINCT" in self._modifiers and not self._distinct_on:
            rows, values = self._distinct(rows, values[:count], values[count:])
        with within("SELECT"):
            rows, values = rows.storing(values, keep=())
        ranking = [(values[at], way) for at, (_, way) in zip(places, orders, strict=False)]
        if self._distinct_on:
            with within("DISTINCT ON"):
                rows, _ = top(rows, 1, ranking, [values[at] for at in places[len(orders) :]], columns_in(*values))
        if "LIMIT" in self._modifiers:
            with within("ORDER BY ... LIMIT"):
                rows = self._limited(rows, values[:count], ranking)
        columns = [Column("", name, value) for (name, _), value in zip(self._items, values, strict=False)]
        return rows.but(columns=columns, order=ranking or rows.order)

    def _keys(self) -> list[Tree]:
        node = self._node
        if node["aggregate_handling"] != "FORCE_AGGREGATES":
            return [self._by_position(key) or self._names.bind(key) for key in node["group_expressions"]]
        values = [value for _, value in self._items]
        reading = [value for value in values if columns_in(value) & {*self._rows.names, *UNMADE}]
        keys = [value for value in reading if not (has(value, "WINDOW") or any(map(is_aggregate, walk(value))))]
        if not (keys or any(map(is_aggregate, walk(values)))):
            raise unsupported("GROUP BY ALL", "the select list has neither a column nor an aggregate", "Use DISTINCT.")
        return keys

    def _having(self, keys: list[Tree]) -> list[Tree]:
        """Its conditions. There, an alias hides a column of its name, except where that column is in a key."""
        clause, texts = self._node["having"], set(map(bare, keys))
        used = set(map(str.lower, columns_in(clause))) & set(self._aliases)
        hidden = {name: bare(found[0].value) for name in used if (found := self._names.column([name]))}
        hidden = {name: own for name, own in hidden.items() if own not in (*texts, bare(self._aliases[name]))}
        for part in walk(self._names.bind(clause)) if hidden else ():
            is_key = part["class"] != "TYPE" and bare(part) in texts
            if is_key and any(inner["class"] != "TYPE" and bare(inner) in hidden.values() for inner in walk(part)):
                raise unsupported("HAVING", f"{min(hidden)} is both an alias and a part of a key", "Change the alias.")
        names = Names(self._rows.columns, self._subqueries.bind, self._aliases, frozenset(hidden))
        return [names.bind(condition) for condition in conjuncts(clause)]

    def _orders(self) -> list[tuple[Tree, Tree]]:
        """What ORDER BY ranks by, each with its entry in that clause."""
        found = []
        for order in self._modifiers.get("ORDER", {}).get("orders", ()):
            value = order["expression"]
            if value["class"] == "STAR" and value["columns"] and not (value["expr"] or value["exclude_list"]):
                found += [(item, order) for _, item in self._items]
            else:
                found.append((self._sort_key(value), order))
        return found

    def _sort_key(self, tree: Tree) -> Tree:
        return self._by_position(tree) or self._by_name(tree) or self._names.bind(tree)

    def _by_position(self, tree: Tree) -> Tree | None:
        return None if (position := whole_number(tree)) is None else self._items[position - 1][1]

    def _by_name(self, tree: Tree) -> Tree | None:
        name = (column_of(tree) or "").lower()
        found = {bare(value): value for own, value in self._items if own.lower() == name}
        if len(found) > 1:
            raise unsupported(f"ORDER BY {name}", "several columns of the result have that name", "Give its position.")
        return next(iter(found.values()), None)

    def _outer_limits(self) -> list[Tree]:
        """The outer conditions that only compare a call with `OVER` and a number, if they can be tested early."""
        names = [name.lower() for name, _ in self._items]
        calls = {name.lower(): value for name, value in self._items if value["class"] == "WINDOW"}
        return [
            filled(f"x {sign} y", x=calls[name], y=other)
            for condition in (() if self._modifiers else self._outer)
            for side, sign, other in readings(condition)
            if (name := column_of(side) or "") in calls and names.count(name) == 1 and whole_number(other) is not None
        ]

    def _distinct(self, rows: Relation, values: list[Tree], orders: list[Tree]) -> tuple[Relation, list[Tree]]:
        with within("DISTINCT"):
            rows, stored = rows.storing(values, keep=())
            orders = substituted(orders, values, stored, "SELECT DISTINCT")
            return distinct(rows, [*stored, *orders], self._subqueries)

    def _limited(self, rows: Relation, values: list[Tree], orders: list[tuple[Tree, Tree]]) -> Relation:
        clause = self._modifiers["LIMIT"]
        is_all = not clause["limit"] or bare(clause["limit"]) == "NULL"
        limit = None if is_all else whole_number(clause["limit"])
        offset = whole_number(clause["offset"]) if clause["offset"] else 0
        if is_all and offset == 0:
            return rows
        if limit is None or offset is None or clause["limit_type"] != "ROW_COUNT":
            raise unsupported("LIMIT", "it and OFFSET must be plain numbers of rows", "For example: LIMIT 10 OFFSET 5.")
        keys = values[len(values) - clause.get("keys", 0) :]  # A correlated subquery has a limit for each outer row.
        if not orders and rows.order:
            raise unsupported("LIMIT without ORDER BY", "the order of a subquery is not kept", "Repeat its ORDER BY.")
        if not orders and limit and not offset and rows.stream.properties.key == ():  # There is one row at most.
            return rows
        rows, rank = top(rows, limit + offset, orders, keys, columns_in(*values))
        return rows.where([filled(f"x > {offset if limit else offset + 1}", x=rank)] if offset or not limit else [])


def _each(
    parts: list[list[Tree]], step: Callable[[list[Tree]], tuple[Relation, list[Tree]]]
) -> tuple[Relation, list[list[Tree]]]:
    """Apply a step that rewrites expressions to several lists of them."""
    rows, trees = step([tree for part in parts for tree in part])
    rewritten = iter(trees)
    return rows, [[next(rewritten) for _ in part] for part in parts]
