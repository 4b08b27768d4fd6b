"""Record what PySpark gives for each case that `pyspark.json` lacks. It needs Java and the pyspark package.

    python tests/dstreams/record.py

All cases run in one context, on Spark's manual clock, so that tick 1 is at one second past the epoch.
"""

import json
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent


def keeper(log, name):
    def keep(when, rdd):  # It writes to a file, since PySpark pickles it.
        with open(log, "a") as file:
            print(json.dumps([name, round(when.timestamp()), sorted(map(repr, rdd.collect()))]), file=file)

    return keep


def record(cases, queues, ticks, folder):
    from pyspark import SparkConf, SparkContext
    from pyspark.streaming import StreamingContext

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.default.parallelism": "2",
        "spark.streaming.clock": "org.apache.spark.util.ManualClock",
    }
    ssc = StreamingContext(SparkContext("local[2]", conf=SparkConf().setAll(settings.items())), 1)
    ssc.checkpoint(str(folder / "checkpoint"))
    (folder / "empty").mkdir()
    log, answers = folder / "log", {}
    log.touch()
    for name, case in cases.items():
        try:
            case(queues(ssc, folder / "empty")).foreachRDD(keeper(str(log), name))
            answers[name] = {}
        except Exception as error:
            answers[name] = type(error).__name__
    ssc.queueStream([[]]).foreachRDD(keeper(str(log), None))  # Outputs run in order, so this ends each tick.
    ssc.start()
    for tick in range(1, ticks + 1):
        ssc._jssc.ssc().scheduler().clock().advance(1000)
        while json.dumps([None, tick, []]) not in log.read_text():
            ssc.awaitTerminationOrTimeout(0.01)
            time.sleep(0.2)
    ssc.stop()
    for name, tick, rows in map(json.loads, log.read_text().splitlines()):
        if name is not None:
            answers[name][tick] = rows
    return answers


if __name__ == "__main__":
    module, path = runpy.run_path(str(HERE / "cases.py")), HERE / "pyspark.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    missing = {name: case for name, case in module["CASES"].items() if name not in known}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        known |= record(missing, module["Queues"], module["TICKS"], Path(scratch))
    lines = [f"{json.dumps(name)}: {json.dumps(known[name])}" for name in module["CASES"]]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
