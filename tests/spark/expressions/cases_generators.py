"""The functions that make rows. Each case is a constant that holds the columns and rows that a select gives."""

import importlib
import json

from tests.spark.expressions.comparing import encode
from tests.spark.expressions.listing import lines

SCHEMA, ROWS = "id int", [(0,)]
_COLUMNS = "id int, a array<int>, p map<string,int>, r array<struct<u:int,v:string>>, j string"
_ROWS = [
    (0, [1, None], {"k": None}, [(1, "x"), None], '{"a": 1.50, "b": {"c": "x"}, "a b": "y"}'),
    (1, [], {}, [], '{"a": null, "b": "z", "b": true}'),
    (2, None, None, None, None),
    (3, [7], {"z": 2}, [(None, "")], "swarm!"),
]


def selected(F, generator):
    spark = importlib.import_module(F.__name__.rpartition(".")[0]).SparkSession.builder.getOrCreate()
    frame = spark.createDataFrame(_ROWS, _COLUMNS).select("id", generator)
    columns = [(field.name, field.dataType.simpleString(), field.nullable) for field in frame.schema]
    return F.lit(json.dumps([columns, sorted(encode(frame.collect()), key=repr)])).alias("result")


NAMES = {"selected": selected}
CASES = [
    f"selected(F, F.{call})"
    for call in [
        *(f"{name}('{of}')" for name in ["explode", "explode_outer", "posexplode", "posexplode_outer"] for of in "ap"),
        *lines("""
            explode('r') | inline('r') | inline_outer('r') | inline(F.array(F.struct('id'))) | explode('j')
            json_tuple('j', 'a', 'b', 'a b') | json_tuple('j', 'b') | stack(F.lit(2), 'id', 'j', F.lit(5))
            stack(F.lit(2), 'id', F.lit(None)) | expr('explode(a)') | explode(F.split('j', ' '))
        """),
    ]
]
