"""TPC-H's tables as logs of inserts, updates and deletes, and the same tables in DuckDB."""

import re
import subprocess
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

PYTHON = Path(__file__).parents[2] / ".venv-tpch/bin/python"
KEYS = {
    "region": ["r_regionkey"],
    "nation": ["n_nationkey"],
    "supplier": ["s_suppkey"],
    "customer": ["c_custkey"],
    "part": ["p_partkey"],
    "partsupp": ["ps_partkey", "ps_suppkey"],
    "orders": ["o_orderkey"],
    "lineitem": ["l_orderkey", "l_linenumber"],
}


def generate(scale, folder, python=PYTHON):
    """Fill a folder, unless that has been done."""
    if not (folder / "q22.sql").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([python, Path(__file__).with_name("generate.py"), str(scale), folder], check=True)
    return folder


class Tables:
    """The tables that a query reads. `logs` has each one's batches, in which a row replaces or deletes its key's."""

    def __init__(self, folder, number, seed=0):
        self.query, self._rng = (folder / f"q{number}.sql").read_text(), np.random.default_rng(seed)
        names = [name for name in KEYS if re.search(rf"(?<!AS )\b{name}\b", self.query)]
        self.rows = {name: pq.read_table(folder / f"{name}.parquet").combine_chunks() for name in names}
        self.logs, self.database = {name: [] for name in names}, duckdb.connect()
        self._stands = {name: np.zeros(len(rows), bool) for name, rows in self.rows.items()}
        for name, rows in self.rows.items():
            self.database.from_arrow(rows[:0]).create(name)

    def stream(self, ssc):
        """The query as a stream."""
        changing = {}
        for name, log in self.logs.items():
            rows = ssc.tableStream(log, self.rows[name].schema.append(pa.field("gone", pa.bool_())))
            changing[name] = rows.upsertBy(KEYS[name], deleteWhen="gone")
        return ssc.sql(self.query, **changing)

    def load(self, piece, pieces):
        """Add a batch with one of so many pieces of each table. One row in 100 is left for later inserts."""
        for name, rows in self.rows.items():
            places = np.array_split(np.arange(len(rows)), pieces)[piece]
            places = places[places % 100 != 99]
            self._add(name, places, rows.take(places), np.zeros(len(places), bool))

    def change(self, counts):
        """Add a batch that changes so many rows of each table: a third each by inserts, updates and deletes.

        An update gives a row all values of a random one, except its key.
        """
        for name, rows in self.rows.items():
            inserts, updates, deletes = self._rng.multinomial(counts.get(name, 0), [1 / 3] * 3)
            stands = self._stands[name]
            new = self._rng.permutation(np.flatnonzero(~stands))[:inserts]
            old = self._rng.choice(np.flatnonzero(stands), counts.get(name, 0) - len(new), replace=False)
            places, gone = np.append(new, old), np.arange(len(new) + len(old)) >= len(new) + len(old) - deletes
            donors = places.copy()
            donors[len(new) :][:updates] = self._rng.integers(len(rows), size=updates)
            columns = [rows[column].take(places if column in KEYS[name] else donors) for column in rows.column_names]
            self._add(name, places, pa.table(columns, schema=rows.schema), gone)

    def by_size(self, count):
        """So many changes, shared among the tables by their sizes."""
        sizes = np.array([len(rows) for rows in self.rows.values()])
        return dict(zip(self.rows, self._rng.multinomial(count, sizes / sizes.sum()), strict=True))

    def answer(self, database=None):
        """DuckDB's result over the tables as they stand."""
        return (database or self.database).sql(self.query).query("result", "FROM result").to_arrow_table()

    def logged(self):
        """Another database, in which each table is a view of the latest rows of its log."""
        database = duckdb.connect()
        for name, log in self.logs.items():
            database.from_arrow(pa.concat_tables(log)).create(f"{name}_log")
            latest = f"SELECT max(rowid) FROM {name}_log GROUP BY {', '.join(KEYS[name])}"
            database.execute(f"CREATE VIEW {name} AS FROM {name}_log WHERE rowid IN ({latest}) AND NOT gone")
        return database

    def _add(self, name, places, rows, gone):
        batch, keys = rows.append_column("gone", pa.array(gone)), ", ".join(KEYS[name])
        self.logs[name].append(batch)
        self.database.register("batch", batch)
        if self._stands[name][places].any():
            self.database.execute(f"DELETE FROM {name} WHERE ({keys}) IN (SELECT ({keys}) FROM batch)")
        self.database.execute(f"INSERT INTO {name} SELECT * EXCLUDE (gone) FROM batch WHERE NOT gone")
        self._stands[name][places] = ~gone
