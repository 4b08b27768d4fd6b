"""State is never tied to the program: a job can be edited, and what no longer fits stops the start."""

import shutil

import pyarrow as pa
import pytest

from dstream import Checkpoint
from dstream.core import launch
from dstream.state.cache import CACHE
from tests.engine.support import as_totals, context, expected_totals, sales, totals
from tests.errors import raises


def run(folder, build, **options):
    with context(folder / "ckpt", **options) as ssc:
        views = build(ssc)
        ssc.processAllAvailable()
    return views


def counts(view):
    return dict(view.toPandas().itertuples(index=False))


def test_the_partition_count_can_change_at_any_restart(tmp_path, master):
    for batches, partitions in enumerate([3, 1, 5, None, 2], 1):
        view = run(tmp_path, lambda ssc, n=batches: totals(ssc, n).toMemory(), master=master, partitions=partitions)
        assert as_totals(view.toPandas()) == expected_totals(batches)


def test_reordered_and_added_sources_keep_their_own_positions(tmp_path):
    def job(order, batches):
        def build(ssc):
            streams = {name: ssc.tableStream([pa.table({name: [1]})] * batches[name]) for name in order}
            return {name: stream.groupBy().agg("count(*) AS n").toMemory() for name, stream in streams.items()}

        return {name: view.toPandas()["n"].item() for name, view in run(tmp_path, build).items()}

    assert job("ab", {"a": 1, "b": 3}) == {"a": 1, "b": 3}
    assert job("cba", {"a": 2, "b": 4, "c": 1}) == {"a": 2, "b": 4, "c": 1}


def by_item(ssc, batches, *conditions):
    rows = ssc.tableStream(sales(batches))
    return [rows.where(condition).groupBy("item").agg("count(*) AS n").toMemory() for condition in conditions]


def test_look_alike_steps_keep_their_own_state_when_swapped_or_joined_by_another(tmp_path):
    run(tmp_path, lambda ssc: by_item(ssc, 3, "price < 1", "price >= 1"))
    new, dear, cheap = run(tmp_path, lambda ssc: by_item(ssc, 4, "true", "price >= 1", "price < 1"))
    assert (counts(cheap), counts(dear), counts(new)) == ({0: 1}, {0: 3, 1: 2, 2: 1}, {0: 1})


def test_a_step_keeps_its_state_when_a_filter_before_it_is_edited(tmp_path):
    run(tmp_path, lambda ssc: by_item(ssc, 2, "true"))
    [view] = run(tmp_path, lambda ssc: by_item(ssc, 3, "item < 2"))
    assert counts(view) == {0: 3, 1: 2}


def test_look_alike_steps_that_were_both_edited_are_not_guessed_at(tmp_path):
    run(tmp_path, lambda ssc: by_item(ssc, 2, "price < 1", "price >= 1"))
    with raises("AMBIGUOUS_STATE", r"cannot tell which step(.|\n)*\.named"):
        run(tmp_path, lambda ssc: by_item(ssc, 3, "price >= 2", "price < 2"))


def test_a_step_can_be_named_after_it_has_run(tmp_path):
    run(tmp_path, lambda ssc: ssc.tableStream(sales(2)).groupBy("item").agg("sum(price) AS takings").toMemory())
    run(tmp_path, lambda ssc: totals(ssc, 4).toMemory())
    assert as_totals(Checkpoint(tmp_path / "ckpt").state("takings")) == expected_totals(4)


def test_state_that_no_step_claims_stops_the_start_until_it_is_reset(tmp_path, monkeypatch):
    run(tmp_path, lambda ssc: totals(ssc, 2).toMemory())
    with raises("UNCLAIMED_STATE", r'claims the saved state "takings"(.|\n)*--reset takings'):
        run(tmp_path, lambda ssc: ssc.tableStream(sales(3)).toMemory())
    monkeypatch.setattr(launch, "current", launch.LaunchOptions(resets=["takings"]))
    assert run(tmp_path, lambda ssc: ssc.tableStream(sales(3)).toMemory()).toPandas()["price"].tolist() == [2, 2, 2]


def test_state_that_no_longer_fits_stops_the_start_until_it_is_reset(tmp_path, monkeypatch):
    def edited(ssc):
        return ssc.tableStream(sales(4)).groupBy("item").agg("max(price) AS top").named("takings").toMemory()

    run(tmp_path, lambda ssc: totals(ssc, 3).toMemory())
    with raises("INCOMPATIBLE_STATE", r'"takings".*max\(price\)(.|\n)*--reset takings'):
        run(tmp_path, edited)
    monkeypatch.setattr(launch, "current", launch.LaunchOptions(resets=["taking"]))
    with raises("STEP_NOT_FOUND", "cannot reset 'taking'"):
        run(tmp_path, edited)
    monkeypatch.setattr(launch, "current", launch.LaunchOptions(resets=["takings"]))
    assert counts(run(tmp_path, edited)) == {0: 3}


def test_a_reset_that_is_under_way_survives_a_failure(tmp_path, monkeypatch):
    def job(ssc, fn=lambda frame, batch: None):
        rows = ssc.tableStream(sales(2)).named("sales")
        rows.foreachBatch(fn)
        return rows.groupBy("item").agg("count(*) AS n").named("sold").toMemory()

    run(tmp_path, job)
    with monkeypatch.context() as patch, raises("BATCH_FAILED", "ZeroDivisionError", cause="USER_CODE_FAILED"):
        patch.setattr(launch, "current", launch.LaunchOptions(resets=["sales", "sold"]))
        run(tmp_path, lambda ssc: job(ssc, lambda frame, batch: 1 / 0))
    assert counts(run(tmp_path, job)) == {0: 2, 1: 1}


def test_a_sink_that_may_owe_output_cannot_be_dropped_unawares(tmp_path, monkeypatch):
    run(tmp_path, lambda ssc: ssc.tableStream(sales(1)).toFiles(tmp_path / "first"))
    monkeypatch.setattr(launch, "current", launch.LaunchOptions(accept_sink_change=1))
    run(tmp_path, lambda ssc: ssc.tableStream(sales(2)).toFiles(tmp_path / "second"))
    monkeypatch.setattr(launch, "current", launch.LaunchOptions(accept_sink_change=2))
    for marker in (tmp_path / "ckpt/published").iterdir():  # As a crash would have left it.
        marker.unlink()
    with raises("SINK_CHANGED", r"batch 1 to .*second"):
        run(tmp_path, lambda ssc: ssc.tableStream(sales(3)).toFiles(tmp_path / "third"))


def test_two_steps_cannot_share_a_name(tmp_path):
    with raises("DUPLICATE_NAME", "2 steps are named 'takings'"):
        run(tmp_path, lambda ssc: [totals(ssc, 1).toMemory() for _ in range(2)])


def fail_once_planned(folder, build):
    with raises("BATCH_FAILED", cause="USER_CODE_FAILED"), context(folder / "ckpt", retries=0) as ssc:
        build(ssc)
        ssc.tableStream([pa.table({"crash": [1]})]).named("crash").foreachBatch(lambda frame, batch: 1 / 0)
        ssc.processAllAvailable()


def test_replan_gets_past_a_planned_file_that_is_gone_and_keeps_the_others(tmp_path, monkeypatch):
    def build(ssc):
        return ssc.fileStream(tmp_path / "in", "text").named("lines").toMemory(), totals(ssc, 1).toMemory()

    def add(name):
        (tmp_path / "in").mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_text(f"{name}\n")

    add("a"), add("b")
    fail_once_planned(tmp_path, build)
    (tmp_path / "in/a").unlink()
    with raises("INPUT_CHANGED", r"(?s)in/a has vanished.*--replan lines:0"):
        run(tmp_path, build)
    for wrong in (("lines", 1), ("line", 0)):
        monkeypatch.setattr(launch, "current", launch.LaunchOptions(replans=[wrong]))
        with raises("STEP_NOT_FOUND", "cannot replan"):
            run(tmp_path, build)
    monkeypatch.setattr(launch, "current", launch.LaunchOptions(replans=[("lines", 0)]))
    run(tmp_path, build)
    add("c")
    fail_once_planned(tmp_path, build)
    lines, takings = run(tmp_path, build)  # The option is still there, and must not drop this plan too.
    assert (lines.toPandas()["value"].tolist(), as_totals(takings.toPandas())) == (["b", "c"], expected_totals(1))
    [record] = Checkpoint(tmp_path / "ckpt").rejected().to_dict("records")
    assert (record["batch"], record["reason"], record["origin"]) == (0, "replanned", str(tmp_path / "in"))
    assert '["a", ' in record["record"]


def frames(ssc, whole):
    return ssc.tableStream(sales(1) if whole else [], "item bigint, price bigint").named("input").toMemory()


def queue(ssc, whole):
    return ssc.queueStream([[(1,)]] if whole else []).named("input").toTable("n int").toMemory()


def lookup(ssc, whole):
    prices = ssc.table(lambda: pa.table({"item": [0], "name": ["tea"]}), "1h").named("input")
    return ssc.tableStream(sales(1)).join(prices, on="item").toMemory()


@pytest.mark.parametrize(("build", "rows"), [(frames, 0), (queue, 0), (lookup, 1)])
def test_replan_serves_every_kind_of_source(tmp_path, monkeypatch, build, rows):
    fail_once_planned(tmp_path, lambda ssc: build(ssc, True))
    shutil.rmtree(tmp_path / "ckpt/files")  # With the lookup table's snapshot.
    CACHE.clear()
    with raises("CHECKPOINT_CORRUPT" if build is lookup else "INPUT_CHANGED", "--replan input:0"):
        run(tmp_path, lambda ssc: build(ssc, False))
    monkeypatch.setattr(launch, "current", launch.LaunchOptions(replans=[("input", 0)]))
    assert len(run(tmp_path, lambda ssc: build(ssc, False)).toPandas()) == rows
    assert Checkpoint(tmp_path / "ckpt").rejected()["reason"].tolist() == ["replanned"]


def test_the_number_of_workers_can_change_at_any_restart(tmp_path, client):
    for batches, master in enumerate(["local[1]", client, "local[3]"], 1):
        view = run(tmp_path, lambda ssc, n=batches: totals(ssc, n).toMemory(), master=master, task_size=8)
        assert as_totals(view.toPandas()) == expected_totals(batches)
