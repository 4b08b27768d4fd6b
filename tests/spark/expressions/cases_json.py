"""Reading JSON text, well formed or not."""

from tests.spark.expressions.listing import lines

SCHEMA = "s string"
_TEXTS = r"""
    {"a": 1, "b": "x"} | {"b": "\u00e9\n", "a": -7, "z": [1]} | {} | {"a": null} | {"A": 1} | {"a": "12", "b": 12}
    {"a": 1.50, "b": 1.50} | {"a": 1e10, "b": 1e-7} | {"a": 3000000000, "b": true} | {"a": 200} | {"a": true, "b": null}
    {"a": "", "b": ""} | {"a": NaN, "b": NaN} | {"a": "NaN"} | {"a": "-Infinity"} | {"a": Inf} | {"a": "1,234.567"}
    {"a": 123456789012345678901234567890} | {"a": 1, "a": 2} | {'a': 1, 'b': 'it\'s "x"'} | {a: 1} | {"a": 1,}
    {"a": 01} | {"a": 1} x | {"a": 1} {"a": 2} | {"b": "x", "a": 1 | {"a": [1, 2], "b": {"c": [1.0, "y", null]}}
    {"a": [1, "x"], "b": "x"} | {"a": {"c": 1, "d": "y"}, "b": "x"} | {"a": {"c": "x", "d": "y"}, "b": "x"}
    {"a": [{"c": 1}, null, {"c": "x"}]} | {"a": {"c": 1, "d": 2}} | {"a": [], "b": []} | {"a": [null, 1]}
    {"a": "2024-03-05T07:08:09.123+01:00"} | {"a": "2024-03-05"} | {"a": "2024-03-05 07:08:09.5"}
    {"a": "05/03/2024", "b": "x"} | {"a": "YWJj"} | [{"a": 1}, {"a": 2, "b": "y"}] | [1, 2] | [] | [null] | null | 12
    "a" | swarm! | {"a b": {"c.d": 5}} | {"b": ["😀é"]} | {"b": "😀"} | {"a": -0, "b": -0.0}
"""
ROWS = [(text,) for text in [*lines(_TEXTS), ' {"a":\n1} ', '{"b": "\t"}', "", " ", None]]
_TYPES = """
    int | tinyint | bigint | double | float | decimal(8,2) | string | boolean | binary | date | timestamp
    timestamp_ntz | array<int> | struct<c:int,d:string> | array<struct<c:int>> | map<string,int> | map<string,string>
"""
_PATHS = (
    "$.a | $.b | $ | $.a[1] | $.a.c | $.b.c[0] | $.a[*].c | $.a[*] | $[0].a | $['a b']['c.d'] | $.a[0] | a | $.b.c[2]"
)
UNSUPPORTED = lines("F.from_json('s', 'a int', {'allowComments': True}) | F.get_json_object('s', '$.*')")
CASES = [
    *UNSUPPORTED,
    *(f"F.from_json('s', 'a {kind}, b string')" for kind in lines(_TYPES) if kind != "timestamp"),
    *(f"F.from_json('s', '{kind}')" for kind in ["array<int>", "array<struct<a:int>>", "map<string,string>", "int"]),
    *(f"F.get_json_object('s', {path!r})" for path in lines(_PATHS)),
    *lines("""
        F.from_json('s', 'a timestamp, b string').cast('string') | F.from_json('s', 'a int, _corrupt_record string')
        F.from_json('s', T.StructType().add('a', 'long', False))
        F.from_json('s', T.MapType(T.StringType(), T.LongType())) | F.from_json('s', 'a int', {'mode': 'FAILFAST'})
        F.from_json('s', 'a array<date>') | F.from_json('s', 'a date', {'dateFormat': 'dd/MM/yyyy'})
        e("from_json(s, 'a INT').a") | F.json_array_length('s')
        F.from_json('s', 'a timestamp', {'timestampFormat': 'dd/MM/yyyy', 'timeZone': 'Asia/Tokyo'}).cast('string')
        F.from_json('s', F.schema_of_json('{"a": 1}')) | F.json_object_keys('s')
    """),
]
