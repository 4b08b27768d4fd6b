"""When a join of two streams emits, rejects and forgets."""

import json
from datetime import timedelta

import pandas as pd
import pyarrow as pa
import pytest

from dstream import Checkpoint
from dstream.state.runs import Run
from tests.errors import raises
from tests.joins.scripts import at, context, script


def joining(how="inner", within=10):
    return lambda left, right: left.join(right, "k", how, within).named("pairs")


def test_a_pair_is_emitted_when_its_second_row_comes_and_bounds_are_inclusive(tmp_path, master):
    with script(tmp_path, joining(), master=master, partitions=3) as job:
        assert job.feed(left=[("x", 100)]) == []
        rights = [("x", 89.999999), ("x", 90), ("x", 110), ("x", 110.000001), ("y", 100)]
        assert job.feed(right=rights) == [(100, 110), (100, 90)]
        assert job.finish() == []
    assert Checkpoint(tmp_path).batches()["unmatched"].sum() == 3


@pytest.mark.parametrize("within", [("-5s", "-2s"), (-5, -2), [timedelta(seconds=-5), " -2 seconds"]])
def test_bounds_are_the_right_time_minus_the_left(tmp_path, within):
    with script(tmp_path, joining(within=within)) as job:
        assert job.feed([("x", 20)], [("x", s) for s in (14, 15, 18, 19, 23)]) == [(20, 15), (20, 18)]


def test_a_row_behind_the_watermark_is_taken_while_its_interval_is_open(tmp_path):
    with script(tmp_path, joining("full")) as job:
        job.feed(left=[("x", 100)])
        assert job.advance(120) == []  # A right row at 110 could still come, so 100 is not padded yet.
        assert job.feed(right=[("x", 110), ("x", 109.999999)]) == [(100, 110)]
        assert job.finish() == []
        [late] = job.rejected().to_dict("records")
    assert (late["reason"], late["origin"].endswith("step pairs")) == ("late", True)
    assert json.loads(late["record"]) == {"k": "x", "t": "2024-01-01 00:01:49.999999", "b": 109.999999}


def test_a_row_is_padded_once_no_partner_can_come(tmp_path):
    with script(tmp_path, joining("left", (0, 10))) as job:
        job.feed(left=[("x", 100)])
        assert job.advance(110) == []
        assert job.advance(110.000001) == [(100, None)]
        assert job.feed(right=[("x", 110)]) == []
        assert job.rejected()["reason"].tolist() == ["late"]


def test_a_row_that_is_on_time_is_never_late_though_its_partners_are_all_past(tmp_path):
    with script(tmp_path, joining("full", (5, 10))) as job:
        job.feed(left=[("x", 93)])
        job.advance(100)
        assert job.feed(right=[("x", 100)]) == [(93, 100)]
        assert job.rejected().empty


def test_a_row_that_had_matched_is_not_padded_after_a_restart(tmp_path):
    with script(tmp_path, joining("full")) as job:
        job.feed(left=[("x", 100), ("y", 101)])
        assert job.feed(right=[("x", 102), ("z", 103)]) == [(100, 102)]
        job.restart()
        job.ssc.processAllAvailable()
        assert job.finish() == [(101, None), (None, 103)]


def test_one_quiet_side_closes_nothing(tmp_path):
    with script(tmp_path, joining("left")) as job:
        assert job.feed(left=[("x", 100), ("x", 10_000)]) == []
        assert job.feed(right=[("x", 101)]) == [(100, 101)]


def test_waiting_rows_can_be_looked_at(tmp_path):
    with script(tmp_path, joining()) as job:
        job.feed([("x", 1)], [("y", 2)])
    state = Checkpoint(tmp_path).state("pairs")
    assert list(state) == ["side", "time", "left.k", "left.t", "left.a", "right.k", "right.t", "right.b"]
    assert (state["side"].tolist(), state["time"].tolist()) == (["left", "right"], [at(1), at(2)])


def test_a_hot_key_costs_only_its_matches(tmp_path, monkeypatch):
    with script(tmp_path, joining(within=1)) as job:
        job.feed(left=[("hot", s) for s in range(2000)])
        read, take = [], Run.take
        monkeypatch.setattr(Run, "take", lambda run, rows: read.append(len(rows)) or take(run, rows))
        assert len(job.feed(left=[("hot", 1999)], right=[("hot", 0.5)] * 50)) == 100
    assert sum(read) == 2


@pytest.mark.parametrize("build", [joining("full"), lambda left, right: left.asofJoin(right, "k", 10).named("pairs")])
def test_expired_rows_leave_the_disk(tmp_path, build):
    def size():
        return sum(file.stat().st_size for file in (tmp_path / "files").iterdir())

    with script(tmp_path, lambda left, right: build(left, right).where("false"), retain=2) as job:
        job.feed([(f"left {n}", 0) for n in range(5000)], [(f"right {n}", 0) for n in range(5000)])
        full = size()
        for seconds in range(100, 1100, 100):
            job.feed([("x", seconds)], [("x", seconds)])
        assert len(Checkpoint(tmp_path).state("pairs")) == 2
        assert size() < full / 10


def test_an_inner_join_may_become_a_left_one_and_lose_a_column(tmp_path):
    with script(tmp_path, joining()) as job:
        job.feed([("x", 1), ("y", 2)], [("x", 3)])
        job.restart(lambda left, right: joining("left")(left.select("k", "a"), right))
        job.ssc.processAllAvailable()
        assert job.finish() == [(2, None)]


def test_idle_after_lets_a_quiet_side_release_the_other(tmp_path):
    with context(tmp_path) as ssc:
        orders = ssc.tableStream([pd.DataFrame({"k": [1], "t": [at(0)]})]).withWatermark("t", 0, idleAfter=3)
        payments = ssc.tableStream([], "k bigint, t timestamp").withWatermark("t", 0, idleAfter=3)
        view = orders.join(payments, "k", "anti", (0, "1h")).toMemory()
        assert [(ssc.step(), view.toArrow().num_rows)[1] for _ in range(4)] == [0, 0, 0, 1]


@pytest.mark.parametrize("kind", ["full", "asof"])
def test_columns_of_any_type_wait_in_state_and_come_back_whole(tmp_path, kind):
    values = ["[{'a': [1]}] AS nested", "MAP {'a': 1} AS m", "INTERVAL 1 DAY AS i", "NULL AS nothing", "1.5 AS d"]

    def build(left, right):
        left, right = left.select("*", *values), right.select("*", *values)
        return left.asofJoin(right, "k", 5) if kind == "asof" else left.join(right, "k", kind, 5)

    with script(tmp_path, build) as job:
        job.feed([("y", 1)], [("x", 1), ("x", 1)])
        job.restart()
        job.feed([("x", 2)])
        job.finish()
        rows = {row["k"]: row for row in job.view.toArrow().to_pylist()}
    whole = [[{"a": [1]}], [("a", 1)], pa.MonthDayNano([0, 1, 0]), None, 1.5]
    names = [value.split()[-1] for value in values]
    assert [rows["y"][name] for name in names] == whole == [rows["x"][f"{name}_right"] for name in names]
    assert [rows["y"][f"{name}_right"] for name in names] == [None] * 5


@pytest.mark.parametrize(
    ("edited", "message"),
    [
        (joining(within=20), "now matches k = k within -20s to 20s, but its saved rows waited for k = k within -10s"),
        (joining("full"), "now has how='full'"),
        (lambda left, right: joining()(left.withColumn("c", "1"), right), "now keeps left.c"),
    ],
)
def test_an_edit_that_saved_rows_do_not_fit_stops_the_start(tmp_path, edited, message):
    with script(tmp_path, joining()) as job:
        job.feed(left=[("x", 1)])
        job.restart(edited)
        with raises("INCOMPATIBLE_STATE", message):
            job.ssc.step()


@pytest.mark.parametrize(("how", "keys"), [("right", [1, 2**40]), ("full", [1, 2, 2**40])])
def test_a_merged_key_holds_the_values_of_both_sides(tmp_path, how, keys):
    with context(tmp_path) as ssc:
        left, right = (
            ssc.tableStream([pd.DataFrame({"k": values, "t": at(0)})], f"k {kind}, t timestamp").withWatermark("t", 0)
            for kind, values in [("int", [1, 2]), ("bigint", [1, 2**40])]
        )
        view = left.join(right, "k", how, within=0).toMemory()
        ssc.processAllAvailable(finish=True)
    assert sorted(view.toArrow()["k"].to_pylist()) == keys


@pytest.mark.parametrize(
    ("build", "code", "message"),
    [
        (lambda timed, plain: timed.join(timed, "k"), "UNSUPPORTED_JOIN", "needs within="),
        (
            lambda timed, plain: timed.join(plain, "k", within=1),
            "MISSING_WATERMARK",
            "right side of a join within a time needs event time",
        ),
        (
            lambda timed, plain: plain.asofJoin(timed, "k", 1),
            "MISSING_WATERMARK",
            "left side of asofJoin needs event time",
        ),
        (
            lambda timed, plain: timed.asofJoin(pd.DataFrame({"k": [1]}), "k", 1),
            "CONTEXT_MISMATCH",
            "needs a TableStream",
        ),
        (
            lambda timed, plain: timed.join(timed, "k", within=(2, 1)),
            "INVALID_ARGUMENT",
            "not a lower bound and then an upper",
        ),
        (
            lambda timed, plain: timed.join(timed, "k", within=(1, 2, 3)),
            "INVALID_ARGUMENT",
            "not a lower bound and then an upper",
        ),
        (lambda timed, plain: timed.join(timed, "k", within="-1s"), "INVALID_DURATION", "not a duration"),
        (lambda timed, plain: timed.join(timed, "k", within=("soon", 1)), "INVALID_DURATION", "not a duration"),
        (
            lambda timed, plain: timed.join(timed.withColumn("k", "k / 2"), "k", "full", 1),
            "TYPE_MISMATCH",
            "both keys named k in one",
        ),
        (
            lambda timed, plain: timed.join(plain.groupBy("k").agg("count(*)"), "k", within=1),
            "UPDATING_INPUT_UNSUPPORTED",
            "with no bound in time",
        ),
    ],
)
def test_what_cannot_work_is_refused_when_the_job_is_built(tmp_path, build, code, message):
    with context(tmp_path) as ssc:
        plain = ssc.tableStream([], "k bigint, t timestamp")
        with raises(code, message):
            build(plain.withWatermark("t", 0), plain)


@pytest.mark.parametrize(("how", "is_owed"), [("inner", False), ("left", True)])
def test_only_a_join_that_owes_rows_advises_finishing_the_job(tmp_path, caplog, how, is_owed):
    with script(tmp_path, joining(how)) as job, caplog.at_level("INFO", "dstream"):
        job.feed(left=[("x", 100)])
    assert ("open windows or timers" in caplog.text) == is_owed
