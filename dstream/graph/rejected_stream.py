"""The job's rejected rows as a stream.

A batch runs in two phases: first the steps that do not read this stream, and then those that do, on what the first
phase has staged. So dead letters are committed with the batch that rejected them, and nothing waits for a later one.
What the second phase rejects is kept like any other rejected row, and does not enter the stream, so there is no loop.
"""

from collections.abc import Sequence

import pyarrow as pa

from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf
from dstream.execution.formats import TABLES
from dstream.graph.batch import Batch
from dstream.graph.nodes import Node
from dstream.graph.rejects import SCHEMA

_ROW_BYTES = 256


class RejectedNode(Node):
    """It saves nothing."""

    reads_rejected = True

    def __init__(self) -> None:
        super().__init__("rejectedStream", (), None)

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        files = [file for reason in sorted(batch.rejected) for file in batch.rejected[reason]]
        count = min(batch.num_partitions(_ROW_BYTES * sum(rows for _, rows in files)), len(files)) or 1
        return Leaf(self.label, TABLES, [[name for name, _ in files[at::count]] for at in range(count)], _read)


def _read(task: Task, names: Sequence[str]) -> pa.Table:
    import pyarrow.parquet as pq

    files = (pa.BufferReader(task.batch.storage.read(name)) for name in names)
    tables = (pq.ParquetFile(file, page_checksum_verification=True).read(use_threads=False) for file in files)
    return pa.concat_tables([SCHEMA.empty_table(), *tables])
