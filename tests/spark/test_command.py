"""`dstream run --pyspark`, in a real process."""

import signal

import pytest

from tests.cli.support import THREADS_AND_WORKERS, await_file, dstream, finish, launch, write

pytestmark = pytest.mark.slow


def run(folder, text, *options, status=0):
    write(folder / "job.py", text)
    return dstream(folder, "run", "--pyspark", *options, "job.py", status=status)


@THREADS_AND_WORKERS
def test_batch_work_imports_pyspark_on_the_driver_and_in_tasks(tmp_path, where):
    job = """
        import findspark
        findspark.init()
        from pyspark import SparkContext
        from pyspark.mllib.linalg import Vectors
        from pyspark.storagelevel import StorageLevel
        from pyspark.streaming.kafka import KafkaUtils

        def row(n):
            from pyspark.sql import Row
            return Row(n=n, v=Vectors.dense([n])[0] == n)

        print([(r.n, bool(r.v)) for r in SparkContext().parallelize([1, 2]).map(row).collect()])
    """
    assert run(tmp_path, job, *where)[0] == "[(1, True), (2, True)]\n"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("import pyspark.ml.feature", "the module pyspark.ml"),
        ("from pyspark.streaming import Flume", "pyspark.streaming.Flume"),
    ],
)
def test_what_is_missing_is_named(tmp_path, line, named):
    assert f"dstream does not support {named}." in run(tmp_path, line, status=1)[1]


def test_ctrl_c_stops_a_dstream_program_after_its_batch(tmp_path):
    job = """
        import pathlib
        from pyspark import SparkContext
        from pyspark.streaming import StreamingContext

        ssc = StreamingContext(SparkContext("local[1]"), 0.05)
        ssc.queueStream([[1]]).foreachRDD(lambda rdd: pathlib.Path("ran").touch())
        ssc.start()
        ssc.awaitTermination()
        print("ended")
    """
    write(tmp_path / "job.py", job)
    process = launch(tmp_path, "run", "--pyspark", "job.py")
    await_file(process, tmp_path / "ran")
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] == "ended\n"
