"""The sink behind `toDelta`. Its marker is the table's transaction version for `dstream-<job>-<sink>`.

To append, workers write Parquet files into the table's folder, where no reader looks until the log names them; a
receipt is a file's entry for the log. To merge, changes wait in the checkpoint, and the driver applies them.

deltalake accepts any transaction version, even a repeat. So a commit may only be the very next version after the one
in which the marker was read, and when another writer gets there first, the marker is read again.
"""

import contextlib
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.connectors.delta import columns
from dstream.connectors.delta.location import LOG, locate, make_durable
from dstream.connectors.transactional import NOTHING, TransactionalSink, in_range
from dstream.core import codes
from dstream.core.errors import StorageRefused
from dstream.core.extras import need
from dstream.core.secrets import scrub
from dstream.core.storage import Location
from dstream.core.task import Task
from dstream.expr.database import quote

_MOST_RACES = 20
_OUTAGE = re.compile(r"error sending request|timed out|status code: (5\d\d|429)|No space left", re.IGNORECASE)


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
        super().__init__(columns.stored(schema), key, if_exists)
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
            self._table = self._load() or self._create()
            marker = self._marker(job)
            is_foreign = not resumed and marker == NOTHING and bool(self._table.file_uris())
            self.check_start(job, next_batch, marker, is_foreign=is_foreign)
            found = columns.inspect(self._table, self.schema, self.origin, writes_files=self.key is None)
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
        return {"path": name, "size": data.size, "time_ms": task.batch.time_ms, "stats": columns.statistics(rows)}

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
        changes = rows.cast(columns.stored(rows.schema)).rename_columns(sources)
        merge = self._table.merge(changes, " AND ".join(same) or "true", "s", "t", commit_properties=marking)
        merge = merge.when_matched_delete(f"s.{deleted}").when_matched_update(named)
        merge.when_not_matched_insert(named, f"NOT s.{deleted}").execute()
        if self._table.version() == version:  # A merge that changes no row commits nothing, not even the marker.
            self._append([], marking)

    def _load(self) -> Any:
        from deltalake import DeltaTable
        from deltalake.exceptions import TableNotFoundError

        try:
            return DeltaTable(self._uri, storage_options=self._options)
        except TableNotFoundError:
            return None

    def _create(self) -> Any:
        from deltalake import DeltaTable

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
