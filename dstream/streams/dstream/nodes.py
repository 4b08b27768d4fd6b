"""Where a DStream's nodes differ from the plain kinds: what each does when an input has nothing for it."""

import functools
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dstream.checkpoint.records import Json
from dstream.connectors.queue import QueueSource
from dstream.core.errors import StateMismatch
from dstream.dataset.dataset import Dataset, from_partitions
from dstream.dataset.formats import ROWS
from dstream.dataset.frozen import Frozen
from dstream.graph.batch import Batch
from dstream.graph.nodes import Node, Transform
from dstream.graph.source import SourceNode
from dstream.graph.stateful import Stateful
from dstream.graph.window import Window
from dstream.operators.keyed_rows import KEYED, keyed
from dstream.operators.python_state import EveryKey, PythonState


class Queue(SourceNode):
    """Gives `idle` once the queue is used up. That is not input, so it never keeps a job from finishing.

    As in PySpark, it moves on only at ticks whose batch something will read.
    """

    def __init__(self, source: QueueSource, period_ms: int, idle: Dataset) -> None:
        super().__init__("queueStream", source, period_ms)
        self.trait, self._idle = source.signature(), idle

    def planned(self, batch: Batch) -> Json:
        entry = super().planned(batch)
        return entry if entry and _is_read(self, batch) else None

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        if not batch.runs(self) or not _is_read(self, batch):
            return None
        return self._idle if self.planned(batch) is None else super().compute(batch)


class Combined(Transform):
    """A step with several inputs. One that has no output now counts as empty."""

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        if batch.runs(self):
            return self.fn(batch, *(dataset or from_partitions("empty", ROWS, []) for dataset in inputs))
        # An input with a shorter period is not read now, but any state behind it must still move on.
        batch.forced.extend(dataset for dataset in inputs if dataset is not None)
        return None


class KeyedState(Stateful):
    """State by Python key. The first time that it runs, `initial` is a second input.

    When its parent has no output, the operator runs with no inputs.
    """

    operator: PythonState

    def __init__(
        self, parent: Node, operator: PythonState, functions: Sequence[Any], trait: str, initial: Dataset | None = None
    ) -> None:
        super().__init__(operator.label, [parent], operator, parent.period_ms, trait)
        self._functions, self._initial = functions, initial

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        [arrived] = inputs
        fresh = batch.values.get(self) is None
        self.operator.functions = Frozen(self._functions)
        if arrived is None:
            return None if fresh else super().compute(batch)
        datasets = [arrived, self._initial] if fresh and self._initial else [arrived]
        by_key = functools.partial(keyed, self.label, isinstance(self.operator, EveryKey))
        return super().compute(batch, *(pairs.map("", by_key, KEYED) for pairs in datasets))


class WindowTotals(KeyedState):
    """The totals of the batches that a window with `deltas` has let in. Neither is of use without the other."""

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        [window] = self.parents
        assert isinstance(window, Window)
        totals, batches = batch.values.get(self), batch.values.get(window)
        if (totals is not None and batches is None) or (totals is None and window.has_shown(batch)):
            kept, lost = (window, self) if totals is None else (self, window)
            raise StateMismatch(
                f'step "{batch.names[kept]}" has saved state, which is wrong without that of "{batch.names[lost]}".',
                f"Start both afresh: --reset {shlex.quote(batch.names[kept])}",
            )
        return super().compute(batch, *inputs)


def _is_read(node: Node, batch: Batch) -> bool:
    """Whether the node's output in this batch reaches state or an output, now or through windows."""
    readers = defaultdict(list)
    for reader in batch.demands:
        for parent in reader.parents:
            readers[parent].append(reader)
    seen, paths = set(), [iter([(node, batch.time_ms - batch.plan.zero_ms)])]
    while paths:
        if (reached := next(paths[-1], None)) is None:
            paths.pop()
        elif isinstance(reached[0], Stateful) or reached[0].period_ms is None or reached[0] not in readers:
            return True
        elif reached not in seen:
            seen.add(reached)
            paths.append(_reads(readers, *reached))
    return False


def _reads(readers: Mapping[Node, list[Node]], node: Node, age_ms: int) -> Iterator[tuple[Node, int]]:
    """Each step that reads what the node gives when the job is `age_ms` old, with the job's age by then."""
    for reader in readers[node]:
        period_ms, span_ms = reader.period_ms or 1, reader.length_ms if isinstance(reader, Window) else 1
        for then_ms in range(age_ms + -age_ms % period_ms, age_ms + span_ms, period_ms):
            yield reader, then_ms
