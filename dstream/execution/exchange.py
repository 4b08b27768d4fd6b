"""The shuffle: how buckets travel from map tasks to reduce tasks, always in the order of the map tasks.

What a task sends is a list of map outputs, each with a bucket for every reader: in memory, or in an indexed file. In
a wide shuffle a relay takes the outputs of some neighbouring map tasks and writes them as one file, so a reader
fetches one piece for each relay, not for each map task.
"""

import itertools
import pickle
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dstream.core.task import Task
from dstream.execution.formats import Format, size_of

SCRATCH = "scratch"
"""The channel that notes files needed only until the batch ends."""

_DIRECT_BYTES = 8 << 20
_READS_AT_ONCE = 16


class Spilled(NamedTuple):
    """A file in which bucket `i` is the bytes `edges[i]:edges[i + 1]`, a pickled list of encoded parts."""

    name: str
    edges: NDArray[np.int64]


def send(format: Format, buckets: Sequence[Any], task: Task, may_spill: bool) -> list[Any]:
    """A map task's result."""
    encoded = format.encode_buckets(buckets)
    return relay(format, [encoded], task) if may_spill and size_of(encoded) > _DIRECT_BYTES else [encoded]


def relay(format: Format, map_outputs: Sequence[Any], task: Task) -> list[Any]:
    """Spill the map outputs that are in memory to a file."""
    passed: list[Any] = []
    for is_spilled, neighbours in itertools.groupby(map_outputs, lambda sent: isinstance(sent, Spilled)):
        if is_spilled:
            passed += neighbours
            continue
        pieces = [pickle.dumps(parts, 5) for parts in format.regroup(list(neighbours))]
        name = task.write("shuffle", b"".join(pieces), durable=False)
        task.note(SCRATCH, None, name)
        passed.append(Spilled(name, np.cumsum([0, *map(len, pieces)])))
    return passed


def receive(format: Format, map_outputs: Sequence[Any], bucket: int, task: Task) -> Any:
    """One reader's partition."""

    def fetch(sent: Any) -> list[Any]:
        if not isinstance(sent, Spilled):
            return [sent[bucket]]
        return pickle.loads(task.batch.storage.read(sent.name, *sent.edges[bucket : bucket + 2].tolist()))

    if sum(isinstance(sent, Spilled) for sent in map_outputs) > 1 and not task.batch.storage.local:
        with ThreadPoolExecutor(_READS_AT_ONCE, "dstream-fetch") as pool:
            fetched = list(pool.map(fetch, map_outputs))
    else:
        fetched = list(map(fetch, map_outputs))
    return format.concat([format.decode(part) for parts in fetched for part in parts])
