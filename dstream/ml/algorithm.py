"""What all streaming models share, and what MLlib's three share: training on DStreams, and scoring them.

The object that a user holds has only settings and an initial model. What is learned is in the job's checkpoint, as a
small table, the model's state. A batch makes the next state from the committed one and changes nothing in place, so it
may run any number of times. Rows stay in tasks: all that the driver sees of them is what partitions sum up.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import pyarrow as pa

from dstream.api.dstream import DStream
from dstream.api.get_or_create.handles import Handle
from dstream.api.get_or_create.recovery import being_set_up
from dstream.checkpoint.records import Json
from dstream.core import codes
from dstream.core.errors import DStreamError, UserCodeError
from dstream.core.task import BatchInfo, Task
from dstream.driver.job import Job
from dstream.execution.dataset import Dataset, Narrow, current_scope, from_partitions
from dstream.execution.engine import Scope
from dstream.execution.formats import ROWS, TABLES, Format
from dstream.execution.functions import given
from dstream.graph.batch import Batch
from dstream.graph.contracts import Operator, Step, Watermark
from dstream.graph.graph import Graph
from dstream.graph.names import claim, counterparts
from dstream.graph.nodes import Node, Transform
from dstream.graph.stateful import Stateful, manifest_of
from dstream.ml.points import Points, RowValidator, rejects
from dstream.rdd.rdd import RDD
from dstream.state.layout import Layout
from dstream.state.manifest import Manifest
from dstream.state.store import Store

RUNAWAY = 1000
"""An error so many times the size of the labels is no bad fit, but a descent that has diverged."""

ROW = "_ds_row"
"""The subkey of a state that is one row."""


Over = Callable[[Callable[[Any], Any]], list[Any]]
"""Applies a function to each partition of a batch, and gives the results in order."""


class Diverged(UserCodeError):
    """Training has diverged. The batch is not committed, so the model stays as it was."""

    code = "MODEL_DIVERGED"


class Learner(ABC):
    """An algorithm with its settings. It is pickled for tasks, and keeps nothing."""

    default_name: ClassVar[str]
    layout: ClassVar[Layout]
    view: ClassVar[Json] = None

    divides: ClassVar[bool] = True
    """Whether it needs only sums over partitions, so that `learn` may run on the driver."""

    iterates: ClassVar[bool] = False
    """Whether it passes over a batch many times, so that a small one is better brought to one task."""

    @abstractmethod
    def learn(self, state: pa.Table, over: Over) -> pa.Table:
        """The state after one batch; the very same table if nothing has changed."""

    @abstractmethod
    def model(self, state: pa.Table) -> Any:
        """The state as users see it: a new object, which they may change."""


@dataclass(frozen=True)
class SavedModel:
    """A model as it stood before a batch. Only one that has saved nothing carries its `initial` state to tasks."""

    layout: Layout
    manifest: Manifest
    initial: pa.Table | None

    def read(self, task: Task) -> pa.Table:
        if self.initial is not None:
            return self.initial
        return Store(task, self.layout, self.manifest).scan().select(self.layout.schema.names)


class SaveModel(Operator):
    """Its input is the model's new state, or no rows. A model never loses a row, so writing replaces it whole."""

    format = ROWS
    num_partitions = 1

    def __init__(self, learner: Learner) -> None:
        self.default_name, self.layout, self._view = learner.default_name, learner.layout, learner.view

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        [state] = inputs
        return [], self.layout.changes(put=[state]) if state.num_rows else None

    def view(self) -> Json:
        return self._view


def learned(label: str, learner: Learner, before: SavedModel, batch: Batch, inputs: Sequence[Dataset]) -> Dataset:
    """One partition with the state after learning from each of `inputs` in turn, or with no rows if it is unchanged."""
    counts = [dataset.num_partitions for dataset in inputs]

    def learn(task: Task, passes: Sequence[Over]) -> pa.Table:
        after = functools.reduce(learner.learn, passes, state := before.read(task))
        return learner.layout.schema.empty_table() if after is state else after

    def on_workers(step: str, dataset: Dataset, fn: Callable[[Any], Any]) -> list[Any]:
        results = batch.engine.collect(dataset.map(step, lambda task, index, partition: [fn(partition)], ROWS))
        return [result for [result] in results]

    def in_one_task(task: Task, index: int, *partitions: Any) -> pa.Table:
        spans = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return learn(task, [functools.partial(_each, partitions[start:end]) for start, end in spans])

    sizes = (size for dataset in inputs for size in on_workers("", dataset, operator.attrgetter("nbytes")))
    if not learner.divides or max(counts) <= 1 or (learner.iterates and sum(sizes) <= batch.info.settings.task_bytes):
        places = [(side, index) for side, count in enumerate(counts) for index in range(count)]
        return Narrow(label, 1, TABLES, inputs, in_one_task, reads=lambda index: places)
    passes = [functools.partial(on_workers, label, dataset) for dataset in inputs]
    return from_partitions(label, TABLES, [learn(batch.task(), passes)])


def _each(partitions: Sequence[Any], fn: Callable[[Any], Any]) -> list[Any]:
    return list(map(fn, partitions))


class Algorithm(Handle, ABC):
    """A model that a job keeps up to date."""

    _initial: pa.Table | None = None
    _name: str | None = None
    _binding: "Binding | None" = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        vars(made)["_made_by_set_up"] = being_set_up.get() is not None
        return made

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if being_set_up.get() is not None and name != "_binding":
            vars(self)["_assigned_by_set_up"] = self._assigned_by_set_up | {name}

    def named(self, name: str) -> Self:
        """Name the model's state, so that it stays this model's however the job is edited.

        Args:
            name: The step's name in the checkpoint.
        """
        self._require_idle("named")
        self._name = name
        return self._changed()

    def latestModel(self) -> Any:
        """A copy of the model in the newest commit, or else the initial one. Within a batch, the one that scores it."""
        state = self._binding.committed() if self._binding else self._initial
        return None if state is None else self._learner().model(state)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as one in a function that a task runs, begins with what has been committed."""
        state = {**vars(self), "_binding": None, "_initial": self._initial, "_name": self._name}
        if self._binding and self._binding.has_run:
            state["_initial"] = self._binding.committed()
        return {name: state[name] for name in sorted(state) if not hasattr(Handle, name)}

    @property
    def _label(self) -> str:
        return type(self).__name__

    @abstractmethod
    def _learner(self) -> Learner:
        """The settings as they are now, checked. Its `repr` is the same in every run."""

    @abstractmethod
    def _signature(self) -> dict[str, Json]:
        """What a saved model must agree in. Each key is worded to follow "now has"."""

    def _fingerprint(self) -> str:
        """What tells the model from others that learn from the same stream."""
        return given(f"{self._learner()} {self._signature()}", initial=self._initial)

    def _which(self) -> object:
        """What tells it from other models to the steps after `predictOn`. Without a name, that is just the object."""
        return self._name or self

    def _incompatibility(self, saved: dict[str, Json]) -> str | None:
        """Why a model that was saved under that signature cannot go on as this one."""
        for what, now in self._signature().items():
            if what in saved and not self._agrees(what, now, saved):
                return f"now has {what} {now}, but its saved model has {saved[what]}"
        return None

    def _agrees(self, what: str, now: Json, saved: dict[str, Json]) -> bool:
        return now == saved[what]

    def _bind(self, job: Job) -> "Binding":
        if self._binding is None or self._binding.job is not job:
            self._require_free()
            self._binding = Binding(self, job)
        return self._binding

    def _follow(self, binding: "Binding") -> None:
        """Of several contexts that were built with it, it belongs to the one that runs."""
        if self._binding is not binding:
            self._require_free()
            self._binding = binding

    def _require_free(self) -> None:
        if self._binding and self._binding.is_active:
            raise codes.CONTEXT_MISMATCH(
                f"this {self._label} belongs to another context, which is still running.",
                "Stop that one first; or make another model, perhaps from this one's latestModel().",
            )

    def _require_idle(self, method: str) -> None:
        if self._binding and self._binding.is_active:
            raise codes.INVALID_STATE(
                f"{method} comes too late: the job has started.", "Call it before the job starts."
            )

    def _begin_with(self, state: pa.Table) -> Self:
        self._require_idle("an initial model")
        self._initial = state
        if self._binding and self._binding.has_run:  # What a job that has ended learned is no longer the latest.
            self._binding = None
        return self._changed()

    def _changed(self) -> Self:
        if self._binding and not self._binding.has_run:
            self._binding.node.describe()
        return self


class Binding:
    """A model's place in one job: the step that saves it, the streams that it learns from, and reading it back.

    `node` is one of the job's outputs, so the model is kept whether or not anything is scored, or learned. A step that
    scores is no child of it, but reads what the last commit saved. So its result cannot depend on the order in which a
    job is written, and a model may learn from its own predictions.
    """

    def __init__(self, owner: Algorithm, job: Job) -> None:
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
        commit = self.job.newest_commit()
        name = commit and counterparts(Graph(self.job.outputs), commit).get(self.node)
        if not commit or not name or name in self.job.launch.resets:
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

    keeps = "the model"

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


class VectorModel(ABC):
    """A model of vectors, as it stands at one moment."""

    def predict(self, x: Any) -> Any:
        """The prediction for a vector; or for an RDD of vectors, an RDD of predictions.

        Args:
            x: A vector, or an RDD of them.
        """
        predictions = functools.partial(RowValidator("predict", self._size).predictions, self._predict)
        return x.mapPartitions(predictions) if isinstance(x, RDD) else next(predictions([x]))

    @property
    @abstractmethod
    def _size(self) -> int: ...

    @abstractmethod
    def _predict(self, points: Points) -> Any: ...


class VectorAlgorithm(Algorithm):
    """The base of MLlib's three streaming algorithms, which train on and score DStreams of vectors."""

    _how_to_begin: str
    _labeled = _binary = False

    def trainOn(self, dstream: DStream[Any], *, onError: str = "fail") -> None:
        """Learn from each batch of a stream, once. A model that is given several learns from them in that order.

        Args:
            dstream: Vectors for k-means, and `LabeledPoint`s for a regression.
            onError: `"fail"` stops the job at a bad row, and `"reject"` makes that row a dead letter.
        """
        label, rejecting = f"trainOn({self._label})", rejects(onError)
        binding = self._attach(dstream, "trainOn")

        def compute(batch: Batch, rows: Dataset) -> Dataset:
            return rows.map(label, RowValidator(label, self._size, rejecting, self._labeled, self._binary), Format())

        binding.train_on(Transform(label, [dstream._node], compute, dstream._period_ms))

    def predictOn(self, dstream: DStream[Any], *, onError: str = "fail") -> DStream[Any]:
        """Replace each vector by its prediction, from the model as it stood before the batch.

        Args:
            dstream: Vectors.
            onError: `"fail"` stops the job at a bad row, and `"reject"` makes that row a dead letter.
        """
        return self._score(dstream, "predictOn", rejects(onError), keyed=False)

    def predictOnValues(self, dstream: DStream[Any], *, onError: str = "fail") -> DStream[Any]:
        """Like `predictOn`, for `(key, vector)` pairs, which keep their keys.

        Args:
            dstream: `(key, vector)` pairs.
            onError: `"fail"` stops the job at a bad row, and `"reject"` makes that row a dead letter.
        """
        return self._score(dstream, "predictOnValues", rejects(onError), keyed=True)

    @property
    def _size(self) -> int:
        """The length of the list in each row of the state."""
        assert self._initial is not None
        return len(self._initial.columns[-1][0])

    def _attach(self, dstream: object, method: str) -> "Binding":
        if not isinstance(dstream, DStream):
            raise TypeError(f"{method} takes a DStream, not {type(dstream).__name__}. A table has toDStream().")
        if self._initial is None:
            raise codes.INVALID_MODEL(f"{method} needs a model to begin with.", f"Call {self._how_to_begin} first.")
        return self._bind(dstream._ssc._job)

    def _score(self, dstream: DStream[Any], method: str, rejecting: bool, keyed: bool) -> DStream[Any]:
        label, binding = f"{method}({self._label})", self._attach(dstream, method)

        def compute(batch: Batch, rows: Dataset) -> Dataset:
            validator = RowValidator(label, self._size, rejecting, keyed=keyed)
            learner, before = self._learner(), binding.before(batch)

            def score(task: Task, index: int, data: Iterable[Any]) -> Iterator[Any]:
                return validator.predictions(learner.model(before.read(task))._predict, data)

            return rows.map(label, score, keeps_keys=keyed)

        fingerprint = given(label, model=self._which())
        return dstream._derive(Transform(label, [dstream._node], compute, dstream._period_ms, fingerprint=fingerprint))


def number(value: Any, what: str, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """Check a setting that is at least `low`, or else `above` it, and at most `high`."""
    is_finite = hasattr(value, "__float__") and math.isfinite(value)
    if not is_finite or not low <= value <= high or (above and value == low):
        limits = f"{'above' if above else 'of at least'} {low}{f' and at most {high}' if high < math.inf else ''}"
        raise codes.INVALID_ARGUMENT(f"{what} must be a number {limits}, not {value!r}.")
    return float(value)
