"""`Checkpoint`: a job's retained batches, state and rejected rows, read without the job and without writing."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pyarrow as pa

from dstream.checkpoint.records import Commit
from dstream.core.frames import to_pandas
from dstream.core.progress import Progress
from dstream.core.settings import whole
from dstream.core.storage import Location, Options, Storage
from dstream.history.rejected import Choice, export, newest_rejected
from dstream.history.retained import Retained
from dstream.history.savepoint import savepoint
from dstream.history.states import SavedState

if TYPE_CHECKING:
    import pandas as pd

_TOTALS = ("rows_in", "rows_out", "rejected", "unmatched", "state_bytes")
_BATCHES = pa.schema(
    [("batch", pa.int64()), ("time", pa.timestamp("ms")), ("duration_ms", pa.float64())]
    + [(name, pa.int64()) for name in (*_TOTALS, "backlog_bytes")]
    + [("watermark", pa.timestamp("us")), ("sealed", pa.bool_())]
)


class Checkpoint:
    """A read-only view of a checkpoint, which is safe to use beside a running job. Times are UTC.

    Args:
        path: The checkpoint's folder or fsspec URL.
        storageOptions: The file system's options, such as credentials.

    >>> from dstream import Checkpoint, StreamingContext
    >>> with StreamingContext(checkpoint="ckpt") as ssc:
    ...     sales = ssc.queueStream([[("tea",), ("tea",)], [("tea",)]]).toTable("item varchar")
    ...     view = sales.groupBy("item").agg("count(*) AS n").named("sold").toMemory()
    ...     ssc.processAllAvailable()
    >>> Checkpoint("ckpt").batches()["rows_in"].tolist()
    [2, 1]
    >>> Checkpoint("ckpt").savepoint("copy", batch=0).state("sold").to_dict("records")
    [{'item': 'tea', 'n': 2}]
    """

    def __init__(self, path: Location, storageOptions: Options = None) -> None:
        self._retained = Retained(Storage(path, storageOptions))

    def __repr__(self) -> str:
        return f"Checkpoint({self._retained.storage.url!r})"

    def batches(self, limit: int | None = None) -> "pd.DataFrame":
        """A row of metrics for each retained batch. Nothing is unpickled.

        Args:
            limit: Show only the last so many batches.
        """
        return to_pandas(batch_table(self._retained.commits(limit=_limit(limit))))

    def steps(self) -> "pd.DataFrame":
        """The `name` and `role` of each saved step, and the sources that it `reads`."""
        return to_pandas(step_table(self._retained.newest()))

    def state(
        self, name: str, batch: int | None = None, *, where: str | None = None, limit: int | None = None
    ) -> "pd.DataFrame":
        """A step's state, like Spark's state data source. A DStream's is unpickled, so trust it as you would code.

        Args:
            name: The step's name, as `steps()` lists it.
            batch: Show the state as it was after this batch; by default the newest.
            where: An SQL condition. Only the rows that meet it are ever in memory together.
            limit: The most rows to return, and to have in memory together.
        """
        import pandas as pd

        commit = self._retained.commit(batch)
        state = SavedState(self._retained.storage, commit, name)
        with self._retained.reading(commit.batch):
            rows, _ = state.first(where, _limit(limit))
        frame = to_pandas(rows.drop_columns(list(state.pickled)))
        for column in state.pickled:
            frame[column] = pd.Series(state.values(rows, column), dtype=object)
        return frame

    def rejected(self, reason: str | None = None, *, limit: int | None = None) -> "pd.DataFrame":
        """The dead letters: the rows that the job has rejected, as `batch`, `reason`, `origin`, `detail`, `record`.

        Args:
            reason: Show only the rows with this reason, such as `"late"` or `"malformed"`.
            limit: Show only the last so many rows.
        """
        return to_pandas(newest_rejected(self._retained, Choice(reason), _limit(limit)))

    def exportRejected(
        self, path: Location, reason: str | None = None, *, storageOptions: Options = None
    ) -> dict[str, int]:
        """Write the rejected rows as files to fix and feed in again, and return their number in each subfolder.

        Args:
            path: A new or empty folder.
            reason: Export only the rows with this reason.
            storageOptions: The options of that folder's file system.
        """
        return export(self._retained, Choice(reason), Storage(path, storageOptions))

    def savepoint(self, path: Location, batch: int | None = None, *, storageOptions: Options = None) -> "Checkpoint":
        """Copy the job's state to a new checkpoint with an id of its own, and return that.

        Args:
            path: A new or empty folder.
            batch: Copy the job as it was after this batch; by default the newest.
            storageOptions: The options of that folder's file system.
        """
        savepoint(self._retained, Storage(path, storageOptions), batch)
        return Checkpoint(path, storageOptions)


def batch_table(commits: Iterable[Commit]) -> pa.Table:
    rows = []
    for commit in commits:
        row = vars(Progress.from_json(commit.progress))
        row |= {name: sum(row[name].values()) for name in _TOTALS}
        rows.append(row | {"time": commit.time_ms, "watermark": row["watermark_us"], "sealed": commit.sealed})
    return pa.Table.from_pylist(rows, _BATCHES)


def step_table(commit: Commit | None) -> pa.Table:
    steps = commit.steps if commit else {}
    rows = [{"name": name, "role": step.role, "reads": ", ".join(step.origins)} for name, step in steps.items()]
    return pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(("name", "role", "reads"), pa.string())))


def _limit(limit: int | None) -> int | None:
    return None if limit is None else whole(limit, "limit")
