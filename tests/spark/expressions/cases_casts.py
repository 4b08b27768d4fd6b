"""Casts between every pair of the table's types."""

_COLUMNS = ["b", "y", "i", "l", "f", "d", "m", "n", "x", "dt", "ts", "ntz", "a", "p", "r"]
_TYPES = ["boolean", "tinyint", "int", "bigint", "float", "double", "decimal(5,1)", "string", "binary", "date"]
_TYPES += ["timestamp", "timestamp_ntz"]

SETTINGS = [{}, {"spark.sql.ansi.enabled": "false"}]
CASES = [
    *(f"c('{column}').cast('{kind}')" for column in _COLUMNS for kind in _TYPES),
    *(f"c('{column}').try_cast('{kind}')" for column in ["l", "d", "m", "n", "ts", "dt"] for kind in _TYPES[::2]),
    *(f"F.lit(None).cast('{kind}')" for kind in ["int", "string", "array<int>", "struct<a:date>"]),
    "c('a').cast('array<string>')",
    "c('a').cast('array<double>')",
    "c('w').cast('array<int>')",
    "c('w').try_cast('array<int>')",
    "c('w').cast('string')",
    "c('p').cast('map<string,string>')",
    "c('p').cast('map<int,int>')",
    "c('r').cast('struct<v:string,u:string>')",
    "c('r').cast('struct<v:string>')",
    "c('i').cast('array<int>')",
    "c('m').cast('decimal(20,5)')",
    "c('m').cast('decimal(8,0)')",
    "c('i').cast('decimal(10,0)')",
    "c('d').cast('decimal(38,18)')",
    "c('f').cast('decimal(30,12)')",
    "c('r.u').cast('string')",
    "c('r').u.cast('string')",
    "c('a')[0].cast('string')",
    "c('i').cast('string').cast('long')",
    "c('i').cast('long') + 1",
    "c('i').alias('z').cast('long')",
    "(c('d') * 1e10).cast('string')",
    "(c('d') * 1e15).cast('string')",
    "(c('d') / 3e4).cast('string')",
    "(-c('d')).cast('string')",
    "(c('d') * 1e300).cast('float')",
    "(c('d') * 1e3).cast('smallint')",
    "(c('ts') - c('ntz')).cast('string')",
    "(c('ts') - F.lit(datetime.datetime(2020, 1, 1))).cast('string')",
    "(c('ts') - F.lit(datetime.datetime(2020, 1, 1))).cast('long')",
    "(c('dt') - F.lit(datetime.date(2020, 1, 1))).cast('int')",
    "(c('dt') - F.lit(datetime.date(2020, 1, 1))).cast('string')",
    "c('y').cast('interval minute')",
    "e('array(struct(d, ts, array(b)))').cast('string')",
]
