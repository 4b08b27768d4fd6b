"""The allow-list that a query passes before DuckDB binds any of it, and its limits of size.

What is not known here is refused. So a query reads only what it is given: no file, setting or catalog. Each CTE gets a
name of its own on the way, so that nothing after this has to think of their scopes.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dstream.core import codes
from dstream.core.columns import PREFIX
from dstream.core.errors import JobError
from dstream.expr.calls import reference
from dstream.expr.database import CLOCK_WORDS
from dstream.expr.syntax import Tree, parse_query
from dstream.expr.trees import column_of, function_of, varies
from dstream.expr.udfs import in_scope
from dstream.graph.graph import digest
from dstream.sql.errors import unsupported
from dstream.sql.macros import WINDOW_FUNCTIONS
from dstream.sql.system_time import attach_clauses, without_clauses

MOST_CHARACTERS, MOST_LEVELS, MOST_PARTS = 100_000, 64, 50_000
"""Levels are counted with each CTE and alias written out where it is used. So are parts, as DuckDB binds them: it binds
a CTE only once, unless that is NOT MATERIALIZED."""

_GENERATORS = frozenset(["range", "generate_series", "unnest"])
_CLASSES = "BETWEEN CASE CAST COLUMN_REF COMPARISON CONJUNCTION CONSTANT FUNCTION LAMBDA OPERATOR STAR SUBQUERY TYPE"
_EXPRESSIONS = frozenset([*_CLASSES.split(), "WINDOW"])
_PARTS = {
    "SELECT_NODE": "modifiers cte_map select_list from_table where_clause group_expressions group_sets "
    "aggregate_handling having qualify",
    "SET_OPERATION_NODE": "modifiers cte_map setop_type setop_all children",
    "BASE_TABLE": "alias table_name column_name_alias qualified_name as_of",
    "SUBQUERY": "alias subquery column_name_alias",
    "JOIN": "left right condition join_type ref_type using_columns is_implicit nearest_count nearest_order_type",
    "TABLE_FUNCTION": "alias function column_name_alias with_ordinality",
    "EXPRESSION_LIST": "alias values",
    "EMPTY": "",
    "DISTINCT_MODIFIER": "distinct_on_targets",
    "ORDER_MODIFIER": "orders",
    "LIMIT_MODIFIER": "limit offset limit_type",
    **dict.fromkeys(["ASCENDING", "DESCENDING", "ORDER_DEFAULT"], "null_order expression"),
}
_WORDS = {
    "RECURSIVE_CTE_NODE": "WITH RECURSIVE",
    "SHOW_REF": "DESCRIBE, SHOW or SUMMARIZE",
    "POSITIONAL_REFERENCE": "a column's #number",
    "PARAMETER": "a parameter",
    "sample": "SAMPLE",
    "at_clause": "AT",
    **dict.fromkeys(["schema_name", "catalog_name"], "a table of a schema"),
}
_LOOKS_OUTSIDE = re.compile(
    r"_.*|pg_.*|has_\w+_privilege|current_.*|inet_\w+_(addr|port)|json_serialize_plan|getenv|getvariable|get_block_size"
    r"|in_search_path|index_key|txid_current|format_type|alias"
)
_RANDOM = frozenset(["random", "uuid", "uuidv4", "uuidv7", "gen_random_uuid"])

_Size = tuple[int, int]
"""Levels and parts."""


@dataclass
class ValidatedQuery:
    """`ctes` has each CTE's given name and entry under its own name, and after every CTE that it reads."""

    text: str = ""
    """As DuckDB can parse it."""
    root: Tree = field(default_factory=dict)
    ctes: dict[str, tuple[str, Tree]] = field(default_factory=dict)
    inputs: set[str] = field(default_factory=set)
    windows: set[str] = field(default_factory=set)

    def reads(self, tree: Tree) -> set[str]:
        """The inputs and the CTEs that a part of the query reads, itself or through CTEs."""
        found: set[str] = set()
        waiting = [tree]
        while waiting:
            new = set(filter(None, map(_table_read, parts_of(waiting.pop())))) - found
            found |= new
            waiting += [self.ctes[name][1] for name in new if name in self.ctes]
        return found


def validate(text: str, inputs: Collection[str]) -> ValidatedQuery:
    """Parse and check a query over `inputs`, whose names are `folded`."""
    if not isinstance(text, str):
        raise codes.INVALID_ARGUMENT(
            f"sql takes a query's text, not {type(text).__name__}.", 'For example: "SELECT * FROM clicks".'
        )
    if len(text) > MOST_CHARACTERS:
        raise _too_large(f"has over {MOST_CHARACTERS:,} characters")
    if "\0" in text:
        raise codes.PARSE_ERROR("sql cannot parse the query: it holds a NUL character.", "Write chr(0).")
    vetter = _Vetter()
    vetter.found.text, clauses = without_clauses(text)
    vetter.found.root = parse_query(vetter.found.text, "sql")
    attach_clauses(parts_of(vetter.found.root), clauses)
    levels, parts = vetter.visit(vetter.found.root, {name: name for name in inputs}, {}, 0)
    _checked((levels, parts + vetter.shared_parts))
    return vetter.found


def folded(name: str) -> str:
    """A table's name as DuckDB compares it, which ignores the case of ASCII letters alone."""
    return name.encode().lower().decode()


def parts_of(tree: Any) -> Iterator[Tree]:
    """Every expression, table and query in a tree."""
    stack = [tree]
    while stack:
        if isinstance(item := stack.pop(), dict):
            if "type" in item:
                yield item
            stack.extend(item.values())
        elif isinstance(item, list):
            stack.extend(item)


def _table_read(node: Tree) -> str | None:
    if node["type"] == "TABLE_FUNCTION" and (call := function_of(node["function"]))[0] in WINDOW_FUNCTIONS:
        return column_of(call[1][0])
    return node["table_name"] if node["type"] == "BASE_TABLE" else None


class _Vetter:
    """`tables` maps the names in scope to their own names, and `aliases` has the size of each alias in scope."""

    def __init__(self) -> None:
        self.found, self._names = ValidatedQuery(), set[str]()
        self._sizes: dict[str, _Size] = {}
        self.shared_parts = 0

    def visit(self, item: Any, tables: Mapping[str, str], aliases: Mapping[str, _Size], depth: int) -> _Size:
        if not isinstance(item, dict | list):
            return 0, 0
        if isinstance(item, list) or "type" not in item:
            children = item if isinstance(item, list) else item.values()
            return _together([self.visit(child, tables, aliases, depth) for child in children])
        _checked((depth, 0))
        (_check_expression if "class" in item else _check_part)(item)
        for entry in item.get("cte_map", {}).get("map", ()):
            tables = {**tables, **self._define(entry, tables, depth + 1)}
        sizes = [self._read(item, tables), aliases.get((item.get("column_names") or [""])[-1].lower(), (0, 0))]
        if item["type"] == "SELECT_NODE":
            sizes.append(self.visit(item["from_table"], tables, {}, depth + 1))
            aliases = {}
            for part in item["select_list"]:
                sizes.append(self.visit(part, tables, aliases, depth + 1))
                aliases.update({part["alias"].lower(): sizes[-1]} if part["alias"] else {})
        rest = [value for key, value in item.items() if key not in ("cte_map", "from_table", "select_list")]
        levels, parts = _together([*sizes, self.visit(rest, tables, aliases, depth + 1)])
        return _checked((levels + 1, parts + 1))

    def _define(self, entry: Tree, tables: Mapping[str, str], depth: int) -> dict[str, str]:
        given = entry["key"]
        choices = (f"{PREFIX}cte{number}_{digest(folded(given))}" for number in itertools.count())
        name = next(choice for choice in choices if choice not in self._names)
        self._names.add(name)
        levels, parts = self.visit(entry["value"], tables, {}, depth)
        is_inlined = entry["value"]["materialized"] == "CTE_MATERIALIZE_NEVER"
        self._sizes[name] = levels, parts if is_inlined else 0
        self.shared_parts += 0 if is_inlined else parts
        entry["key"], self.found.ctes[name] = name, (given, entry)
        return {folded(given): name}

    def _read(self, node: Tree, tables: Mapping[str, str]) -> _Size:
        if node["type"] == "BASE_TABLE":
            name = self._find(node["table_name"], tables)
            node.update(alias=node["alias"] or node["table_name"], table_name=name, qualified_name={"path": [name]})
            return self._sizes.get(name, (0, 0))
        if node["type"] != "TABLE_FUNCTION":
            return 0, 0
        function, arguments = function_of(node["function"])
        if function not in WINDOW_FUNCTIONS | _GENERATORS or len(node["function"]["qualified_name"]["path"]) > 1:
            raise unsupported(
                f"FROM {function}()",
                f"the table functions are {', '.join(sorted(WINDOW_FUNCTIONS | _GENERATORS))}",
                "Read files with fileStream(), or into a pandas or Arrow table, and pass that by name.",
            )
        if function in _GENERATORS:
            return 0, 0
        given = (column_of(arguments[0]) or arguments[0].get("literal", {}).get("text")) if arguments else None
        if given is None or any(argument["name"] for argument in node["function"]["arguments"]):
            raise unsupported(
                f"FROM {function}()",
                "its arguments go by position, and the first is the name of a stream or a CTE",
                "Write it like tumble(clicks, t, INTERVAL 10 SECOND).",
            )
        self.found.windows.add(function)
        node["function"]["arguments"][0]["expression"] = reference(name := self._find(given, tables))
        return self._sizes.get(name, (0, 0))

    def _find(self, given: str, tables: Mapping[str, str]) -> str:
        if (name := tables.get(folded(given))) is None:
            raise codes.TABLE_NOT_FOUND(
                f"sql finds no stream, table or CTE named {given!r}.",
                f"Pass it by name, as in ssc.sql(query, clicks=stream). The names are: {', '.join(tables) or 'none'}",
            )
        if "." in given:  # DuckDB may take it for a file's.
            raise unsupported(f"the name {given!r}", "a table's name cannot hold a dot", "Give it another.")
        if name not in self._names:
            self.found.inputs.add(name)
        return name


def _check_part(node: Tree) -> None:
    kind = node["type"]
    unknown = [key for key, value in node.items() if value and key not in ("type", *_PARTS.get(kind, "").split())]
    unknown = [key for key in unknown if not key.startswith("query_location")]
    if kind not in _PARTS or unknown:
        raise _unknown(unknown[0] if kind in _PARTS else kind)


def _check_expression(node: Tree) -> None:
    if node["class"] not in _EXPRESSIONS:
        raise _unknown(node["class"])
    if node["class"] == "TYPE" and any(child["alias"].lower() == "collation" for child in node["children"]):
        raise _unknown("COLLATE")
    name, arguments = function_of(node)
    if name == "age" and len(arguments) + len(node["qualified_name"]["path"]) < 3:
        raise unsupported(
            "age() of one time", "it reads the machine's clock, and not the batch's", "Give it two times."
        )
    is_volatile = node["class"] == "FUNCTION" and varies({**node, "arguments": [], "filter": None, "order_bys": None})
    if name not in CLOCK_WORDS | _RANDOM and name not in in_scope() and (is_volatile or _LOOKS_OUTSIDE.fullmatch(name)):
        raise unsupported(f"{name}()", "its value does not follow from the rows", "Pass the value in a table instead.")


def _unknown(kind: str) -> JobError:
    remedy = "Compare lower(text) instead." if kind == "COLLATE" else "Write the query without it."
    return unsupported(_WORDS.get(kind, kind.replace("_", " ").upper()), "it is not part of SQL over streams", remedy)


def _together(sizes: list[_Size]) -> _Size:
    return max((levels for levels, _ in sizes), default=0), sum(parts for _, parts in sizes)


def _checked(size: _Size) -> _Size:
    if size[0] > MOST_LEVELS:
        raise _too_large(f"is nested over {MOST_LEVELS} levels deep")
    if size[1] > MOST_PARTS:
        raise _too_large(f"has over {MOST_PARTS:,} parts, with its aliases and NOT MATERIALIZED CTEs written out")
    return size


def _too_large(cause: str) -> JobError:
    return unsupported(
        "the query", f"it {cause}", "Split it: what one call of sql() returns can be passed to the next."
    )
