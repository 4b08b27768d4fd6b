"""A view shows a query's rows in the order of its ORDER BY, and nothing else sees what they are ordered by."""

import pytest

from tests import oracle
from tests.changes.harness import current, logs, streams
from tests.sql.comparing import places

QUERIES = [
    "SELECT k, n FROM e ORDER BY n DESC NULLS FIRST, k",
    "SELECT id FROM a ORDER BY -x, k DESC, id",
    "SELECT k AS n FROM e ORDER BY e.n, id, k",
    "SELECT k FROM a GROUP BY k ORDER BY sum(v) DESC, k",
    "SELECT w FROM a, b WHERE a.k = b.k ORDER BY v, w DESC",
    "SELECT w FROM a, b WHERE a.k = b.k ORDER BY v DESC, w LIMIT 4 OFFSET 1",
    "SELECT tags, k FROM b ORDER BY ALL DESC LIMIT ALL",
    "SELECT DISTINCT ON (k) id FROM a ORDER BY k DESC, v, id",
    "SELECT a.v FROM a UNION ALL SELECT w AS z FROM b ORDER BY z DESC",
    "SELECT v + 1 FROM a EXCEPT ALL SELECT w FROM b ORDER BY v + 1 DESC LIMIT 3",
    "SELECT k, count(*) AS n FROM a GROUP BY ROLLUP (k) ORDER BY grouping(k) DESC, k",
    "SELECT count(*) AS n FROM (FROM a ORDER BY v) LIMIT 5",
    "SELECT count(*) AS n FROM (FROM a LIMIT 2)",
]


@pytest.mark.parametrize("at", places(QUERIES, quick=(0, 1, 5)))
def test_a_view_is_in_duckdbs_order(at, tmp_path):
    text, made = QUERIES[at], logs(3, 5)
    for batches in ((1, 2, 3), (4, 5)):
        with oracle.context(str(tmp_path)) as ssc:
            stream = ssc.sql(text, **streams(ssc, made))
            view, log = stream.toMemory(), stream.changes().toMemory()
            for done in batches:
                ssc.step()
                wanted = oracle.sql(text, **{name: current(name, rows[:done]) for name, rows in made.items()})
                assert view.toArrow().to_pylist() == wanted.to_pylist()
        assert view.toArrow().column_names == log.toArrow().column_names[:-2] == wanted.column_names
        assert repr(view).count(",") == len(wanted.column_names) - 1


def test_a_view_of_the_newest_rows_sorts_those():
    with oracle.context() as ssc:
        rows = ssc.rateStream(5)
        view = ssc.sql("SELECT value FROM rows ORDER BY value % 2, -value", rows=rows).toMemory(maxRows=3)
        ssc.step()
    assert view.toArrow()["value"].to_pylist() == [4, 2, 3]
