"""The immutable, lazy, partitioned dataset: a leaf, a narrow step, or a shuffle.

A dataset is lineage, as an RDD is. Its functions run on workers, perhaps twice, and take the running `Task` first.
The only thing about it that changes is which of its partitions are persisted (`held`), already computed.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from dstream.core.task import Task
from dstream.execution.formats import ROWS, Format

current_scope: ContextVar[Any] = ContextVar("scope", default=None)
"""The `Scope` of the batch that this thread is running, if any."""

BY_HASH = "hash"
"""The partitioner of rows that were hash-partitioned by `Format.split`."""

Reads = Callable[[int], Sequence[tuple[int, int]]]
Split = Callable[[Task, int, Any], Sequence[Any]]


class CallSite(NamedTuple):
    """Which node of a job made a dataset, so that a stage of one batch can be found among the stages of another.

    The `node`, by its position in the graph, had made `repeat` datasets of this `name` before this one.
    """

    node: int
    name: str
    repeat: int


_maker: ContextVar[tuple[int, Counter[str]] | None] = ContextVar("call site", default=None)


@contextlib.contextmanager
def made_by(node: int) -> Iterator[None]:
    """The datasets that this thread makes meanwhile are that node's."""
    outer = _maker.set((node, Counter()))
    try:
        yield
    finally:
        _maker.reset(outer)


class Dataset:
    """Partitions of one `format`. Two with equal `partitioner` and `num_partitions` have each key in the same place."""

    site: CallSite | None = None
    offset_ranges: list[Any] | None = None
    """Of a batch of Kafka's messages: the offsets that it has of each partition."""

    def __init__(
        self,
        name: str,
        num_partitions: int,
        format: Format,
        parents: Sequence["Dataset"],
        partitioner: Hashable = None,
        *,
        shuffles: bool = False,
    ) -> None:
        self.name, self.num_partitions, self.format = name, num_partitions, format
        if maker := _maker.get():
            (node, made), step = maker, "shuffle" if shuffles else name
            self.site = CallSite(node, step, made[step])
            made[step] += 1
        self.parents, self.partitioner = tuple(parents), partitioner
        self.held: dict[int, Any] | None = None
        # Inherited as well, so that an action on a batch's data belongs to that batch on any thread.
        inherited = (parent.scope for parent in parents if parent.scope is not None and parent.scope.open)
        self.scope: Any = current_scope.get() or next(inherited, None)

    def persist(self) -> "Dataset":
        """From now on, compute each partition at most once."""
        if self.held is None:
            self.held = {}
        return self

    def release(self) -> None:
        """Unpersist: forget the computed partitions, and keep no more."""
        self.held = None

    def map(
        self,
        name: str,
        fn: Callable[[Task, int, Any], Any],
        format: Format | None = None,
        *,
        keeps_keys: bool = False,
    ) -> "Dataset":
        """Apply `fn(task, index, partition)` to each partition."""
        partitioner = self.partitioner if keeps_keys else None
        return Narrow(name, self.num_partitions, format or self.format, [self], fn, partitioner=partitioner)

    def shuffle(
        self, name: str, num_partitions: int, split: Split | None = None, partitioner: Hashable = None
    ) -> "Dataset":
        """Repartition the rows: hash-partition them by key, or split them as `split(task, index, partition)` does.

        Each new partition has the rows of the first old one, then those of the second, and so on.
        Rows that `partitioner` has already placed stay where they are.
        """
        format = self.format
        if split is None:
            partitioner = BY_HASH
        if self.num_partitions == num_partitions and partitioner is not None and self.partitioner == partitioner:
            return self
        partition: Split = split or (lambda task, index, data: format.split(data, num_partitions))
        if self.num_partitions == num_partitions == 1:
            return Narrow(
                name, 1, format, [self], lambda *args: partition(*args)[0], partitioner=partitioner, shuffles=True
            )
        return Shuffle(name, num_partitions, self, partition, partitioner)

    def __reduce__(self) -> Any:
        raise TypeError(
            "An RDD cannot be used inside a function that runs on workers. Collect and broadcast it, or use a join."
        )


class Leaf(Dataset):
    """A partition for each of `parts`, made by `fn(task, part)`. Only its own part is sent to a task.

    `describe(part)` names its input, for the error of a task that has died.
    """

    def __init__(
        self,
        name: str,
        format: Format,
        parts: Sequence[Any],
        fn: Callable[[Task, Any], Any],
        describe: Callable[[Any], str] | None = None,
    ) -> None:
        super().__init__(name, len(parts), format, ())
        self.parts, self.fn, self.describe = parts, fn, describe


class Narrow(Dataset):
    """Partition `i` is `fn(task, i, *inputs)`.

    `reads(i)` lists the inputs as `(parent index, partition)`; by default, partition `i` of every parent.
    If several partitions read one input, say so with `fans_out`, and it is computed once.
    With `parts`, `fn` gets `parts[i]` in place of `i`, and a task is sent only its own.
    One that `shuffles` stands for a shuffle of one partition into one.
    """

    def __init__(
        self,
        name: str,
        num_partitions: int,
        format: Format,
        parents: Sequence[Dataset],
        fn: Callable[..., Any],
        *,
        reads: Reads | None = None,
        fans_out: bool = False,
        parts: Sequence[Any] | None = None,
        partitioner: Hashable = None,
        shuffles: bool = False,
    ) -> None:
        super().__init__(name, num_partitions, format, parents, partitioner, shuffles=shuffles)
        count = len(self.parents)
        self.fn, self.fans_out, self.parts = fn, fans_out, range(num_partitions) if parts is None else parts
        self.reads: Reads = reads or (lambda index: [(parent, index) for parent in range(count)])


class Shuffle(Dataset):
    """Every partition takes rows from every partition of the parent. It ends the parent's stage."""

    def __init__(self, name: str, num_partitions: int, parent: Dataset, split: Split, partitioner: Hashable) -> None:
        super().__init__(name, num_partitions, parent.format, [parent], partitioner, shuffles=True)
        self.split = split


def from_partitions(name: str, format: Format, partitions: Sequence[Any]) -> Dataset:
    """A dataset of values on the driver. They are encoded now, so later changes to them do not show."""
    return Leaf(name, format, [format.encode(data) for data in partitions], lambda task, part: format.decode(part))


def union(datasets: Sequence[Dataset], name: str = "union") -> Dataset:
    """The partitions of all `datasets`, one after another."""
    if len(datasets) == 1:
        return datasets[0]
    places = [(parent, index) for parent, dataset in enumerate(datasets) for index in range(dataset.num_partitions)]
    format = datasets[0].format if datasets else ROWS
    return Narrow(name, len(places), format, datasets, lambda task, index, data: data, reads=lambda i: [places[i]])
