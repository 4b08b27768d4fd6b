"""Background compaction of the state store: large merges, which run beside the batches until a commit adopts them.

A merge takes whole neighbouring layers, which tasks leave alone until it is adopted or forgotten.
Its result holds the same rows, so adopting it changes no answer.
"""

import math
from dataclasses import dataclass

import pyarrow as pa

from dstream.core.clock import Ids
from dstream.core.hashing import slots_of
from dstream.core.task import BatchInfo, Task
from dstream.state.cache import CACHE
from dstream.state.layout import Layout
from dstream.state.manifest import Manifest, RunRef
from dstream.state.pages import mergeable_bytes, worker_memory
from dstream.state.runs import Run, write_run

_FAN_IN = 4
_PIECE_BYTES = 64 << 20


@dataclass(frozen=True)
class Merge:
    """One compaction. `is_oldest` says that no layer lies beneath its inputs, so that tombstones can be dropped."""

    id: str
    layout: Layout
    inputs: Manifest
    is_oldest: bool

    @property
    def layer(self) -> int:
        """The newest layer taken, which is also the result's."""
        return self.inputs.runs[-1].layer

    def run(self, batch: BatchInfo, ids: Ids) -> list[RunRef]:
        """On a worker, perhaps twice. It works a range of hashes at a time, so memory stays bounded."""
        task = Task(f"{self.id}.{ids.draw()}", in_batch=batch)
        pieces, written = max(1, math.ceil(self.inputs.size / min(_PIECE_BYTES, mergeable_bytes()))), []
        for piece, inputs in enumerate(self.inputs.partition(pieces)):
            versions = [Run(ref, self.layout, batch).all() for ref in inputs.runs]
            if (rows := self.layout.newest(versions, tombstones=not self.is_oldest)).num_rows:
                written.append(write_run(task, self.layout, rows, self.layer, slots_of(piece, pieces)))
            if worker_memory():  # Or the allocator keeps what each piece has freed, while batches need it.
                pa.default_memory_pool().release_unused()
        return written

    def adopt(self, manifest: Manifest, written: list[RunRef], batch: BatchInfo) -> Manifest:
        """Put the result in place of the inputs."""
        CACHE.discard(batch, self.inputs.files)
        first = self.inputs.runs[0].layer
        return Manifest.of([*(run for run in manifest.runs if not first <= run.layer <= self.layer), *written])


def choose_merge(layout: Layout, manifest: Manifest, ids: Ids) -> Merge | None:
    """The compaction that `manifest` needs, if any. Without one, its layers shrink geometrically, so they are few."""
    layers = manifest.layers()
    if len(layers) > 1 and 4 * sum(layer.dead for layer in layers) > sum(layer.rows for layer in layers):
        return Merge(ids.draw(), layout, manifest, is_oldest=True)
    for first in range(len(layers) - _FAN_IN + 1):
        if layers[first].rows <= sum(layer.rows for layer in layers[first + 1 :]):
            inputs = Manifest(tuple(run for layer in layers[first:] for run in layer.runs))
            return Merge(ids.draw(), layout, inputs, is_oldest=first == 0)
    return None
