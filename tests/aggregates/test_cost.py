"""A batch reads little state, however much there is. Rows are counted, not timed."""

import numpy as np
import pyarrow as pa
import pytest

from dstream import counted, session, sliding, trailing, tumbling
from dstream.state.runs import Run
from dstream.state.store import Store
from tests.aggregates.data import sliding_sql
from tests.oracle import context, run

HISTORY = 20_000


def rows(keys, seconds):
    times = np.datetime64("2024-01-01", "us") + np.asarray(seconds) * np.timedelta64(1, "s")
    return pa.table({"k": keys, "t": times, "v": seconds})


def windowed(window, aggregates="count(DISTINCT v) AS n, median(v) AS middle, last(v) AS latest", emit=None):
    return lambda t: t.groupBy("k", window=window).agg(aggregates, emit=emit)


MERGED = "count(DISTINCT v) AS n, stddev(v) AS spread, arg_max(t, v) AS peak"
STEPS = {
    "running": windowed(None, MERGED),
    "tumbling": windowed(tumbling("30 days")),
    "tumbling updates": windowed(tumbling("30 days"), MERGED, "updates"),
    "sliding": windowed(sliding("1m", "10s")),
    "one session": windowed(session("1m")),
    "many sessions": windowed(session("1s")),
    "counted": windowed(counted(10**6)),
    "trailing": windowed(trailing("7 days", "10s"), MERGED),
    "leaderboard": lambda t: t.groupBy("v").agg("count(*) AS n").top(3, by="n"),
    "top": lambda t: t.top(3, by="v", per="k"),
}


@pytest.mark.parametrize(
    ("step", "keys"), [*((step, "hot key") for step in STEPS), ("running", "many keys"), ("one session", "many keys")]
)
@pytest.mark.slow
def test_a_small_batch_reads_little_of_a_large_state(step, keys, monkeypatch):
    seconds = np.arange(HISTORY) * 2
    frames = [rows(seconds * (keys == "many keys"), seconds), rows([0, 0, 0], [3, HISTORY, 2 * HISTORY])]
    read, find = [], Run.find
    with context() as ssc:
        STEPS[step](ssc.tableStream(frames).withWatermark("t", "1 day")).changes().foreachBatch(lambda *_: None)
        ssc.step()
        monkeypatch.setattr(Run, "find", lambda *args: read.append(find(*args)) or read[-1])
        monkeypatch.setattr(Store, "scan", None)
        assert ssc.step().rows_in == {"tables": 3}
    assert sum(map(len, read)) < HISTORY / 100


def test_sliding_windows_of_many_panes_are_merged_through_blocks(tmp_path):
    seconds = np.sort(np.random.default_rng(0).integers(0, 900, 1500))
    table = rows(seconds % 7 // 4, seconds)
    aggregates = "sum(v) AS total, min(v) AS least, var_pop(v) AS spread, last(v ORDER BY t) AS latest"

    def build(ssc, t):
        return t.withWatermark("t", 0).groupBy("k", window=sliding("400s", "1s")).agg(aggregates)

    result = run(build, 0, tmp_path, t=table, batches=2, restarts=0)
    result.check(f"SELECT window_start, window_end, k, {aggregates} FROM {sliding_sql(400, 1)} GROUP BY ALL")


def test_a_slide_rewrites_none_of_the_panes_in_the_middle_of_the_window(monkeypatch):
    written, write = [], Store.write
    with context() as ssc:
        frames = [rows([0] * 500, np.arange(500)), rows([0], [500]), rows([0], [501])]
        counts = ssc.tableStream(frames).withWatermark("t", 0).groupBy("k", window=sliding("400s", "1s"))
        counts.agg("count(*) AS n").foreachBatch(lambda *_: None)
        ssc.step(), ssc.step()
        monkeypatch.setattr(Store, "write", lambda store, rows: written.append(len(rows)) or write(store, rows))
        assert sum(ssc.step().rows_out.values()) == 1
    assert written == [4]
