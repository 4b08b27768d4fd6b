import json

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.__main__ import main, middle
from benchmarks.suite import inputs, parts
from benchmarks.suite.checks import check_job
from benchmarks.suite.home import Home, files_below
from benchmarks.suite.report import report
from benchmarks.suite.results import Results
from benchmarks.suite.runs import RunFailed, new_order
from benchmarks.suite.targets import targets


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path / "results.json", 1)


def verdicts(results):
    return [(round(target.figure, 2), target.met) for target in targets(results)]


@pytest.mark.parametrize(
    "fault", ["n + (k = 7)::int AS n FROM rows", "n FROM rows WHERE k != 7", "n FROM rows LIMIT 0"]
)
def test_a_wrong_result_fails_its_check(tmp_path, fault):
    home = Home(tmp_path, 0.001)
    files = files_below(home.input(inputs.TICK))
    right = pa.concat_tables(map(pq.read_table, files)).group_by("k").aggregate([("v", "sum")])
    with new_order(home, "threads", "batches", job="sums") as order, duckdb.connect() as database:
        database.register("rows", right.rename_columns({"v_sum": "n"}))
        pq.write_to_dataset(database.sql("FROM rows").to_arrow_table(), order.out, basename_template="{i}.parquet")
        check_job(order, files)
        database.sql(f"SELECT k, {fault}").write_parquet(f"{order.out}/0.parquet")
        with pytest.raises(RunFailed, match="WRONG RESULT"):
            check_job(order, files)


def test_speed_is_judged_by_the_warm_batches(results):
    for engine, times in {"threads": [1, 1, 10, 10], "spark": [900, 900, 40, 40], "duckdb": [8] * 4}.items():
        results.save("words", engine, {"batches_ms": times, "peak_mb": 1})
    assert verdicts(results) == [(4, False), (80, True)]
    assert "40.0 ms (4.00x)" in report(Results(results.path, 1))


def test_the_middle_round_counts_unless_one_has_failed(results):
    rounds = [{"batches_ms": [ms], "peak_mb": ms} for ms in (30, 10, 20)]
    results.save("words", "threads", middle(rounds))
    assert all(text in report(results) for text in ("20 MB", "30.0 ms, 10.0 ms, 20.0 ms"))
    assert middle([*rounds, {"failure": "wrong"}, *rounds]) == {"failure": "wrong"}


@pytest.mark.parametrize(
    ("ticks_a_batch", "rows", "batch_ms", "met"),
    [(1, 1000, 15, True), (1, 1000, 21, False), (3, 3000, 15, False), (1, 900, 15, False)],
    ids=["keeps up", "falls behind", "skips ticks", "leaves input"],
)
def test_only_a_job_that_serves_each_tick_keeps_up(results, ticks_a_batch, rows, batch_ms, met):
    due = [20 * ticks_a_batch * batch for batch in range(100)]
    published = [max(time, batch * batch_ms) + batch_ms for batch, time in enumerate(due)]
    counts = [1000] + [rows] * 99
    results.save("pace", "threads", {"interval_ms": 20, "due_ms": due, "published_ms": published, "rows": counts})
    assert verdicts(results)[0][1] == met


@pytest.mark.slow
def test_the_suite_runs_without_its_peers(tmp_path, capsys, monkeypatch):
    def run(*arguments):
        status = main([*arguments, "--home", str(tmp_path), "--scale", "0.001"])
        return status, capsys.readouterr().out

    monkeypatch.setattr("benchmarks.__main__.CORES", None)  # Or the tests after this one would stay on two cores.
    assert run("--engines", "threads")[0] == 0
    status, shown = run("tick", "--engines", "cluster,duckdb")
    assert (status, shown) == run("--report")
    saved = json.loads((tmp_path / "results-0.001.json").read_text())
    assert saved.keys() == parts.PARTS.keys() - {"tick-stock"}
    assert saved["tick"]["cluster"]["peak_mb"] > 1.5 * saved["tick"]["threads"]["peak_mb"] > 0
    assert all(word in shown for word in ("`lambdas`", "`q12`", "█", "ten times", "Keeping up", "Idle", "arrival"))

    monkeypatch.setitem(parts.PARTS, "tick", parts.Batches("unknown", inputs.TICK))
    status, shown = run("tick", "--engines", "duckdb")
    assert status == 1
    assert "`tick` on duckdb: KeyError: 'unknown'" in shown
    assert sorted(path.name for path in tmp_path.iterdir()) == ["input-0.001", "results-0.001.json"]
