"""What every group of `DStream`'s methods has: the node, and the ways to add a step after it.

A built-in step is a function from RDDs to an RDD that runs no action, so neighbouring steps fuse into one task.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

from dstream.api.context_base import ContextBase
from dstream.core.durations import format_us
from dstream.core.errors import JobError
from dstream.core.settings import whole
from dstream.execution.dataset import Dataset
from dstream.execution.functions import code_fingerprint, step_name
from dstream.graph.batch import Batch
from dstream.graph.nodes import Node, Transform
from dstream.rdd.base import unfinished
from dstream.rdd.rdd import RDD
from dstream.ui.notebook.context import stream_html

if TYPE_CHECKING:
    from dstream.api.context import StreamingContext
    from dstream.api.dstreams.stream import DStream

Stream: TypeAlias = "DStream[Any]"
Function: TypeAlias = Callable[..., Any]


class DStreamBase:
    """A stream never changes: each step returns a new one."""

    def __init__(self, ssc: ContextBase, node: Node) -> None:
        assert node.period_ms is not None
        self._ssc, self._sc, self._node, self._period_ms = ssc, ssc._sc, node, node.period_ms
        self.is_cached = self.is_checkpointed = False
        ssc._recent.watch(node)

    def context(self) -> "StreamingContext":
        """The context that the stream belongs to.

        >>> ssc.queueStream([[1]]).context() is ssc
        True
        """
        return cast("StreamingContext", self._ssc)

    def named(self, name: str) -> Self:
        """Name the latest step that saves something, so that its state stays its own however the job is edited.

        >>> ssc.queueStream([[1, 2]]).named("numbers").foreachRDD(lambda rdd: None)
        >>> ssc.step().rows_in
        {'numbers': 2}
        """
        self._node.give_name(name)
        return self

    def __repr__(self) -> str:
        return f"<DStream: {self._node.label}>"

    def _repr_html_(self) -> str:
        return stream_html(self._ssc._job, self._node, f"DStream, every {format_us(self._period_ms * 1000)}")

    def _derive(self, node: Node) -> Stream:
        return cast(Stream, type(self)(self._ssc, node))

    def _step(self, method: str, build: Callable[[Any], Any], *functions: Function) -> Stream:
        """Add `build(rdd)`. The user's `functions` name the step, and tell it from others when the job is edited."""
        sc = self._sc

        def compute(batch: Batch, dataset: Dataset) -> Dataset:
            built = build(RDD(dataset, sc))._dataset
            return built if built is dataset else unfinished(built)

        label, fingerprint = describe(method, functions)
        return self._derive(Transform(label, [self._node], compute, self._period_ms, fingerprint=fingerprint))

    def _num_partitions(self, numPartitions: int | None) -> int:
        if numPartitions is None:
            return self._ssc._job.settings.partitions or self._sc.defaultParallelism
        return whole(numPartitions, "numPartitions")


def describe(method: str, functions: Sequence[Function]) -> tuple[str, str]:
    """A step's label and its trait."""
    for function in functions:
        if not callable(function):
            raise JobError(f"{method} needs a function, not {function!r}.")
    label = step_name(method, functions[0]) if functions else method
    return label, code_fingerprint(*functions, method=method)


def nodes_of(ssc: ContextBase, streams: Sequence[object], method: str, *, in_step: bool) -> list[Node]:
    """The nodes of streams that a step combines. With `in_step`, they must all have output at the same times."""
    nodes = []
    for stream in streams:
        if not isinstance(stream, DStreamBase) or stream._ssc._job is not ssc._job:
            raise JobError(f"{method} needs DStreams of one context, not {stream!r}.")
        nodes.append(stream._node)
    if not nodes:
        raise JobError(f"{method} needs at least one DStream.")
    if in_step and len(periods := dict.fromkeys(f"{node.period_ms} ms" for node in nodes)) > 1:
        raise JobError(
            f"{method} needs streams with the same slide duration, not {' and '.join(periods)}.",
            "Give the faster one a window that slides as the slower one does.",
        )
    return nodes
