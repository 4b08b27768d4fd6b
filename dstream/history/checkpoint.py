"""`Checkpoint`: a job's retained batches, state and rejected rows, read without the job and without writing."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dstream.checkpoint.log import COMMITS, REJECTED, Log
from dstream.checkpoint.records import Commit
from dstream.checkpoint.writer import published_name
from dstream.core import pickles
from dstream.core.columns import visible
from dstream.core.errors import CheckpointError, JobError
from dstream.core.frames import to_pandas
from dstream.core.settings import Settings
from dstream.core.storage import Location, Storage
from dstream.core.task import BatchInfo, Task, batch_of
from dstream.graph import rejects
from dstream.graph.stateful import manifest_of
from dstream.kernel.database import query
from dstream.state.layout import Layout
from dstream.state.store import Store

if TYPE_CHECKING:
    import pandas as pd

_BATCHES = pa.schema(
    [("batch", pa.int64()), ("time", pa.timestamp("ms")), ("duration_ms", pa.float64())]
    + [(name, pa.int64()) for name in ("rows_in", "rows_out", "rejected", "unmatched", "backlog_bytes", "state_bytes")]
    + [("watermark", pa.timestamp("us")), ("sealed", pa.bool_())]
)


class Checkpoint:
    """A read-only view of a checkpoint, safe beside a running job. Times are UTC.

    >>> with StreamingContext(checkpoint=folder / "ckpt") as ssc:
    ...     sales = ssc.tableStream([pd.DataFrame({"item": ["tea", "tea"]}), pd.DataFrame({"item": ["tea"]})])
    ...     view = sales.groupBy("item").agg("count(*) AS n").named("sold").toMemory()
    ...     ssc.processAllAvailable()
    >>> Checkpoint(folder / "ckpt").batches()["rows_in"].tolist()
    [2, 1]
    >>> Checkpoint(folder / "ckpt").state("sold", batch=0).to_dict("records")
    [{'item': 'tea', 'n': 2}]
    """

    def __init__(self, path: Location, storageOptions: Mapping[str, Any] | None = None) -> None:
        self._log = Log(Storage(path, storageOptions))
        if self._log.job() is None:
            raise CheckpointError(f"there is no checkpoint at {self._log.storage.url}.")

    def __repr__(self) -> str:
        return f"Checkpoint({self._log.storage.url!r})"

    def batches(self) -> "pd.DataFrame":
        """A row for each retained batch. Nothing is unpickled."""
        commits: list[Commit] = []
        for number in reversed(self._log.numbers(COMMITS)):
            if commits and number < commits[0].oldest:
                break
            with contextlib.suppress(FileNotFoundError):  # A running job has cleaned it since the listing.
                commits.append(self._log.commit(number))
        return to_pandas(pa.Table.from_pylist([_summary(commit) for commit in reversed(commits)], _BATCHES))

    def steps(self) -> "pd.DataFrame":
        """The `name` and `role` of each saved step, and the sources that it `reads`."""
        import pandas as pd

        steps = commit.steps if (commit := self._log.newest()) else {}
        return pd.DataFrame(
            [(name, step.role, ", ".join(step.origins)) for name, step in steps.items()],
            columns=["name", "role", "reads"],
        )

    def state(self, name: str, batch: int | None = None) -> "pd.DataFrame":
        """A step's state after `batch`, by default the newest. A DStream's is unpickled: trust it like code."""
        import pandas as pd

        commit = self._retained(batch)
        stateful = {known: step for known, step in commit.steps.items() if step.role == "state"}
        if name not in stateful:
            raise JobError(
                f"batch {commit.batch} has no state named {name!r}.", f"It has: {', '.join(stateful) or 'none'}"
            )
        step = stateful[name]
        layout, view = Layout.from_json(step.signature["layout"]), step.signature["view"] or {}
        info = BatchInfo("", commit.batch, commit.time_ms, self._log.storage, Settings.load())
        try:
            rows = Store(Task("", in_batch=info), layout, manifest_of(step.value)).scan().select(layout.schema.names)
        except CheckpointError:
            self._retained(commit.batch)  # Not damage, if a running job has just moved past it.
            raise
        rows = query(view["sql"], commit.time_ms, state=rows) if "sql" in view else rows
        pickled = view.get("pickled", {})
        frame = to_pandas(rows.select([name for name in visible(rows.schema).names if name not in pickled.values()]))
        for shown, column in pickled.items():
            frame[shown] = pd.Series([data and pickles.loads(data) for data in rows[column].to_pylist()], dtype=object)
        return frame

    def rejected(self) -> "pd.DataFrame":
        """Every row that the job has set aside: `batch`, `reason`, `origin`, `detail` and `record`."""
        import pyarrow.parquet as pq

        storage, commit = self._log.storage, self._log.newest()
        files = {}
        for staged in commit.rejected_files if commit else ():
            with contextlib.suppress(FileNotFoundError):  # Then it is published, and the listing below has it.
                files[published_name(staged)] = storage.read(staged)
        for name in (f"{REJECTED}/{name}" for name in storage.list(REJECTED)):
            if commit and name not in files and (number := batch_of(name)) is not None and number <= commit.batch:
                files[name] = storage.read(name)
        tables = [pq.ParquetFile(pa.BufferReader(data)).read() for data in files.values()]
        rows = pa.concat_tables([rejects.SCHEMA.empty_table(), *tables])
        return to_pandas(rows.sort_by([(name, "ascending") for name in ("batch", "reason")]))

    def _retained(self, batch: int | None) -> Commit:
        newest = self._log.newest()
        if newest is None:
            raise JobError(f"the job at {self._log.storage.url} has not committed a batch yet.")
        if batch is None or batch == newest.batch:
            return newest
        with contextlib.suppress(FileNotFoundError):
            if newest.oldest <= batch < newest.batch:
                return self._log.commit(batch)
        raise JobError(
            f"batch {batch} is not retained: the checkpoint has batches {newest.oldest} to {newest.batch}.",
            "The setting dstream.retain keeps more.",
        )


def _summary(commit: Commit) -> dict[str, Any]:
    progress = commit.progress
    return {
        **progress,
        **{name: sum(progress[name].values()) for name in ("rows_in", "rows_out", "rejected", "unmatched")},
        "time": commit.time_ms,
        "state_bytes": sum(manifest_of(step.value).size for step in commit.steps.values() if step.role == "state"),
        "watermark": progress["watermark_us"],
        "sealed": commit.sealed,
    }
