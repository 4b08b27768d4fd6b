"""A whole query: its inputs, CTEs and set operations, and the last check that its columns are DuckDB's."""

from collections.abc import Callable, Mapping, Sequence

from dstream.core import codes
from dstream.core.columns import PREFIX
from dstream.core.ordering import inputs_first
from dstream.expr.calls import bare
from dstream.expr.database import SqlError, literal
from dstream.expr.queries import column_types
from dstream.expr.schemas import check_names, format_schema
from dstream.expr.syntax import Tree, select_node
from dstream.expr.trees import columns_in
from dstream.planner import nodes
from dstream.planner.nodes import PlanNode, Values
from dstream.sql.binder import Names
from dstream.sql.column_pruning import columns_used
from dstream.sql.errors import translating, unsupported, within
from dstream.sql.macros import macros_for
from dstream.sql.ordering import view_order
from dstream.sql.relations import Relation, told_apart
from dstream.sql.selects import Select
from dstream.sql.set_operations import as_select, combined
from dstream.sql.sources import FromClause
from dstream.sql.subqueries import Lookups, Scopes, Subqueries, Unnester
from dstream.sql.tables import StaticTables
from dstream.sql.validator import ValidatedQuery, folded, validate


def plan_query(text: str, inputs: Mapping[str, Callable[[], PlanNode]]) -> tuple[PlanNode, dict[PlanNode, str]]:
    """The plan of a query over those of its inputs that it reads, and the names that it gives to stateful nodes."""
    by_name = {folded(name): read for name, read in inputs.items()}
    if len(by_name) < len(inputs) or any(name.startswith(PREFIX) for name in by_name):
        raise codes.INVALID_NAME(f"sql was given names that differ only in letter case, or begin with {PREFIX}.")
    with translating(text):
        validated = validate(text, by_name)
        return _compile(validated.text, validated, {name: by_name[name]() for name in sorted(validated.inputs)})


def _compile(
    text: str, validated: ValidatedQuery, inputs: Mapping[str, PlanNode]
) -> tuple[PlanNode, dict[PlanNode, str]]:
    schemas = {name: given.schema for name, given in inputs.items()}
    try:
        names, kinds = zip(
            *column_types(f"FROM query({literal(text)})", macros_for(*validated.windows), **schemas), strict=True
        )
    except SqlError as error:
        if "query_table" in str(error):
            raise codes.INVALID_EXPRESSION(
                "sql: a window function's first argument is also the name of a table or a column to its left.",
                "Put it in single quotes, as in tumble('clicks', t, INTERVAL 10 SECOND).",
            ) from None
        if validated.windows and "'date_trunc(" in str(error) and "date_trunc" not in text.lower():  # The macros' own.
            raise codes.INVALID_EXPRESSION(
                "sql: a window function's second argument is not a timestamp or a date.",
                "Give the stream's event time. To make one of text or a number, cast it before withWatermark.",
            ) from None
        listed = "; ".join(f"{name}({format_schema(schema)})" for name, schema in schemas.items())
        raise codes.INVALID_EXPRESSION(f"sql: {error}", f"The columns are: {listed}") from None
    check_names(shown := told_apart(names))
    compiler = _Compiler(validated, inputs)
    if compiler.tables.suffice(validated.root):
        raise unsupported(
            "FROM", "the query reads no stream", "Pass a TableStream, or run the query with DuckDB itself."
        )
    result = compiler.query(validated.root)
    values = [column.value for column in result.columns]
    if (ours := result.kinds(*values)) != list(kinds):
        raise unsupported(
            "SELECT",
            f"the stream's columns would be ({', '.join(ours)}), and DuckDB's are ({', '.join(kinds)})",
            "List the columns, and cast those that differ.",
        )
    with within("SELECT"):
        items = dict(zip(shown, values, strict=True))
        rows = result.projected(items).stream
        return nodes.Query(rows, view_order(validated.root, result, items, rows)), compiler.names


class _Compiler:
    """A CTE is compiled once, when it is first read, so all who read it share its steps and its state."""

    def __init__(self, validated: ValidatedQuery, inputs: Mapping[str, PlanNode]) -> None:
        self._ctes, self._inputs, self._reads = validated.ctes, inputs, validated.reads
        self.tables = StaticTables(
            validated, {name: given.rows for name, given in inputs.items() if isinstance(given, Values)}
        )
        lookups = Lookups(self.tables, lambda item: self._source(select_node(from_table=item)).columns)
        self._unnester = Unnester(validated, inputs, self.tables, self.query, self._source)
        scopes = Scopes(validated, inputs, self._unnester.named)
        self.subqueries = Subqueries(self.tables, scopes, lookups, self._unnester)
        self.used = columns_used(validated)
        self.names: dict[PlanNode, str] = {}
        self._compiled: dict[tuple[str, ...], Relation] = {}

    def query(self, node: Tree, outer: Sequence[Tree] = ()) -> Relation:
        if self.tables.suffice(node):
            try:
                return Relation.of(*self.tables.evaluate(node))
            except SqlError as error:
                remedy = "Such a part is run once, so it cannot use the row of a stream beside it. Use JOIN ... ON."
                raise unsupported("a part that reads only tables", str(error), remedy) from None
        if node["type"] == "SELECT_NODE":
            return Select(self, node, outer).relation()
        if node["modifiers"]:
            return self.query(as_select(node))
        with within(node["setop_type"].removesuffix("_BY_NAME")):
            return combined(node, [self.query(child) for child in node["children"]], self.subqueries)

    def named(self, name: str, outer: Sequence[Tree] = ()) -> Relation:
        if name not in self._ctes:
            return self._unnester.named.get(name) or Relation.of(self._inputs[name])
        label, entry = self._ctes[name]
        node, aliases = entry["value"]["query_node"], entry["value"]["aliases"]
        ranks = {item["alias"].lower() for item in node.get("select_list", ()) if item["class"] == "WINDOW"}
        outer = [part for part in outer if not aliases and ranks & columns_in(part)]
        if (key := (name, *map(bare, outer))) not in self._compiled:
            found = self.query(node, outer)
            self._compiled[key] = found.aliased("", aliases[: len(found.columns)])
            if entry["value"]["materialized"] == "CTE_MATERIALIZE_ALWAYS" and found.is_stream:
                self._name(found.stream, label)
        return self._compiled[key]

    def _source(self, select: Tree) -> Relation:
        """The rows of a SELECT's FROM that meet its WHERE."""
        clause = FromClause(self, select)
        rows = clause.read()
        return clause.filtered(rows, Names(rows.columns, self.subqueries.bind))

    def reads_upserts(self, tree: Tree) -> bool:
        read = [self._inputs[name] for name in self._reads(tree) if name in self._inputs]
        return any(
            isinstance(node, nodes.Upsert | nodes.Changelog) for node in inputs_first(read, lambda node: node.inputs)
        )

    def _name(self, node: PlanNode, name: str) -> None:
        """Name the query's latest node that keeps state, if this one follows any."""
        while node not in self._inputs.values() and not isinstance(node, nodes.Union):
            is_join = isinstance(node, nodes.Join) and node.has_table
            if not (is_join or isinstance(node, nodes.Filter | nodes.Project | nodes.Watermark)):
                self.names.setdefault(node, name)
                return
            node = node.inputs[0]
