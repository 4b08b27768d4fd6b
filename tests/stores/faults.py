"""A job with an appending and an updating sink, its one-shot answer, and every point of a batch at which to stop it."""

import contextlib
import functools
import itertools
import os
import random
import signal
import threading
from unittest import mock

import pyarrow as pa
from sqlalchemy.engine.default import DefaultDialect

from dstream.connectors.databases import mysql, postgres, sqlite
from dstream.connectors.delta.sink import DeltaSink
from dstream.core.storage import Storage
from dstream.expr.database import query
from tests.stores.places import bag, context


def table(number):
    rng = random.Random(number)
    keys = [rng.choice(["a", "b", "c", "d", None]) for _ in range(6)]
    return pa.table({"id": range(6 * number, 6 * number + 6), "k": pa.array(keys, pa.string())})


def build(folder, place, tables, partitions=1, **options):
    ssc = context(folder, partitions=partitions)
    rows = ssc.tableStream(tables, "id bigint, k varchar")
    place.write(rows, "rows", **options)
    place.write(rows.groupBy("k").agg("count(*) AS n", "sum(id) AS total").where("n % 3 > 0"), "totals", **options)
    return ssc


def check(place, batches):
    rows = pa.concat_tables(map(table, range(batches)))
    totals = query("SELECT k, count(*) AS n, sum(id)::bigint FROM t GROUP BY k HAVING n % 3 > 0", t=rows)
    assert bag(place.read("rows")) == bag(rows.to_pylist())
    assert bag(place.read("totals")) == bag(totals.to_pylist())


@contextlib.contextmanager
def at_point(point, action):
    """Call `action(name)` at one point: around a change to storage, or a Delta commit, or within a transaction."""
    counter, lock = itertools.count(), threading.Lock()

    def reach(name):
        if name.endswith(("PRAGMA", "BEGIN", "CREATE", "ANALYZE", "DROP")):  # They touch no table that others see.
            return
        with lock:
            is_here = next(counter) == point
        if is_here:
            action(name)

    def around(owner, method, name, before=True):
        real = getattr(owner, method)

        @functools.wraps(real)
        def wrapper(*arguments, **options):
            what = name(*arguments) if callable(name) else name
            if before:
                reach(f"before {what}")
            result = real(*arguments, **options)
            reach(f"after {what}")
            return result

        return mock.patch.object(owner, method, wrapper)

    def loading(module):
        real = module.chunks

        def chunks(*arguments):
            for chunk in real(*arguments):
                yield chunk
                reach("in transaction: loading")

        return mock.patch.object(module, "chunks", chunks)

    def statement(dialect, cursor, sql, *rest):
        return f"in transaction: {sql.split()[0]}"

    patches = [
        around(Storage, "create", lambda storage, name, *rest: name.partition("/")[0]),
        around(Storage, "write", "staging", before=False),
        *(around(DefaultDialect, name, statement, False) for name in ("do_execute", "do_execute_no_params")),
        around(DefaultDialect, "do_commit", "the table's commit", before=False),
        *(around(DeltaSink, method, "the table's commit") for method in ("_append", "_merge")),
        *map(loading, (mysql, postgres, sqlite)),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def recover_and_die(folder, place, batches, point):
    """In a process of its own: finish and check the earlier batches, and be killed at `point` of one more."""

    def die(name):
        (folder / "killed").write_text(name)
        os.kill(os.getpid(), signal.SIGKILL)

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # The fork server may be older than the fixture that sets it.
    tables = [table(number) for number in range(batches)]
    with build(folder, place, tables) as ssc:
        ssc.processAllAvailable()
        check(place, batches)
        tables.append(table(batches))
        with at_point(point, die):
            ssc.step()
