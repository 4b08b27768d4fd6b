import json
import threading

import pandas as pd
import pytest

from dstream import DaskContext, StreamingContext, Unavailable
from dstream.core.progress import Progress
from dstream.ui import watch
from dstream.ui.diagram import lay_out
from tests.errors import raises
from tests.views.support import eventually


class Time:
    """Stands for the `time` module, in the modules that watch a job."""

    now = 1000.0

    def monotonic(self):
        return self.now


@pytest.fixture
def time(monkeypatch):
    time = Time()
    monkeypatch.setattr(watch, "time", time)
    return time


def context(interval="10ms", **options):
    return StreamingContext(DaskContext("local[1]"), interval, **options)


def reaches(ssc, status):
    return eventually(lambda: (now := ssc.status())["status"] == status and now)


def test_a_job_run_by_hand_goes_from_starting_to_finished():
    with context() as ssc:
        seen = []
        ssc.tableStream([pd.DataFrame({"n": [1, 2]})]).foreachBatch(lambda *_: seen.append(ssc.status()["status"]))
        assert ssc.status()["status"] == "starting"
        ssc.processAllAvailable()
        assert (seen, ssc.status()["status"]) == (["running"], "idle")
        ssc.processAllAvailable(finish=True)
        assert ssc.status()["status"] == "finished"
        assert repr(ssc).startswith("<StreamingContext 'dstream', finished: ")


def test_a_live_job_is_running_then_behind_while_a_batch_hangs_then_idle(time):
    entered, release = threading.Event(), threading.Event()
    with context() as ssc:
        ssc.tableStream([pd.DataFrame({"n": [1]})]).foreachBatch(lambda *_: (entered.set(), release.wait()))
        ssc.start()
        try:
            assert entered.wait(120)
            assert ssc.status()["status"] == "running"
            time.now += 60
            assert (ssc.status()["status"], ssc.status()["lag_ms"]) == ("behind", 59_990)
        finally:
            release.set()
        eventually(lambda: ssc.status()["last"])
        time.now += 60
        assert (ssc.status()["status"], ssc.status()["lag_ms"], ssc.status()["rates"]["rows_in"]) == ("idle", 0, 0)
    assert ssc.status()["status"] == "stopped"


def test_a_backlog_that_would_take_long_is_behind(time):
    with context("1h") as ssc:
        ssc.tableStream([pd.DataFrame({"n": [1]})]).toMemory()
        ssc.start()
        ssc._watch.batch_committed(Progress(0, 0, 0, 1000, input_bytes=1, backlog_bytes=9000))
        assert (ssc.status()["status"], ssc.status()["detail"]) == ("behind", "by about 2.5 h")


def test_an_outage_is_waiting_and_no_failure(monkeypatch):
    away = threading.Event()
    with context() as ssc:
        numbers = ssc.rateStream(100)
        plan = numbers._node.source.plan

        def plan_unless_away(*arguments):
            if away.is_set():
                raise Unavailable("the broker does not answer.")
            return plan(*arguments)

        monkeypatch.setattr(numbers._node.source, "plan", plan_unless_away)
        numbers.toMemory()
        ssc.start()
        away.set()
        assert "the broker does not answer" in reaches(ssc, "waiting")["detail"]
        away.clear()
        reaches(ssc, "running")


def test_a_standby_says_so(tmp_path):
    with context(checkpoint=tmp_path) as first, context(checkpoint=tmp_path) as second:
        for ssc in (first, second):
            ssc.rateStream(100).toMemory()
        first.start()
        second.start(standby=True)
        assert reaches(second, "standby")["totals"]["batches"] == 0


def test_a_failure_has_the_users_traceback():
    def halve(n):
        return 1 / n

    with StreamingContext(DaskContext("local[1]", conf={"dstream.retries": 0})) as ssc:
        ssc.queueStream([[0]]).map(halve).pprint()
        with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
            ssc.step()
        assert ssc.status()["status"] == "failed"
        assert "return 1 / n" in ssc.status()["failure"] and "driver.py" not in ssc.status()["failure"]
        json.dumps(ssc.status())


def test_history_is_bounded_and_totals_are_not(time):
    batches = watch.RecentBatches()
    for number in range(1000):
        time.now += 0.5
        batches.batch_committed(Progress(number, 0, 0, 30, rows_in={"a": 2, "b": 3}, stage_ms={"read": number}))
    assert [progress.batch for progress in batches.batches()] == list(range(700, 1000))
    assert (batches.totals()["batches"], batches.totals()["rows_in"]) == (1000, {"a": 2000, "b": 3000})
    assert batches.rates(time.now, 500) == {"rows_in": 10, "rows_out": 0}
    assert batches.stage_ms() == {"read": 989.5}


def test_no_two_stages_overlap_and_each_is_right_of_its_inputs():
    inputs = [[], [], [1], [1, 2], [3, 4], [2]]
    stages = [{"steps": ["step " * n] * n * 3, "tasks": 2, "inputs": given} for n, given in enumerate(inputs, 1)]
    drawn = lay_out(stages)
    assert len(drawn.arrows) == 6
    for box, given in zip(drawn.boxes, inputs, strict=True):
        assert box.y >= 0 and box.y + box.height <= drawn.height and box.x + box.width <= drawn.width
        assert all(drawn.boxes[n - 1].x + drawn.boxes[n - 1].width < box.x for n in given)
        assert all(other.y + other.height < box.y for other in drawn.boxes[: box.number - 1] if other.x == box.x)


def test_a_stream_shows_its_columns_and_stages_without_running():
    with context() as ssc:
        sold = ssc.tableStream([pd.DataFrame({"<b>": ["tea"]})]).groupBy("<b>").agg("count(*) AS n").named("sold")
        shown = sold._repr_html_()
        assert "<b>&lt;b&gt;</b> varchar" in shown and "updating" in shown and "state sold" in shown
        assert "Stage 2" in ssc.queueStream([["a"]]).countByValue()._repr_html_()
        assert ssc.status()["status"] == "starting"


def test_a_first_batch_is_an_intervals_worth_of_rows(time):
    batches = watch.RecentBatches()
    time.now += 0.05
    batches.batch_committed(Progress(0, 0, 0, 30, rows_in={"a": 1000}))
    assert batches.rates(time.now, 10_000)["rows_in"] == 100
