"""`MemoryView`: what `toMemory` returns."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from dstream.core import codes
from dstream.core.extras import need
from dstream.core.frames import to_pandas
from dstream.driver.job import Job
from dstream.expr.schemas import format_schema
from dstream.graph.stateful import Stateful
from dstream.operators.memory import Memory, in_order
from dstream.ui.notebook.cells import kernel_shell
from dstream.ui.notebook.context import show_live
from dstream.ui.notebook.live import Picture, Plot, failure_picture, table_picture
from dstream.ui.watch import Watch

if TYPE_CHECKING:
    import pandas as pd


class MemoryView:
    """The committed rows of a stream. It can be read while the job runs, and after it has stopped."""

    def __init__(self, job: Job, node: Stateful, columns: pa.Schema, order: str | None) -> None:
        self._columns, self._order = columns, order
        self._job, self._node, self._operator = job, node, cast(Memory, node.operator)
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
        """In a notebook, show a plot that follows the rows.

        Args:
            x: The column along the horizontal axis.
            y: The columns to draw.
            by: A column for each of whose values a series is drawn.
            transform: A function of the rows' frame that returns what to plot instead.
            **options: Those of pandas' `plot`, such as `kind`.
        """
        if kernel_shell() is None:
            raise codes.UNSUPPORTED_FEATURE("a live plot needs a notebook.", "Elsewhere, use toPandas().plot().")
        need("matplotlib", "notebook", "plot")
        plot = Plot(x, y, by, transform, options)
        plot.check(self._columns.names)

        def draw() -> Picture:
            return failure_picture(error) if (error := self._job.error) else plot.picture(self._rows())

        def version() -> object:
            job = self._job
            return job.error, job.ended.is_set(), job.driver and job.driver.values.get(self._node)

        show_live(self._job, draw, version)

    def __repr__(self) -> str:
        return f"<MemoryView: {format_schema(self._columns)}>"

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
        return (in_order(rows, self._order) if self._order else rows).select(self._columns.names)

    def _keep(self) -> None:
        """A temporary checkpoint is about to go."""
        if self._job.error is None:
            self._final = self._read()
