"""PostgreSQL, through psycopg. Rows travel as CSV in a `COPY`."""

import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from dstream.connectors.databases.dialect import Address, SqlDialect, TableColumn, chunks, run, within
from dstream.connectors.staged import Rule
from dstream.core import codes
from dstream.expr.database import json_text, quote, quote_all
from dstream.expr.schemas import sql_type

_TYPES = {
    "BOOLEAN": "boolean",
    **dict.fromkeys(["TINYINT", "UTINYINT", "SMALLINT"], "smallint"),
    **dict.fromkeys(["USMALLINT", "INTEGER"], "integer"),
    **dict.fromkeys(["UINTEGER", "BIGINT"], "bigint"),
    "UBIGINT": "numeric(20,0)",
    "FLOAT": "real",
    "DOUBLE": "double precision",
    "VARCHAR": "text",
    "BLOB": "bytea",
    "DATE": "date",
    "TIME": "time without time zone",
    **dict.fromkeys(["TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS"], "timestamp without time zone"),
    "TIMESTAMP WITH TIME ZONE": "timestamp with time zone",
    "INTERVAL": "interval",
}
_WIDER = {("real", "double precision"), ("jsonb", "json"), ("text", "character varying")}
_BITS = {"smallint": 16, "integer": 32, "bigint": 64}

_NAME_BYTES = 63
_KEY_BYTES = 2_400  # An index entry holds 2,704.
_ROW_BYTES = 100_000_000  # A line of COPY holds 1 GB, and a jsonb value 256 MB.
_PAGE_BYTES = 7_900  # What cannot be moved out of a row must fit in a page, beside its header.

_CONNECTION = {"connect_timeout": 10, "keepalives_idle": 30, "tcp_user_timeout": 60_000, "prepare_threshold": None}
_REFUSED = re.compile(
    r"authentication failed|no password|does not exist|pg_hba|permission denied|not permitted|invalid"
)
_PASSING_STATES = ("08", "25006", "40", "53", "55P03", "57")
"""Connection, read-only (as in a failover), deadlock, resources, lock time-out, and shut-down or cancellation."""

_BEGIN = """
    SELECT set_config('application_name', %s, true), set_config('lock_timeout', '10s', true),
        set_config('IntervalStyle', 'postgres', true),
        CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""
_END_OTHERS = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = %s AND usename = current_user AND pid <> pg_backend_pid()"""
_COLUMNS = """
    SELECT attname, format_type(atttypid, atttypmod), attnotnull, atthasdef OR attidentity <> ''
    FROM pg_attribute WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped"""
_UNIQUE_KEYS = """
    SELECT array_agg(attname::text) FROM pg_index
    JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY((indkey::int2[])[:indnkeyatts - 1])
    WHERE indrelid = to_regclass(%s) AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
    GROUP BY indexrelid"""


class Postgres(SqlDialect):
    """Settings last for one transaction only, so a connection may be shared through a pooler."""

    def engine(self, address: Address) -> Any:
        options = {"isolation_level": "READ COMMITTED", "pool_pre_ping": True, "client_encoding": "utf8"}
        return address.engine(_CONNECTION, **options)

    def begin(self, db: Any, writer: str, *, starting: bool) -> None:
        db.exec_driver_sql(_BEGIN, (writer,))
        if starting:
            # An older driver that froze or vanished inside this sink's transaction would hold the marker for good.
            db.exec_driver_sql(_END_OTHERS, (writer,))
            run(db, "SELECT pg_advisory_xact_lock(hashtext('dstream'))")
            if (encoding := run(db, "SHOW server_encoding").scalar()) not in ("UTF8", "SQL_ASCII"):
                raise codes.INCOMPATIBLE_TARGET(
                    f"the database's encoding, {encoding}, cannot hold all text.", "Use one in UTF8."
                )

    def is_outage(self, error: Any) -> bool:
        import psycopg

        if error.sqlstate is None:  # libpq gives no code for a failure to connect.
            return isinstance(error, psycopg.OperationalError) and not _REFUSED.search(str(error))
        return error.sqlstate.startswith(_PASSING_STATES)

    def check(self, names: Sequence[str], columns: pa.Schema) -> None:
        for name in (name for name in names if len(name.encode()) > _NAME_BYTES):
            raise codes.INVALID_NAME(f"PostgreSQL would cut the name {name!r} to {_NAME_BYTES} bytes.", "Shorten it.")
        if sum(8 if _is_small(field.type) else 24 for field in columns) > _PAGE_BYTES:
            raise codes.LIMIT_EXCEEDED(
                f"a row of these {len(columns)} columns may not fit in PostgreSQL.", "Put some in a struct."
            )

    def type_of(self, field: pa.Field) -> str:
        kind = field.type
        if pa.types.is_decimal(kind):
            return f"numeric({kind.precision},{kind.scale})"
        if found := "jsonb" if pa.types.is_nested(kind) else _TYPES.get(sql_type(_plain(kind))):
            return found
        raise codes.UNSUPPORTED_TYPE(
            f"PostgreSQL has no type that holds all of {field.name}, which is {sql_type(kind).lower()}.",
            f"Cast it first, as in {field.name}::{'timestamp' if pa.types.is_timestamp(kind) else 'varchar'}.",
        )

    def rules(self, columns: pa.Schema, key: Sequence[str]) -> list[Rule]:
        rules, sizes = [], {}
        for field in columns:
            name, kind, text = field.name, self.type_of(field), f"({self._text(field)})::varchar"
            if kind == "text":
                rules.append(Rule([name], f"contains({text}, chr(0))", f"{name} holds a NUL character"))
            if kind == "jsonb":
                nul = rf"contains(replace({text}, '\\', ''), '\u0000')"
                rules.append(Rule([name], nul, f"{name} holds a NUL character"))
            if kind in ("text", "jsonb", "bytea"):
                length = f"octet_length({quote(name)})" if kind == "bytea" else f"strlen({text})"
                sizes[name] = f"coalesce({length}, 0)"
        for what, names, most in (("key", key, _KEY_BYTES), ("row", columns.names, _ROW_BYTES)):
            if sized := [name for name in names if name in sizes]:
                unfit = f"{' + '.join(sizes[name] for name in sized)} > {most}"
                rules.append(Rule(sized, unfit, f"the {what} is over {most:,} bytes long"))
        return rules

    def fit(self, field: pa.Field, column: TableColumn) -> list[Rule] | None:
        wanted, name = self.type_of(field), field.name
        if column.type == wanted or (wanted, column.type) in _WIDER or pa.types.is_null(field.type):
            return []
        if wanted == "text" and (found := re.fullmatch(r"character varying\((\d+)\)", column.type)):
            return [Rule([name], f"length({quote(name)}) > {found[1]}", f"{name} is over {found[1]} characters long")]
        if not (pa.types.is_integer(field.type) or pa.types.is_decimal(field.type)):
            return None
        scale = getattr(field.type, "scale", 0)
        if (bits := _BITS.get(column.type)) and not scale:
            return [within(field, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, column.type)]
        if (found := re.fullmatch(r"numeric\((\d+),(\d+)\)", column.type)) and int(found[2]) >= scale:
            digits = int(found[1]) - int(found[2])
            most = f"{'9' * digits}.{'9' * scale}".rstrip(".") or "0"
            is_wider = digits >= getattr(field.type, "precision", 20) - scale
            return [] if is_wider else [within(field, f"-{most}", most, column.type)]
        return [] if column.type == "numeric" else None

    def columns(self, db: Any, table: str) -> list[TableColumn]:
        return [TableColumn(*row) for row in db.exec_driver_sql(_COLUMNS, (table,))]

    def unique_keys(self, db: Any, table: str) -> list[set[str]]:
        return [set(names) for [names] in db.exec_driver_sql(_UNIQUE_KEYS, (table,))]

    def load(self, db: Any, table: str, rows: pa.Table) -> None:
        from pyarrow import csv

        statement = f"COPY {table} ({quote_all(rows.column_names)}) FROM STDIN (FORMAT csv)"
        with db.connection.driver_connection.cursor() as cursor, cursor.copy(statement) as copy:
            for chunk in chunks(rows, [self._text(field) for field in rows.schema]):
                buffer = pa.BufferOutputStream()
                csv.write_csv(chunk, buffer, csv.WriteOptions(include_header=False))
                copy.write(memoryview(buffer.getvalue()))

    def _text(self, field: pa.Field) -> str:
        """SQL for what Arrow's CSV writer does not spell as PostgreSQL reads it, or spells slowly."""
        name, kind = quote(field.name), field.type
        if pa.types.is_nested(kind):
            return json_text(name, kind)
        if pa.types.is_binary(kind):
            return rf"'\x' || hex({name})"
        if pa.types.is_date(kind) or (pa.types.is_timestamp(kind) and kind.tz is None):
            return name
        return f"{name}::varchar" if pa.types.is_temporal(kind) or kind != _plain(kind) else name


def _plain(kind: pa.DataType) -> pa.DataType:
    return pa.string() if pa.types.is_dictionary(kind) or pa.types.is_null(kind) else kind


def _is_small(kind: pa.DataType) -> bool:
    return pa.types.is_primitive(kind) and not pa.types.is_interval(kind) and kind != pa.uint64()
