"""Streams whose numbers are narrower than an existing table's."""

import pyarrow as pa
import pytest
from deltalake import DeltaTable

from tests.errors import raises
from tests.kafka.jobs import job
from tests.stores.places import Delta

pytestmark = pytest.mark.slow


def write(folder, columns, batches, key=None):
    with job(folder / "checkpoint") as ssc:
        ssc.tableStream(list(map(pa.table, batches))).select(*columns).toDelta(folder / "table", key=key)
        ssc.processAllAvailable()
    return sorted(tuple(row.values()) for row in Delta(str(folder)).read("table"))


@pytest.mark.parametrize("key", [None, "a"])
def test_lossless_widenings(tmp_path, key):
    kinds = [pa.int64(), pa.float64(), pa.float64(), pa.decimal128(12, 2), pa.decimal128(12, 2)]
    DeltaTable.create(tmp_path / "table", pa.schema(zip("abcde", kinds, strict=True)))
    casts = ["n::int AS a", "n::int AS b", "n::float AS c", "n::int AS d", "n::decimal(5, 1) AS e"]
    assert write(tmp_path, casts, [{"n": [1, 2]}, {"n": [2]}], key) == [
        (n,) * 5 for n in ([1, 2] if key else [1, 2, 2])
    ]


def test_any_other_type_needs_a_cast(tmp_path):
    DeltaTable.create(tmp_path / "table", pa.schema({"n": pa.float64()}))
    with raises("INCOMPATIBLE_TARGET", '"n"::double'):
        write(tmp_path, ["n"], [{"n": [1]}])
    assert write(tmp_path, ['"n"::double AS n'], [{"n": [1]}]) == [(1.0,)]
