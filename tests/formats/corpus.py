"""Jobs in which no step is named, so that a later release must recognise each by what it does.

The sample was made by these jobs, so their steps and input must stay as they are. The last batches touch few keys, so a
sink that is written again from the start gets more writes than in an unbroken run.
"""

import contextlib
import json
import sqlite3
from dataclasses import dataclass
from datetime import datetime, timedelta
from operator import add, sub

import pyarrow as pa
import pyarrow.parquet as pq

from dstream import StatCounter, counted, session, sliding, trailing, tumbling
from dstream.ml import LabeledPoint, StreamingKMeans, StreamingLinearRegressionWithSGD, Vectors
from tests.engine.support import START_MS, context
from tests.formats.archives import ROOT

BATCHES, COMMITTED = 5, 3
_START = datetime(2023, 1, 1)
SALES = [
    [
        {
            "id": n,
            "k": "abcde"[n * n % 11 % (5 if batch < COMMITTED else 2)],
            "v": n * 7 % 9,
            "t": _START + timedelta(seconds=n),
        }
        for n in range(6 * batch, 6 * batch + 6)
    ]
    for batch in range(BATCHES)
]
QUOTES = [
    [{"k": k, "q": 10 * batch + at, "u": _START + timedelta(seconds=6 * batch + 2 * at)} for at, k in enumerate("abz")]
    for batch in range(BATCHES)
]
AISLES = pa.table({"k": list("abcd"), "aisle": ["left", "left", "right", "back"]})

_NEAR = "ON s.k = q.k AND q.u BETWEEN s.t - INTERVAL 3 SECOND AND s.t + INTERVAL {} SECOND"
_TOTALS = "(SELECT k, count(*) AS n, sum(v)::bigint AS total FROM sales GROUP BY k)"
UPSERTED = {
    "totals": f"FROM {_TOTALS}",
    "large totals": "SELECT k, sum(v)::bigint AS total FROM sales WHERE v > 2 GROUP BY k HAVING sum(v) < 30",
    "kept values": "SELECT k, count(DISTINCT v) AS kinds, median(v) AS middle, max(id) AS last FROM sales GROUP BY k",
    "keys by count": f"SELECT n, count(*) AS keys, sum(total)::bigint AS total FROM {_TOTALS} GROUP BY n",
    "most by count": f"SELECT n % 3 AS rest, max(total) AS most FROM {_TOTALS} GROUP BY rest",
    "one row": f"SELECT avg(n) AS mean FROM {_TOTALS}",
    "totals in aisles": f"SELECT k, aisle, total FROM {_TOTALS} JOIN aisles USING (k)",
    "places": "SELECT k, id, row_number() OVER (PARTITION BY k ORDER BY v DESC, id) AS p FROM sales QUALIFY p <= 2",
    "best totals": f"SELECT k, row_number() OVER (ORDER BY total DESC, k) AS p FROM {_TOTALS} QUALIFY p <= 3",
    "latest": "SELECT DISTINCT ON (k) k, id, v FROM sales ORDER BY k, t DESC",
    "union totals": "SELECT k, count(*) AS n FROM (SELECT k FROM sales UNION ALL SELECT k FROM quotes) GROUP BY k",
}
JOINS = {
    **{
        kind: f"SELECT s.id, q.q FROM sales s {kind} JOIN quotes q {_NEAR.format(2)}"
        for kind in ("inner", "left", "right", "full")
    },
    **{kind: f"SELECT s.id FROM sales s {kind} JOIN quotes q {_NEAR.format(1)}" for kind in ("semi", "anti")},
    "for ever": "SELECT id, q FROM sales JOIN quotes USING (k)",
    "in": "SELECT id FROM sales WHERE k IN (SELECT k FROM quotes)",
    "as of": "SELECT id, q FROM sales s ASOF JOIN quotes q ON s.k = q.k AND s.t >= q.u",
    "as of left": "SELECT id, q FROM sales s ASOF LEFT JOIN quotes q ON s.k = q.k AND s.t > q.u",
    "table": "SELECT id, aisle FROM sales LEFT JOIN aisles USING (k)",
}
_PANES = "SELECT window_start, k, count(*) AS n FROM {} GROUP BY window_start, k"
OTHERS = {
    "limit": "SELECT id, v FROM sales ORDER BY v DESC, id LIMIT 3 OFFSET 1",
    "distinct": "SELECT DISTINCT k, v FROM sales",
    "distinct counts": f"SELECT DISTINCT n FROM {_TOTALS}",
    "union": "SELECT k FROM sales UNION SELECT k FROM quotes",
    "union of updates": "SELECT k, max(v) AS m FROM sales GROUP BY k UNION ALL SELECT k, max(q) FROM quotes GROUP BY k",
    "tumble": _PANES.format("tumble(sales, t, INTERVAL 10 SECOND)"),
    "hop": _PANES.format("hop(sales, t, INTERVAL 20 SECOND, INTERVAL 10 SECOND)"),
    "session": _PANES.format("session(sales, t, INTERVAL 4 SECOND, k)"),
    "bucket": "SELECT time_bucket(INTERVAL 20 SECOND, t) AS b, sum(v)::bigint AS total FROM sales GROUP BY b",
    "windows of windows": f"""WITH panes AS ({_PANES.format("tumble(sales, t, INTERVAL 5 SECOND)")})
        SELECT window_start, max(n) AS n FROM tumble(panes, window_start, INTERVAL 20 SECOND) GROUP BY window_start""",
    "over": """SELECT id, rank() OVER (PARTITION BY window_end ORDER BY v) AS place
        FROM tumble(sales, t, INTERVAL 10 SECOND)""",
}


@dataclass
class Basket:
    """A class of the job's own."""

    items: list


class Tally:
    def process(self, key, frame, state):
        state.value = (state.value or 0) + len(frame)
        return frame[:1][["k"]].assign(seen=state.value)


class Run:
    """One run of a job, and its outputs."""

    def __init__(self, ssc):
        self.ssc, self.views, self.models, self.fails = ssc, {}, {}, False

    def table(self, batches, time):
        return self.ssc.tableStream([pa.Table.from_pylist(rows) for rows in batches]).withWatermark(time, "2s")

    def pairs(self):
        return self.ssc.queueStream([[(row["k"], row["v"]) for row in rows] for rows in SALES])

    def view(self, streams):
        self.views |= {name: stream.toMemory() for name, stream in streams.items()}

    def upsert(self, streams):
        for name, stream in streams.items():
            stream.toDatabase(ROOT / "shop.db", name.replace(" ", "_"))

    def write(self, streams):
        for name, stream in streams.items():
            rows = stream.map(lambda pair: (pair[0], float(pair[1])))
            rows.toTable("k varchar, v double").changes().toFiles(ROOT / "out" / name)

    def count_writes(self):
        """From here on, have the database note each row that is written or deleted."""
        with contextlib.closing(sqlite3.connect("shop.db", isolation_level=None)) as database:
            tables = _tables(database)
            database.execute("CREATE TABLE writes (name text)")
            for table in tables:
                for event in ("INSERT", "UPDATE", "DELETE"):
                    note = f"INSERT INTO writes VALUES ('{table}')"
                    database.execute(f"CREATE TRIGGER {table}_{event} AFTER {event} ON {table} BEGIN {note}; END")

    def finish(self):
        """Run the batches that follow the sample. Gives each output's rows, and how many writes each table got."""
        self.count_writes()
        for batch in range(COMMITTED, BATCHES):
            assert self.ssc.step().batch == batch
        self.ssc.processAllAvailable(finish=True)
        rows = {f"view {name}": _tuples(view.toArrow()) for name, view in self.views.items()}
        rows |= {f"files {path.name}": _tuples(pq.read_table(path)) for path in ROOT.glob("out/*")}
        rows |= {f"model {name}": [list(map(float, weights()))] for name, weights in self.models.items()}
        with contextlib.closing(sqlite3.connect("shop.db")) as database:
            rows |= {
                f"table {name}": database.execute(f"SELECT * FROM {name}").fetchall() for name in _tables(database)
            }
            writes = dict(database.execute("SELECT name, count(*) FROM writes GROUP BY name"))
        return {name: spelled(found) for name, found in rows.items()}, writes


def _tables(database):
    names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    return [name for [name] in names if name != "writes" and "dstream" not in name]


def _tuples(table):
    return [row.values() for row in table.to_pylist()]


def spelled(rows):
    """Rows as sorted texts."""
    return sorted(json.dumps([round(v, 6) if isinstance(v, float) else v for v in row], default=str) for row in rows)


def methods(run):
    sales, quotes = run.table(SALES, "t"), run.table(QUOTES, "u")
    totals = sales.groupBy("k").agg("count(*) AS n", "sum(v)::bigint AS total")
    windows = {
        "tumbling": tumbling("10s"),
        "sliding": sliding("20s", every="10s"),
        "session": session("4s"),
        "counted": counted(3),
    }
    updating = {
        "totals": totals,
        "large totals": sales.where("v > 2").groupBy("k").agg("count(*) AS n", "sum(v)::bigint AS total"),
        "small totals": totals.where("total < 30").withColumn("mean", "total / n").select("k", "mean"),
        "best rows": sales.select("k", "id", "v").top(2, by=["v", "id"], per="k"),
        "best totals": totals.top(3, by=["total", "k"]),
        "early": sales.groupBy("k", window=tumbling("20s")).agg("max(v) AS most", emit="updates"),
    }
    run.upsert(updating | {"appended": sales.select("id", "k")})
    run.view(updating)
    run.view({name: sales.groupBy("k", window=window).agg("count(*) AS n") for name, window in windows.items()})
    run.view({how: sales.join(quotes, on="k", how=how, within="3s") for how in ("inner", "left", "full")})
    run.view(
        {
            "trailing": sales.groupBy("k", window=trailing("20s", every="10s")).agg("count(*) AS n").changes(),
            "as of": sales.asofJoin(quotes, on="k", within="5s"),
            "table": sales.join(AISLES, on="k").groupBy("aisle").agg("count(*) AS n"),
            "distinct": sales.dropDuplicates("k", "v"),
            "spaced": sales.dropDuplicates("k", within="6s"),
            "union": sales.select("k", "t").union(quotes.select("k", "u AS t")).groupBy("k").agg("max(t) AS last"),
            "process": sales.groupBy("k").process(Tally(), "k varchar, seen bigint"),
        }
    )


def _queries(run, queries):
    inputs = {"sales": run.table(SALES, "t"), "quotes": run.table(QUOTES, "u"), "aisles": AISLES}
    run.view(streams := {name: run.ssc.sql(query, **inputs) for name, query in queries.items()})
    return streams


def lambdas(run):
    """Steps of one kind and one source, which differ only in their functions or in those before them."""
    pairs = run.pairs()
    run.write(
        {
            "sum": pairs.updateStateByKey(lambda new, old: sum(new) + (old or 0)),
            "count": pairs.updateStateByKey(lambda new, old: len(new) + (old or 0)),
            "minus": pairs.updateStateByKey(lambda new, old: (old or 0) - sum(new)),
            "doubled": pairs.mapValues(lambda v: v * 2).updateStateByKey(lambda new, old: sum(new) + (old or 0)),
            "tripled": pairs.mapValues(lambda v: v * 3).updateStateByKey(lambda new, old: sum(new) + (old or 0)),
            "most": pairs.reduceByKeyAndWindow(lambda a, b: max(a, b), None, 4, 1),
            "least": pairs.reduceByKeyAndWindow(lambda a, b: min(a, b), None, 4, 1),
            "odd": pairs.filter(lambda pair: pair[1] % 2).window(3, 1),
            "even": pairs.filter(lambda pair: not pair[1] % 2).window(3, 1),
            "calls": pairs.mapWithState(lambda key, new, old: ((key, (old or 0) + 1), (old or 0) + 1)),
            "rows": pairs.mapWithState(lambda key, new, old: ((key, old or 0), (old or 0) + len(new))),
        }
    )


def dstreams(run):
    pairs = run.pairs()
    points = pairs.map(lambda pair: LabeledPoint(pair[1] / 4, [1.0, pair[1] / 9]))
    linear = StreamingLinearRegressionWithSGD(numIterations=3).setInitialWeights([0.0, 0.0])
    linear.trainOn(points)
    means = StreamingKMeans(k=2, decayFactor=0.9).setInitialCenters([[1.0, 0.0], [1.0, 1.0]], [1.0, 1.0])
    means.trainOn(points.map(lambda point: point.features))
    run.models["linear"] = lambda: linear.latestModel().weights.toArray()
    run.models["means"] = lambda: [center[1] for center in means.latestModel().centers]
    run.write(
        {
            "state": pairs.updateStateByKey(lambda new, old: sum(new) + (old or 0)),
            "inverse": pairs.reduceByKeyAndWindow(add, sub, 4, 1),
            "counts": pairs.map(lambda pair: pair[0]).countByValueAndWindow(3, 1),
            "predicted": linear.predictOnValues(pairs.mapValues(lambda v: [1.0, v / 9])),
        }
    )


def estimator(run):
    from sklearn.linear_model import SGDRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, StandardScaler

    from dstream.ml import StreamingEstimator

    sales = run.table(SALES, "t")
    model = StreamingEstimator(make_pipeline(StandardScaler(), SGDRegressor()), features=["id"], target="v")
    model.trainOn(sales)
    shrink = eval("lambda frame: frame / 30", {"__name__": "__main__"})  # Pickled whole, and so with no file's path.
    scaled = make_pipeline(FunctionTransformer(shrink), SGDRegressor())
    other = StreamingEstimator(scaled, features=["v"], target="id")
    other.trainOn(sales)
    run.models["scaler"] = lambda: model.latestModel()[-1].coef_
    run.models["function"] = lambda: other.latestModel()[-1].coef_
    run.view({"predicted": model.predictOn(sales).select("id", "prediction")})


def pickles(run):
    """State that names classes by their modules. Each step has a window of its own length."""
    pairs = run.pairs()
    sales = run.table(SALES, "t").withColumn("wait", "to_days(v::int)").toDStream()
    stats = pairs.updateStateByKey(lambda new, old: (old or StatCounter()).mergeStats(StatCounter(new)))
    run.write(
        {
            "groups": pairs.groupByKey().window(3, 1).mapValues(sum),
            "stats": stats.mapValues(lambda counter: counter.variance()),
            "records": sales.window(4, 1).map(lambda row: (row.k, row.id + row.wait.days)),
            "dense": pairs.mapValues(lambda v: Vectors.dense([v, 1])).window(5, 1).mapValues(lambda v: v.dot(v)),
            "sparse": pairs.mapValues(lambda v: Vectors.sparse(9, [v], [2])).window(6, 1).mapValues(_place),
            "points": pairs.mapValues(lambda v: LabeledPoint(v, [v])).window(7, 1).mapValues(lambda p: p.label),
            "own": pairs.mapValues(lambda v: Basket([v, v])).window(8, 1).mapValues(lambda own: sum(own.items)),
        }
    )


def _place(vector):
    return vector.toArray().argmax()


QUERIES = {"sql-upserts": UPSERTED, "sql-joins": JOINS, "sql-others": OTHERS}
JOBS = {
    "methods": methods,
    "sql-upserts": lambda run: run.upsert(_queries(run, UPSERTED)),
    "sql-joins": lambda run: _queries(run, JOINS),
    "sql-others": lambda run: _queries(run, OTHERS),
    **{job.__name__: job for job in (lambdas, dstreams, estimator, pickles)},
}


@contextlib.contextmanager
def running(job, first_batch, **settings):
    with context(ROOT / "ckpt", now_ms=START_MS + 1000 * first_batch, **settings) as ssc:
        JOBS[job](run := Run(ssc))
        ssc.queueStream([[0]] * BATCHES).named("crash").foreachRDD(lambda rdd: 1 / (not run.fails))
        yield run
