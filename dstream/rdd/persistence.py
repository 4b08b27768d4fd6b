"""Keeping an RDD's partitions: cached where they were computed, or checkpointed, which drops their lineage."""

from typing import TYPE_CHECKING, Any, NoReturn

from dstream.core import codes
from dstream.core.storage import Storage
from dstream.execution.dataset import Dataset, Leaf, current_scope
from dstream.execution.formats import ROWS
from dstream.rdd import reading, writing
from dstream.rdd.actions import drained
from dstream.rdd.conf import StorageLevel

if TYPE_CHECKING:
    from dstream.rdd.rdd import RDD


def persist(rdd: "RDD", storage_level: StorageLevel) -> None:
    """Keep each partition where it is computed."""
    if not isinstance(storage_level, StorageLevel):
        raise TypeError(f"persist takes a StorageLevel, not {storage_level!r}.")
    if rdd._level not in (StorageLevel.NONE, storage_level) and not rdd._is_local:
        raise codes.INVALID_STATE(f"this RDD is already persisted as {rdd._level}.", "Call unpersist() first.")
    if storage_level != StorageLevel.NONE:
        _persist_dataset(rdd)
    rdd._level, rdd.is_cached = storage_level, True


def unpersist(rdd: "RDD") -> None:
    """Free the partitions, unless a checkpoint needs them."""
    if _is_persisted(rdd) and not rdd._is_local and rdd not in rdd.ctx._marked:
        rdd._dataset.release()
    rdd._level, rdd.is_cached = StorageLevel.NONE, False


def checkpoint(rdd: "RDD") -> None:
    """Have `cut_lineage` write the RDD to files after its next action."""
    root = rdd.ctx._checkpoints
    if root is None and current_scope.get() is None:
        raise codes.MISSING_CHECKPOINT(
            "there is nowhere to checkpoint this RDD.", "Call sc.setCheckpointDir(path) first."
        )
    if root is None:  # PySpark would use the stream's checkpoint, and never clean these files out of it.
        local_checkpoint(rdd)
    elif not (rdd.is_checkpointed or rdd._is_local):
        _mark(rdd)
        rdd._folder = Storage(f"{root[0]}/rdd-{rdd._id}", root[1])
    rdd.is_checkpointed = True


def local_checkpoint(rdd: "RDD") -> None:
    """Have `cut_lineage` keep the RDD in memory after its next action."""
    if not (rdd._is_cut or rdd._is_local):
        _mark(rdd)
        rdd._is_local, rdd._folder, rdd._level = True, None, StorageLevel.MEMORY_AND_DISK_DESER


def cut_lineage(rdd: "RDD") -> None:
    """Called by the context, once an action has computed some of this RDD."""
    old, folder = rdd._dataset, rdd._folder
    new: Dataset
    if folder is None:
        rdd.ctx.engine.collect(drained(old))
        new = Leaf("localCheckpoint", ROWS, [None] * old.num_partitions, _lost)
        new.held = dict(old.held or {})
    else:
        paths = [folder.path(part) for part in writing.save(rdd, "checkpoint", folder, writing.as_pickle)]
        new = reading.pickle_files("checkpoint", [reading.File(folder, p, folder.fs.size(p)) for p in paths])
        new.held = None if rdd._level == StorageLevel.NONE else {}
    new.partitioner = old.partitioner
    rdd._built, rdd._recipe, rdd._is_cut = new, None, True


def _is_persisted(rdd: "RDD") -> bool:
    return rdd._level != StorageLevel.NONE or rdd._is_local or rdd in rdd.ctx._marked


def _persist_dataset(rdd: "RDD") -> None:
    if not _is_persisted(rdd) and rdd._dataset.held is not None:  # Whoever has persisted that one may release it.
        rdd._built = rdd._dataset.map("cache", lambda task, index, rows: rows, keeps_keys=True)
    rdd._dataset.persist()


def _mark(rdd: "RDD") -> None:
    _persist_dataset(rdd)
    rdd.ctx._marked.add(rdd)


def _lost(*task_and_part: Any) -> NoReturn:
    raise RuntimeError("A partition of a local checkpoint is gone.")
