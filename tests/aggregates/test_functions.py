"""Every DuckDB aggregate, and expressions of them, equal one-shot SQL."""

from decimal import Decimal

import pyarrow as pa
import pytest

from dstream import session, sliding
from dstream.expr.syntax import parse_one, walk
from dstream.testing import jobOf
from tests.aggregates.data import SEEDS, THOROUGH, events, ours, session_sql, sliding_sql, theirs
from tests.errors import raises
from tests.oracle import assert_same, context, run, slow_after, sql


def calls(functions, arguments):
    return [f"{function}({arguments})" for function in functions.split()]


MERGED = [
    *calls("count count_star", ""),
    *calls("count sum avg mean min max bit_and bit_or bit_xor product", "v"),
    *calls("sum avg min max", "d"),
    *calls("sum avg var_pop var_samp variance stddev stddev_pop stddev_samp geomean geometric_mean", "x"),
    *calls("covar_pop covar_samp corr regr_count regr_avgx regr_avgy regr_sxx regr_sxy regr_syy", "x, v"),
    *calls("regr_slope regr_intercept regr_r2 weighted_avg wavg", "x, v"),
    *calls("bool_and bool_or count_if countif sum", "v > -4"),
    *calls("first last arbitrary any_value", "s{order}"),
    *calls("arg_min arg_max argmin argmax min_by max_by arg_min_null arg_max_null", "s, v{order}"),
    *calls("arg_min_nulls_last arg_max_nulls_last", "s, x{order}"),
    *calls("min max", "v, 3"),
    *calls("min max", "[v, id]"),
    *["min(t)", "max(s)", "max(t - TIMESTAMP '2024-01-01')", "min(DISTINCT v)", "bit_xor(v::hugeint)", "x.sum()"],
    *["first(s ORDER BY v DESC NULLS FIRST, id)", "last([s] ORDER BY v, id DESC)", "sum(1)", "min(NULL)"],
    *["count(*) FILTER (WHERE s = 'tea')", "count(*) FILTER (WHERE s = 'Tea')", "avg(v) FILTER (x > 2)"],
    *["stddev(v + 1e9) FILTER (WHERE s <> '') > 3.3333", "var_pop(0.1::double) = 0", "corr(x, 0.1)", "regr_r2(0.1, x)"],
    *["sum(v) / count(*)", "k || max(s)", "sum(v) * 2 + max(id)", "{'lo': min(v), 'hi': max(v)}", "SUM(V)::hugeint"],
]
FROM_MEMBERS = [
    *calls("count sum avg median var_pop bit_xor", "DISTINCT v"),
    *["count(DISTINCT s)", "count(DISTINCT x) FILTER (WHERE v > 3)", "avg(DISTINCT d)", "count(DISTINCT 1)"],
    *["approx_count_distinct(s)", "string_agg(DISTINCT s, '|' ORDER BY s DESC)", "count(DISTINCT t)"],
    *["list(DISTINCT v ORDER BY v NULLS FIRST)", "count(DISTINCT encode(s))", "count(DISTINCT v * 0.0::double)"],
]
FROM_ROWS = [
    *calls("median mad entropy histogram skewness kurtosis kurtosis_pop sem", "v"),
    *calls("fsum favg kahan_sum sumkahan", "x"),
    *calls("quantile quantile_cont quantile_disc reservoir_quantile", "v, 0.25"),
    *calls("list array_agg string_agg group_concat listagg mode", "s{order}"),
    *["quantile_cont(x, [0.1, 0.9])", "percentile_disc(0.3) WITHIN GROUP (ORDER BY v DESC)", "avg(t)"],
    *["string_agg(s, '|' ORDER BY v DESC, id) FILTER (WHERE x > 1)", "arg_max(id, x, 2)", "count(DISTINCT (v, s))"],
    *[
        "histogram_exact(v, [1, 2])",
        "bitstring_agg(v, -5, 9)::varchar",
        "json_group_object(id, s)",
        "json_group_array(s)",
    ],
    *["max(s::enum('tea', 'Tea', 'jam', '', 'é'))", "lower(min(s COLLATE nocase))", "decimal_average(d)"],
    *["list_transform(list(v{order}), lambda k: k + 1)", "len(approx_top_k(s, 2))", "approx_quantile(v * 0, 0.5)"],
    *["lttb(id::double, x, 3 ORDER BY id)", "variant_group_object(id::varchar, v::variant{order})::json"],
    *["variant_group_array(v)::json", "json_group_structure(v)"],
]
EVERY = [f"{call} AS c{at}" for at, call in enumerate(MERGED + FROM_MEMBERS + FROM_ROWS)]


def test_these_tests_know_every_aggregate_that_duckdb_has():
    used = {node.get("function_name") for text in ours(EVERY) for node in walk(parse_one(text, "").tree)}
    known = sql("SELECT DISTINCT function_name FROM duckdb_functions() WHERE function_type = 'aggregate'")
    internal = {"combine_aggr", "sum_no_overflow"}
    assert set(known[0].to_pylist()) - used - internal == set()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("window", ["none", "session", "sliding"] if THOROUGH else slow_after(1, ["none", "session"]))
def test_every_aggregate_equals_one_shot_sql(window, seed, tmp_path):
    # With no window, only the DISTINCT ones take another way.
    listed = EVERY if THOROUGH or window != "none" else [text for text in EVERY if "DISTINCT" in text]

    def build(ssc, t):
        shape = {"none": None, "sliding": sliding("20s", "5s"), "session": session("9s")}[window]
        return t.withWatermark("t", "20s").groupBy("k", window=shape).agg(*ours(listed))

    rows = {"none": "t", "sliding": sliding_sql(20, 5), "session": session_sql(9)}[window]
    keys = "k" if window == "none" else "window_start, window_end, k"
    result = run(build, seed, tmp_path, t=events(seed), restarts=0, batches=3)
    result.check(f"SELECT {keys}, {theirs(listed)} FROM (FROM {rows} ORDER BY t, id) GROUP BY {keys}")


def test_merged_aggregates_keep_one_row_for_a_key():
    with context() as ssc:
        totals = ssc.tableStream([events(0)]).groupBy("k").agg(*ours(EVERY[: len(MERGED)]))
        totals.toMemory()
        ssc.step()
        assert len(jobOf(ssc).read_state(totals._node)) == 4


def test_a_total_of_no_rows_is_one_row_as_in_sql(tmp_path):
    aggregates = ["count(*) AS n", "sum(v) AS total", "count(DISTINCT s) AS kinds", "entropy(v) AS e", "list(v) AS l"]
    result = run(lambda ssc, t: t.where("id < 0").groupBy().agg(*aggregates), 0, tmp_path, t=events(0), batches=2)
    result.check(f"SELECT {', '.join(aggregates)} FROM t WHERE id < 0")
    assert len(result.output) == 1


def test_null_nan_and_signed_zero_group_as_in_sql(tmp_path):
    nan, inf = float("nan"), float("inf")
    values = [0.0, -0.0, nan, -nan, None, 1.5, inf, -inf] * 3
    table = pa.table({"f": values, "g": values[1:] + values[:1], "h": pa.array(values, pa.float32())})
    aggregates = "count(*) AS n, min(g) AS lo, max(g) AS hi, sum(g) AS s, count(DISTINCT g) AS d, var_pop(g) AS spread"

    def build(ssc, t):
        return [t.groupBy("f", "h").agg(aggregates), t.groupBy().agg(aggregates)]

    result = run(build, 1, tmp_path, t=table)
    result.check(f"SELECT f, h, {aggregates} FROM t GROUP BY ALL", f"SELECT {aggregates} FROM t")
    assert "-0.0" not in map(str, result.outputs[0]["f"].to_pylist())


def test_keys_may_be_expressions_of_any_plain_type(tmp_path):
    keys = "upper(s) AS word, v > 0 AS up, t::date AS day, d, md5(k)::uuid AS u, encode(k) AS b, [v][1] AS q"
    aggregates = "count(*) AS n, upper(s) || n AS tagged, upper(S) IS NULL AS unnamed"
    result = run(lambda ssc, t: t.groupBy(keys).agg(aggregates), 0, tmp_path, t=events(0), batches=3)
    result.check(f"SELECT {keys}, {aggregates} FROM t GROUP BY 1, 2, 3, 4, 5, 6, 7")


def test_a_column_that_has_had_only_nulls_can_be_aggregated(tmp_path):
    aggregates = ["count(z) AS n", "max(z) AS top", "list(z) AS zs", "count(DISTINCT z) AS kinds"]
    result = run(lambda ssc, t: t.groupBy("z").agg(*aggregates), 0, tmp_path, t=pa.table({"z": [None] * 3}), batches=2)
    assert result.output.to_pylist() == [{"z": None, "n": 0, "top": None, "zs": [None] * 3, "kinds": 0}]


def test_names_are_only_names():
    frame = pa.table({"unit price": [1, 2], "order": ["a'b", "a'b"], 'x"y': [3, 4]})
    with context() as ssc:
        view = ssc.tableStream([frame]).groupBy("order").agg('sum("unit price")', 'median("x""y") AS "a;b"').toMemory()
        ssc.step()
        assert view.toArrow().to_pylist() == [{"order": "a'b", 'sum("unit price")': 3, "a;b": 3.5}]


def test_variance_keeps_its_digits_far_from_zero(tmp_path):
    table = pa.table({"x": [1e9 + value for value in (4, 7, 13, 16)] * 5})
    result = run(lambda ssc, t: t.groupBy().agg("var_pop(x) AS spread"), 3, tmp_path, t=table, restarts=0)
    assert result.output["spread"][0].as_py() == pytest.approx(22.5, rel=1e-7)


def test_a_sum_past_bigint_stops_the_job_and_goes_on_once_it_is_cast(tmp_path):
    frames = [pa.table({"v": [value]}) for value in (2**62, 2**62, 2**62, -(2**63), -(2**63), -(2**63))]
    with context(tmp_path) as ssc:
        totals = ssc.tableStream(frames).groupBy().agg("sum(v) AS total")
        assert totals.schema.types == [pa.int64()]
        totals.toMemory()
        with raises("BATCH_FAILED", r"total has outgrown bigint.*::hugeint", cause="USER_CODE_FAILED"):
            ssc.processAllAvailable()
    with context(tmp_path) as ssc:
        view = ssc.tableStream(frames).groupBy().agg("sum(v)::hugeint AS total").changes().toMemory()
        ssc.processAllAvailable()
        assert view.toArrow()["total"].to_pylist() == [times * 2**62 for times in (2, 3, 1, -1, -3)]


def test_a_sum_past_38_digits_is_an_error():
    frame = pa.table({"d": pa.array([Decimal(9 * 10**37)], pa.decimal128(38, 0))})
    with context() as ssc:
        ssc.tableStream([frame, frame]).groupBy().agg("sum(d) AS total").toMemory()
        with raises("BATCH_FAILED", r"sum\(d\) has outgrown 38 digits", cause="USER_CODE_FAILED"):
            ssc.processAllAvailable()


def test_changes_hold_only_the_rows_that_changed():
    frames = [pa.table({"k": ["a", "b"], "v": [5, 1]}), pa.table({"k": ["a", "b"], "v": [1, 9]})]
    with context() as ssc:
        view = ssc.tableStream(frames).groupBy("k").agg("max(v) AS v").where("v < 9").changes().toMemory()
        ssc.processAllAvailable()
        wanted = {"k": ["a", "b", "b"], "v": [5, 1, 1], "_batch": [0, 0, 1], "_deleted": [False, False, True]}
        assert_same(view.toArrow(), pa.table(wanted))
