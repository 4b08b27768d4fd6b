"""Tables that people already have, in PostgreSQL and MySQL: what fits, what is rejected, and what stops the start."""

import json
import math
import random
import re
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from dstream import Checkpoint
from tests.errors import raises
from tests.stores import places
from tests.stores.places import bag, context, run

pytestmark = pytest.mark.slow

ID = "0b0e7a52-5d0f-4c6b-9d0e-3a1f2b4c5d6e"
NOON = datetime(2024, 5, 1, 12)
TYPES = """
    CREATE TYPE mood AS ENUM ('sad', 'ok'); CREATE DOMAIN code AS varchar(3) CHECK (VALUE <> 'bad');
    CREATE DOMAIN cents AS numeric(4,2) CHECK (VALUE > 0); CREATE EXTENSION IF NOT EXISTS citext SCHEMA public"""

# A column's type, a value that fits and what is read back, and then values that do not fit.
POSTGRES = [
    ("uuid", f"'{ID.upper()}'", uuid.UUID(ID), "'x'"),
    ("uuid", f"'{ID}'::uuid", uuid.UUID(ID)),
    ("jsonb", """'{"a": [1, "''"]}'""", {"a": [1, "'"]}, "'{a'", r"""'"\u0000"'""", "'NaN'"),
    ("json", "{a: 1, b: ['x']}", {"a": 1, "b": ["x"]}),
    ("mood", "'ok'", "ok", "'OK'"),
    ("mood[]", "['ok', NULL]", "{ok,NULL}", "['glad']"),
    ("text[]", r"""['a"b', 'NULL', NULL, '\', '', '{,}']""", ['a"b', "NULL", None, "\\", "", "{,}"], "[chr(0)]"),
    ("varchar(2)[]", "[]::varchar[]", [], "['ab ']"),
    ("smallint[]", "[[1, 2], [3, NULL]]", [[1, 2], [3, None]], "[[1], [2, 3]]", "[[40000]]"),
    ("numeric(3,1)[]", "[0.5::double]", [Decimal("0.5")], "[0.25::double]"),
    ("jsonb[]", "[{a: 'q\"'}]", [{"a": 'q"'}]),
    ("bytea[]", r"['\x00'::blob]", [b"\0"]),
    ("timestamptz[]", f"[timestamp '{NOON}']", [NOON.replace(tzinfo=UTC)]),
    ("timestamptz", f"timestamp '{NOON}'", NOON.replace(tzinfo=UTC)),
    ("timestamptz", "date '2024-05-01'", datetime(2024, 5, 1, tzinfo=UTC)),
    ("timestamp(1)", "timestamptz '2024-05-01 14:00:00+02'", NOON, "timestamptz '2024-05-01 14:00:00.01'"),
    ("time(0)", "time '12:00:01'", time(12, 0, 1), "time '12:00:01.5'"),
    ("numeric(4,2)", "19.99::double", Decimal("19.99"), "0.1::double + 0.2", "100", "1e-7", "'nan'::double"),
    ("numeric(4,2)", "-99.990", Decimal("-99.99"), "0.001", "100.000"),
    ("numeric(2,2)", "0.0::double", 0, "0.015", "1"),
    ("numeric(2,-2)", "1200", 1200, "1210", "10000"),
    ("numeric(30,0)", "1.5e20", Decimal("1.5e20"), "0.5::double"),
    ("double precision", "9007199254740991", 2.0**53 - 1, "9007199254740993"),
    ("code", "'abc'", "abc", "'bad'", "'abcd'"),
    ("cents", "1.5", Decimal("1.5"), "0.0", "1.001"),
    ("char(2)", "'a'", "a ", "'a '", "'abc'"),
    ("cidr", "'10.0.0.0/8'", "10.0.0.0/8", "'10.0.0.1/8'"),
    ("inet", "'::1'", "::1", "'localhost'"),
    ("public.citext", "'Ab'", "Ab"),
    ("text UNIQUE", "'a'", "a", f"'{random.Random(0).randbytes(2000).hex()}'"),
]
MYSQL = [
    ("tinyint unsigned", "255", 255, "-1", "256"),
    ("mediumint", "-8388608", -(2**23), "8388608"),
    ("bigint unsigned", "18446744073709551615::ubigint", 2**64 - 1),
    ("bit(1)", "true", b"\1"),
    ("decimal(4,2) unsigned", "19.99::double", Decimal("19.99"), "0.1::double + 0.2", "100", "-1"),
    ("decimal(30,9)", "1e-7", Decimal("1e-7"), "1e-10"),
    ("double", "5e-324", 5e-324, "'nan'::double", "'inf'::double"),
    ("varchar(2) CHARSET utf8mb4", "'😀\\'", "😀\\", "'ab '"),
    ("varchar(9) CHARSET utf8mb3", "'漢'", "漢", "'😀'"),
    ("text CHARSET latin1", "'é€?'", "é€?", "'漢'", "repeat('x', 65536)"),
    ("char(2)", "'a'", "a", "'a '"),
    ("enum('a''b', '1')", "'a''b'", "a'b", "'2'", "'A''B'"),
    ("json", """'{"a": 1}'""", '{"a": 1}', "'{a'"),
    ("binary(2)", r"'\x00\x27'::blob", b"\0'", "'a'::blob"),
    ("datetime", f"timestamp '{NOON}'", NOON, "timestamp '2024-05-01 12:00:00.5'"),
    ("timestamp(3) NULL", "timestamptz '2024-05-01 14:00:00+02'", NOON, "timestamptz '2040-01-01'"),
    ("date", "date '0001-01-01'", date(1, 1, 1)),
    ("time", "time '12:00:01'", timedelta(hours=12, seconds=1), "time '12:00:01.5'"),
    ("longtext CHARSET utf8mb4", "chr(0) || '%s'", "\0%s", "repeat('x', 40000000)"),
]


@pytest.fixture(params=["postgres", "mysql"])
def served(request):
    return request.getfixturevalue(request.param)


def rejected(folder):
    found = Checkpoint(folder / "ckpt").rejected()
    return [(json.loads(record), detail) for record, detail in zip(found["record"], found["detail"], strict=True)]


def follow(place, refusal):
    """Run the statements with which an error's remedy ends."""
    for statement in re.search(r"[Rr]un: (.*)", str(refusal.value))[1].split("; "):
        place.sql(statement)


def as_user(place):
    """The same place, for a new user with no privileges."""
    user = f"u{uuid.uuid4().hex[:12]}"
    if isinstance(place, places.Postgres):
        place.sql(f"CREATE USER {user} PASSWORD 'Zq7dummy'")
    else:
        place.sql(f"CREATE USER {user}@'127.0.0.1' IDENTIFIED BY 'Zq7dummy'")
        place.sql("CREATE TABLE other (n int)")
        place.sql(f"GRANT SELECT ON other TO {user}@'127.0.0.1'")
    return type(place)(re.sub("//.*@", f"//{user}:Zq7dummy@", place.url), place.schema), user


def latest(rows):
    return rows.upsertBy("k", deleteWhen="v < 0")


@pytest.mark.parametrize("upserts", [False, True])
def test_each_value_is_kept_whole_or_its_row_is_rejected(served, upserts, tmp_path):
    cases = POSTGRES if isinstance(served, places.Postgres) else MYSQL
    if cases is POSTGRES:
        served.sql(TYPES)
        served.url += "?options=-c%20TimeZone%3DAsia/Tokyo"
    elif "MariaDB" in served.sql("SELECT version() AS v")[0]["v"]:
        cases = [*cases, ("uuid", f"'{ID}'", ID, "'x'"), ("inet6", "'::1'", "::1", "'x'")]
    served.sql(f"CREATE TABLE t (n int PRIMARY KEY, {', '.join(f'c{at} {case[0]}' for at, case in enumerate(cases))})")
    columns, unfit = [], {}
    for at, (kind, good, _, *bad) in enumerate(cases):
        numbered = {100 * (at + 1) + number: sql for number, sql in enumerate(bad)}
        unfit |= {number: (kind, sql) for number, sql in numbered.items()}
        whens = " ".join(f"WHEN {number} THEN {sql}" for number, sql in {1: good, **numbered}.items())
        columns.append(f"CASE n {whens} END AS c{at}")

    def job(rows):
        served.write((rows.groupBy("n").agg("count(*)") if upserts else rows).select("n", *columns))

    run(tmp_path, [{"n": [1, 2, *unfit]}], job, partitions=2)
    full, empty, *wrong = sorted(served.read(), key=lambda row: row["n"])
    assert [unfit[row["n"]] for row in wrong] == []
    for got, (kind, _, wanted, *_) in zip(list(full.values())[1:], cases, strict=True):
        assert (str(got) if kind in ("cidr", "inet") else got) == wanted, kind
    assert set(empty.values()) == {2, None}
    assert sorted(row["n"] for row, _ in rejected(tmp_path)) == sorted(unfit)


@pytest.mark.parametrize(
    ("name", "kind", "value", "wanted"),
    [
        ("postgres", "integer", "'7'", 7),
        ("postgres", "integer[]", "['7']", [7]),
        ("postgres", "real", "0.5::double", 0.5),
        ("postgres", "numeric(4,2)", "'1.5'", Decimal("1.5")),
        ("postgres", "timestamptz", f"'{NOON}'", NOON.replace(tzinfo=UTC)),
        ("postgres", "date", f"timestamp '{NOON}'", NOON.date()),
        ("postgres", "text", "{a: 1}", '{"a":1}'),
        ("postgres", "jsonb", "7", 7),
        ("mysql", "int", "7.0::double", 7),
        ("mysql", "varchar(9)", "7", "7"),
        ("mysql", "datetime", f"'{NOON}'", NOON),
        ("sqlite", "integer", "'7'", 7),
    ],
)
def test_the_cast_that_a_refusal_names_works(name, kind, value, wanted, request, tmp_path):
    place = request.getfixturevalue(name)
    place.sql(f"CREATE TABLE t (v {kind})")
    with raises("INCOMPATIBLE_TARGET", "would not keep") as refusal:
        run(tmp_path, [{"n": [1]}], lambda rows: place.write(rows.select(f"{value} AS v")))
    [cast] = re.findall(r"\.withColumn\('v', '(.*)'\)", str(refusal.value))
    run(tmp_path, [{"n": [1]}], lambda rows: place.write(rows.select(f"{value} AS v").withColumn("v", cast)))
    assert place.read() == [{"v": wanted}]


def test_a_check_rejects_rows_and_generated_columns_are_left_to_the_table(served, tmp_path):
    served.sql(
        """CREATE TABLE t (id serial PRIMARY KEY, v int, s varchar(9), twice int GENERATED ALWAYS AS (v * 2) STORED,
        note varchar(9) NOT NULL DEFAULT 'new', CONSTRAINT positive CHECK (v > 0), CHECK (s <> 'it''s'))"""
    )
    tables = [{"v": [1, 0, None, 3], "s": ["a", "b", "c", "it's"]}, {"v": [-1], "s": ["d"]}]
    with raises("INCOMPATIBLE_TARGET", r"""(?s)generates twice.*\.select\('\* EXCLUDE \("twice"\)'\)"""):
        run(tmp_path, tables, lambda rows: served.write(rows.withColumn("twice", "v")))
    with context(tmp_path) as ssc:
        served.write(
            ssc.tableStream(list(map(pa.table, tables))).withColumn("twice", "v").select('* EXCLUDE ("twice")')
        )
        rejects = ssc.rejectedStream().toMemory()
        assert ssc.step().rows_out["table-t"] == 2
        ssc.processAllAvailable()
        assert rejects.toArrow().num_rows == 3
    assert bag(served.read()) == bag([(1, 1, "a", 2, "new"), (2, None, "c", None, "new")])
    assert [row["v"] for row, why in rejected(tmp_path) if '"positive"' in why] == [0, -1]


def test_an_unfit_update_deletes_its_row_and_an_unfit_deletion_is_ignored(postgres, tmp_path):
    postgres.sql("CREATE TABLE t (k uuid PRIMARY KEY, v int CHECK (v < 9), j jsonb)")
    other = str(uuid.UUID(int=1))
    tables = [
        {"k": [ID, ID.upper(), "x", other], "v": [1, 2, 3, 4], "j": ["1", "2", "3", "{"]},
        {"k": [ID.upper(), "x", other], "v": [-1, -1, -1], "j": ["", "", ""]},
        {"k": [ID], "v": [9], "j": ["1"]},
    ]
    for batches, wanted in [(2, [(uuid.UUID(ID), 1, 1)]), (3, [])]:
        run(tmp_path, tables[:batches], lambda rows: postgres.write(latest(rows)))
        assert bag(postgres.read()) == bag(wanted)
    whys = {row["v"]: why for row, why in rejected(tmp_path)}
    assert sorted(whys) == [2, 3, 4, 9]
    assert 'use lower("k")' in whys[2]
    assert "invalid input syntax for type uuid" in whys[3]


def test_identity_columns_defaults_and_triggers_have_their_say(postgres, tmp_path):
    postgres.sql(
        """CREATE TABLE t (k int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, v int,
        small smallint GENERATED ALWAYS AS (v) STORED);
        CREATE TABLE capped (k int, v int, cap int DEFAULT 2, CHECK (v <= cap));
        CREATE TABLE fixed (k int, v int CHECK (v = 0));
        CREATE FUNCTION fix() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.v = 0; RETURN NEW; END';
        CREATE TRIGGER fix BEFORE INSERT ON fixed FOR EACH ROW EXECUTE FUNCTION fix()"""
    )

    def job(rows):
        postgres.write(latest(rows))
        postgres.write(rows, "capped")
        postgres.write(rows, "fixed")

    run(tmp_path, [{"k": [7, 8], "v": [1, 40_000]}, {"k": [7], "v": [2]}], job)
    assert bag(postgres.read()) == bag([(7, 2, 2)])
    assert bag(postgres.read("capped")) == bag([(7, 1, 2), (7, 2, 2)])
    assert [row["v"] for row in postgres.read("fixed")] == [0, 0, 0]


@pytest.mark.parametrize("upserts", [False, True])
def test_a_row_needs_a_partition_and_new_partitions_are_seen(postgres, upserts, tmp_path):
    postgres.sql(
        """CREATE TABLE t (k int PRIMARY KEY, v int) PARTITION BY RANGE (k);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10) PARTITION BY HASH (k);
        CREATE TABLE whole PARTITION OF low (CHECK (v <> 2)) FOR VALUES WITH (MODULUS 1, REMAINDER 0)"""
    )
    with context(tmp_path) as ssc:
        rows = ssc.tableStream([pa.table({"k": [1, 2, 10], "v": [1, 2, 3]}), pa.table({"k": [11], "v": [2]})])
        postgres.write(latest(rows) if upserts else rows)
        ssc.step()
        postgres.sql("CREATE TABLE high PARTITION OF t DEFAULT")
        ssc.step()
    assert bag(postgres.read()) == bag([(1, 1), (11, 2)])
    assert {row["k"]: why.split()[2] for row, why in rejected(tmp_path)} == {2: "violates", 10: "has"}


def test_a_row_past_mysqls_last_range_is_rejected(mysql, tmp_path):
    mysql.sql("CREATE TABLE t (d date) PARTITION BY RANGE COLUMNS (d) (PARTITION p VALUES LESS THAN ('2024-05-02'))")
    run(tmp_path, [{"d": [date(2024, 5, 1), date(2024, 5, 2), None]}], mysql.write)
    assert bag(mysql.read()) == bag([(date(2024, 5, 1),), (None,)])
    assert rejected(tmp_path) == [({"d": "2024-05-02"}, "the table has no partition for it")]


@pytest.mark.parametrize("name", ["postgres", "mysql"])
@pytest.mark.parametrize("exists", [False, True])
def test_keys_that_differ_in_case_or_padding_never_share_a_row(name, exists, request, tmp_path):
    place = request.getfixturevalue(name)
    if exists and name == "postgres":
        place.sql(f"{TYPES}; CREATE TABLE t (k public.citext UNIQUE, v int)")
    elif exists:
        place.sql("CREATE TABLE t (k varchar(9) COLLATE utf8mb4_general_ci UNIQUE, v int)")
    alike = (lambda k: k.lower() if name == "postgres" else k.lower().rstrip().replace("á", "a")) if exists else str
    rng, tables, before, refused = random.Random(3), [], {}, 0
    with context(tmp_path, partitions=2) as ssc:
        place.write(latest(ssc.tableStream(tables, "k varchar, v bigint")))
        for batch in range(12):
            keys = rng.sample(["a", "A", "a ", "á", "b", "B", None], 4)
            changes = {key: rng.choice([-1, batch, batch]) for key in keys}
            tables.append(pa.table({"k": keys, "v": list(changes.values())}))
            ssc.step()
            now = {row["k"]: row["v"] for row in place.read()}
            wanted = {key: v for key, v in (before | changes).items() if v >= 0}
            assert now.items() <= wanted.items()
            for key in set(wanted) - set(now):  # Only a new key may be missing, and only for one that is like it.
                assert key not in before and alike(key) in {alike(other) for other in now if other}
                refused += 1
            before = now
    assert len(rejected(tmp_path)) == refused
    assert bool(refused) == exists


def test_under_a_publication_of_all_tables_ours_work_and_a_keyless_one_is_refused(postgres, tmp_path):
    postgres.sql(
        """CREATE TABLE theirs (k bigint UNIQUE, v bigint) PARTITION BY LIST (k);
        CREATE TABLE part PARTITION OF theirs DEFAULT; CREATE TABLE log (k bigint, v bigint)"""
    )

    def job(rows):
        postgres.write(latest(rows))
        postgres.write(latest(rows), "theirs")
        postgres.write(rows.groupBy().agg("count(*) AS n"), "total")
        postgres.write(rows, "log")

    tables = [{"k": [1, 2, None], "v": [1, 2, 3]}, {"k": [1, 2], "v": [4, -1]}]
    postgres.sql("CREATE PUBLICATION everything FOR ALL TABLES")
    try:
        with raises("INCOMPATIBLE_TARGET", "theirs .*is in a publication") as refusal:
            run(tmp_path, tables, job)
        assert not (tmp_path / "ckpt/commits").exists()
        follow(postgres, refusal)
        run(tmp_path, tables, job)
    finally:
        postgres.sql("DROP PUBLICATION everything")
    assert bag(postgres.read()) == bag(postgres.read("theirs")) == bag([(1, 4), (None, 3)])
    assert (postgres.read("total"), len(postgres.read("log"))) == ([{"n": 5}], 5)


@pytest.mark.parametrize("upserts", [False, True])
@pytest.mark.parametrize("exists", [False, True])
def test_missing_privileges_stop_the_start_and_the_grants_are_enough(served, exists, upserts, tmp_path):
    if exists:
        served.sql(f"CREATE TABLE t (id serial, k bigint {'UNIQUE' * upserts}, v bigint)")
    limited, _ = as_user(served)
    tables = [{"k": [1, 2], "v": [1, 2]}, {"k": [1, 2], "v": [3, -1]}]

    def job(rows):
        limited.write(latest(rows) if upserts else rows)

    with raises("INCOMPATIBLE_TARGET", "lacks privileges") as refusal:
        run(tmp_path, tables, job)
    assert not (tmp_path / "ckpt/commits").exists()
    follow(served, refusal)
    run(tmp_path, tables, job)
    assert sorted(row["v"] for row in served.read()) == ([3] if upserts else [-1, 1, 2, 3])


def test_one_missing_privilege_stops_the_start(served, tmp_path):
    run(tmp_path, [{"k": [1], "v": [1]}], lambda rows: served.write(latest(rows)))
    limited, user = as_user(served)
    is_postgres, tables = isinstance(served, places.Postgres), [{"k": [1], "v": [1]}, {"k": [1], "v": [-1]}]
    account = user if is_postgres else f"{user}@'127.0.0.1'"
    served.sql(
        f"GRANT {'USAGE ON SCHEMA ' + served.schema if is_postgres else 'CREATE TEMPORARY TABLES ON *'} TO {account}"
    )
    for table in ("t", "dstream_markers"):
        served.sql(f"GRANT SELECT, INSERT, UPDATE ON {table} TO {account}")
    with raises("INCOMPATIBLE_TARGET", "DELETE") as refusal:
        run(tmp_path, tables, lambda rows: limited.write(latest(rows)))
    follow(served, refusal)
    run(tmp_path, tables, lambda rows: limited.write(latest(rows)))
    assert served.read() == []


@pytest.mark.parametrize(
    ("policy", "upserts", "refusal", "kept"),
    [
        ("FOR INSERT WITH CHECK (v < 3)", False, None, [1, 2]),
        ("USING (k < 2)", True, None, [3]),
        ("USING (true) WITH CHECK (v < 3)", True, None, [2]),
        ("USING (v < 3)", True, "depends on v", [2, 3]),
        ("FOR INSERT WITH CHECK (true)", True, "no policy", [2, 3]),
        ("FOR SELECT USING (true)", False, "no policy", [1, 2, 3]),
    ],
)
def test_row_level_security_rejects_rows_or_stops_the_start(postgres, policy, upserts, refusal, kept, tmp_path):
    limited, user = as_user(postgres)
    postgres.sql(
        f"""CREATE TABLE t (k bigint, v bigint{", UNIQUE (k)" * upserts}); ALTER TABLE t ENABLE ROW LEVEL SECURITY;
        CREATE POLICY p ON t {policy}; GRANT ALL ON t TO {user}; GRANT ALL ON SCHEMA {postgres.schema} TO {user}"""
    )
    tables = [{"k": [1, 2], "v": [1, 2]}, {"k": [1], "v": [3]}]

    def job(rows):
        limited.write(latest(rows) if upserts else rows)

    if refusal:
        with raises("INCOMPATIBLE_TARGET", f"row-level security.*{refusal}") as raised:
            run(tmp_path, tables, job)
        follow(postgres, raised)
    run(tmp_path, tables, job)
    assert sorted(row["v"] for row in postgres.read()) == kept
    assert ["row-level security" in why for _, why in rejected(tmp_path)] == [True] * (not refusal)


def test_a_policy_may_rest_on_what_a_trigger_fills_in(postgres, tmp_path):
    limited, user = as_user(postgres)
    postgres.sql(
        f"""CREATE TABLE t (v bigint, owner text); ALTER TABLE t ENABLE ROW LEVEL SECURITY;
        CREATE POLICY p ON t USING (owner = current_user);
        CREATE FUNCTION own() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.owner = current_user; RETURN NEW; END';
        CREATE TRIGGER own BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION own();
        GRANT ALL ON t TO {user}; GRANT ALL ON SCHEMA {postgres.schema} TO {user}"""
    )
    run(tmp_path, [{"v": [1]}], limited.write)
    assert postgres.read() == [{"v": 1, "owner": user}]


def test_a_dot_asks_whether_a_schema_was_meant(served, tmp_path):
    url = served.url + f"?options=-csearch_path%3D{served.schema}" * isinstance(served, places.Postgres)
    name = f"{served.schema}.t"
    with context(tmp_path) as ssc, raises("INVALID_NAME", f"""(?s)'t' with schema='{served.schema}'.*'"{name}"'"""):
        ssc.tableStream([], "n int").toDatabase(url, name)

    def job(rows):
        rows.toDatabase(url, "t", schema=served.schema)
        rows.select("-n AS n").toDatabase(url, f'"{name}"')

    run(tmp_path, [{"n": [1]}], job)
    assert (served.read(), served.read(name)) == ([{"n": 1}], [{"n": -1}])


def test_a_cast_key_is_named_again(postgres, tmp_path):
    postgres.sql("CREATE TABLE t (k integer PRIMARY KEY, v bigint)")
    tables = [{"k": ["7", "8"], "v": [1, 1]}, {"k": ["7", "8"], "v": [2, -1]}]
    with raises("INCOMPATIBLE_TARGET", re.escape("""pass key=['k']: .withColumn('k', '"k"::bigint')""")):
        run(tmp_path, tables, lambda rows: postgres.write(latest(rows)))
    run(tmp_path, tables, lambda rows: postgres.write(latest(rows).withColumn("k", '"k"::bigint'), key=["k"]))
    assert postgres.read() == [{"k": 7, "v": 2}]


def test_a_missing_column_index_or_schema_is_made_by_the_remedy(served, tmp_path):
    served.sql("CREATE TABLE t (k bigint)")
    for fault in ("no column 'v'", "no unique index"):
        with raises("INCOMPATIBLE_TARGET", fault) as refusal:
            run(tmp_path, [{"k": [1], "v": [2]}], lambda rows: served.write(latest(rows)))
        follow(served, refusal)
    run(tmp_path, [{"k": [1], "v": [2]}], lambda rows: served.write(latest(rows)))
    assert served.read() == [{"k": 1, "v": 2}]
    if isinstance(served, places.Postgres):
        other = places.Postgres(served.url, f"{served.schema}_2")
        with raises("INCOMPATIBLE_TARGET", "schema .* does not exist") as refusal:
            run(tmp_path / "other", [{"k": [1]}], other.write)
        follow(served, refusal)
        run(tmp_path / "other", [{"k": [1]}], other.write)
        assert other.read() == [{"k": 1}]


@pytest.mark.parametrize("table", ["t", "dstream_markers"])
def test_an_engine_without_transactions_is_refused(mysql, table, tmp_path):
    run(tmp_path / "first", [{"n": [1]}], mysql.write)
    mysql.sql(f"ALTER TABLE {table} {'DROP PRIMARY KEY,' * (table != 't')} ENGINE = MyISAM")
    with raises("INCOMPATIBLE_TARGET", f"{table} is a MyISAM table") as refusal:
        run(tmp_path / "first", [{"n": [1]}, {"n": [2]}], mysql.write)
    follow(mysql, refusal)
    run(tmp_path / "first", [{"n": [1]}, {"n": [2]}], mysql.write)
    assert bag(mysql.read()) == bag([(1,), (2,)])


def test_mysql_gives_back_every_type_in_a_table_of_ours(mysql, tmp_path):
    values = {
        "true": 1,
        "255::utinyint": 255,
        "(-9223372036854775808)::bigint": -(2**63),
        "0.5::float": 0.5,
        "1.7976931348623157e308": math.nextafter(math.inf, 0),
        f"{10**37 + 1}::hugeint": 10**37 + 1,
        "'😀\\''\n'": "😀\\'\n",
        "'b'::enum('a', 'b')": "b",
        "''::blob": b"",
        "timestamp '9999-12-31 23:59:59.999999'": datetime.max,
        "timestamptz '2024-05-01 14:00:00+02'": NOON,
        "time '00:00:00.000001'": timedelta(microseconds=1),
        "['😀']": '["😀"]',
        "NULL": None,
    }
    run(tmp_path, [{"n": [1]}], lambda rows: mysql.write(rows.select(*(f"{v} AS c{n}" for n, v in enumerate(values)))))
    assert bag(mysql.read()) == bag([tuple(values.values())])


def test_an_upsert_into_mysql_never_scans_a_large_table(mysql, tmp_path):
    def rows_read():
        return sum(int(row["Value"]) for row in mysql.sql("SHOW GLOBAL STATUS LIKE 'Handler_read%'"))

    mysql.sql("CREATE TABLE t (a bigint, b varchar(9), n bigint, UNIQUE (a, b))")
    tables = [pa.table({"a": range(60_000), "b": [None, "x"] * 30_000}), pa.table({"a": [0, 1], "b": [None, "x"]})]
    with context(tmp_path) as ssc:
        mysql.write(ssc.tableStream(tables).groupBy("a", "b").agg("count(*) AS n"))
        ssc.step()
        before = rows_read()
        ssc.step()
        assert rows_read() - before < 10_000
    assert mysql.sql("SELECT count(*) AS c, sum(n) AS n FROM t") == [{"c": 60_000, "n": 60_002}]
