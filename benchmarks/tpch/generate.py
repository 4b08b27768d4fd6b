"""Writes TPC-H's tables and queries to a folder. The Python of `.venv-tpch` runs it, as that has the generator."""

import sys
from importlib.resources import files
from pathlib import Path

import duckdb

scale, folder = float(sys.argv[1]), Path(sys.argv[2])
[extension] = Path(str(files("duckdb_extension_tpch"))).rglob("tpch.duckdb_extension")
with duckdb.connect() as database:
    database.load_extension(str(extension))
    database.execute("CALL dbgen(sf = ?)", [scale])
    for (table,) in database.execute("SHOW TABLES").fetchall():
        database.table(table).write_parquet(str(folder / f"{table}.parquet"))
    for number, text in database.execute("FROM tpch_queries()").fetchall():
        (folder / f"q{number}.sql").write_text(text)
