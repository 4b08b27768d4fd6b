"""Scoring a TableStream: every row keeps its columns and its event time, and gains a model's answer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.api.table import TableStream
from dstream.core import codes
from dstream.core.errors import blame
from dstream.core.task import Task
from dstream.execution.dataset import Dataset
from dstream.execution.formats import materialize
from dstream.execution.functions import given
from dstream.expr.schemas import canonical, parse_schema
from dstream.graph.batch import Batch
from dstream.graph.contracts import RequiredColumns
from dstream.graph.nodes import Node, Transform
from dstream.ml.pipelines import Columns, as_column, is_stock
from dstream.operators.mapping import Function, Mapping
from dstream.operators.results import Results
from dstream.operators.row_errors import Rejecting
from dstream.planner.nodes import Predict
from dstream.planner.validate import CALL_CHANGES, require_appending

Load = Callable[[Task], Any]
"""In a task: the model, or `None` if there is none yet."""


@dataclass(frozen=True)
class Answer:
    """What to ask a model for, and the column that holds it."""

    method: str
    field: pa.Field

    @classmethod
    def of(cls, model: Any, classes: Any, several: bool, method: str | None, name: str, kind: str | None) -> "Answer":
        """`classes` are a classifier's. A model with `several` targets predicts a list."""
        method = method or ("transform" if hasattr(model, "transform") and not hasattr(model, "predict") else "predict")
        if not callable(getattr(model, method, None)):
            raise codes.INVALID_MODEL(f"{type(model).__name__}, as it is set up, has no method {method}.")
        if not isinstance(name, str):
            raise codes.INVALID_ARGUMENT(f"output must be the name of a new column, not {name!r}.")
        found = (
            parse_schema(f"answer {kind}") if kind else pa.schema({"answer": _type(model, classes, several, method)})
        )
        return cls(method, canonical(found).field(0).with_name(name))

    def added(self, model: Any, features: Columns, rows: pa.Table) -> pa.Table:
        """The rows with the model's answers, which are null while there is no model."""
        if model is None:
            return rows.append_column(self.field, pa.nulls(rows.num_rows, self.field.type))
        answers = getattr(model, self.method)(features.features(rows, model))
        return rows.append_column(self.field, as_column(answers, rows.num_rows, self.field.type))


def scored(
    stream: TableStream,
    what: str,
    features: Columns,
    answer: Answer,
    onError: str,
    model: Callable[[Batch], Load],
    which: Any,
) -> TableStream:
    """Add the step. `model(batch)` is called on the driver, and its result is pickled for tasks.

    `which` tells this model from others, for the saved steps that follow.
    """
    label, rejecting = f"predictOn({what})", Rejecting.of(onError)
    read = frozenset(features.within(stream.schema, label))
    if answer.field.name.lower() in map(str.lower, stream.columns):
        raise codes.DUPLICATE_COLUMN(
            f"{label} would add the column {answer.field.name}, which is there.", 'Pass output="NAME".'
        )

    def needs(required: RequiredColumns, side: int) -> RequiredColumns:
        return None if required is None or rejecting else required - {answer.field.name} | read

    def build(parent: Node, schema: pa.Schema) -> Node:
        def score(load: Load, task: Task, index: int, data: Any) -> pa.Table:
            if not (rows := materialize(data)).num_rows:
                return schema.empty_table()
            loaded = load(task)
            # scikit-learn's own models call no service, and give one and the same error for every row with a NaN.
            how = None if loaded is None or rejecting is None else replace(rejecting, local=is_stock(loaded))
            add = Function(label, functools.partial(answer.added, loaded, features), on_pandas=False)
            return _Scoring(add, Results(schema, None), inferred=False, rejecting=how)(task, index, rows)

        def compute(batch: Batch, rows: Dataset) -> Dataset:
            return rows.map(label, functools.partial(score, model(batch)))

        fingerprint = given(f"{label} {features} {answer.method}", model=which)
        return Transform(label, [parent], compute, fingerprint=fingerprint, needs=needs)

    return stream._then(Predict(stream._plan, answer.field, build, label))


def require_table(stream: object, method: str, remedy: str = CALL_CHANGES) -> TableStream:
    """A model cannot unlearn a row, nor give for it the answer that it once gave, so it takes no retractions."""
    if not isinstance(stream, TableStream):
        raise codes.INVALID_ARGUMENT(
            f"{method} needs a TableStream, not {type(stream).__name__}.", "A DStream has toTable(schema)."
        )
    require_appending(stream._plan, method, remedy)
    return stream


class _Scoring(Mapping):
    """Unlike its base, it hands the hidden columns through."""

    def __call__(self, task: Task, index: int, data: Any) -> pa.Table:
        try:
            return self.results.gather(task, "", self._results(task, data))
        except Exception as error:
            blame(self.function.label, error, origin=task.origin)


def _type(model: Any, classes: Any, several: bool, method: str) -> pa.DataType:
    if method == "score_samples" or (method == "decision_function" and (classes is None or len(classes) == 2)):
        return pa.float64()
    if method != "predict":
        return pa.list_(pa.float64())
    if classes is not None:
        one = pa.array(np.hstack(list(classes)).tolist()).type
    else:
        kind = model.__sklearn_tags__().estimator_type if hasattr(model, "__sklearn_tags__") else None
        one = pa.int64() if kind in ("clusterer", "outlier_detector", "density_estimator") else pa.float64()
    return pa.list_(one) if several else one
