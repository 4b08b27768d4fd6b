"""The methods of the data types and of Row. Each result is compared as the text of a literal."""

import pickle

_DDL = [
    "int", "LONG", "decimal(5, 2)", "numeric", "array<map<string, array<real>>>", "struct<a:int, `b c` string>",
    "a INT NOT NULL, b: TIMESTAMP_NTZ COMMENT 'why'", "date date, timestamp timestamp", "interval day to minute",
    "interval string", "`a``b` binary", "struct<>", "void", "a", "a int,", "a integr", "array<int", "decimal(39,0)", "",
    "a struct<b: array<struct<c: short>>, d: map<byte, decimal(3)>>",
]  # fmt: skip
_SCHEMA = f"T.StructType.fromDDL({_DDL[-1]!r}).add('e f', 'long', False, {{'k': 1}}).add('g', T.DayTimeIntervalType(1))"
_METHODS = ["simpleString()", "json()", "treeString()", "treeString(2)", "toDDL()", "fieldNames()", "toNullable()"]
_ROW = "T.Row(b=1, a=[T.Row(c={'k': T.Row(d=None)})])"
_VALUES = [
    *(f"T.DataType.fromDDL({text!r})" for text in _DDL),
    *(f"{_SCHEMA}.{method}" for method in _METHODS),
    *(f"{_SCHEMA}[{key}]" for key in ["1", "'g'", "1:"]),
    f"T.StructType.fromJson({_SCHEMA}.jsonValue()) == {_SCHEMA}",
    "[kind().typeName() for kind in (T.ByteType, T.IntegerType, T.LongType, T.DecimalType, T.NullType, T.StructType)]",
    "T.ArrayType(T.StringType()) == T.ArrayType(T.StringType(), False)",
    *(f"{_ROW}{use}" for use in ["", ".asDict()", ".asDict(True)", ".a[0].c", "['b']", "[-1:]", ".z", "['z']"]),
    f"pickle.loads(pickle.dumps({_ROW}))",
    f"('a' in {_ROW}, 1 in {_ROW}, 1 in T.Row(1), T.Row(a=1) == T.Row(b=1), hasattr({_ROW}, 'z'))",
    *["T.Row('a', 'b')", "T.Row('a', 'b')(1, 2)", "T.Row('a')(1, 2)", "T.Row(1, a=2)", "T.Row(1).asDict()", "T.Row()"],
    *["bool(c('a'))", "list(c('a'))", "c('a').otherwise(1)", "c('a').substr(1, c('b'))"],
]
NAMES = {"pickle": pickle}
SCHEMA, ROWS = "i int", [(1,)]
CASES = [f"F.lit(repr({value}))" for value in _VALUES]
