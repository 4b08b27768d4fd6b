"""Where a DStream's nodes differ from the plain kinds: what each does when an input has nothing for it."""

import functools
import shlex
from collections.abc import Sequence
from typing import Any

from dstream.core import codes
from dstream.execution.closures import Frozen
from dstream.execution.dataset import Dataset, from_partitions
from dstream.execution.formats import ROWS
from dstream.graph.batch import Batch
from dstream.graph.nodes import Node, Transform
from dstream.graph.stateful import Stateful
from dstream.graph.window import WindowNode
from dstream.operators.python.keyed_rows import KEYED, keyed
from dstream.operators.python.state import EveryKey, PythonState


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
    keeps = "a value for each key, until its function or its TTL drops it"

    def __init__(
        self,
        parent: Node,
        operator: PythonState,
        functions: Sequence[Any],
        fingerprint: str,
        initial: Dataset | None = None,
    ) -> None:
        super().__init__(operator.label, [parent], operator, parent.period_ms, fingerprint)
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
        assert isinstance(window, WindowNode)
        totals, batches = batch.values.get(self), batch.values.get(window)
        if (totals is not None and batches is None) or (totals is None and window.has_shown(batch)):
            kept, lost = (window, self) if totals is None else (self, window)
            raise codes.INCOMPATIBLE_STATE(
                f'step "{batch.names[kept]}" has saved state, which is wrong without that of "{batch.names[lost]}".',
                f"Start both afresh: --reset {shlex.quote(batch.names[kept])}",
            )
        return super().compute(batch, *inputs)
