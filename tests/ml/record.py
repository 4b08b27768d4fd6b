"""Record in `pyspark.json` each case's model and predictions at each tick. It needs Java and the pyspark package.

    python tests/ml/record.py

Spark's clock is moved by hand, and only once the tick before has ended, so no batch is scored by a stale model.
"""

import json
import os
import runpy
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

HERE = Path(__file__).parent


def record(module):
    from pyspark import SparkConf, SparkContext
    from pyspark.mllib import classification, clustering, linalg, regression
    from pyspark.streaming import StreamingContext

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    conf = SparkConf().set("spark.ui.enabled", "false").set("spark.ui.showConsoleProgress", "false")
    conf.set("spark.streaming.clock", "org.apache.spark.util.ManualClock")
    ssc = StreamingContext(SparkContext("local[1]", conf=conf), 1)
    ml = SimpleNamespace(**vars(linalg) | vars(regression) | vars(classification) | vars(clustering))
    cases, ended = module.cases(ml), threading.Semaphore(0)
    answers = {name: {"models": [], "predictions": []} for name in cases}

    def keeper(kept):
        return lambda stream: stream.foreachRDD(lambda rdd: kept.append([value for _, value in sorted(rdd.collect())]))

    for name, case in cases.items():
        module.build(ssc, case, keeper(answers[name]["predictions"]))
    ssc.queueStream([[]]).foreachRDD(lambda rdd: ended.release())
    ssc.start()
    for _ in range(module.TICKS):
        ssc._jssc.ssc().scheduler().clock().advance(1000)
        while not ended.acquire(timeout=1):
            ssc.awaitTerminationOrTimeout(0.01)
        for name, case in cases.items():
            answers[name]["models"].append(module.numbers(case.algorithm.latestModel()))
    ssc.stop()
    return {**answers, "vectors": module.vector_facts(ml)}


if __name__ == "__main__":
    recorded = record(SimpleNamespace(**runpy.run_path(str(HERE / "cases.py"))))
    lines = (f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in recorded.items())
    (HERE / "pyspark.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
