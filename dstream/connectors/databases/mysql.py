"""MySQL and MariaDB, through PyMySQL. Rows travel in long `INSERT`s, since `LOAD DATA LOCAL` only warns of bad values.

A statement such as `CREATE TABLE` commits the open transaction, so a batch's has none, and a start is safe to stop
after any of them. Named locks and temporary tables outlast a transaction, so they are released with its connection.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.databases import fitting
from dstream.connectors.databases.dialect import (
    CHANGES,
    KEYS,
    MARKERS,
    NUMBER,
    TRIED,
    Address,
    Check,
    SqlDialect,
    TableColumn,
    Target,
    chunks,
    mentioned,
    run,
)
from dstream.connectors.staged import Rule
from dstream.core import codes
from dstream.expr.database import json_text, literal, quote, quote_all
from dstream.expr.schemas import sql_type
from dstream.graph.graph import digest

_BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
_TYPES = {
    **{
        name.upper(): name
        for name in ("boolean", "tinyint", "smallint", "integer", "bigint", "float", "double", "date")
    },
    **{f"U{name.upper()}": f"{name} unsigned" for name in ("tinyint", "smallint", "integer", "bigint")},
    **dict.fromkeys(["TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP WITH TIME ZONE"], "datetime(6)"),
    "TIME": "time(6)",
    "BLOB": "longblob",
}
_PARSED = ("json", "uuid", "inet4", "inet6")
_EXACT = ("utf8mb4_0900_bin", "utf8mb4_nopad_bin")
"""The collation that tells all text apart, in MySQL and in MariaDB. `utf8mb4_bin` ignores trailing spaces."""

_NAME_CHARACTERS = 64
_KEY_BYTES = 3_072
_STATEMENT_BYTES = 1 << 19

_CONNECTION = {"connect_timeout": 10, "write_timeout": 60, "read_timeout": 600, "charset": "utf8mb4"}
_SESSION = """
    SET sql_mode = 'ANSI_QUOTES,STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION,NO_AUTO_VALUE_ON_ZERO', time_zone = '+00:00',
        innodb_lock_wait_timeout = 10, lock_wait_timeout = 10, max_sort_length = 8192, sql_safe_updates = 0,
        optimizer_switch = 'materialization=off'"""
_PASSING = {1021, 1040, 1047, 1053, 1114, 1180, 1203, 1205, 1213, 1226, 1290, 1317, 1792, 1836, 1927, 4031}
"""Full, too busy, shutting down, lock time-out, deadlock, read-only (as in a failover), and killed."""
_LOST = {2003, 2006, 2013}
_DENIED = {1044, 1142, 1143}
_NOT_KILLED = {1094, 1095}

_OF_TABLE = "table_schema = coalesce(%s, database()) AND table_name = %s"
_COLUMNS = f"""
    SELECT column_name, data_type, column_type, is_nullable = 'NO', column_default IS NOT NULL, extra,
        generation_expression, collation_name, ordinal_position
    FROM information_schema.columns WHERE {_OF_TABLE} ORDER BY ordinal_position"""
_UNIQUE_KEYS = f"""
    SELECT index_name, column_name, sub_part IS NULL AND index_type = 'BTREE'
    FROM information_schema.statistics WHERE {_OF_TABLE} AND non_unique = 0"""
_ENGINE = f"SELECT engine FROM information_schema.tables WHERE {_OF_TABLE}"
_CONSTRAINTS = (
    f"""SELECT constraint_name, check_clause FROM information_schema.table_constraints
        JOIN information_schema.check_constraints USING (constraint_schema, constraint_name)
        WHERE {_OF_TABLE} AND constraint_type = 'CHECK' AND enforced = 'YES'""",
    """SELECT constraint_name, check_clause FROM information_schema.check_constraints
        WHERE constraint_schema = coalesce(%s, database()) AND table_name = %s""",
)
_LAST_RANGE = f"""
    SELECT partition_expression, partition_description FROM information_schema.partitions
    WHERE {_OF_TABLE} AND partition_method LIKE 'RANGE%%' ORDER BY partition_ordinal_position DESC LIMIT 1"""
_TRIGGERS = """
    SELECT 1 FROM information_schema.triggers WHERE action_timing = 'BEFORE' AND event_manipulation = 'INSERT'
        AND event_object_schema = coalesce(%s, database()) AND event_object_table = %s"""


class MySql(SqlDialect):
    """Its sessions quote names as the standard does, refuse what does not fit, and are in UTC."""

    def engine(self, address: Address) -> Any:
        import sqlalchemy

        engine = address.engine(_CONNECTION, isolation_level="READ COMMITTED", pool_pre_ping=True)
        sqlalchemy.event.listen(engine, "connect", lambda connection, _: connection.query(_SESSION), insert=True)
        sqlalchemy.event.listen(engine, "reset", _release)
        return engine

    def begin(self, db: Any, writer: str, *, starting: bool) -> None:
        lock = f"dstream {digest(writer)}"
        # An older driver that froze or vanished inside this sink's transaction would hold the marker for good.
        if starting and (holder := db.exec_driver_sql("SELECT is_used_lock(%s)", (lock,)).scalar()):
            with _catching(_NOT_KILLED):
                run(db, f"KILL {holder}")
        for name in (lock, "dstream") if starting else (lock,):
            if not db.exec_driver_sql("SELECT get_lock(%s, 10)", (name,)).scalar():
                raise db.dialect.loaded_dbapi.OperationalError(1205, f"another connection holds the lock {name!r}")

    def is_outage(self, error: Any) -> bool:
        code = error.args[0] if error.args else 0
        return code in (0, *_PASSING, *_LOST) and "CERTIFICATE" not in str(error)

    @contextlib.contextmanager
    def authorized(self, db: Any, target: Target, *, reads: bool) -> Iterator[None]:
        with _catching(_DENIED) as denials:
            yield
        for error in denials:
            user, default = run(db, "SELECT current_user(), database()").one()
            account = "@".join(map(_backquoted, user.rsplit("@", 1)))
            changing = ", UPDATE, DELETE" * (target.key is not None)
            place = _backquoted(target.namespace or default)
            grants = [
                f"CREATE, SELECT, INSERT{changing} ON {place}.{_backquoted(target.name)}",
                f"CREATE, SELECT, INSERT, UPDATE ON {place}.{MARKERS}",
                f"CREATE TEMPORARY TABLES ON {_backquoted(default)}.*",
            ]
            raise codes.INCOMPATIBLE_TARGET(
                f"the user lacks privileges that writing to {target.shown} needs: {error.args[1]}.",
                f"As an administrator, run: {'; '.join(f'GRANT {grant} TO {account}' for grant in grants)}",
            )

    def check(self, names: Sequence[str], columns: pa.Schema) -> None:
        for name in (n for n in names if len(n) > _NAME_CHARACTERS or n.endswith(" ") or max(n) > "\uffff"):
            raise codes.INVALID_NAME(
                f"MySQL cannot use {name!r} as a name.",
                f"Give it up to {_NAME_CHARACTERS} characters, with no emoji and no space at the end.",
            )

    def fold(self, name: str) -> str:
        return name.lower()

    def shown(self, name: str) -> str:
        return _backquoted(name)

    def type_of(self, field: pa.Field) -> str:
        kind = field.type
        if pa.types.is_decimal(kind):
            return f"decimal({kind.precision},{kind.scale})"
        if fitting.is_text(kind) or pa.types.is_null(kind):
            return "longtext"
        if found := "json" if pa.types.is_nested(kind) else _TYPES.get(sql_type(kind)):
            return found
        raise codes.UNSUPPORTED_TYPE(
            f"MySQL has no type that holds all of {field.name}, which is {sql_type(kind).lower()}.",
            f"Cast it first, as in {field.name}::{'timestamp' if pa.types.is_timestamp(kind) else 'varchar'}.",
        )

    def create(self, db: Any, target: Target) -> None:
        """An index has room for so many bytes, which the key's columns of text share."""
        key, types = target.key or (), {field.name: self.type_of(field) for field in target.fields}
        long = [name for name in key if types[name] in ("longtext", "longblob", "json")]
        for name in long:
            share = (_KEY_BYTES - 20 * (len(key) - len(long))) // len(long)
            types[name] = f"varbinary({share})" if types[name] == "longblob" else f"varchar({share // 4})"
        parts = [
            *(f"{quote(name)} {kind}" for name, kind in types.items()),
            *[f"UNIQUE ({quote_all(key)})"] * bool(key),
        ]
        options = f"ENGINE = InnoDB ROW_FORMAT = DYNAMIC COLLATE {_EXACT[db.dialect.is_mariadb]}"
        run(db, f"CREATE TABLE {target.sql} ({', '.join(parts)}) {options}")

    def rules(self, columns: pa.Schema, key: Sequence[str]) -> list[Rule]:
        floats = (field.name for field in columns if pa.types.is_floating(field.type))
        return [Rule([name], f"NOT isfinite({quote(name)})", f"{name} is NaN or infinite") for name in floats]

    def inspect(self, db: Any, target: Target) -> list[Rule]:
        for name in (target.name, MARKERS):
            for [engine] in db.exec_driver_sql(_ENGINE, (target.namespace, name)).all():
                if engine != "InnoDB":
                    table = ".".join(map(_backquoted, filter(None, [target.namespace, name])))
                    raise codes.INCOMPATIBLE_TARGET(
                        f"{name} is {f'a {engine} table' if engine else 'a view'}, so a batch for {target.shown} "
                        "might not be written whole and once.",
                        f"Run: ALTER TABLE {table} ENGINE = InnoDB" if engine else "Write to the table behind it.",
                    )
        most = run(db, "SELECT @@max_allowed_packet").scalar() // 2 - 100 * len(target.fields) - _KEY_BYTES
        long = [f for f in target.fields if self.type_of(f) in ("longtext", "longblob", "json")]
        sizes = ", ".join(fitting.size(field.name, field.type, _text(field)) for field in long)
        why = f"the row is over {most:,} bytes long, which is about half of the server's max_allowed_packet"
        return [Rule([field.name for field in long], f"list_sum([{sizes}]) > {most}", why)] if long else []

    def fit(self, field: pa.Field, column: TableColumn) -> list[Rule] | None:
        kind, name, base, shown = field.type, field.name, column.wide, column.type
        numbers = [int(digits) for digits in re.findall(r"\d+", shown)] if base != "enum" else []
        if pa.types.is_null(kind) or (pa.types.is_boolean(kind) and base in (*_BITS, "bit")):
            return []
        if base in _BITS:
            return fitting.integer(field, _BITS[base], shown, signed="unsigned" not in shown)
        if base == "decimal" and (rules := fitting.decimal(field, numbers[0], numbers[1], shown)) is not None:
            return rules + [Rule([name], f"{quote(name)} < 0", f"{name} is negative")] * ("unsigned" in shown)
        if shown == "double":
            return fitting.double(field, shown)
        if base in ("datetime", "timestamp") and (pa.types.is_timestamp(kind) or pa.types.is_date(kind)):
            unfit = f"NOT ({quote(name)} >= timestamp '1970-01-01 00:00:01' AND {quote(name)} < '2038-01-19')"
            rules = [Rule([name], unfit, f"{name} is out of range for a column of type {shown}")] * (base != "datetime")
            return rules + fitting.seconds(field, numbers[0] if "(" in shown else 0, shown)
        if base == "time" and pa.types.is_time(kind):
            return fitting.seconds(field, numbers[0] if "(" in shown else 0, shown)
        if pa.types.is_binary(kind) or fitting.is_text(kind) or pa.types.is_nested(kind):
            return _fit_bytes(field, column, numbers)
        return [] if self.type_of(field) == shown else None

    def stream_type(self, column: TableColumn) -> str | None:
        if found := re.match(r"decimal\((\d+),(\d+)\)", column.type):
            return f"decimal({min(int(found[1]), 38)},{found[2]})"
        if column.wide in _BITS:
            return "bigint"
        if column.collate or column.wide in _PARSED:
            return None if column.wide == "set" else "varchar"
        same = {name: name for name in ("float", "double", "date", "time", "timestamp")}
        return {**same, "datetime": "timestamp"}.get(column.type if column.wide in ("float", "double") else column.wide)

    def columns(self, db: Any, target: Target) -> list[TableColumn]:
        found = db.exec_driver_sql(_COLUMNS, (target.namespace, target.name))
        return [
            TableColumn(
                name,
                shown,
                bool(not_null),
                bool(has_default or generated or "auto_increment" in extra),
                position=position,
                wide=base,
                generated=generated or None,
                collate=f" COLLATE {collation}" if collation else "",
                is_loose=collation not in (None, *_EXACT) and base != "enum",
            )
            for name, base, shown, not_null, has_default, extra, generated, collation, position in found
        ]

    def unique_keys(self, db: Any, target: Target) -> list[set[str]]:
        parts = db.exec_driver_sql(_UNIQUE_KEYS, (target.namespace, target.name)).all()
        indexes = {index for index, *_ in parts} - {index for index, name, whole in parts if not (name and whole)}
        return [{name for index, name, _ in parts if index == each} for each in indexes]

    def index_remedy(self, target: Target) -> str:
        """A column of a type such as `text` cannot be indexed whole."""
        columns = [target.given[name] for name in target.key or ()]
        long = [column.name for column in columns if re.search("text|blob|json", column.wide)]
        if long:
            return f"Make {', '.join(long)} a varchar or varbinary, and add a unique index on the key."
        return super().index_remedy(target)

    def value_checks(self, field: pa.Field, column: TableColumn, *, is_key: bool) -> list[Check]:
        name, sent = column.name, f"_ds_{column.position}"
        if column.wide == "json":
            return [Check({name}, f"NOT json_valid({sent})", f"{name} is not valid JSON")]
        if not _is_converted(column):
            return []
        changed = f"CAST(CONVERT({quote(name)} USING utf8mb4) AS BINARY) <> CAST({sent} AS BINARY)"
        if column.collate:
            return [Check({name}, changed, f"{name} has a character that {_charset(column)} lacks")]
        invalid = Check({name}, f"{quote(name)} IS NULL AND {sent} IS NOT NULL", f"{name} is not a valid {column.wide}")
        return [
            invalid,
            *[Check({name}, changed, f"{name} is a key, and is not spelled as the table spells it")] * is_key,
        ]

    def row_checks(self, db: Any, target: Target) -> list[Check]:
        named, given = (target.namespace, target.name), {column.name for column in target.given.values()}
        if db.exec_driver_sql(_TRIGGERS, named).first():  # It may change the row.
            return []
        checks = []
        for name, clause in db.exec_driver_sql(_CONSTRAINTS[db.dialect.is_mariadb], named).all():
            holds = clause if db.dialect.is_mariadb else re.sub(r"\\(.)", r"\1", clause)  # MySQL escapes it again.
            if (columns := mentioned(holds, target.columns)) <= given:
                checks.append(Check(columns, f"NOT ({holds})", f"the row violates check constraint {quote(name)}"))
        for value, bound in db.exec_driver_sql(_LAST_RANGE, named).all():
            if "MAXVALUE" not in bound and (columns := mentioned(value, target.columns)) <= given:
                checks.append(Check(columns, f"({value}) >= ({bound})", "the table has no partition for it"))
        return checks

    def evaluate(self, db: Any, target: Target, checks: Sequence[Check], rows: pa.Table) -> Sequence[Any]:
        read = set[str]().union(*(check.columns for check in checks))
        given = {name: column for name, column in target.given.items() if column.name in read}
        sent = rows.select([*given, NUMBER]).rename_columns([*(f"_ds_{c.position}" for c in given.values()), NUMBER])
        as_text = {"type": "longtext", "wide": "longtext", "collate": " COLLATE utf8mb4_bin"}
        columns = [*(c._replace(**as_text) if _is_converted(c) else c for c in given.values()), None]  # type: ignore[arg-type]
        run(db, f"CREATE TEMPORARY TABLE {TRIED} ({self.define_like(sent.schema, columns)})")
        self.load(db, TRIED, sent, columns)
        values = ", ".join(["s.*", *(f"{_converted(column)} AS {quote(column.name)}" for column in given.values())])
        cases = " ".join(f"WHEN {check.unfit} THEN {at}" for at, check in enumerate(checks))
        judged = f"SELECT {NUMBER}, CASE {cases} END AS failed FROM (SELECT {values} FROM {TRIED} s) t"
        found = run(db, f"SELECT * FROM ({judged}) j WHERE failed IS NOT NULL").all()
        self.drop(db, TRIED)
        return [(number, checks[at].why) for number, at in found]

    def like(self, field: pa.Field, column: TableColumn) -> str:
        return f"{column.type}{column.collate} NULL"

    def exact(self, sql: str) -> str:
        return f"CAST({sql} AS BINARY)"

    def analyze(self, db: Any, table: str) -> None:
        """`ANALYZE` would commit. The statements fix the order of their joins instead."""

    def drop(self, db: Any, table: str) -> None:
        run(db, f"DROP TEMPORARY TABLE {table}")

    def delete(self, table: str, chosen: str, alike: str, same: str, valued: Sequence[str]) -> str:
        return f"DELETE t FROM {CHANGES} c STRAIGHT_JOIN {table} t ON {same} WHERE {chosen}"

    def update(self, table: str, chosen: str, same: str, names: Sequence[str]) -> str:
        values = ", ".join(f"t.{name} = c.{name}" for name in names)
        return f"UPDATE {CHANGES} c STRAIGHT_JOIN {table} t ON {same} SET {values} WHERE {chosen}"

    def load(self, db: Any, table: str, rows: pa.Table, columns: Sequence[TableColumn | None]) -> None:
        head = f"INSERT INTO {table} ({quote_all(rows.column_names)}) VALUES (".encode()
        for chunk in chunks(rows, [f"coalesce({sql}, 'NULL')" for sql in map(_literal, rows.schema, columns)]):
            lines = pc.binary_join_element_wise(pc.binary_join_element_wise(*chunk.columns, ","), "", "),(")
            lines = lines.cast(pa.large_binary()).combine_chunks()
            offsets = np.frombuffer(lines.buffers()[1], np.int64)[lines.offset : lines.offset + len(lines) + 1]
            data, start = memoryview(lines.buffers()[2]), 0
            while start < len(lines):
                end = max(start + 1, int(np.searchsorted(offsets, offsets[start] + _STATEMENT_BYTES)) - 1)
                db.connection.driver_connection.query(head + data[offsets[start] : offsets[end] - len(",(")])
                start = end


def _release(connection: Any, *_: Any) -> None:
    connection.query(f"DROP TEMPORARY TABLE IF EXISTS {CHANGES}, {TRIED}, {KEYS}")
    connection.query("DO release_all_locks()")


def _fit_bytes(field: pa.Field, column: TableColumn, numbers: Sequence[int]) -> list[Rule] | None:
    name, base, text, is_binary = field.name, column.wide, _text(field), pa.types.is_binary(field.type)
    length = fitting.size(name, field.type, text)
    if found := re.fullmatch("(tiny||medium|long)blob" if is_binary else "(tiny||medium|long)text", base):
        most = 256 ** (["tiny", "", "medium", "long"].index(found[1]) + 1) - 1
        return [Rule([name], f"{length} > {most}", f"{name} is over {most:,} bytes long")] * (found[1] != "long")
    if is_binary:
        sign, fault = (">", "is over") if base == "varbinary" else ("<>", "is not")
        if base not in ("binary", "varbinary"):
            return None
        return [
            Rule([name], f"octet_length({quote(name)}) {sign} {numbers[0]}", f"{name} {fault} {numbers[0]} bytes long")
        ]
    if base in ("char", "varchar"):
        rules = fitting.characters(field, numbers[0], is_padded=base == "char")
        return [rule._replace(unfit=rule.unfit.replace(f"{quote(name)}::varchar", text)) for rule in rules]
    if base == "enum" and fitting.is_text(field.type):
        labels = re.findall(r"'((?:[^']|'')*)'", column.type)
        allowed = ", ".join(literal(label.replace("''", "'").replace("\\\\", "\\")) for label in labels)
        return [Rule([name], f"{text} NOT IN ({allowed})", f"{name} is not a value of the column's enum")]
    return [] if base in _PARSED else None


def _text(field: pa.Field) -> str:
    name = quote(field.name)
    return json_text(name, field.type) if pa.types.is_nested(field.type) else f"{name}::varchar"


def _literal(field: pa.Field, column: TableColumn | None) -> str:
    """DuckDB's SQL for a value as a constant of MySQL's."""
    name, kind = quote(field.name), field.type
    if pa.types.is_binary(kind):
        return f"'X''' || hex({name}) || ''''"
    if pa.types.is_floating(kind) and not (column and column.wide == "decimal"):
        return f"{name}::double::varchar"
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind) or pa.types.is_boolean(kind):
        return f"{name}::varchar"
    if pa.types.is_temporal(kind):
        return f"'''' || {name}{'::timestamp' * pa.types.is_timestamp(kind)}::varchar || ''''"
    return rf"'''' || replace(replace({_text(field)}, '\', '\\'), '''', '''''') || ''''"


def _charset(column: TableColumn) -> str:
    return column.collate.removeprefix(" COLLATE ").partition("_")[0]


def _is_converted(column: TableColumn) -> bool:
    """Whether the column may fail to hold a text of a length that it allows."""
    return column.wide in _PARSED or (_charset(column) not in ("", "utf8mb4") and column.wide != "enum")


def _converted(column: TableColumn) -> str:
    sent = f"_ds_{column.position}"
    if column.wide == "json":
        return f"CAST(if(json_valid({sent}), {sent}, NULL) AS JSON)"
    if not _is_converted(column):
        return sent
    return (
        f"CONVERT({sent} USING {_charset(column)}){column.collate}"
        if column.collate
        else f"CAST({sent} AS {column.wide})"
    )


def _backquoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


@contextlib.contextmanager
def _catching(numbers: set[int]) -> Iterator[list[Any]]:
    """Gives a list that gets the server's error, if it has one of these numbers."""
    from sqlalchemy.exc import DBAPIError

    caught: list[Any] = []
    try:
        yield caught
    except DBAPIError as error:
        if error.orig is None or error.orig.args[0] not in numbers:
            raise
        caught.append(error.orig)
