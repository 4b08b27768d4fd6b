"""Features of the format that are read right, or refused by name. What deltalake cannot write is spelled out here."""

import base64
import json
import string
import struct
import uuid
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.delta.tables import numbers
from tests.errors import raises

slow = pytest.mark.slow
BASE85 = f"{string.digits}{string.ascii_uppercase}{string.ascii_lowercase}!#$%&()*+-;<=>?@^_`{{|}}~"
Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def z85(data):
    return base64.b85encode(data, pad=True).decode().translate(str.maketrans(BASE85, Z85))


def roaring(rows, as_runs):
    """With `as_runs`, each container must be one run."""
    groups = {key: [row & 0xFFFF for row in rows if row >> 16 == key] for key in sorted({row >> 16 for row in rows})}
    bodies = [
        struct.pack("<3H", 1, low[0], len(low) - 1)
        if as_runs
        else np.array(low, "<u2").tobytes()
        if len(low) <= 4096
        else np.packbits(np.isin(np.arange(65536), low), bitorder="little").tobytes()
        for low in groups.values()
    ]
    count = len(groups)
    head = struct.pack("<HHB", 12347, count - 1, 2**count - 1) if as_runs else struct.pack("<II", 12346, count)
    head += b"".join(struct.pack("<HH", key, len(low) - 1) for key, low in groups.items())
    starts = [] if as_runs else [len(head) + 4 * count + sum(map(len, bodies[:at])) for at in range(count)]
    return struct.pack("<IQI", 1681511377, 1, 0) + head + np.array(starts, "<u4").tobytes() + b"".join(bodies)


def delete_by_vector(table, old, rows, *, inline=False, as_runs=False):
    data, name = roaring(rows, as_runs), uuid.uuid4()
    vector = {"storageType": "i", "pathOrInlineDv": z85(data), "sizeInBytes": len(data), "cardinality": len(rows)}
    if not inline:
        (table.path / "ab").mkdir(exist_ok=True)
        stored = b"\1" + len(data).to_bytes(4) + data + zlib.crc32(data).to_bytes(4)
        (table.path / f"ab/deletion_vector_{name}.bin").write_bytes(stored)
        vector |= {"storageType": "u", "pathOrInlineDv": "ab" + z85(name.bytes), "offset": 1}
    table.commit({"add": (new := {**old, "deletionVector": vector})}, {"remove": {**old, "deletionTimestamp": 1}})
    return new


@slow
def test_deletion_vectors_in_snapshots_and_in_changes(table):
    table.append({"configuration": {"delta.enableDeletionVectors": "true"}}, n=range(70_000))
    [file] = table.actions(0, "add")
    for rows, how in [
        ([3, 4, 66_000], {"inline": True, "as_runs": True}),
        ([3, 4, *range(10, 20_000, 2), 66_000, 69_999], {}),
    ]:
        file = delete_by_vector(table, file, rows, **how)
        expected = sorted(set(range(70_000)) - set(rows))
        assert numbers(table.rows()) == numbers(table.follow(changes=True, batch_bytes=300_000)) == expected
    table.delta.create_checkpoint()
    table.folder /= "another"
    assert numbers(table.follow(batch_bytes=200_000)) == expected
    delete_by_vector(table, file, [*rows[:2], 5, *rows[2:]])
    with raises("TABLE_CHANGED"):
        table.follow()


def test_a_damaged_deletion_vector_is_named(table):
    table.append({"configuration": {"delta.enableDeletionVectors": "true"}}, n=range(9))
    delete_by_vector(table, *table.actions(0, "add"), [3])
    [path] = table.path.glob("ab/*")
    path.write_bytes(path.read_bytes().replace(b"\3\0", b"\4\0"))
    with raises("READ_FAILED", "checksum"):
        table.follow()


def test_column_mapping_by_name_follows_a_renamed_column(table):
    options = {"partition_by": "p", "configuration": {"delta.columnMapping.mode": "name"}}
    table.append(options, m=[1], p=["a"], s=[[{"x": 1, "y": "b"}, None]])
    [metadata] = table.actions(0, "metaData")
    schema = metadata["schemaString"].replace('"name":"m"', '"name":"n"').replace('"name":"x"', '"name":"z"')
    table.commit({"metaData": {**metadata, "schemaString": schema}})
    assert table.follow(startingVersion=0) == table.rows() == [{"n": 1, "p": "a", "s": [{"z": 1, "y": "b"}, None]}]


@pytest.mark.parametrize("layout", ["parts", "sidecar"])
def test_other_layouts_of_a_checkpoint(table, layout):
    table.append(n=[1]), table.append(n=[2])
    table.delta.create_checkpoint()
    log, prefix = table.path / "_delta_log", f"{1:020}.checkpoint"
    rows = pq.read_table(log / f"{prefix}.parquet")
    if layout == "parts":
        for part in (1, 2):
            pq.write_table(rows[part - 1 :: 2], log / f"{prefix}.{part:010}.{2:010}.parquet")
        pq.write_table(rows[:0], log / f"{prefix}.{1:010}.{3:010}.parquet")  # Never finished.
    else:
        (log / "_sidecars").mkdir()
        pq.write_table(rows.select(["add", "remove"]), log / "_sidecars/a.parquet")
        own = [{kind: table.actions(0, kind)[0]} for kind in ("protocol", "metaData")]
        lines = map(json.dumps, [*own, {"sidecar": {"path": "a.parquet"}}])
        (log / f"{prefix}.{uuid.uuid4()}.json").write_text("\n".join(lines))
    (log / f"{prefix}.parquet").unlink(), table.entry(0).unlink()
    assert numbers(table.follow()) == [1, 2]


def test_times_that_spark_wrote_as_int96(table):
    table.append(t=pa.array([253402300799_000001], pa.timestamp("us", "UTC")))
    expected, [file] = table.rows(), table.path.glob("*.parquet")
    pq.write_table(pq.read_table(file), file, use_deprecated_int96_timestamps=True, store_schema=False)
    assert table.follow() == expected


@slow
@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("protocol", {"minReaderVersion": 3, "readerFeatures": ["catalogManaged"]}, "catalogManaged"),
        ("metaData", {"configuration": {"delta.columnMapping.mode": "id"}}, "column mapping by id"),
        ("add", {"path": "file:///elsewhere/a.parquet"}, "shallow clone"),
        ("add", {"path": "%2E%2E/a.parquet"}, "outside its folder"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(table, kind, fields, message):
    table.append(n=[1])
    with table.job() as (ssc, _):
        ssc.processAllAvailable()
        table.commit({kind: table.actions(0, kind)[0] | fields})
        with raises("UNSUPPORTED_FEATURE", message):
            ssc.processAllAvailable()
    table.folder /= "another"
    with raises("UNSUPPORTED_FEATURE", message):
        table.follow()
