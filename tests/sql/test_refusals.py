"""What is refused as the job is built: wrong answers, the world outside the query, and sizes past the limits."""

import pandas as pd
import pytest

from dstream.core.errors import JobError
from dstream.sql import tables as static
from dstream.sql.validator import MOST_CHARACTERS, MOST_LEVELS
from tests import oracle
from tests.sql.comparing import inputs

HOP, SESSION = "hop(a, t, '4s', '2s')", "session(a, t, '2s', k)"
COUNTS = "(SELECT k, count(*) AS n FROM a GROUP BY k)"


@pytest.fixture(scope="module")
def plan():
    tables = inputs(0)
    with oracle.context() as ssc:
        streams = {name: ssc.tableStream([tables[name]]) for name in "abc"}
        timed = {name: streams[name].withWatermark("t", 3) for name in "ab"}
        given = {**tables, **streams, **timed, "raw": streams["a"], "live": ssc.table(lambda: tables["dim"], "1h")}
        yield lambda text, **more: ssc.sql(text, **given, **more)


@pytest.mark.parametrize(
    ("text", "clause"),
    [
        ("FROM a ORDER BY id", "ORDER BY without LIMIT"),
        ("SELECT count(*) FROM (FROM a LIMIT 3)", "LIMIT without ORDER BY"),
        ("FROM a ORDER BY id LIMIT 10%", "LIMIT"),
        ("SELECT sum(v) OVER (PARTITION BY k ORDER BY t) FROM a", "OVER"),
        ("FROM a QUALIFY rank() OVER (ORDER BY v) = 1", "OVER"),
        ("FROM a QUALIFY row_number() OVER (ORDER BY v) <= 2 OR v = 0", "OVER"),
        ("FROM (SELECT row_number() OVER (ORDER BY v) AS n FROM a ORDER BY id LIMIT 5) WHERE n < 3", "OVER"),
        ("SELECT DISTINCT ON (tags) k, v FROM a ORDER BY v", "DISTINCT ON"),
        ("SELECT count(*) FROM a WHERE t > now() - INTERVAL 1 HOUR", r"now\(\) in WHERE"),
        ("SELECT t > ago(INTERVAL 1 HOUR) AS fresh FROM a JOIN dim USING (k) WHERE fresh", r"ago\(\) in WHERE"),
        ("SELECT count(*) FILTER (t >= current_date) FROM a", r"today\(\) in an aggregate"),
        ("SELECT count(*) FROM a GROUP BY t < now()", r"now\(\) in GROUP BY"),
        ("SELECT window_end FROM tumble(a, t, '2s') GROUP BY 1 HAVING max(t) < now()", r"now\(\) in HAVING"),
        ("FROM a ORDER BY now() - t LIMIT 3", r"now\(\) in ORDER BY"),
        ("SELECT rank() OVER (PARTITION BY window_end ORDER BY now() - t) FROM tumble(a, t, '2s')", r"now\(\) in OVER"),
        ("SELECT age(t) FROM a", r"age\(\)"),
        ("FROM a LEFT JOIN b ON a.k = b.k AND abs(epoch(b.t - a.t)) > 2", "JOIN"),
        ("FROM a LEFT JOIN b ON b.t BETWEEN a.t AND a.t + INTERVAL 18446744075 SECOND", "JOIN"),
        ("SELECT DISTINCT k FROM a ORDER BY v LIMIT 2", "SELECT DISTINCT"),
        ("SELECT k, count(*) FROM a GROUP BY CUBE (k)", "GROUPING SETS"),
        ("SELECT list(v) FROM a", r"list\(v\)"),
        ("SELECT tags, count(*) FROM a GROUP BY tags", "GROUP BY"),
        ("SELECT v % 2 AS v FROM a GROUP BY 1 HAVING v % 2 = 1", "HAVING"),
        (f"SELECT n * random() FROM {COUNTS}", "SELECT"),
        ("SELECT k FROM a EXCEPT SELECT k FROM b", "EXCEPT"),
        ("SELECT k FROM a UNION ALL SELECT k FROM dim", "UNION"),
        (f"FROM {COUNTS} UNION ALL SELECT k, w FROM b", "UNION"),
        ("FROM dim LEFT JOIN a USING (k)", "LEFT JOIN"),
        ("FROM a LEFT JOIN b ON a.k = b.k AND b.t > a.t", "JOIN"),
        ("FROM a, b", "JOIN"),
        ("FROM a POSITIONAL JOIN b", "POSITIONAL JOIN"),
        ("FROM a JOIN dim ON a.k = dim.k AND t < now()", "ON"),
        (f"FROM {COUNTS} JOIN b USING (k)", "JOIN"),
        (f"FROM {COUNTS} JOIN many USING (k)", "JOIN"),
        (f"FROM {COUNTS} JOIN live USING (k)", "JOIN"),
        ("FROM a JOIN (FROM live WHERE n > 0) USING (k)", r"a query of an ssc.table\(\)"),
        ("FROM a ASOF JOIN b ON a.t <= b.t", "ASOF JOIN"),
        ("FROM raw ASOF JOIN b USING (t)", "ASOF JOIN"),
        ("FROM a WHERE v > (SELECT avg(v) FROM a)", "a subquery over a stream"),
        ("FROM a WHERE v NOT IN (SELECT w FROM b)", "a subquery over a stream"),
        ("SELECT (SELECT max(m) FROM many WHERE m < v) FROM a", "a correlated subquery"),
        ("FROM a JOIN (FROM dim WHERE n < second(now())) USING (k)", r"now\(\) in a part"),
        ("FROM a, (SELECT current_date)", "current_date in a part"),
        ("FROM a, LATERAL (SELECT v + 1)", "a part that reads only tables"),
        ("FROM tumble(raw, t, '2s')", r"tumble\(\)"),
        ("FROM tumble(a, t + INTERVAL 1 SECOND, '2s')", r"tumble\(\)"),
        ("SELECT window_start FROM hop(a, t, '2s', '4s') GROUP BY ALL", r"hop\(\)"),
        (f"FROM {HOP}", r"hop\(\)"),
        (f"SELECT k, count(*) FROM {HOP} GROUP BY k", r"hop\(\)"),
        (f"SELECT window_end, count(*) FROM {HOP} WHERE t > window_start GROUP BY ALL", r"hop\(\)"),
        (f"SELECT k, window_end, count(*) FROM {SESSION} WHERE v > 0 GROUP BY ALL", r"session\(\)"),
        (f"SELECT window_end, count(*) FROM {SESSION} GROUP BY ALL", "GROUP BY"),
        ("WITH RECURSIVE r AS (SELECT v FROM a UNION SELECT v + 1 FROM r) FROM r", "WITH RECURSIVE"),
        ("FROM a USING SAMPLE 3", "SAMPLE"),
        ("FROM a PIVOT (sum(v) FOR k IN ('p'))", "PIVOT"),
        ("FROM a JOIN (PIVOT many ON m IN (1, 2) USING count(*) GROUP BY k) USING (k)", "PIVOT"),
        ("SELECT DISTINCT k COLLATE nocase FROM a", "COLLATE"),
        ("SELECT COLUMNS('v|x') + 1 FROM a", "COLUMNS"),
        ("SELECT k::ENUM('q', 'p') FROM a", "CAST"),
        ("FROM a WHERE v = $1", "a parameter"),
        ("FROM dim", "FROM"),
    ],
)
def test_a_refusal_names_the_clause_and_a_remedy(plan, text, clause):
    with pytest.raises(JobError, match=rf"(?s)^sql refuses {clause}.*\n  \S"):
        plan(text)


@pytest.mark.parametrize(
    "text",
    [
        "FROM a, '{}'",
        "FROM a, read_csv('{}')",
        "FROM a, query_table('{}')",
        "FROM a, query('FROM ''{}''')",
        "FROM a WHERE k IN (SELECT * FROM read_text('{}'))",
        "FROM tumble('{}', t, '1s')",
        "WITH \"{0}\" AS (FROM a) FROM tumble('{0}', t, '1s')",
        'WITH x AS (FROM "{0}"), "{0}" AS (FROM a) FROM x, a',
        "SELECT json_serialize_plan('FROM ''{}''') FROM a",
        "SELECT current_setting('temp_directory') FROM a",
        "FROM a, information_schema.tables",
        "FROM a, (DESCRIBE '{}')",
        "COPY (SELECT 1) TO '{}'",
        "FROM a; COPY (SELECT 1) TO '{}'",
        "LOAD '{}'",
    ],
)
def test_a_query_reaches_nothing_that_it_is_not_given(plan, text, tmp_path, monkeypatch):
    (path := tmp_path / "own.csv").write_text("t\n2024-01-01\n")
    bound = []
    monkeypatch.setattr("dstream.sql.compiler.column_types", lambda *given, **_: bound.append(given))
    with pytest.raises(JobError):
        plan(text.format(path))
    assert not bound
    assert path.read_text() == "t\n2024-01-01\n"


_TWICE = "(FROM q{1} UNION ALL FROM q{1})"


def _doubling(first, form, count=40):
    return ", ".join([first, *(form.format(at + 1, at) for at in range(count))])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("FROM a" + " " * MOST_CHARACTERS, "characters"),
        (f"SELECT {'abs(' * MOST_LEVELS}v{')' * MOST_LEVELS} FROM a", "levels"),
        (f"SELECT {'(' * 5000}v{')' * 5000} FROM a", "depth"),
        (f"FROM {'(FROM ' * 300}a{')' * 300}", "levels|recursion"),
        (f"WITH {_doubling('q0 AS (FROM a)', 'q{} AS (FROM q{})')} FROM q40", "levels"),
        (f"WITH {_doubling('q0 AS (FROM a)', f'q{{0}} AS {_TWICE}')} FROM q40", "levels"),
        (f"WITH {_doubling('q0 AS (FROM a)', f'q{{0}} AS NOT MATERIALIZED {_TWICE}')} FROM q40", "parts"),
        (f"SELECT {_doubling('v AS v0', 'v{1} + v{1} AS v{0}')} FROM a", "parts"),
    ],
    ids=lambda value: value[:20],
)
def test_a_query_past_a_limit_is_refused(plan, text, cause):
    with pytest.raises(JobError, match=cause):
        plan(text)


def test_a_query_at_the_limit_of_nesting_is_planned(plan):
    calls, queries = MOST_LEVELS - 2, MOST_LEVELS // 2 - 1
    assert plan(f"SELECT {'abs(' * calls}v{')' * calls} AS n FROM a GROUP BY ALL").columns == ["n"]
    assert plan(f"SELECT id FROM {'(FROM ' * queries}a{')' * queries}").columns == ["id"]


def test_tables_may_not_multiply_without_limit(plan, monkeypatch):
    monkeypatch.setattr(static, "MOST_NEW_ROWS", 100)
    with pytest.raises(JobError, match="over 100 rows"):
        plan("FROM a JOIN range(1_000_000_000_000) r(v) USING (v)")


def test_mistakes_are_named(plan):
    for text, more, message in [
        ("SELEC 1", {}, "cannot parse"),
        ("", {}, "no statement"),
        ("FROM a JOIN (PIVOT many ON m USING count(*) GROUP BY k) USING (k)", {}, "not a SELECT, or has a PIVOT"),
        (None, {}, "takes a query's text"),
        ("FROM a\0", {}, "NUL"),
        ("FROM nowhere", {}, "no stream, table or CTE named 'nowhere'"),
        ("SELECT nothing FROM a", {}, r"(?s)nothing.*The columns are: a\(id bigint"),
        ("FROM a, odd", {"odd": [1]}, "must be a pandas or Arrow table, not list"),
        ("FROM a", {"A": pd.DataFrame()}, "differ only in letter case"),
        ("SELECT id FROM a, (SELECT 1 AS _ds_time)", {}, "begins with _ds_"),
        ("FROM a JOIN tumble(a, t, '1s') USING (id)", {}, "single quotes"),
        ("FROM tumble(a, id, '1s')", {}, "second argument is not a timestamp"),
        ("FROM TABLE(TUMBLE(TABLE a, DESCRIPTOR(t), INTERVAL '5' MINUTES))", {}, "Windows go in FROM"),
        ("SELECT count(*) FROM a GROUP BY k, session_window(t, '5 minutes')", {}, "Windows go in FROM"),
    ]:
        with pytest.raises(JobError, match=message):
            plan(text, **more)
    with oracle.context() as other, pytest.raises(JobError, match="another context"):
        plan("FROM foreign_rows", foreign_rows=other.tableStream([pd.DataFrame({"n": [1]})]))
