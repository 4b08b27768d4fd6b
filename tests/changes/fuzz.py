"""Compares generated queries over changing tables with DuckDB: `python -m tests.changes.fuzz FIRST COUNT`.

Each is compared after every batch, across restarts and partition counts. It exits with 1 if any differs or is refused.
"""

import argparse
import contextlib
import logging
import re
import sys
import tempfile

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from tests import oracle
from tests.changes.generating import generate
from tests.changes.harness import STATIC, check, current, logs

_BATCHES, _MOST_ROWS = 4, 2_000
_IN_SQL = {"py_plus(": "add(", "py_upper(": "upper(", "py_twice(": "multiply(2, "}


def as_plain_sql(text):
    """The query with DuckDB's own functions in place of the Python ones."""
    return re.sub(r"py_\w+\(", lambda name: _IN_SQL[name[0]], text)


def case(seed):
    """Queries are drawn until one reads a stream, and DuckDB gives it some rows at the end."""
    tables = {name: current(name, log) for name, log in logs(seed, _BATCHES).items()}
    for attempt in range(100):
        text, ordered = generate(f"{seed}/{attempt}")
        with contextlib.suppress(duckdb.Error):
            rows = len(oracle.sql(as_plain_sql(text), **tables, **STATIC))
            if re.search(r"FROM [abce]\b", text) and (attempt < 50) <= rows <= _MOST_ROWS:
                return text, ordered
    raise RuntimeError(f"DuckDB answers no query of seed {seed}")


def trial(seed):
    """The seed's query. Raises unless it is accepted, and always gives what DuckDB does."""
    text, ordered = case(seed)

    def build(ssc, **tables):
        ssc.registerFunction("py_plus", lambda x, y: None if None in (x, y) else x + y, "bigint")
        ssc.registerFunction("py_upper", lambda text: text and text.upper(), "varchar")
        ssc.registerFunction("py_twice", lambda x: pc.multiply(x.cast(pa.int64()), 2), "bigint", vectorized=True)
        return ssc.sql(text, **tables)

    with tempfile.TemporaryDirectory() as folder:
        try:
            check(build, as_plain_sql(text), seed, folder, batches=_BATCHES, restarts=0.2, ordered=ordered)
        except Exception as error:
            error.add_note(f"seed {seed}: {text}")
            raise
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    arguments, failed = parser.parse_args(), 0
    logging.disable(logging.WARNING)
    for seed in range(arguments.first, arguments.first + arguments.count):
        try:
            trial(seed)
        except Exception as error:
            failed += 1
            print(
                f"{type(error).__name__}: {str(error)[:400]}",
                *getattr(error, "__notes__", [seed]),
                "",
                sep="\n",
                flush=True,
            )
    print(f"{arguments.count - failed:,} equal, {failed:,} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
