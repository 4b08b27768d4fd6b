"""`upsertBy` against one-shot SQL."""

import random

import pyarrow as pa
import pytest

from dstream import Checkpoint
from dstream.testing import jobOf
from tests import oracle
from tests.errors import raises


def log(seed, count=60):
    rng = random.Random(seed)
    draw = lambda *values: [rng.choice(values) for _ in range(count)]  # noqa: E731
    times = [max(0, at + rng.randint(-8, 0)) * 1_000_000 for at in range(count)]
    columns = {"k": draw("a", "b", "c", None), "j": draw(0.0, -0.0, 1.5), "version": draw(1, 2, 3, None)}
    columns |= {"op": draw("u", "u", "d", None), "tags": draw([], [1], None)}
    return pa.table({"id": range(count), **columns, "t": pa.array(times, pa.timestamp("us"))})


def latest(keys, order):
    ranked = f"SELECT * FROM log QUALIFY row_number() OVER (PARTITION BY {keys} ORDER BY {order}, id DESC) = 1"
    return f"SELECT * FROM ({ranked}) WHERE op IS DISTINCT FROM 'd'"


@pytest.mark.parametrize("seed", oracle.slow_after(1, range(6)))
def test_each_key_has_its_latest_row(tmp_path, seed):
    def build(ssc, log):
        return [
            log.upsertBy("k", "J", deleteWhen="op = 'd'"),
            log.upsertBy("k", orderBy="version", deleteWhen="op = 'd'"),
            log.upsertBy(["j"], orderBy=["version % 2", "T"], deleteWhen="op = 'd'"),
        ]

    result = oracle.run(build, seed, tmp_path, log=log(seed))
    result.check(latest("k, j", "id DESC"), latest("k", "version DESC"), latest("j", "version % 2 DESC, t DESC"))


@pytest.mark.parametrize("seed", oracle.slow_after(1, range(6)))
def test_by_event_time_a_deletion_is_forgotten_and_never_undone(tmp_path, seed):
    def build(ssc, log):
        return log.withWatermark("t", "2s").upsertBy("k", "j", orderBy="t", deleteWhen="op = 'd'").named("latest")

    result = oracle.run(build, seed, tmp_path, batches=20, restarts=0.1, log=log(seed))
    result.check(latest("k, j", "t DESC"))
    assert result.rejected


@pytest.mark.parametrize("order", [None, "t"])
def test_deleted_keys_leave_the_state(tmp_path, order):
    def rows(ids, op, second):
        return pa.table(
            {"id": ids, "op": [op] * len(ids), "t": pa.array([second * 10**6] * len(ids), pa.timestamp("us"))}
        )

    ids = list(range(500))
    with oracle.context(tmp_path) as ssc:
        stream = ssc.tableStream([rows(ids, "u", 1), rows(ids, "d", 2), rows([-1], "u", 9), rows([-1], "u", 10)])
        current = stream.withWatermark("t", "1s").upsertBy("id", orderBy=order, deleteWhen="op = 'd'").named("rows")
        current.join(current, "id", "full").named("join").toMemory()
        ssc.processAllAvailable()
        job = jobOf(ssc)
        kept = {name: len(job.read_state(node)) for node, name in job.driver.names.items() if name in ("rows", "join")}
    assert kept == {"rows": 1, "join": 2}
    assert list(Checkpoint(tmp_path).state("rows")["id"]) == [-1]
    assert list(Checkpoint(tmp_path).state("join")["side"]) == ["left", "right"]


def test_what_cannot_be_right_is_refused(tmp_path):
    with oracle.context(tmp_path) as ssc:
        rows = ssc.tableStream([log(0)])
        for code, keys, options in [
            ("INVALID_ARGUMENT", [], {}),
            ("COLUMN_NOT_FOUND", ["key"], {}),
            ("UNSUPPORTED_TYPE", ["tags"], {}),
            ("UNSUPPORTED_TYPE", ["k"], {"orderBy": "tags"}),
            ("PARSE_ERROR", ["k"], {"orderBy": "t DESC"}),
            ("INVALID_EXPRESSION", ["k"], {"orderBy": "max(t)"}),
            ("TYPE_MISMATCH", ["k"], {"deleteWhen": "op"}),
        ]:
            with raises(code):
                rows.upsertBy(keys, **options)
        rows.upsertBy("k").toMemory()
        ssc.step()
    with oracle.context(tmp_path) as ssc, raises("INCOMPATIBLE_STATE"):
        ssc.tableStream([log(0)]).upsertBy("k", orderBy="t").toMemory()
        ssc.step()
