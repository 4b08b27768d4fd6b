"""A bounded job: a plan with no stateful step, over datasets that are whole, is lowered as any other and run once."""

from collections.abc import Callable
from typing import cast

import pyarrow as pa

from dstream.checkpoint.records import Plan
from dstream.core.settings import Settings
from dstream.core.storage import Storage
from dstream.core.task import BatchInfo
from dstream.execution.dataset import Dataset
from dstream.execution.engine import Engine
from dstream.graph.batch import Batch
from dstream.graph.graph import Graph
from dstream.graph.nodes import Transform
from dstream.planner.lower import lower
from dstream.planner.nodes import PlanNode, Scan


def scan(label: str, columns: pa.Schema, read: Callable[[], Dataset]) -> PlanNode:
    """An input, whose tables have these columns."""
    return Scan(Transform(label, [], lambda batch: read()), columns)


def dataset_of(plan: PlanNode, engine: Engine, settings: Settings) -> Dataset:
    """The plan's rows, which nothing has computed yet. An action on them belongs to any batch that is running."""
    graph = Graph([node := lower(plan).node])
    info = BatchInfo("bounded", 0, 0, cast(Storage, None), settings)  # No step writes to a checkpoint.
    batch = Batch(info, Plan(0, 0, 0), engine, {}, {}, graph.required_columns)
    graph.build(batch)
    return batch.computed[node]
