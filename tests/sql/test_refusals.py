"""What is refused as the job is built: wrong answers, the world outside the query, and sizes past the limits."""

import pandas as pd
import pytest

from dstream.core.errors import JobError
from dstream.sql import tables as static
from dstream.sql.validator import MOST_CHARACTERS, MOST_LEVELS
from tests import oracle
from tests.errors import raises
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
    ("text", "code", "clause"),
    [
        ("SELECT count(*) FROM (FROM (FROM a ORDER BY v) LIMIT 3)", "UNSUPPORTED_QUERY", "LIMIT without ORDER BY"),
        ("FROM a ORDER BY id LIMIT 10%", "UNSUPPORTED_QUERY", "LIMIT"),
        ("SELECT DISTINCT ON (tags) k, v FROM a ORDER BY v", "UNSUPPORTED_TYPE", "DISTINCT ON"),
        ("SELECT count(*) FROM a WHERE t > now() - INTERVAL 1 HOUR", "UNSUPPORTED_QUERY", r"now\(\) in WHERE"),
        (
            "SELECT t > ago(INTERVAL 1 HOUR) AS fresh FROM a JOIN dim USING (k) WHERE fresh",
            "UNSUPPORTED_QUERY",
            r"ago\(\) in WHERE",
        ),
        ("SELECT count(*) FILTER (t >= current_date) FROM a", "UNSUPPORTED_QUERY", "current_date or today"),
        ("SELECT count(*) FROM a GROUP BY t < now()", "UNSUPPORTED_QUERY", r"now\(\) in GROUP BY"),
        (
            "SELECT window_end FROM tumble(a, t, '2s') GROUP BY 1 HAVING max(t) < now()",
            "UNSUPPORTED_QUERY",
            r"now\(\) in HAVING",
        ),
        ("FROM a ORDER BY now() - t LIMIT 3", "UNSUPPORTED_QUERY", r"now\(\) in ORDER BY"),
        (
            "SELECT rank() OVER (PARTITION BY window_end ORDER BY now() - t) FROM tumble(a, t, '2s')",
            "UNSUPPORTED_QUERY",
            r"now\(\) in OVER",
        ),
        ("SELECT age(t) FROM a", "UNSUPPORTED_QUERY", r"age\(\)"),
        ("SELECT DISTINCT k FROM a ORDER BY v LIMIT 2", "UNSUPPORTED_QUERY", "SELECT DISTINCT"),
        ("SELECT 'x' AS c, k FROM a GROUP BY CUBE (c, k)", "UNSUPPORTED_QUERY", "GROUP BY: a constant"),
        ("SELECT list(v) FROM a", "UNSUPPORTED_QUERY", r"list\(v\)"),
        ("SELECT v % 2 AS v FROM a GROUP BY 1 HAVING v % 2 = 1", "UNSUPPORTED_QUERY", "HAVING"),
        ("FROM a POSITIONAL JOIN b", "UNSUPPORTED_QUERY", "POSITIONAL JOIN"),
        ("FROM a JOIN dim ON a.k = dim.k AND t < now()", "UNSUPPORTED_QUERY", "ON"),
        (f"FROM {COUNTS} JOIN live USING (k)", "UPDATING_INPUT_UNSUPPORTED", "JOIN"),
        ("FROM a JOIN (FROM live WHERE n > 0) USING (k)", "UNSUPPORTED_QUERY", r"a query of an ssc.table\(\)"),
        ("FROM a ASOF JOIN b ON a.t <= b.t", "UNSUPPORTED_QUERY", "ASOF JOIN"),
        ("FROM raw ASOF JOIN b USING (t)", "UNSUPPORTED_QUERY", "ASOF JOIN"),
        ("FROM a JOIN (FROM dim WHERE n < second(now())) USING (k)", "UNSUPPORTED_QUERY", r"now\(\) in a part"),
        ("FROM a, (SELECT current_date)", "UNSUPPORTED_QUERY", "current_date in a part"),
        ("FROM tumble(raw, t, '2s')", "UNSUPPORTED_QUERY", r"tumble\(\)"),
        ("FROM tumble(a, t + INTERVAL 1 SECOND, '2s')", "UNSUPPORTED_QUERY", r"tumble\(\)"),
        ("SELECT window_start FROM hop(a, t, '2s', '4s') GROUP BY ALL", "INVALID_WINDOW", r"hop\(\)"),
        (f"FROM {HOP}", "UNSUPPORTED_QUERY", r"hop\(\)"),
        (f"SELECT k, count(*) FROM {HOP} GROUP BY k", "UNSUPPORTED_QUERY", r"hop\(\)"),
        (
            f"SELECT window_end, count(*) FROM {HOP} WHERE t > window_start GROUP BY ALL",
            "UNSUPPORTED_QUERY",
            r"hop\(\)",
        ),
        (
            f"SELECT k, window_end, count(*) FROM {SESSION} WHERE v > 0 GROUP BY ALL",
            "UNSUPPORTED_QUERY",
            r"session\(\)",
        ),
        (f"SELECT window_end, count(*) FROM {SESSION} GROUP BY ALL", "UNSUPPORTED_QUERY", "GROUP BY"),
        (
            "WITH RECURSIVE r AS (SELECT v FROM a UNION SELECT v + 1 FROM r) FROM r",
            "UNSUPPORTED_QUERY",
            "WITH RECURSIVE",
        ),
        ("FROM a USING SAMPLE 3", "UNSUPPORTED_QUERY", "SAMPLE"),
        ("FROM a PIVOT (sum(v) FOR k IN ('p'))", "UNSUPPORTED_QUERY", "PIVOT"),
        ("FROM a JOIN (PIVOT many ON m IN (1, 2) USING count(*) GROUP BY k) USING (k)", "UNSUPPORTED_QUERY", "PIVOT"),
        ("SELECT DISTINCT k COLLATE nocase FROM a", "UNSUPPORTED_QUERY", "COLLATE"),
        ("SELECT COLUMNS('v|x') + 1 FROM a", "UNSUPPORTED_QUERY", "COLUMNS"),
        ("SELECT k::ENUM('q', 'p') FROM a", "UNSUPPORTED_QUERY", "CAST"),
        ("FROM a WHERE v = $1", "UNSUPPORTED_QUERY", "a parameter"),
        ("FROM dim", "UNSUPPORTED_QUERY", "FROM"),
    ],
)
def test_a_refusal_names_the_clause_and_a_remedy(plan, text, code, clause):
    with raises(code, rf"(?s)^sql refuses {clause}.*\n  \S"):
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
    ("text", "code", "cause"),
    [
        ("FROM a" + " " * MOST_CHARACTERS, "UNSUPPORTED_QUERY", "characters"),
        (f"SELECT {'abs(' * MOST_LEVELS}v{')' * MOST_LEVELS} FROM a", "UNSUPPORTED_QUERY", "levels"),
        (f"SELECT {'(' * 5000}v{')' * 5000} FROM a", "PARSE_ERROR", "depth"),
        (f"FROM {'(FROM ' * 300}a{')' * 300}", "UNSUPPORTED_QUERY", "levels|recursion"),
        (f"WITH {_doubling('q0 AS (FROM a)', 'q{} AS (FROM q{})')} FROM q40", "UNSUPPORTED_QUERY", "levels"),
        (f"WITH {_doubling('q0 AS (FROM a)', f'q{{0}} AS {_TWICE}')} FROM q40", "UNSUPPORTED_QUERY", "levels"),
        (
            f"WITH {_doubling('q0 AS (FROM a)', f'q{{0}} AS NOT MATERIALIZED {_TWICE}')} FROM q40",
            "UNSUPPORTED_QUERY",
            "parts",
        ),
        (f"SELECT {_doubling('v AS v0', 'v{1} + v{1} AS v{0}')} FROM a", "UNSUPPORTED_QUERY", "parts"),
    ],
    ids=lambda value: value[:20],
)
def test_a_query_past_a_limit_is_refused(plan, text, code, cause):
    with raises(code, cause):
        plan(text)


def test_a_query_at_the_limit_of_nesting_is_planned(plan):
    calls, queries = MOST_LEVELS - 2, MOST_LEVELS // 2 - 1
    assert plan(f"SELECT {'abs(' * calls}v{')' * calls} AS n FROM a GROUP BY ALL").columns == ["n"]
    assert plan(f"SELECT id FROM {'(FROM ' * queries}a{')' * queries}").columns == ["id"]


def test_tables_may_not_multiply_without_limit(plan, monkeypatch):
    monkeypatch.setattr(static, "MOST_NEW_ROWS", 100)
    with raises("UNSUPPORTED_QUERY", "over 100 rows"):
        plan("FROM a JOIN range(1_000_000_000_000) r(v) USING (v)")


def test_mistakes_are_named(plan):
    for text, more, code, message in [
        ("SELEC 1", {}, "PARSE_ERROR", "cannot parse"),
        ("", {}, "PARSE_ERROR", "no statement"),
        (
            "FROM a JOIN (PIVOT many ON m USING count(*) GROUP BY k) USING (k)",
            {},
            "PARSE_ERROR",
            "not a SELECT, or has a PIVOT",
        ),
        (None, {}, "INVALID_ARGUMENT", "takes a query's text"),
        ("FROM a\0", {}, "PARSE_ERROR", "NUL"),
        ("FROM nowhere", {}, "TABLE_NOT_FOUND", "no stream, table or CTE named 'nowhere'"),
        ("SELECT nothing FROM a", {}, "INVALID_EXPRESSION", r"(?s)nothing.*The columns are: a\(id bigint"),
        ("FROM a, odd", {"odd": [1]}, "INVALID_ARGUMENT", "must be a pandas or Arrow table, not list"),
        ("FROM a", {"A": pd.DataFrame()}, "INVALID_NAME", "differ only in letter case"),
        ("SELECT id FROM a, (SELECT 1 AS _ds_time)", {}, "INVALID_NAME", "begins with _ds_"),
        ("FROM a JOIN tumble(a, t, '1s') USING (id)", {}, "INVALID_EXPRESSION", "single quotes"),
        ("FROM tumble(a, id, '1s')", {}, "INVALID_EXPRESSION", "second argument is not a timestamp"),
        ("FROM TABLE(TUMBLE(TABLE a, DESCRIPTOR(t), INTERVAL '5' MINUTES))", {}, "PARSE_ERROR", "Windows go in FROM"),
        ("SELECT count(*) FROM a GROUP BY k, session_window(t, '5 minutes')", {}, "PARSE_ERROR", "Windows go in FROM"),
    ]:
        with raises(code, message):
            plan(text, **more)
    with oracle.context() as other, raises("CONTEXT_MISMATCH"):
        plan("FROM foreign_rows", foreign_rows=other.tableStream([pd.DataFrame({"n": [1]})]))
