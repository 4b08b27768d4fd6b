"""One attempt at one batch, as the nodes see it while they build its datasets."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dstream.checkpoint.records import Json, Plan
from dstream.core.task import BatchInfo, Task
from dstream.execution.dataset import Dataset
from dstream.execution.engine import Engine
from dstream.graph.contracts import RequiredColumns, Watermark

if TYPE_CHECKING:
    from dstream.graph.nodes import Node

_COPIES = 16
_MOST_TASK_SIZES = 8


@dataclass(frozen=True)
class Batch:
    """`values` is what the last commit saved for each step. `frozen` is the newest layer under compaction.

    `watermarks` and `computed` are filled in as the graph is walked, parents first. So is `forced`: the datasets
    whose every partition must be computed before the commit, whether or not anything reads it. `rejected` is
    filled in between the phases: by reason, each staged file of rejected rows, with their number.
    """

    info: BatchInfo
    plan: Plan
    engine: Engine
    names: dict["Node", str]
    values: dict["Node", Json]
    required_columns: dict["Node", RequiredColumns]
    frozen: dict["Node", int] = field(default_factory=dict)
    watermarks: dict["Node", Watermark] = field(default_factory=dict)
    computed: dict["Node", Dataset] = field(default_factory=dict)
    forced: list[Dataset] = field(default_factory=list)
    rejected: dict[str, list[tuple[str, int]]] = field(default_factory=dict)

    @property
    def time_ms(self) -> int:
        """The batch's time."""
        return self.plan.time_ms

    def runs(self, node: "Node") -> bool:
        """Whether the node has output now. Table steps always do, and DStream steps at the ticks of their period."""
        return node.period_ms is None or (self.plan.tick and (self.time_ms - self.plan.zero_ms) % node.period_ms == 0)

    def num_partitions(self, size: int) -> int:
        """The number of partitions for `size` bytes: one for each thread, and further rounds once those grow large.

        So the memory that a batch's input takes at any moment follows the threads, and not the batch.
        """
        settings = self.info.settings
        worthwhile = math.ceil(size / settings.task_bytes)
        if settings.partitions or worthwhile <= 1:
            return settings.partitions or 1
        at_once = self.engine.executor.num_partitions
        return min(worthwhile, at_once * math.ceil(worthwhile / (at_once * _MOST_TASK_SIZES)))

    def partitions_to_fit(self, size: int) -> int:
        """The fewest partitions in which tasks can hold `size` bytes of state, with the copies that they make."""
        memory = self.engine.executor.memory
        return math.ceil(size * _COPIES / memory) if memory else 1

    def task(self) -> Task:
        """A task for work that the driver does itself."""
        return Task(self.engine.executor.ids.draw(), in_batch=self.info)
