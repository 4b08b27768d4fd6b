"""A model's place in one job: the step that saves it, the streams that it learns from, and reading it back.

A step that scores is no child of that step. It reads what the last commit saved, so its result cannot depend on the
order in which a job is written, and a model may learn from its own predictions.
"""

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.errors import DStreamError
from dstream.core.task import BatchInfo, Task
from dstream.driver.job import Job
from dstream.execution.dataset import Dataset, current_scope
from dstream.execution.engine import Scope
from dstream.graph.batch import Batch
from dstream.graph.contracts import Watermark
from dstream.graph.graph import Graph
from dstream.graph.names import claim, counterparts
from dstream.graph.nodes import Node, Transform
from dstream.graph.stateful import Stateful, manifest_of
from dstream.ml.learning import SavedModel, SaveModel, learned

if TYPE_CHECKING:
    from dstream.ml.algorithm import Algorithm


class Binding:
    """`node` is one of the job's outputs, so the model is kept whether or not anything is scored, or learned."""

    def __init__(self, owner: "Algorithm", job: Job) -> None:
        self.owner, self.job = owner, job
        self._inputs: list[Node] = []
        self._attempt: tuple[Scope, Json] | None = None
        self._final: pa.Table | None = None
        self.node = self._add_node([])
        job.on_close.append(self._keep)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`getOrCreate` has loaded the job. The owner may be one of the program's own objects, which is to see it."""
        vars(self).update(state)
        self.owner._binding = self

    @property
    def is_active(self) -> bool:
        """Whether the job has begun to run, and not ended."""
        return self.job.begun and not self.job.ended.is_set()

    @property
    def has_run(self) -> bool:
        """Whether the job has begun to run, or is being replayed."""
        return self.job.begun or self._attempt is not None

    def train_on(self, node: Node) -> None:
        """Learn from one more stream. The step is replaced, which is how a job that is run by hand learns of it."""
        earlier, self.node = self.node, self._add_node([*self._inputs, node])
        self.job.outputs.remove(earlier)
        self._inputs.append(node)

    def before(self, batch: Batch) -> SavedModel:
        """The model that scores a batch, and that learns from it."""
        return self._saved(batch.values.get(self.node))

    def begin(self, batch: Batch) -> None:
        """Users' functions may ask for the model while a batch runs, and that of a replay is not the job's."""
        self.owner._follow(self)
        if (scope := current_scope.get()) is not None:
            self._attempt = scope, batch.values.get(self.node)

    def committed(self) -> pa.Table:
        """The state in the newest commit; or the initial one."""
        job, (scope, value) = self.job, self._attempt or (None, None)
        if scope is not None and scope.open:
            return self._saved(value).read(Task("", in_batch=scope.batch))
        if self._final is not None:
            return self._final
        driver = job.driver
        value = driver.values.get(self.node) if driver and self.node in driver.names else self._in_checkpoint()
        info = BatchInfo("", 0, 0, job.storage, job.settings) if job.storage else None
        return self._saved(value).read(Task("", in_batch=info))

    def _saved(self, value: Json) -> SavedModel:
        manifest = manifest_of(value)
        return SavedModel(self.node.operator.layout, manifest, None if manifest.runs else self.owner._initial)

    def _in_checkpoint(self) -> Json:
        """The job has not opened, and may be only partly built, so no other step's state is judged."""
        commit = self.job._newest()
        name = commit and counterparts(Graph(self.job.outputs), commit).get(self.node)
        if not commit or not name or name in self.job._resets:
            return None
        saved = claim(Graph([self.node]), dataclasses.replace(commit, steps={name: commit.steps[name]})).saved
        return saved[self.node].value if self.node in saved else None

    def _add_node(self, inputs: list[Node]) -> "ModelNode":
        label = f"learn({self.owner._label})"
        node = ModelNode(self, Transform(label, inputs, self._learn, fingerprint="learn", eager=True))
        node.describe()
        self.job.add_output(node)
        return node

    def _learn(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        if not (arrived := [dataset for dataset in inputs if dataset is not None]):
            return None
        return learned(self.node.parents[0].label, self.owner._learner(), self.before(batch), batch, arrived)

    def _keep(self) -> None:
        """A temporary checkpoint is about to go. One that cannot be read now is read when the model is asked for."""
        if self.job.driver is not None:
            with contextlib.suppress(DStreamError, OSError):
                self._final = self.committed()


class ModelNode(Stateful):
    """The step that saves a model. One that has learned nothing yet has nothing to lose, and so fits any edit."""

    def __init__(self, binding: Binding, learning: Node) -> None:
        super().__init__(binding.owner._label, [learning], SaveModel(binding.owner._learner()))
        self._binding = binding

    def describe(self) -> None:
        """Take the owner's name and settings, by which the step is known when the job is edited."""
        owner = self._binding.owner
        self.fingerprint, self.given_name = owner._fingerprint(), None
        if owner._name is not None:
            self.give_name(owner._name)

    def watermark(self, batch: Batch) -> Watermark:
        self._binding.begin(batch)  # No node computes anything before all have been asked for this.
        return super().watermark(batch)

    def can_drop(self, value: Json) -> bool:
        return not manifest_of(value).runs

    def signature(self) -> Json:
        return {**super().signature(), "operator": self._binding.owner._signature()}

    def incompatibility(self, saved: Json) -> str | None:
        return self._binding.owner._incompatibility(saved["operator"]) or super().incompatibility(saved)
