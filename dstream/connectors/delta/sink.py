"""The sink behind `toDelta`. Its marker is the table's transaction version for `dstream-<job>-<sink>`.

To append, workers write Parquet files into the table's folder, where no reader looks until the driver names them in the
log; a receipt describes those files. Rows that deltalake must merge, check or complete wait in the checkpoint instead.

Delta accepts any transaction version, even a repeat. So a commit may only be the very next version after the one in
which the marker was read, and when another writer gets there first, the marker is read again.
"""

import contextlib
import json
import posixpath
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.connectors.delta import target
from dstream.connectors.delta.columns import Columns
from dstream.connectors.delta.compaction import compaction_size
from dstream.connectors.delta.library import OUTAGE, locate, make_durable, reason_of
from dstream.connectors.delta.log import LOG, DataFile, Snapshot, commit_name
from dstream.connectors.delta.reader import ADDED, Part, Reader
from dstream.connectors.delta.writer import add_action, write_files
from dstream.connectors.staged import NOTHING, TransactionalSink, in_range
from dstream.core import codes
from dstream.core.errors import DStreamError
from dstream.core.extras import need
from dstream.core.messages import log
from dstream.core.storage import Location, sync
from dstream.core.task import Task
from dstream.expr.database import quote

_MOST_RACES = 20
_COMPACTION_BATCHES, _CHECKPOINT_BATCHES = 32, 96
_MERGED_CHECKPOINT_BATCHES = 10
"""Each of deltalake's writes reads every commit since the last checkpoint."""

_APPENDED_BYTES, _MERGED_BYTES = 64 << 20, 4 << 20
"""The largest file that compaction makes. A merge rewrites each file with a changed key, so its files stay small."""


class DeltaSink(TransactionalSink):
    """It keeps the table's snapshot, so that a batch reads only what the log has gained."""

    def __init__(
        self,
        path: Location,
        options: Mapping[str, Any] | None,
        schema: pa.Schema,
        key: tuple[str, ...] | None,
        partition_by: Sequence[str] | None,
        if_exists: str,
    ) -> None:
        need("deltalake", "delta", "toDelta")
        super().__init__(target.stored_schema(schema), key, if_exists)
        self._storage, self._uri, self._options = locate(path, options)
        self.origin = f"the Delta table {self._storage.url}"
        self.default_name = f"delta-{posixpath.basename(self._storage.root)}"
        self.rules = self._ranges = [rule for field in schema for rule in in_range(field)]
        self._wanted = None if partition_by is None else target.partition_columns(self.schema, partition_by)
        self._partition_by, self._writes_files = self._wanted or [], key is None
        self._snapshot: Any = None
        self._handle: Any = None
        self._inspected: Json = None

    def __getstate__(self) -> dict[str, Any]:
        # Workers that only stage changes never touch the table. Keys are never saved, so a copy with them is a task's.
        is_needless = not self._writes_files and "aws_secret_access_key" in (self._options or ())
        dropped = ["_snapshot", "_handle", "_inspected", *(["_storage", "_options"] if is_needless else [])]
        return vars(self) | dict.fromkeys(dropped)

    def open(self, job: str, next_batch: int, resumed: bool) -> None:
        with self._errors("cannot be used"):
            self._snapshot, self._handle = Snapshot(self._storage), None
            if self._snapshot.version < 0:
                self.check_kept(job, NOTHING)
                self._create()
            marker, files = self._marker(job), self._snapshot.files
            self.check_start(job, next_batch, marker, is_foreign=not resumed and marker == NOTHING and bool(files))
            self._inspect()
            if self.key == () and self._table().count() > 1:
                raise codes.INCOMPATIBLE_TARGET(
                    f"{self.origin} has several rows, and this stream has one.", "Use another."
                )

    def stage(self, rows: pa.Table, task: Task) -> Json:
        if not self._writes_files:
            return super().stage(rows, task)
        if not self._storage.exists(LOG):
            raise codes.OUTPUT_MISSING(
                f"{self.origin} was removed while the job ran, or a worker sees another folder at that path.",
                "On a cluster, the table must be on storage that every worker shares, such as S3.",
            )
        files = list(
            write_files(self._storage, rows.select(self.schema.names).cast(self.schema), self._partition_by, task)
        )
        return {"files": files} if self._partition_by else files[0]

    def publish(self, job: str, batch: int, receipts: list[Json]) -> None:
        from deltalake.exceptions import CommitFailedError

        remedy = f"The batch is kept: fix the table, and start the job again. {self.reset_remedy}"
        with self._errors(f"refused batch {batch}", remedy):
            for _ in range(_MOST_RACES):
                self._snapshot.update()
                self.check_kept(job, marker := self._marker(job))
                if marker >= batch:
                    break
                self._inspect()
                version = self._snapshot.version
                try:
                    (self._append if self.key is None else self._merge)(receipts, self._writer(job), batch)
                    break
                except (CommitFailedError, FileExistsError):
                    if not self._storage.exists(commit_name(version + 1)):
                        raise
            else:
                raise codes.SERVICE_UNAVAILABLE(f"{self.origin} had {_MOST_RACES} commit conflicts with other writers.")
        self.note_published(job, batch)
        self._maintain(max(marker, 0), batch)

    def abort(self, job: str, is_aborted: Callable[[str], bool]) -> None:
        super().abort(job, is_aborted)
        if self.key is not None:
            return
        prefix, root = f"part-{job}-", len(self._storage.root) + 1
        with self._storage.guard():
            found = [(path[root:], posixpath.basename(path)) for path, _ in self._storage.walk(LOG.__eq__)]
        aborted = {name for name, base in found if base.startswith(prefix) and is_aborted(base.removeprefix(prefix))}
        self._storage.delete(aborted.difference(self._snapshot.files))  # An old copy of a job meets published files.

    def _create(self) -> None:
        from deltalake import DeltaTable

        if names := [name for name in self._storage.list() if not name.startswith((".", "_"))]:
            raise codes.OUTPUT_EXISTS(
                f"{self._storage.url} holds files, such as {names[0]}, and is not a Delta table.",
                "Use another path: vacuuming the table would delete them.",
            )
        has_feed = self.key is not None and target.FEED_COLUMNS.isdisjoint(map(str.lower, self.schema.names))
        properties = {"delta.enableChangeDataFeed": "true"} if has_feed else None
        DeltaTable.create(
            self._uri, self.schema, "ignore", self._wanted, configuration=properties, storage_options=self._options
        )
        make_durable(self._storage, 0)
        self._snapshot.update()

    def _inspect(self) -> None:
        """At the start, and whenever another writer has altered the table."""
        table = self._snapshot
        if self._inspected == [table.metadata, table.protocol]:
            return
        if table.version < 0:
            raise codes.OUTPUT_MISSING(f"{self.origin} was removed while the job ran.", "Start the job again.")
        theirs = table.metadata["partitionColumns"]
        if self._wanted not in (None, theirs):
            raise codes.INCOMPATIBLE_TARGET(
                f"{self.origin} is partitioned by ({', '.join(theirs)}), not by ({', '.join(self._wanted or ())}).",
                "Leave partitionBy out, or use another table.",
            )
        self.rules = [*self._ranges, *target.inspect(table, self.schema, self.origin, upserts=self.key is not None)]
        self._partition_by, self._writes_files = (
            theirs,
            self.key is None and target.takes_plain_files(table, self.schema),
        )
        self._inspected, self._handle = [table.metadata, table.protocol], None

    def _append(self, receipts: list[Json], writer: str, batch: int) -> None:
        from deltalake import write_deltalake

        staged = [receipt for receipt in receipts if isinstance(receipt, list)]
        files = [file for each in receipts if isinstance(each, dict) for file in each.get("files", [each])]
        for file in (file for file in files if not self._storage.exists(file["path"])):
            raise codes.OUTPUT_MISSING(
                f"{file['path']} has gone from {self.origin} before it was published, perhaps by a vacuum.",
                f"Restore it. {self.reset_remedy}",
            )
        fits = all(set(file.get("partition", ())) == set(self._partition_by) for file in files)
        if self._writes_files and fits and not staged:
            self._commit(files, writer, batch)
            return
        tables = [target.widened(self._snapshot, rows) for rows in (*self.staged(staged), *map(self._read_back, files))]
        rows = target.completed(self._snapshot, pa.concat_tables(tables))
        write_deltalake(self._table(), rows, mode="append", **_marking(writer, batch))
        make_durable(self._storage, self._snapshot.version + 1)

    def _commit(self, files: Sequence[Json], writer: str, batch: int) -> None:
        now_ms = time.time_ns() // 10**6
        info = {"timestamp": now_ms, "operation": "STREAMING UPDATE", "engineInfo": "dstream", "isBlindAppend": True}
        actions = [
            {"commitInfo": {**info, "operationParameters": {"outputMode": "Append", "epochId": str(batch)}}},
            {"txn": {"appId": writer, "version": batch}},
            *({"add": add_action(file)} for file in files),
        ]
        lines = "".join(f"{json.dumps(action, separators=(',', ':'))}\n" for action in actions)
        self._storage.create(commit_name(self._snapshot.version + 1), lines.encode())

    def _read_back(self, file: Json) -> pa.Table:
        """The rows of a file that was written before the table was altered."""
        reader, size = (
            Reader(self._storage, Columns(self.schema, self.schema, {}, False), self.schema, None),
            file["size"],
        )
        return reader.read([Part(DataFile.of(add_action(file)), ADDED, 0, size, (0, size))])

    def _merge(self, receipts: list[Json], writer: str, batch: int) -> None:
        rows, table, marking = pa.concat_tables(self.staged(receipts)), self._table(), _marking(writer, batch)
        *values, deleted = sources = [f"c{at}" for at in range(rows.num_columns)]
        named = {quote(name): f"s.{source}" for name, source in zip(rows.column_names, values, strict=False)}
        same = [
            f"(t.{quote(name)} {'IS NOT DISTINCT FROM' if rows[name].null_count else '='} {named[quote(name)]})"
            for name in self.key or ()
        ]
        changes = target.widened(self._snapshot, rows).rename_columns(sources)
        merge = table.merge(changes, " AND ".join(same) or "true", "s", "t", **marking)
        merge = merge.when_matched_delete(f"s.{deleted}").when_matched_update(named)
        merge.when_not_matched_insert(named, f"NOT s.{deleted}").execute()
        if table.version() == self._snapshot.version:  # A merge that changes no row commits nothing, not even a marker.
            table.create_write_transaction([], "append", table.schema(), self._partition_by, **marking)
        make_durable(self._storage, self._snapshot.version + 1)

    def _maintain(self, before: int, batch: int) -> None:
        """Compact the table, and checkpoint its log. These go by batch number, so a job of short runs gets them."""
        checkpoint_batches = _CHECKPOINT_BATCHES if self._writes_files else _MERGED_CHECKPOINT_BATCHES
        for every, step, failed in (
            (_COMPACTION_BATCHES, self._compact, "was not compacted"),
            (checkpoint_batches, self._checkpoint_log, "got no checkpoint of its log"),
        ):
            try:
                with self._errors(failed, "The job goes on, and tries again later."):
                    if batch // every > before // every:
                        step()
            except DStreamError as error:  # As when another writer has compacted the same files.
                log.warning("%s", error)

    def _compact(self) -> None:
        from deltalake import PostCommitHookProperties

        self._snapshot.update()
        if size := compaction_size(self._snapshot.files.values(), _MERGED_BYTES if self.key else _APPENDED_BYTES):
            hooks = PostCommitHookProperties(create_checkpoint=False, cleanup_expired_logs=False)
            self._table().optimize.compact(target_size=size, post_commithook_properties=hooks)
            make_durable(self._storage, self._snapshot.version + 1)

    def _checkpoint_log(self) -> None:
        self._snapshot.update()
        (table := self._table()).create_checkpoint()
        for name in (
            (f"{table.version():020}.checkpoint.parquet", "_last_checkpoint", "") if self._storage.local else ()
        ):
            sync(self._storage.path(f"{LOG}/{name}"))
        if self._snapshot.configuration.get("delta.enableExpiredLogCleanup") != "false":
            table.cleanup_metadata()
        self._handle = None  # A new one starts from that checkpoint.

    def _table(self) -> Any:
        """deltalake's view of the table, at the snapshot's version."""
        from deltalake import DeltaTable

        if self._handle is None or self._handle.version() > self._snapshot.version:
            self._handle = DeltaTable(self._uri, self._snapshot.version, self._options)
        elif self._handle.version() < self._snapshot.version:
            self._handle.load_as_version(self._snapshot.version)
        return self._handle

    def _writer(self, job: str) -> str:
        return f"dstream-{job}-{self.name}"

    def _marker(self, job: str) -> int:
        return self._snapshot.transactions.get(self._writer(job), NOTHING)

    @contextlib.contextmanager
    def _errors(self, failed: str, remedy: str | None = None) -> Iterator[None]:
        try:
            yield
        except DStreamError:
            raise
        except Exception as error:
            if (text := reason_of(error)) is None:
                raise
            if OUTAGE.search(text):
                raise codes.SERVICE_UNAVAILABLE(f"{self.origin} is not available: {text}") from None
            raise self.refusal(failed, text, remedy) from None


def _marking(writer: str, batch: int) -> dict[str, Any]:
    """deltalake's options for a commit that moves the marker, is never tried at a later version, and does no more."""
    from deltalake import CommitProperties, PostCommitHookProperties, Transaction

    return {
        "commit_properties": CommitProperties(max_commit_retries=0, app_transactions=[Transaction(writer, batch)]),
        "post_commithook_properties": PostCommitHookProperties(create_checkpoint=False, cleanup_expired_logs=False),
    }
