"""Save PySpark's signatures, and its answer to each case, in `pyspark.json`.

Run it from the repository's root, with PySpark and Java installed: `python -m tests.rdd.record [CASE ...]`.
"""

import inspect
import json
import os
import sys
import tempfile
from pathlib import Path

from tests.rdd.cases import CASES, answer

RECORDED = Path(__file__).with_name("pyspark.json")


def signatures(cls):
    """Each public method's parameters, with their defaults. Ours may have more, which can only be given by name."""
    found = {}
    for name, member in inspect.getmembers(cls):
        if not name.startswith("_") and callable(member):
            given = [p for p in inspect.signature(member).parameters.values() if p.kind is not p.KEYWORD_ONLY]
            found[name] = ", ".join(map(_describe, given))
    return found


def _describe(parameter):
    if parameter.default is parameter.empty:
        return "*" * (parameter.kind is parameter.VAR_POSITIONAL) + parameter.name
    return f"{parameter.name}={'function' if callable(parameter.default) else repr(parameter.default)}"


def record(names):
    import pyspark
    from pyspark.statcounter import StatCounter

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1", PYTHONPATH=os.getcwd())
    conf = pyspark.SparkConf().set("spark.ui.enabled", "false").set("spark.ui.showConsoleProgress", "false")
    classes = pyspark.RDD, pyspark.SparkContext, pyspark.SparkConf, pyspark.Accumulator, StatCounter
    answers = json.loads(RECORDED.read_text())["answers"] if names else {}
    with pyspark.SparkContext("local[2]", conf=conf) as sc:
        sc.setLogLevel("OFF")
        for name in names or CASES:
            with tempfile.TemporaryDirectory() as folder:
                answers[name] = answer(CASES[name], sc, Path(folder))
    recorded = {"version": pyspark.__version__, "signatures": {c.__name__: signatures(c) for c in classes}}
    RECORDED.write_text(json.dumps({**recorded, "answers": answers}, indent=1) + "\n")


if __name__ == "__main__":
    os.environ["PYTHONHASHSEED"] = "0"  # PySpark's `lookup` insists on it.
    record(sys.argv[1:])
