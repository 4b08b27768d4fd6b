"""The sink behind `toDelta`. Its marker is the table's transaction version for `dstream-<job>-<sink>`.

To append, workers write Parquet files into the table's folder, where no reader looks until the log names them; a
receipt is a file's entry for the log. To merge, changes wait in the checkpoint, and the driver applies them.

deltalake accepts any transaction version, even a repeat. So a commit may only be the very next version after the one
in which the marker was read, and when another writer gets there first, the marker is read again.
"""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.connectors.staged import NOTHING, Rule, TransactionalSink, in_range, not_null
from dstream.core import codes
from dstream.core.errors import StorageRefused
from dstream.core.extras import need
from dstream.core.secrets import scrub
from dstream.core.storage import Location, Storage, sync
from dstream.core.task import Task
from dstream.expr.database import quote
from dstream.expr.schemas import sql_type

_MOST_RACES = 20
_OUTAGE = re.compile(r"error sending request|timed out|status code: (5\d\d|429)|No space left", re.IGNORECASE)
LOG = "_delta_log"

_S3_OPTIONS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
}
_TIMEOUT = {"max_retries": "2", "retry_timeout": "20s", "connect_timeout": "10s"}
"""The driver does the waiting, so that it can say so, and stop when asked."""

_SIGNED = {pa.uint8(): pa.int16(), pa.uint16(): pa.int32(), pa.uint32(): pa.int64(), pa.uint64(): pa.decimal128(20, 0)}
_PLAIN_FEATURES = {"appendOnly", "changeDataFeed", "checkConstraints", "deletionVectors", "invariants", "timestampNtz"}


class DeltaSink(TransactionalSink):
    """It keeps the table open, so that a batch reads only what the log has gained."""

    def __init__(
        self,
        path: Location,
        options: Mapping[str, Any] | None,
        schema: pa.Schema,
        key: tuple[str, ...] | None,
        if_exists: str,
    ) -> None:
        need("deltalake", "delta", "toDelta")
        super().__init__(_stored_schema(schema), key, if_exists)
        self._storage, self._uri, self._options = locate(path, options)
        self.origin = f"the Delta table {self._storage.url}"
        self.default_name = f"delta-{posixpath.basename(self._storage.root)}"
        self.rules = self._ranges = [rule for field in schema for rule in in_range(field)]
        self._table: Any = None

    def __getstate__(self) -> dict[str, Any]:
        # Workers that only stage changes never touch the table. Keys are never saved, so a copy with them is a task's.
        is_needless = self.key is not None and "aws_secret_access_key" in (self._options or ())
        return {**vars(self), "_table": None, **({"_storage": None, "_options": None} if is_needless else {})}

    def open(self, job: str, next_batch: int, resumed: bool) -> None:
        with self._errors("cannot be used"):
            if not self._storage.list(LOG):
                self.check_kept(job, NOTHING)
                if names := [name for name in self._storage.list() if not name.startswith((".", "_"))]:
                    raise codes.OUTPUT_EXISTS(
                        f"{self._storage.url} holds files, such as {names[0]}, and is not a Delta table.",
                        "Use another path: vacuuming the table would delete them.",
                    )
            self._table = self._load_or_create()
            marker = self._marker(job)
            is_foreign = not resumed and marker == NOTHING and bool(self._table.file_uris())
            self.check_start(job, next_batch, marker, is_foreign=is_foreign)
            found = _inspect(self._table, self.schema, self.origin, writes_files=self.key is None)
            self.rules = [*self._ranges, *found]
            if self.key == () and self._table.count() > 1:
                raise codes.INCOMPATIBLE_TARGET(
                    f"{self.origin} has several rows, and this stream has one.", "Use another."
                )

    def stage(self, rows: pa.Table, task: Task) -> Json:
        if self.key is not None:
            return super().stage(rows, task)
        import pyarrow.parquet as pq

        if not self._storage.exists(LOG):
            raise codes.OUTPUT_MISSING(
                f"{self.origin} was removed while the job ran, or a worker sees another folder at that path.",
                "On a cluster, the table must be on storage that every worker shares, such as S3.",
            )
        rows, buffer = rows.select(self.schema.names).cast(self.schema), pa.BufferOutputStream()
        pq.write_table(rows, buffer, store_schema=False)
        data, name = buffer.getvalue(), f"part-{task.batch.job}-{task.unique_name('parquet')}"
        self._storage.write(name, memoryview(data))
        return {"path": name, "size": data.size, "time_ms": task.batch.time_ms, "stats": _statistics(rows)}

    def publish(self, job: str, batch: int, receipts: list[Json]) -> None:
        from deltalake import CommitProperties, Transaction
        from deltalake.exceptions import CommitFailedError

        marking = CommitProperties(max_commit_retries=0, app_transactions=[Transaction(self._writer(job), batch)])
        remedy = f"The batch is kept: fix the table, and start the job again. {self.reset_remedy}"
        with self._errors(f"refused batch {batch}", remedy):
            for _ in range(_MOST_RACES):
                self._table.update_incremental()
                self.check_kept(job, marker := self._marker(job))
                if marker >= batch:
                    break
                version = self._table.version()
                try:
                    (self._append if self.key is None else self._merge)(receipts, marking)
                    make_durable(self._storage, version + 1)
                    break
                except CommitFailedError:
                    self._table.update_incremental()
                    if self._table.version() == version:
                        raise
            else:
                raise codes.SERVICE_UNAVAILABLE(f"{self.origin} had {_MOST_RACES} commit conflicts with other writers.")
        self.note_published(job, batch)

    def abort(self, job: str, is_aborted: Callable[[str], bool]) -> None:
        super().abort(job, is_aborted)
        ours = (name for name in (self._storage.list() if self.key is None else ()) if name.startswith(f"part-{job}-"))
        if aborted := {name for name in ours if is_aborted(name.removeprefix(f"part-{job}-"))}:
            with self._errors("cannot be used"):  # A job that went on from an old copy may meet its published files.
                self._storage.delete(aborted.difference(map(posixpath.basename, self._table.file_uris())))

    def _append(self, receipts: list[Json], marking: Any) -> None:
        from deltalake.transaction import AddAction

        for file in (file for file in receipts if not self._storage.exists(file["path"])):
            raise codes.OUTPUT_MISSING(
                f"{file['path']} has gone from {self.origin} before it was published, perhaps by a vacuum.",
                f"Restore it. {self.reset_remedy}",
            )
        added = [AddAction(file["path"], file["size"], {}, file["time_ms"], True, file["stats"]) for file in receipts]
        table, partitions = self._table, self._table.metadata().partition_columns
        table.create_write_transaction(added, "append", table.schema(), partitions, commit_properties=marking)

    def _merge(self, receipts: list[Json], marking: Any) -> None:
        rows, version = pa.concat_tables(self.staged(receipts)), self._table.version()
        *values, deleted = sources = [f"c{at}" for at in range(rows.num_columns)]
        named = {quote(name): f"s.{source}" for name, source in zip(rows.column_names, values, strict=False)}
        same = [
            f"(t.{quote(name)} {'IS NOT DISTINCT FROM' if rows[name].null_count else '='} {named[quote(name)]})"
            for name in self.key or ()
        ]
        changes = rows.cast(_stored_schema(rows.schema)).rename_columns(sources)
        merge = self._table.merge(changes, " AND ".join(same) or "true", "s", "t", commit_properties=marking)
        merge = merge.when_matched_delete(f"s.{deleted}").when_matched_update(named)
        merge.when_not_matched_insert(named, f"NOT s.{deleted}").execute()
        if self._table.version() == version:  # A merge that changes no row commits nothing, not even the marker.
            self._append([], marking)

    def _load_or_create(self) -> Any:
        from deltalake import DeltaTable
        from deltalake.exceptions import TableNotFoundError

        with contextlib.suppress(TableNotFoundError):
            return DeltaTable(self._uri, storage_options=self._options)
        table = DeltaTable.create(self._uri, self.schema, mode="ignore", storage_options=self._options)
        make_durable(self._storage, 0)
        return table

    def _writer(self, job: str) -> str:
        return f"dstream-{job}-{self.name}"

    def _marker(self, job: str) -> int:
        version = self._table.transaction_version(self._writer(job))
        return NOTHING if version is None else version

    @contextlib.contextmanager
    def _errors(self, failed: str, remedy: str | None = None) -> Iterator[None]:
        """deltalake raises `DeltaError`, `OSError` and plain `Exception`, and gives the reason only as text."""
        from deltalake.exceptions import DeltaError

        try:
            yield
        except StorageRefused:
            raise
        except Exception as error:
            if not isinstance(error, DeltaError | OSError) and type(error) is not Exception:
                raise
            text = scrub(" ".join(re.sub(r"\x1b\[\d+m", "", str(error)).split()))
            if _OUTAGE.search(text):
                raise codes.SERVICE_UNAVAILABLE(f"{self.origin} is not available: {text}") from None
            raise self.refusal(failed, text, remedy) from None


def locate(path: Location, options: Mapping[str, Any] | None) -> tuple[Storage, str, dict[str, str] | None]:
    """The table's folder, and its URI and options for deltalake. Users give fsspec's options, as everywhere else."""
    storage = Storage(path, options)
    if re.search(r"[%?#]", storage.root):
        raise codes.INVALID_ARGUMENT(f"deltalake would misread the path {storage.url}.", "Use one without %, ? or #.")
    if storage.local:
        return storage, storage.root, None
    if not storage.on_s3:
        raise codes.UNSUPPORTED_FEATURE(f"toDelta writes to local folders and S3, not to {storage.url}.")
    given = dict(options or {})
    given |= given.pop("client_kwargs", None) or {}
    if unknown := sorted(set(given) - set(_S3_OPTIONS)):
        raise codes.INVALID_ARGUMENT(
            f"toDelta cannot pass the storage option {unknown[0]!r} on to deltalake.",
            f"It takes {', '.join(_S3_OPTIONS)}. Set others through AWS's environment variables.",
        )
    given["endpoint_url"] = given.get("endpoint_url") or os.getenv("AWS_ENDPOINT_URL_S3")  # As s3fs would.
    translated = {_S3_OPTIONS[name]: str(value) for name, value in given.items() if value}
    if endpoint := translated.get("aws_endpoint_url") or os.getenv("AWS_ENDPOINT_URL"):
        region = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION") or "us-east-1"
        translated = {"aws_region": region, "aws_allow_http": str(endpoint.startswith("http:")), **translated}
    return storage, f"s3://{storage.root}", {**_TIMEOUT, **translated}


def make_durable(storage: Storage, version: int) -> None:
    """deltalake leaves a local commit in the page cache, where a power cut could take it once the job has moved on."""
    if not storage.local:
        return
    entry = f"{LOG}/{version:020}.json"
    actions = map(json.loads, storage.read(entry).splitlines())
    files = [*(unquote(action["add"]["path"]) for action in actions if "add" in action), entry]
    for name in dict.fromkeys([*files, *map(os.path.dirname, files)]):
        sync(storage.path(name))


def _stored_schema(schema: pa.Schema) -> pa.Schema:
    """The types that hold these columns' values unchanged."""
    return pa.schema([(field.name, _stored(field.type, field.name)) for field in schema])


def _inspect(table: Any, schema: pa.Schema, origin: str, *, writes_files: bool) -> list[Rule]:
    """Refuse a table with other columns, or say which rows it would refuse. `schema` has the stored types."""
    found, rules = {field.name: field for field in pa.schema(table.schema().to_arrow())}, []
    if writes_files and (feature := _unchecked_feature(table)):
        raise codes.INCOMPATIBLE_TARGET(
            f"{origin} has {feature}, which toDelta does not apply when it appends.", "Use a plain table."
        )
    for field in schema:
        if (theirs := found.pop(field.name, None)) is None or theirs.type != field.type:
            raise codes.INCOMPATIBLE_TARGET(
                f"{origin} has no column {field.name!r} of type {sql_type(field.type).lower()}.",
                "Cast or drop it in the stream, or add it with deltalake's DeltaTable.alter.add_columns().",
            )
        rules += [] if theirs.nullable else [not_null(field.name)]
    for field in (field for field in found.values() if not field.nullable):
        raise codes.INCOMPATIBLE_TARGET(f"{origin} requires column {field.name!r}, which the stream lacks.", "Add it.")
    return rules


def _statistics(rows: pa.Table) -> str:
    """What lets a reader skip a file. Times are in milliseconds there, so they are rounded outwards."""
    least, greatest = {}, {}
    for field, column in zip(rows.schema, rows.columns, strict=True):
        if column.null_count < len(column) and (pa.types.is_integer(field.type) or pa.types.is_temporal(field.type)):
            low, high = (bound.as_py() for bound in pc.min_max(column).values())
            if pa.types.is_timestamp(field.type):
                if high.year == 9999:
                    continue
                high += timedelta(microseconds=999)
                low, high = (time.isoformat(timespec="milliseconds").replace("+00:00", "Z") for time in (low, high))
            least[field.name], greatest[field.name] = low, high
    nulls = {field.name: rows[field.name].null_count for field in rows.schema if not pa.types.is_nested(field.type)}
    counts = {"numRecords": rows.num_rows, "nullCount": nulls}
    return json.dumps({**counts, "minValues": least, "maxValues": greatest}, default=str)


def _stored(kind: pa.DataType, name: str) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _stored(field.type, name)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_stored(kind.key_type, name), _stored(kind.item_type, name))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(pa.field("element", _stored(kind.value_type, name)))
    if pa.types.is_dictionary(kind) or pa.types.is_null(kind):
        return pa.string()
    if pa.types.is_timestamp(kind) and kind.unit != "ns":
        return pa.timestamp("us", kind.tz and "UTC")
    is_unknown = pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType)
    if is_unknown or (pa.types.is_temporal(kind) and not pa.types.is_date32(kind)):
        raise codes.UNSUPPORTED_TYPE(
            f"Delta has no type that holds all of {name}, which has values of type {kind}.",
            f"Cast it first, as in {name}::{'timestamp' if pa.types.is_timestamp(kind) else 'varchar'}.",
        )
    return _SIGNED.get(kind, kind)


def _unchecked_feature(table: Any) -> str | None:
    """deltalake takes finished files on trust, so whatever would have shaped or checked their rows is refused."""
    metadata = table.metadata()
    if metadata.partition_columns:
        return "partition columns"
    if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
        return "column mapping"
    if any(name.startswith("delta.constraints.") for name in metadata.configuration):
        return "a constraint"
    if any(f'"delta.{word}' in table.schema().to_json() for word in ("invariants", "generation", "identity")):
        return "an invariant or a generated column"
    others = set(table.protocol().writer_features or ()) - _PLAIN_FEATURES
    return f"the feature {min(others)}" if others else None
