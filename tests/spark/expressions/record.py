"""Save PySpark's answers to the cases of some modules, asking only for those that are not yet saved.

Run it from the repository's root, with PySpark, PyArrow and Java installed:
`python -m tests.spark.expressions.record operators casts`. With no names it reads them from its input, a line at a
time, so that one JVM serves many rounds.
"""

import importlib
import json
import os
import sys
import time

from tests.spark.expressions import comparing


def record(spark, name):
    from pyspark.sql import Window, functions, types

    module = importlib.reload(importlib.import_module(f"tests.spark.expressions.cases_{name}"))
    path, answers = comparing.recording_of(module), {}
    known = json.loads(path.read_text()) if path.exists() else {}
    rows = spark.createDataFrame(getattr(module, "ROWS", comparing.ROWS), getattr(module, "SCHEMA", comparing.SCHEMA))
    arrow = rows.toArrow()  # From Arrow it is a local relation, which Spark evaluates without running a job.
    frames = [spark.createDataFrame(t, rows.schema) for t in [arrow, *(arrow.take([at]) for at in range(len(arrow)))]]
    for prefix, settings in comparing.runs_of(module):
        for key, value in settings.items():
            spark.conf.set(key, value)
        for source in module.CASES:
            answers[prefix + source] = known.get(prefix + source) or _answer(
                lambda source=source: comparing.build(source, module, functions, types, Window), *frames
            )
        for key in settings:
            spark.conf.unset(key)
        spark.conf.set("spark.sql.session.timeZone", "UTC")
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in answers.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"recorded {name}", flush=True)


def _answer(build, whole, *rows):
    try:
        column = build()
        selected = whole.select(column)
        [field] = selected.schema
    except Exception:
        return comparing.REFUSED
    values = _collect(selected)
    if values == [comparing.FAILS] and " OVER (" not in field.name:
        is_aggregate = selected._jdf.queryExecution().analyzed().nodeName() == "Aggregate"
        values = values if is_aggregate else [_collect(row.select(column))[0] for row in rows]
    return [field.name, field.dataType.simpleString(), field.nullable, values]


def _collect(frame):
    try:
        return [comparing.encode(row[0]) for row in frame.collect()]
    except Exception:
        return [comparing.FAILS]


if __name__ == "__main__":
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1", PYTHONPATH=os.getcwd(), TZ="UTC")
    time.tzset()
    from pyspark.logger import PySparkLogger
    from pyspark.sql import SparkSession

    for logger in ("DataFrameQueryContextLogger", "SQLQueryContextLogger"):
        PySparkLogger.getLogger(logger).disabled = True
    options = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "1",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        "spark.driver.extraJavaOptions": "-XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:MaxJavaStackTraceDepth=4",
    }
    session = SparkSession.builder.master("local[1]").config(map=options).getOrCreate()
    session.sparkContext.setLogLevel("OFF")
    for line in sys.argv[1:] or sys.stdin:
        record(session, line.strip())
