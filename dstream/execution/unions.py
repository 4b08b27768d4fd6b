"""Unions of streams. Branches of one stream that are united again must not multiply its partitions, as RDDs' would."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from dstream.core.ordering import inputs_first
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Narrow, union
from dstream.execution.formats import TABLES

_MOST_COPIES = 4
"""A union keeps all of its inputs' partitions, up to this many for each partition of its roots."""

Concat = Callable[[Sequence[Any]], Any]

_known_roots: weakref.WeakKeyDictionary[Dataset, tuple[Dataset, ...]] = weakref.WeakKeyDictionary()


def union_tables(datasets: Sequence[Dataset], concat: Concat = TABLES.concat) -> Dataset:
    """The rows of all `datasets`. Branches of one dataset are joined partition by partition."""
    first = datasets[0]
    if len({(dataset.num_partitions, _roots(dataset)) for dataset in datasets}) > 1:
        return bounded(union(datasets), concat)
    return Narrow("union", first.num_partitions, TABLES, datasets, lambda task, index, *parts: concat(parts))


def bounded(united: Dataset, concat: Concat | None = None) -> Dataset:
    """A union, coalesced if it has multiplied the partitions of its roots. Its rows keep their order."""
    before, num_partitions = united.num_partitions, sum(root.num_partitions for root in _roots(united))
    if before <= _MOST_COPIES * num_partitions:
        return united
    join = concat or united.format.concat

    def reads(index: int) -> list[tuple[int, int]]:
        return [(0, old) for old in range(index * before // num_partitions, (index + 1) * before // num_partitions)]

    def coalesce(task: Task, index: int, *parts: Any) -> Any:
        task.origin = None  # The parts may come from different files.
        return join(parts)

    return Narrow("coalesce", num_partitions, united.format, [united], coalesce, reads=reads)


def _roots(dataset: Dataset) -> tuple[Dataset, ...]:
    """The nearest datasets whose partitions do not come from those of a parent, such as sources and shuffles."""
    if _is_root(dataset):
        return (dataset,)
    reached = inputs_first([dataset], lambda step: () if _is_root(step) else _known_roots.get(step, step.parents))
    roots = _known_roots[dataset] = tuple(filter(_is_root, reached))
    return roots


def _is_root(dataset: Dataset) -> bool:
    return not isinstance(dataset, Narrow) or dataset.fans_out
