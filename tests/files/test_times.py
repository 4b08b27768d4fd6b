"""Nanoseconds, counts since 1970, and local times."""

import json
import random
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dstream.connectors.files.reader import Options
from dstream.expr.schemas import parse_schema
from dstream.formats.locale import PLAIN
from dstream.formats.values import read_values
from tests.errors import raises

EPOCH, TEN = datetime(1970, 1, 1), datetime(2024, 5, 1, 10)


def read(texts, kind="timestamp", **options):
    """The values, which are the same by one cast as when a bad text beside them has each examined."""
    [kind], locale = parse_schema(f"x {kind}").types, Options(**options).locale(PLAIN.sample)
    alone = [read_values(pa.array([text]), kind, locale).array[0].as_py() for text in texts[:12]]
    clean = read_values(pa.array(texts), kind, locale).array.to_pylist()
    assert read_values(pa.array([*texts, "bad"]), kind, locale).array.to_pylist() == [*clean, None]
    assert clean[:12] == alone
    return clean


def test_digits_past_the_microsecond_are_dropped_and_never_rounded_up():
    texts = ["2024-05-01T10:00:00.1234569", "2024-05-01 10:00:00.999999999", "1969-12-31 23:59:59.9999999"]
    expected = [TEN.replace(microsecond=123456), TEN.replace(microsecond=999999), EPOCH - timedelta(microseconds=1)]
    assert read(texts) == read([f"{text}Z" for text in texts]) == expected
    assert read(["9999-01-01 00:00:00.0000001"], "timestamptz") == [datetime(9999, 1, 1, tzinfo=UTC)]
    assert read(["10:00:00.1234567"], "time") == [time(10, 0, 0, 123456)]
    assert read(["2024-05-01 10:00:00.0001"], "timestamp_ms") == [None]
    assert read(texts[:1], "timestamp_ns")[0].nanosecond == 900


@pytest.mark.parametrize("digits", ["123456", "1234567", "123456789"])
@pytest.mark.parametrize(("zone", "directive"), [("", ""), ("+0000", "%z")])
def test_a_format_reads_as_many_digits(digits, zone, directive):
    found = read([f"10h00m00.{digits} 2024|05|01{zone}"], timestamp_format=f"%Hh%Mm%S.%f %Y|%m|%d{directive}")
    assert found == [TEN.replace(microsecond=123456)]


def test_nanoseconds_of_parquet_fit_at_any_depth(bench):
    nanos = pa.array([1999, -1, None], pa.timestamp("ns", "Asia/Tokyo"))
    clocks = pa.array([1999, 0, None], pa.time64("ns"))
    pq.write_table(pa.table({"t": nanos, "s": pa.StructArray.from_arrays([clocks], ["c"])}), bench.folder / "a")
    micro = timedelta(microseconds=1)
    assert bench.read("parquet", "t timestamp, s struct(c time)") == [
        (EPOCH + micro, {"c": time(0, 0, 0, 1)}),
        (EPOCH - micro, {"c": time()}),
        (None, {"c": None}),
    ]


def test_nanoseconds_are_inferred_as_a_timestamp_that_every_sink_takes(bench):
    bench.write("a", '{"t":"2024-05-01T10:00:00.123456789Z"}\n')
    assert bench.read("json") == [(TEN.replace(microsecond=123456, tzinfo=UTC),)]
    assert bench.stream.schema == parse_schema("t timestamptz")


@pytest.mark.parametrize(("unit", "places"), [("s", 9), ("ms", 6), ("us", 3), ("ns", 0)])
@pytest.mark.parametrize("whole", [True, False])
def test_counts_since_1970_agree_with_arithmetic(unit, places, whole):
    rng, scale = random.Random(1), 10**places
    nanos = [rng.randrange(-(2**62), 2**62) for _ in range(200)] + [-1, 0]
    nanos = [n // scale * scale for n in nanos] if whole else nanos
    fraction = "" if whole or not places else f".{{:0{places}}}"
    texts = [("-" * (n < 0) + "{}" + fraction).format(*divmod(abs(n), scale)) for n in nanos]
    assert read(texts, timestamp_format=f"epoch_{unit}") == [EPOCH + timedelta(microseconds=n // 1000) for n in nanos]


def test_what_else_a_column_of_counts_may_hold():
    texts = [
        "1.7145576e12",
        " 1714557600000",
        "1714557600000,0",
        "2024-05-01 10:00",
        "NA",
        "0x10",
        "1" + "0" * 16,
        "9e99",
    ]
    assert read(texts, timestamp_format="epoch_ms") == [TEN] * 4 + [None] * 4
    assert read(["1714557600000"], timestamp_format="epoch_s") == [None]
    assert read(["1714557600"], timestamp_format="epoch_s", timezone="Asia/Tokyo") == [TEN]
    days = read(["1714521600000", "20240501", "1714557600000"], "date", timestamp_format="epoch_ms")
    assert days == [date(2024, 5, 1), date(2024, 5, 1), None]


@pytest.mark.parametrize("format", ["csv", "json"])
@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        ("1714557600.123456999", {"timestampFormat": "epoch_s"}, TEN.replace(microsecond=123456)),
        ('"1714557600001"', {"timestampFormat": "epoch_ms"}, TEN.replace(microsecond=1000)),
        ("1714557600000001999", {"timestampFormat": "epoch_ns"}, TEN.replace(microsecond=1)),
        ('"2024-05-01 12:00"', {"timezone": "Europe/Paris"}, TEN),
    ],
)
def test_the_options_apply_at_any_depth(bench, format, value, options, expected):
    nested = f'{{"l":[{value}]}}'
    quoted = nested.replace('"', '""')
    bench.write("a", f'{{"t":{value},"s":{nested}}}\n' if format == "json" else f't,s\n{value},"{quoted}"\n')
    assert bench.read(format, "t timestamp, s struct(l timestamp[])", **options) == [(expected, {"l": [expected]})]


@pytest.mark.parametrize("zone", ["Europe/Paris", "America/Sao_Paulo", "Australia/Lord_Howe", "Pacific/Apia"])
def test_local_times_agree_with_python_through_a_year_of_changes(zone):
    starts = [datetime(2011, 1, 1), datetime(2050, 1, 1)]
    local = [start + timedelta(minutes=55 * n) for start in starts for n in range(9600)]
    expected = [moment.replace(tzinfo=ZoneInfo(zone)).astimezone(UTC) for moment in local]
    assert read(list(map(str, local)), "timestamptz", timezone=zone) == expected


def test_a_skipped_time_moves_on_and_a_repeated_one_is_the_first():
    found = read(["2024-03-31 02:30", "2024-03-31 03:30", "2024-10-27 02:30"], timezone="Europe/Paris")
    assert found == [datetime(2024, 3, 31, 1, 30)] * 2 + [datetime(2024, 10, 27, 0, 30)]


def test_only_times_without_a_zone_get_one():
    paris = {"timezone": "Europe/Paris"}
    texts = ["2024-05-01T10:00:00Z", "2024-05-01 10:00 UTC", "2024-05-01 11:00+01:00", "1 May 2024 12:00 PM"]
    assert read(texts, **paris) == [TEN] * 4
    assert read(["2024-05-01"], **paris) == [datetime(2024, 4, 30, 22)]
    assert read(["2024-05-01"], "date", **paris) == [TEN.date()] and read(["10:00"], "time", **paris) == [TEN.time()]
    assert read(["2024-05-01 15:30"], timezone="+05:30") == [TEN]
    assert read(["0001-01-02 00:00", "9999-12-31 23:59"], timezone="+01:00")[1] == datetime(9999, 12, 31, 22, 59)
    for text, format in [("12h 1|5|2024", ""), ("10h 1|5|2024Z", "Z"), ("11h 1|5|2024+0100", "%z")]:
        assert read([text], timestamp_format=f"%Hh %d|%m|%Y{format}", **paris) == [TEN]


def test_a_local_time_is_inferred_with_its_zone(bench):
    bench.write("a", json.dumps({"t": "2024-05-01 12:00:00", "d": "2024-05-01"}) + "\n")
    assert bench.read("json", timezone="Europe/Paris") == [(TEN.replace(tzinfo=UTC), TEN.date())]


@pytest.mark.parametrize("zone", ["Paris", "", "Europe", "../etc/passwd", "+25:00", 2])
def test_a_bad_zone_is_refused_as_the_job_is_built(bench, zone):
    with raises("INVALID_ARGUMENT", "is not a time zone"):
        bench.start("csv", "t timestamp", timezone=zone)


def test_counts_need_a_schema_and_a_known_unit(bench):
    bench.write("a", "t\n1714557600\n")
    with raises("MISSING_SCHEMA", r'(?s)needs a schema.*schema="t bigint", with the type timestamp'):
        bench.start("csv", timestampFormat="epoch_s")
    with raises("INVALID_ARGUMENT", "epoch_s, epoch_ms"):
        bench.start("csv", "t timestamp", timestampFormat="epoch")
    assert bench.read("csv", "t timestamp", timestampFormat="epoch_s") == [(TEN,)]
