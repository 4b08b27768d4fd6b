"""A job's graph, and the stages of one of its batches, as text. No input is read and none of the user's code runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from dstream.checkpoint.records import Plan
from dstream.core.durations import format_us
from dstream.core.settings import Settings
from dstream.core.storage import Storage
from dstream.core.task import BatchInfo
from dstream.execution.dataset import Dataset, Leaf, union
from dstream.execution.engine import Engine
from dstream.execution.formats import ROWS, TABLES
from dstream.execution.stages import Outline
from dstream.execution.unions import bounded
from dstream.graph.batch import Batch
from dstream.graph.graph import Graph
from dstream.graph.nodes import Node, Transform
from dstream.graph.source import SourceNode
from dstream.planner.explain import plan_lines
from dstream.planner.nodes import PlanNode


class PlanText(str):
    """Shows as itself in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def explain(
    graph: Graph, plans: Mapping[Node, PlanNode], names: dict[Node, str], engine: Engine, settings: Settings
) -> PlanText:
    """The logical plan, if there are tables; the steps; and the stages of a batch that is large enough to be split."""
    numbers = {node: number for number, node in enumerate(graph.nodes, 1)}
    logical = plan_lines([plans[node] for node in graph.nodes if node in plans])
    lines = [*(["Logical plan", *(f"  {line}" for line in logical), ""] if logical else []), "Steps"]
    for node, number in numbers.items():
        parents = ", ".join(str(numbers[parent]) for parent in node.parents)
        facts = [f'{node.role} "{names[node]}"'] if node in names else []
        facts += [f"keeps {node.keeps}"] if node.keeps else []
        facts += [f"every {format_us(node.period_ms * 1000)}"] if node.period_ms else []
        if isinstance(node, SourceNode) and (columns := graph.required_columns[node]) is not None:
            facts.append(f"parses {', '.join(sorted(columns)) or 'no column'}")
        inputs, notes = f" <- {parents}" if parents else "", f"  [{'; '.join(facts)}]" if facts else ""
        lines.append(f"  {number}. {node.label or 'check rows for the sink'}{inputs}{notes}")
    num_partitions, datasets = _stand_in_batch(graph, names, engine, settings)
    lines += ["", f"Stages of a batch with {num_partitions} partitions"]
    return PlanText("\n".join([*lines, *(f"  {line}" for line in engine.explain(datasets))]))


def outline(graph: Graph, names: dict[Node, str], engine: Engine, settings: Settings) -> list[Outline]:
    """The same stages, as data."""
    return engine.outline(_stand_in_batch(graph, names, engine, settings)[1])


def described(stages: Sequence[Outline]) -> list[dict[str, Any]]:
    return [{key: getattr(stage, key) for key in ("name", "steps", "tasks", "inputs")} for stage in stages]


def _stand_in_batch(
    graph: Graph, names: dict[Node, str], engine: Engine, settings: Settings
) -> tuple[int, list[Dataset]]:
    num_partitions = settings.partitions or max(2, engine.executor.threads)
    info = BatchInfo("", 0, 0, Storage("memory://"), dataclasses.replace(settings, partitions=num_partitions))
    batch = Batch(info, Plan(0, 0, 0), engine, names, {}, graph.required_columns)
    graph.set_watermarks(batch)
    graph.build(batch, lambda node, *inputs: _stand_in(node, batch, num_partitions, *inputs))
    return num_partitions, batch.forced


def _stand_in(node: Node, batch: Batch, num_partitions: int, *inputs: Any) -> Dataset | None:
    if isinstance(node, SourceNode):
        format = ROWS if node.source.schema is None else TABLES
        return Leaf(node.label, format, [None] * num_partitions, lambda task, part: None)
    if isinstance(node, Transform) and node.eager:
        return bounded(union(inputs)).map(node.label, lambda task, index, data: data)
    return node.compute(batch, *inputs)
