"""The state behind `every`: rows wait in the checkpoint, so that many batches make one file and a crash loses none."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.columns import visible
from dstream.core.hashing import with_hash
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.contracts import Operator, Step
from dstream.state.layout import BATCH_DUE, Layout
from dstream.state.store import Store

_NUMBER, _COUNT, _BYTES = "_ds_number", "_ds_count", "_ds_bytes"


class OutputBuffer(Operator):
    """Rows are numbered in order of arrival. Row -1 holds their count and size, and when they are due."""

    num_partitions = 1
    buffers = True
    most_bytes = 128 << 20
    """Rows go out early at this size, since one task holds them all."""

    def __init__(self, schema: pa.Schema, every_ms: int, destination: str) -> None:
        self.default_name, self._schema, self._every_us = f"gathered-{destination}", visible(schema), every_ms * 1000
        counters = [(name, pa.int64()) for name in (_NUMBER, _COUNT, _BYTES, BATCH_DUE)]
        self.layout = Layout(pa.schema([*self._schema, *counters]), (), (_NUMBER,))

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        return with_hash(materialize(data).select(self._schema.names), ())

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        rows, now = inputs[0].select(self._schema.names), task.batch.time_ms * 1000
        [tally] = store.get_exact(pa.table({_NUMBER: [-1]})).select([_COUNT, _BYTES, BATCH_DUE]).to_pylist() or [{}]
        count, size = tally.get(_COUNT, 0), tally.get(_BYTES, 0) + rows.nbytes
        due = min(tally.get(BATCH_DUE, now + self._every_us), (now // self._every_us + 1) * self._every_us)
        if step.flush or due <= now or size >= self.most_bytes:
            waiting = store.scan().slice(1).select(self._schema.names)
            store.clear()
            return pa.concat_tables([waiting, rows]), None
        if not rows.num_rows:
            return rows, None
        numbered = rows.append_column(_NUMBER, pa.array(np.arange(count, count + rows.num_rows)))
        tallied = pa.table({_NUMBER: [-1], _COUNT: [count + rows.num_rows], _BYTES: [size], BATCH_DUE: [due]})
        return self._schema.empty_table(), self.layout.changes(put=[numbered, tallied])

    def view(self) -> Json:
        return {"sql": f"SELECT * FROM state WHERE {_NUMBER} >= 0"}
