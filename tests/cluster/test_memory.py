"""State on disk does not stay in a worker's memory, nor in its cache once it has been deleted."""

import dataclasses
import os

import numpy as np
import psutil
import pyarrow as pa
import pytest

from dstream import DaskContext, StreamingContext, tumbling
from dstream.core.settings import Settings
from dstream.core.storage import Storage
from dstream.core.task import BatchInfo, Task
from dstream.execution.executors import Threads
from dstream.state import pages
from dstream.state.cache import FileCache

MB = 1 << 20


@pytest.mark.skipif(not psutil.LINUX, reason="needs the resident size of each mapping")
def test_pages_are_given_back_and_can_be_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "worker_memory", lambda: 32 * MB)
    cache, task = FileCache(), Task("t", in_batch=BatchInfo("job", 0, 0, Storage(tmp_path), Settings()))
    contents = [os.urandom(MB) for _ in range(8)]
    files = [cache.write(task, "bin", pa.py_buffer(content), memoryview) for content in contents]
    for _ in range(2):
        assert [bytes(cache.read(task.batch, *file, memoryview)) for file in files] == contents
    resident = sum(found.rss for found in psutil.Process().memory_maps() if found.path.startswith(str(tmp_path)))
    assert (cache.size, resident) == (8 * MB, 2 * MB)


@pytest.mark.parametrize("local", [True, False])
def test_files_that_another_process_deleted_leave_the_cache(tmp_path, local):
    cache, storage = FileCache(), Storage(tmp_path if local else f"memory://{tmp_path}")
    batch = BatchInfo("job", 0, 0, storage, Settings())
    gone, _ = (cache.write(Task(token, in_batch=batch), "bin", pa.py_buffer(bytes(100)), bytes)[0] for token in "ab")
    storage.delete([gone])
    cache.write(Task("c", in_batch=dataclasses.replace(batch, number=100)), "bin", pa.py_buffer(bytes(1)), bytes)
    assert cache.size == 101


class Small(Threads):
    memory = 2 * MB


def test_only_the_batch_that_closes_a_large_window_is_cut_to_fit_memory():
    def day(number, keys):
        return pa.table({"k": np.arange(keys), "t": np.full(keys, np.datetime64(number * 86_400_000_000, "us"))})

    sizes = []
    with DaskContext(Small(1)) as sc, StreamingContext(sc) as ssc:
        rows = ssc.tableStream([day(0, 20_000), day(0, 10), day(3, 1)]).withWatermark("t", "1s")
        days = rows.groupBy("k", window=tumbling("1 day")).agg("count(*) AS n").select("n")
        closed = days.mapArrow(lambda table: sizes.append(table.num_rows) or table, "n bigint").toMemory()
        ssc.step()
        ssc.step()
        assert not any(sizes)
        ssc.processAllAvailable()
        assert closed.toPandas()["n"].sum() == 20_010
    assert max(sizes) < 4000
