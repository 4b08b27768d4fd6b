"""Write pyspark.json. From the project's root, with PySpark: python -m tests.spark.frames.record [CASE...]

Without names, it records the cases that have no answer yet.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.spark.frames import cases_batch, cases_streams
from tests.spark.frames.harness import CASES, Kit

ANSWERS = Path(__file__).with_name("pyspark.json")
SETTINGS = {
    "spark.sql.shuffle.partitions": 1,
    "spark.ui.enabled": False,
    "spark.ui.showConsoleProgress": False,
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.extraJavaOptions": "-XX:+UseSerialGC -XX:TieredStopAtLevel=1",
    "spark.sql.codegen.wholeStage": False,
}


def main(names):
    from pyspark import sql
    from pyspark.sql import functions  # noqa: F401

    os.environ.update(TZ="UTC", SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    time.tzset()
    answers = json.loads(ANSWERS.read_text()) if ANSWERS.exists() else {}
    spark = sql.SparkSession.builder.master("local[1]").config(map=SETTINGS).getOrCreate()
    spark.sparkContext.setLogLevel("OFF")
    kit = Kit(spark, sql, ".")
    kit.define(cases_batch, cases_streams)
    for name in names or [name for name in CASES if name not in answers]:
        with tempfile.TemporaryDirectory() as root:
            kit.root = Path(root)
            try:
                answers[name] = kit.outcome(name)
            except Exception as error:
                print(f"{name}: {type(error).__name__}: {str(error)[:300]}", flush=True)
        lines = (f" {json.dumps(name)}: {json.dumps(answers[name])}" for name in CASES if name in answers)
        ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    spark.stop()


if __name__ == "__main__":
    main(sys.argv[1:])
