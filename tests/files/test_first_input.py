"""A source that would reject all of its first input has the wrong options."""

import subprocess
import sys
from datetime import datetime

import pandas as pd
import pytest

from tests.errors import raises

TEN = datetime(2024, 5, 1, 10)
PARQUET = pd.DataFrame({"v": ["tea"]}).to_parquet()


@pytest.mark.parametrize(
    ("data", "wrong", "named", "right", "expected"),
    [
        *(
            (
                f'{{"v":{1714557600 * 1000**n}}}\n',
                {},
                f'timestampFormat="epoch_{unit}"',
                {"timestampFormat": f"epoch_{unit}"},
                TEN,
            )
            for n, unit in enumerate(["s", "ms", "us", "ns"])
        ),
        ('{"v":"1714557600000"}\n', {"timestampFormat": "epoch_s"}, "epoch_ms", {"timestampFormat": "epoch_ms"}, TEN),
        ("v\n10h 1|5|24\n", {"format": "csv"}, "timestampFormat=", {"timestampFormat": "%Hh %d|%m|%y"}, TEN),
        ("v,w\n2024-05-01 10:00,1\n", {}, 'format="csv"', {"format": "csv"}, TEN),
        ("tea\n", {"schema": "v varchar"}, 'format="text"', {"format": "text"}, "tea"),
        (PARQUET, {"schema": "v varchar"}, 'format="parquet"', {"format": "parquet"}, "tea"),
        ('{"v":"Zoë"}\n'.encode("cp1252"), {"schema": "v varchar"}, "encoding=", {"encoding": "cp1252"}, "Zoë"),
        (
            '{"v":"tea"}'.encode("utf-16-le"),
            {"schema": "v varchar"},
            'encoding="utf-16-le"',
            {"encoding": "utf-16-le"},
            "tea",
        ),
        ('{"v":"tea"}\n', {"schema": "v int"}, "schema=", {"schema": "v varchar"}, "tea"),
        (PARQUET, {"format": "parquet", "schema": "v int"}, "schema=", {"schema": "v varchar"}, "tea"),
    ],
    ids=lambda value: value if isinstance(value, str) and "=" in value else "",
)
@pytest.mark.slow
def test_the_error_names_the_option_which_then_works_on_the_same_checkpoint(bench, data, wrong, named, right, expected):
    bench.write("a", data)
    wrong = {"format": "json", "schema": "v timestamp", **wrong}
    with raises("ALL_RECORDS_REJECTED") as stop:
        bench.read(**wrong, finish=True)
    assert named in str(stop.value) and not list(bench.checkpoint.glob("[pcr]*/*"))
    assert bench.read(**wrong | right) == [(expected,)]
    assert bench.rejected().empty


def test_one_sound_record_in_any_file_or_partition_is_enough(bench):
    for number in range(5):
        bench.write(str(number), "bad\n" * 3)
    with raises("ALL_RECORDS_REJECTED", "15 records"):
        bench.read("json", "v int", settings={"task_size": 1})
    bench.append("4", '{"v":1}\n')
    assert bench.read("json", "v int", settings={"task_size": 1}) == [(1,)]
    assert len(bench.rejected()) == 15


def test_input_that_really_is_all_bad_can_be_rejected_and_later_input_needs_no_option(bench):
    bench.write("1", "bad\n")
    with raises("ALL_RECORDS_REJECTED", "allowAllRejected=True"):
        bench.read("json", "v int")
    assert bench.read("json", "v int", allowAllRejected=True) == []
    bench.write("2", "worse\n")
    assert bench.read("json", "v int") == []
    assert bench.rejected()["record"].tolist() == ["bad", "worse"]


def test_batches_without_records_are_not_the_first_input(bench):
    bench.write("1", "\n\n")
    assert bench.start("json", "v timestamp").step().batch == 0
    bench.write("2", '{"v":1714557600}\n')
    with raises("ALL_RECORDS_REJECTED", "epoch_s"):
        bench.read("json", "v timestamp")
    assert bench.read("json", "v timestamp", timestampFormat="epoch_s") == [(TEN,)]
    bench.write("3", "bad\n")
    assert bench.read("json", "v timestamp", timestampFormat="epoch_s") == [(TEN,)]


def test_only_the_columns_in_use_count(bench):
    bench.write("1", '{"a":1,"b":"x"}\n')
    assert bench.read("json", "a int, b int", then=lambda stream: stream.select("a")) == [(1,)]


def test_a_source_that_is_added_to_a_job_is_checked_before_any_callback(bench):
    bench.write("good/1", '{"v":1}\n')
    bench.write("bad/1", "v\n1\n")
    bench.read("json", "v int", path=bench.folder / "good")
    ssc, calls = bench.start("json", "v int", path=bench.folder / "good"), []
    ssc.fileStream(bench.folder / "bad", "json", "v int").foreachBatch(lambda frame, batch: calls.append(batch))
    with raises("ALL_RECORDS_REJECTED"):
        ssc.step()
    assert not calls


@pytest.mark.slow
def test_the_command_exits_with_1(bench, tmp_path):
    bench.write("1", '{"t":1714557600000}\n')
    (tmp_path / "job.py").write_text(
        "from dstream import StreamingContext\n"
        "ssc = StreamingContext(checkpoint='checkpoint')\n"
        "ssc.fileStream('in', 'json', 't timestamp').toFiles('out')\n"
        "ssc.start()\nssc.awaitTermination()\n"
    )
    command = [sys.executable, "-m", "dstream", "run", "job.py"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=False)
    assert ended.returncode == 1 and 'timestampFormat="epoch_ms"' in ended.stderr
