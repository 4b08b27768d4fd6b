"""What the examples in docstrings take for granted: a context, a folder, and helpers that keep them short."""

import pandas as pd
import pytest

import dstream
from dstream.testing import scratch


@pytest.fixture(autouse=True)
def _fresh_start(request):
    """Run each example in an empty folder, and stop the contexts that it leaves."""
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    earlier = list(dstream.DaskContext._active)
    yield
    while scratch._scratch:
        scratch._scratch.pop().stop()
    for sc in [sc for sc in dstream.DaskContext._active if sc not in earlier]:
        sc.stop()


@pytest.fixture(autouse=True)
def _example_names(request):
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    sc = dstream.DaskContext("local[2]")
    with dstream.StreamingContext(sc) as ssc:

        def stream(**columns):
            return ssc.tableStream([pd.DataFrame(columns)])

        def rows(table_stream):
            view = table_stream.toMemory()
            ssc.processAllAvailable(finish=True)
            return view.toArrow().to_pylist()

        def batches(row_stream):
            found = []
            row_stream.foreachRDD(lambda rdd: found.append(sorted(rdd.collect())))
            ssc.processAllAvailable()
            return found

        public = {name: getattr(dstream, name) for name in dstream.__all__}
        folder = request.getfixturevalue("tmp_path")
        own = request.node.dtest.globs
        own.update(
            {
                **public,
                "pd": pd,
                "sc": sc,
                "ssc": ssc,
                "folder": folder,
                "stream": stream,
                "rows": rows,
                "batches": batches,
                **own,
            }
        )
        yield
    sc.stop()
