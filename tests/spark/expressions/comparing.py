"""Comparing expressions with PySpark: the name, the type, and for each row the value or that it fails.

A module `cases_X.py` here has `CASES`, a list of Python source for a Column, which may use `F`, `T`, `Window`, `c`
(that is, `F.col`), `e` (`F.expr`), `datetime`, `Decimal` and whatever the module's `NAMES` has. It may have `SETTINGS`
(a list of Spark settings to run every case under), and its own `SCHEMA` and `ROWS`. `record.py` saves PySpark's
answers in `X.json`, and a test asserts that `differences(cases_X)` is empty. A case that we refuse by design goes in
the module's `UNSUPPORTED` too. This module imports neither implementation until it is asked to.
"""

import datetime
import json
from decimal import Decimal
from pathlib import Path

SCHEMA = (
    "id int, b boolean, y tinyint, h smallint, i int, l bigint, f float, d double, m decimal(10,2), s string, "
    "n string, x binary, dt date, ts timestamp, ntz timestamp_ntz, a array<int>, w array<string>, "
    "p map<string,int>, r struct<u:int,v:string>"
)
_D, _T = datetime.date.fromisoformat, datetime.datetime.fromisoformat
_TIMES = [
    "2024-02-29 13:45:56.789",
    "1969-12-31 23:59:59",
    "1970-01-01",
    "2021-03-14 07:30:00.000001",
    "2000-12-31 23:00",
]
_COLUMNS = [
    [True, False, False, True, True],
    [3, -7, 0, 127, -128],
    [20, -300, 0, 32767, -32768],
    [7, -2, 0, 2**31 - 1, -(2**31)],
    [12345678901, -5, 0, 2**63 - 1, -(2**63)],
    [1.5, -0.1, 0.0, float("inf"), 1e10],
    [2.5, -1234.5678, 0.0, float("nan"), 1e-5],
    [Decimal(text) for text in ["12.50", "-0.05", "0.00", "99999999.99", "-7.45"]],
    ["Hello World", " a,b,,c ", "", "żółć 日本😀", "it's 100%_\\"],
    ["12", " -3 ", "0", "1.5", "abc"],
    [b"abc", b"12", b"", b"\xff\x00", "é".encode()],
    [_D(text[:10]) for text in _TIMES],
    [_T(text).replace(tzinfo=datetime.UTC) for text in _TIMES],
    [_T(text) for text in _TIMES],
    [[1, 2, 3], [3, None, 3], [], [-1], [5, 4]],
    [["a", "b"], ["b", None], [], [""], ["z", "a", "z"]],
    [{"a": 1, "b": 2}, {"a": None}, {}, {"": 0}, {"z": -1}],
    [(1, "x"), (None, "y"), (0, ""), (2, None), (None, None)],
]
ROWS = [*zip(range(5), *_COLUMNS, strict=True), (5, *[None] * len(_COLUMNS))]
FAILS, REFUSED = "<fails>", "<refused>"


def recording_of(module):
    return Path(module.__file__).with_name(module.__name__.rpartition("cases_")[2] + ".json")


def runs_of(module):
    """Each group of settings, with the prefix that its cases have in the recording."""
    return [(f"{json.dumps(each)} " if each else "", each) for each in getattr(module, "SETTINGS", [{}])]


def build(source, module, F, T, Window):
    names = {"F": F, "T": T, "Window": Window, "c": F.col, "e": F.expr, "datetime": datetime, "Decimal": Decimal}
    return eval(source, {**names, **getattr(module, "NAMES", {})})


def encode(value):
    """A collected value as JSON holds it. An instant is in the zone of the process, which is UTC."""
    if isinstance(value, dict):
        return {"map": sorted(([encode(key), encode(item)] for key, item in value.items()), key=repr)}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, bytes | bytearray):
        return f"0x{value.hex()}"
    return value if value is None or isinstance(value, int | str) else str(value)


def answer(source, module, settings):
    """Our answer, in the form of the recorded ones: the name, the type, whether it is nullable, and the values."""
    from dstream.core.errors import DStreamError
    from dstream.expr.database import SqlError
    from dstream.spark.expressions import storage
    from dstream.spark.expressions.ddl import parse_schema
    from dstream.spark.expressions.evaluation import evaluate
    from dstream.spark.expressions.resolver import resolve
    from dstream.spark.expressions.values import Scope, attributes_of
    from dstream.spark.sql import functions, types
    from dstream.spark.sql.window import Window

    schema = parse_schema(getattr(module, "SCHEMA", SCHEMA))
    if not hasattr(module, "_table"):
        module._table = storage.from_rows(getattr(module, "ROWS", ROWS), schema)
    zone, ansi = settings.get("spark.sql.session.timeZone", "UTC"), settings.get("spark.sql.ansi.enabled") != "false"
    try:
        value = resolve(build(source, module, functions, types, Window).node, Scope(attributes_of(schema), zone, ansi))
    except DStreamError as error:
        return "<unsupported>" if error.code == "UNSUPPORTED_FEATURE" else REFUSED

    def run(rows):
        try:
            column = evaluate([value], rows)[0]
        except (SqlError, DStreamError) as error:
            assert not str(error).startswith(("Binder", "Parser", "Catalog")), f"{source}: {error}\n{value.sql}"
            return [FAILS]
        assert column.type == storage.arrow_type(value.type), f"{source} gives {column.type}: {value.sql}"
        return encode(storage.to_python(column, value.type))

    values = run(module._table)
    if values == [FAILS] and not value.find("aggregate", "over"):
        values = [run(module._table.slice(at, 1))[0] for at in range(len(module._table))]
    return [value.name, value.type.simpleString(), value.nullable, values]


def _in_any_order(answer):
    """OVER sorts the rows, in an order of the engine's own."""
    is_sorted = isinstance(answer, list) and " OVER (" in answer[0]
    return [*answer[:3], sorted(answer[3], key=repr)] if is_sorted else answer


def differences(module, cases=None):
    """The cases whose answer is not PySpark's, each with both answers."""
    recorded, found = json.loads(recording_of(module).read_text()), []
    for prefix, settings in runs_of(module):
        for source in module.CASES if cases is None else cases:
            ours, theirs = answer(source, module, settings), recorded[prefix + source]
            if source in getattr(module, "UNSUPPORTED", ()) or (theirs == REFUSED and ours == "<unsupported>"):
                theirs = "<unsupported>"
            if _in_any_order(ours) != _in_any_order(theirs):
                found.append(f"{prefix}{source}\n    ours:  {ours}\n    Spark: {theirs}")
    return found
