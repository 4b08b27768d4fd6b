"""Runs a job over tables that are inserted into, updated and deleted from, and compares it after every batch.

    check(lambda ssc, a, b, **_: a.join(b, "k"), "SELECT ... FROM a JOIN b USING (k)", seed, tmp_path)
    check_sql("SELECT k, count(*) AS n FROM a GROUP BY k", seed, tmp_path)

`a`, `b` and `c` change, by the key `id`. `e` only appends. `dim` and `many` are static, and `many` repeats its key.
"""

import random
import re
import sqlite3
import tempfile
from decimal import Decimal

import pyarrow as pa

from tests import oracle

_KEYS, _SMALL = (["p", "q", "r"], pa.string()), [0, 1, 2, 3]
COLUMNS = {
    "a": {"k": _KEYS, "v": (_SMALL, pa.int64()), "x": ([-0.5, 0.1, 2.25, 1e9], pa.float64())},
    "b": {"k": _KEYS, "w": (_SMALL, pa.int32()), "tags": ([[], [1], [2, None, 2]], pa.list_(pa.int64()))},
    "c": {"v": (_SMALL, pa.int16()), "d": ([Decimal("1.50"), Decimal(2)], pa.decimal128(6, 2))},
    "e": {"k": _KEYS, "n": (_SMALL, pa.int64())},
}
STATIC = {
    "dim": pa.table({"k": ["p", "q", "z", None], "label": ["P", None, "Z", "none"]}),
    "many": pa.table({"k": ["p", "p", "q", "z", None], "m": [1, 2, 2, 3, 0]}),
}


def logs(seed, batches):
    """Each table's batches of rows. A row replaces that of its `id`, or deletes it if it is `gone`."""
    rng, made = random.Random(seed), {}
    for name, columns in COLUMNS.items():
        kinds = [(column, kind) for column, (_, kind) in columns.items()]
        schema, made[name] = pa.schema([("id", pa.int64()), *kinds, ("gone", pa.bool_())]), []
        for batch in range(batches):
            deletes = 0 if name == "e" else rng.choice([0.1, 0.3, 0.9] if batch else [0.1])
            rows = [
                {
                    "id": rng.randrange(6),
                    "gone": rng.random() < deletes,
                    **{column: rng.choice([*values, *values, None]) for column, (values, _) in columns.items()},
                }
                for _ in range(rng.choice([0, 1, 3] if name == "e" else [0, 1, 3, 8]))
            ]
            made[name].append(pa.Table.from_pylist(rows, schema))
    return made


def current(name, log):
    """A table as it stands after these batches."""
    rows = pa.concat_tables(log)
    if name != "e":
        latest = {row["id"]: row for row in rows.to_pylist()}
        rows = pa.Table.from_pylist([row for row in latest.values() if not row["gone"]], rows.schema)
    return rows.drop_columns(["gone"])


def streams(ssc, made):
    """The tables as streams."""
    found = {name: ssc.tableStream(log).named(f"log {name}") for name, log in made.items()}
    changing = {name: rows if name == "e" else rows.upsertBy("id", deleteWhen="gone") for name, rows in found.items()}
    return {name: rows.select("* EXCLUDE (gone)") for name, rows in changing.items()}


def check(build, query, seed, folder, *, batches=5, restarts=0.3, master="local[2]", table=False, ordered=False):
    """Assert that `build(ssc, **tables)` equals one-shot `query` after each batch, across restarts.

    With `table`, an updating result also goes to SQLite from the first restart on, which needs a backfill.
    """
    rng, checkpoint, made, done = random.Random(seed), tempfile.mkdtemp(dir=folder), logs(seed, batches), 0
    while done < batches:
        partitions, writes = rng.choice([None, 1, 2, 3]), table and done > 0
        with oracle.context(checkpoint, master=master, partitions=partitions, now_ms=oracle.NOW_MS + done) as ssc:
            stream = build(ssc, **streams(ssc, made), **STATIC)
            view = stream.toMemory()
            if writes:
                stream.toDatabase(f"{checkpoint}.db", "result")
            while done < batches:
                ssc.step()
                done += 1
                wanted = oracle.sql(query, **{name: current(name, log[:done]) for name, log in made.items()}, **STATIC)
                oracle.assert_same(view.toArrow(), wanted)
                assert not ordered or view.toArrow().to_pylist() == wanted.to_pylist()
                if writes:
                    _check_table(f"{checkpoint}.db", wanted)
                if rng.random() < restarts or (table and done == 2):
                    break


def check_sql(query, seed, folder, **options):
    """The same for `ssc.sql`."""
    words = set(re.findall(r"\w+", query))

    def build(ssc, **tables):
        return ssc.sql(query, **{name: rows for name, rows in tables.items() if name in words})

    check(build, query, seed, folder, **options)


def _check_table(path, wanted):
    db = sqlite3.connect(path)
    try:
        rows = db.execute(f"SELECT {', '.join(wanted.column_names)} FROM result").fetchall()
    finally:
        db.close()
    assert sorted(rows, key=repr) == sorted((tuple(row.values()) for row in wanted.to_pylist()), key=repr)
