"""Subqueries over tables, as values in an expression: scalar, EXISTS and IN.

DuckDB answers each once, for every value of the equalities that tie it to the stream. A row then finds its answer by
a join, so a batch costs the same whatever the table's size. No state is kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dstream.core.columns import PREFIX
from dstream.expr.calls import has, reference
from dstream.expr.database import SqlError, literal
from dstream.expr.syntax import Tree, parse_query, select_node, unparse_query, walk
from dstream.expr.trees import cast, conjunction, conjuncts, filled, readings
from dstream.graph.graph import digest
from dstream.sql.binder import Names
from dstream.sql.joins import joined, key_type, tagged
from dstream.sql.relations import Column, Relation
from dstream.sql.tables import StaticTables, subquery

CALL, _KEYS = f"{PREFIX}subquery_", f"{PREFIX}keys"
_STATUS = "SELECT CASE WHEN count(*) = 0 THEN 0 WHEN count(v) = count(*) THEN 1 ELSE 2 END"
_IN = "CASE WHEN found THEN true WHEN status = 0 THEN false WHEN status = 2 OR x IS NULL THEN NULL ELSE false END"


@dataclass(frozen=True)
class _Subquery:
    """`query` is without its `ties`: the expressions of its own tables that must equal values of the stream's row."""

    kind: str
    query: Tree
    ties: list[Tree]

    def given(self, values: Sequence[Tree]) -> Tree:
        """The query for one set of those values."""
        tied = [filled("x = y", x=tie, y=value) for tie, value in zip(self.ties, values, strict=True)]
        where = [*conjuncts(self.query.get("where_clause")), *tied]
        return {**self.query, "where_clause": conjunction(where)} if tied else self.query


class Lookups:
    """`scope` gives the columns of a FROM that reads only tables. A method gives nothing if a look-up will not do."""

    def __init__(self, tables: StaticTables, scope: Callable[[Tree], Sequence[Column]]) -> None:
        self._tables, self._scope = tables, scope
        self.known: dict[str, _Subquery] = {}

    def bind(self, node: Tree, names: Names) -> Tree | None:
        """The call that stands for a subquery. Its arguments are the stream's side of each tie, and what IN seeks."""
        inner, kind = node["subquery"]["node"], node["subquery_type"]
        is_other = kind == "ANY" and node["comparison_type"] != "COMPARE_EQUAL"
        if is_other or not self._tables.suffice(inner) or not (untied := self._untied(kind, inner, names)):
            return None
        found, values = untied
        name = CALL + digest(kind, unparse_query(found.given([filled("NULL")] * len(values))))
        self.known[name] = found
        return call_of(name, [*values, *([names.bind(node["child"])] if kind == "ANY" else [])])

    def _untied(self, kind: str, inner: Tree, outer: Names) -> tuple[_Subquery, list[Tree]] | None:
        if self._stands_alone(inner):
            return _Subquery(kind, inner, []), []
        if inner["type"] != "SELECT_NODE" or not self._stands_alone(select_node(from_table=inner["from_table"])):
            return None
        aliases = {item["alias"].lower(): item for item in inner["select_list"]}
        own, ties, values, rest = Names(self._scope(inner["from_table"]), lambda node, _: node, aliases), [], [], []
        for condition in conjuncts(inner["where_clause"]):
            for tie, sign, value in () if has(condition, "SUBQUERY") else readings(condition):
                columns = [part for part in walk(value) if part["class"] == "COLUMN_REF"]
                if sign == "=" and columns and own.knows(tie) and not any(map(own.knows, columns)):
                    ties.append(tie)
                    values.append(outer.bind(value))
                    break
            else:
                rest.append(condition)
        found = _Subquery(kind, {**inner, "where_clause": conjunction(rest) if rest else None}, ties)
        return (found, values) if self._stands_alone(found.query) else None

    def _stands_alone(self, node: Tree) -> bool:
        try:
            self._tables.types(node)
        except SqlError:
            return False
        return True

    def answered(self, source: Relation, name: str, arguments: list[Tree]) -> tuple[Relation, Tree] | None:
        """The rows with the answer to a call, and that answer."""
        found, label = self.known[name], f"subquery {name.removeprefix(CALL)[:6]}"
        ours = arguments[: len(found.ties)]
        if (keys := self._keys(found, source.kinds(*ours))) is None:
            return None
        columns = [reference(_KEYS, f"k{at}") for at in range(len(ours))]

        def answer(values: Sequence[Tree]) -> Tree:
            inner = found.given(values)
            if found.kind == "ANY":
                inner = {**parse_query(_STATUS, "sql"), "from_table": subquery(inner, "s", ["v"])}
            shell = filled("EXISTS (SELECT 1)" if found.kind == "EXISTS" else "(SELECT 1)")
            return {**shell, "subquery": subquery(inner)["subquery"]}

        answers = select_node(select_list=[*columns, answer(columns), filled("true")], from_table=keys)
        source, value, is_found = self._looked_up(source, answers, ours, [label, f"{label} found"])
        otherwise = self.constant(answer([filled("NULL")] * len(ours))) if ours else None
        if otherwise is not None:
            default = cast(filled(literal(otherwise)), *source.kinds(value))
            value = filled("CASE WHEN found THEN x ELSE y END", found=is_found, x=value, y=default)
        if found.kind != "ANY":
            return source, value
        kind = key_type(source.kinds(arguments[-1])[0], self._tables.types(found.query)[0][1])
        if kind is None or otherwise not in (None, "0"):
            return None
        pairs = parse_query("SELECT DISTINCT 1 FROM a, b", "sql")
        tables = {**pairs["from_table"], "left": keys, "right": subquery(found.given(columns), "s", ["v"])}
        listed = [*columns, cast(reference("s", "v"), kind), filled("true")]
        members = {**pairs, "select_list": listed, "from_table": tables}
        source, is_member = self._looked_up(source, members, arguments, [f"{label} holds"])
        return source, filled(_IN, found=is_member, status=value, x=arguments[-1])

    def _keys(self, found: _Subquery, kinds: list[str]) -> Tree | None:
        """The FROM item with a row for each value of the ties, in the types that they are compared in."""
        if not kinds:
            return subquery(parse_query("SELECT 1", "sql"), _KEYS)
        values = {**parse_query("SELECT DISTINCT 1", "sql"), "select_list": found.ties}
        values["from_table"] = found.query["from_table"]
        common = [key_type(ours, theirs) for ours, (_, theirs) in zip(kinds, self._tables.types(values), strict=True)]
        if None in common:
            return None
        values["select_list"] = [cast(tie, str(kind)) for tie, kind in zip(found.ties, common, strict=True)]
        return subquery(values, _KEYS, [f"k{at}" for at in range(len(kinds))])

    def _looked_up(self, source: Relation, node: Tree, ours: list[Tree], names: list[str]) -> tuple[Any, ...]:
        """The stream, left-joined with a query whose columns are the keys and then `names`, and each of those."""
        keys = [f"{names[0]} key {at}" for at in range(len(ours))]
        table = Relation.of(*self._tables.evaluate(select_node(from_table=subquery(node, "t", [*keys, *names]))))
        theirs = tagged(table)
        on = [filled("x = y", x=value, y=key.value) for value, key in zip(ours, theirs, strict=False)]
        result = joined(source, table, "left", on, [*source.columns, *theirs[len(keys) :]])
        added = [column.value for column in result.columns[len(source.columns) :]]
        return result.but(columns=source.columns), *added

    def constant(self, value: Tree) -> str | None:
        """The text of an expression that reads no stream."""
        table, _ = self._tables.evaluate(select_node(select_list=[cast(value, "VARCHAR")]))
        return table.rows[0][0].as_py()


def call_of(function: str, arguments: Sequence[Tree]) -> Tree:
    """The call of a function."""
    return {**filled(f"{function}()"), "arguments": [{"name": "", "expression": value} for value in arguments]}
