"""The second sample: Kafka's offsets, and the receipts and markers of tables and users' sinks."""

import contextlib
import json
import re
import sqlite3
import tarfile
import zlib
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest
from confluent_kafka import TopicCollection
from confluent_kafka.admin import AdminClient
from deltalake import DeltaTable, QueryBuilder

from dstream import Checkpoint
from dstream.state.cache import CACHE
from tests.formats.connected import BATCHES, COMMITTED, ORDERS, ROOT, Journal, OwnReceipts, make_topics, running, send
from tests.kafka.clusters import DEADLINE_S, MockCluster


@pytest.fixture(params=["format-1-connected.tar.xz"])
def sample(request):
    with tarfile.open(Path(__file__).with_name(request.param)) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


@pytest.fixture
def kafka():
    """With the messages that it had when the sample was made."""
    with contextlib.closing(MockCluster()) as kafka:
        make_topics(kafka)
        for batch in range(COMMITTED + 1):
            send(kafka, batch)
        yield kafka
    CACHE.clear()


def unpack(sample, kafka):
    """A mock cluster draws its port and ids afresh, so the records are given this one's. Nothing else changes."""
    admin = AdminClient(kafka.settings)
    topic = admin.describe_topics(TopicCollection(["orders"]))["orders"].result(DEADLINE_S)
    ids = f'"cluster":"{admin.list_topics(timeout=DEADLINE_S).cluster_id}","id":"{topic.topic_id}"'.encode()
    for name, data in sample.items():
        if re.search("/(plans|commits)/", name):
            header, body = data.split(b"\n", 1)
            body = re.sub(rb'"cluster":"[^"]+","id":"[^"]+"', ids, body)
            body = re.sub(rb"127\.0\.0\.1:\d+", kafka.servers.encode(), body)
            data = b"%b%08x\n%b" % (header[:-8], zlib.crc32(body), body)
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def outputs(kafka):
    with contextlib.closing(sqlite3.connect("shop.db")) as shop:
        found = {
            "orders": shop.execute("SELECT id, k, v FROM orders").fetchall(),
            "windows": shop.execute("SELECT substr(window_start, 18, 2) + 0, k, total FROM windows").fetchall(),
            "small": shop.execute("SELECT k, total FROM small").fetchall(),
        }
    for name, columns in {"orders": "id, k, v", "small": "k, total"}.items():
        rows = QueryBuilder().register("t", DeltaTable(name)).execute(f"SELECT {columns} FROM t").read_all()
        found[f"delta {name}"] = [tuple(row.values()) for row in pa.table(rows).to_pylist()]
    for sink in (Journal(), OwnReceipts()):
        found[sink.name] = [(id,) for _, _, ids in sink.lines() for id in ids]
    found["copies"] = [(json.loads(message.value())["id"],) for message in kafka.messages("copies")]
    found["by key"] = duckdb.sql("SELECT id, k FROM 'by-key/k=*/*.csv'").fetchall()
    found["records"] = duckdb.sql("SELECT id FROM 'records/*.json'").fetchall()
    return {name: sorted(rows) for name, rows in found.items()}


def answers(batches):
    """The topic of copies is new, so it lacks what had been published when the sample was made."""
    database = duckdb.connect()
    database.register("orders", pa.Table.from_pylist(ORDERS[: 4 * batches]))
    queries = {
        **dict.fromkeys(["orders", "delta orders"], "SELECT id, k, v FROM orders"),
        **dict.fromkeys(["small", "delta small"], "SELECT k, sum(v) FROM orders GROUP BY k HAVING sum(v) < 20"),
        **dict.fromkeys(["journal", "receipts"], "SELECT id FROM orders"),
        "windows": "SELECT id // 10 * 10, k, sum(v) FROM orders GROUP BY ALL",
        "copies": f"SELECT id FROM orders WHERE id >= {4 * (COMMITTED - 1)}",
        "by key": "SELECT id, k FROM orders, range(2)",
        "records": "SELECT id FROM orders, range(2)",
    }
    return {name: sorted(database.execute(query).fetchall()) for name, query in queries.items()}


def test_the_sample_has_staged_rows_and_a_plan_and_no_path_of_a_machine(sample):
    assert any(name.startswith(f"ckpt/staged/{COMMITTED - 1:010}") for name in sample)
    assert b'"starts":[8,8],"ends":[10,10]' in sample[f"ckpt/plans/{COMMITTED:010}"]
    assert not [name for name, data in sample.items() if re.search(rb"/(home|tmp|root|usr|var|work)/", data)]


@pytest.mark.slow
@pytest.mark.skipif(not ROOT.exists(), reason="needs /proc")
@pytest.mark.parametrize(("checkpoint", "committed"), [("ckpt", COMMITTED), ("savepoint", COMMITTED - 1)])
def test_the_sample_publishes_what_it_owes_and_goes_on(sample, kafka, tmp_path, monkeypatch, checkpoint, committed):
    monkeypatch.chdir(tmp_path)
    unpack(sample, kafka)
    names, before, owed = set(Checkpoint(checkpoint).steps()["name"]), answers(COMMITTED - 1), answers(COMMITTED)
    assert outputs(kafka) == before and len(owed["small"]) < len(before["small"])
    with running(kafka, committed, checkpoint, partitions=1) as run:
        assert outputs(kafka) == answers(committed)
        assert run.lines.value == 4 * committed
        assert run.ssc.step().batch == committed
        assert outputs(kafka) == answers(COMMITTED + 1)
        for batch in range(COMMITTED + 1, BATCHES):
            run.step(batch)
        run.ssc.processAllAvailable(finish=True)
    assert outputs(kafka) == answers(BATCHES)
    assert run.view.toArrow()["id"].to_pylist() == list(range(len(ORDERS))) and run.lines.value == len(ORDERS)
    assert set(Checkpoint(checkpoint).steps()["name"]) == names and Checkpoint(checkpoint).rejected().empty
