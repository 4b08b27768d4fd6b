"""`spark.read` and `DataFrame.write`."""

# ruff: noqa: E501

CSV = 'i,s,d,t,b,day,big\n1,"a,b",1.5,2024-01-02 03:04:05,true,2024-01-02,3000000000\n2,,2,2024-01-02T00:00:00Z,FALSE,,1\n'
JSON = '{"z": 1, "a": {"y": [1, 2.5], "b": null}, "s": "x"}\n\n{"z": 2.5, "s": 3, "l": [{"k": true}]}\n'

CASES = {
    "read csv": f"spark.read.csv(kit.file({CSV!r}))",
    "read csv and infer": f"spark.read.options(header=True, inferSchema='true').csv(kit.file({CSV!r}))",
    "read csv with a schema": r"spark.read.csv(kit.file('1;x\nNA;y;z\nq\n'), 'n int, s string', sep=';', nullValue='NA')",
    "read csv with equal names": r"spark.read.csv(kit.file('a,a,\n1,2,3\n'), header=True)",
    "read json": f"spark.read.json(kit.file({JSON!r}))",
    "read json with a bad line": r"""spark.read.format('json').load(kit.file('{"a": 1}\nno\n'))""",
    "read json with a schema": f"spark.read.schema('z int, s string').json(kit.file({JSON!r}) + '/*')",
    "read json documents": r"""spark.read.json(kit.file('[{"a": 1},\n {"a": 2}]'), multiLine=True)""",
    "read json from an rdd": r"""spark.read.json(sc.parallelize(['{"a": 1}', '{"b": "x"}'], 1))""",
    "read text": r"spark.read.text([kit.file('a\r\n\nb') + '/a'])",
    "read partition folders": r"spark.read.text([kit.file('x', 'in/n=1/d=2024-01-02/a'), kit.file('y', 'in/n=2/d=2024-01-03/a')][0])",
    "write parquet": "nested.write.parquet(kit.path()) or spark.read.parquet(kit.path())",
    "write times to parquet": "timed.write.save(kit.path()) or spark.read.load(kit.path())",
    "write partitions": "df.write.partitionBy('k', 'n').parquet(kit.path()) or spark.read.parquet(kit.path())",
    "write no rows": "df.limit(0).write.parquet(kit.path()) or spark.read.parquet(kit.path())",
    "write csv": "df.join(timed, 'k').coalesce(1).write.csv(kit.path(), header=True, sep='|') or kit.written()",
    "write json": "nested.write.partitionBy('id').json(kit.path()) or kit.written()",
    "write no rows as csv": "df.limit(0).write.csv(kit.path(), header=True) or kit.written()",
    "write text": "df.select('k').write.text(kit.path()) or kit.written()",
    "save modes": "[df.write.mode(mode).json(kit.path()) or spark.read.json(kit.path()).count() for mode in ('error', 'append', 'ignore', 'overwrite')]",
    "overwrite some partitions": "df.write.partitionBy('k').json(kit.path()) or other.write.partitionBy('k').option('partitionOverwriteMode', 'dynamic').json(kit.path(), 'overwrite') or kit.written()",
    "refuses a path that exists": "df.write.json(kit.file('x'))",
    "refuses a missing path": "spark.read.parquet(kit.path())",
    "refuses a struct in csv": "nested.write.csv(kit.path())",
}
