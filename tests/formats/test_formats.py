"""A checkpoint of each released format must keep opening, and go on to the answers of one unbroken run."""

import collections
import re
import tarfile
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dstream import Checkpoint
from dstream.checkpoint.records import FORMAT
from dstream.state.cache import CACHE
from tests.formats.job import AGGREGATES, BATCHES, COMMITTED, FILES, QUOTES, ROOT, SALES, clear, running

ALL, TWO = ", ".join(AGGREGATES), ", ".join(AGGREGATES[:2])
NAMES = ", ".join(text.rpartition(" AS ")[2] for text in AGGREGATES)
CURRENT = "(FROM output QUALIFY _batch = max(_batch) OVER (PARTITION BY {})) WHERE NOT _deleted"
EACH_TICK = f"SELECT _batch, k, v FROM output WHERE _batch < {BATCHES}"
TICKS = f"range({BATCHES}) AS ticks(tick), sales WHERE id // 4 <= tick"

ANSWERS = {
    "tumbling": (
        "SELECT window_start, k, n, total FROM output",
        f"SELECT time_bucket(INTERVAL 10 SECOND, t), k, {TWO} FROM sales GROUP BY ALL",
    ),
    "calendar": (
        "SELECT window_start, k, n, total FROM output",
        f"SELECT timestamp '2022-12-31 23:00', k, {TWO} FROM sales GROUP BY ALL",
    ),
    "sliding": (
        "SELECT window_start, k, n, total FROM output",
        f"""SELECT time_bucket(INTERVAL 10 SECOND, t) - to_seconds(back), k, {TWO}
        FROM sales, (VALUES (0), (10)) AS panes(back) GROUP BY ALL""",
    ),
    "session": (
        "SELECT window_start, k, n, total FROM output",
        f"""SELECT min(t), k, {TWO} FROM (
            SELECT *, count_if(begins) OVER (PARTITION BY k ORDER BY id) AS visit
            FROM (SELECT *, id - lag(id, 1, -9) OVER (PARTITION BY k ORDER BY id) >= 3 AS begins FROM sales)
        ) GROUP BY k, visit""",
    ),
    "counted": (
        "SELECT window_start, k, n, total FROM output",
        f"""SELECT (number - 1) // 5 * 5, k, {TWO}
        FROM (SELECT *, row_number() OVER (PARTITION BY k ORDER BY id) AS number FROM sales) GROUP BY ALL""",
    ),
    "kept values": (
        f"SELECT window_start, k, {NAMES} FROM output",
        f"SELECT time_bucket(INTERVAL 30 SECOND, t), k, {ALL} FROM sales GROUP BY ALL",
    ),
    "trailing": (
        f"SELECT k, total FROM {CURRENT.format('k')}",
        "SELECT k, sum(v) FROM sales WHERE id >= 10 GROUP BY k",
    ),
    "best rows": (
        f"SELECT id, rank FROM {CURRENT.format('k, rank')}",
        "SELECT id, row_number() OVER (PARTITION BY k ORDER BY v DESC, id DESC) AS r FROM sales QUALIFY r <= 2",
    ),
    "best totals": (
        f"SELECT k, total FROM {CURRENT.format('rank')}",
        "SELECT k, sum(v) AS total FROM sales GROUP BY k ORDER BY total DESC, k DESC LIMIT 2",
    ),
    "interval": (
        "SELECT id, q FROM output",
        "SELECT id, q FROM sales FULL JOIN quotes ON sales.k = quotes.k AND abs(epoch(u - t)) <= 3",
    ),
    "as of": (
        "SELECT id, q FROM output",
        """SELECT id, max(q) FROM sales LEFT JOIN quotes ON sales.k = quotes.k AND epoch(t - u) BETWEEN 0 AND 5
        GROUP BY id""",
    ),
    "distinct": ("SELECT id FROM output", "SELECT min(id) FROM sales GROUP BY k, v"),
    "spaced": (
        "SELECT k, id FROM output",
        """WITH RECURSIVE kept AS (SELECT k, min(id) AS id FROM sales GROUP BY k UNION ALL
            SELECT k, min(sales.id) FROM kept JOIN sales USING (k) WHERE sales.id > kept.id + 6 GROUP BY k)
        FROM kept""",
    ),
    "process": (
        "SELECT k, clock, seen FROM output",
        """SELECT k, 'event', count(*) FROM sales AS a JOIN sales AS b USING (k) WHERE b.id < a.id + 5 GROUP BY k, a.id
        UNION ALL SELECT k, 'batch', count(*) FROM sales GROUP BY k""",
    ),
    "lookup": ("SELECT id, price FROM output", "SELECT id, 1 FROM sales"),
    "numbers": ("SELECT n FROM output", f"FROM range({3 * BATCHES})"),
    "rate": (f"SELECT value FROM output WHERE _batch < {BATCHES}", f"FROM range({2 * BATCHES})"),
    "by key": (EACH_TICK, f"SELECT tick, k, sum(v) FROM {TICKS} GROUP BY ALL"),
    "with state": (EACH_TICK, f"SELECT tick, k, sum(v) FROM {TICKS} GROUP BY ALL HAVING max(id) // 4 = tick"),
    "window": (EACH_TICK, f"SELECT tick, k, v FROM {TICKS} AND id // 4 > tick - 7"),
    "inverse": (EACH_TICK, f"SELECT tick, k, sum(v) FROM {TICKS} AND id // 4 > tick - 6 GROUP BY ALL"),
}


def bag(rows):
    return collections.Counter(repr([round(v, 6) if isinstance(v, float) else v for v in row]) for row in rows)


@pytest.fixture(params=range(1, FORMAT + 1))
def sample(request):
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as archive:
        yield {member.name: archive.extractfile(member).read() for member in archive}
    clear()
    CACHE.clear()


def test_the_sample_has_every_kind_of_file_and_no_path_of_a_machine(sample):
    kinds = {name.rpartition(".")[2] for name in sample if name.startswith("ckpt/files/")}
    assert kinds >= {"arrow", "json", "lines", "parquet", "pickle", "pickles", "pool"}
    assert f"ckpt/plans/{COMMITTED:010}" in sample and any(name.endswith(".staged") for name in sample)
    assert not [name for name, data in sample.items() if re.search(rb"(?<![\w/])/(home|tmp|root|usr|work)/", data)]


@pytest.mark.slow
def test_the_sample_goes_on_to_the_answers_of_one_unbroken_run(sample):
    FILES.pipe({f"{ROOT}/{name}": data for name, data in sample.items()})
    checkpoint = Checkpoint(f"{ROOT}/ckpt")
    assert checkpoint.batches()["batch"].tolist() == [COMMITTED - 2, COMMITTED - 1]
    for name in checkpoint.steps().query("role == 'state'")["name"]:
        checkpoint.state(name)
    with running(COMMITTED, price=2, partitions=1) as (run, _):
        assert run.seen.value == 4 * COMMITTED
        for batch in range(COMMITTED, BATCHES):
            assert run.step(batch).batch == batch
        run.ssc.processAllAvailable(finish=True)
    database = duckdb.connect()
    for name, batches in {"sales": SALES, "quotes": QUOTES}.items():
        database.register(name, pa.Table.from_pylist([row for rows in batches for row in rows]))
    for name, (got, expected) in ANSWERS.items():
        files = FILES.cat(FILES.glob(f"{ROOT}/out/{name}/*.parquet")).values()
        database.register("output", pa.concat_tables(pq.read_table(pa.BufferReader(data)) for data in files))
        assert bag(database.execute(got).fetchall()) == bag(database.execute(expected).fetchall()), name
    totals = database.execute(f"SELECT k, {ALL} FROM sales GROUP BY k").fetchall()
    assert bag(row.values() for row in run.view.toArrow().to_pylist()) == bag(totals)
    assert run.seen.value == 4 * BATCHES
    lines = b"".join(FILES.cat(name) for name in sorted(FILES.glob(f"{ROOT}/lines/*/part-*")))
    assert lines == b"".join(b"line %d\n" % batch for batch in range(COMMITTED + 1))
    rejected = checkpoint.rejected()[["batch", "reason"]].values.tolist()
    assert rejected == [[batch, reason] for batch in (0, 5) for reason in ("malformed", "no time")]
