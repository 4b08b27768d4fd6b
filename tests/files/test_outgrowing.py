"""A wrong guess of a schema costs no row."""

import json
import re
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dstream import Checkpoint
from dstream.expr.schemas import parse_schema
from tests.errors import raises

pytestmark = pytest.mark.slow

BIG = 2**53 + 1
FORMATS = ["csv", "json", "parquet"]


def file_of(format, **columns):
    rows = list(zip(*columns.values(), strict=True))
    if format == "csv":
        return "".join(",".join(map(str, row)) + "\n" for row in [columns, *rows])
    if format == "json":
        return "".join(json.dumps(dict(zip(columns, row, strict=True)), default=str) + "\n" for row in rows)
    huge = [name for name, values in columns.items() if any(type(v) is int and v >= 2**63 for v in values)]
    table = pa.table(
        {name: pa.array(values, pa.uint64() if name in huge else None) for name, values in columns.items()}
    )
    pq.write_table(table, sink := pa.BufferOutputStream())
    return sink.getvalue()


def printed(bench, format, **options):
    """The wider schema and the old one, from the error that stops the job before its commit."""
    before = len(Checkpoint(bench.checkpoint).batches())
    with raises("SCHEMA_MISMATCH") as stop:
        bench.read(format, **options)
    assert len(Checkpoint(bench.checkpoint).batches()) == before
    return [json.loads(text) for text in re.findall(r'pass schema=(".*")', str(stop.value))]


def go_on(bench, format, schema):
    """The rows that one more run reads."""
    ssc, out = bench.context(), bench.folder.parent / "out"
    ssc.fileStream(bench.folder, format, schema).toFiles(out)
    ssc.processAllAvailable()
    return [tuple(row.values()) for row in pq.read_table(out).to_pylist()]


CASES = {
    "a fraction": (FORMATS, [1, 2], [9.5, 3.0], "double", None),
    "a larger integer": (FORMATS, [1], [2**63 + 1], "decimal(38, 0)", None),
    "a huge integer": (["csv", "json"], [1], [-(10**30) - 1, 1], "decimal(38, 0)", None),
    "an integer that a double would round": (FORMATS, [0.5], [BIG], "decimal(38, 9)", None),
    "both at once": (["csv", "json"], [1], [BIG, 0.5], "decimal(38, 9)", None),
    "a time of day": (FORMATS, [date(2024, 5, 1)], [datetime(2024, 5, 2, 10)], "timestamp", None),
    "codes": (FORMATS, [1, 2], ["A1", "B2", "3"], "varchar", None),
    "a leading zero": (["csv", "json"], [12345], ["01234"], "varchar", None),
    "words among booleans": (FORMATS, [True], ["maybe", "never"], "varchar", None),
    "infinity": (FORMATS, [1], [float("inf")], "double", None),
    "a nested fraction": (FORMATS[1:], [{"a": [1]}], [{"a": [1.5]}], "struct(a double[])", None),
    "a nested field": (FORMATS[1:], [[{"a": 1}]], [[{"a": 2, "b c": "x"}]], 'struct(a bigint, "b c" varchar)[]', None),
    "another shape": (FORMATS[1:], [{"a": 1}], [[1]], "varchar", ["[1]"]),
    "an empty object": (
        ["json"],
        [{"a": 1}],
        [{"a": 1, "b": {}}],
        "struct(a bigint, b varchar)",
        [{"a": 1, "b": "{}"}],
    ),
}


@pytest.mark.parametrize(("case", "format"), [(name, format) for name, case in CASES.items() for format in case[0]])
def test_the_job_stops_and_the_printed_schema_reads_every_row(bench, case, format):
    _, first, later, kind, expected = CASES[case]
    bench.write("1", file_of(format, v=first))
    bench.read(format)
    inferred = bench.stream.schema
    bench.write("2", file_of(format, v=later))
    wider, old = printed(bench, format)
    assert (parse_schema(wider), parse_schema(old)) == (parse_schema(f"v {kind}"), inferred)
    assert [value for (value,) in go_on(bench, format, wider)] == (expected or later)
    assert bench.rejected().empty


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mode", ["reject", "fail"])
def test_the_printed_schema_covers_every_file_and_task_of_the_batch(bench, format, mode):
    bench.write("1", file_of(format, a=[1], b=[1]))
    bench.read(format)
    bench.write("2", file_of(format, a=[2.5], b=[2]))
    bench.write("3", file_of(format, a=[BIG], b=[3], **{"new one": [1]}))
    bench.write("4", file_of(format, a=[4], b=[4.5], **{"new one": [1.5]}))
    wider, _ = printed(bench, format, settings={"task_size": 1}, onBadRecord=mode)
    assert parse_schema(wider) == parse_schema('a decimal(38, 9), b double, "new one" double')
    assert go_on(bench, format, wider) == [(2.5, 2, None), (BIG, 3, 1), (4, 4.5, 1.5)]
    assert bench.rejected().empty


@pytest.mark.parametrize("format", FORMATS)
def test_state_goes_on_under_the_printed_schema_and_the_old_one_rejects(bench, format):
    def counted(stream):
        return stream.where("price > 0").groupBy("k").agg("count(*) AS n", "sum(price::double) AS total")

    bench.write("1", file_of(format, k=["a"], price=[10]))
    bench.read(format, then=counted)
    bench.write("2", file_of(format, k=["a"], price=[9.5]))
    wider, old = printed(bench, format, then=counted)
    assert bench.read(format, wider, then=counted) == [("a", 2, 19.5)]
    bench.write("3", file_of(format, k=["a", "a"], price=[0.5, 1.0]))
    assert bench.read(format, old, then=counted) == [("a", 3, 20.5)] and len(bench.rejected()) == 1


@pytest.mark.parametrize(
    ("first", "later", "kept"),
    [
        (1, 9.5, 1.0),
        (1, 10**30, Decimal(1)),
        (1, "007", "1"),
        (Decimal("1.5"), Decimal("12.25"), Decimal("1.5")),
        ("2024-05-01", "2024-05-01 10:00", datetime(2024, 5, 1)),
        ({"a": [1]}, {"a": [0.5], "b": 1}, {"a": [1.0], "b": None}),
    ],
)
def test_a_view_keeps_its_rows_under_the_printed_schema(bench, first, later, kept):
    format = "parquet" if isinstance(first, Decimal) else "json"
    bench.write("1", file_of(format, v=[first]))
    bench.read(format)
    bench.write("2", file_of(format, v=[later], new=[2]))
    wider, _ = printed(bench, format)
    for _ in range(2):
        [old, new] = bench.read(format, wider)
        assert old == (kept, None) and type(old[0]) is type(new[0])
    assert len(Checkpoint(bench.checkpoint).state("memory")) == 2


@pytest.mark.parametrize(("known", "new"), ["bB", "Bb"])
def test_a_new_key_may_differ_from_a_known_one_only_in_case(bench, known, new):
    bench.write("1", file_of("json", **{known: [1]}))
    bench.read("json")
    bench.write("2", file_of("json", **{new: [2.5], known: [3]}))
    wider, _ = printed(bench, "json")
    assert wider == f"{known} bigint, {new}_1 double" and go_on(bench, "json", wider) == [(3, 2.5)]


def test_a_log_that_is_rotated_after_its_plan_still_stops_the_job(bench):
    bench.write("app.log", file_of("json", v=[1]))
    bench.read("json")
    bench.append("app.log", file_of("json", v=[2.5]))
    printed(bench, "json")
    (bench.folder / "app.log").rename(bench.folder / "app.log.1")
    bench.write("app.log", file_of("json", v=[3, 4, 5]))
    assert go_on(bench, "json", printed(bench, "json")[0]) == [(2.5,), (3,), (4,), (5,)]


def test_first_input_may_outgrow_the_sample(bench):
    bench.write("1", "v\n" + "1\n" * 600_000 + "9.5\n")
    with raises("SCHEMA_MISMATCH", 'schema="v double"'):
        bench.read("csv")
    assert sum(value for (value,) in bench.read("csv", "v double")) == 600_009.5


def test_a_folders_value_may_outgrow_its_column(bench):
    bench.write("shop=1/a", "v\n1\n")
    bench.read("csv")
    bench.write("shop=web/a", "v\n2\n")
    assert go_on(bench, "csv", printed(bench, "csv")[0]) == [(2, "web")]


@pytest.mark.parametrize("format", FORMATS)
def test_a_column_that_the_job_does_not_use_outgrows_nothing(bench, format):
    bench.write("1", file_of(format, a=[1], b=[1]))
    bench.read(format, then=lambda stream: stream.select("a"))
    bench.write("2", file_of(format, a=[2], b=[2.5], c=[1]))
    assert bench.read(format, then=lambda stream: stream.select("a")) == [(1,), (2,)]


@pytest.mark.parametrize("format", ["csv", "json"])
@pytest.mark.parametrize(
    "files",
    [[[1, "oops", 2]], [[1, 2], ["oops"]], [["oops", 1], [2, 3, 4, 5, 6]], [[1, 2] * 49 + ["oops", "oops"]]],
    ids=["in a file", "in a file of its own", "in a small file", "two in a hundred"],
)
@pytest.mark.parametrize("late", [False, True])
def test_an_odd_cell_among_numbers_is_a_malformed_record(bench, format, files, late):
    if late:
        bench.write("0", file_of(format, v=[0]))
        bench.read(format)
    for number, values in enumerate(files, 1):
        bench.write(str(number), file_of(format, v=values))
    cells = [0] * late + [value for values in files for value in values]
    assert bench.read(format) == [(value,) for value in cells if value != "oops"]
    assert len(bench.rejected()) == cells.count("oops")


@pytest.mark.parametrize("format", ["csv", "json"])
@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ([[1, "oops"]], "varchar"),
        ([[1], ["a"], ["b"]], "varchar"),
        ([[1, 2, 3, 4, 5, 6, "x", "x"]], "varchar"),
        ([[*range(100), "007"]], "varchar"),
        ([[BIG, 0.5]], "decimal(38, 9)"),
        ([[0.1234567891], [BIG]], "decimal(38, 18)"),
        ([[BIG, 1e-30]], "varchar"),
        ([[1, 10**25]], "decimal(38, 0)"),
        ([[1, 10**40 + 1]], "varchar"),
        ([[2**53, 10**20, 0.5]], "double"),
    ],
)
def test_inference_rejects_and_rounds_nothing_else(bench, format, files, kind):
    for number, values in enumerate(files):
        bench.write(str(number), file_of(format, v=values))
    found, cells = [value for (value,) in bench.read(format)], [value for values in files for value in values]
    assert bench.stream.schema == parse_schema(f"v {kind}")
    as_written = {"varchar": str, "double": float}.get(kind, lambda value: Decimal(str(value)))
    assert found == list(map(as_written, cells))
