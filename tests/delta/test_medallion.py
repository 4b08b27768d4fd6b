"""The example's three jobs, as processes that are killed at random, against one-shot SQL.

DSTREAM_TEST_KILLS sets the number of kills.
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from deltalake.exceptions import CommitFailedError

from dstream.expr.database import query
from tests.cli.support import EXAMPLES, dstream
from tests.delta.tables import Table
from tests.stores.places import bag

JOBS = ("bronze", "silver", "gold")
LINES = """
    SELECT *, time::date AS day FROM read_json('{}/*.json', columns = {{
        id: 'bigint', time: 'timestamptz', shop: 'varchar', amount: 'decimal(12, 2)', status: 'varchar'}})
"""
ORDERS = """
    SELECT * REPLACE (lower(trim(shop)) AS shop) FROM t WHERE id IS NOT NULL AND amount >= 0
    QUALIFY row_number() OVER (PARTITION BY id ORDER BY time DESC) = 1
"""
REVENUE = "SELECT day, shop, count(*), sum(amount) FROM t WHERE status = 'paid' GROUP BY ALL"


def arguments(job):
    return ["run", EXAMPLES / "medallion.py", "--checkpoint", f"ckpt/{job}", "--", job, ".", "--interval", "100ms"]


def add_orders(folder, rng, number):
    """No two lines have the same time, and times are in no order. A file of only new orders adds a file to silver."""
    lines = [
        {
            "id": rng.choice([None, *range(60)]) if number % 3 == 0 else 100 * number + at,
            "time": (datetime(2025, 1, 1, tzinfo=UTC) + timedelta(rng.randrange(2), number, at)).isoformat(),
            "shop": rng.choice(["North", " north", "South", None]),
            "amount": rng.randrange(-100, 2000) / 100,
            "status": rng.choice(["paid", "paid", "refunded"]),
        }
        for at in range(10)
    ]
    (folder / "draft").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    (folder / "draft").rename(folder / f"orders/{number}.json")


@pytest.mark.slow
def test_three_jobs_equal_one_shot_sql_through_kills_and_compactions(tmp_path):
    rng, kills = random.Random(3), int(os.getenv("DSTREAM_TEST_KILLS", "6"))
    tables, running = {job: Table(tmp_path / job, tmp_path) for job in JOBS}, {}
    (tmp_path / "orders").mkdir()
    fed, compacted = 0, Counter()

    def start(job):
        with (tmp_path / f"{job}.log").open("a") as log:
            running[job] = subprocess.Popen(
                [sys.executable, "-m", "dstream", *arguments(job)], cwd=tmp_path, stderr=log
            )

    def batches(job):
        return sum(b'"txn"' in path.read_bytes() for path in tables[job].path.glob("_delta_log/*.json"))

    def feed_until(job, count):
        nonlocal fed
        deadline = time.monotonic() + 180
        while batches(job) < count:
            for name, process in running.items():
                assert process.poll() is None, (tmp_path / f"{name}.log").read_text()
            assert time.monotonic() < deadline
            add_orders(tmp_path, rng, fed := fed + 1)
            if batches(name := rng.choice(JOBS)):
                with contextlib.suppress(CommitFailedError):
                    compacted[name] += tables[name].delta.optimize.compact()["numFilesRemoved"]
            time.sleep(rng.uniform(0.05, 0.3))

    try:
        for job in JOBS:
            start(job)
            feed_until(job, 1)
        for kill in range(kills):
            feed_until(job := JOBS[kill % 3], batches(job) + 2)
            add_orders(tmp_path, rng, fed := fed + 1)
            time.sleep(rng.uniform(0, 0.3))
            running[job].kill()
            assert running[job].wait() == -9
            start(job)
        while not (compacted["bronze"] and compacted["silver"]):
            assert fed < 2000 + 100 * kills
            feed_until("silver", batches("silver") + 1)
    finally:
        for process in running.values():
            process.kill(), process.wait()
    for job in JOBS:
        dstream(tmp_path, "run", "--until-idle", *arguments(job)[1:])
    lines = query(LINES.format(tmp_path / "orders"))
    orders = query(ORDERS, t=lines)
    for job, expected in zip(JOBS, (lines, orders, query(REVENUE, t=orders)), strict=True):
        assert bag(tables[job].rows()) == bag(expected.to_pylist()), job
