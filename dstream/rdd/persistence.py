"""Keeping an RDD's partitions: held where they were computed, or written out with the lineage behind them dropped."""

from typing import Any, NoReturn, Self

from dstream.core.errors import JobError
from dstream.core.storage import Storage
from dstream.execution.dataset import Dataset, Leaf, current_scope
from dstream.execution.formats import ROWS
from dstream.rdd import reading
from dstream.rdd.base import drained
from dstream.rdd.conf import StorageLevel
from dstream.rdd.writing import Writing, as_pickle


class Persistence(Writing):
    """Caching and checkpointing."""

    is_cached = False
    is_checkpointed = False
    """Whether `checkpoint` has been called. `isCheckpointed` says whether it has happened."""

    _level = StorageLevel.NONE
    _is_local = _is_cut = False
    _folder: Storage | None = None

    def cache(self) -> Self:
        """Compute each partition at most once from now on.

        >>> calls = sc.accumulator(0)
        >>> rdd = sc.range(3).map(calls.add).cache()
        >>> rdd.count(), rdd.count(), calls.value
        (3, 3, 3)
        """
        return self.persist()

    def persist(self, storageLevel: StorageLevel = StorageLevel.MEMORY_ONLY) -> Self:
        """`cache`, under a level that `getStorageLevel` reports.

        >>> sc.range(3).persist(StorageLevel.MEMORY_AND_DISK).getStorageLevel().useDisk
        True
        """
        if not isinstance(storageLevel, StorageLevel):
            raise TypeError(f"persist takes a StorageLevel, not {storageLevel!r}.")
        if self._level not in (StorageLevel.NONE, storageLevel) and not self._is_local:
            raise JobError(f"this RDD is already persisted as {self._level}.", "Call unpersist() first.")
        if storageLevel != StorageLevel.NONE:
            self._hold()
        self._level, self.is_cached = storageLevel, True
        return self

    def unpersist(self, blocking: bool = False) -> Self:
        """Free the held partitions, unless a checkpoint rests on them.

        >>> sc.range(3).cache().unpersist().is_cached
        False
        """
        if self._holds() and not self._is_local and self not in self.ctx._marked:
            self._dataset.release()
        self._level, self.is_cached = StorageLevel.NONE, False
        return self

    def getStorageLevel(self) -> StorageLevel:
        """The level that was asked for.

        >>> sc.range(3).getStorageLevel() == StorageLevel.NONE
        True
        """
        return self._level

    def checkpoint(self) -> None:
        """At the end of the first action that computes this RDD, write it to files and read it from those.

        >>> sc.setCheckpointDir(folder)
        >>> rdd = sc.range(3)
        >>> rdd.checkpoint()
        >>> rdd.isCheckpointed(), rdd.count(), rdd.isCheckpointed()
        (False, 3, True)
        """
        root = self.ctx._checkpoints
        if root is None and current_scope.get() is None:
            raise JobError("there is nowhere to checkpoint this RDD.", "Call sc.setCheckpointDir(path) first.")
        if root is None:  # PySpark would use the stream's checkpoint, and never clean these files out of it.
            self.localCheckpoint()
        elif not (self.is_checkpointed or self._is_local):
            self._mark()
            self._folder = Storage(f"{root[0]}/rdd-{self._id}", root[1])
        self.is_checkpointed = True

    def localCheckpoint(self) -> None:
        """`checkpoint` without files: the held partitions take the place of the lineage.

        >>> rdd = sc.range(3)
        >>> rdd.localCheckpoint()
        >>> rdd.count(), rdd.isLocallyCheckpointed(), rdd.getCheckpointFile()
        (3, True, None)
        """
        if not (self._is_cut or self._is_local):
            self._mark()
            self._is_local, self._folder, self._level = True, None, StorageLevel.MEMORY_AND_DISK_DESER

    def isCheckpointed(self) -> bool:
        """Whether a checkpoint of either kind has been taken."""
        return self._is_cut

    def isLocallyCheckpointed(self) -> bool:
        """Whether `localCheckpoint` has been called."""
        return self._is_local

    def getCheckpointFile(self) -> str | None:
        """The folder that `checkpoint` has written, if it has."""
        return self._folder.url if self._folder and self._is_cut else None

    def cleanShuffleDependencies(self, blocking: bool = False) -> None:
        """Nothing to do: a shuffle's data is freed when its action ends."""

    def _holds(self) -> bool:
        return self._level != StorageLevel.NONE or self._is_local or self in self.ctx._marked

    def _hold(self) -> None:
        if not self._holds() and self._dataset.held is not None:  # Whoever holds that one may let it go.
            self._built = self._dataset.map("cache", lambda task, index, rows: rows, keeps_keys=True)
        self._dataset.persist()

    def _mark(self) -> None:
        self._hold()
        self.ctx._marked.add(self)

    def _cut_lineage(self) -> None:
        """Called by the context, once an action has computed some of this RDD."""
        old, folder = self._dataset, self._folder
        new: Dataset
        if folder is None:
            self.ctx.engine.collect(drained(old))
            new = Leaf("localCheckpoint", ROWS, [None] * old.num_partitions, _lost)
            new.held = dict(old.held or {})
        else:
            paths = [folder.path(part) for part in self._save("checkpoint", folder, as_pickle)]
            new = reading.pickle_files("checkpoint", [reading.File(folder, p, folder.fs.size(p)) for p in paths])
            new.held = None if self._level == StorageLevel.NONE else {}
        new.partitioner = old.partitioner
        self._built, self._recipe, self._is_cut = new, None, True


def _lost(*task_and_part: Any) -> NoReturn:
    raise RuntimeError("A partition of a local checkpoint is gone.")
