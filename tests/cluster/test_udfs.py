"""Python functions in SQL on real workers."""

import os

import pyarrow as pa
import pytest

from dstream import DaskContext, StreamingContext
from dstream.core.errors import format_failure
from tests.errors import raises

pytestmark = pytest.mark.slow


def test_each_job_has_its_own_function_which_a_worker_loads_once(cluster, tmp_path):
    class Model:
        def __init__(self, factor):
            self.factor = factor

        def __setstate__(self, state):
            self.factor = state["factor"]
            with open(tmp_path / "loads", "a") as loads:
                print(os.getpid(), self.factor, file=loads)

        def __call__(self, n):
            return self.factor // n

    frames = [pa.table({"id": range(8), "n": [n] * 8}) for n in (1, 2, 3, 0)]
    with DaskContext(cluster.address, conf={"dstream.retries": 0}) as sc:
        jobs = {factor: StreamingContext(sc, checkpoint=tmp_path / str(factor), partitions=4) for factor in (6, 60)}
        views = {}
        for factor, ssc in jobs.items():
            ssc.registerFunction("score", Model(factor), "bigint")
            rows = ssc.tableStream(frames).withColumn("first", "score(n + 1)").upsertBy("id")
            views[factor] = rows.groupBy().agg("sum(score(n)) AS total").toMemory()
        for n in (1, 2, 3):
            for factor, ssc in jobs.items():
                ssc.step()
                assert views[factor].toArrow()["total"].to_pylist() == [8 * factor // n]
        with raises("BATCH_FAILED", r"on score\(n=0\)", cause="USER_CODE_FAILED") as caught:
            jobs[6].step()
        for ssc in jobs.values():
            ssc.stop(stopSparkContext=False)
    assert "self.factor // n" in format_failure(caught.value)
    loads = (tmp_path / "loads").read_text().splitlines()
    assert 2 <= len(loads) == len(set(loads))
    assert str(os.getpid()) not in {line.split()[0] for line in loads}
