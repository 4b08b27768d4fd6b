"""Tumbling windows on a zone's clock and calendar."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

from dstream import tumbling
from tests.oracle import context, run, slow_after

MINUTE = timedelta(minutes=1)

# The day of a change of the clocks. Among them are changes at midnight, by half an hour, and over a whole day.
CHANGES = [
    ("America/New_York", "2013-03-10"),
    ("America/New_York", "2013-11-03"),
    ("America/Havana", "2023-03-12"),
    ("America/Havana", "2023-11-05"),
    ("America/Sao_Paulo", "2018-02-18"),
    ("America/St_Johns", "2005-10-30"),
    ("America/St_Johns", "2005-04-03"),
    ("Australia/Lord_Howe", "2024-04-07"),
    ("Australia/Lord_Howe", "2024-10-06"),
    ("Pacific/Apia", "2011-12-30"),
    ("Asia/Kathmandu", "1986-01-01"),
]


@pytest.mark.parametrize(("zone", "day"), slow_after(5, CHANGES))
def test_windows_begin_when_a_watcher_of_the_wall_clock_would_begin_them(zone, day):
    first = datetime.fromisoformat(day).replace(tzinfo=UTC) - timedelta(days=3)
    instants = [first + minute * MINUTE for minute in range(6 * 1440)]
    times = np.array([int(instant.timestamp()) * 10**6 for instant in instants])
    walls = times // 60_000_000 + [instant.astimezone(ZoneInfo(zone)).utcoffset() // MINUTE for instant in instants]
    for minutes in (30, 60, 120, 360, 1440):
        passed = np.maximum.accumulate(walls) // minutes
        begins = (np.diff(passed) > 0) | ((walls[1:] % minutes == 0) & (minutes < 1440))
        edges = times[1:][begins]
        inside = times[(edges[0] <= times) & (times < edges[-1])]
        grid = tumbling(minutes * MINUTE, zone).grid
        found = np.searchsorted(edges, inside, "right")
        assert np.array_equal(grid.starts(inside), edges[found - 1])
        assert np.array_equal(grid.ends(edges[:-1]), edges[1:])
        for time in inside[::397]:  # The answer does not depend on which other times are asked about.
            assert grid.starts(np.array([time]))[0] == edges[np.searchsorted(edges, time, "right") - 1]


@pytest.mark.parametrize("zone", slow_after(1, ["America/New_York", "Asia/Kolkata"]))
def test_days_weeks_and_months_equal_date_trunc(zone, tmp_path):
    hours = np.sort(np.random.default_rng(0).integers(0, 24 * 500, 1500))
    times = pa.array(np.datetime64("2012-12-01", "us") + hours * np.timedelta64(1, "h")).cast(pa.timestamp("us", "UTC"))
    units = ["day", "week", "month", "quarter", "year"]

    def build(ssc, t):
        rows = t.withWatermark("t", 0).select("id")
        return [rows.groupBy(window=tumbling(f"1 {unit}", zone)).agg("count(*) AS n") for unit in units]

    def query(unit):
        start = f"date_trunc('{unit}', timezone('{zone}', t))"
        bounds = f"timezone('{zone}', {start}) AS window_start, timezone('{zone}', {start} + INTERVAL 1 {unit})"
        return f"SELECT {bounds} AS window_end, count(*) AS n FROM t GROUP BY ALL"

    result = run(build, zone, tmp_path, t=pa.table({"id": range(1500), "t": times}), batches=3)
    result.check(*map(query, units))
    assert not result.rejected


@pytest.mark.parametrize("kind", [pa.date32(), pa.timestamp("s"), pa.timestamp("ns")])
def test_times_before_the_epoch_fall_in_the_window_that_holds_them(kind):
    frame = pa.table({"t": pa.array([datetime(1969, 12, 31), datetime(1970, 1, 1)]).cast(kind)})
    with context() as ssc:
        rows = ssc.tableStream([frame]).withWatermark("t", 0)
        views = [rows.groupBy(window=tumbling(size)).agg("count(*)").toMemory() for size in ("2 days", "1 month")]
        ssc.processAllAvailable(finish=True)
        starts = [sorted(view.toArrow()["window_start"].to_pylist()) for view in views]
    assert starts == [[datetime(1969, 12, day), datetime(1970, 1, 1)] for day in (30, 1)]


def test_a_placeholder_date_in_year_one_has_a_window_too():
    frame = pa.table({"t": [datetime(1, 1, 1), datetime(2024, 1, 1)]})
    with context() as ssc:
        days = ssc.tableStream([frame]).withWatermark("t", 0).groupBy(window=tumbling("1 day", "America/New_York"))
        view = days.agg("count(*) AS n", "epoch(window_end - window_start) / 3600 AS hours").toMemory()
        ssc.processAllAvailable(finish=True)
        assert view.toArrow().select(["n", "hours"]).to_pylist() == [{"n": 1, "hours": 24}] * 2
