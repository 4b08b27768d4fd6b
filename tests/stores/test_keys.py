"""`key=`: a table sink upserts by the user's columns."""

import random

import pyarrow as pa
import pytest

from dstream.expr.database import query
from tests.errors import raises
from tests.stores.places import bag, context, run


def test_the_latest_appended_row_of_a_key_wins(place, tmp_path):
    tables = [{"k": [1, None, 1, 2], "v": [9, 8, 7, 6]}, {"k": [None, 3, None], "v": [5, 4, 3]}]
    for batches in (1, 2):
        run(tmp_path, tables[:batches], lambda rows: place.write(rows, key="K"), partitions=batches)
    assert bag(place.read()) == bag([(1, 7), (2, 6), (3, 4), (None, 3)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "key"), [("id, mail", "id"), ("id, mail", "mail, id"), ("id, mail", "mail"), ("mail, v", "mail")]
)
@pytest.mark.parametrize("name", ["mysql", "delta"])
def test_an_updating_stream_leaves_one_current_row_for_each_key(name, columns, key, request, tmp_path):
    place = request.getfixturevalue(name)
    rng, tables = random.Random(columns + key), []
    for batch in range(6):
        tables.append(pa.table({name: rng.choices(range(5), k=4) for name in ("id", "mail", "v")}))
        with context(tmp_path, partitions=1 + batch % 2) as ssc:
            users = ssc.tableStream(tables).upsertBy("id", deleteWhen="v = 0")
            place.write(users.select(*columns.split(", ")), key=key.split(", "))
            ssc.processAllAvailable()
        latest = {row["id"]: row for row in pa.concat_tables(tables).to_pylist()}
        least = f"SELECT DISTINCT ON ({key}) {columns} FROM t WHERE v > 0 ORDER BY {columns}"
        assert bag(place.read()) == bag(query(least, t=pa.Table.from_pylist(list(latest.values()))).to_pylist())


@pytest.mark.parametrize(
    ("key", "code"),
    [("x", "COLUMN_NOT_FOUND"), ([], "INVALID_ARGUMENT"), ("l", "UNSUPPORTED_TYPE"), ("n", "DUPLICATE_COLUMN")],
)
def test_a_key_that_cannot_be_used_is_refused(sqlite, key, code, tmp_path):
    with context(tmp_path) as ssc, raises(code):
        sqlite.write(ssc.tableStream([], "n int, l int[], _deleted boolean"), key=key)


def test_a_key_of_the_users_table_replaces_the_streams(database, tmp_path):
    database.sql("CREATE TABLE t (mail varchar(9) PRIMARY KEY, id bigint, note varchar(9))")
    database.sql("INSERT INTO t VALUES ('a', 0, 'mine'), ('z', 9, 'mine')")
    tables = [{"id": [1, 2], "mail": ["a", "b"]}, {"id": [2], "mail": ["c"]}]
    with raises("INCOMPATIBLE_TARGET", r"(?s)no unique index on the stream's key, \(id\).*pass key="):
        run(tmp_path, tables, lambda rows: database.write(rows.upsertBy("id"), ifExists="append"))
    run(tmp_path, tables, lambda rows: database.write(rows.upsertBy("id"), key="mail", ifExists="append"))
    assert bag(database.read()) == bag([("a", 1, "mine"), ("c", 2, None), ("z", 9, "mine")])
