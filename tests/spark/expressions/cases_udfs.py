"""Python functions, and what becomes of results of another type than they declare."""

import datetime

_RESULTS = ["1", "2**40", "1.5", "'7'", "True", "Decimal('1.255')", "datetime.date(2020, 1, 2)", "[1, 2]", "{'a': 1}"]
_RESULTS += ["b'ab'", "datetime.datetime(2020, 1, 2, 3, 4)"]
_TYPES = [
    "string",
    "int",
    "double",
    "boolean",
    "decimal(5,2)",
    "date",
    "timestamp",
    "array<string>",
    "struct<a:int,b:int>",
]

SCHEMA = "i int, d double, s string, x binary, ts timestamp, a array<int>, p map<string,int>, r struct<u:int,v:string>"
ROWS = [(1, 2.5, "a", b"b", datetime.datetime(2020, 1, 2, 3), [1, None], {"k": 1}, (1, "x")), (None,) * 8]
CASES = [
    *(f"F.udf(lambda v, r={result}: r if v else None, '{kind}')('i')" for result in _RESULTS for kind in _TYPES),
    *(f"F.udf(lambda v: repr(v))('{name}')" for name in ["i", "d", "x", "ts", "a", "p", "r"]),
    *(f"F.pandas_udf(lambda v: v.map(repr) + str(v.dtype), 'string')('{name}')" for name in ["i", "s", "ts", "a", "p"]),
    "F.udf(lambda: 1, T.IntegerType())()",
    "F.udf(returnType='long')(lambda a, b: a and a + b)('i', F.lit(2)) + 1",
    "F.udf(lambda a, b: f'{a}{b}')(b=c('i'), a=c('s'))",
    "F.udf(len, 'int')('s')",
    "F.udf(lambda v: {'b': 2, 'z': 0}, 'a int, b int')('i')",
    "F.udf(lambda v: T.Row(b=1, a=2), 'a int, b int')('i')",
    "F.udf(lambda v: {'k': v}, 'map<string,int>')('i')",
    "F.udf(lambda v: float('nan'), 'float')('i')",
    "F.udf(lambda v: 1.0, 'int', useArrow=False)('i')",
    "F.udf(lambda v: 1, 'double', useArrow=False)('i')",
    "F.udf(lambda v: 2**40 + 5, 'int', useArrow=False)('i')",
    "F.udf(lambda v: [1e10, None, True], 'string', useArrow=False)('i')",
    "F.pandas_udf(lambda v: v + 1, 'long')('i')",
    "F.pandas_udf(lambda v: v, 'long')('d')",
    "F.pandas_udf(lambda v: v.fillna(0), 'string')('d')",
    "F.pandas_udf(lambda a, b: a * b, 'double')('i', 'd')",
    "F.pandas_udf(lambda v: v, 'timestamp')('ts')",
    "F.pandas_udf(lambda v: v, 'array<long>')('a')",
    "F.pandas_udf(lambda v: v.assign(u=v.u + 1), 'u int, v string')('r')",
    "F.pandas_udf(lambda v: v[:0], 'int')('i')",
]
