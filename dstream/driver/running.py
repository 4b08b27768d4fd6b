"""Steps 2 and 3 of a batch: run its tasks, then call back. Nothing done here counts until the commit."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dstream.checkpoint.records import Json
from dstream.core.errors import blame
from dstream.core.progress import Progress
from dstream.core.secrets import scrub_label
from dstream.core.task import Task
from dstream.driver.plan_overrides import record_dropped
from dstream.execution.call_sites import made_by
from dstream.execution.dataset import Dataset
from dstream.execution.execution import SCRATCH
from dstream.execution.formats import ROWS, TABLES, materialize
from dstream.graph.batch import Batch
from dstream.graph.event_time import EventTime
from dstream.graph.graph import Graph
from dstream.graph.nodes import Node
from dstream.graph.observer import Observer
from dstream.graph.rejects import REJECTS, UNMATCHED, WARNINGS
from dstream.graph.sink import ROWS_OUT, Callback, digests
from dstream.graph.source import ROWS_IN
from dstream.graph.stateful import Stateful, manifest_of

_MOST_STAGES = 8


@dataclass(frozen=True)
class Outcome:
    """What an attempt produced. `counts` are the fields of `Progress` that tasks report."""

    values: dict[Node, Json]
    rejected_files: list[str]
    scratch_files: list[str]
    warnings: list[str]
    counts: dict[str, Any]
    digests: dict[str, Json]


def run_batch(graph: Graph, batch: Batch, observers: Sequence[Observer], dropped: Mapping[str, Json]) -> Outcome:
    """One attempt at a planned batch. `dropped` are the inputs that the user has taken out of its plan."""
    rows_out: Counter[str] = Counter()
    with batch.engine.batch(batch.info) as scope:
        graph.set_watermarks(batch)
        rejects = replanned = record_dropped(batch, dropped)
        for phase in graph.phases:
            batch.forced.clear()
            batch.rejected.update(rejects)
            graph.build(batch, phase=phase)
            with contextlib.ExitStack() as stack:
                for node in graph.outputs:
                    if node in phase and node in batch.computed:
                        stack.enter_context(_reported(graph, batch, node, observers))
                batch.engine.run([(drained, range(drained.num_partitions)) for drained in drains(batch)])
            for callback in graph.of_kind(Callback):
                if callback in phase and (dataset := batch.computed.get(callback.parents[0])) is not None:
                    with _reported(graph, batch, callback, observers), made_by(graph.nodes.index(callback)):
                        rows_out[callback.label] += _call(callback, batch, dataset) or 0
            rejects = scope.notes(REJECTS)
            rejects |= {reason: [*rejects.get(reason, ()), *files] for reason, files in replanned.items()}
    for observer in observers:
        observer.batch_ran(
            scope.stage_times, {reason: [name for name, _ in files] for reason, files in rejects.items()}
        )
    rows_in, staged, unmatched = (
        {name: sum(counts) for name, counts in scope.notes(channel).items() if name}
        for channel in (ROWS_IN, ROWS_OUT, UNMATCHED)
    )
    return Outcome(
        values={node: node.save(batch, scope) for node in batch.names},
        rejected_files=[name for files in rejects.values() for name, _ in files],
        scratch_files=scope.notes(SCRATCH).get(None, []),
        warnings=list(scope.notes(WARNINGS)),
        counts={
            "rows_in": rows_in,
            "rows_out": {**+rows_out, **staged},
            "rejected": {reason: sum(count for _, count in files) for reason, files in rejects.items()},
            "unmatched": unmatched,
            "stage_ms": {
                scrub_label(stage): round(ms, 1) for stage, ms in Counter(scope.stage_ms()).most_common(_MOST_STAGES)
            },
        },
        digests=digests(scope),
    )


def progress_of(
    graph: Graph, batch: Batch, outcome: Outcome, started_ms: int, now_ms: int, interval_ms: int
) -> Progress:
    """The report on a batch that is about to be committed."""
    plan = batch.plan
    return Progress(
        plan.batch,
        plan.time_ms,
        started_ms,
        now_ms - started_ms,
        **outcome.counts,
        input_bytes=sum(planned["size"] for planned in plan.inputs.values()),
        backlog_bytes=sum(planned["backlog"] for planned in plan.inputs.values()),
        watermark_us=EventTime.least(plan),
        interval_ms=interval_ms,
        state_bytes={batch.names[node]: manifest_of(outcome.values[node]).size for node in graph.of_kind(Stateful)},
    )


def drains(batch: Batch) -> list[Dataset]:
    """Datasets that compute all that the batch must, and bring back nothing but notes."""
    return [d.map("", _drain_table if d.format is TABLES else _drain_rows, ROWS) for d in batch.forced]


def _drain_table(task: Task, index: int, data: Any) -> list[Any]:
    materialize(data)
    return []


def _drain_rows(task: Task, index: int, data: Any) -> list[Any]:
    return []  # A held partition is computed by a task of its own, and a sink has done its work by now.


def _call(callback: Callback, batch: Batch, dataset: Dataset) -> int | None:
    try:
        return callback.fn(batch, dataset)
    except Exception as error:
        blame(callback.label, error)


@contextlib.contextmanager
def _reported(graph: Graph, batch: Batch, node: Node, observers: Sequence[Observer]) -> Iterator[None]:
    event, failure = (batch.plan, graph.outputs.index(node), node.label), None
    for observer in observers:
        observer.output_started(*event)
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        for observer in observers:
            observer.output_ended(*event, failure)
