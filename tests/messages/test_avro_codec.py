"""Avro in bulk agrees with fastavro, which reads and writes one message at a time."""

import datetime as dt
import io
import json
import random
import struct
import uuid
from decimal import Decimal

import fastavro
import pyarrow as pa
import pytest

from dstream.expr.schemas import parse_schema
from dstream.formats.avro import reading, schemas, writing
from tests.errors import raises

EPOCH = dt.datetime(1970, 1, 1)


def record(name="R", /, **fields):
    """A field is its type, or a type and its other attributes."""
    parts = ((field, *(kind if isinstance(kind, tuple) else (kind, {}))) for field, kind in fields.items())
    return {"type": "record", "name": name, "fields": [{"name": n, "type": kind, **more} for n, kind, more in parts]}


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name, **more}


def encoded(schema, value):
    fastavro.schemaless_writer(out := io.BytesIO(), schema, value)
    return out.getvalue()


def decoded(messages, writer, reader=None):
    """Each message's value, or its fault."""
    written, wanted = (schemas.parse([json.dumps(schema)]) for schema in (writer, reader or writer))
    array, faults = reading.read(pa.array([b"", *messages], pa.binary())[1:], written, wanted)
    array.validate(full=True)
    assert array.type == wanted.arrow
    values = array.to_pylist(maps_as_pydicts="lossy") if faults is None else None
    return values or [f.as_py() or v.as_py(maps_as_pydicts="lossy") for v, f in zip(array, faults, strict=True)]


def made_up(rng, depth=0):
    """A schema, and a function that makes its values."""
    name, whole = f"N{rng.getrandbits(60)}", lambda bits: rng.getrandbits(rng.randint(1, bits - 1)) ^ -rng.randint(0, 1)
    moment = lambda unit: EPOCH + dt.timedelta(microseconds=whole(55) // unit * unit)  # noqa: E731
    scalars = [
        ("boolean", lambda: rng.random() < 0.5),
        ("int", lambda: whole(32)),
        ("long", lambda: whole(64)),
        ("float", lambda: whole(16) / 4),
        ("double", rng.random),
        ("string", lambda: "aé€"[: rng.randint(0, 3)] * rng.choice([1, 50])),
        ("bytes", lambda: rng.randbytes(rng.randint(0, 3))),
        ({"type": "fixed", "name": name, "size": 3}, lambda: rng.randbytes(3)),
        ({"type": "enum", "name": name, "symbols": ["A", "B"]}, lambda: rng.choice("AB")),
        (logical("bytes", "decimal", precision=28, scale=3), lambda: Decimal(whole(90)).scaleb(-3)),
        (logical("int", "date"), lambda: moment(1).date()),
        (logical("int", "time-millis"), lambda: moment(1000).time()),
        (logical("long", "time-micros"), lambda: moment(1).time()),
        (logical("long", "timestamp-millis"), lambda: moment(1000).replace(tzinfo=dt.UTC)),
        (logical("long", "timestamp-micros"), lambda: moment(1).replace(tzinfo=dt.UTC)),
    ]
    shape = rng.choice(["scalar"] * (1 + depth * depth) + ["record", "array", "map", "optional"]) if depth else "record"
    if shape == "scalar":
        return rng.choice(scalars)
    if shape == "record":
        fields = {f"f{at}": made_up(rng, depth + 1) for at in range(rng.randint(1, 5))}
        schema = record(name, **{field: kind for field, (kind, _) in fields.items()})
        return schema, lambda: {field: make() for field, (_, make) in fields.items()}
    kind, make = made_up(rng, depth + 1)
    if shape == "array":
        return {"type": "array", "items": kind}, lambda: [make() for _ in range(rng.randint(0, 3))]
    if shape == "map":
        return {"type": "map", "values": kind}, lambda: {str(at): make() for at in range(rng.randint(0, 3))}
    return kind if isinstance(kind, list) else rng.sample(["null", kind], 2), lambda: rng.choice([make(), None])


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 300), marks=pytest.mark.slow)])
def test_any_schema_is_read_and_written_as_fastavro_does(seeds):
    for seed in seeds:
        schema, make = made_up(rng := random.Random(seed))
        values = [make() for _ in range(12)]
        messages = [encoded(schema, value) for value in values]
        assert decoded(messages, schema) == values, seed

        fewer = {**schema, "fields": schema["fields"][-1:]}
        assert decoded(messages, schema, fewer) == [dict(list(value.items())[-1:]) for value in values], seed

        kind = schemas.parse([json.dumps(schema)])
        rows = pa.Table.from_struct_array(reading.read(pa.array(messages), kind, kind).array)[1:]
        ours = fastavro.parse_schema(json.loads(writing.schema_of(rows.schema, "Value")))
        written = writing.write(rows, b"").to_pylist()
        assert [fastavro.schemaless_reader(io.BytesIO(data), ours) for data in written] == values[1:], seed
        assert written == [encoded(ours, value) for value in values[1:]] or "decimal" in json.dumps(schema), seed

        # A damaged message harms no other.
        for at in range(0, 12, 2):
            cut = rng.randrange(len(messages[at]))
            messages[at] = [messages[at][:cut], messages[at] + b"\0", messages[at][:cut] + rng.randbytes(12)][at % 3]
        found = decoded(messages, schema)
        assert found[1::2] == values[1::2], seed
        assert all(isinstance(found[at], str) for at in (0, 4, 6, 10)), seed


def test_a_reader_follows_compatible_changes():
    color = {"type": "enum", "name": "Color", "symbols": ["RED", "TEAL"]}
    writer = record(n="int", x="long", s="string", gone="string", old="int", color=color, u=["null", "int"], p="int")
    reader = record(
        new=("long", {"aliases": ["old"]}),
        n="long",
        x="float",
        s="bytes",
        color={**color, "symbols": ["RED", "OTHER"], "default": "OTHER"},
        u=["double", "null"],
        p=["null", "long"],
        day=(logical("int", "date"), {"default": 1}),
        tags=({"type": "map", "values": {"type": "array", "items": "string"}}, {"default": {"a": ["é"], "b": []}}),
        inner=(record("Inner", a="boolean", b=("double", {"default": 1.5})), {"default": {"a": True, "b": 2}}),
        maybe=(["null", "string"], {"default": None}),
    )
    given = {"n": -1, "x": 2**20, "s": "é", "gone": "x", "old": 7, "p": 3}
    messages = [encoded(writer, {**given, "color": c, "u": u}) for c, u in [("RED", 1), ("TEAL", None)]]
    expected = [fastavro.schemaless_reader(io.BytesIO(data), writer, reader) for data in messages]
    assert decoded(messages, writer, reader) == [{**row, "day": dt.date(1970, 1, 2)} for row in expected]


def test_a_union_of_several_types_is_a_struct_with_one_field_set():
    point = record("Point", x="int")
    writer, reader = record(v=["null", "int", "string", point]), record(v=["long", point, "string"])
    messages = [encoded(writer, {"v": value}) for value in (None, 1, "a", {"x": 2})]
    blank = {"long": None, "Point": None, "string": None}
    expected = [None, {**blank, "long": 1}, {**blank, "string": "a"}, {**blank, "Point": {"x": 2}}]
    assert [row["v"] for row in decoded(messages, writer, reader)] == expected
    assert decoded(messages[2:3], writer, record(v=["long", point])) == ["column v: the union has no branch for string"]
    assert decoded([b"\2\2", b"\4\4"], record(v=["null", "int", "long"])) == [{"v": 1}, {"v": 2}]


def test_other_encodings():
    id, wide = uuid.UUID(int=2**127 + 5), logical("bytes", "decimal", precision=50, scale=2)
    assert decoded([id.bytes], logical("fixed", "uuid", name="U", size=16)) == [str(id)]
    assert decoded([b"\xff" * 20], logical("fixed", "decimal", name="D", size=20, precision=5)) == [Decimal(-1)]
    assert decoded([encoded("bytes", (10**45 + 1).to_bytes(20))], wide) == [f"{10**43}.01"]
    assert decoded([b"\2"], logical("long", "local-timestamp-millis")) == [EPOCH + dt.timedelta(milliseconds=1)]
    # A block with a negative count also has its size, and a list may have several blocks.
    assert decoded([b"\3\4\2\4\2\6\0", b"\0"], {"type": "array", "items": "int"}) == [[1, 2, 3], []]


@pytest.mark.parametrize(
    "kind, message, fault",
    [
        ("string", b"\2\xff", "the value is not UTF-8 text"),
        ("string", b"\1", "the message ends too soon"),
        ("string", encoded("long", 2**63 - 1), "the message ends too soon"),
        ("double", struct.pack("<f", 1), "the message ends too soon"),
        ("int", encoded("long", 2**31), "an int has over 32 bits"),
        ("long", b"\xff" * 10 + b"\1", "a number has over 64 bits"),
        ("boolean", b"\2", "it is neither true nor false"),
        (["null", "int"], b"\4", "the union has no branch 2"),
        ({"type": "array", "items": "null"}, encoded("long", 2**40), "a list is longer than its message"),
        (logical("bytes", "decimal", precision=2), b"\2\x64", "the number does not fit decimal(2,0)"),
        (logical("long", "timestamp-millis"), encoded("long", 10**15), "1000000000000000 is no timestamp"),
    ],
)
def test_a_fault_names_its_column_and_its_cause(kind, message, fault):
    assert decoded([message], record(v=kind)) == [f"column v: {fault}"]


def test_every_type_that_is_written_comes_back():
    columns = parse_schema("a utinyint, b ubigint, c timestamp_s, d timestamp_ns, e int[2], f decimal(38, 0)")
    row = {"a": 255, "b": 2**64 - 1, "c": EPOCH.replace(second=1), "d": EPOCH, "e": [1, None], "f": 1 - 10**38}
    rows = pa.Table.from_pylist([row, {}], columns)
    schema = json.loads(writing.schema_of(columns, "Value"))
    assert decoded(writing.write(rows, b"").to_pylist(), schema) == [row, dict.fromkeys(row)]


def test_schemas_that_cannot_be_used():
    with raises("UNSUPPORTED_TYPE", "Node contains itself"):
        schemas.parse([json.dumps(record("Node", next=["null", "Node"]))])
    with raises("INVALID_SCHEMA", "does not define the type Missing"):
        schemas.parse([json.dumps(record(v="Missing"))])
    with raises("UNSUPPORTED_TYPE", "interval of column wait"):
        writing.schema_of(parse_schema("wait interval[]"), "Value")
    with raises("INVALID_NAME", "unit price"):
        writing.schema_of(parse_schema('"unit price" int'), "Value")
