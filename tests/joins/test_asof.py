"""When an as-of join answers, and with which row."""

import itertools

import pyarrow as pa
import pytest

from dstream import Checkpoint
from dstream.state.runs import Run
from tests.joins.scripts import at, context, script


def asof(within=10):
    return lambda left, right: left.asofJoin(right, "k", within).named("latest")


@pytest.mark.slow
def test_it_is_backward_and_inclusive_at_both_ends(tmp_path, master):
    with script(tmp_path, asof(), master=master, partitions=3) as job:
        lefts = [("x", 19), ("x", 20), ("x", 24), ("x", 35), ("x", 35.5), ("y", 21), (None, 22)]
        pairs = job.feed(lefts, [("x", 20), ("x", 25), (None, 22)]) + job.finish()
    assert set(pairs) == {(19, None), (20, 20), (24, 20), (35, 25), (35.5, None), (21, None), (22, None)}
    assert Checkpoint(tmp_path).batches()["unmatched"].sum() == 4


def test_a_row_waits_for_the_right_watermark_and_for_nothing_else(tmp_path):
    with script(tmp_path, asof()) as job:
        assert job.feed([("x", 100)], [("x", 95)]) == []
        assert job.feed(right=[("y", 100)]) == []  # Another right row at 100 may come.
        assert job.feed(right=[("x", 100)]) == []
        assert job.feed(right=[("y", 100.000001)]) == [(100, 100)]


def test_right_rows_are_kept_for_a_left_side_that_lags(tmp_path):
    with script(tmp_path, asof()) as job:
        job.feed([("x", 1)], [("x", 5), ("x", 1000)])
        job.feed(right=[("x", 2000)])
        assert job.feed(left=[("x", 6)]) == [(6, 5)]
        job.feed(left=[("x", 1011)])
    assert Checkpoint(tmp_path).state("latest")["right.b"].tolist() == [2000]


def test_a_row_whose_answer_has_been_given_or_lost_is_late(tmp_path):
    with script(tmp_path, asof()) as job:
        job.feed([("x", 50)], [("x", 100)])
        assert job.feed([("x", 49), ("x", 99)], [("x", 98)]) == [(99, None)]
        assert sorted(job.rejected()["detail"]) == [
            "the join has closed for left rows before 2024-01-01 00:00:50",
            "the join has closed for right rows before 2024-01-01 00:01:40",
        ]


@pytest.mark.parametrize("together", [True, False])
def test_of_tied_rows_the_greatest_wins_in_any_order(tmp_path, together):
    tied = [{"k": 1, "t": at(0), "v": v, "w": w} for v, w in [(None, [9]), (2, [1, 5]), (2, [1])]]
    for number, rows in enumerate(itertools.permutations(tied)):
        frames = [pa.Table.from_pylist(batch) for batch in ([list(rows)] if together else [[row] for row in rows])]
        with context(tmp_path / str(number)) as ssc:
            left = ssc.tableStream([pa.table({"k": [1], "t": [at(1)]})]).withWatermark("t", 0)
            right = ssc.tableStream(frames, "k int, t timestamp, v int, w int[]").withWatermark("t", 0)
            view = left.asofJoin(right, "k", 5).select("v", "w").toMemory()
            ssc.processAllAvailable(finish=True)
        assert view.toArrow().to_pylist() == [{"v": 2, "w": [1, 5]}]


def test_an_answer_reads_one_row_however_many_are_within_reach(tmp_path, monkeypatch):
    with script(tmp_path, asof("1 day")) as job:
        job.feed(right=[("hot", s) for s in range(2000)])
        read, take = [], Run.take
        monkeypatch.setattr(Run, "take", lambda run, rows: read.append(len(rows)) or take(run, rows))
        assert job.feed(left=[("hot", 1500.5)]) == [(1500.5, 1500)]
    assert sum(read) <= 2  # The other is toMemory's count.
