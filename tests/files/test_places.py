"""Object stores, clusters, and the sources of Python rows."""

import gzip

import fsspec
import numpy as np
import pyarrow as pa
import pytest

from tests.errors import raises
from tests.files.test_growing import parquet


def test_a_bucket_is_watched_without_a_stale_listing_and_its_keys_are_not_saved(bench, minio, bucket):
    store = fsspec.filesystem("s3", **minio)
    options = {"path": f"{bucket}/in/*/*.csv*", "storageOptions": minio}
    assert bench.start("csv", "n int, k int", **options).step() is None
    files = {
        "k=1/a.csv": b"n\n1",
        "k=2/b.csv.gz": gzip.compress(b"n\n2\n"),
        "k=2/_c.csv": b"n\n0\n",
        "k=2/d": b"n\n0\n",
    }
    store.pipe({f"{bucket}/in/{name}": data for name, data in files.items()})
    bench.ssc.step()
    assert bench.rows() == [(1, 1), (2, 2)]
    store.pipe(f"{bucket}/in/k=1/a.csv", b"n\n1\n3")
    assert bench.read("csv", "n int, k int", **options)[2:] == [(3, 1)]
    store.pipe(f"{bucket}/in/k=1/a.csv", b"n\n4\n3")
    with raises("INPUT_CHANGED", f"{bucket}/in/k=1/a.csv has been edited"):
        bench.ssc.step()
    saved = b"".join(path.read_bytes() for path in bench.checkpoint.rglob("*") if path.is_file())
    assert minio["secret"].encode() not in saved


@pytest.mark.parametrize("format", ["csv", "parquet"])
@pytest.mark.slow
def test_a_large_object_is_split_on_threads_and_on_a_cluster(bench, minio, bucket, master, format):
    numbers = np.random.default_rng(0).integers(10**12, size=200_000)
    data = parquet(pa.table({"n": numbers}), row_group_size=20_000)
    data = data if format == "parquet" else "\n".join(["n", *map(str, numbers)]).encode()
    fsspec.filesystem("s3", **minio).pipe({f"{bucket}/one": data, f"{bucket}/one-more": b"n\n1\n"})
    bench.master = master
    options = {"path": f"{bucket}/one", "storageOptions": minio, "then": lambda s: s.groupBy().agg("sum(n) AS n")}
    assert (
        bench.start(format, settings={"first_batch_size": "1MB", "task_size": "300kB"}, **options).step().backlog_bytes
    )
    bench.ssc.processAllAvailable()
    assert bench.values() == [numbers.sum()]


def test_many_small_objects_come_in_order(bench, minio, bucket):
    fsspec.filesystem("s3", **minio).pipe({f"{bucket}/{n}": b"%d" % n for n in range(40)})
    bench.read("text", path=bucket, storageOptions=minio, maxFilesPerBatch=25)
    assert bench.values() == [str(n) for n in range(40)]


def test_workers_reject_and_warn(bench, master, caplog):
    bench.master = master
    bench.write("a.gz", gzip.compress(b'{"n":1}\nx\ny\n'))
    progress = bench.start("json", "n int").step()
    assert (progress.rows_in, progress.rejected, bench.values()) == ({"files-in": 3}, {"malformed": 2}, [1])
    assert "rejected 2 of 3 records" in caplog.text


def test_lines_come_as_python_text(bench, master):
    bench.master, seen = master, []
    bench.write("a", b"\xef\xbb\xbfone\r\n\n\xff\n two ")
    bench.context().textFileStream(str(bench.folder)).foreachRDD(lambda rdd: seen.extend(rdd.collect()))
    progress = bench.ssc.step()
    assert (seen, progress.rows_in, progress.rejected) == (["one", "", " two "], {"files-in": 4}, {"malformed": 1})


def test_binary_records_are_never_halved(bench):
    def run(length, finish=False):
        records = bench.context(task_size=4).binaryRecordsStream(str(bench.folder), length)
        records.foreachRDD(lambda rdd: seen.extend(rdd.collect()))
        bench.ssc.processAllAvailable(finish)

    seen = []
    bench.write("a", b"ab\ncd\0e")
    run(3)
    bench.append("a", b"fgh")
    with raises("INCOMPATIBLE_STATE", "records of 2 bytes"):
        run(2)
    run(3, finish=True)
    assert seen == [b"ab\n", b"cd\0", b"efg"]
    assert bench.rejected()["record"].tolist() == [b"h".hex()]
