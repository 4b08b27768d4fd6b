"""The methods of `TableStream` that bring rows to the driver."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dstream.api.tables.rows import RowSteps
from dstream.core.columns import visible
from dstream.core.errors import JobError
from dstream.core.extras import need
from dstream.core.frames import to_pandas
from dstream.core.messages import count, format_time
from dstream.core.settings import whole
from dstream.core.task import Task
from dstream.driver.job import Job
from dstream.execution.dataset import Dataset
from dstream.execution.formats import ROWS, materialize
from dstream.execution.functions import step_name
from dstream.expr.schemas import format_schema
from dstream.graph.batch import Batch
from dstream.graph.graph import Graph
from dstream.graph.sink import Callback
from dstream.graph.source import SourceNode
from dstream.graph.stateful import Stateful
from dstream.operators.memory import CurrentRows, Memory, NewestRows
from dstream.ui.frames import format_frame
from dstream.ui.notebook.cells import kernel_shell
from dstream.ui.notebook.context import show_live
from dstream.ui.notebook.live import Picture, failure_picture
from dstream.ui.notebook.pictures import Plot, table_picture
from dstream.ui.watch import Watch

if TYPE_CHECKING:
    import pandas as pd


class MemoryView:
    """The committed rows of a stream. It can be read while the job runs, and after it has stopped."""

    def __init__(self, job: Job, node: Stateful, operator: Memory) -> None:
        self._job, self._node, self._operator = job, node, operator
        self._final: pa.Table | None = None
        job.on_close.append(self._keep)

    def toArrow(self) -> pa.Table:
        """The rows as an Arrow table. Raises what made the job fail, if it has."""
        self._job.raise_error()
        return self._rows()

    def toPandas(self) -> "pd.DataFrame":
        """The rows as a pandas frame. Raises what made the job fail, if it has."""
        return to_pandas(self.toArrow())

    def plot(
        self,
        x: str | None = None,
        y: str | list[str] | None = None,
        *,
        by: str | None = None,
        transform: Callable[["pd.DataFrame"], Any] | None = None,
        **options: Any,
    ) -> None:
        """In a notebook, show a plot that follows the rows. `options` are those of pandas' `plot`, such as `kind`.

        `by` draws a series for each value of that column. `transform(frame)` returns what to plot instead of the rows.

        >>> stream(day=[1], sold=[5]).toMemory().plot("day", "sold", kind="bar")
        Traceback (most recent call last):
        dstream.core.errors.JobError: a live plot needs a notebook.
          Elsewhere, use toPandas().plot().
        """
        if kernel_shell() is None:
            raise JobError("a live plot needs a notebook.", "Elsewhere, use toPandas().plot().")
        need("matplotlib", "notebook", "plot")
        plot = Plot(x, y, by, transform, options)
        plot.check(visible(self._operator.layout.schema).names)

        def draw() -> Picture:
            return failure_picture(error) if (error := self._job.error) else plot.picture(self._rows())

        def version() -> object:
            job = self._job
            return job.error, job.ended.is_set(), job.driver and job.driver.values.get(self._node)

        show_live(self._job, draw, version)

    def __repr__(self) -> str:
        return f"<MemoryView: {format_schema(visible(self._operator.layout.schema))}>"

    def _ipython_display_(self) -> None:
        if kernel_shell() is None:
            print(repr(self))
            return
        [watch], job = Watch.of(self._job), self._job

        def draw() -> Picture:
            return failure_picture(job.error) if job.error else table_picture(self._rows(), watch.summary())

        show_live(job, draw, lambda: (job.totals.batches, job.driver, watch.summary()["status"]))

    def _rows(self) -> pa.Table:
        return self._read() if self._final is None else self._final

    def _read(self) -> pa.Table:
        rows = self._operator.shown(self._job.read_state(self._node))
        return rows.select(visible(rows.schema).names)

    def _keep(self) -> None:
        """A temporary checkpoint is about to go."""
        if self._job.error is None:
            self._final = self._read()


class DriverOutputs(RowSteps):
    """For notebooks, tests and small results."""

    def toMemory(self, maxRows: int | None = None) -> MemoryView:
        """A view of every row of an appending stream, or of the current rows of an updating one.

        With `maxRows`, an appending stream's view keeps only that many of the newest. It can change between runs.

        >>> view = stream(n=[1, 2, 3]).toMemory(maxRows=2)
        >>> ssc.processAllAvailable()
        >>> view.toPandas()["n"].tolist()
        [2, 3]
        """
        schema, limit = self._shape.schema, None if maxRows is None else whole(maxRows, "maxRows")
        operator = CurrentRows(schema) if self._shape.updates else NewestRows(schema, limit)
        node = Stateful("toMemory", [self._node], operator)
        self._job.add_output(node)
        return MemoryView(self._job, node, operator)

    def foreachBatch(self, fn: Callable[["pd.DataFrame", int], object]) -> None:
        """Call `fn(frame, batchId)` on the driver, for each batch that has input or output, before its commit.

        After a failure it may see a batch again, with the same id and input.

        >>> stream(n=[1, 2]).foreachBatch(lambda frame, batchId: print(batchId, frame["n"].sum()))
        >>> ssc.processAllAvailable()
        0 3
        """
        self._require_appending("foreachBatch")
        columns = self.columns
        sources = [node for node in Graph([self._node]).of_kind(SourceNode) if not node.source.passive]

        def call(batch: Batch, dataset: Dataset) -> int:
            rows = pa.concat_tables(batch.engine.collect(dataset)).select(columns)
            if rows.num_rows or any(source.planned(batch) for source in sources):
                fn(to_pandas(rows), batch.plan.batch)
            return rows.num_rows

        self._job.add_output(Callback(step_name("foreachBatch", fn), self._node, call))

    def pprint(self, num: int = 10) -> None:
        """Print the first `num` rows of each batch that has any. Of an updating stream, the changed rows.

        >>> stream(n=[1, 2, 3]).pprint(2)
        >>> ssc.processAllAvailable()
        Batch 0 at ...: 3 rows
         n
         1
         2
        ...
        """
        shown = self.changes().select("* EXCLUDE (_batch)") if self._shape.updates else self
        head = functools.partial(_head, whole(num, "num", 0), shown.columns)

        def call(batch: Batch, dataset: Dataset) -> int:
            heads = [part for parts in batch.engine.collect(dataset.map("pprint", head, ROWS)) for part in parts]
            if total := sum(rows for rows, _ in heads):
                frame = to_pandas(pa.concat_tables(table for _, table in heads).slice(0, num))
                title = f"Batch {batch.plan.batch} at {format_time(batch.time_ms * 1000)}: {count(total, 'row')}"
                print(title, format_frame(frame), "...\n" if total > num else "", sep="\n", flush=True)
            return total

        self._job.add_output(Callback("pprint", shown._node, call))


def _head(num: int, columns: list[str], task: Task, index: int, data: Any) -> list[tuple[int, pa.Table]]:
    table = materialize(data).select(columns)
    return [(table.num_rows, table.take(pa.array(range(min(num, table.num_rows)), pa.int64())))]
