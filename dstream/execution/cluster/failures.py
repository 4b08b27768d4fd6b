"""Counts the workers that die under each task, so that a task that kills them is not given one after another.

Dask counts by key, and each copy of a task and each attempt at a batch has keys of its own. This count spans them all.
"""

from collections import Counter
from collections.abc import Iterable

import dask.config

from dstream.core.errors import UserCodeError
from dstream.core.messages import count
from dstream.execution.execution import TaskKey
from dstream.execution.executors import TaskGraph

_MOST_NAMED = 5


class TaskKilledWorkers(UserCodeError, RuntimeError):
    """More workers have died under one task than Dask's `allowed-failures`."""

    code = "TASK_KILLED_WORKERS"


class Failures:
    """One is used until a batch succeeds. So once a task is past the limit, each retry fails at its first death."""

    def __init__(self) -> None:
        self._deaths: Counter[tuple[str, int, int]] = Counter()

    def add(self, graph: TaskGraph, tasks: Iterable[TaskKey]) -> None:
        """A worker has died with these tasks, running or waiting. Raises `TaskKilledWorkers`."""
        identities = set(map(_identity, tasks))
        self._deaths.update(identities)
        allowed = dask.config.get("distributed.scheduler.allowed-failures")
        if any(self._deaths[identity] > allowed for identity in identities):
            raise self.error(graph, allowed + 1)

    def clear(self, tasks: Iterable[TaskKey]) -> None:
        """These tasks have given results, so they were only near the one that kills."""
        for task in tasks if self._deaths else ():
            del self._deaths[_identity(task)]

    def error(self, graph: TaskGraph, least: int, reported: TaskKey | None = None) -> TaskKilledWorkers:
        """Names the tasks that so many workers have died under, and the one that Dask has `reported` for that.

        Nothing says which of a dead worker's tasks it was running, so there may be several.
        """
        if reported:
            self._deaths[_identity(reported)] = max(self._deaths[_identity(reported)], least)
        deaths = Counter({task: self._deaths[_identity(task)] for task in graph})
        suspects = [task for task, times in deaths.most_common() if times >= least]
        if not graph.shapes:  # Only a batch is tried again.
            self.clear(graph)
        named = " or ".join(map(graph.describe, suspects[:_MOST_NAMED]))
        others = f" or {count(len(suspects) - _MOST_NAMED, 'other task')}" if len(suspects) > _MOST_NAMED else ""
        return TaskKilledWorkers(
            f"{count(max(deaths.values()), 'worker')} died in turn while running {named}{others}.",
            "A row may crash a function or use up a worker's memory, and the workers' logs say which. "
            "Have the function pass over that row, or give the workers more memory or the job more partitions.",
        )


def _identity(task: TaskKey) -> tuple[str, int, int]:
    kind, _, _, stage, partition = task
    return kind, stage, partition
