"""Malformed records are rejected one by one, exactly once, and no value is changed on the way in."""

import gzip
import itertools
import json
import random
import tracemalloc
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from dstream.connectors.files import line_reader
from dstream.expr.schemas import parse_schema
from dstream.formats.json_records import MAX_DEPTH, read_records
from dstream.formats.locale import PLAIN, Locale
from dstream.formats.records import Sieve, all_begin_with, line_bounds
from dstream.formats.values import read_values
from tests.errors import raises
from tests.files.test_growing import parquet

BAD = object()
MORNING = datetime(2024, 1, 5, 8, 0)
TEXTS = {
    "bigint": {
        "7": 7,
        " +7 ": 7,
        "7.0": 7,
        "7e2": 700,
        "1 000": 1000,
        "\u22127": -7,
        "NA": None,
        "NaN": None,
        "9223372036854775807": 2**63 - 1,
        "9223372036854775808": BAD,
        "9007199254740993.0": 2**53 + 1,
        **dict.fromkeys(["1.7", "1e-1", "true", "0x10", "1_000", "7 kg", "1.0000000000000000001"], BAD),
    },
    "utinyint": {"255": 255, "256": BAD, "-1": BAD},
    "double": {"1.5": 1.5, "-.5e1": -5.0, "1,234.5": 1234.5, "-inf": float("-inf"), "1e400": BAD, "1.2.3": BAD},
    "decimal(5,2)": {"1.5": Decimal("1.5"), "1.230": Decimal("1.23"), "1.234": BAD, "1234.5": BAD},
    "boolean": {"TRUE": True, "no": False, "1": True, "2": BAD},
    "date": {
        **dict.fromkeys(["2024-01-05", "2024/1/5", "20240105", "5.1.2024", "2024-01-05 00:00:00"], MORNING.date()),
        **dict.fromkeys(["5 Jan 2024", "05-JAN-2024", "Friday, January 5th, 2024"], MORNING.date()),
        "13/01/2024": date(2024, 1, 13),
        "01/13/2024": date(2024, 1, 13),
        "2/2/2024": date(2024, 2, 2),
        **dict.fromkeys(["2024-01-05 10:00", "2024-02-30", "01/02/03", "45296", "01/02/2024"], BAD),
    },
    "timestamp": {
        **dict.fromkeys(["2024-01-05 08:00", "2024-01-05T08:00:00Z", "2024-01-05T10:00:00+02:00"], MORNING),
        **dict.fromkeys(["2024-01-05 02:30:00 -0530", "Jan 5, 2024 8:00 AM", "2024-01-05 08:00:00 UTC"], MORNING),
        "2024-01-05 12:00:00.5 am": datetime(2024, 1, 5, 0, 0, 0, 500_000),
        "1969-12-31 23:59:59.000001000": datetime(1969, 12, 31, 23, 59, 59, 1),
        **dict.fromkeys(["2024-01-05 08:00 EST", "2024-01-05 25:00", "1704441600"], BAD),
    },
    "timestamptz": dict.fromkeys(["2024-01-05 08:00", "2024-01-05T09:00+01"], MORNING.replace(tzinfo=UTC)),
    "time": {"8:05": time(8, 5), "8:05:01 pm": time(20, 5, 1), "08:05:00+02": BAD, "8": BAD},
}
JSONS = {
    "bigint": {
        "1": 1,
        "1.0": 1,
        '"1"': 1,
        "null": None,
        "1.7": BAD,
        "true": BAD,
        "[1]": BAD,
        "9007199254740993.0": BAD,
    },
    "boolean": {"true": True, "1": BAD},
    "varchar": {'"a\\u00e9"': "aé", '"null"': "null", "5": "5", '{"a": [1]}': '{"a":[1]}'},
    "decimal(30,20)": {"0.12345678901234567891": Decimal("0.12345678901234567891"), "1e-21": BAD, "01.5": BAD},
    "int[]": {"[1, null]": [1, None], "[]": [], "null": None, "[1.5]": BAD, "1": BAD, '"[1]"': BAD},
    "int[2]": {"[1, 2]": [1, 2], "[1]": BAD, "null": None},
    "map(int, int[])": {'{"1": [2], "3": null}': [(1, [2]), (3, None)], '{"a": []}': BAD, '{"1": 2}': BAD},
    "struct(a int, b struct(t timestamp)[])": {
        '{"A": 1, "b": [{"T": "2024-01-05T10:00:00+02:00"}, null], "c": 0}': {"a": 1, "b": [{"t": MORNING}, None]},
        "{}": {"a": None, "b": None},
        '{"b": [{"t": 5}]}': BAD,
        "[]": BAD,
    },
}


@pytest.mark.parametrize("kind", TEXTS)
def test_a_text_gives_its_exact_value_or_a_fault_alone_or_among_others(kind):
    cases, arrow_type = TEXTS[kind], parse_schema(f"x {kind}").types[0]
    for texts in [list(cases), *([text] for text in cases)]:
        array, faults = read_values(pa.array(texts), arrow_type, Locale(PLAIN.sample))
        assert array.type == arrow_type
        read = [BAD if faults and faults[at].is_valid else array[at].as_py() for at in range(len(texts))]
        assert dict(zip(texts, read, strict=True)) == {text: cases[text] for text in texts}


@pytest.mark.parametrize("seed", range(3))
def test_lines_are_found_however_close_together(seed):
    rng = random.Random(seed)
    for shortest, longest in ((0, 3), (7, 9), (6, 300), (8, 300)):
        lines = [b"x" * rng.randint(shortest, longest) + b"\n" for _ in range(5000)] + [b"x"] * (seed % 2)
        assert line_bounds(b"".join(lines)).tolist() == [0, *itertools.accumulate(map(len, lines))]


def test_first_bytes_are_judged_as_python_would():
    for records in itertools.product([b"", b"{", b"{a", b"a{"], repeat=3):
        for start in range(4):
            wanted = all(record.startswith(b"{") for record in records[start:])
            assert all_begin_with(pa.array(records)[start:], b"{") == wanted


@pytest.mark.parametrize("kind", JSONS)
def test_a_json_value_gives_its_exact_value_or_a_fault(kind):
    cases, schema = JSONS[kind], parse_schema(f"x {kind}")
    lines = {f'{{"s": "\\": 1.5,", "x": {text}}}': value for text, value in cases.items()}
    data = "\n".join(lines).encode()
    sieve = Sieve(data, line_bounds(data))
    column = read_records(sieve, schema, PLAIN, closed=False)["x"]
    assert column.type == schema.types[0]
    assert column.to_pylist() == [value for value in cases.values() if value is not BAD]
    rejected = {record for _, records, _ in sieve.malformed for record in records.to_pylist()}
    assert rejected == {line for line, value in lines.items() if value is BAD}


@pytest.mark.parametrize(
    ("format", "bad", "cause"),
    [
        ("csv", b"2,caf\xe9", "not utf-8 text. If the file is in another encoding"),
        ("csv", b"2", "does not have the file's 2 fields"),
        ("csv", b"2,b,c", "does not have the file's 2 fields"),
        ("csv", b'2,"b', "quote is not closed"),
        ("csv", b'2,"b"c', "out of place"),
        ("csv", b"2,b\r4,d", "carriage return"),
        ("csv", b"1.7,b", 'column n: "1.7" does not fit integer'),
        ("json", b'{"n":2,"s":"\xff"}', "not utf-8 text"),
        ("json", b'{"n":2', "not valid JSON"),
        ("json", b'{"n":2} and more', "not valid JSON"),
        ("json", b"\0\0", "not a JSON object"),
        ("json", b"[2]", "not a JSON object"),
        ("json", b'{"n":true}', 'column n: "true" does not fit integer'),
        pytest.param("json", b'{"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested over 256", id="deep"),
    ],
)
def test_one_bad_record_is_rejected_once_with_its_line_and_cause(bench, format, bad, cause):
    around = {"csv": b'n,s\n1,a\n%s\n3,"c"\n', "json": b'\n{"n":1,"s":"a"}\n%s\n{"N":3,"s":"c"}\n'}
    path = bench.write("a", around[format] % bad)
    progress = bench.start(format, "n int, s varchar").step()
    assert (progress.rows_in, progress.rejected) == ({"files-in": 3}, {"malformed": 1})
    assert bench.rows() == [(1, "a"), (3, "c")]
    ((origin, detail, record),) = bench.rejected()[["origin", "detail", "record"]].values
    assert (origin, record) == (f"{path}, line 3", bad.decode(errors="backslashreplace"))
    assert cause in detail


def test_nesting_up_to_the_limit_is_read_and_brackets_in_strings_do_not_count(bench):
    def nested(depth):
        return f'{{"n":{depth},"s":"{"[" * 999}","x":{"[" * (depth - 1)}{"]" * (depth - 1)}}}\n'

    bench.write("a", nested(MAX_DEPTH + 1) + nested(MAX_DEPTH) + nested(2))
    assert bench.read("json", "n int") == [(MAX_DEPTH,), (2,)]


def test_far_into_a_file_the_origin_is_a_byte_offset(bench):
    good = ("é" * 999 + "\n").encode("cp1252") * 2500
    path = bench.write("a", good + b"\x81\n")
    bench.read("text", encoding="cp1252", settings={"task_size": "1200kB"}, then=lambda s: s.where("false"))
    assert bench.rejected()["origin"].tolist() == [f"{path}, byte {len(good)}"]


def test_a_stray_quote_does_not_hold_up_a_still_file(bench):
    bench.write("a", 'n,s\n1,"a\n2,b\n3,c')
    assert bench.read("csv", "n int, s varchar") == [(2, "b"), (3, "c")]
    assert bench.rejected()["record"].tolist() == ['1,"a']


def test_on_bad_record_fail_stops_and_rejecting_goes_on(bench):
    bench.write("a", "n\n1\nx\n")
    with raises("MALFORMED_RECORD", r'(?s)in/a, line 3: column n: "x".*onBadRecord="reject"'):
        bench.read("csv", "n int", onBadRecord="fail")
    assert bench.read("csv", "n int") == [(1,)]


def test_only_the_columns_in_use_are_parsed(bench):
    bench.write("a", "n,m\n1,x\n")
    assert bench.read("csv", "n int, m int", then=lambda stream: stream.select("n")) == [(1,)]


@pytest.mark.parametrize(
    ("format", "data"),
    [("csv", "n\n1\n2\n3,4\n"), ("json", "{}\n{}\n{\n"), ("parquet", parquet(pa.table({"n": [1, 2]})))],
)
def test_rows_are_counted_when_no_column_is_in_use(bench, format, data):
    bench.write("a", data)
    assert bench.read(format, "n int", then=lambda stream: stream.select("7 AS x")) == [(7,), (7,)]


def test_a_file_that_is_mostly_rejected_is_said(bench, caplog):
    bench.write("a", "n\n$1\n$2\n")
    assert bench.read("csv", "n int", allowAllRejected=True) == []
    assert "rejected 2 of 2 records" in caplog.text
    assert 'in/a, line 2: column n: "$1"' in caplog.text


@pytest.mark.parametrize("format", ["csv", "text"])
def test_a_record_at_the_limit_is_read_and_a_longer_one_rejected(bench, monkeypatch, format):
    monkeypatch.setattr(line_reader, "MAX_RECORD_BYTES", 100)
    bench.write("a", f"value\n{'a' * 99}\n{'b' * 100}\nc\n{'d' * 101}")
    assert bench.read(format, "value varchar")[-2:] == [("a" * 99,), ("c",)]
    assert [record.strip()[0] for record in bench.rejected()["record"]] == ["b", "d"]
    assert [len(record) for record in bench.rejected()["record"]] == [100, 101]


@pytest.mark.slow
def test_a_compression_bomb_is_rejected_in_bounded_memory(bench):
    bench.write("a.gz", gzip.compress(b'{"n":1}\n') + gzip.compress(b"0" * 2**22) * 40 + gzip.compress(b'\n{"n":2}\n'))
    ssc = bench.start("json", "n int")
    tracemalloc.start()
    try:
        ssc.processAllAvailable()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100 << 20
    assert bench.values() == [1, 2]
    assert "the record has 167,772,161 bytes" in bench.rejected()["detail"][0]


def test_parquet_rows_that_would_change_are_rejected(bench):
    text = pa.array([b"a", b"b", b"\xff", b"d", b"e"]).view(pa.string())
    moments = pa.array([0, 0, 0, 1, 10**6], pa.timestamp("ns", "Asia/Tokyo"))
    table = pa.table({"N": [1.0, 1.7, 3.0, 4.0, 5.0], "s": text, "t": moments, "l": [[{"a": 1}]] * 4 + [[{"a": 300}]]})
    path = bench.write("a", parquet(table, row_group_size=2))
    schema = "n int, s varchar, t timestamp_ms, l struct(a tinyint)[]"
    assert bench.read("parquet", schema, settings={"task_size": 1}) == [(1, "a", datetime(1970, 1, 1), [{"a": 1}])]
    rejected = bench.rejected().sort_values("origin")
    assert rejected["origin"].tolist() == [f"{path}, row {row}" for row in (2, 3, 4, 5)]
    assert [detail.split(":")[0] for detail in rejected["detail"]] == [f"column {name}" for name in "nstl"]
    assert json.loads(rejected["record"].iloc[0])["N"] == 1.7


def test_a_parquet_column_of_another_kind_stops_the_job(bench):
    bench.write("a", parquet(pa.table({"n": [True]})))
    with raises("READ_FAILED", "holds n as bool, which is not read as integer"):
        bench.read("parquet", "n int")
    assert bench.read("parquet", "n boolean") == [(True,)]


def test_damaged_parquet_pages_stop_the_job_with_a_way_on(bench):
    data = parquet(pa.table({"n": range(100)}))
    bench.write("a", data[:4] + b"\xff" * 40 + data[44:])
    with raises("READ_FAILED", r"(?s)in/a is cut short or damaged.*skipFiles"):
        bench.read("parquet")
    assert bench.read("parquet", "n int", skipFiles="a") == []
