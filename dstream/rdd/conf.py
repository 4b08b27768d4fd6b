"""`SparkConf` and `StorageLevel`: the two values with which a PySpark job configures itself."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self


class SparkConf:
    """Text settings for a `DaskContext`. Keys that mean nothing without a JVM are kept, and have no effect.

    Args:
        loadDefaults: Ignored.

    >>> from dstream import SparkConf
    >>> SparkConf().setAppName("clicks").set("dstream.retries", 5).getAll()
    [('spark.app.name', 'clicks'), ('dstream.retries', '5')]
    """

    def __init__(self, loadDefaults: bool = True) -> None:
        self._values: dict[str, str] = {}

    def set(self, key: str, value: Any) -> Self:
        """Set a key.

        Args:
            key: The key, such as `"dstream.retries"`.
            value: The value, which is kept as text.
        """
        self._values[key] = str(value)
        return self

    def setIfMissing(self, key: str, value: Any) -> Self:
        """Set `key` unless it has a value.

        Args:
            key: The key, such as `"dstream.retries"`.
            value: The value, which is kept as text.
        """
        return self if key in self._values else self.set(key, value)

    def setAll(self, pairs: Iterable[tuple[str, Any]]) -> Self:
        """Set several keys.

        Args:
            pairs: `(key, value)` pairs.
        """
        for key, value in pairs:
            self.set(key, value)
        return self

    def setMaster(self, value: str) -> Self:
        """Say where tasks run.

        Args:
            value: `"local[N]"` for N threads, or a Dask scheduler's address.
        """
        return self.set("spark.master", value)

    def setAppName(self, value: str) -> Self:
        """Name the job.

        Args:
            value: The name.
        """
        return self.set("spark.app.name", value)

    def setSparkHome(self, value: str) -> Self:
        """Record `spark.home`.

        Args:
            value: A path, which has no effect.
        """
        return self.set("spark.home", value)

    def setExecutorEnv(
        self, key: str | None = None, value: str | None = None, pairs: Iterable[tuple[str, str]] | None = None
    ) -> Self:
        """Record one variable, or several, under `spark.executorEnv`. Workers' environments are left alone.

        Args:
            key: A variable's name.
            value: Its value.
            pairs: `(name, value)` pairs, in place of `key` and `value`.
        """
        if (key is None) == (pairs is None):
            raise RuntimeError("setExecutorEnv takes either a key and a value, or pairs.")
        given = [(key, value)] if pairs is None else pairs
        return self.setAll((f"spark.executorEnv.{name}", text) for name, text in given)

    def get(self, key: str, defaultValue: str | None = None) -> str | None:
        """The value of a key.

        Args:
            key: The key, such as `"dstream.retries"`.
            defaultValue: What to return if the key is not set.
        """
        return self._values.get(key, defaultValue)

    def getAll(self) -> list[tuple[str, str]]:
        """Every key, with its value."""
        return list(self._values.items())

    def contains(self, key: str) -> bool:
        """Whether `key` is set.

        Args:
            key: The key, such as `"dstream.retries"`.
        """
        return key in self._values

    def toDebugString(self) -> str:
        """A `key=value` line for each key."""
        return "\n".join(f"{key}={value}" for key, value in self._values.items())


@dataclass(frozen=True)
class StorageLevel:
    """What `persist` is asked for. Every level but `NONE` caches pickled partitions in the workers' memory.

    Args:
        useDisk: Whether the level's name says disk.
        useMemory: Whether it says memory.
        useOffHeap: Whether it says off-heap memory.
        deserialized: Whether it says deserialized.
        replication: How many replicas it says. Only one copy is kept.

    >>> from dstream import StorageLevel
    >>> print(StorageLevel.MEMORY_AND_DISK)
    Disk Memory Serialized 1x Replicated
    """

    useDisk: bool
    useMemory: bool
    useOffHeap: bool
    deserialized: bool
    replication: int = 1

    NONE: ClassVar["StorageLevel"]
    DISK_ONLY: ClassVar["StorageLevel"]
    DISK_ONLY_2: ClassVar["StorageLevel"]
    DISK_ONLY_3: ClassVar["StorageLevel"]
    MEMORY_ONLY: ClassVar["StorageLevel"]
    MEMORY_ONLY_2: ClassVar["StorageLevel"]
    MEMORY_AND_DISK: ClassVar["StorageLevel"]
    MEMORY_AND_DISK_2: ClassVar["StorageLevel"]
    MEMORY_AND_DISK_DESER: ClassVar["StorageLevel"]
    OFF_HEAP: ClassVar["StorageLevel"]

    def __repr__(self) -> str:
        return f"StorageLevel{tuple(vars(self).values())}"

    def __str__(self) -> str:
        places = "Disk " * self.useDisk + "Memory " * self.useMemory + "OffHeap " * self.useOffHeap
        return f"{places}{'Deserialized' if self.deserialized else 'Serialized'} {self.replication}x Replicated"


StorageLevel.NONE = StorageLevel(False, False, False, False)
StorageLevel.DISK_ONLY = StorageLevel(True, False, False, False)
StorageLevel.DISK_ONLY_2 = StorageLevel(True, False, False, False, 2)
StorageLevel.DISK_ONLY_3 = StorageLevel(True, False, False, False, 3)
StorageLevel.MEMORY_ONLY = StorageLevel(False, True, False, False)
StorageLevel.MEMORY_ONLY_2 = StorageLevel(False, True, False, False, 2)
StorageLevel.MEMORY_AND_DISK = StorageLevel(True, True, False, False)
StorageLevel.MEMORY_AND_DISK_2 = StorageLevel(True, True, False, False, 2)
StorageLevel.MEMORY_AND_DISK_DESER = StorageLevel(True, True, False, True)
StorageLevel.OFF_HEAP = StorageLevel(True, True, True, False)
