"""`spark.sql`: a query's clauses become the same steps that the methods of a DataFrame make."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from sqlglot import exp
from sqlglot.dialects.spark import Spark
from sqlglot.tokens import TokenType

from dstream.core import codes
from dstream.spark.errors import analysis, unsupported
from dstream.spark.expressions import tree
from dstream.spark.expressions.evaluation import constant_value
from dstream.spark.expressions.literals import literal_of
from dstream.spark.expressions.parser import convert, parse_statement
from dstream.spark.expressions.resolver import expand, resolve
from dstream.spark.expressions.values import BOOLEAN, Value, value_of
from dstream.spark.relations import aggregation, joins, ordering, selection, sets, time_windows
from dstream.spark.relations.relation import Relation
from dstream.spark.relations.sources import table_source
from dstream.spark.sql import types as T
from dstream.spark.sql.column import operand
from dstream.spark.sql.dataframe import DataFrame

if TYPE_CHECKING:
    from dstream.spark.sql.session import SparkSession

_TAIL = "with with_ order limit offset"


def run_statement(session: "SparkSession", text: str, args: Any, formatted: Mapping[str, Any]) -> Relation:
    """`args` are the values of `?` or `:name`. `formatted` are those of `{name}`, which may be DataFrames."""
    parameters = dict(args) if isinstance(args, Mapping) else {f"_{at}": each for at, each in enumerate(args or ())}
    views = {f"_frame_{n.lower()}": each._relation for n, each in formatted.items() if isinstance(each, DataFrame)}
    if formatted:
        parameters |= {f"_value_{name}": each for name, each in formatted.items()}
        text = text.format(
            **{n: f"_frame_{n}" if f"_frame_{n.lower()}" in views else f":_value_{n}" for n in formatted}
        )
    if args and not isinstance(args, Mapping):
        marks = [token.start for token in Spark().tokenize(text) if token.token_type == TokenType.PLACEHOLDER]
        for at, start in reversed(list(enumerate(marks))):
            text = f"{text[:start]} :_{at} {text[start + 1 :]}"
    statement, compiler = parse_statement(text), _Compiler(session, parameters, views)
    if isinstance(statement, exp.Create) and statement.kind == "VIEW" and statement.find(exp.TemporaryProperty):
        name, rows = statement.find(exp.Table), compiler.query(statement.expression)
        rows = selection.rename(rows, [each.name for each in names]) if (names := statement.this.expressions) else rows
        database = "global_temp." * bool(statement.find(exp.GlobalProperty))
        session.catalog._add(database + _table_name(name), rows, replaces=bool(statement.args.get("replace")))
    elif isinstance(statement, exp.Drop) and statement.kind == "VIEW":
        if not session.catalog.dropTempView(view := _table_name(statement.find(exp.Table))) and not statement.args.get(
            "exists"
        ):
            raise analysis(codes.TABLE_NOT_FOUND, f"There is no view {view}.")
    elif isinstance(statement, exp.Set) and len(statement.expressions) == 1:
        key, _, value = text.strip().rstrip(";")[len("SET") :].partition("=")
        session.conf.set(key.strip(), value.strip())
        return session.createDataFrame([(key.strip(), value.strip())], "key STRING, value STRING")._relation
    else:
        return compiler.query(statement)
    return _blank(session, 0)


def _blank(session: "SparkSession", rows: int) -> Relation:
    return table_source(session, T.StructType(), pa.table({"": pa.nulls(rows)}))


def _table_name(table: Any) -> str:
    return ".".join(part.name for part in table.parts)


def _only(node: Any, clauses: str) -> None:
    """Refuse a node that has any other part."""
    for name in (name for name, part in node.args.items() if part and name not in clauses.split()):
        raise unsupported(f"{name.strip('_').upper()} in the SQL {node.sql('spark')}")


@dataclass
class _Compiler:
    """`views` are those of WITH. `scalars` has the column that stands for each subquery that gives one value."""

    session: "SparkSession"
    parameters: Mapping[str, Any]
    views: dict[str, Relation]
    scalars: dict[int, Value] = field(default_factory=dict)

    def query(self, node: Any) -> Relation:
        own = replace(self, views=dict(self.views))
        if given := node.args.get("with_") or node.args.get("with"):
            _only(given, "expressions")
            for view in given.expressions:
                own.views[view.alias.lower()] = own._named(own.query(view.this), view)
        return own._limited(own._select(node) if isinstance(node, exp.Select) else own._combined(node), node)

    def _combined(self, node: Any) -> Relation:
        match node:
            case exp.Subquery():
                _only(node, f"this alias joins {_TAIL}")
                rows = self.query(node.this)
            case exp.Values():
                columns = ([self._tree(each) for each in row.expressions] for row in node.expressions)
                named = ([tree.Alias(each, (f"col{at}",)) for at, each in enumerate(row, 1)] for row in columns)
                rows = functools.reduce(sets.union, (selection.select(_blank(self.session, 1), row) for row in named))
            case exp.SetOperation():
                _only(node, f"this expression distinct {_TAIL}")
                left, right, is_distinct = self.query(node.this), self.query(node.expression), node.args["distinct"]
                if isinstance(node, exp.Union):
                    rows = _distinct(sets.union(left, right)) if is_distinct else sets.union(left, right)
                else:
                    rows = sets.set_operation(left, right, node.key.upper() + " ALL" * (not is_distinct))
            case _:
                raise unsupported(f"the SQL {node.sql('spark')}", "spark.sql takes queries, and temporary views.")
        orders = self._orders(node, list(map(value_of, rows.shown)))
        return ordering.sort(rows, orders) if orders else rows

    def _limited(self, rows: Relation, node: Any) -> Relation:
        for clause, step in (("offset", ordering.offset), ("limit", ordering.limit)):
            if given := node.args.get(clause):
                rows = step(rows, constant_value(resolve(self._tree(given.expression), self.session._scope())))
        return rows

    def _tree(self, node: Any) -> tree.Node:
        return convert(node, self._other)

    def _other(self, node: Any) -> tree.Node | None:
        if not isinstance(node, exp.Placeholder):
            return self.scalars.get(id(node))
        if node.name not in self.parameters:
            raise analysis(codes.INVALID_ARGUMENT, f"The parameter {node.sql()} has no value.", "Pass one in args.")
        return operand(self.parameters[node.name])

    def _named(self, rows: Relation, node: Any) -> Relation:
        rows = selection.rename(rows, names) if (names := node.alias_column_names) else rows
        return selection.alias(rows, node.alias) if node.alias else rows

    def _table(self, node: Any) -> Relation:
        if not isinstance(node, exp.Table):
            rows = self.query(node)
        elif isinstance(node.this, exp.Identifier):
            _only(node, "this db catalog alias joins")
            own = self.views.get((name := _table_name(node)).lower())
            rows = selection.alias(own, name) if own else self.session.catalog._find(name)
        elif isinstance(call := self._tree(node.this), tree.Call) and call.name.lower() == "range":
            rows = self.session.range(*(constant_value(resolve(a, self.session._scope())) for a in call.args))._relation
        else:
            rows = selection.select(_blank(self.session, 1), [call])
        return functools.reduce(self._join, node.args.get("joins") or (), self._named(rows, node))

    def _join(self, left: Relation, node: Any) -> Relation:
        _only(node, "this on using side kind method")
        right, on = self._table(node.this), node.args.get("on")
        names = [each.name for each in node.args.get("using") or ()]
        if node.method == "NATURAL":
            names = [a.name for a in left.shown if a.name.lower() in {b.name.lower() for b in right.shown}]
        how = node.kind if node.kind in ("SEMI", "ANTI") else node.side or "inner"
        return joins.join(left, right, names or (on and self._tree(on)) or None, how)

    def _lateral(self, rows: Relation, node: Any) -> Relation:
        call, names = self._tree(node.this), tuple(node.alias_column_names)
        generator = resolve(tree.Alias(call, names) if names else call, rows.scope)
        if generator.kind != "generator":
            raise analysis(codes.INVALID_EXPRESSION, f"LATERAL VIEW needs a generator, not {generator.text}.")
        generator, old = replace(generator, detail=generator.detail or node.args.get("outer")), len(rows.shown)
        rows = selection.select(rows, [tree.Star(), generator])
        added = (replace(each, qualifier=node.alias or None) for each in rows.attributes[old:])
        return rows.with_attributes([*rows.attributes[:old], *added])

    def _with_scalar(self, rows: Relation, subquery: Any) -> Relation:
        one = self._one_column(subquery)
        [column] = attributes = [replace(one.attributes[0], hidden=True, nullable=True)]
        sql = f"SELECT (SELECT {column.sql} FROM t0) AS {column.sql}"
        one = ordering.per_batch(one, "batch only", "a scalar subquery", sql, attributes=attributes)
        rows = joins.join(rows, one, None, "inner")
        self.scalars[id(subquery)] = replace(value_of(rows.attributes[-1], "scalarsubquery()"), attribute=None)
        return rows

    def _one_column(self, subquery: Any) -> Relation:
        if len((rows := self.query(subquery)).shown) != 1:
            raise analysis(codes.INVALID_EXPRESSION, f"The subquery {subquery.sql('spark')} must have one column.")
        return selection.select(rows, [tree.Alias(value_of(rows.shown[0]), ("column of the subquery",))])

    def _where(self, rows: Relation, condition: Any) -> Relation:
        if isinstance(condition, exp.And) and condition.find(exp.Subquery):
            return self._where(self._where(rows, condition.this), condition.expression)
        test = condition.this if isinstance(condition, exp.Not) else condition
        if not (isinstance(test, exp.In) and test.args.get("query")):
            return selection.where(rows, self._tree(condition))
        choices = self._one_column(test.args["query"])
        equal = tree.Call("=", (self._tree(test.this), tree.Name((choices.shown[0].name,))))
        if (test is condition) != bool(test.args.get("negate")):
            return joins.join(rows, choices, equal, "semi")
        return joins.join(rows, choices, tree.Call("coalesce", (equal, tree.Literal(True, BOOLEAN))), "anti")

    def _select(self, node: Any) -> Relation:
        _only(node, f"expressions from from_ joins laterals where group having distinct hint {_TAIL}")
        source, where, having = (
            node.args.get("from_") or node.args.get("from"),
            *map(node.args.get, ("where", "having")),
        )
        rows = self._table(source.this) if source else _blank(self.session, 1)
        rows = functools.reduce(self._join, node.args.get("joins") or (), rows)
        rows = functools.reduce(self._lateral, node.args.get("laterals") or (), rows)
        for part in filter(None, [*node.expressions, where]):
            for each in part.walk(prune=lambda each: isinstance(each, exp.Query)):
                if isinstance(each, exp.Subquery) and each.arg_key != "query":
                    rows = self._with_scalar(rows, each)
        rows, items = self._where(rows, where.this) if where else rows, list[tree.Node]()
        for each in node.expressions:
            items += [_with_aliases(item, items, rows) for item in self._expanded(each, rows)]
        keys, orders = self._keys(node.args.get("group"), items, rows), self._orders(node, items)
        tests = [self._tree(having.this)] if having else []
        if node.args.get("distinct"):
            _only(node.args["distinct"], "")
            shown = _distinct(_selected(rows, keys, items, tests, []))
            orders = self._orders(node, list(map(value_of, shown.shown)))
            by_item = {_unaliased(item): value_of(each) for item, each in zip(items, shown.shown, strict=False)}
            orders = [replace(order, child=by_item.get(order.child, order.child)) for order in orders]
            return ordering.sort(shown, orders) if orders else shown
        rows = _selected(rows, keys, items, tests, [order.child for order in orders])
        if not orders:
            return rows
        listed, extra = rows.attributes[: -len(orders)], map(value_of, rows.attributes[-len(orders) :])
        rows = ordering.sort(rows, [replace(order, child=each) for order, each in zip(orders, extra, strict=True)])
        return selection.keep(rows, listed, "select(*)")

    def _expanded(self, item: Any, rows: Relation) -> list[tree.Node]:
        if not (isinstance(item, exp.Star) and (omitted := item.args.get("except_") or item.args.get("except"))):
            return expand(self._tree(item), rows.scope)
        gone = [resolve(self._tree(each), rows.scope) for each in omitted]
        if not all(each.attribute for each in gone):
            raise unsupported("EXCEPT of a struct's field")
        return [value_of(each) for each in rows.shown if each.sql not in map(str, gone)]

    def _keys(self, group: Any, items: Sequence[tree.Node], rows: Relation) -> list[tree.Node] | None:
        if group is None:
            return None
        _only(group, "expressions all")
        if group.args.get("all"):
            return [_unaliased(item) for item in items if not aggregation.has_aggregate(item)]
        return [_with_aliases(_by_position(self._tree(key), items), items, rows) for key in group.expressions]

    def _orders(self, node: Any, items: Sequence[tree.Node]) -> list[tree.SortOrder]:
        orders: list[Any] = [self._tree(each) for each in getattr(node.args.get("order"), "expressions", ())]
        return [replace(order, child=_by_position(order.child, items)) for order in orders]


def _selected(
    rows: Relation,
    keys: Sequence[tree.Node] | None,
    items: Sequence[tree.Node],
    tests: Sequence[tree.Node],
    orders: Sequence[tree.Node],
) -> Relation:
    """The select list, and then a column for each entry of ORDER BY."""
    orders = [tree.Alias(_with_aliases(order, items, None, ()), ("order",)) for order in orders]
    columns = [*items, *orders, *(_with_aliases(test, items, None, keys or ()) for test in tests)]
    if keys is None and not tests and not any(map(aggregation.has_aggregate, columns)):
        return selection.select(rows, columns)
    if call := time_windows.window_call(keys or ()):
        columns = [_with_window(column, call) for column in columns]
    rows, columns = aggregation.group(rows, keys or (), columns)
    return selection.select(selection.where(rows, columns.pop()) if tests else rows, columns)


def _distinct(rows: Relation) -> Relation:
    columns = list(map(value_of, rows.shown))
    return aggregation.aggregate(rows, columns, columns)


def _unaliased(node: tree.Node) -> tree.Node:
    return node.child if isinstance(node, tree.Alias) else node


def _by_position(node: tree.Node, items: Sequence[tree.Node]) -> tree.Node:
    if not (isinstance(node, tree.Literal) and type(node.value) is int):
        return node
    if not 0 < node.value <= len(items):
        raise analysis(codes.INVALID_EXPRESSION, f"The select list has no position {node.value}.")
    return _unaliased(items[node.value - 1])


def _with_aliases(
    node: tree.Node, items: Sequence[tree.Node], rows: Relation | None, keys: Sequence[tree.Node] = ()
) -> tree.Node:
    """An expression in which a select list's names stand for their items, unless `rows` or `keys` have such a name."""
    named: dict[str, tree.Node] = {
        item.parts[-1].lower(): item for item in items if isinstance(item, tree.Name) and rows is None
    }
    named |= {item.names[0].lower(): item.child for item in items if isinstance(item, tree.Alias)}
    taken = {each.name.lower() for each in rows.shown} if rows else set()

    def item(part: tree.Node) -> tree.Node | None:
        if isinstance(part, Value) or part in keys or (rows is None and aggregation.kind_of(part) == "aggregate"):
            return part
        if not isinstance(part, tree.Name) or (name := part.parts[0].lower()) in taken or name not in named:
            return None
        return _field(named[name], part.parts[1:]) if part.parts[1:] else tree.Alias(named[name], part.parts)

    return tree.rewrite(node, item)


def _with_window(node: tree.Node, call: tree.Call) -> tree.Node:
    """A window among the keys has the name of its function."""

    def window(part: tree.Node) -> tree.Node | None:
        if isinstance(part, Value) or part == call:
            return part
        is_named = isinstance(part, tree.Name) and part.parts[0].lower() == call.name.lower()
        return _field(call, part.parts[1:]) if isinstance(part, tree.Name) and is_named else None

    return tree.rewrite(node, window)


def _field(struct: tree.Node, path: Sequence[str]) -> tree.Node:
    return functools.reduce(lambda whole, name: tree.Call(".", (whole, literal_of(name))), path, struct)
