"""What the names in an expression stand for, by DuckDB's rules. DuckDB has bound the whole query by then.

A bound expression reads only the stream's own columns, so nothing after this knows of tables, aliases or letter case.
"""

from collections.abc import Callable, Mapping, Sequence

import pyarrow as pa

from dstream.core import codes
from dstream.core.columns import PREFIX
from dstream.core.errors import JobError
from dstream.expr.calls import bare, reference, rewrite
from dstream.expr.syntax import Tree, is_aggregate, walk
from dstream.expr.trees import column_of, filled
from dstream.sql.errors import unsupported
from dstream.sql.relations import Column, Relation

_CLOCKS = {
    "current_timestamp": "now()",
    "current_date": "today()",
    "current_time": "get_current_time()",
    "localtimestamp": "current_localtimestamp()",
    "localtime": "current_localtime()",
}
_NAMES_FIELDS = frozenset(["struct_pack", "struct_insert", "struct_update", "union_value"])


class UnknownName(JobError):
    """A name is not in scope."""

    code = "COLUMN_NOT_FOUND"


class Names:
    """A name is a column, or else one of `aliases`.

    Outside aggregates, the aliases in `preferred` come before the columns. `lookup` binds a subquery.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        lookup: Callable[[Tree, "Names"], Tree],
        aliases: Mapping[str, Tree] | None = None,
        preferred: frozenset[str] = frozenset(),
    ) -> None:
        self._columns, self._lookup = columns, lookup
        self._aliases, self._preferred = {} if aliases is None else aliases, preferred

    def bind(self, tree: Tree) -> Tree:
        """The expression over the stream's columns, without its alias."""
        return {**self._bind(tree, {}, self._preferred), "alias": ""}

    def knows(self, tree: Tree) -> bool:
        """Whether all of an expression's names are in scope."""
        try:
            self.bind(tree)
        except UnknownName:
            return False
        return True

    def has_qualified(self, path: Sequence[str]) -> bool:
        """Whether a dotted name, in lower case, begins with a table and one of its columns."""
        return any((column.table.lower(), column.name.lower()) == tuple(path[:2]) for column in self._columns)

    def column(self, path: Sequence[str]) -> tuple[Column, Sequence[str]] | None:
        """The column that a dotted name begins with, and the fields that follow."""
        first, second, *_ = (*map(str.lower, path), None)
        for column in self._columns:
            if (column.table.lower(), column.name.lower()) == (first, second):
                return column, path[2:]
        found = [column for column in self._columns if column.starred and column.name.lower() == first]
        if len(found) > 1:
            raise unsupported(f"the name {path[0]}", "several tables have it", "Put its table's name before it.")
        return (found[0], path[1:]) if found else None

    def _bind(self, tree: Tree, parameters: Mapping[str, str], preferred: frozenset[str]) -> Tree:
        def replace(node: Tree) -> Tree | None:
            if node["class"] == "COLUMN_REF":
                return self._value(node["column_names"], parameters, preferred)
            if node["class"] == "SUBQUERY":
                return self._lookup(node, self)
            if node["class"] == "STAR":
                raise unsupported(bare(node), "it cannot be part of an expression over a stream", "Name each column.")
            if node["class"] == "LAMBDA" and node["syntax_type"] == "LAMBDA_KEYWORD":
                own = [name.lower() for part in walk(node["lhs"]) if (name := column_of(part))]
                first = len(set(parameters.values()))
                hidden = {f" {name}": parameters[name] for name in own if name in parameters}
                inner = {**parameters, **hidden, **{name: f"{PREFIX}x{at}" for at, name in enumerate(own, first)}}
                return {**node, **{part: self._bind(node[part], inner, preferred) for part in ("lhs", "expr")}}
            if node["class"] == "TYPE":
                path = [part.upper() for part in node["qualified_name"]["path"]]
                children = self._bind(node["children"], {}, frozenset())
                return {**node, "type_name": path[-1], "qualified_name": {"path": path}, "children": children}
            if node["class"] in ("FUNCTION", "WINDOW"):
                call = plain_call(node)
                inside = frozenset() if is_aggregate(call) else preferred
                return {key: self._bind(value, parameters, inside) for key, value in call.items()}
            return None

        return rewrite(tree, replace)

    def _value(self, path: Sequence[str], parameters: Mapping[str, str], preferred: frozenset[str]) -> Tree:
        first = path[0].lower()
        if first in parameters:
            return _fields(reference(parameters[first]), path[1:])
        if len(path) == 1 and first in preferred:
            return self._aliases[first]
        if found := self.column(path):
            return _fields(found[0].value, found[1])
        if len(path) == 1 and (first in self._aliases or first in _CLOCKS):
            return self._aliases.get(first) or filled(_CLOCKS[first])
        cause = f"sql refuses the name {'.'.join(path)}: it is not a column here."
        raise UnknownName(cause, "Name a column instead.", code=codes.UNSUPPORTED_QUERY.name)


def output_name(item: Tree, names: Names) -> str:
    """The name that DuckDB gives an item of a select list."""
    if item["alias"] or item["class"] != "COLUMN_REF":
        return item["alias"] or bare(item)
    found = names.column(item["column_names"])
    return found[0].name if found and not found[1] else item["column_names"][-1]


def expand(star: Tree, relation: Relation, names: Names) -> list[tuple[str, Tree]]:
    """The name and the value of each column that `*` stands for."""
    if star["columns"] or star["expr"]:
        raise unsupported(
            bare(star), "columns cannot be chosen by a pattern", "Use *, with EXCLUDE, or name each column."
        )
    table = star["relation_name"].lower()
    columns = [column for column in relation.columns if (column.table.lower() == table if table else column.starred)]
    if not columns:
        value = names.bind(reference(table))
        kind = relation.rows.schema.field(name).type if (name := column_of(value)) in relation.names else None
        if kind is None or not pa.types.is_struct(kind):
            raise unsupported(bare(star), "it is not a table or a struct column", "Name each field.")
        columns = [Column(table, field.name, _fields(value, [field.name])) for field in kind]
    excluded = [{"table": "", "column": name} for name in star["exclude_list"]] + star["qualified_exclude_list"]
    replaced = {entry["key"].lower(): entry for entry in star["replace_list"]}
    if not table and any(entry["table"] for entry in excluded) and not all(c.starred for c in relation.columns):
        raise unsupported(
            bare(star), "it excludes by table after a join with USING", "Name each column, or join with ON."
        )
    items = []
    for column in (column for column in columns if not any(_means(entry, column) for entry in excluded)):
        name = next((entry["value"] for entry in star["rename_list"] if _means(entry["key"], column)), column.name)
        if entry := replaced.get(column.name.lower()):
            if sum(other.name.lower() == column.name.lower() for other in columns) > 1:
                raise unsupported(bare(star), f"several tables have {column.name}", "Write table.* for each table.")
            items.append((entry["key"], names.bind(entry["value"])))
        else:
            items.append((name, column.value))
    return items


def _means(entry: Tree, column: Column) -> bool:
    return entry["column"].lower() == column.name.lower() and entry["table"].lower() in ("", column.table.lower())


def _fields(value: Tree, fields: Sequence[str]) -> Tree:
    for name in fields:
        access = filled("(x).y", x=value)
        constant = {**access["children"][1], "literal": {"kind": "STRING", "text": name}}
        value = {**access, "children": [access["children"][0], constant]}
    return value


def plain_call(node: Tree) -> Tree:
    """`x.f()` as `f(x)`, in lower case, and with the names that fields would take from their columns spelled out."""
    *path, function = node["qualified_name"]["path"]
    function, arguments = function.lower(), node["arguments"]
    if path and [part.lower() for part in path] not in (["main"], ["system", "main"]):
        arguments = [{"name": "", "expression": reference(*path)}, *arguments]
    if function in _NAMES_FIELDS:
        first = function in ("struct_insert", "struct_update")
        arguments = [*arguments[:first], *map(_named, arguments[first:])]
    plain = {"function_name": function, "schema": "", "catalog": "", "qualified_name": {"path": [function]}}
    return {**node, **plain, "arguments": arguments}


def _named(argument: Tree) -> Tree:
    value = argument["expression"]
    name = argument["name"] or value["alias"] or value.get("column_names", [""])[-1]
    return {"name": name, "expression": {**value, "alias": name}}
