"""OVER in `select` and `withColumn`, and the first row of each key in all of its spellings."""

import pytest

from dstream import JobError, tumbling
from tests import oracle
from tests.over.running import DELAY_S, each_batch, events

W = "(PARTITION BY K ORDER BY T, id)"


def test_the_methods_give_what_the_query_gives(tmp_path):
    items = [
        "* EXCLUDE (x)",
        f"v - lag(v) OVER {W} AS step",
        f"sum(v) OVER {W} // 2 AS half",
        "count(*) OVER (ORDER BY t)",
    ]
    share = "v / sum(v) OVER (PARTITION BY lower(k))"

    def build(ssc, stream):
        rows = stream.withWatermark("t", DELAY_S)
        gaps = rows.withColumn("v", f"lag(v) OVER {W}").groupBy(window=tumbling("1d")).agg("sum(v) AS n")
        return [rows.select(items), rows.withColumn("share", share), gaps.select("n")]

    table = events(1, 30, late=False)
    *_, seen = each_batch(build, table, 1, tmp_path, batches=3)
    lags = f"(SELECT t, lag(v) OVER {W} AS v FROM a) GROUP BY t::date"
    texts = [
        f"SELECT {', '.join(items)} FROM a",
        f"SELECT *, {share} AS share FROM a",
        f"SELECT sum(v) AS n FROM {lags}",
    ]
    for output, text in zip(seen.outputs, texts, strict=True):
        oracle.assert_same(output, oracle.sql(text, a=table))


NUMBER = "row_number() OVER (PARTITION BY k, g ORDER BY t, id DESC)"
FIRSTS = [
    f"SELECT id, t FROM a QUALIFY {NUMBER} = 1",
    None,
    f"SELECT id, t FROM (SELECT *, {NUMBER} AS n FROM a) WHERE n <= 1",
    "SELECT DISTINCT ON (k, g) id, t FROM a ORDER BY k, g, t, id DESC",
]


@pytest.mark.parametrize("text", oracle.slow_after(2, FIRSTS))
def test_the_first_row_of_each_key_is_appended_once_it_is_settled(text, tmp_path):
    def build(ssc, stream):
        rows = stream.withWatermark("t", DELAY_S)
        first = ssc.sql(text, a=rows) if text else rows.dropDuplicates("k", "g", orderBy=["t", "id DESC"])
        assert repr(first).startswith("<appending")
        return [first.select("id", "t")]

    seed = FIRSTS.index(text)
    for seen in each_batch(build, events(seed), seed, tmp_path):
        settled = f"FROM ({FIRSTS[0]}) WHERE t < '{seen.watermark or 'infinity'}'"
        oracle.assert_same(seen.outputs[0], oracle.sql(settled, a=seen.accepted))


@pytest.mark.parametrize(
    ("build", "code"),
    [
        (lambda rows: rows.where("lag(v) OVER (ORDER BY t) > 0"), "INVALID_EXPRESSION"),
        (lambda rows: rows.select("lag(missing) OVER (ORDER BY t)"), "INVALID_EXPRESSION"),
        (lambda rows: rows.select("lag(v) OVER (ORDER BY t), sum(v)"), "INVALID_EXPRESSION"),
        (lambda rows: rows.select("lag(COLUMNS('v|x')) OVER (ORDER BY t)"), "INVALID_EXPRESSION"),
        (lambda rows: rows.select("lag(random()) OVER (ORDER BY t)"), "NONDETERMINISTIC_EXPRESSION"),
        (lambda rows: rows._ssc.sql("SELECT sum(random()) OVER () FROM a", a=rows), "NONDETERMINISTIC_EXPRESSION"),
        (lambda rows: rows.select("count(*) OVER (PARTITION BY tags)"), "UNSUPPORTED_TYPE"),
        (lambda rows: rows.dropDuplicates("k", orderBy="t DESC"), "INVALID_ARGUMENT"),
        (lambda rows: rows.dropDuplicates("k", orderBy="t", within="1s"), "INVALID_ARGUMENT"),
        (lambda rows: rows.changes().dropDuplicates("k", orderBy="t"), "MISSING_WATERMARK"),
    ],
)
def test_refusals(build, code):
    with oracle.context() as ssc, pytest.raises(JobError) as caught:
        build(ssc.tableStream([events(0, 3)]).withWatermark("t", DELAY_S))
    assert caught.value.code == code


@pytest.mark.slow
def test_the_steps_run_on_a_cluster(client, tmp_path):
    calls = [f"lead(v) OVER {W}, stddev(x) OVER {W}", "rank() OVER (PARTITION BY k ORDER BY v)"]

    def build(ssc, a):
        return [a.withWatermark("t", DELAY_S).select(f"id, {each}") for each in calls]

    result = oracle.run(build, 0, tmp_path, master=client, a=events(2, late=False))
    result.check(*(f"SELECT id, {each} FROM a" for each in calls))


@pytest.mark.slow
def test_a_python_function_can_be_an_argument_a_key_or_an_order(tmp_path):
    calls = ["lag(f(v) IGNORE NULLS) OVER (PARTITION BY f(g) ORDER BY t, f(id))", "sum(f(v)) OVER (ORDER BY f(id))"]

    def build(ssc, a):
        ssc.registerFunction("f", lambda n: None if n is None else -n, "bigint")
        return [a.withWatermark("t", DELAY_S).select("id", f"{call} AS n") for call in calls]

    result = oracle.run(build, 0, tmp_path, a=events(2, late=False))
    result.check(*(f"SELECT id, {call.replace('f(', '-(')} AS n FROM a" for call in calls))


def test_the_first_rows_can_be_asked_for_as_updates_and_then_none_is_late(tmp_path):
    def build(ssc, a):
        return ssc.sql(FIRSTS[0], emit="updates", a=a.withWatermark("t", 0))

    result = oracle.run(build, 0, tmp_path, finish=False, restarts=0, a=events(1))
    assert not result.rejected
    result.check(FIRSTS[0])
