"""The methods of `StreamingContext` that begin a `DStream`, or make one of several."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dstream.api.context_base import ContextBase
from dstream.api.dstreams.base import describe, nodes_of
from dstream.api.dstreams.calls import transformed
from dstream.api.dstreams.stream import DStream
from dstream.connectors.files.lines import FixedRecordSource, LineSource
from dstream.connectors.queue import Queue, QueueSource
from dstream.connectors.socket import SocketSource
from dstream.core import codes
from dstream.core.settings import whole
from dstream.core.storage import Location
from dstream.execution.dataset import Dataset, from_partitions
from dstream.execution.formats import ROWS
from dstream.execution.unions import bounded
from dstream.graph.batch import Batch
from dstream.graph.contracts import Source
from dstream.graph.source import SourceNode
from dstream.operators.python.nodes import Combined
from dstream.rdd.conf import StorageLevel
from dstream.rdd.rdd import RDD


class DStreamSources(ContextBase):
    """Sources of Python rows."""

    def queueStream(self, rdds: Iterable[Any], oneAtATime: bool = True, default: Any = None) -> DStream[Any]:
        """A stream of the given RDDs or lists: one for each batch, or all in the first. After them comes `default`.

        A restarted job is given the same list, and goes on after what it has taken.

        >>> batches(ssc.queueStream([[1, 2], sc.range(3)]))
        [[1, 2], [0, 1, 2]]
        """
        if isinstance(rdds, RDD):
            raise codes.INVALID_ARGUMENT(
                "queueStream takes a list of RDDs, one for each batch.", "For one batch, pass [rdd]."
            )
        datasets = [self._dataset_of(batch) for batch in rdds]
        has_default = isinstance(default, RDD) or (default is not None and len(default := list(default)) > 0)
        idle = self._dataset_of(default) if has_default else from_partitions("queueStream", ROWS, [[]])
        if has_default and not datasets:  # PySpark begins such a stream with an empty batch.
            datasets = [self._dataset_of([])]
        return self._begin(Queue(QueueSource(datasets, oneAtATime), self._job.interval_ms, idle))

    def socketTextStream(
        self, hostname: str, port: int, storageLevel: StorageLevel = StorageLevel.MEMORY_AND_DISK_2
    ) -> DStream[str]:
        """The lines that a TCP server sends. They are written to the checkpoint before a batch uses them.

        The job connects when it starts, and again whenever it must. `storageLevel` changes nothing.

        >>> ssc.socketTextStream("localhost", 9999)
        <DStream: socketTextStream(localhost:9999)>
        """
        if not isinstance(hostname, str) or not hostname or whole(port, "port") > 65535:
            raise codes.INVALID_ARGUMENT(
                f"socketTextStream needs a host name and a port up to 65535, not {hostname!r} and {port}."
            )
        address = f"{hostname}:{port}"
        report = functools.partial(self._listeners.receiver, len(self._listeners.streams), address)
        node = SourceNode(f"socketTextStream({address})", SocketSource(hostname, port, report), self._job.interval_ms)
        node.fingerprint, node.disposable = address, True
        return self._begin(node)

    def textFileStream(
        self, directory: Location, *, skipFiles: Sequence[str] = (), storageOptions: Mapping[str, Any] | None = None
    ) -> DStream[str]:
        """The lines of the files in a folder, those that are there at the start included.

        >>> _ = (folder / "a.txt").write_text("one\\ntwo\\n")
        >>> batches(ssc.textFileStream(folder))
        [['one', 'two']]
        """
        return self._stream("textFileStream", LineSource(directory, storageOptions, skipFiles))

    def binaryRecordsStream(
        self,
        directory: Location,
        recordLength: int,
        *,
        skipFiles: Sequence[str] = (),
        storageOptions: Mapping[str, Any] | None = None,
    ) -> DStream[bytes]:
        """The records, of `recordLength` bytes each, of the files in a folder.

        >>> _ = (folder / "a.bin").write_bytes(b"abcd")
        >>> batches(ssc.binaryRecordsStream(folder, 2))
        [[b'ab', b'cd']]
        """
        source = FixedRecordSource(directory, whole(recordLength, "recordLength"), storageOptions, skipFiles)
        return self._stream("binaryRecordsStream", source)

    def union(self, *dstreams: DStream[Any]) -> DStream[Any]:
        """The rows of all the streams, which must have the same slide duration.

        >>> batches(ssc.union(ssc.queueStream([[1]]), ssc.queueStream([[2]]), ssc.queueStream([[3]])))
        [[1, 2, 3]]
        """
        nodes = nodes_of(self, dstreams, "union", in_step=True)
        if len(nodes) == 1:
            return dstreams[0]
        sc = self._sc

        def compute(batch: Batch, *inputs: Dataset) -> Dataset:
            return bounded(sc.union([RDD(dataset, sc) for dataset in inputs])._dataset)

        return DStream(self, Combined("union", nodes, compute, nodes[0].period_ms))

    def transform(self, dstreams: Sequence[DStream[Any]], transformFunc: Callable[..., Any]) -> DStream[Any]:
        """Make each batch with `transformFunc(rdds)`, from one RDD of each stream.

        >>> streams = [ssc.queueStream([[1]]), ssc.queueStream([["a"]])]
        >>> batches(ssc.transform(streams, lambda rdds: rdds[0].cartesian(rdds[1])))
        [[(1, 'a')]]
        """
        nodes = nodes_of(self, dstreams, "transform", in_step=True)
        label, fingerprint = describe("transform", [transformFunc])
        compute = functools.partial(transformed, label, lambda *rdds: transformFunc(rdds), False, self._sc)
        return DStream(self, Combined(label, nodes, compute, nodes[0].period_ms, fingerprint=fingerprint, eager=True))

    def _stream(self, label: str, source: Source) -> DStream[Any]:
        return self._begin(SourceNode(label, source, self._job.interval_ms))

    def _begin(self, node: SourceNode) -> DStream[Any]:
        self._listeners.streams.append(node)
        return DStream(self, node)

    def _dataset_of(self, batch: Any) -> Dataset:
        if not isinstance(batch, RDD | Iterable):
            raise codes.INVALID_ARGUMENT(
                f"each of queueStream's batches must be an RDD or a list of rows, not {batch!r}."
            )
        return (batch if isinstance(batch, RDD) else self._sc.parallelize(batch))._dataset
