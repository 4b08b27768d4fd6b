"""Debezium's change events, made up in the shapes that its PostgreSQL connector gives them."""

import base64
import datetime as dt
import itertools
import json
import random
import shutil
import struct
from decimal import Decimal

import pyarrow as pa
import pytest

from dstream.testing import setRunOptions
from tests.errors import raises
from tests.kafka.jobs import NOW_MS, job

SLOW = pytest.mark.slow
FORMS = ["with schemas", *(pytest.param(form, marks=SLOW) for form in ("without schemas", "avro"))]
UNAVAILABLE = "__debezium_unavailable_value"
TIME, DECIMAL = "io.debezium.time.", "org.apache.kafka.connect.data.Decimal"


def of(kind, name=None, **more):
    """A Connect schema."""
    return {"type": kind, "optional": True, **({"name": name} if name else {}), **more}


def fields(name, **kinds):
    return of("struct", name, fields=[{**kind, "field": field} for field, kind in kinds.items()])


def as_avro(schema, names):
    """As a converter translates a Connect schema."""
    kind = {"int16": "int", "int32": "int", "int64": "long"}.get(schema["type"], schema["type"])
    found = {"type": kind, "connect.name": schema.get("name"), "connect.parameters": schema.get("parameters", {})}
    if kind == "array":
        found["items"] = ["null", as_avro(schema["items"], names)]
    if kind == "struct":
        inner = [{"name": f["field"], "type": ["null", as_avro(f, names)], "default": None} for f in schema["fields"]]
        found |= {"type": "record", "name": f"R{next(names)}", "fields": inner}
    return found


class Table:
    """The topic of a captured table whose key is `id`."""

    def __init__(self, topic, registry, form, declared, **columns):
        self.topic, self._registry, self._form, self._declared = topic, registry, form, declared
        self.columns, self.key, self._lsns = {"id": of("int32"), **columns}, ["id"], itertools.count(100)

    def event(self, op, row, **source):
        """A key and a value. The row before is that of REPLICA IDENTITY DEFAULT."""
        lsn, kind, key = next(self._lsns), fields("Value", **self.columns), {name: row.get(name) for name in self.key}
        place = fields("Source", connector=of("string"), ts_ms=of("int64"), txId=of("int64"), lsn=of("int64"))
        value = {
            "before": key if op == "d" else None,
            "after": None if op in "dt" else row,
            "source": {"connector": "postgresql", "ts_ms": lsn, "txId": lsn, "lsn": lsn, **source},
            "op": op,
        }
        key_schema = fields("Key", **{name: self.columns[name] for name in self.key})
        envelope = fields("Envelope", before=kind, after=kind, source=place, op=of("string"))
        return self._write(key_schema, key, "key") if key and row else None, self._write(envelope, value, "value")

    def deletion(self, id):
        key, value = self.event("d", {"id": id})
        return [(key, value), (key, None)]

    def send(self, *events):
        self.topic.send([value for _, value in events], [key for key, _ in events])

    def arguments(self, schema=None):
        if self._form == "avro":
            return {"format": "debezium-avro", "schema": schema, "schemaRegistry": self._registry.url}
        return {"format": "debezium-json", "schema": schema or (self._declared if "without" in self._form else None)}

    def rows(self, schema=None, **more):
        return self.topic.table(**self.arguments(schema), **more)

    def _write(self, schema, value, part):
        if self._form == "avro":
            return self._registry.avro(self.topic.name, as_avro(schema, itertools.count()), [value], part)[0]
        whole = value if "without" in self._form else {"schema": schema, "payload": value}
        return json.dumps(whole, default=lambda data: base64.b64encode(data).decode(), separators=(",", ":"))


@pytest.fixture
def capture(topic, registry):
    return lambda form, declared="id int, v varchar", **columns: Table(
        topic, registry, form, declared, **(columns or {"v": of("string")})
    )


@pytest.mark.parametrize("form", FORMS)
def test_snapshots_changes_deletes_and_changed_keys(capture, form):
    table = capture(form)
    table.send(*(table.event("r", {"id": id, "v": "old"}) for id in range(4)))
    assert table.rows() == [(id, "old") for id in range(4)]
    table.send(table.event("u", {"id": 0, "v": None}), table.event("c", {"id": 4, "v": "new"}))
    table.send(*table.deletion(1), table.event("c", {"id": 5, "v": "old"}))
    table.send(table.deletion(2)[0], table.deletion(3)[1], (None, "junk"))  # Compaction may leave only the tombstone.
    assert table.rows() == [(0, None), (4, "new"), (5, "old")]
    assert len(table.topic.rejected()) == 1


@pytest.mark.parametrize("form", FORMS)
def test_each_encoding(capture, form):
    moment, micros = dt.datetime(2024, 1, 1, 10, 0, 0, 123456), 1704103200123456
    cents = of("bytes", DECIMAL, parameters={"scale": "2", "connect.decimal.precision": "10"})
    scaled = fields("io.debezium.data.VariableScaleDecimal", scale=of("int32"), value=of("bytes"))
    cases = {
        "day date": (of("int32", f"{TIME}Date"), 19782, dt.date(2024, 2, 29)),
        "never date": (of("int32", f"{TIME}Date"), 2146033979, dt.date.max),
        "clock time": (of("int64", f"{TIME}MicroTime"), 36000123456, moment.time()),
        "ms timestamp(3)": (of("int64", f"{TIME}Timestamp"), micros // 1000, moment.replace(microsecond=123000)),
        "s timestamp(0)": (of("int64", f"{TIME}Timestamp"), 1704103200000, moment.replace(microsecond=0)),
        "us timestamp": (of("int64", f"{TIME}MicroTimestamp"), micros, moment),
        "always timestamp": (of("int64", f"{TIME}MicroTimestamp"), -(2**63), dt.datetime.min),
        "ns timestamp_ns": (of("int64", f"{TIME}NanoTimestamp"), micros * 1000, moment),
        "zoned timestamptz": (
            of("string", f"{TIME}ZonedTimestamp"),
            f"{moment:%FT%T.%f}Z",
            moment.replace(tzinfo=dt.UTC),
        ),
        "iso date": (of("string", f"{TIME}IsoDate"), "2024-02-29Z", dt.date(2024, 2, 29)),
        "wait interval": (of("int64", f"{TIME}MicroDuration"), 3, pa.MonthDayNano([0, 0, 3000])),
        "price decimal(10, 2)": (cents, struct.pack(">h", -1234), Decimal("-12.34")),
        "ratio decimal(10, 3)": (scaled, {"scale": 1, "value": b"\x0f"}, Decimal("1.5")),
        "real float": (of("float"), 1.5, 1.5),
        "doc json": (of("string", "io.debezium.data.Json"), '{"a": 1}', '{"a": 1}'),
        "token uuid": (of("string", "io.debezium.data.Uuid"), *["3997a0ff-74fd-4b25-ac8a-e181ee5076e9"] * 2),
        "data blob": (of("bytes"), b"\xff", b"\xff"),
        "prices decimal(10, 2)[]": (of("array", items=cents), [b"\x0f", None], [Decimal("0.15"), None]),
        "days date[]": (of("array", items=of("int32", f"{TIME}Date")), [0], [dt.date(1970, 1, 1)]),
    }
    names, (kinds, written, expected) = [case.split()[0] for case in cases], zip(*cases.values(), strict=True)
    table = capture(form, ", ".join(["id int", *cases]), **dict(zip(names, kinds, strict=True)))
    table.send(table.event("r", {"id": 1, **dict(zip(names, written, strict=True))}), table.event("r", {"id": 2}))
    assert table.rows() == [(1, *expected), (2, *[None] * len(cases))]


@SLOW
def test_without_schemas_a_value_that_could_mean_two_things_is_not_guessed(capture):
    table = capture("without schemas", "id int, n decimal(12, 2), at timestamp", n=of("string"), at=of("int64"))
    table.send(table.event("c", {"id": 1, "n": "1234", "at": 86_400_000}))
    with raises("MALFORMED_RECORD", "decimalHandlingMode="):
        table.rows()
    with raises("MALFORMED_RECORD", "epoch_ms"):
        table.rows(decimalHandlingMode="string")
    table.send(table.event("c", {"id": 2, "n": "-0.50"}), table.event("c", {"id": 3, "n": 1.25}))
    expected = [(1, 1234, dt.datetime(1970, 1, 2)), (2, Decimal("-0.5"), None), (3, Decimal("1.25"), None)]
    assert table.rows(timestampFormat="epoch_ms") == expected


@SLOW
@pytest.mark.parametrize("form", FORMS)
def test_large_values_that_an_update_leaves_out_are_kept(capture, form):
    kinds = {"n": of("int32"), "v": of("string"), "b": of("bytes"), "ints": of("array", items=of("int32"))}
    kinds["texts"] = of("array", items=of("string"))
    table = capture(form, "id int, n int, v varchar, b blob, ints int[], texts varchar[]", **kinds)
    large = {"v": "x", "b": b"y", "ints": [1], "texts": ["z"]}
    left_out = {"v": UNAVAILABLE, "b": UNAVAILABLE.encode(), "ints": list(UNAVAILABLE.encode()), "texts": [UNAVAILABLE]}
    table.send(table.event("c", {"id": 1, **large}), table.event("u", {"id": 1, "n": 1, **left_out}))
    assert table.rows() == [(1, 1, *large.values())]
    table.send(table.event("u", {"id": 1, **left_out, "v": None}), table.event("u", {"id": 1, "n": 2, **left_out}))
    assert table.rows() == [(1, 2, None, b"y", [1], ["z"])]

    table.send(*table.deletion(1), table.event("c", {"id": 2, "n": 2, **large, "b": left_out["b"]}))
    with raises("MALFORMED_RECORD", "column b.*'id': 2"):
        table.rows()
    shutil.copytree(checkpoint := table.topic.checkpoint, copy := checkpoint.with_suffix(".copy"))
    assert table.rows(onBadRecord="reject") == [(2, 2, "x", None, [1], ["z"])]
    assert "column b" in table.topic.rejected()[0][0]
    table.topic.checkpoint = copy
    assert table.rows("id int, n int, v varchar") == [(2, 2, "x")]


@pytest.mark.parametrize("seed", range(5))
@SLOW
def test_repeats_after_a_restart_never_bring_back_old_values(capture, seed):
    rng, table, current, log = random.Random(seed), capture("without schemas"), {}, []
    with job(table.topic.checkpoint) as ssc:
        view = table.topic.stream(ssc, **table.arguments(), key="id").toMemory()
        for turn in range(12):
            start = len(log)
            for id in rng.choices(range(4), k=4):
                if id in current and rng.random() < 0.4:
                    log.append(table.deletion(id))
                    del current[id]
                else:
                    value = UNAVAILABLE if id in current and rng.random() < 0.5 else f"v{len(log)}"
                    log.append([table.event("u" if id in current else "c", {"id": id, "v": value})])
                    current[id] = current[id] if value == UNAVAILABLE else value
            first = rng.randrange(len(log))
            cut = rng.randint(first, len(log))
            for part in [log[start:], *([log[first:cut], log[cut:]] if turn % 2 else [])]:
                table.send(*itertools.chain(*part))
                ssc.processAllAvailable()
                assert {row["id"]: row["v"] for row in view.toArrow().to_pylist()} == current, turn


@SLOW
@pytest.mark.parametrize("form", FORMS)
def test_a_key_of_several_columns_and_metadata(capture, form):
    table = capture(form, "id int, day date, v varchar", day=of("int32", f"{TIME}Date"), v=of("string"))
    table.key = ["day", "id"]
    table.send(*(table.event("c", {"id": 1, "day": day, "v": "a"}) for day in range(3)))
    table.send((table.event("d", {"id": 1, "day": 0})[0], None), table.event("u", {"id": 1, "day": 1, "v": "b"}))
    rows = table.rows(metadata=["offset", "key"])
    assert [row[:4] for row in rows] == [(1, dt.date(1970, 1, 2), "b", 4), (1, dt.date(1970, 1, 3), "a", 2)]


@SLOW
def test_a_large_batch_keeps_each_key_s_order_across_tasks(capture, client):
    table = capture("without schemas")
    table.send(*(table.event("u", {"id": n % 7, "v": str(n)}, connector="mysql") for n in range(700)))
    with job(table.topic.checkpoint, client, task_size="10kB") as ssc:
        view = table.topic.stream(ssc, **table.arguments()).toMemory()
        ssc.processAllAvailable()
        assert sorted(view.toArrow()["v"].to_pylist()) == list(map(str, range(693, 700)))


def test_a_lower_log_position_alone_is_no_repeat(capture):
    table = capture("without schemas")
    row, position = {"id": 1, "v": "a"}, {"lsn": 500, "ts_ms": 10}
    table.send(table.event("r", row, **position), table.event("u", {**row, "v": "b"}, lsn=499, ts_ms=9))
    table.send(table.event("d", {"id": 2}, **position), table.event("c", {"id": 2, "v": "waited"}, lsn=499, ts_ms=10))
    table.send(table.event("c", {"id": 3}, **position), table.event("u", {"id": 3, "v": "restored"}, lsn=1, ts_ms=11))
    assert table.rows() == [(1, "b"), (2, "waited"), (3, "restored")]


@SLOW
def test_a_deleted_key_is_remembered_for_a_week(capture):
    table, found = capture("without schemas"), []
    table.send(insert := table.event("c", {"id": 1}), *table.deletion(1))
    for days, repeats in [(0, []), (6, [insert]), (8, []), (8, [insert])]:
        table.send(*repeats)
        with job(table.topic.checkpoint, now_ms=NOW_MS + days * 86_400_000) as ssc:
            view = table.topic.stream(ssc, **table.arguments()).toMemory()
            ssc.step()
            found.append(view.toArrow().num_rows)
    assert found == [0, 0, 0, 1]


@SLOW
@pytest.mark.parametrize("form", ["with schemas", "avro"])
def test_a_column_that_is_added_or_no_longer_fits(capture, form):
    table = capture(form, n=of("int32"))
    table.send(table.event("c", {"id": 1, "n": 1}))
    assert table.rows() == [(1, 1)]
    table.columns |= {"n": of("int64"), "note": of("string")}
    table.send(table.event("c", {"id": 2, "n": 2**40, "note": "x"}))
    with raises("MALFORMED_RECORD", "column n: 1099511627776 does not fit"):
        table.rows()
    assert table.rows("id int, n bigint, note varchar") == [(1, 1, None), (2, 2**40, "x")]


@SLOW
@pytest.mark.parametrize("form", FORMS[::2])
def test_what_cannot_be_applied_is_refused(capture, form):
    table = capture(form)
    table.key = []
    table.send(table.event("c", {"id": 1, "v": "a"}))
    with raises("MISSING_UPSERT_KEY", "message.key.columns"):
        table.rows()
    with raises("MALFORMED_RECORD", "the key is missing"):
        table.rows(key="id")
    table.key = ["id", "v"]
    table.send(table.event("c", {"id": 1, "v": "a"}))
    with raises("MALFORMED_RECORD", "offset 1: .* of just id"):
        table.rows(key="id", startingOffsets={table.topic.name: {0: 1}})
    table.send(table.event("t", {}))
    with raises("UNSUPPORTED_CHANGE", "offset 2: the table was truncated"):
        table.rows(onBadRecord="reject")


@SLOW
def test_a_new_job_refuses_a_topic_whose_start_has_expired(capture):
    table = capture("with schemas")
    table.send(table.event("r", {"id": 1, "v": "a"}), table.event("r", {"id": 2, "v": "b"}))
    table.topic.kafka.expire(table.topic.name, 0, 1)
    with raises("DATA_LOSS", "startingOffsets="):
        table.rows()
    assert table.rows(startingOffsets={table.topic.name: {}}) == [(2, "b")]


@SLOW
@pytest.mark.parametrize("form", FORMS)
def test_an_empty_topic_and_a_misspelled_column(capture, form, caplog):
    table, schema = capture(form), "ID int, w decimal(5, 2)"
    with raises("MISSING_UPSERT_KEY", "key="):
        table.rows(schema)
    assert table.rows(schema, key="id") == []
    table.send(table.event("c", {"id": 1, "v": "a"}))
    assert table.rows(schema, key="id") == [(1, None)]
    assert "lack the field w" in caplog.text


@SLOW
def test_whatever_is_no_change_event_is_rejected(capture):
    table, deep = capture("without schemas", "id int, v int[], n decimal(5, 2)"), "[" * 50_000 + "]" * 50_000
    junk = [b"\xff", "", "[1]", "null", '{"op": "m"}', '{"op": "c", "after": "{"}', '{"op": [], "source": 1}', deep]
    junk += [f'{{"op": "c", "after": {{"v": {value}}}}}' for value in (deep, '"["', "{}")]
    junk += [f'{{"op": "c", "after": {{"n": {value}}}}}' for value in ('"{"', '{"scale": 1e9, "value": "AQ=="}', "[]")]
    junk += [json.dumps({"schema": schema, "payload": {}}) for schema in ({"fields": 1}, fields("E", after=of("x")))]
    key, value = table.event("c", {"id": 1})
    table.send((key, value), *((key, one) for one in junk), *((one, value) for one in junk))
    assert table.rows(key="id", onBadRecord="reject") == [(1, None, None)]
    assert len(table.topic.rejected()) == 2 * len(junk)


def test_without_schemas_the_columns_are_asked_for(capture):
    table = capture("without schemas")
    table.send(table.event("c", {"id": 1, "v": "a"}))
    with raises("MISSING_SCHEMA", "It has id, v"):
        table.topic.read("debezium-json")


@SLOW
def test_a_repeated_tombstone_in_a_batch_of_its_own_deletes_nothing(capture):
    table = capture("without schemas")
    log = [table.event("c", {"id": 1, "v": "a"}), *table.deletion(1)]
    log += [table.event("c", {"id": 1, "v": "b"}), table.event("u", {"id": 1, "v": "c"})]
    with job(table.topic.checkpoint) as ssc:
        view = table.topic.stream(ssc, **table.arguments(), key="id").toMemory()

        def after(*events):
            table.send(*events)
            ssc.processAllAvailable()
            return view.toArrow()["v"].to_pylist()

        assert [after(*log), *map(after, log)] == [["c"]] * 6
        assert [after(log[1]), after(log[2]), after(log[2])] == [
            ["c"],
            ["c"],
            [],
        ]  # The last has lost its delete event.
        assert after(log[3]) == []
        assert after(table.event("c", {"id": 1, "v": "d"}), log[2], log[3]) == []


@SLOW
def test_resetting_the_source_fills_in_a_new_column(capture, caplog):
    table = capture("with schemas")
    table.send(table.event("r", {"id": 1, "v": "a"}), table.event("c", {"id": 2, "v": "a"}))
    table.rows()
    table.columns["w"] = of("string")
    table.send(*(table.event("u", {"id": id, "v": "b", "w": w}) for w in "xy" for id in (1, 2)))
    assert table.rows() == [(1, "b"), (2, "b")]
    assert "--reset" in caplog.text
    with job(table.topic.checkpoint) as ssc:
        setRunOptions(ssc, reset=[f"kafka-{table.topic.name}"])
        view = table.topic.stream(ssc, **table.arguments("id int, v varchar, w varchar")).toMemory()
        ssc.processAllAvailable()
        assert view.toArrow()["w"].to_pylist() == ["y", "y"]
