"""PostgreSQL's tables through Debezium itself, compared with what PostgreSQL holds.

DSTREAM_DEBEZIUM_KILLS sets how often Kafka Connect is killed. The job is killed three times as often.
"""

import contextlib
import json
import os
import random
import runpy
import time
from decimal import Decimal

import psycopg
import pytest
from confluent_kafka.admin import AdminClient

from tests.cli.support import EXAMPLES, launch
from tests.conftest import free_port, require_program
from tests.debezium.connect import WITHOUT_SCHEMAS, Connect
from tests.errors import raises
from tests.kafka.clusters import eventually
from tests.kafka.conftest import apache  # noqa: F401
from tests.kafka.jobs import job
from tests.stores import server

pytestmark = pytest.mark.slow

WITHIN_S = 180


@pytest.fixture(scope="module")
def postgres():
    initdb = require_program("initdb", *server.FOLDERS)
    with server.running(initdb, free_port(), "wal_level=logical", "fsync=off", "jit=off") as running:
        yield running


@pytest.fixture
def sql(postgres):
    with postgres.connect() as connection:
        yield connection.execute


@pytest.fixture
def kafka(apache):  # noqa: F811
    return apache


def await_that(condition):
    return eventually(lambda: condition() or time.sleep(0.2), WITHIN_S)


def await_topics(kafka, connect, *topics):
    admin = AdminClient(kafka.settings)
    await_that(lambda: connect.check() or set(topics) <= admin.list_topics(timeout=WITHIN_S).topics.keys())
    kafka.made |= dict.fromkeys(topics, 3)
    await_that(lambda: all(map(kafka.messages, topics)))


def change(sql, rng, count):
    """Transactions of inserts, updates, deletes and changes of key. Those that repeat a key are rolled back."""
    for _ in range(count):
        statements = []
        for _ in range(rng.randint(1, 3)):
            customer, order, city = rng.randrange(30), rng.randrange(200), f"'city {rng.randrange(6)}'"
            total, status = Decimal(rng.randint(-(10**6), 10**7)) / 100, rng.choice(["'paid'"] * 3 + ["'cancelled'"])
            choices = [
                *[f"INSERT INTO customers VALUES ({customer}, {city})"] * 2,
                f"UPDATE customers SET city = {rng.choice([city, city, 'NULL'])} WHERE id = {customer}",
                f"UPDATE customers SET id = {rng.randrange(30)} WHERE id = {customer}",
                f"DELETE FROM customers WHERE id = {customer}",
                *[f"INSERT INTO orders VALUES ({order}, {customer}, {total}, {status})"] * 6,
                f"UPDATE orders SET total = {total}, status = {status} WHERE id = {order}",
                f"UPDATE orders SET total = total + 1 WHERE customer = {customer}",
                f"UPDATE orders SET customer = {customer}, id = {rng.randrange(200)} WHERE id = {order}",
                f"DELETE FROM orders WHERE id = {order}",
            ]
            statements.append(rng.choice(choices))
        with contextlib.suppress(psycopg.errors.UniqueViolation):
            sql("; ".join(statements))


def test_the_example_ends_equal_to_its_query_through_kills(kafka, postgres, sql, tmp_path):
    rng, script, jobs = random.Random(0), EXAMPLES / "city_revenue.py", []
    query, topics = runpy.run_path(script)["QUERY"], ["shop.public.customers", "shop.public.orders"]
    sql("CREATE TABLE customers (id int PRIMARY KEY, city text)")
    sql("CREATE TABLE orders (id bigint PRIMARY KEY, customer int, total numeric(12, 2), status text)")
    change(sql, rng, 200)

    def restart_job():
        for process in jobs[-1:]:
            assert process.poll() is None, process.communicate()[1]
            process.kill()
            process.communicate()
        jobs.append(launch(tmp_path, "run", script, "--checkpoint", "ckpt", "--", kafka.servers, postgres.url))

    def is_equal():
        assert jobs[-1].poll() is None, jobs[-1].communicate()[1]
        with contextlib.suppress(psycopg.errors.UndefinedTable):
            return set(sql("SELECT city, orders, revenue FROM city_revenue")) == set(sql(query))

    def has_saved_offsets():
        """Killed before that, Debezium would take another snapshot, and miss the deletes in between."""
        change(sql, rng, 1)
        return sql(
            "SELECT confirmed_flush_lsn > %s FROM pg_replication_slots WHERE slot_name = 'shop'", mark
        ).fetchone()[0]

    settings = {"table.include.list": "public.customers,public.orders"}
    with Connect(tmp_path, kafka, postgres, {"shop": settings}, flush_ms=8000) as connect:
        try:
            await_topics(kafka, connect, *topics)
            restart_job()
            mark = sql("SELECT pg_current_wal_lsn()").fetchone()
            await_that(has_saved_offsets)
            for _ in range(int(os.environ.get("DSTREAM_DEBEZIUM_KILLS", 2))):
                for turn in range(3):
                    await_that(is_equal)
                    for _ in range(rng.randint(5, 25)):
                        change(sql, rng, 10)
                        time.sleep(0.05)
                    restart_job()
                    if turn == 1:
                        connect.kill()
                        change(sql, rng, 50)
                        connect.start()
            await_that(is_equal)
        finally:
            for process in jobs[-1:]:
                process.kill()
                process.communicate()

    events = [(m.key(), json.loads(m.value())["payload"]) for m in kafka.messages(topics[1]) if m.value()]
    assert {event["op"] for _, event in events} == set("rcud") and len(list(sql(query))) > 3
    assert len({(key, event["op"], event["source"]["lsn"]) for key, event in events}) < len(events), "nothing repeated"


COLUMNS = {
    "small": ("smallint", "-2"),
    "fraction": ("real", "1.5"),
    "day": ("date", "'1969-02-28'"),
    "clock": ("time", "'10:00:00.123456'"),
    "seconds": ("timestamp(0)", "'2024-01-01 10:00:01'"),
    "millis": ("timestamp(3)", "'1901-01-01 10:00:00.123'"),
    "micros": ("timestamp", "'2024-01-01 10:00:00.123456'"),
    "zoned": ("timestamptz", "'2024-01-01 10:00:00.123456+02'"),
    "price": ("numeric(10, 2)", "-12.34"),
    "ratio": ("numeric", "1.125"),
    "token": ("uuid", "gen_random_uuid()"),
    "doc": ("jsonb", "to_jsonb(repeat('x', 9000))"),
    "note": ("text", "repeat('é', 9000)"),
    "data": ("bytea", "repeat('x', 9000)::bytea"),
    "ints": ("int[]", "array_fill(1, '{3000}') || NULL::int"),
    "texts": ("text[]", "array_fill('a b'::text, '{3000}')"),
    "days": ("date[]", "array_fill('2024-01-01'::date, '{3000}')"),
    "tokens": ("uuid[]", "array_fill(gen_random_uuid(), '{900}')"),
    "prices": ("numeric(5, 1)[]", "'{1.5, -0.1}'"),
}
LARGE = ["doc", "note", "data", "ints", "texts", "days", "tokens"]


def test_each_type_in_each_of_the_connector_s_modes(kafka, postgres, sql, tmp_path):
    columns = ", ".join(["id int", *(f"{name} {kind}" for name, (kind, _) in COLUMNS.items())])
    sql(f"CREATE TABLE typed ({columns}, PRIMARY KEY (id))")
    sql("ALTER TABLE typed " + ", ".join(f"ALTER {name} SET STORAGE EXTERNAL" for name in LARGE))
    sql(f"INSERT INTO typed VALUES (1, {', '.join(value for _, value in COLUMNS.values())})")
    table, declared = {"table.include.list": "public.typed"}, columns.replace("jsonb", "json")
    connectors = {
        "wrapped": {**table, "skipped.operations": "none"},
        "bare": {**table, **WITHOUT_SCHEMAS},
        "texts": {**table, **WITHOUT_SCHEMAS, "decimal.handling.mode": "string", "time.precision.mode": "isostring"},
        "doubles": {**table, **WITHOUT_SCHEMAS, "decimal.handling.mode": "double"},
    }

    def read(prefix):
        with job(tmp_path / prefix) as ssc:
            schema = None if prefix == "wrapped" else declared
            view = ssc.kafkaStream(kafka.servers, f"{prefix}.public.typed", "debezium-json", schema).toMemory()
            ssc.processAllAvailable()
            return sorted(tuple(row.values()) for row in view.toArrow().to_pylist())

    def await_messages(prefix, count):
        return await_that(lambda: len(found := kafka.messages(f"{prefix}.public.typed")) >= count and found)

    with Connect(tmp_path, kafka, postgres, connectors) as connect:
        await_topics(kafka, connect, *(f"{prefix}.public.typed" for prefix in connectors))
        sql("INSERT INTO typed (id) VALUES (2), (3); UPDATE typed SET small = 7; DELETE FROM typed WHERE id = 3")
        texts = {"token": "token::text", "doc": "doc::text", "tokens": "tokens::text[]"}
        expected = list(
            sql(f"SELECT id, {', '.join(texts.get(name, name) for name in COLUMNS)} FROM typed ORDER BY id")
        )
        for prefix in connectors:
            assert any(b"__debezium_unavailable_value" in (m.value() or b"") for m in await_messages(prefix, 8))
            # In this mode, Debezium itself sends null for a large array of dates that has not changed.
            lost = 1 + list(COLUMNS).index("days") if prefix == "texts" else None
            assert read(prefix) == [tuple(None if at == lost else v for at, v in enumerate(row)) for row in expected]
        sql("TRUNCATE typed")
        await_messages("wrapped", 9)
        with raises("UNSUPPORTED_CHANGE", "truncated"):
            read("wrapped")
