"""Sinks whose rows wait in the checkpoint until their batch has committed, as they cannot wait at the destination.

A receipt is `[partition, name, crc32]`, naming an Arrow file in `staged/`. Formats 1 and 2 have no checksum. A batch's
files are kept until a later batch has committed, which proves that they were published. So a missing file is never
taken for published output: either a newer driver has moved on, which the driver that meets the error then finds out, or
the checkpoint is damaged.
"""

import shlex
import zlib
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core import codes
from dstream.core.columns import visible
from dstream.core.storage import Storage
from dstream.core.task import Task, batch_of
from dstream.graph.contracts import EngineSink

STAGED = "staged"


class CheckpointSink(EngineSink):
    """`publish` reads its receipts back with `staged`. Rows keep their columns, even if the job is edited."""

    name: str
    _checkpoint: Storage

    def attach(self, name: str, checkpoint: Storage) -> None:
        self.name, self._checkpoint = name, checkpoint

    @property
    def reset_flag(self) -> str:
        """For a remedy: the option that starts this sink afresh, and drops what it has staged."""
        return f"--reset {shlex.quote(self.name)}"

    def stage(self, rows: pa.Table, task: Task) -> Json:
        rows, buffer = rows.select(visible(rows.schema).names), pa.BufferOutputStream()
        name = f"{STAGED}/{task.unique_name('arrow')}"
        with pa.ipc.new_stream(buffer, rows.schema) as writer:
            writer.write_table(rows)
        task.batch.storage.write(name, data := memoryview(buffer.getvalue()))
        return [task.partition, name, zlib.crc32(data)]

    def staged(self, receipts: Sequence[Json]) -> Iterator[pa.Table]:
        """On the driver: each task's rows, in the order of their partitions, and only one task's at a time."""
        for _, name, *checksum in sorted(receipts):
            if (data := self._checkpoint.find(name)) is None or checksum not in ([], [zlib.crc32(data)]):
                fault = "lacks" if data is None else "has a damaged"
                raise codes.CHECKPOINT_CORRUPT(
                    f"the checkpoint at {self._checkpoint.url} {fault} {name}, with rows for {self.origin}.",
                    f"Restore it from a whole copy. To give up that output: {self.reset_flag}",
                )
            yield pa.ipc.open_stream(data).read_all()

    def abort(self, job: str, is_aborted: Callable[[str], bool]) -> None:
        self._checkpoint.delete(f"{STAGED}/{name}" for name in self._checkpoint.list(STAGED) if is_aborted(name))

    def clean(self, job: str, batch: int) -> None:
        started = ((name, batch_of(name)) for name in self._checkpoint.list(STAGED))
        self._checkpoint.delete(f"{STAGED}/{name}" for name, number in started if number is not None and number < batch)
