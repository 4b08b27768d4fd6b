"""What is refused when a job is built, and which edits keep an aggregate's saved state."""

import hashlib
import struct

import pyarrow as pa
import pytest

from dstream import Checkpoint, counted, session, sliding, trailing, tumbling
from dstream.expr.database import query
from dstream.operators.grouping import digest_sql, digest_words
from dstream.testing import jobOf, setRunOptions
from tests.aggregates.data import events, sliding_sql
from tests.errors import raises
from tests.oracle import assert_same, context, slow_after, sql

TABLE = events(0, rows=40, disorder_s=0)


def edit(folder, before, after):
    """Run `before` over half of the rows and `after` over the rest."""
    frames = [TABLE[:20]]
    with context(folder) as ssc:
        before(ssc.tableStream(frames).withWatermark("t", "1h")).named("step").changes().toMemory()
        ssc.processAllAvailable()
    with context(folder) as ssc:
        edited = after(ssc.tableStream([*frames, TABLE[20:]]).withWatermark("t", "1h")).named("step")
        view = edited.toMemory()
        ssc.processAllAvailable(finish=True)
        assert "window_end" not in edited.columns or not len(jobOf(ssc).read_state(edited._node))
    return view.toArrow()


@pytest.mark.parametrize("window", [None, tumbling("1h")], ids=str)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("count(*) AS n, sum(v) AS s, max(x) AS m", "MAX( X ) AS top, count(*) * 2 AS twice"),
        ("avg(v) AS mean, stddev(x) AS spread", "sum(v) AS s, count(v) AS n, var_pop(x) AS spread"),
        ("count(*) AS n, median(v) AS m, count(DISTINCT s) AS d", "count(*) AS n"),
        ("median(v) AS m, list(s) AS l", "quantile_disc(v + 1, 0.9) AS high"),
    ],
)
def test_aggregates_can_be_reordered_renamed_removed_and_derived(before, after, window, tmp_path):
    got = edit(tmp_path, *(lambda t, sql=sql: t.groupBy("k", window=window).agg(sql) for sql in (before, after)))
    bounds, rows = ("window_start, window_end, ", sliding_sql(3600, 3600)) if window else ("", "t")
    assert_same(got, sql(f"SELECT {bounds}k, {after} FROM {rows} GROUP BY ALL", t=TABLE))


def tens(t, key="lower(k) AS k", aggregate="min(v)", size="10s", emit=None):
    return t.groupBy(key, window=tumbling(size)).agg(aggregate, emit=emit)


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda t: tens(t, aggregate="min(v), max(v)"), r"now computes max\(v\), which its saved state lacks"),
        (lambda t: tens(t, aggregate="median(v)"), r"now computes median\(v\), which"),
        (
            lambda t: tens(t, key="upper(k) AS k"),
            r"now groups by \(upper\(k\)\), but its saved state by \(lower\(k\)\)",
        ),
        (lambda t: tens(t, size="20s"), r"now has the window tumbling\(20s\), but its saved state has tumbling\(10s\)"),
        (lambda t: tens(t, emit="updates"), "emitting updates"),
        (lambda t: tens(t.withColumn("v", "v::varchar")), r"now keeps min\(v\) as string"),
    ],
)
def test_an_edit_that_the_saved_state_cannot_serve_stops_the_start(after, message, tmp_path):
    with raises("INCOMPATIBLE_STATE", f'(?s)step "step" .*{message}.*--reset step'):
        edit(tmp_path, tens, after)


WINDOWS = [None, tumbling("1m"), sliding("1m", "20s"), session("4s"), counted(1000), trailing("1h", "1m")]


@pytest.mark.parametrize("window", slow_after(3, WINDOWS), ids=str)
def test_a_view_or_a_top_that_is_added_later_sees_every_current_row(window, tmp_path):
    def job(folder, *phases):
        for rows, watched in phases:
            with context(tmp_path / folder, partitions=2) as ssc:
                stream = ssc.tableStream([TABLE[:38], TABLE[38:]][:rows])
                stream = stream if window == counted(1000) else stream.withWatermark("t", "1h")
                totals = stream.groupBy("k", window=window).agg("count(*) AS n, median(v) AS m", emit="updates")
                log = totals.changes().toMemory()
                views = [totals.toMemory(), totals.top(3, by="n").toMemory()] if watched else []
                ssc.processAllAvailable()
        return [view.toArrow() for view in (log, *views)]

    for late, all_along in zip(job("late", (1, False), (2, True)), job("all", (2, True)), strict=True):
        assert_same(late, all_along)


def test_a_view_and_a_top_follow_an_edit_between_them_and_their_aggregate(tmp_path):
    for n, condition in ((1, "n > 0"), (2, "k <> 'a'")):
        with context(tmp_path) as ssc:
            totals = ssc.tableStream([pa.table({"k": [*"aaabbcd"]})]).groupBy("k").agg("count(*) AS n")
            views = [totals.where(condition).toMemory(), totals.where(condition).top(n, by="n").toMemory()]
            ssc.processAllAvailable()
    assert [view.toArrow()["k"].to_pylist() for view in views] == [["b", "c", "d"], ["b", "c"]]


@pytest.mark.parametrize("edited", [("sum(v) / 100 AS n", "n > 0"), ("sum(v) AS n", "n > 5")])
def test_a_top_never_ranks_windows_of_an_old_form_against_new_ones(edited, tmp_path):
    def run(aggregate, condition, resets=()):
        with context(tmp_path) as ssc:
            setRunOptions(ssc, reset=resets)
            totals = tens(ssc.tableStream([TABLE]).withWatermark("t", "1h"), aggregate=aggregate, emit="updates")
            totals = totals.withColumn("n", "n::double").where(condition)
            totals.top(99, by="n", per="window_start").named("best").toMemory()
            ssc.processAllAvailable()
        return pa.table({"n": Checkpoint(tmp_path).state("best")["n"]})

    assert run("sum(v) AS n", "n > 0") == run("sum(v) AS n", "n > 0")
    with raises("INCOMPATIBLE_STATE", r"(?s)worked out or filtered in another way.*--reset best"):
        run(*edited)
    wanted = f"SELECT {edited[0]} FROM {sliding_sql(10, 10)} GROUP BY window_start, lower(k) HAVING {edited[1]}"
    assert_same(run(*edited, resets=("best",)), sql(wanted, t=TABLE))


def test_a_changed_top_stops_the_start(tmp_path):
    with raises("INCOMPATIBLE_STATE", "now keeps the top 3 by v DESC"):
        edit(tmp_path, lambda t: t.top(2, by="v"), lambda t: t.top(3, by="v"))


@pytest.mark.parametrize("window", [None, tumbling("1h"), session("1h"), trailing("1h", "1m")], ids=str)
def test_the_checkpoint_shows_keys_and_aggregates(window, tmp_path):
    aggregates = "sum(v) AS total, median(x) AS middle, count(DISTINCT s) AS kinds, last(id ORDER BY id) AS latest"
    with context(tmp_path) as ssc:
        rows = ssc.tableStream([TABLE[:20], TABLE[20:]]).withWatermark("t", "1h")
        totals = rows.groupBy("k", window=window).agg(aggregates)
        totals.toMemory()
        ssc.processAllAvailable()
    [name] = Checkpoint(tmp_path).steps().query("name.str.startswith('agg')")["name"]
    assert name == "-".join(["agg", "k", *str(window or "").replace("(", " ").strip(")").replace(",", "").split()])
    state = pa.Table.from_pandas(Checkpoint(tmp_path).state(name))
    assert state.column_names == totals.columns
    assert_same(state.select(totals.columns[-5:]), sql(f"SELECT k, {aggregates} FROM t GROUP BY k", t=TABLE))


def test_saved_names_and_digests_are_those_that_checkpoints_hold():
    with context() as ssc:
        aggregates = "count(*), avg(v + 1) FILTER (s = 'a'), arg_max(s, x), stddev(x), count(DISTINCT s), median(d)"
        layout = ssc.tableStream([TABLE]).groupBy("k").agg(aggregates)._node.operator.layout
    saved = "key0 slot high low a0924f2397df 0a982ac1395f 6d3f0cf9b553 5a3e7a529bba 04acaf572e89 a35c0408808a"
    assert layout.schema.names == [f"_ds_{name}" for name in f"{saved} a3e359c302a3 kept 9114497cef86".split()]
    row = sql("SELECT t, k, v, 1e22::double AS x, d, s, t::timestamptz AS z, encode(s) AS b FROM t LIMIT 1", t=TABLE)
    digests = query(f"SELECT {digest_sql('', [(field.name, field.type) for field in row.schema])} FROM t", t=row)[0]
    text = b"19:2024-05-01 00:00:01-1:15:1e+224:0.503:Tea22:2024-05-01 00:00:01+006:546561"
    wanted = struct.unpack_from("<2q", hashlib.sha256(text).digest())
    assert [words[0] for words in digest_words(digests)] == [word >> 1 for word in wanted]


REFUSED = {
    ("MISSING_WATERMARK", "needs event time"): lambda t: t.groupBy(window=tumbling("1s")),
    ("INVALID_WINDOW", "takes its window by name"): lambda t: t.groupBy("k", tumbling("1s")),
    ("INVALID_WINDOW", r"from tumbling\(\)"): lambda t: t.groupBy("k", window="10s"),
    ("UPDATING_INPUT_UNSUPPORTED", "an updating input"): lambda t: (
        t.groupBy("k").agg("count(*)").groupBy("k", window=counted(2))
    ),
    ("UNSUPPORTED_TYPE", r"cannot group by \[k\], which is varchar\[\]"): lambda t: t.groupBy("[k]"),
    ("INVALID_EXPRESSION", "a collation in the key"): lambda t: t.groupBy("k COLLATE nocase"),
    ("INVALID_EXPRESSION", "an aggregate or"): lambda t: t.groupBy("sum(v)"),
    ("INVALID_EXPRESSION", "The columns are: id bigint"): lambda t: t.groupBy("k").agg("sum(nothing)"),
    ("INVALID_EXPRESSION", "only the keys and the window"): lambda t: t.groupBy("k").agg("v + count(*)"),
    ("NONDETERMINISTIC_EXPRESSION", "a key that varies"): lambda t: (
        t.withWatermark("t", 0).groupBy("random()", window=session(1)).agg("count(*)")
    ),
    ("INVALID_EXPRESSION", "cannot be nested"): lambda t: t.groupBy("k").agg("sum(sum(v))"),
    ("INVALID_ARGUMENT", "at least one aggregate"): lambda t: t.groupBy("k").agg(),
    ("DUPLICATE_COLUMN", "two columns are named 'k'"): lambda t: t.groupBy("k").agg("count(*) AS k"),
    ("INVALID_EXPRESSION", "may give more"): lambda t: t.groupBy("k").agg("unnest(list(v))"),
    ("INVALID_EXPRESSION", "named columns"): lambda t: t.groupBy("k").agg("max(COLUMNS(*))"),
    ("INVALID_EXPRESSION", "cannot use OVER"): lambda t: t.groupBy("k").agg("sum(v) OVER ()"),
    ("NONDETERMINISTIC_EXPRESSION", "would change while its group does not"): lambda t: t.groupBy("k").agg(
        "now() - max(t)"
    ),
    ("NONDETERMINISTIC_EXPRESSION", "would change as time passes"): lambda t: t.groupBy("k").agg("median(now() - t)"),
    ("INVALID_WINDOW", "needs a window that closes"): lambda t: t.groupBy("k").agg("count(*)", emit="final"),
    ("INVALID_ARGUMENT", 'emit is "final" or'): lambda t: t.groupBy("k").agg("count(*)", emit="complete"),
    ("INVALID_WINDOW", "process takes no window"): lambda t: t.groupBy("k", window=counted(2)).process(None, "n int"),
    ("INVALID_EXPRESSION", "must rank by columns"): lambda t: t.top(1, by="1"),
    ("INVALID_EXPRESSION", "cannot order by"): lambda t: t.top(1, by="v) FILTER (true"),
    ("NONDETERMINISTIC_EXPRESSION", "would change while its row does not"): lambda t: t.top(1, by="v * random()"),
    ("DUPLICATE_COLUMN", "cannot add a column named 'K'"): lambda t: t.top(1, by="v", rank="K"),
    ("INVALID_ARGUMENT", "whole number of at least 1"): lambda t: t.top(0, by="v"),
    ("INVALID_ARGUMENT", "not a time zone"): lambda t: tumbling("1d", "../Mars"),
    ("INVALID_WINDOW", "fit no calendar"): lambda t: tumbling("7h", "Europe/Paris"),
    ("INVALID_WINDOW", "between a month and"): lambda t: tumbling("0 months"),
    ("INVALID_WINDOW", "The size comes first"): lambda t: sliding("1s", "1m"),
    ("INVALID_WINDOW", "up to 100,000 times"): lambda t: sliding("2 days", "1s"),
    ("INVALID_DURATION", "between a microsecond"): lambda t: session(0),
}


@pytest.mark.parametrize(("code", "message"), REFUSED)
def test_what_would_go_wrong_is_refused_when_the_job_is_built(code, message):
    with context() as ssc, raises(code, message):
        REFUSED[code, message](ssc.tableStream([TABLE]))


def test_process_gets_computed_keys_as_columns():
    class Sizes:
        def process(self, key, frame, state):
            return pa.table({"word": [key], "n": [int((frame["word"] == key).sum())]})

    with context() as ssc:
        rows = ssc.tableStream([pa.table({"s": ["Tea", "tea", "jam"]})])
        view = rows.groupBy("lower(s) AS word").process(Sizes(), "word varchar, n bigint").toMemory()
        ssc.step()
        assert_same(view.toArrow(), pa.table({"word": ["jam", "tea"], "n": [1, 2]}))


def test_a_view_and_a_top_start_afresh_with_their_aggregate(tmp_path):
    frames = [pa.table({"k": [*"aab"]}), pa.table({"k": ["c"]})]
    for count, resets in ((1, ()), (2, ("agg-k",))):
        with context(tmp_path) as ssc:
            setRunOptions(ssc, reset=resets)
            totals = ssc.tableStream(frames[:count]).groupBy("k").agg("count(*) AS n")
            views = [totals.toMemory(), totals.top(1, by="n").toMemory()]
            ssc.processAllAvailable()
    assert [view.toArrow()["k"].to_pylist() for view in views] == [["c"], ["c"]]
