"""What every group of RDD methods builds on: the dataset behind an RDD, and how a step or an action is added to it.

An RDD makes its dataset only when an action, a shuffle, a union or `cache` needs it. That is when PySpark lists files
and pickles functions, so it is when we do.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import GenericAlias
from typing import TYPE_CHECKING, Any, NoReturn, Self

from dstream.core.ordering import inputs_first
from dstream.core.task import Task
from dstream.execution.closures import Frozen
from dstream.execution.dataset import Dataset, Shuffle, current_scope
from dstream.execution.formats import ROWS
from dstream.execution.functions import step_name
from dstream.rdd import loops, placement

if TYPE_CHECKING:
    from dstream.rdd.context import DaskContext

Function = Callable[..., Any]

_ids = itertools.count()
_unfinished: weakref.WeakKeyDictionary[Dataset, Frozen] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Piped:
    """A step that has yet to be put on its parent's dataset: `loop(task, name, index, rows, *functions)`."""

    parent: "RDDBase"
    name: str
    loop: Function
    functions: tuple[Any, ...]
    keeps_keys: bool

    def __call__(self) -> Dataset:
        dataset, earlier = self.parent._pending()
        steps, frozen = [*earlier, self], _unfinished.pop(dataset, None) or Frozen()
        end = frozen.add([function for step in steps for function in step.functions])
        for step in steps:
            fn = _Bound(step.name, step.loop, frozen, slice(end, end := end + len(step.functions)))
            dataset = dataset.map(step.name, fn, keeps_keys=step.keeps_keys)
        return dataset


@dataclass(frozen=True, eq=False)
class _Bound:
    name: str
    loop: Function
    frozen: Frozen
    own: slice

    def __call__(self, task: Task, index: int, rows: Any) -> Any:
        return self.loop(task, self.name, index, rows, *self.frozen.of(task)[self.own])


def unfinished(dataset: Dataset) -> Dataset:
    """Let the next step's functions be frozen with this one's, as neighbouring steps of a DStream are in PySpark."""
    if isinstance(fn := getattr(dataset, "fn", None), _Bound):
        _unfinished[dataset] = fn.frozen
    return dataset


class RDDBase:
    """An RDD's identity and its dataset."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, dataset: Dataset | Callable[[], Dataset], ctx: "DaskContext") -> None:
        self.ctx = ctx
        self._built = dataset if isinstance(dataset, Dataset) else None
        self._recipe = None if isinstance(dataset, Dataset) else dataset
        self._id = next(_ids)
        self._name: str | None = None

    @property
    def _dataset(self) -> Dataset:
        if self._built is None:
            assert self._recipe is not None
            self._built = self._recipe()
        return self._built

    @property
    def context(self) -> "DaskContext":
        """The context that made this RDD.

        >>> sc.range(3).context is sc
        True
        """
        return self.ctx

    @property
    def partitioner(self) -> placement.Partitioner | None:
        """How the pairs were placed by key, if they were.

        >>> sc.parallelize([(7, "a")]).partitionBy(4, abs).partitioner(7)
        3
        """
        return placement.partitioner_of(self._dataset)

    def id(self) -> int:
        """A number that no other RDD has.

        >>> sc.range(3).id() == sc.range(3).id()
        False
        """
        return self._id

    def name(self) -> str | None:
        """The name given by `setName`, or the path that was read.

        >>> sc.range(3).name() is None
        True
        """
        return self._name

    def setName(self, name: str) -> Self:
        """Name this RDD, for `repr` and `toDebugString`.

        >>> sc.range(3).setName("ids").name()
        'ids'
        """
        self._name = name
        return self

    def getNumPartitions(self) -> int:
        """How many partitions there are.

        >>> sc.range(10, numSlices=4).getNumPartitions()
        4
        """
        return self._pending()[0].num_partitions

    def toDebugString(self) -> bytes:
        """The stages that an action would run, as bytes, which is what PySpark gives.

        >>> print(sc.range(4).keyBy(bool).groupByKey(3).toDebugString().decode())
        (3) RDD[...]
        stage 1 (2 tasks): range -> keyBy(bool) -> groupByKey -> shuffle into 3
        stage 2 (3 tasks, after 1): groupByKey
        """
        return "\n".join([f"({self.getNumPartitions()}) {self!r}", *self.ctx.engine.explain([self._dataset])]).encode()

    def __repr__(self) -> str:
        return f"{self._name} RDD[{self._id}]" if self._name else f"RDD[{self._id}]"

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "An RDD cannot be used inside a function that runs on workers. Collect and broadcast it, or use a join."
        )

    def _unbuilt(self) -> Callable[[], Dataset] | None:
        """The recipe, unless later steps must read this very dataset, because it is held."""
        return self._recipe if self._built is None or self._built.held is None else None

    def _pending(self) -> tuple[Dataset, list[Piped]]:
        """The nearest dataset that must be shared, and the narrow steps from there to here."""
        rdd, steps = self, []
        while isinstance(step := rdd._unbuilt(), Piped):
            steps.append(step)
            rdd = step.parent
        return rdd._dataset, steps[::-1]

    def _wrap(self, dataset: Dataset | Callable[[], Dataset]) -> Self:
        return type(self)(dataset, self.ctx)

    def _pipe(self, method: str, loop: Function, *functions: Any, keeps_keys: bool = False) -> Self:
        """Add a narrow step, which is named after the first of the user's `functions`."""
        name = step_name(method, functions[0]) if functions and functions[0] is not None else method
        return self._wrap(Piped(self, name, loop, functions, keeps_keys))

    def _own(self, method: str, loop: Function, *functions: Function, keeps_keys: bool = False) -> Self:
        """Add a narrow step whose functions are ours, and so are left out of its name."""
        return self._pipe(method, lambda *args: loop(*args, *functions), keeps_keys=keeps_keys)

    def _whole(self, method: str, fn: Function, *functions: Any, keeps_keys: bool = False) -> Self:
        """Add a step whose rows are `fn(rows, *functions)`."""

        def loop(task: Task, step: str, index: int, rows: Iterable[Any], *given: Any) -> Iterable[Any]:
            return loops.call(task, step, fn, iter(rows), *given)

        return self._pipe(method, loop, *functions, keeps_keys=keeps_keys)

    def _summaries(self, method: str, fn: Function, *functions: Any) -> list[Any]:
        """Run `fn(rows, *functions)` on each partition, and return the results in order."""
        return self._whole(method, lambda *args: [fn(*args)], *functions)._rows()

    def _rows(self, partitions: Iterable[int] | None = None) -> list[Any]:
        """Compute some partitions, by default all, and return their rows."""
        if current_scope.get() is not None:  # As in PySpark, the batch's next action starts from these shuffles.
            for shuffle in self._last_shuffles():
                if _is_in_batch(shuffle):
                    shuffle.persist()
        return list(itertools.chain.from_iterable(self.ctx._collect(self._dataset, partitions)))

    @contextlib.contextmanager
    def _shuffled_once(self) -> Iterator[None]:
        """For an action that takes partitions a few at a time, and would otherwise repeat the shuffles each time.

        A batch's own shuffles stay held: the batch computes the other partitions later, and no task of its may
        run twice, or what that task notes would count twice.
        """
        shuffles = [shuffle for shuffle in self._last_shuffles() if shuffle.num_partitions > 1]
        borrowed = [shuffle for shuffle in shuffles if shuffle.held is None and not _is_in_batch(shuffle)]
        try:
            for shuffle in shuffles:
                self.ctx.engine.collect(drained(shuffle.persist()))
            yield
        finally:
            for dataset in borrowed:
                dataset.release()

    def _last_shuffles(self) -> list[Dataset]:
        """The shuffles that an action would run last."""
        reached = inputs_first([self._pending()[0]], lambda d: () if _is_shuffle(d) or is_whole(d) else d.parents)
        return [dataset for dataset in reached if _is_shuffle(dataset) and not is_whole(dataset)]


def _is_shuffle(dataset: Dataset) -> bool:
    """A shuffle of one partition into one is a narrow step, known by the partitioner that it brings."""
    if dataset.num_partitions == len(dataset.parents) == 1 and dataset.partitioner not in (
        None,
        dataset.parents[0].partitioner,
    ):
        return True
    return isinstance(dataset, Shuffle)


def _is_in_batch(dataset: Dataset) -> bool:
    return dataset.scope is not None and dataset.scope.open


def is_whole(dataset: Dataset) -> bool:
    """Whether every partition is held."""
    return dataset.held is not None and len(dataset.held) == dataset.num_partitions


def drained(held: Dataset) -> Dataset:
    """A dataset that computes a held one and brings nothing back."""
    return held.map("", lambda task, index, data: [], ROWS)
