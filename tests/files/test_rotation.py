"""A file is known by what it is: through renames, copies and compression, and apart from others with equal content."""

import gzip
import os
import random
import shutil
import time

import fsspec
import pyarrow as pa
import pytest

from dstream import tumbling
from dstream.connectors.files import identity, ledger, tracking
from dstream.connectors.files.listing import Watched
from tests.errors import raises
from tests.files.logs import Logs
from tests.files.test_growing import PACKERS, parquet

pytestmark = pytest.mark.slow

ROTATED = [
    "app.log.1",
    "app.log-20240501",
    "app.log.2024-05-01_10-00",
    "app.1.log",
    "app-2024-05-01.log",
    "old/app.log.1",
]


@pytest.mark.parametrize("to", [*ROTATED, "done/anything"])
def test_a_renamed_log_is_followed(logs, to):
    logs.put("app.log", "a\n")
    logs.read()
    logs.add("app.log", "b\n")
    logs.move("app.log", to)
    logs.put("app.log", "c\n")
    assert sorted(logs.read().split()) == ["a", "b", "c"]
    logs.add(to, "d\n"), logs.add("app.log", "e\n")
    assert sorted(logs.read().split()) == ["a", "b", "c", "d", "e"]


@pytest.mark.parametrize("to", ROTATED)
def test_copying_and_truncating_reads_each_line_once_at_every_stage(logs, to):
    logs.put("app.log", "a\nb\n")
    logs.read()
    logs.add("app.log", "c\n")
    logs.put(to, "a\n")
    assert logs.read() == "a b c"
    logs.add("app.log", "d\n")
    logs.copy("app.log", to)
    assert logs.read() == "a b c d"
    logs.put("app.log", "")
    assert logs.read() == "a b c d"
    logs.add("app.log", "e\n")
    assert logs.read() == "a b c d e"


def test_a_copy_that_lacks_the_last_lines_read_is_not_new(logs):
    logs.put("app.log", "a\nb\n")
    logs.copy("app.log", "app.log.1")
    logs.add("app.log", "c\n")
    assert logs.read() == "a b c"
    logs.put("app.log", "d\n")
    assert logs.read() == "a b c d"
    logs.pack("app.log.1", "app.log.2.gz"), logs.remove("app.log.1")
    assert logs.read() == "a b c d"


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_log_is_read_once_while_it_is_compressed_and_after(logs, suffix):
    logs.put("day.log", "a\nb\n")
    logs.read()
    logs.add("day.log", "c\n")
    logs.put(f"day.log.{suffix}", PACKERS[suffix](b"a\nb\nc\n")[:-4])
    assert logs.read() == "a b c"
    logs.pack("day.log", suffix=suffix)
    assert logs.read() == "a b c"
    logs.remove("day.log")
    assert logs.read() == "a b c"
    logs.put("day.log", "a\nb\nc\n"), logs.remove(f"day.log.{suffix}")
    assert logs.read() == "a b c"


def test_both_forms_of_a_file_found_together_count_once_and_the_longer_is_read_to_its_end(logs):
    logs.put("a.log", "a\nb\n"), logs.pack("a.log")
    logs.put("b.log", "c\n"), logs.put("b.log.gz", gzip.compress(b"c\nd\n"))
    assert logs.read() == "a b c d"
    logs.put("e.log", "e\n")
    logs.read()
    logs.put("e.log.gz", gzip.compress(b"e\nf\n"))
    assert logs.read() == "a b c d e f"


@pytest.mark.parametrize("path", ["", "*.log", "app.log"])
@pytest.mark.parametrize("copies", [False, True])
def test_several_rotations_between_two_looks_are_read_oldest_first(logs, path, copies):
    logs.put("app.log", "0\n")
    logs.read(path=logs.folder / path)
    for generation in range(4):
        logs.tick()
        logs.add("app.log", f"{generation + 1}\n")
        for number in reversed(range(2, generation + 1)):
            logs.move(f"app.log.{number}.gz", f"app.log.{number + 1}.gz")
        if generation:
            logs.pack("app.log.1", "app.log.2.gz"), logs.remove("app.log.1")
        (logs.copy if copies else logs.move)("app.log", "app.log.1")
        logs.put("app.log", "")
    logs.add("app.log", "5\n")
    assert logs.read(path=logs.folder / path) == "0 1 2 3 4 5"


def test_files_that_the_path_leaves_out_are_read_only_if_rotated_out_of_it(logs):
    logs.put("app.log.1", "history\n"), logs.put("app.log", "a\n")
    assert logs.read(path=logs.folder / "*.log") == "a"
    logs.tick()
    (
        logs.move("app.log.1", "app.log.2"),
        logs.put("app.log.7", "download\n"),
        logs.put("b.log.gz", gzip.compress(b"b\n")),
    )
    assert logs.read(path=logs.folder / "*.log") == "a"


@pytest.mark.parametrize(
    ("first", "second"), [("a.log", "b.log"), ("part-1", "part-2"), ("x/a", "y/a"), ("a.txt", "a-2.txt")]
)
@pytest.mark.parametrize("deletes", [False, True])
def test_unrelated_files_with_equal_content_both_count(logs, first, second, deletes):
    logs.put(first, "ok\n")
    logs.read()
    logs.tick()
    if deletes:  # The next file is likely to get its inode.
        logs.remove(first)
    logs.put(second, "ok\n")
    assert logs.read() == "ok ok"


@pytest.mark.parametrize("copies", [False, True])
def test_generations_with_equal_content_all_count(logs, copies):
    logs.put("app.log", "ok\n")
    logs.read()
    logs.tick()
    (logs.copy if copies else logs.move)("app.log", "app.log.1")
    logs.tick()
    logs.put("app.log", "ok\n")
    assert logs.read() == "ok ok"


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 10))))
def test_a_log_may_begin_with_all_of_an_earlier_generation(logs, seed):
    rng, written = random.Random(seed), []
    copies, compresses, path = rng.random() < 0.5, rng.random() < 0.5, logs.folder / rng.choice(["", "app.log"])
    suffix = ".gz" * compresses
    logs.put("app.log", "first\n"), logs.read(path=path)
    for turn in range(6):
        for number in reversed(range(1, turn + 1)):
            logs.move(f"app.log.{number}{suffix}", f"app.log.{number + 1}{suffix}")
        logs.tick(), (logs.copy if copies else logs.move)("app.log", "app.log.1"), logs.put("app.log", "")
        if compresses:
            logs.pack("app.log.1"), logs.remove("app.log.1")
        lines = ["started", *(f"{turn}-{at}" for at in range(rng.choice([0, 0, 2])))] if turn < 5 else ["last"]
        logs.tick(), logs.put("app.log", "".join(f"{line}\n" for line in lines)), written.extend(lines)
        if rng.random() < 0.7:
            logs.read(path=path)
    assert sorted(logs.read(path=path).split()) == sorted(["first", *written])


@pytest.mark.parametrize("path", ["app.log", "*.log"])
@pytest.mark.parametrize("to", ["old/app.log.1", "app.log.May01"])
def test_a_log_is_followed_out_of_its_path(logs, path, to):
    logs.put("app.log", "a\n")
    logs.read(path=logs.folder / path)
    logs.add("app.log", "b\n"), logs.move("app.log", to), logs.put("app.log", "c\n")
    assert sorted(logs.read(path=logs.folder / path).split()) == ["a", "b", "c"]


@pytest.mark.parametrize("to", ["2024/01/app.log", "2024-05-01-app.log", "app.log.May01.gz", "app.zip"])
def test_an_archive_that_is_made_by_hand_is_not_read_again(logs, to):
    logs.put("app.log", "a\n")
    logs.read(), logs.add("app.log", "b\n"), (logs.folder / to).parent.mkdir(parents=True, exist_ok=True)
    if (suffix := to.rpartition(".")[2]) in PACKERS:
        logs.pack("app.log", to, suffix), logs.remove("app.log")
    else:
        logs.copy("app.log", to), logs.put("app.log", "")
    assert logs.read() == "a b"


def test_a_file_that_an_editor_saves_with_more_lines_and_a_backup_goes_on(logs):
    logs.put("a.txt", "1\n2\n")
    logs.read(), logs.tick()
    logs.move("a.txt", "a.txt.bak"), logs.put("a.txt", "1\n2\n3\n")
    assert logs.read() == "1 2 3"


def test_a_hard_link_is_the_same_file(logs):
    logs.put("b", "x\n")
    os.link(logs.folder / "b", logs.folder / "a")
    assert logs.read() == "x"
    logs.add("b", "y\n"), logs.remove("a")
    assert logs.read() == "x y"


def test_a_name_that_is_used_again_is_a_new_file(logs):
    for turn, rows in enumerate(["1\n2\n", "3\n4\n", "1\n2\n", "5\n"]):
        logs.tick()
        if turn == 3:
            logs.remove("export.csv")
        logs.put("export.csv", f"n\n{rows}")
        read = logs.read("csv", "n int")
    assert read == "1 2 3 4 1 2 5"


def test_a_parquet_name_may_be_used_again_but_not_for_its_old_rows_and_more(logs):
    for rows in ([1, 2], [3, 4]):
        logs.put("a", parquet(pa.table({"n": rows})))
        logs.read("parquet"), logs.tick()
    logs.move("a", "b")
    assert logs.read("parquet") == "1 2 3 4"
    logs.put("b", parquet(pa.table({"n": [3, 4, 5]})))
    with raises("INPUT_CHANGED", "in/b has been edited"):
        logs.read("parquet")


EDITS = {
    "first line": lambda lines: ["changed", *lines[1:]],
    "same length": lambda lines: [*lines[: len(lines) // 2], "x" * 8, *lines[len(lines) // 2 + 1 :]],
    "same length and more": lambda lines: [*EDITS["same length"](lines), "more"],
    "line put before": lambda lines: ["new", *lines],
    "oldest dropped": lambda lines: [*lines[len(lines) // 2 :], *(f"later {line}" for line in lines)],
    "many put before": lambda lines: [*(f"earlier {line}" for line in lines), *lines],
    "cut short": lambda lines: lines[:2],
    "line endings": lambda lines: [f"{line}\r" for line in lines],
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("count", [6, 300_000])
def test_an_edit_of_what_was_read_stops_the_job_and_putting_it_back_is_a_way_on(logs, edit, count):
    def few(stream):
        return stream.where("value IN ('00000001', 'last')")

    lines = [f"{number:08}" for number in range(count)]
    logs.put("a", "\n".join([*lines, ""]))
    logs.read(then=few, settings={"task_size": 500_000, "first_batch_size": 1_500_000}), logs.tick()
    logs.put("a", "\n".join([*EDITS[edit](lines), ""]))
    with raises("INPUT_CHANGED", "in/a has been edited"):
        logs.read(then=few)
    logs.put("a", "\n".join([*lines, "last", ""]))
    assert logs.read(then=few) == "00000001 last"


def test_an_edited_file_is_no_new_one_for_its_backup_or_its_new_name_but_a_copy_is(logs):
    logs.put("a.txt", "1\n2\n3\n")
    logs.read()
    logs.move("a.txt", "a.txt.bak"), logs.put("a.txt", "1\nx\n3\n")
    with raises("INPUT_CHANGED", r"a\.txt has been edited"):
        logs.read()
    logs.remove("a.txt"), logs.put("a.txt.bak", "1\nx\n3\n"), logs.move("a.txt.bak", "b")
    with raises("INPUT_CHANGED", "in/b has been edited"):
        logs.read()
    logs.copy("b", "c"), logs.remove("b")
    assert logs.read() == "1 2 3 1 x 3"


def test_a_large_growing_file_is_checked_a_part_at_a_time(bench, monkeypatch):
    monkeypatch.setattr(identity, "_STEP_BYTES", 1_000_000)
    path = bench.write("a", "".join(f"{number:09}\n" for number in range(400_000)))
    ssc = bench.start("text", then=lambda stream: stream.where("false"))
    for _ in range(2):
        ssc.processAllAvailable()
        bench.append("a", "more\n")
    with open(path, "r+b") as file:
        file.seek(2_000_000), file.write(b"x")
    for _ in range(3):
        ssc.step()
        bench.append("a", "more\n")
    with raises("INPUT_CHANGED", "has been edited"):
        ssc.step()


def test_a_folder_that_is_copied_elsewhere_or_renamed_within_is_not_read_again(logs, monkeypatch):
    monkeypatch.setattr(ledger, "_MOST_RECENT", 2)
    monkeypatch.setattr(tracking, "KEPT", 2)
    for number in range(9):
        logs.put(f"new/{number}", f"{number}\n")
    before = logs.read()
    logs.move("new", "done")
    assert logs.read() == before
    shutil.copytree(logs.folder / "done", logs.folder / "_copy", copy_function=shutil.copy)
    shutil.rmtree(logs.folder / "done"), logs.move("_copy", "done")
    assert logs.read() == before
    logs.move("done/3", "three")
    assert logs.read() == before


def test_a_log_that_is_out_of_sight_while_it_is_compressed_is_known_again(logs):
    logs.put("app.json", "a\n")
    logs.read()
    logs.add("app.json", "b\n"), logs.move("app.json", "app.123.tmp"), logs.put("app.json", "c\n")
    assert logs.read() == "a c"
    logs.pack("app.123.tmp", "app.2024-05-01.0.json.gz")
    assert logs.read() == "a c b"


@pytest.mark.parametrize("how", ["rename", "copy", "compress"])
@pytest.mark.parametrize("path", ["", "app.log"])
def test_planned_input_is_found_after_its_file_is_rotated(logs, how, path):
    logs.put("app.log", "a\nb\n")
    logs.plan_and_fail(path=logs.folder / path)
    logs.add("app.log", "c\n")
    {"rename": logs.move, "copy": logs.copy, "compress": logs.pack}[how](
        "app.log", "app.log.1" + ".gz" * (how == "compress")
    )
    logs.put("app.log", "dddddddd\n")
    assert logs.read(path=logs.folder / path) == "a b c dddddddd"


def test_planned_lines_that_a_truncation_destroyed_do_not_stop_the_job(logs, caplog):
    logs.put("app.log", "a\nb\n"), logs.copy("app.log", "app.log.1"), logs.add("app.log", "c\n")
    logs.plan_and_fail()
    logs.put("app.log", "d\n")
    assert logs.read() == "a b d"
    assert "app.log are lost" in caplog.text
    assert logs.bench.rejected()["record"].tolist() == ["bytes 4 to 6"]


def test_a_planned_generation_that_has_aged_out_is_recorded_as_lost_but_one_that_was_deleted_stops_the_job(logs):
    logs.put("app.log.1", "old\n")
    logs.read(), logs.tick()
    logs.put("app.log", "a\n")
    logs.plan_and_fail(), logs.tick()
    logs.put("app.log", "cc\n")
    with raises("INPUT_CHANGED", "has been rewritten"):
        logs.read()
    logs.put("app.log.1", "bbb\n")
    assert logs.read() == "old bbb cc"
    assert logs.bench.rejected()["record"].tolist() == ["bytes 0 to 2"]


def test_a_writer_that_keeps_its_offset_through_a_truncation_leaves_no_zeros_in_a_row(logs):
    with open(logs.folder / "app.log", "wb", buffering=0) as writer:
        writer.write(b"a\n" * 20_000)
        logs.read(then=lambda stream: stream.where("value <> 'a'"))
        logs.copy("app.log", "app.log.1"), os.truncate(logs.folder / "app.log", 0)
        writer.write(b"b\n")
    assert logs.read(then=lambda stream: stream.where("value <> 'a'")) == "b"


def test_a_rotation_in_the_middle_of_a_backlog_makes_no_row_late(logs):
    def daily(stream):
        return stream.withWatermark("t", "1s").groupBy(window=tumbling("1d")).agg("count(*) AS n").select("n")

    logs.put("a.log", "t\n2020-01-09\n"), logs.put("b.log", "t\n" + "2020-01-01\n" * 2000)
    options = {"then": daily, "settings": {"first_batch_size": 9000, "max_batch_size": 9000, "task_size": 1000}}
    assert logs.bench.start("csv", "t timestamp", **options).step().backlog_bytes
    logs.pack("b.log", "b.log.1.gz"), logs.remove("b.log")
    logs.read("csv", "t timestamp", **options)
    logs.bench.ssc.processAllAvailable(finish=True)
    assert logs.bench.values() == [2000, 1]


def test_a_listing_that_shows_one_file_under_two_names_is_made_again(logs, monkeypatch):
    def torn(self, *given, **options):
        found = real(self, *given, **options)
        if "app.log.1" in found.files:
            logs.pack("app.log.1", "app.log.2.gz"), logs.remove("app.log.1")
            found.files["app.log.2.gz"] = self.stat("app.log.2.gz")
        return found

    logs.put("app.log.1", "a\n")
    logs.read()
    real = Watched.files
    monkeypatch.setattr(Watched, "files", torn)
    assert logs.read() == "a"
    assert os.listdir(logs.folder) == ["app.log.2.gz"]


def test_a_finished_job_has_no_new_input_when_its_files_are_rotated(bench):
    bench.write("app.log", "a\n")
    bench.read("text", finish=True)
    (bench.folder / "app.log").rename(bench.folder / "app.log.1")
    assert bench.read("text") == [("a",)]


def test_logs_that_are_mirrored_to_an_object_store_are_read_once(bench):
    store, root = fsspec.filesystem("memory"), f"memory://mirror-{time.time_ns()}"
    store.pipe({f"{root}/app.log": b"a\n", f"{root}/app.log.1": b"z\n"})
    bench.read("text", path=root)
    store.pipe(
        {f"{root}/app.log": b"c\n", f"{root}/app.log.1": b"a\nb\n", f"{root}/app.log.2.gz": gzip.compress(b"z\n")}
    )
    assert sorted(bench.read("text", path=root)) == [("a",), ("b",), ("c",), ("z",)]
    store.rm(root, recursive=True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 12))))
def test_the_job_may_look_or_fail_between_any_two_steps_of_a_rotation(bench, seed):
    rng = random.Random(seed)
    logs, written = Logs(bench, restarts=False), []
    copies, compresses, dated = (rng.random() < 0.5 for _ in range(3))
    options = {"path": logs.folder / rng.choice(["", "*.log", "app.log"]), "maxFilesPerBatch": rng.choice([None, 1])}

    def write():
        for _ in range(rng.randrange(3)):
            written.append(str(len(written)))
            logs.add("app.log", f"{written[-1]}\n")

    def rotation(turn):
        to = f"app.log-2024050{turn}" if dated else "app.log.1"
        for name in () if dated else sorted(os.listdir(logs.folder), reverse=True)[:-1]:
            yield logs.move(name, name.replace(name[8], str(int(name[8]) + 1)))
        logs.tick()
        if copies:
            yield logs.put(to, (logs.folder / "app.log").read_bytes()[: rng.randrange(4)])
        yield (logs.copy if copies else logs.move)("app.log", to)
        yield logs.put("app.log", "")
        write()
        if compresses:
            yield logs.put(f"{to}.gz", gzip.compress((logs.folder / to).read_bytes())[: rng.randrange(20)])
            yield logs.pack(to)
            yield logs.remove(to)

    logs.put("app.log", "first\n")
    logs.read(**options)
    for turn in range(5):
        write()
        for _ in rotation(turn):
            if (chance := rng.random()) < 0.1:
                logs.bench.start("text", **options)
            if chance < 0.3:
                logs.bench.ssc.step()
    assert sorted(logs.read(**options).split()) == sorted(["first", *written])
