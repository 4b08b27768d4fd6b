"""Batch reads and writes of a Delta table. The rows pass through the driver."""

from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dstream.connectors.delta.library import locate, make_durable
from dstream.core import codes
from dstream.core.extras import need
from dstream.execution.dataset import Dataset, from_partitions
from dstream.execution.formats import TABLES
from dstream.spark.errors import analysis
from dstream.spark.expressions.storage import spark_schema
from dstream.spark.queries.options import Options
from dstream.spark.relations.actions import arrow_table
from dstream.spark.relations.relation import Relation
from dstream.spark.relations.sources import dataset_source

if TYPE_CHECKING:
    from dstream.spark.sql.session import SparkSession


def read(session: "SparkSession", path: str, options: Options) -> Relation:
    """Each action reads the latest version, unless the option `versionAsOf` names one."""
    version, deltalake = options.number("versionAsOf", least=0), need("deltalake", "delta", "A Delta table")
    options.finish()
    if (table := _opened(path, version)) is None:
        raise analysis(codes.PATH_NOT_FOUND, f"There is no Delta table at {locate(path, None)[0].url}.")
    schema = spark_schema(pa.schema(table.schema().to_arrow()))

    def rows() -> Dataset:
        reader = deltalake.QueryBuilder().register("t", _opened(path, version)).execute("SELECT * FROM t")
        return from_partitions("delta", TABLES, [pa.table(reader.read_all()).select(schema.names)])

    return dataset_source(session, schema, rows, "delta")


def write(relation: Relation, path: str, mode: str, partition_by: list[str], options: Options) -> None:
    """One commit. With the options `txnAppId` and `txnVersion`, one that has been made is not made again."""
    deltalake, (storage, uri, settings) = need("deltalake", "delta", "A Delta table"), locate(path, None)
    merges, replaces = options.flag("mergeSchema"), options.flag("overwriteSchema") and mode == "overwrite"
    writer, version = options.text("txnAppId"), options.number("txnVersion", least=0)
    options.finish("checkpointLocation")
    if (writer is None) != (version is None):
        raise analysis(codes.INVALID_ARGUMENT, "The options txnAppId and txnVersion go together.")
    if (table := _opened(path)) is not None:
        if mode == "error":
            raise analysis(codes.OUTPUT_EXISTS, f"{storage.url} exists.", 'Use mode("append") or mode("overwrite").')
        done = None if writer is None else table.transaction_version(writer)
        if mode == "ignore" or (done is not None and done >= version):
            return
    rows, following = arrow_table(relation), 0 if table is None else table.version() + 1
    if table is not None and not replaces:
        rows = _fitted(rows, pa.schema(table.schema().to_arrow()), merges)
    marks = [deltalake.Transaction(writer, version)] if writer else None
    deltalake.write_deltalake(
        uri if table is None else table,
        rows,
        mode=mode,
        partition_by=partition_by or None,
        schema_mode="overwrite" if replaces else "merge" if merges else None,
        storage_options=settings,
        commit_properties=deltalake.CommitProperties(app_transactions=marks),
    )
    make_durable(storage, following)


def _opened(path: str, version: int | None = None) -> Any:
    from deltalake import DeltaTable

    storage, uri, settings = locate(path, None)
    return DeltaTable(uri, version, settings) if storage.list("_delta_log") else None


def _fitted(rows: pa.Table, columns: pa.Schema, merges: bool) -> pa.Table:
    """Rows with all the table's columns. deltalake would cast one of another type, where Spark refuses it."""
    own = {name.lower(): rows[name] for name in rows.column_names}
    added = [name for name in rows.column_names if name.lower() not in map(str.lower, columns.names)]
    given = {field.name.lower(): field.dataType.simpleString() for field in spark_schema(rows.schema)}
    changed = [
        f.name for f in spark_schema(columns) if given.get(f.name.lower()) not in (None, f.dataType.simpleString())
    ]
    if changed or (added and not merges):
        raise analysis(
            codes.INCOMPATIBLE_TARGET,
            f"The Delta table lacks {', '.join(changed or added)}, or has another type there.",
            "Cast to the table's types. To add columns, set the option mergeSchema.",
        )
    kept = {field.name: own.get(field.name.lower(), pa.nulls(len(rows), field.type)) for field in columns}
    return pa.table(kept | {name: rows[name] for name in added})
