"""Reading a line of CSV."""

from tests.spark.expressions.listing import lines

SCHEMA = "s string"
_TEXTS = r"""
    1,x | 1 | 1,x,y | ,x | , | "1","x,y" | 1,"" | 1,"a\"b" | 1,"a""b" | 1,"open | 1,a"b | 1.5,x | +7, x | TRUE,NA | 1;x
    NaN,x | 2024-03-05,x | 2024-03-05 07:08:09,x | 1e2,"a" b | -Inf,a\b | 300,#
"""
ROWS = [(text,) for text in [*lines(_TEXTS), " 1,x ", "", None]]
_TYPES = ["int", "tinyint", "double", "decimal(5,1)", "boolean", "string", "date", "timestamp"]
CASES = [
    *(f"F.from_csv('s', 'a {kind}, b string')" for kind in _TYPES),
    *lines("""
        F.from_csv('s', 'a int, b string', {'sep': ';'}) | F.from_csv('s', 'a string, b string', {'nullValue': 'NA'})
        F.from_csv('s', 'a int, b string, _corrupt_record string')
        F.from_csv('s', 'a int, b string', {'mode': 'FAILFAST'})
    """),
]
