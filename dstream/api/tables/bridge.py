"""The method of `TableStream` that turns it into a `DStream`."""

import functools
from typing import TYPE_CHECKING, Any

from dstream.api.tables.base import TableBase
from dstream.execution.dataset import Dataset
from dstream.execution.formats import ROWS
from dstream.graph.batch import Batch
from dstream.graph.nodes import Transform
from dstream.operators.records import records

if TYPE_CHECKING:
    from dstream.api.dstreams.stream import DStream


class Bridge(TableBase):
    """From columns to Python rows."""

    def toDStream(self) -> "DStream[Any]":
        """A stream of named tuples. A column whose name cannot be a field's is called by its position, such as `_1`.

        The `_batch` and `_deleted` of `changes()` can be read by name all the same.

        >>> batches(stream(word=["a"], n=[1]).toDStream())
        [[Row(word='a', n=1)]]
        """
        from dstream.api.dstreams.stream import DStream  # It imports `TableStream`, for `toTable`.

        self._require_appending("toDStream")
        columns = tuple(self.columns)
        convert = functools.partial(records, columns)

        def compute(batch: Batch, dataset: Dataset) -> Dataset:
            return dataset.map("toDStream", convert, ROWS)

        return DStream(self._ssc, Transform("toDStream", [self._node], compute, self._job.interval_ms))
