"""Destinations, each with named tables that a stream can be written to and that can be read back without dstream."""

import contextlib
import sqlite3
from collections import Counter
from dataclasses import dataclass
from urllib.parse import urlsplit

import pyarrow as pa

from dstream import DaskContext, StreamingContext
from dstream.expr.database import quote
from tests.stores import mysql_server


class Database:
    def read(self, table="t"):
        return self.sql(f"SELECT * FROM {quote(table)}")

    def sql(self, statement):
        with contextlib.closing(self.connect()) as connection:
            cursor = connection.cursor()
            cursor.execute(statement)
            names = [column[0] for column in cursor.description or ()]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()] if names else None


@dataclass
class Sqlite(Database):
    url: str

    def write(self, stream, table="t", **options):
        stream.toDatabase(self.url, table, **options)

    def connect(self):
        return sqlite3.connect(self.url, isolation_level=None, timeout=60)


@dataclass
class Postgres(Database):
    url: str
    schema: str

    def write(self, stream, table="t", **options):
        stream.toDatabase(self.url, table, schema=self.schema, **options)

    def connect(self):
        import psycopg

        return psycopg.connect(
            self.url, autocommit=True, options=f"-c search_path={self.schema},public -c TimeZone=UTC"
        )


@dataclass
class MySql(Database):
    url: str
    schema: str

    def write(self, stream, table="t", **options):
        stream.toDatabase(self.url, table, schema=self.schema, **options)

    def connect(self):
        return mysql_server.connect(urlsplit(self.url).port, self.schema)


@dataclass
class Delta:
    url: str
    options: dict | None = None

    def write(self, stream, table="t", **options):
        stream.toDelta(f"{self.url}/{table}", storageOptions=self.options, **options)

    def table(self, table="t"):
        from deltalake import DeltaTable

        given = self.options and {
            "aws_access_key_id": self.options["key"],
            "aws_secret_access_key": self.options["secret"],
            "aws_endpoint_url": self.options["endpoint_url"],
            "aws_region": "us-east-1",
            "aws_allow_http": "true",
        }
        return DeltaTable(f"{self.url}/{table}", storage_options=given)

    def read(self, table="t", where="true"):
        from deltalake import QueryBuilder

        query = QueryBuilder().register("t", self.table(table)).execute(f"SELECT * FROM t WHERE {where}")
        return pa.table(query.read_all()).to_pylist()


def bag(rows):
    """Dicts or tuples, in no order."""
    return Counter(tuple(row.values()) if isinstance(row, dict) else row for row in rows)


def context(folder, master="local[2]", **options):
    return StreamingContext(DaskContext(master), checkpoint=folder / "ckpt", **options)


def run(folder, tables, job, master="local[2]", schema=None, **options):
    """Start `job(stream)` on the folder's checkpoint, use up the tables, and stop."""
    with context(folder, master, **options) as ssc:
        job(ssc.tableStream([pa.table(table) for table in tables], schema))
        ssc.processAllAvailable()
