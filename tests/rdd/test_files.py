"""Reading and writing files: splits, object stores, bad input, repeated tasks and repeated batches."""

import concurrent.futures
import gzip
import lzma
import random

import dask.threaded
import pyarrow as pa
import pytest
from fsspec.implementations.local import LocalFileSystem

from dstream import DaskContext, StreamingContext
from dstream.execution.executors import Threads
from tests.errors import raises
from tests.rdd.cases import visible


@pytest.mark.parametrize("seed", range(12))
def test_every_line_is_read_once_wherever_the_cuts_fall(sc, tmp_path, seed):
    draw = random.Random(seed)
    bits = [b"\n", b"\r", b"\r\n", b"a", "é€".encode(), b"x" * draw.choice([3, 16383, 70_000])]
    data = b"".join(draw.choices(bits, k=draw.randrange(30)))
    (tmp_path / "text").write_bytes(data)
    for least in (1, 2, draw.randint(3, 40)):
        assert sc.textFile(tmp_path, least).collect() == [line.decode() for line in data.splitlines()]
    assert sc.textFile(tmp_path, 3, use_unicode=False).collect() == data.splitlines()


def test_a_file_is_read_as_it_was_listed(sc, tmp_path):
    (log := tmp_path / "log[1]").write_text("a\nb\n")
    rdd = sc.textFile(log)
    assert rdd.collect() == ["a", "b"]
    log.write_text("a\nb\nc\n")
    assert rdd.collect() == ["a", "b"]
    log.write_text("a\n")
    with raises("INPUT_CHANGED"):
        rdd.collect()


def test_links_are_followed(sc, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "target").write_text("linked\n" * 50)
    (tmp_path / "in" / "link").symlink_to(tmp_path / "target")
    assert [sc.textFile(tmp_path / path).count() for path in ("in", "in/*", "in/link")] == [50] * 3


def test_each_compression(sc, tmp_path):
    packers = {"xz": lzma.compress, "zst": pa.Codec("zstd").compress, "lz4": pa.Codec("lz4").compress}
    for suffix, pack in packers.items():
        (tmp_path / f"text.{suffix}").write_bytes(pack(f"{suffix}\r\n".encode() * 50))
    assert sc.textFile(tmp_path, 9).countByValue() == dict.fromkeys(packers, 50)
    assert sc.wholeTextFiles(tmp_path).values().map(len).collect() == [250, 200, 250]


def test_bad_input_is_named(sc, tmp_path):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(b"line\n" * 99)[:-9])
    with raises("READ_FAILED", r"cannot read .*cut\.gz"):
        sc.textFile(tmp_path).map(len).count()
    with raises("PATH_NOT_FOUND", r"does not exist: .*gone"):
        sc.textFile(f"{tmp_path}/cut.gz,{tmp_path}/gone").count()
    with raises("PATH_NOT_FOUND", "empty"):
        sc.textFile(f"{tmp_path}/cut.gz,").count()


@pytest.mark.parametrize("call", ["info", "cat_file"])
def test_an_outage_is_not_blamed_on_the_job(sc, tmp_path, monkeypatch, call):
    def reset(*args, **options):
        raise ConnectionResetError

    (tmp_path / "text").write_text("a\n")
    monkeypatch.setattr(LocalFileSystem, call, reset)
    with raises("SERVICE_UNAVAILABLE"):
        sc.textFile(tmp_path).map(len).count()


@pytest.mark.slow
def test_an_object_store(client, minio, bucket):
    options = {"storageOptions": minio}
    with DaskContext(client) as sc:
        sc.range(300, numSlices=3).saveAsTextFile(f"{bucket}/out", **options)
        for path in ("out", "out/", "o*", "out/part-*"):
            assert sc.textFile(f"{bucket}/{path}", 5, **options).map(int).collect() == list(range(300))
        assert sc.wholeTextFiles(f"{bucket}/out", **options).keys().first() == f"{bucket}/out/part-00000"
        with raises("OUTPUT_EXISTS"):
            sc.range(1).saveAsPickleFile(f"{bucket}/out", **options)
        sc.setCheckpointDir(f"{bucket}/checkpoints", **options)
        (rdd := sc.range(3)).checkpoint()
        assert (rdd.count(), rdd.collect()) == (3, [0, 1, 2])
        assert rdd.getCheckpointFile().startswith(sc.getCheckpointDir())


class Twice(Threads):
    """Runs each graph twice at once, and uses the results of one."""

    def run(self, graph, fetch, hold):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            other = pool.submit(dask.threaded.get, graph, list(fetch))
            used = super().run(graph, fetch, hold)
            other.result()
        return used


def test_only_one_execution_of_a_task_is_written_and_counted(tmp_path):
    with DaskContext(Twice(2)) as sc:
        total = sc.accumulator(0)

        def draw(row):
            (tmp_path / f"drawn-{(number := random.randrange(10**18))}").touch()
            total.add(number)
            return number

        sc.range(50, numSlices=3).map(draw).saveAsTextFile(tmp_path / "out")
        assert len(list(tmp_path.glob("drawn-*"))) == 100
        assert sc.textFile(tmp_path / "out").map(int).sum() == total.value
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"_SUCCESS", *(f"part-0000{n}" for n in range(3))}


def test_a_failed_save_leaves_nothing(tmp_path):
    with DaskContext("local[1]") as sc, raises("USER_CODE_FAILED"):
        sc.parallelize([1, 0, 1], 3).map(lambda x: 1 / x).saveAsTextFile(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_batch_that_runs_again_replaces_its_own_folder_and_no_other(sc, tmp_path):
    widths = [3, 1, 1, 1, 1]

    def save(rdd):
        rdd.repartition(widths.pop(0)).saveAsTextFile(tmp_path / "out")
        if len(widths) == 4:
            raise OSError("the first attempt fails after writing")

    with StreamingContext(sc) as ssc:
        ssc.queueStream([[1, 2], [3]]).foreachRDD(save)
        ssc.step()
        with raises("OUTPUT_EXISTS"):
            ssc.step()
    assert visible(tmp_path / "out") == ["_SUCCESS", "part-00000"]
    assert sorted(sc.textFile(tmp_path / "out").collect()) == ["1", "2"]


def test_one_batch_cannot_write_a_folder_twice(sc, tmp_path):
    with StreamingContext(sc) as ssc:
        ssc.queueStream([[1]]).foreachRDD(lambda rdd: [rdd.saveAsTextFile(tmp_path / "out") for _ in range(2)])
        with raises("OUTPUT_EXISTS"):
            ssc.step()
