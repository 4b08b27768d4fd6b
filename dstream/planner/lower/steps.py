"""A graph step with its columns, and how more steps are added to it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa

from dstream.core.columns import hidden
from dstream.core.task import Task
from dstream.graph.nodes import Needs, Node, Transform
from dstream.graph.source_partitions import SOURCE_PARTITION
from dstream.graph.stateful import Stateful
from dstream.operators.projection import Projection

UNBOUNDED = ", without bound"

PartitionStep = Callable[[Task, int, Any], Any]


class Lowered(NamedTuple):
    """A step, and the columns of its output, hidden ones included."""

    node: Node
    schema: pa.Schema

    def map(
        self,
        label: str,
        fn: PartitionStep,
        schema: pa.Schema,
        needs: Needs | None = None,
        fingerprint: str | None = None,
    ) -> "Lowered":
        """Add a narrow step. `fn` gets a table or a pipeline, and is pickled."""
        step = Transform(
            label, [self.node], lambda batch, rows: rows.map(label, fn), fingerprint=fingerprint, needs=needs
        )
        return Lowered(step, schema)

    def project(self, step: Projection, label: str | None = None) -> "Lowered":
        """Add a step of SQL."""
        return self.map(label or step.label, step, step.schema, step.needs)

    def stateful(
        self, label: str, operator: Any, keeps: str, *others: Node, schema: Any = None, fingerprint: str | None = None
    ) -> "Lowered":
        """Add a step that `keeps` something."""
        step = Stateful(label, [self.node, *others], operator, fingerprint=fingerprint)
        step.keeps = keeps
        return Lowered(step, operator.schema if schema is None else schema)


def has_source_partitions(rows: Lowered) -> bool:
    """Whether each row says which partition of its source it is from."""
    return SOURCE_PARTITION.name in rows.schema.names


def with_hidden(columns: pa.Schema, rows: Lowered) -> pa.Schema:
    """Other visible columns, with the hidden ones of `rows`."""
    return pa.schema([*columns, *map(rows.schema.field, hidden(rows.schema))])
