"""Nothing that a small job does not need stands between `dstream run` and its first batch.

pandas, Jinja and asyncio are not listed: PyArrow imports the first to make any array, and Dask and fsspec the others.
"""

from dstream.testing import ManualClock, setClock
from tests.cli.support import dstream, write
from tests.engine.support import START_MS, context, totals

NEEDLESS = [
    *("distributed", "tornado", "bokeh", "prometheus_client", "dstream.execution.cluster.executor"),
    *("s3fs", "aiohttp", "botocore", "confluent_kafka", "sqlalchemy", "psycopg", "deltalake"),
    *("IPython", "matplotlib", "scipy", "sklearn", "dstream.ml", "dstream.testing"),
    *("dask.array", "dask.bag", "dask.dataframe", "pyarrow.dataset"),
]

JOB = """
import sys
from dstream import StreamingContext

ssc = StreamingContext()
ssc.fileStream("in", "json", "k varchar, v bigint").groupBy("k").agg("sum(v) AS total").changes().toFiles("out")
ssc.start()
print(*sys.modules)
"""


def test_a_small_table_job_on_threads_imports_no_cluster_connector_or_notebook_library(tmp_path):
    write(tmp_path / "job.py", JOB)
    write(tmp_path / "in/a.json", '{"k": "a", "v": 1}\n')
    modules, messages = dstream(tmp_path, "run", "job.py", "--checkpoint", "ckpt", "--until-idle")
    assert "1 row in, 1 out" in messages and "duckdb" in modules.split()
    assert not set(modules.split()).intersection(NEEDLESS)


def test_a_live_table_job_does_not_wait_for_its_first_tick(tmp_path):
    clock, times = ManualClock(START_MS + 1), []

    def first(frame, batch):
        times.append(clock.now_ms())
        ssc.stop()

    with context(tmp_path) as ssc:
        setClock(ssc, clock)
        totals(ssc, 1).changes().foreachBatch(first)
        ssc.start()
        assert ssc.awaitTerminationOrTimeout(200)
    assert times == [START_MS + 1]
