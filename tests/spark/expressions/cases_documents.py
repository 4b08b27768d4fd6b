"""Writing JSON and CSV, and finding the schema of an example."""

from tests.spark.expressions.listing import lines

SETTINGS = [{}, {"spark.sql.session.timeZone": "America/New_York"}]
_EXAMPLES = """
    {"b": 1, "a": [1, 2.5], "c": {"d": null, "e f": "x"}, "g": [], "h": {}, "i": true, "j": "2024-01-01"}
    [{"a": 1}, {"a": "x", "b": [[1], null]}] | {"a": 123456789012345678901234567890, "b": [1, {"c": 1}], "c": 0} | 1
    {}
"""
CASES = [
    *(f"F.schema_of_json({each!r})" for each in lines(_EXAMPLES)),
    *lines(
        r"""
        to_json(F.struct('*')) | to_json('a') | to_json('p') | to_json('r') | to_json(F.array('r')) | to_json('s')
        to_json(F.struct('r', 's'), {'ignoreNullFields': False}) | to_json(F.create_map('id', F.array('d')))
        to_json(F.struct('ts', 'dt'), {'timestampFormat': 'HH:mm', 'dateFormat': 'd MMM yy'})
        expr('to_json(struct(i, s))')
        to_json(F.struct(F.lit('\x00\x1f\x7f\t/"').alias('"{k}'), F.lit(None).alias('z'), F.lit(1))).alias('j')
        to_csv(F.struct('b', 'i', 'f', 'd', 'm', 's', 'dt', 'ts', 'ntz')) | to_csv('r', {'sep': ';'})
        to_csv(F.struct(*map(F.lit, ['#a', 'a"b\\', 'a\nb', ' ', 'a\\b', '"a']))).alias('j')
        to_json(F.array(F.expr('m / 1000000BD'), F.expr('m / 100000000000BD')))
        """,
        "F.",
    ),
]
