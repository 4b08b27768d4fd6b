"""Which files are read, in what order and batches, and what happens when one changes."""

import os

import pytest

from dstream import tumbling
from dstream.connectors.files.content import Content
from tests.errors import raises


def test_files_are_read_once_in_natural_order_whatever_their_mtime(bench):
    for name in ["10", "2", "1/b", "1/a10", "1/a9"]:
        os.utime(bench.write(name, f"{name}\n"), (5, 5))
    assert bench.read("text", maxFilesPerBatch=1) == [("1/a9",), ("1/a10",), ("1/b",), ("2",), ("10",)]
    os.utime(bench.write("0", "old\n"), (1, 1))
    os.utime(bench.folder / "2")
    assert bench.read("text")[5:] == [("old",)]
    assert bench.ssc.step() is None


def test_hidden_and_temporary_names_are_skipped(bench):
    hidden = ["_SUCCESS", ".a", "a.tmp", "a.csv.part", "a~", "~$a", ".dstream/a", "_temporary/0/a"]
    for name in [*hidden, "a", "_batch=1/a"]:
        bench.write(name, f"{name}\n")
    assert bench.read("text") == [("_batch=1/a",), ("a",)]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.log", ["a.log"]),
        ("**/*.log", ["a.log", "d1/c.log", "d2/e/f.log", "x [1]/g.log"]),
        ("d?", ["d1/c.log", "d2/e/f.log"]),
        ("d[2-9]/*/f.*", ["d2/e/f.log"]),
        ("x [1]", ["x [1]/g.log"]),
        ("x [1]/*.log", ["x [1]/g.log"]),
        ("b.txt", ["b.txt"]),
    ],
)
def test_a_path_may_be_a_glob_or_a_file(bench, pattern, names):
    for name in ["a.log", "b.txt", "d1/c.log", "d2/e/f.log", "x [1]/g.log"]:
        bench.write(name, f"{name}\n")
    assert bench.read("text", path=bench.folder / pattern) == [(name,) for name in names]


def test_what_links_lead_to_is_read_once(bench, tmp_path):
    bench.write("day/a", "a\n")
    (tmp_path / "outside").write_text("outside\n")
    for name, target in {"current": "day/a", "all": "day", "day/up": "..", "z": "../outside", "no": "gone"}.items():
        (bench.folder / name).symlink_to(target)
    assert bench.read("text") == [("a",), ("outside",)]


def test_a_name_that_is_not_text_is_read_once(bench):
    bench.write(os.fsdecode(b"caf\xe9"), b"a\n\xff\n")
    assert bench.read("text") == bench.read("text") == [("a",)]


def test_a_folder_may_appear_later(bench, caplog):
    assert bench.start("text", path=bench.folder / "later").step() is None
    assert "there is no file at" in caplog.text
    bench.write("later/a", "a\n")
    bench.ssc.step()
    assert bench.values() == ["a"]


def test_the_checkpoint_is_not_input(bench):
    bench.checkpoint = bench.folder / "checkpoint"
    bench.write("a", "a\n")
    assert bench.read("text") == bench.read("text") == [("a",)]


def test_a_named_source_may_move(bench):
    bench.write("old/a", "a\n")
    bench.read("text", path=bench.folder / "old", then=lambda stream: stream.named("in"))
    (bench.folder / "old").rename(bench.folder / "new")
    bench.write("new/b", "b\n")
    ssc = bench.start("text", path=bench.folder / "new", then=lambda stream: stream.named("in"))
    assert ssc.step().rows_in == {"in": 1}


def test_the_first_batch_is_capped(bench):
    bench.write("big", "123456789\n" * 10_000)
    progress = bench.start("text", settings={"first_batch_size": 20_000, "task_size": 5000}).step()
    assert (progress.rows_in, progress.input_bytes, progress.backlog_bytes) == ({"files-in": 2000}, 20_000, 80_000)


def test_max_files_overrides_the_byte_cap(bench):
    for name in "abc":
        bench.write(name, "123456789\n" * 100)
    progress = bench.start("text", settings={"first_batch_size": 10}, maxFilesPerBatch=2).step()
    assert (progress.rows_in, progress.backlog_bytes) == ({"files-in": 200}, 1000)


def test_what_arrives_during_process_all_available_does_not_keep_it_going(bench):
    def add(frame, batch):
        bench.write(f"more-{batch}", "x\n")
        seen.append(batch)

    seen = []
    bench.write("a", "a\n"), bench.write("b", "b\n")
    bench.context().fileStream(bench.folder, "text", maxFilesPerBatch=1).foreachBatch(add)
    bench.ssc.processAllAvailable()
    assert seen == [0, 1]


def test_metadata_and_reading_do_not_grow_with_the_files_already_read(bench, monkeypatch):
    def commit_bytes_after(first, last):
        for number in range(first, last):
            bench.write(f"{number:05}", "x\n")
        ssc.processAllAvailable()
        bench.write(f"{last:05}-alone", "x\n")
        fetched.clear()
        ssc.step(), ssc.step()
        assert set(fetched) == {f"{last:05}-alone"}
        return max((bench.checkpoint / "commits").iterdir()).stat().st_size

    fetched, fetch = [], Content._fetch
    monkeypatch.setattr(Content, "_fetch", lambda self, *span: fetched.append(self.name) or fetch(self, *span))
    # With a fixed number of files, how the backlog is cut does not follow the machine's speed.
    ssc = bench.start("text", maxFilesPerBatch=2000, then=lambda stream: stream.where("false"))
    assert commit_bytes_after(0, 10) + 100 > commit_bytes_after(10, 1500)
    fetched.clear()
    assert bench.start("text", then=lambda stream: stream.where("false")).step() is None
    assert not fetched


@pytest.mark.parametrize("restarts", [False, True])
def test_files_found_together_hold_the_watermark_and_later_ones_do_not(bench, restarts):
    def daily(stream):
        return stream.withWatermark("t", "1s").groupBy(window=tumbling("1d")).agg("count(*) AS n").select("n")

    for name, day in enumerate([9, 1, 5]):
        bench.write(f"{name}.csv", f"t\n2020-01-0{day}\n")
    for batch in range(4):
        if restarts or not batch:
            bench.start("csv", "t timestamp", maxFilesPerBatch=1, then=daily)
        bench.ssc.step()
        if not batch:
            bench.write("3.csv", "t\n2020-01-02\n")
    bench.ssc.processAllAvailable(finish=True)
    assert bench.values() == [1, 1, 1]
    assert bench.rejected()[["batch", "reason"]].values.tolist() == [[3, "late"]]


def fail_after_planning(bench):
    bench.write("a", "a\n"), bench.write("b", "b\n")
    bench.context().fileStream(bench.folder, "text").foreachBatch(lambda frame, batch: 1 / 0)
    with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
        bench.ssc.step()


@pytest.mark.parametrize("way_on", ["restore", "skip"])
@pytest.mark.parametrize(("content", "cause"), [(None, "vanished"), ("c\n", "rewritten"), ("", "rewritten")])
def test_a_planned_file_that_changes_stops_the_job_with_a_way_on(bench, content, cause, way_on):
    fail_after_planning(bench)
    (bench.folder / "a").unlink() if content is None else bench.write("a", content)
    with raises("INPUT_CHANGED", rf"(?s)in/a has .*{cause}.*skipFiles=\['a'\]"):
        bench.read("text")
    if way_on == "restore":
        bench.write("a", "a\n")
        assert bench.read("text") == [("a",), ("b",)]
    else:
        assert bench.read("text", skipFiles=["a"]) == [("b",)]


def test_a_planned_file_that_grows_gives_the_planned_rows_first(bench):
    fail_after_planning(bench)
    bench.append("a", "more\n")
    assert bench.read("text") == [("a",), ("b",), ("more",)]


def test_a_half_read_file_may_not_vanish_but_a_finished_one_may(bench):
    bench.write("a", "a\n"), bench.write("b", "123456789\n" * 1000)
    small = {"first_batch_size": 5000, "task_size": 500}
    assert bench.start("text", settings=small).step().backlog_bytes
    (bench.folder / "a").unlink()
    (bench.folder / "b").rename(bench.folder / "_b")
    with raises("INPUT_CHANGED", "in/b has vanished"):
        bench.read("text")
    (bench.folder / "_b").rename(bench.folder / "b")
    assert len(bench.read("text")) == 1001


def test_an_error_in_a_step_names_the_file(bench):
    bench.write("a", "x\n")
    with raises("BATCH_FAILED", r"input: \S+in/a\)", cause="USER_CODE_FAILED"):
        bench.read("text", then=lambda stream: stream.select("value::int AS n"))


def test_the_format_cannot_change_under_a_checkpoint(bench):
    bench.write("a", "n\n1\n")
    bench.read("text")
    with raises("INCOMPATIBLE_STATE", "now reads its files as csv"):
        bench.read("csv")


@pytest.mark.parametrize(
    ("format", "options", "code", "cause"),
    [
        ("xml", {}, "INVALID_ARGUMENT", "no format 'xml'"),
        ("csv", {}, "MISSING_SCHEMA", "no file at .* to infer a schema from"),
        ("csv", {"onBadRecord": "skip"}, "INVALID_ARGUMENT", "onBadRecord"),
        ("csv", {"maxFilesPerBatch": 0}, "INVALID_ARGUMENT", "maxFilesPerBatch"),
        ("csv", {"delimiter": "::"}, "INVALID_ARGUMENT", "one ASCII character"),
        ("csv", {"decimal": ";"}, "INVALID_ARGUMENT", "decimal"),
        ("csv", {"header": "true"}, "INVALID_ARGUMENT", "header"),
        ("csv", {"nullValues": [0]}, "INVALID_ARGUMENT", "nullValues"),
        ("csv", {"encoding": "klingon"}, "INVALID_ARGUMENT", "encoding"),
        ("csv", {"timestampFormat": "dd/MM/yyyy"}, "INVALID_ARGUMENT", "no % directive"),
        ("csv", {"timestampFormat": "%Q"}, "INVALID_ARGUMENT", "cannot be used"),
        ("json", {"header": True}, "INVALID_ARGUMENT", "option of csv files"),
        ("text", {"schema": "n int"}, "INVALID_SCHEMA", "one varchar column"),
    ],
)
def test_wrong_arguments_are_refused_when_the_job_is_built(bench, format, options, code, cause):
    with raises(code, cause):
        bench.start(format, **options)
