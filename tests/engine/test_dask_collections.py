"""Batches and RDDs as Dask collections, and a Dask DataFrame as a table."""

import pandas as pd
import pytest

from dstream import DaskContext, StreamingContext
from dstream.testing import rows, stream
from tests.errors import raises

pytestmark = pytest.mark.slow


def test_a_batch_is_a_dask_frame_with_its_partitions(master):
    seen = []

    def total(frame, batch):
        seen.append((frame.npartitions, frame.groupby("k").n.sum().compute().sort_index().to_dict()))

    with DaskContext(master) as sc, StreamingContext(sc, partitions=2) as ssc:
        events = ssc.tableStream([pd.DataFrame({"k": list("abab"), "n": [1, 2, 3, 4]})])
        events.dropDuplicates().foreachBatch(total, frame="dask")
        ssc.processAllAvailable()
    assert seen == [(2, {"a": 4, "b": 6})]


def test_an_rdd_is_a_bag_with_its_partitions(master):
    with DaskContext(master) as sc:
        scheduler = "threads" if isinstance(master, str) else master
        bag = sc.range(10, numSlices=3).map(lambda n: (n % 2, n)).reduceByKey(max).toBag()
        assert (bag.npartitions, sorted(bag.compute(scheduler=scheduler))) == (3, [(0, 8), (1, 9)])
        assert sc.emptyRDD().toBag().compute(scheduler="threads") == []


def test_a_dask_frame_is_a_table_to_join():
    import dask.dataframe as dd

    prices = dd.from_pandas(pd.DataFrame({"item": ["tea", "jam"], "price": [3, 4]}), npartitions=2)
    assert rows(stream(item=["jam"]).join(prices, "item")) == [{"item": "jam", "price": 4}]


def test_another_kind_of_frame_is_refused():
    with raises("INVALID_ARGUMENT"):
        stream(n=[1]).foreachBatch(print, frame="polars")


def test_a_spark_name_is_answered_with_ours():
    with pytest.raises(AttributeError, match=r"no filter\. Use where"):
        stream(n=[1]).filter("n > 0")
    assert not hasattr(stream(n=[1]), "anything")
