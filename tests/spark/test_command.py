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


QUERIES = """
    import pathlib
    from pyspark.sql import SparkSession

    spark = SparkSession.builder.getOrCreate()
    lines = spark.readStream.text("in")
"""


@pytest.fixture
def inbox(tmp_path):
    write(tmp_path / "in/a.txt", "a\n")
    return tmp_path


def test_queries_that_are_left_running_stop_and_resume_from_their_own_checkpoints(inbox):
    job = """
    for name in "xy":
        writer = lines.writeStream.option("checkpointLocation", name)
        writer.foreachBatch(lambda rows, n: print(n, rows.first().value)).start().processAllAvailable()
    """
    assert run(inbox, QUERIES + job)[0] == "0 a\n0 a\n"
    write(inbox / "in/b.txt", "b\n")
    assert run(inbox, QUERIES + job)[0] == "1 b\n1 b\n"


@pytest.mark.parametrize(("then", "status"), [("query.exception()", 0), ("query.awaitTermination()", 1), ("", 1)])
def test_a_failed_query_fails_the_command_unless_the_program_has_handled_it(inbox, then, status):
    job = f"""
    query = lines.writeStream.foreachBatch(lambda rows, n: 1 / 0).start()
    while query.isActive:
        pass
    {then}
    """
    assert ("ZeroDivisionError" in run(inbox, QUERIES + job, status=status)[1]) == bool(status)


def test_ctrl_c_stops_every_query(inbox):
    job = """
    lines.writeStream.format("noop").start()
    lines.writeStream.foreachBatch(lambda rows, n: pathlib.Path("ran").touch()).start()
    spark.streams.awaitAnyTermination()
    print("ended")
    """
    write(inbox / "job.py", QUERIES + job)
    process = launch(inbox, "run", "--pyspark", "job.py")
    await_file(process, inbox / "ran")
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] == "ended\n"
