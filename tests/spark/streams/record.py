"""Write pyspark.json. In the project's root, with PySpark: python -m tests.spark.streams.record [CASE...]"""

import inspect
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.spark.streams import cases
from tests.spark.streams.harness import Kit

ANSWERS = Path(__file__).with_name("pyspark.json")
CASES = {
    name: case
    for name, case in vars(cases).items()
    if inspect.isfunction(case) and case.__module__ == cases.__name__ and name[0] != "_"
}


def main(names):
    from pyspark.sql import SparkSession, functions, streaming

    os.environ.update(TZ="UTC", SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    time.tzset()
    answers = json.loads(ANSWERS.read_text()) if names else {}
    with tempfile.NamedTemporaryFile("w") as written, open(written.name) as printed:
        os.dup2(written.fileno(), 1)  # The console sink prints from the JVM.
        settings = {
            "spark.sql.shuffle.partitions": 1,
            "spark.ui.enabled": False,
            "spark.ui.showConsoleProgress": False,
            "spark.driver.host": "127.0.0.1",
            "spark.driver.extraJavaOptions": "-XX:+UseSerialGC -XX:TieredStopAtLevel=1",
        }
        spark = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
        spark.sparkContext.setLogLevel("OFF")
        for name in names or CASES:
            with tempfile.TemporaryDirectory() as root:
                answers[name] = CASES[name](Kit(spark, functions, streaming, root, printed.read))
            lines = (f" {json.dumps(name)}: {json.dumps(answers[name])}" for name in CASES if name in answers)
            ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        spark.stop()


if __name__ == "__main__":
    main(sys.argv[1:])
