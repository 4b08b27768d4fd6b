"""`show`: rows as a table of text."""

import re
from collections.abc import Sequence

from dstream.expr.database import literal
from dstream.spark.expressions.casts import cast
from dstream.spark.expressions.values import BINARY, STRING, Scope, Value, value_of, variable
from dstream.spark.relations.building import table_of
from dstream.spark.relations.ordering import limit
from dstream.spark.relations.relation import Relation
from dstream.spark.relations.selection import project
from dstream.spark.sql import types as T

_ESCAPES = str.maketrans({"\n": r"\n", "\r": r"\r", "\t": r"\t", "\f": r"\f", "\b": r"\b", "\v": r"\v", "\a": r"\a"})
_WIDE = re.compile(
    "[\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\ufe10-\ufe19\ufe30-\ufe6f\uff00-\uff60\uffe0-\uffe6]"
)


def show_string(relation: Relation, count: int = 20, truncate: int = 20, vertical: bool = False) -> str:
    """The text for the first `count` rows. A cell is cut to `truncate` characters and set right, unless that is 0."""
    count, scope = min(max(count, 0), 2**31 - 2), relation.scope
    first = limit(relation, count + 1)
    columns = map(value_of, first.shown)
    values = [Value(_text(each, scope), STRING, name="cell", children=(cast(each, STRING, scope),)) for each in columns]
    table = table_of(project(first, values, "show"))
    cells = [column.to_pylist() for column in table.columns[: len(values)]]
    rows = [[_cut(column[at].translate(_ESCAPES), truncate) for column in cells] for at in range(len(table))]
    names = [each.name.translate(_ESCAPES) for each in first.shown]
    text = _records(names, rows[:count]) if vertical else _grid(names, rows[:count], truncate > 0)
    return text + (f"only showing top {count} row{'s' * (count != 1)}" if len(rows) > count else "")


def _text(value: Value, scope: Scope) -> str:
    """As a cast to a string gives it, but with NULL in capitals and bytes in hexadecimal."""
    kind, each = value.type, variable(value)

    def listed(items: str, shown: str, opening: str, closing: str) -> str:
        return f"'{opening}' || array_to_string(list_transform({items}, lambda {each}: {shown}), ', ') || '{closing}'"

    def part(of: object, name: str, kind: T.DataType) -> str:
        return _text(Value(f"struct_extract({of}, {literal(name)})", kind), scope)

    if isinstance(kind, T.ArrayType):
        sql = listed(value.sql, _text(Value(each, kind.elementType), scope), "[", "]")
    elif isinstance(kind, T.MapType):
        entry = f"{part(each, 'key', kind.keyType)} || ' -> ' || {part(each, 'value', kind.valueType)}"
        sql = listed(f"map_entries({value})", entry, "{", "}")
    elif isinstance(kind, T.StructType):
        sql = f"'{{' || concat_ws(', ', {', '.join(part(value, f.name, f.dataType) for f in kind)}) || '}}'"
    elif kind == BINARY:
        sql = rf"'[' || rtrim(regexp_replace(hex({value}), '(..)', '\1 ', 'g')) || ']'"
    else:
        sql = cast(value, STRING, scope).sql
    return f"CASE WHEN {value} IS NULL THEN 'NULL' ELSE {sql} END"


def _cut(cell: str, most: int) -> str:
    if not 0 < most < len(cell):
        return cell
    return cell[:most] if most < 4 else f"{cell[: most - 3]}..."


def _width(text: str) -> int:
    """Java counts a character beyond the basic plane twice."""
    return len(text.encode("utf-16-le")) // 2 + len(_WIDE.findall(text))


def _padded(text: str, width: int, *, right: bool = False) -> str:
    space = " " * (width - _width(text))
    return space + text if right else text + space


def _grid(names: Sequence[str], rows: Sequence[Sequence[str]], right: bool) -> str:
    widths = [max(3, *map(_width, column)) for column in zip(names, *rows, strict=True)]
    rule = f"+{'+'.join('-' * width for width in widths)}+\n"
    head, *body = (
        f"|{'|'.join(_padded(cell, width, right=right) for cell, width in zip(row, widths, strict=True))}|\n"
        for row in (names, *rows)
    )
    return "".join([rule, head, rule, *body, rule])


def _records(names: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    left = max([3, *map(_width, names)])
    right = max([3, *(_width(cell) for row in rows for cell in row)])
    lines = []
    for at, row in enumerate(rows):
        lines.append(f"-RECORD {at}".ljust(left + right + 5, "-"))
        lines += [f" {_padded(name, left)} | {_padded(cell, right)} " for name, cell in zip(names, row, strict=True)]
    return "".join(f"{line}\n" for line in lines) or "(0 rows)"
