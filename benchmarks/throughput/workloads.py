"""The workloads' input, and the one-shot query that each must equal."""

import os
from dataclasses import dataclass

import duckdb


@dataclass(frozen=True)
class Workload:
    """`rows` is SQL for one file's rows, over `i`, the row's number in the whole input."""

    rows: str
    rows_per_file: int
    files_per_batch: int
    batches: int
    format: str
    answer: str


WORKLOADS = {
    # Raising the vocabulary's size to a uniform power makes a word's frequency inverse to its rank.
    "words": Workload(
        "array_to_string(['word' || pow(50000, hash(i, n) / pow(2, 64))::int for n in range(10)], ' ')",
        *(100_000, 4, 10, "text"),
        "SELECT k, count(*) FROM (SELECT unnest(string_split(column0, ' ')) AS k "
        "FROM read_csv($files, header = false, delim = ',')) GROUP BY k",
    ),
    "clicks": Workload(
        "md5('u' || hash(i) % 10000) AS visitor, md5('p' || hash(i, 1) % 10000) AS page, "
        "md5('a' || hash(i, 2) % 1000) AS ad, ['view', 'click', 'buy'][1 + (hash(i, 3) % 3)::int] AS action, "
        "1700000000000 + i // 20 AS ms",
        *(200_000, 4, 10, "json"),
        "SELECT ms // 10000 * 10, campaign, count(*) FROM read_json($files) JOIN ads USING (ad) "
        "WHERE action = 'view' GROUP BY ALL",
    ),
    "small": Workload(
        "(hash(i) % 100)::bigint AS k, 1::bigint AS v",
        *(1000, 1, 60, "parquet"),
        "SELECT k, sum(v) FROM read_parquet($files) GROUP BY k",
    ),
}
ADS = "SELECT md5('a' || i) AS ad, i // 10 AS campaign FROM range(1000) AS t(i)"


def generate(workload, folder):
    """Write the files, dated in order, since that is the order in which Spark takes them."""
    folder.mkdir()
    options = "FORMAT csv, HEADER false" if workload.format == "text" else f"FORMAT {workload.format}"
    for number in range(workload.batches * workload.files_per_batch):
        path, first = folder / f"{number:03}.{workload.format}", number * workload.rows_per_file
        rows = f"SELECT {workload.rows} FROM range({first}, {first + workload.rows_per_file}) AS t(i)"
        duckdb.execute(f"COPY ({rows}) TO ? ({options})", [str(path)]).fetchall()
        os.utime(path, (path.stat().st_mtime - 1000 + number,) * 2)
