"""The node that hash-partitions its inputs by key, and runs an operator on each partition's slice of the state."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

from dstream.checkpoint.records import Json
from dstream.core.columns import EARLIEST, LATEST
from dstream.core.hashing import slots_of
from dstream.core.saved_code import in_step
from dstream.core.task import Task
from dstream.execution.dataset import BY_HASH, Dataset, Narrow
from dstream.execution.engine import Scope
from dstream.graph.backfill import Upstream
from dstream.graph.batch import Batch
from dstream.graph.contracts import Operator, RequiredColumns, Step, Watermark
from dstream.graph.event_time import nearest_clocks
from dstream.graph.graph import Graph, digest
from dstream.graph.nodes import Node
from dstream.graph.sides import Sides
from dstream.graph.stalls import Stalls
from dstream.state.layout import EVENT_DUE, Layout
from dstream.state.manifest import Manifest
from dstream.state.store import Store

_STATE = "state"


class Stateful(Node):
    """Its saved value is `{"runs": manifest, "watermarks": reached on each input}`, or `None` until it has run.

    If it keeps rows by the side of a join or of an updating union, the value also has `"sides"`. If some of its inputs
    can be backfilled alone, it has their `"recipes"`. It may have the operator's `"memo"`.
    """

    role = "state"

    always_snapshots = False
    """Whether every batch that runs gives all of its rows, as for a backfill."""

    def __init__(
        self,
        label: str,
        parents: Sequence[Node],
        operator: Operator,
        period_ms: int | None = None,
        fingerprint: str | None = None,
    ) -> None:
        super().__init__(label, parents, period_ms, fingerprint)
        self.operator, self.default_name, self.disposable = operator, operator.default_name, operator.disposable
        self._backfilled: list[tuple[Stateful, int]] = []
        self.snapshots_all = operator.snapshots_all
        is_timed = EVENT_DUE in operator.layout.clocks
        self.stalls = Stalls(nearest_clocks(parents) if is_timed else [])
        upstream = [Upstream(parent) for parent in self.parents] if operator.needs_backfill else []
        self._replaceable: dict[int, tuple[str, list[Node]]] = {}
        """For each input that can be backfilled alone, a digest of how it is made, and its producers."""
        for side, given in enumerate(upstream):
            for producer in given.producers:
                cast(Stateful, producer)._backfilled.append((self, side))
            if all(each.is_complete for each in upstream):
                self.originals, self.disposable = [*self.originals, *given.producers], True
            elif given.is_complete and operator.replaces_inputs:
                lineage = Graph([self.parents[side]]).lineages[self.parents[side]]
                self._replaceable[side] = digest(lineage, str(operator.layout.schema)), given.producers
            else:
                self.producers = [*self.producers, *given.producers]
        merges = [self, *(node for given in upstream for node in given.steps if node not in given.producers)]
        self._sides = Sides([side for node in merges if len(node.parents) > 1 for side in node.parents])

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        datasets = [dataset for dataset in inputs if dataset is not None]
        if not batch.runs(self) or len(datasets) < len(inputs):
            return None
        operator, step, manifest = self.operator, self._step(batch), manifest_of(batch.values.get(self))
        count = (
            operator.num_partitions or batch.info.settings.partitions or self._parallelism(batch, datasets, manifest)
        )
        if type(operator).prepare is not Operator.prepare:
            datasets = [
                dataset.map(f"prepare {step.name}", functools.partial(_prepare, operator, step, side))
                for side, dataset in enumerate(datasets)
            ]
        shuffled = [dataset.shuffle(step.name, count) for dataset in datasets]
        snapshot = self.always_snapshots or self._must_snapshot(batch)
        apply = functools.partial(_apply, operator, step, batch.frozen.get(self, -1), count, snapshot)
        name, parts = f"state {step.name}", list(enumerate(manifest.partition(count)))
        partitioner = BY_HASH if operator.keeps_keys else None
        return Narrow(name, count, operator.format, shuffled, apply, parts=parts, partitioner=partitioner)

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        return self.operator.needs(required, side)

    def watermark(self, batch: Batch) -> Watermark:
        reached, end = min(self._reached(batch)), self._step(batch).watermark.end
        return Watermark(*(mark if abs(mark) == LATEST else self.operator.hold_back(mark) for mark in (reached, end)))

    def is_due(self, batch: Batch) -> bool:
        manifest = manifest_of(batch.values.get(self))
        if self._must_snapshot(batch) or self._replaced(batch):
            return True
        if batch.plan.flush and self.operator.buffers and manifest.runs:
            return True
        clocks = self.operator.clocks(self._step(batch), batch.time_ms * 1000).items()
        return any((due := manifest.next_due(clock)) is not None and due <= now for clock, now in clocks)

    def has_timers(self, value: Json) -> bool:
        return any(manifest_of(value).next_due(clock) is not None for clock in self.operator.layout.clocks)

    def save(self, batch: Batch, scope: Scope) -> Json:
        reports = scope.notes(_STATE).get(batch.names[self], [])
        if self not in batch.computed:
            return batch.values.get(self)
        # Anything else would commit a state with some keys missing, or with two versions of them.
        if not reports or sorted(index for index, *_ in reports) != list(range(reports[0][1])):
            raise RuntimeError(f"step {batch.names[self]} did not run exactly once for each of its partitions")
        manifest = Manifest.of(run for *_, partial in reports for run in partial.runs)
        step = self._step(batch)
        self.stalls.look(batch, step.name)
        value: Json = {"runs": manifest.to_json(), "watermarks": [mark.end for mark in step.inputs]}
        if (memo := self.operator.memo(step)) is not None:
            value["memo"] = memo
        if self._replaceable:
            value["recipes"] = [recipe for recipe, _ in self._replaceable.values()]
        return {**value, "sides": sides} if (sides := self._sides.to_json(batch.names)) else value

    def report_waiting(self, names: Mapping[Node, str], values: Mapping[Node, Json], time_ms: int) -> None:
        """Once the input is used up: say so if output is waiting for the watermark."""
        operator = self.operator
        if operator.owes_output and (due := manifest_of(values.get(self)).next_due(operator.output_clock)) is not None:
            waited_us = 0 if operator.lateness_us else min((c.lateness_us for c in self.stalls.clocks), default=0)
            self.stalls.report(names[self], due + waited_us, names, values, time_ms)

    def can_drop(self, value: Json) -> bool:
        return self.disposable or (self.operator.buffers and not manifest_of(value).runs)

    def files(self, value: Json) -> list[str]:
        return manifest_of(value).files

    def signature(self) -> Json:
        operator = self.operator
        return {"layout": operator.layout.to_json(), "view": operator.view(), "operator": operator.signature()}

    def incompatibility(self, saved: Json) -> str | None:
        self.operator.resume(saved["operator"])
        layout = Layout.from_json(saved["layout"])
        return self.operator.incompatibility(saved["operator"]) or self.operator.layout.incompatibility(layout)

    def has_swapped_sides(self, value: Json, names: Mapping[Node, str]) -> bool:
        return self._sides.are_swapped((value or {}).get("sides", []), names)

    def is_fresh(self, batch: Batch) -> bool:
        """Whether the step starts from nothing in this batch, so that it may need a backfill."""
        return batch.values.get(self) is None

    def _must_snapshot(self, batch: Batch) -> bool:
        consumers = ((node, side) for node, side in self._backfilled if node in batch.names)
        is_wanted = any(node.is_fresh(batch) or side in node._replaced(batch) for node, side in consumers)
        return is_wanted and batch.values.get(self) is not None

    def _replaced(self, batch: Batch) -> tuple[int, ...]:
        """The inputs whose steps have been edited or reset since its state was saved."""
        saved: Json = batch.values.get(self)
        return tuple(
            side
            for side, (recipe, producers) in (self._replaceable.items() if saved else ())
            if recipe not in saved.get("recipes", ()) or any(batch.values.get(node) is None for node in producers)
        )

    def _reached(self, batch: Batch) -> list[int]:
        saved = (batch.values.get(self) or {}).get("watermarks", [])
        return [*saved, *[min(saved, default=EARLIEST)] * len(self.parents)][: len(self.parents)]

    def _step(self, batch: Batch) -> Step:
        plan, given = batch.plan, (batch.watermarks[parent] for parent in self.parents)
        inputs = tuple(
            Watermark(max(mark.start, reached), LATEST if plan.finish else max(mark.end, reached))
            for mark, reached in zip(given, self._reached(batch), strict=True)
        )
        watermark = Watermark(*map(min, zip(*inputs, strict=True)))
        fresh, replaced = self.is_fresh(batch), self._replaced(batch)
        on_time, memo = self._on_time(batch, watermark), (batch.values.get(self) or {}).get("memo")
        return Step(batch.names[self], watermark, inputs, fresh, plan.flush, plan.finish, on_time, memo, replaced)

    def _on_time(self, batch: Batch, watermark: Watermark) -> Watermark:
        if not (lateness_us := self.operator.lateness_us):
            return watermark
        # A watermark never goes back, so it is less than the allowed lateness behind for a while after that has grown.
        most = min(clock.planned(batch) for clock in self.stalls.clocks)
        return Watermark(*(max(mark, min(mark + lateness_us, most)) for mark in watermark))

    def _parallelism(self, batch: Batch, inputs: Sequence[Dataset], manifest: Manifest) -> int:
        executor, most = batch.engine.executor, max(dataset.num_partitions for dataset in inputs)
        by_input = 1 if most <= 1 else min(executor.num_partitions, most)
        by_state = min(executor.num_partitions, batch.num_partitions(manifest.size)) if self.is_due(batch) else 1
        clocks = self.operator.clocks(step := self._step(batch), batch.time_ms * 1000).items()
        scans = self.always_snapshots or self._must_snapshot(batch) or step.replaced or self.operator.scans(step)
        read = manifest.size if scans else sum(manifest.due_size(*clock) for clock in clocks)
        return max(by_input, by_state, batch.partitions_to_fit(read))


def manifest_of(value: Json) -> Manifest:
    """The manifest in a stateful step's saved value."""
    return Manifest.from_json(value["runs"]) if value else Manifest()


def _prepare(operator: Operator, step: Step, side: int, task: Task, index: int, data: Any) -> Any:
    return operator.prepare(task, step, side, data)


def _apply(
    operator: Operator,
    step: Step,
    frozen: int,
    num_partitions: int,
    snapshot: bool,
    task: Task,
    part: tuple[int, Manifest],
    *inputs: Any,
) -> Any:
    index, manifest = part
    slots = slots_of(index, num_partitions)
    store = Store(task, operator.layout, manifest, slots, frozen=frozen, merges_all=operator.buffers)
    with in_step(step.name):
        output, changes = operator.apply(task, step, inputs, store)
    if snapshot:
        output = operator.snapshot(task, step, output, store)
    task.note(_STATE, step.name, (index, num_partitions, store.write(changes)))
    return output
