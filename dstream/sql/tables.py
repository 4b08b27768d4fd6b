"""The parts of a query that read no stream. DuckDB runs each once, as the job is built, so any SQL will do there."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from dstream.expr.calls import bare
from dstream.expr.database import CLOCK_WORDS, query
from dstream.expr.queries import column_types
from dstream.expr.syntax import Tree, select_node, unparse_query, walk
from dstream.expr.trees import column_of, varies
from dstream.planner.nodes import Values
from dstream.sql.errors import unsupported
from dstream.sql.macros import macros_for
from dstream.sql.validator import ValidatedQuery, parts_of

MOST_NEW_ROWS = 10_000_000
"""How many rows such a part may give, beyond those that it reads."""


def run(sql: str, tables: Mapping[str, pa.Table], macros: str = "") -> pa.Table:
    """The rows of a query, unless they are too many to hold."""
    most = MOST_NEW_ROWS + sum(table.num_rows for table in tables.values())
    rows = query(f"{macros}SELECT * FROM ({sql}) LIMIT {most + 1}", **tables)
    if rows.num_rows > most:
        raise unsupported(
            "a part that reads only tables",
            f"it gives over {MOST_NEW_ROWS:,} rows more than it reads",
            "Join each table with the stream, rather than the tables with each other.",
        )
    return rows


class StaticTables:
    """The tables that a query was given, and the running of its parts over them."""

    def __init__(self, validated: ValidatedQuery, tables: Mapping[str, pa.Table]) -> None:
        self._validated, self._tables = validated, tables

    def suffice(self, tree: Tree) -> bool:
        """Whether a part of the query reads nothing else."""
        return all(name in self._tables or name in self._validated.ctes for name in self._validated.reads(tree))

    def types(self, node: Tree) -> list[tuple[str, str]]:
        """The name and the SQL type of each column of a query. Raises `SqlError` if it does not stand alone."""
        whole, macros, tables = self._whole(node)
        return column_types(unparse_query(whole), macros, **{name: table.schema for name, table in tables.items()})

    def evaluate(self, node: Tree) -> tuple[Values, list[str]]:
        """A query's rows, and the SQL types of its columns."""
        whole, macros, tables = self._whole(node)
        clocks = [part for part in walk(whole) if (column_of(part) or "").lower() in _KEYWORDS]
        if clocks or varies(whole):
            call = clocks[0] if clocks else [part for part in walk(whole) if varies(part)][-1]
            raise unsupported(
                f"{bare(call)} in a part that reads no stream",
                "it would be worked out only once, as the job is built",
                "Move it to the select list that reads the stream.",
            )
        return Values(run(unparse_query(whole), tables, macros)), [kind for _, kind in self.types(node)]

    def _whole(self, node: Tree) -> tuple[Tree, str, dict[str, pa.Table]]:
        reads = self._validated.reads(node)
        outer = [entry for name, (_, entry) in self._validated.ctes.items() if name in reads]
        own = {entry["key"] for part in parts_of([node, outer]) for entry in part.get("cte_map", {}).get("map", ())}
        ctes = [entry for entry in outer if entry["key"] not in own]
        whole = select_node(cte_map={"map": ctes}, from_table=subquery(node))
        tables = {name: table for name, table in self._tables.items() if name in reads}
        return whole, macros_for(*self._validated.windows), tables


_KEYWORDS = frozenset(word for word in CLOCK_WORDS if word.startswith(("current_", "local")))


def subquery(node: Tree, alias: str = "", columns: Sequence[str] = ()) -> Tree:
    """A query as an item of FROM."""
    statement = {"node": node, "named_param_map": []}
    return {"type": "SUBQUERY", "alias": alias, "sample": None, "subquery": statement, "column_name_alias": [*columns]}
