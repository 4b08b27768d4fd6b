"""A table with a unique column besides its key, whose values move from row to row."""

import pytest

from tests.errors import raises
from tests.stores.places import run


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, remedy",
    [
        ("postgres", ["DROP INDEX one", "ALTER TABLE t ADD UNIQUE (email) DEFERRABLE INITIALLY DEFERRED"]),
        ("sqlite", ["DROP INDEX one", "CREATE INDEX one ON t (email)"]),
    ],
)
def test_a_swap_is_written_once_the_remedy_is_followed(name, remedy, request, tmp_path):
    place = request.getfixturevalue(name)
    place.sql("CREATE TABLE t (k bigint UNIQUE, email text)")
    place.sql("CREATE UNIQUE INDEX one ON t (email)")
    tables = [{"k": [1, 2], "email": ["a", "b"]}, {"k": [1, 2], "email": ["b", "a"]}]

    def job(rows):
        place.write(rows, key="k")

    with raises("WRITE_FAILED", "DEFERRABLE INITIALLY DEFERRED"):
        run(tmp_path, tables, job)
    for statement in remedy:
        place.sql(statement)
    run(tmp_path, tables, job)
    assert sorted((row["k"], row["email"]) for row in place.read()) == [(1, "b"), (2, "a")]
