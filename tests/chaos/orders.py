"""The job's input, with repeated and malformed lines, and the one-shot SQL that its output must equal."""

import json
import random
from datetime import datetime, timedelta

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from dstream import Checkpoint

_START, _FILE_SECONDS, _ROWS = datetime(2024, 1, 1), 10, 200

_ANSWERS = {
    "orders": ("SELECT id, shop, customer, price, t FROM output", "FROM orders"),
    "minutes": (
        "SELECT window_start, shop, takings, customers FROM output",
        "SELECT date_trunc('minute', t), shop, sum(price), count(DISTINCT customer) FROM orders GROUP BY ALL",
    ),
    # Which batch took which file is up to the job, so this takes the last change, and counts any that came twice.
    "spent": (
        "SELECT customer, arg_max(spent, _batch), count(*) - count(DISTINCT _batch) FROM output GROUP BY ALL",
        "SELECT customer, sum(price), 0 FROM orders GROUP BY ALL",
    ),
}


class Orders:
    def __init__(self, storage, seed):
        self.storage, self.rng = storage, random.Random(seed)
        self.rows, self.files, self.malformed = [], 0, 0

    def add_file(self):
        rng, begins = self.rng, _START + timedelta(seconds=self.files * _FILE_SECONDS)
        rows = [
            {
                "id": self.files * _ROWS + n,
                "shop": rng.randrange(8),
                "customer": rng.randrange(1500),
                "price": rng.randrange(1, 500),
                "t": begins + timedelta(seconds=rng.uniform(-5, _FILE_SECONDS)),
            }
            for n in range(_ROWS)
        ]
        rows += rng.sample((self.rows[-_ROWS:] + rows)[-2 * _ROWS + 50 :], 5)
        bad = ['{"id": 1, "price":'] * rng.randrange(2)
        text = "".join(f"{line}\n" for line in [*bad, *(json.dumps(row, default=str) for row in rows)])
        self.storage.write(f"in/{self.files:06}.json", text.encode())
        self.rows += rows
        self.files, self.malformed = self.files + 1, self.malformed + len(bad)

    def check(self, options):
        """Returns the number of rows in each output, once all have been found right."""
        database, counts = duckdb.connect(), {}
        database.register("given", pa.Table.from_pylist(self.rows))
        database.execute("CREATE TABLE orders AS SELECT DISTINCT * FROM given")
        for name, (got, expected) in _ANSWERS.items():
            paths = self.storage.fs.glob(self.storage.path(f"{name}/*.parquet"))
            files = self.storage.fs.cat(paths).values()
            output = pa.concat_tables(pq.read_table(pa.BufferReader(data)) for data in files)
            database.register("output", output)
            for fault, (these, those) in {"extra": (got, expected), "missing": (expected, got)}.items():
                rows = database.execute(f"({these}) EXCEPT ALL ({those})").fetchall()
                assert not rows, f"{name} has {len(rows)} {fault} rows, such as {rows[:3]}"
            counts[name] = output.num_rows
        rejected = Checkpoint(f"{self.storage.url}/checkpoint", options).rejected()["reason"].tolist()
        assert rejected == ["malformed"] * self.malformed, f"{len(rejected)} rows were rejected, not {self.malformed}"
        return {**counts, "rejected": len(rejected)}
