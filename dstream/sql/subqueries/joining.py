"""Subqueries in expressions. Each is bound as the call of a made-up function, until a join gives it its value.

The call's arguments are what the subquery reads of the outer query, and then what IN or ANY seeks. So they pass through
GROUP BY like any other expression. `keep` is always the columns that later clauses read: a join saves no others.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from dstream.expr.calls import has, reference, rewrite
from dstream.expr.syntax import Tree, unparse_query, walk
from dstream.expr.trees import cast, column_of, columns_in, conjunction, filled, function_of, readings
from dstream.graph.graph import digest
from dstream.planner import nodes
from dstream.sql.binder import Names
from dstream.sql.conditions import factored
from dstream.sql.errors import unsupported
from dstream.sql.join_order import is_unbounded
from dstream.sql.joins import has_equality, joined
from dstream.sql.relations import Column, Relation, fresh
from dstream.sql.subqueries.decorrelation import is_plain, without_order
from dstream.sql.subqueries.lookups import CALL, Lookups, call_of
from dstream.sql.subqueries.scopes import Scopes, parameter_for
from dstream.sql.subqueries.unnesting import Unnested, Unnester, untags
from dstream.sql.tables import StaticTables
from dstream.sql.validator import parts_of

_ONE_ROW = (
    "CASE WHEN n > 1 THEN error('More than one row returned by a subquery used as an expression. "
    "Aggregate its rows, or give it ORDER BY and LIMIT 1.') ELSE x END"
)
_IN_LIST = "CASE WHEN list_bool_or(x) THEN true WHEN list_count(x) < len(x) THEN NULL ELSE false END"
_EXTREMES = {
    "COMPARE_LESSTHAN": ["max(x)"],
    "COMPARE_LESSTHANOREQUALTO": ["max(x)"],
    "COMPARE_GREATERTHAN": ["min(x)"],
    "COMPARE_GREATERTHANOREQUALTO": ["min(x)"],
    "COMPARE_NOTEQUAL": ["min(x)", "max(x)"],
}
"""ANY holds if it holds of one of these."""
_PASS_NULLS = frozenset(["+", "-", "*", "/", "//", "%", "abs", "round"])


@dataclass(frozen=True)
class _Subquery:
    """`kind` is SCALAR, EXISTS or ANY. Unless it `minds_nulls`, ANY may be false where SQL makes it null."""

    kind: str
    query: Tree
    parameters: Sequence[str]
    comparison: str = "COMPARE_EQUAL"
    minds_nulls: bool = True


class Subqueries:
    """The subqueries of one query."""

    def __init__(self, tables: StaticTables, scopes: Scopes, lookups: Lookups, unnester: Unnester) -> None:
        self._tables, self._lookups, self.scopes, self.unnester = tables, lookups, scopes, unnester
        self._known: dict[str, _Subquery] = {}

    def bind(self, node: Tree, names: Names) -> Tree:
        """The call that stands for a subquery."""
        return self._lookups.bind(node, names) or self._bind(node, names)

    def bind_condition(self, condition: Tree, names: Names) -> Tree:
        """A whole condition of WHERE, bound. There a plain EXISTS is a semi join even if it reads only tables."""
        is_negated, node = _negation(condition)
        if node.get("subquery_type") != "EXISTS" or not _is_flat(node["subquery"]["node"]):
            return names.bind(condition)
        return filled("NOT x" if is_negated else "x", x=self._bind(node, names))

    def joins(self, *trees: Tree) -> bool:
        """Whether bound expressions hold a subquery that is not simply looked up in a table."""
        return any(function_of(call)[0] in self._known for call in calls_in(trees))

    def narrows(self, condition: Tree) -> bool:
        """Whether a bound condition is an IN or a comparison with a subquery that reads nothing of the outer query."""
        found = [self._known.get(function_of(call)[0]) for call in calls_in([condition])]
        is_positive = condition["class"] in ("FUNCTION", "COMPARISON")
        return is_positive and bool(found) and all(one and not one.parameters for one in found)

    def attached(
        self, source: Relation, trees: Sequence[Tree], keep: Collection[str] = ()
    ) -> tuple[Relation, list[Tree]]:
        """The rows with the answers to the subqueries in `trees`, and those over its columns.

        One that reads a call with `OVER` is left for later.
        """
        trees = list(trees)
        while call := self._next(trees):
            source, trees = self.answered(source, call, trees, keep)
        return source, trees

    def answered(
        self, source: Relation, call: Tree, trees: Sequence[Tree], keep: Collection[str]
    ) -> tuple[Relation, list[Tree]]:
        """The same, for one call."""
        name, arguments = function_of(call)
        if name in self._known or not (answer := self._lookups.answered(source, name, arguments)):
            later = {*keep, *columns_in(*replaced(trees, call, filled("NULL")))}
            answer = self._answered(source, self._known.get(name) or self._of_tables(name), arguments, later)
        return answer[0], replaced(trees, call, answer[1])

    def filtered(self, source: Relation, conditions: Sequence[Tree], keep: Collection[str]) -> Relation:
        """The rows that meet bound conditions."""
        # Plain conditions go first: they spare the joins rows, and may guard the values that those seek.
        source = source.where([test for test in conditions if not calls_in([test])])
        joining = [self._true_or_not(test) for test in conditions if self.joins(test)]
        asking = [test for test in conditions if calls_in([test]) and not self.joins(test)]
        source, asking = self.attached(source, asking, {*keep, *columns_in(*joining)})
        source = source.where(asking)
        for at, condition in enumerate(joining, 1):
            source = self._where(source, condition, {*keep, *columns_in(*joining[at:])})
        return source

    def _bind(self, node: Tree, names: Names) -> Tree:
        inner, kind, comparison = node["subquery"]["node"], node["subquery_type"], node["comparison_type"]
        query, values = self.scopes.closed(inner, names)
        query = without_order(query, for_existence=kind == "EXISTS")
        sought = [names.bind(node["child"])] if kind == "ANY" else []
        if kind == "SCALAR" and _only_item(query):
            return names.bind(inner["select_list"][0])
        if kind == "ANY" and (items := _only_list(query) and _only_list(inner)):
            test = _compared(sought[0], comparison, reference("_ds_item"))
            return filled(_IN_LIST, x=filled("list_transform(y, lambda _ds_item: z)", y=names.bind(items), z=test))
        return call_of(self._name(_Subquery(kind, query, [*values], comparison)), [*values.values(), *sought])

    def _name(self, found: _Subquery) -> str:
        name = CALL + digest(found.kind, found.comparison, str(found.minds_nulls), unparse_query(found.query))
        self._known.setdefault(name, found)
        return name

    def _of_tables(self, name: str) -> _Subquery:
        """A subquery of tables whose answers turn out not to suit a look-up."""
        found = self._lookups.known[name]
        parameters = [parameter_for(filled(str(at))) for at in range(len(found.ties))]
        return _Subquery(found.kind, found.given([*map(reference, parameters)]), parameters)

    def _next(self, trees: Sequence[Tree]) -> Tree | None:
        """A call whose arguments are known. Look-ups go first, as they keep no state."""
        ready = [call for call in calls_in(trees) if not (calls_in(function_of(call)[1]) or has(call, "WINDOW"))]
        return min(reversed(ready), key=self.joins, default=None)

    def _true_or_not(self, condition: Tree) -> Tree:
        """Where a condition is only asked whether it is true, ANY need not look for nulls."""
        if condition["class"] == "CONJUNCTION":
            return {**condition, "children": [*map(self._true_or_not, condition["children"])]}
        name, arguments = function_of(condition)
        if (found := self._known.get(name)) is None or found.kind != "ANY":
            return condition
        return call_of(self._name(dataclasses.replace(found, minds_nulls=False)), arguments)

    def _answered(
        self, source: Relation, found: _Subquery, arguments: list[Tree], keep: set[str]
    ) -> tuple[Relation, Tree]:
        if found.kind == "SCALAR":
            rows = self._scalar(source, found, arguments)
            source, [value] = _joined(rows, "left", keep, rows.values)
            return source, value
        if found.kind == "EXISTS":
            return _marked(self._rows(source, found, arguments), keep)
        source, sought = _once(source, arguments[-1])
        rows = self._rows(source, found, arguments)
        matches = self._matches(rows, found, sought)
        if not found.minds_nulls:
            return _marked(matches, keep)
        unknowns = self._unknowns(rows, found, sought)
        source, is_true = _marked(matches, keep | columns_in(*unknowns.on))
        source, is_unknown = _marked(unknowns.but(left=source), keep | columns_in(is_true))
        return source, filled("CASE WHEN x THEN true WHEN y THEN NULL ELSE false END", x=is_true, y=is_unknown)

    def _where(self, source: Relation, condition: Tree, keep: set[str]) -> Relation:
        """As semi and anti joins where it can be, since those emit only the rows whose fate changes."""
        while len(calls_in([condition])) > 1 and (call := self._next([condition])):
            source, [condition] = self.answered(source, call, [condition], keep)
        (is_negated, node), call = _negation(condition), self._next([condition])
        name, arguments = function_of(call or filled("NULL"))
        if call is None or (found := self._known.get(name)) is None or (found.kind != "SCALAR" and node is not call):
            source, [condition] = self.attached(source, [condition], keep)
            return source.where([condition])
        if found.kind == "SCALAR":
            return self._where_scalar(self._scalar(source, found, arguments), call, condition, keep)
        if found.kind == "ANY" and is_negated:
            source, sought = _once(source, arguments[-1])
            rows = self._rows(source, found, arguments)
            unknowns = self._unknowns(rows, found, sought)
            source, _ = _joined(self._matches(rows, found, sought), "anti", keep | columns_in(*unknowns.on))
            return _joined(unknowns.but(left=source), "anti", keep)[0]
        return self._semi_joined(source, found, arguments, "anti" if is_negated else "semi", keep)

    def _semi_joined(
        self, source: Relation, found: _Subquery, arguments: list[Tree], how: str, keep: set[str]
    ) -> Relation:
        """Saved state knows a join that appends, or is with a table, by all its columns and by its steps as written."""

        def matches(rows: Unnested) -> Unnested:
            return self._matches(rows, found, arguments[-1]) if found.kind == "ANY" else rows

        query, is_table = found.query, self._tables.suffice(found.query)
        if found.comparison in _EXTREMES or (source.rows.properties.updates and not is_table):
            return _joined(matches(self._rows(source, found, arguments)), how, keep)[0]
        as_written = _is_flat(query) and not (found.kind == "ANY" and has(query["select_list"], "STAR"))
        if as_written := as_written and self.unnester.can_run_as_written(query["from_table"]):
            rows = matches(self.unnester.as_written(source, query, _values(found, arguments)))
        else:
            rows = matches(self._rows(source, found, arguments))
        result, _ = _joined(rows, how, keep | columns_in(*(column.value for column in source.columns)))
        if not (is_unbounded(result) and (result.updates or not has_equality(rows.on))):
            return result
        kinds = {part["type"] for part in parts_of(query["from_table"])} if as_written else set()
        if "JOIN" in kinds and "SUBQUERY" not in kinds:  # To plan subqueries twice would double the work at each level.
            rows = matches(self._rows(source, found, arguments))
        return _joined(rows.but(on=factored(rows.on)), how, keep)[0]

    def _where_scalar(self, rows: Unnested, call: Tree, condition: Tree, keep: set[str]) -> Relation:
        [test], theirs = replaced([condition], call, rows.values[0]), untags(rows.right)
        may_fail = rows.on and any(function_of(node)[0] == "error" for node in walk(test))
        if_missing = False if _is_null_without(test, theirs) else self._if_missing(test, rows)
        if rows.is_total and not rows.on and columns_in(test) - theirs.keys():
            if_missing = False  # It is never missing.
        if if_missing is None or may_fail:  # A key that no outer row has must not fail.
            source, [test] = _joined(rows, "left", keep, [test])
            return source.where([test])
        test = filled("NOT coalesce(x, false)", x=cast(test, "BOOLEAN")) if if_missing else test
        return _joined(rows.but(on=[*rows.on, test]), "anti" if if_missing else "semi", keep)[0]

    def _if_missing(self, test: Tree, rows: Unnested) -> bool | None:
        """Whether an outer row with no match meets a condition, if that is the same for all such rows."""
        theirs = untags(rows.right)
        if not (columns_in(test) <= theirs.keys() and _is_arithmetic(test)):
            return None
        nulls = {tag: cast(filled("NULL"), *rows.right.kinds(reference(name))) for tag, name in theirs.items()}
        value = rewrite(test, lambda node: nulls.get(column_of(node) or ""))
        return self._lookups.constant(cast(value, "BOOLEAN")) == "true"

    def _rows(self, source: Relation, found: _Subquery, arguments: list[Tree]) -> Unnested:
        return self.unnester.rows(source, found.query, _values(found, arguments), uses_columns=found.kind != "EXISTS")

    def _scalar(self, source: Relation, found: _Subquery, arguments: list[Tree]) -> Unnested:
        """With at most one match for each outer row."""
        values = _values(found, arguments)
        if total := self.unnester.total(source, found.query, values):
            return total
        rows = self.unnester.keyed(source, found.query, values)
        if (key := rows.right.rows.properties.key) is not None and set(key) <= set(rows.keys):
            return rows
        rows = self.unnester.summary(rows, rows.values[0], "count(*)", "min(x)")
        return rows.but(columns=[Column("", "", filled(_ONE_ROW, n=rows.values[0], x=rows.values[1]))])

    def _matches(self, rows: Unnested, found: _Subquery, sought: Tree) -> Unnested:
        """An outer row matches if the comparison of ANY is true of one of its rows."""
        if found.comparison in _EXTREMES and _can_sum_up(rows):
            rows = self.unnester.summary(rows, rows.values[0], *_EXTREMES[found.comparison])
            tests = [_either([_compared(sought, found.comparison, value) for value in rows.values])]
        else:
            tests = _comparisons(sought, found.comparison, rows.values)
        return rows.but(on=[*rows.on, *tests])

    def _unknowns(self, rows: Unnested, found: _Subquery, sought: Tree) -> Unnested:
        """An outer row matches if the comparison is null of one of its rows."""
        if _can_sum_up(rows):
            rows = self.unnester.summary(rows, filled("x IS NULL", x=rows.values[0]))
            test = filled("x IS NULL OR y", x=sought, y=rows.values[0])
        else:
            test = filled("x IS NULL", x=conjunction(_comparisons(sought, found.comparison, rows.values)))
        return rows.but(on=[*rows.on, test])


def calls_in(trees: Sequence[Tree]) -> list[Tree]:
    """The calls that stand for subqueries in bound expressions, outermost first."""
    return [node for node in walk(list(trees)) if node["class"] == "FUNCTION" and function_of(node)[0].startswith(CALL)]


def _joined(rows: Unnested, how: str, keep: set[str], values: Sequence[Tree] = ()) -> tuple[Relation, list[Tree]]:
    """The join, in which the left side's columns keep their names, and `values` over its columns."""
    shown = [*(reference(name) for name in rows.left.names if name in keep), *values]
    result = joined(rows.left, rows.right, how, rows.on, [Column("", "", value) for value in shown])
    values = [column.value for column in result.columns[len(shown) - len(values) :]]
    return result.but(columns=[column for column in rows.left.columns if result.has(column.value)]), values


def _marked(rows: Unnested, keep: set[str]) -> tuple[Relation, Tree]:
    """The left rows, with whether each has a match: the union of a semi join and an anti join."""
    kept, name = {name: reference(name) for name in rows.left.names if name in keep}, fresh("exists", rows.left.names)
    matched, unmatched = (
        _joined(rows, how, keep)[0].projected({**kept, name: filled(mark)})
        for how, mark in (("semi", "true"), ("anti", "false"))
    )
    result = matched.then(nodes.Union(nodes.as_stream(matched.rows), nodes.as_stream(unmatched.rows)))
    return result.but(columns=[column for column in result.columns if result.has(column.value)]), reference(name)


def _once(source: Relation, sought: Tree) -> tuple[Relation, Tree]:
    """Make columns of what several joins will seek, since a function may give each of them another value."""
    name, parts = function_of(sought)
    for part in parts if name == "row" else [sought]:
        if has(part, "FUNCTION"):
            source, [column] = source.storing([part])
            [sought] = replaced([sought], part, column)
    return source, sought


def _values(found: _Subquery, arguments: Sequence[Tree]) -> dict[str, Tree]:
    return dict(zip(found.parameters, arguments, strict=False))


def replaced(trees: Sequence[Tree], call: Tree, value: Tree) -> list[Tree]:
    call = {**call, "alias": ""}
    return rewrite(list(trees), lambda node: value if {**node, "alias": ""} == call else None)


def _negation(condition: Tree) -> tuple[bool, Tree]:
    is_negated = condition["type"] == "OPERATOR_NOT"
    return is_negated, condition["children"][0] if is_negated else condition


def _is_flat(query: Tree) -> bool:
    """Whether a query is plain, has a FROM, and has no subquery in its WHERE."""
    return is_plain(query) and query["from_table"]["type"] != "EMPTY" and not has(query["where_clause"], "SUBQUERY")


def _only_item(query: Tree) -> Tree | None:
    """The expression, if a query is nothing more."""
    is_bare = is_plain(query) and query["from_table"]["type"] == "EMPTY" and not query["where_clause"]
    return query["select_list"][0] if is_bare and len(query["select_list"]) == 1 else None


def _only_list(query: Tree) -> Tree | None:
    """The list, if a query only unnests one, as in `x = ANY(list)`."""
    name, arguments = function_of(query["select_list"][0]) if len(query.get("select_list", ())) == 1 else ("", [])
    return _only_item({**query, "select_list": arguments}) if name == "unnest" else None


def _compared(sought: Tree, comparison: str, value: Tree) -> Tree:
    return {**filled("x = y", x=sought, y=value), "type": comparison}


def _either(tests: list[Tree]) -> Tree:
    return functools.reduce(lambda one, other: filled("x OR y", x=one, y=other), tests)


def _comparisons(sought: Tree, comparison: str, values: list[Tree]) -> list[Tree]:
    """Conditions that all hold if the comparison with a row of these values does."""
    if len(values) == 1:
        return [_compared(sought, comparison, values[0])]
    name, parts = function_of(sought)
    if name != "row":
        raise unsupported("IN, ANY or ALL", "one value is compared with several columns", "Write (a, b) IN (...).")
    if comparison not in ("COMPARE_EQUAL", "COMPARE_NOTEQUAL"):
        return [_compared(sought, comparison, {**sought, "arguments": call_of("f", values)["arguments"]})]
    tests = [_compared(part, comparison, value) for part, value in zip(parts, values, strict=True)]
    return tests if comparison == "COMPARE_EQUAL" else [_either(tests)]


def _can_sum_up(rows: Unnested) -> bool:
    """Whether ANY compares one value of the right side alone, whose rows can be grouped by their keys."""
    return len(rows.values) == 1 and rows.is_keyed and columns_in(*rows.values) <= untags(rows.right).keys()


def _is_null_without(tree: Tree, columns: Mapping[str, str]) -> bool:
    """Whether an expression is sure to be null if all of these columns are."""
    name, arguments = function_of(tree)
    if tree["class"] == "CASE":
        parts = [tree["else_expr"], *(check["then_expr"] for check in tree["case_checks"])]
        return all(function_of(part)[0] == "error" or _is_null_without(part, columns) for part in parts)
    if tree["class"] == "CAST":
        parts = [tree["child"]]
    elif readings(tree) or tree["type"] == "COMPARE_NOTEQUAL":
        parts = [tree["left"], tree["right"]]
    else:
        parts = arguments if name in _PASS_NULLS else []
    return column_of(tree) in columns or any(_is_null_without(part, columns) for part in parts)


def _is_arithmetic(tree: Tree) -> bool:
    return all(function_of(node)[0] in _PASS_NULLS for node in walk(tree) if node["class"] == "FUNCTION")
