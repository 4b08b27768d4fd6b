"""What a `TableStream` has in place of the methods of a Spark DataFrame."""

_OURS = {
    "filter": "where",
    "selectExpr": "select, which takes SQL",
    "withColumns": "withColumn",
    "withColumnRenamed": 'select("* RENAME (old AS new)")',
    "drop": 'select("* EXCLUDE (name)")',
    "distinct": "dropDuplicates",
    "drop_duplicates": "dropDuplicates",
    "dropDuplicatesWithinWatermark": "dropDuplicates with within=",
    "groupby": "groupBy",
    "agg": "groupBy().agg",
    "count": 'groupBy().agg("count(*)")',
    "orderBy": "top",
    "sort": "top",
    "limit": "top",
    "unionAll": "union",
    "unionByName": "union",
    "mapInPandas": "mapPandas",
    "mapInArrow": "mapArrow",
    "writeStream": "toFiles, toKafka, toDelta, toDatabase, toMemory, foreachBatch or pprint",
    "show": "pprint",
    "collect": "toMemory",
    "toPandas": "toMemory().toPandas",
    "printSchema": "schema",
    "rdd": "toDStream",
    "createOrReplaceTempView": "ssc.sql(query, name=stream)",
}


def no_attribute(name: str) -> AttributeError:
    """The error for a name that a `TableStream` lacks."""
    remedy = f" Use {_OURS[name]}. To run a PySpark program as it is: dstream run --pyspark" if name in _OURS else ""
    return AttributeError(f"a TableStream has no {name}.{remedy}")
