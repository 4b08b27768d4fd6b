"""What a folder holds besides plain files: tables, hidden names, and files whose names do not say what they are."""

import fsspec
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import write_deltalake

from tests.errors import raises
from tests.files.test_growing import PACKERS, parquet

LOGS = {
    "Delta Lake": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-a.metadata.json",
}
DATA = parquet(pa.table({"n": [1]}))


@pytest.mark.parametrize("kind", LOGS)
@pytest.mark.parametrize("path", ["", "t", "t/**/*.parquet", "t/data", "t/data/day=1"])
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.slow
def test_a_table_is_refused_by_name_from_above_and_from_within(bench, kind, path, remote):
    root = f"memory://{bench.folder}" if remote else str(bench.folder)
    store = fsspec.filesystem("memory") if remote else fsspec.filesystem("file", auto_mkdir=True)
    store.pipe({f"{root}/t/{LOGS[kind]}": b"{}", f"{root}/t/data/day=1/a.parquet": DATA})
    with raises("READ_FAILED", rf"in/t is an? (Apache )?{kind} table"):
        bench.read("parquet", "n int", path=f"{root}/{path}")
    store.rm(root, recursive=True)


def test_a_folder_that_becomes_a_table_stops_the_job_and_a_glob_leaves_one_out(bench):
    bench.write("loose/a", DATA)
    bench.read("parquet", then=lambda stream: stream.named("in"))
    write_deltalake(bench.folder / "table", pd.DataFrame({"n": [2]}))
    with raises("READ_FAILED", "Delta"):
        bench.ssc.step()
    bench.write("loose/b", DATA)
    ssc = bench.start("parquet", path=bench.folder / "l*", then=lambda stream: stream.named("in"))
    assert ssc.step().rows_in == {"in": 1}


def test_a_folder_that_is_only_called_metadata_is_input(bench):
    bench.write("metadata/a.json", '{"n":1}\n')
    assert bench.read("json") == [(1,)]


def test_temporary_suffixes_hide_files_and_not_folders_and_each_name_is_logged_once(bench, caplog):
    for name in ["a.tmp", "lost+found/a", "spare.part/a", "x.tmp/a"]:
        bench.write(name, f"{name}\n")
    assert bench.read("text") == [("spare.part/a",), ("x.tmp/a",)]
    bench.write("b.tmp", "")
    bench.ssc.step(), bench.ssc.step()
    assert [caplog.text.count(repr(name)) for name in ("a.tmp", "lost+found", "b.tmp")] == [1, 1, 1]


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_needs_no_suffix(bench, suffix):
    bench.write("part-1", PACKERS[suffix](b"n\n1\n"))
    assert bench.read("csv") == [(1,)]


def test_binary_records_that_begin_like_gzip_are_records(bench):
    bench.write("a", b"\x1f\x8b\x08\x00")
    seen = []
    bench.context().binaryRecordsStream(bench.folder, 2).foreachRDD(lambda rdd: seen.extend(rdd.collect()))
    bench.ssc.step()
    assert seen == [b"\x1f\x8b", b"\x08\x00"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("pack", [bytes, PACKERS["gz"]])
def test_a_byte_order_mark_gives_the_encoding(bench, encoding, pack):
    bench.write("a", pack("\ufeffn;s\r\n1;Zoë 🙂\r\n".encode(encoding)))
    assert bench.read("csv") == [(1, "Zoë 🙂")]


def test_half_precision_floats_are_floats_at_any_depth(bench):
    halves = pa.array([1.5, None], pa.float32()).cast(pa.float16())
    nested = {
        "vector": pa.FixedSizeListArray.from_arrays(halves, 1),
        "point": pa.StructArray.from_arrays([halves], "x"),
    }
    bench.write("a", parquet(pa.table({"x": halves, **nested})))
    assert bench.read("parquet") == [(1.5, [1.5], {"x": 1.5}), (None, [None], {"x": None})]


def test_the_name_of_a_file_can_be_a_column(bench):
    bench.write("day=1/a.csv", "n\n1\n"), bench.write("b.csv", "n\n2\n")
    assert bench.read("csv", metadata=["file"]) == [(2, None, "b.csv"), (1, 1, "day=1/a.csv")]
    bench.write("c.csv", "n\n3\n")
    assert bench.read("csv", metadata=["file"])[2:] == [(3, None, "c.csv")]


def test_the_column_of_file_names_can_have_another_name(bench):
    bench.write("a.csv", "file\nx\n")
    with raises("DUPLICATE_COLUMN", r'metadata={"file": "source_file"}'):
        bench.start("csv", metadata=True)
    only = {"path": bench.folder / "a.csv", "then": lambda stream: stream.select("source_file")}
    assert bench.read("csv", metadata={"file": "source_file"}, **only) == [("a.csv",)]
