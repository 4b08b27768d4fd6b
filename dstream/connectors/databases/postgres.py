"""PostgreSQL, through psycopg. Rows travel as CSV in a `COPY`."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from dstream.connectors.databases import fitting, postgres_access, postgres_checks
from dstream.connectors.databases.dialect import (
    CHANGES,
    NUMBER,
    TRIED,
    Address,
    Check,
    SqlDialect,
    TableColumn,
    Target,
    chunks,
    run,
)
from dstream.connectors.staged import Rule, in_range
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
_STREAM_TYPES = {
    **{name: stream.lower() for stream, name in _TYPES.items()},
    **dict.fromkeys(["smallint", "integer", "bigint"], "bigint"),
    **dict.fromkeys(["character varying", "character"], "varchar"),
    "timestamp without time zone": "timestamp",
    "numeric": "decimal(38,10)",
}
_PARSED = ("E", "G", "I", "R", "U")
"""The categories of types that take text and never cut it: enums, shapes, addresses, ranges, and such as `uuid`."""
_LONG = ("text", "jsonb", "bytea")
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
        set_config('IntervalStyle', 'postgres', true), set_config('standard_conforming_strings', 'on', true),
        CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""
_END_OTHERS = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = %s AND usename = current_user AND pid <> pg_backend_pid()"""
_COLUMNS = """
    WITH RECURSIVE layers AS (
        SELECT attnum AS number, atttypid AS type, atttypmod AS modifier, false AS is_array
        FROM pg_attribute WHERE attrelid = to_regclass(%(table)s) AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT number, greatest(typbasetype, CASE typtype WHEN 'b' THEN typelem END),
            CASE typtype WHEN 'd' THEN typtypmod ELSE modifier END, is_array OR typtype = 'b'
        FROM layers JOIN pg_type ON oid = type WHERE typtype = 'd' OR typcategory = 'A'
    )
    SELECT attname, format_type(type, modifier), attnotnull OR outermost.typnotnull,
        atthasdef OR attidentity <> '' OR outermost.typdefaultbin IS NOT NULL, attnum, format_type(atttypid, atttypmod),
        format_type(type, -1) || CASE WHEN is_array THEN '[]' ELSE '' END,
        CASE innermost.typname WHEN 'citext' THEN 'U' ELSE innermost.typcategory::text END,
        coalesce(pg_get_expr(adbin, adrelid), pg_get_expr(outermost.typdefaultbin, 0)),
        CASE WHEN attgenerated <> '' THEN pg_get_expr(adbin, adrelid) END, attidentity::text,
        coalesce(' COLLATE ' || collnamespace::regnamespace::text || '.' || quote_ident(collname), ''),
        innermost.typname = 'citext' OR collisdeterministic IS FALSE
    FROM layers JOIN pg_type innermost ON innermost.oid = type AND typtype <> 'd' AND typcategory <> 'A'
    JOIN pg_attribute ON attrelid = to_regclass(%(table)s) AND attnum = number
    JOIN pg_type outermost ON outermost.oid = atttypid
    LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
    LEFT JOIN pg_collation ON pg_collation.oid = attcollation
    ORDER BY attnum"""
_INDEXES = """
    SELECT relname::text, array_agg(attname::text) FROM pg_index
    JOIN pg_class ON pg_class.oid = indexrelid AND relam = (SELECT oid FROM pg_am WHERE amname = 'btree')
    JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY(indkey)
    WHERE indrelid = to_regclass(%s) AND indpred IS NULL GROUP BY relname"""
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

    @contextlib.contextmanager
    def authorized(self, db: Any, target: Target, *, reads: bool) -> Iterator[None]:
        postgres_access.check_privileges(db, target, reads=reads)
        yield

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
            name, kind, text = field.name, self.type_of(field), f"({_text(quote(field.name), field.type)})::varchar"
            if kind == "text":
                rules.append(Rule([name], f"contains({text}, chr(0))", f"{name} holds a NUL character"))
            if kind == "jsonb":
                nul = rf"contains(replace({text}, '\\', ''), '\u0000')"
                rules.append(Rule([name], nul, f"{name} holds a NUL character"))
            if kind in _LONG:
                sizes[name] = fitting.size(name, field.type, text)
        for what, names, most in (("key", key, _KEY_BYTES), ("row", columns.names, _ROW_BYTES)):
            if sized := [name for name in names if name in sizes]:
                unfit = f"{' + '.join(sizes[name] for name in sized)} > {most}"
                rules.append(Rule(sized, unfit, f"the {what} is over {most:,} bytes long"))
        return rules

    def create(self, db: Any, target: Target) -> None:
        """With no primary key, a publication would forbid updates. It costs nothing unless the log is logical."""
        super().create(db, target)
        run(db, f"ALTER TABLE {target.sql} REPLICA IDENTITY FULL")

    def fit(self, field: pa.Field, column: TableColumn) -> list[Rule] | None:
        kind, shown = field.type, column.type
        base, numbers = re.sub(r"\(.*\)", "", shown), [int(n) for n in re.findall(r"(?<=[(,])-?\d+", shown)]
        if pa.types.is_null(kind):
            return []
        if column.wide.endswith("[]"):
            return self._fit_elements(field, column) if _is_list(kind) else None
        if pa.types.is_nested(kind):
            return [] if base in ("json", "jsonb") else None
        if fitting.is_text(kind):
            if base in ("character varying", "character") and numbers:
                return fitting.characters(field, numbers[0], is_padded=base == "character")
            return [] if base in ("text", "character varying") or _is_parsed(column) else None
        if base in _BITS:
            return fitting.integer(field, _BITS[base], shown)
        if base == "numeric":
            return (
                fitting.decimal(field, numbers[0], numbers[1], shown)
                if numbers
                else []
                if fitting.is_number(kind)
                else None
            )
        if base == "double precision":
            return fitting.double(field, shown)
        is_instant = base.startswith("timestamp with") and (pa.types.is_timestamp(kind) or pa.types.is_date(kind))
        if is_instant or base == self.type_of(field):
            return fitting.seconds(field, numbers[0], shown) if numbers else []
        return None

    def _fit_elements(self, field: pa.Field, column: TableColumn) -> list[Rule] | None:
        """Within the lambda, the column's name stands for an element."""
        element, name = field.with_type(field.type.value_type), quote(field.name)
        inner = column if _is_dimension(element.type, column) else column._replace(wide=column.wide[:-2])
        if (rules := self.fit(element, inner)) is None:
            return None
        rules += in_range(element)
        return [r._replace(unfit=f"list_bool_or(list_transform({name}, lambda {name}: {r.unfit}))") for r in rules]

    def stream_type(self, column: TableColumn) -> str | None:
        found = _STREAM_TYPES.get(re.sub(r"\(.*\)", "", column.type), "varchar" if _is_parsed(column) else None)
        if numbers := re.fullmatch(r"numeric\((\d+),(\d+)\)", column.type):
            found = f"decimal({min(int(numbers[1]), 38)},{min(int(numbers[2]), 38)})"
        return found and found + "[]" * column.wide.endswith("[]")

    def columns(self, db: Any, target: Target) -> list[TableColumn]:
        return [TableColumn(*row) for row in db.exec_driver_sql(_COLUMNS, {"table": target.sql})]

    def unique_keys(self, db: Any, target: Target) -> list[set[str]]:
        return [set(names) for [names] in db.exec_driver_sql(_UNIQUE_KEYS, (target.sql,))]

    def inspect(self, db: Any, target: Target) -> list[Rule]:
        values = (self.value_checks(field, target.given[field.name], is_key=False) for field in target.fields)
        if target.key is not None or self.row_checks(db, target) or any(values) or _needs_insert(db, target):
            postgres_access.check_temporary_tables(db, target)
        texts = {target.given[field.name].name: field for field in target.fields if self.type_of(field) in _LONG}
        rules = []
        for index, names in db.exec_driver_sql(_INDEXES, (target.sql,)):
            fields = [texts[name] for name in names if name in texts]
            if fields:
                sizes = (fitting.size(f.name, f.type, f"({_text(quote(f.name), f.type)})::varchar") for f in fields)
                why = f"the index {index} cannot hold over {_KEY_BYTES:,} bytes of a row"
                rules.append(Rule([field.name for field in fields], f"{' + '.join(sizes)} > {_KEY_BYTES}", why))
        return rules

    def prepare(self, db: Any, target: Target, statements: Sequence[str]) -> None:
        from sqlalchemy.exc import DBAPIError

        try:
            with db.begin_nested():
                super().prepare(db, target, statements)
        except DBAPIError as error:
            if getattr(getattr(error.orig, "diag", None), "source_function", None) != "CheckCmdReplicaIdentity":
                raise
            raise codes.INCOMPATIBLE_TARGET(
                f"{target.shown} is in a publication, and has no replica identity that allows updates and deletions.",
                postgres_access.identity_remedy(db, target.sql),
            ) from None

    def value_checks(self, field: pa.Field, column: TableColumn, *, is_key: bool) -> list[Check]:
        """A key has one spelling, or two keys could be one row."""
        kind, is_array = field.type, column.wide.endswith("[]")
        is_domain = column.declared != column.type + "[]" * is_array
        is_parsed = _is_parsed(column) and (is_array or fitting.is_text(kind))
        is_ragged = is_array and _is_list(kind) and _is_list(kind.value_type)
        checks = [postgres_checks.is_evaluated(column)] * (is_domain or is_parsed or is_ragged)
        if is_key and is_parsed and not is_array:
            unfit = f'concat({quote(column.name)}) COLLATE "C" <> {postgres_checks.raw(column)}'
            why = f"{column.name} is a key, and is not spelled as PostgreSQL prints a value of type {column.type}"
            checks.append(
                Check({column.name}, unfit, why + f"; use lower({quote(column.name)})" * (column.type == "uuid"))
            )
        return checks

    def row_checks(self, db: Any, target: Target) -> list[Check]:
        return list(postgres_checks.row_checks(db, target))

    def evaluate(self, db: Any, target: Target, checks: Sequence[Check], rows: pa.Table) -> Sequence[Any]:
        read = postgres_checks.inputs(target, checks)
        given = {name: column for name, column in target.given.items() if column.name in read}
        names = list(map(postgres_checks.raw, given.values()))
        run(
            db,
            f"CREATE TEMPORARY TABLE {TRIED} ({''.join(f'{name} text, ' for name in names)}{NUMBER} bigint, why text)",
        )
        self.load(db, TRIED, rows.select([*given, NUMBER]).rename_columns([*names, NUMBER]), [*given.values(), None])
        found = postgres_checks.judge(db, target, checks)
        self.drop(db, TRIED)
        return found

    def like(self, field: pa.Field, column: TableColumn) -> str:
        return column.wide + column.collate

    def exact(self, sql: str) -> str:
        return f'{sql}::text COLLATE "C"'

    def delete(self, table: str, chosen: str, alike: str, same: str, valued: Sequence[str]) -> str:
        return f"DELETE FROM {table} AS t USING {CHANGES} c WHERE {chosen} AND {same}"

    def insert(self, table: str, names: Sequence[str]) -> str:
        """As with `COPY`, the stream's values go into identity columns."""
        return f"{super().insert(table, names)} OVERRIDING SYSTEM VALUE"

    def append(self, db: Any, target: Target, rows: pa.Table, columns: Sequence[TableColumn | None]) -> None:
        if not _needs_insert(db, target):
            return self.load(db, target.sql, rows, columns)
        run(db, f"CREATE TEMPORARY TABLE {CHANGES} ({self.define_like(rows.schema, columns)})")
        self.load(db, CHANGES, rows, columns)
        run(db, f"{self.insert(target.sql, rows.column_names)} SELECT * FROM {CHANGES}")
        self.drop(db, CHANGES)

    def load(self, db: Any, table: str, rows: pa.Table, columns: Sequence[TableColumn | None]) -> None:
        from pyarrow import csv

        statement = f"COPY {table} ({quote_all(rows.column_names)}) FROM STDIN (FORMAT csv)"
        texts = [_text(quote(f.name), f.type, column) for f, column in zip(rows.schema, columns, strict=True)]
        with db.connection.driver_connection.cursor() as cursor, cursor.copy(statement) as copy:
            for chunk in chunks(rows, texts):
                buffer = pa.BufferOutputStream()
                csv.write_csv(chunk, buffer, csv.WriteOptions(include_header=False))
                copy.write(memoryview(buffer.getvalue()))


def _needs_insert(db: Any, target: Target) -> bool:
    """`COPY` writes neither through a view nor under row-level security."""
    sql = "SELECT relkind = 'v' OR row_security_active(oid) FROM pg_class WHERE oid = to_regclass(%s)"
    return bool(db.exec_driver_sql(sql, (target.sql,)).scalar())


def _text(value: str, kind: pa.DataType, column: TableColumn | None = None) -> str:
    """SQL for what Arrow's CSV writer does not spell as PostgreSQL reads it, or spells slowly."""
    if column and column.wide.endswith("[]") and _is_list(kind):
        if _is_dimension(kind.value_type, column):
            element = _text("e", kind.value_type, column)
        else:
            text = _text("e", kind.value_type, column._replace(wide=column.wide[:-2]))
            element = rf"""'"' || replace(replace(({text})::varchar, '\', '\\'), '"', '\"') || '"'"""
        elements = f"array_to_string(list_transform({value}, lambda e: coalesce({element}, 'NULL')), ',')"
        return f"CASE WHEN {value} IS NOT NULL THEN '{{' || coalesce({elements}, '') || '}}' END"
    if pa.types.is_nested(kind):
        return json_text(value, kind)
    if pa.types.is_binary(kind):
        return rf"'\x' || hex({value})"
    if pa.types.is_date(kind) or (pa.types.is_timestamp(kind) and kind.tz is None):
        is_zoned = column is not None and column.wide == "timestamp with time zone"
        return f"{value}::timestamp::varchar || '+00'" if is_zoned else value
    if kind == pa.float32() and column and column.wide == "double precision":
        return f"{value}::double"
    return f"{value}::varchar" if pa.types.is_temporal(kind) or kind != _plain(kind) else value


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_dimension(element: pa.DataType, column: TableColumn) -> bool:
    """Whether a list's elements make a further dimension of the array."""
    return _is_list(element) and column.type not in ("json", "jsonb")


def _is_parsed(column: TableColumn) -> bool:
    return column.category in _PARSED and column.type != "bytea"


def _plain(kind: pa.DataType) -> pa.DataType:
    return pa.string() if pa.types.is_dictionary(kind) or pa.types.is_null(kind) else kind


def _is_small(kind: pa.DataType) -> bool:
    return pa.types.is_primitive(kind) and not pa.types.is_interval(kind) and kind != pa.uint64()
