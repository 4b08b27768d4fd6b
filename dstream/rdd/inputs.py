"""The methods of `DaskContext` that make RDDs. Files are listed when an RDD is first used, not when it is made."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

from dstream.core.settings import whole
from dstream.core.storage import Location, redact
from dstream.execution.dataset import Dataset, union
from dstream.rdd import placement, reading
from dstream.rdd.external import left_out
from dstream.rdd.partitions import union_of
from dstream.rdd.rdd import RDD
from dstream.rdd.reading import File, Options

if TYPE_CHECKING:
    from dstream.rdd.context import DaskContext

_READ = "Use textFile, pickleFile or binaryFiles, or ssc.fileStream for CSV, JSON and Parquet."


class Inputs(ABC):
    """RDDs from collections and files."""

    @property
    @abstractmethod
    def defaultParallelism(self) -> int:
        """How many partitions `parallelize` makes."""

    @property
    def defaultMinPartitions(self) -> int:
        """How many partitions files are cut into, at least."""
        return min(self.defaultParallelism, 2)

    def parallelize(self, c: Iterable[Any], numSlices: int | None = None) -> RDD:
        """An RDD of a copy of `c`.

        >>> sc.parallelize([1, 2, 3], 2).glom().collect()
        [[1], [2, 3]]
        """
        num_partitions = self.defaultParallelism if numSlices is None else whole(int(numSlices), "numSlices")
        return self._rdd(placement.sliced(c, num_partitions))

    def range(self, start: int, end: int | None = None, step: int = 1, numSlices: int | None = None) -> RDD:
        """Python's `range`, made on the workers.

        >>> sc.range(1, 8, 3).collect()
        [1, 4, 7]
        """
        return self.parallelize(range(0, start, step) if end is None else range(start, end, step), numSlices)

    def emptyRDD(self) -> RDD:
        """An RDD with no partitions.

        >>> sc.emptyRDD().getNumPartitions()
        0
        """
        return self._rdd(union([], "emptyRDD"))

    def union(self, rdds: Iterable[RDD]) -> RDD:
        """The rows of all `rdds`, in order.

        >>> sc.union([sc.range(n) for n in (1, 2)]).collect()
        [0, 0, 1]
        """
        return self._rdd(union_of(rdds))

    def textFile(
        self,
        name: Location,
        minPartitions: int | None = None,
        use_unicode: bool = True,
        *,
        storageOptions: Options = None,
    ) -> RDD:
        r"""The lines of files, folders and globs, separated by commas. Compressed files are unpacked.

        >>> _ = (folder / "a.txt").write_text("one\ntwo\n")
        >>> sc.textFile(f"{folder}/*.txt").collect()
        ['one', 'two']
        """
        least = minPartitions or self.defaultMinPartitions
        return self._files(name, storageOptions, lambda files: reading.text_files(files, least, use_unicode))

    def wholeTextFiles(
        self,
        path: Location,
        minPartitions: int | None = None,
        use_unicode: bool = True,
        *,
        storageOptions: Options = None,
    ) -> RDD:
        """A `(url, text)` pair for each file.

        >>> _ = (folder / "a.txt").write_text("all of it")
        >>> sc.wholeTextFiles(folder).collect()
        [('file:/.../a.txt', 'all of it')]
        """
        least, read = minPartitions or self.defaultMinPartitions, functools.partial(reading.whole_text, use_unicode)
        return self._files(
            path, storageOptions, lambda files: reading.whole_files("wholeTextFiles", files, least, read)
        )

    def binaryFiles(self, path: Location, minPartitions: int | None = None, *, storageOptions: Options = None) -> RDD:
        """A `(url, bytes)` pair for each file, as it is stored.

        >>> _ = (folder / "a.bin").write_bytes(b"abc")
        >>> sc.binaryFiles(folder).values().collect()
        [b'abc']
        """
        least, read = max(minPartitions or 0, self.defaultParallelism), lambda file: file.read(0, file.size)
        return self._files(path, storageOptions, lambda files: reading.whole_files("binaryFiles", files, least, read))

    def binaryRecords(self, path: Location, recordLength: int, *, storageOptions: Options = None) -> RDD:
        """A row for each `recordLength` bytes of each file.

        >>> _ = (folder / "a.bin").write_bytes(b"abcd")
        >>> sc.binaryRecords(folder, 2).collect()
        [b'ab', b'cd']
        """
        length = whole(recordLength, "recordLength")
        return self._files(path, storageOptions, lambda files: reading.record_files(files, length))

    def pickleFile(self, name: Location, minPartitions: int | None = None, *, storageOptions: Options = None) -> RDD:
        """What `saveAsPickleFile` wrote, in the same partitions. Unpickling runs code, so read only files you trust.

        >>> sc.range(3).saveAsPickleFile(folder / "saved")
        >>> sc.pickleFile(folder / "saved").collect()
        [0, 1, 2]
        """
        return self._files(name, storageOptions, functools.partial(reading.pickle_files, "pickleFile"))

    sequenceFile = left_out("sequenceFile", "Hadoop", _READ)
    hadoopFile = left_out("hadoopFile", "Hadoop", _READ)
    hadoopRDD = left_out("hadoopRDD", "Hadoop", _READ)
    newAPIHadoopFile = left_out("newAPIHadoopFile", "Hadoop", _READ)
    newAPIHadoopRDD = left_out("newAPIHadoopRDD", "Hadoop", _READ)

    def _rdd(self, dataset: Dataset | Callable[[], Dataset]) -> RDD:
        return RDD(dataset, cast("DaskContext", self))

    def _files(self, paths: Location, options: Options, read: Callable[[list[File]], Dataset]) -> RDD:
        shown = ",".join(map(redact, os.fspath(paths).split(",")))
        return self._rdd(lambda: read(reading.list_files(paths, options))).setName(shown)
