"""Speculative execution: runs one graph on a cluster, and starts copies of the tasks of a straggler or lost worker.

The original is never cancelled for a copy: a worker that seems frozen may only be in a long call that holds the
interpreter's lock. The first copy to deliver all results wins, whole. A copy repeats every task downstream of one that
it repeats, so its results never mix two executions of a task; and if they did, their ledgers would say so.
"""

import concurrent.futures
import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.config

from dstream.core import codes
from dstream.core.errors import Unavailable, UserCodeError
from dstream.core.messages import count, log
from dstream.core.ordering import inputs_first
from dstream.execution.cluster.connection import Connection, Reply
from dstream.execution.cluster.dask_cleanup import SPAN
from dstream.execution.cluster.worker_registry import WorkerRegistry
from dstream.execution.execution import Result, TaskKey
from dstream.execution.executors import TaskGraph, Worker

Key = tuple[Any, ...]
Place = Callable[[Sequence[Worker]], tuple[dict[TaskKey, str], float | None]]
"""Gives hints, and the seconds that the longest task should take. Without those, no task counts as a straggler."""

_POLL_SECONDS = 0.5
_REPORT_SECONDS = 60
_MOST_NAMED = 5


class InputLost(Unavailable):
    """The graph reads persisted results that are out of reach, so it must be built again without them."""

    code = "RESULTS_LOST"


class TaskKilledWorkers(UserCodeError, RuntimeError):
    """More workers have died under one task than Dask's `allowed-failures`."""

    code = "TASK_KILLED_WORKERS"


class Failures:
    """Counts the workers that die under each task, so that a task that kills them is not given one after another.

    Dask counts by key, and each copy of a task and each attempt at a batch has keys of its own. This count spans them
    all, until a batch succeeds. So once a task is past the limit, each retry fails at its first death.
    """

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


@dataclass
class _Copy:
    """`keys` has Dask's key for each task. `pinned` are the `hinted` workers if Dask may not replace them."""

    keys: dict[TaskKey, Key]
    futures: list[Any]
    results: Reply[list[Result]]
    hinted: frozenset[str]
    pinned: frozenset[str]


@dataclass
class _View:
    """Where the newest copy's tasks are waiting or running, and who has its results and the persisted inputs.

    `dead` has the workers that have left since the last view, with the tasks of any copy that each died under.
    """

    running: dict[str, list[TaskKey]]
    holders: dict[Key, list[str]]
    dead: dict[str, list[TaskKey]]


class SpeculativeRun:
    """Run once. It ends early once `unwanted()` is true."""

    straggler_seconds = 2.0
    """The least time for which the other workers wait for a straggler."""

    def __init__(
        self,
        connection: Connection,
        registry: WorkerRegistry,
        failures: Failures,
        graph: TaskGraph,
        place: Place,
        unwanted: Callable[[], bool],
    ) -> None:
        self._connection, self._registry, self._graph = connection, registry, graph
        self._failures, self._place, self._unwanted = failures, place, unwanted
        self._client = connection.client
        self._copies: list[_Copy] = []
        self._started_at = self._reported_at = time.monotonic()
        self._straggling_since = self._idle_at = math.inf
        self._stragglers: set[str] = set()
        self._known: set[str] = set()
        self._counted: set[tuple[str, float]] = set()
        self._longest: float | None = None
        self.lost_inputs: list[Any] = []
        self.pinned: frozenset[str] = frozenset()

    def run(
        self, fetch: Sequence[TaskKey], persist: Sequence[TaskKey], workers: Sequence[Worker]
    ) -> tuple[list[Result], list[Any]]:
        """The fetched results, and futures for the persisted ones."""
        self._wanted, self._fetched = [*fetch, *persist], len(fetch)
        try:
            self._start({key: key for key in self._graph}, self._graph, workers)
            winner = self._await()
            results = self._connection.answer(winner.results)
            if winner is not self._copies[0]:
                for address in self._stragglers:
                    self._registry.set_lagging(address)
            kept, self.pinned = winner.futures[self._fetched :], winner.pinned
            winner.futures = list(set(winner.futures).difference(kept))  # A result may be both fetched and persisted.
            return results, kept
        finally:
            for copy in self._copies:
                for future in copy.futures:
                    future.release()

    def _start(self, keys: dict[TaskKey, Key], tasks: Mapping[Any, Any], workers: Sequence[Worker]) -> None:
        addresses = [worker.address for worker in workers]
        self._known.update(addresses)
        # Dask hands tasks with mere hints to any worker that is idle, as one that is frozen or refused always is.
        strict = len(workers) < len(self._registry.workers())
        chosen, self._longest = self._place(workers)
        placed = {keys[key]: [address] for key, address in chosen.items()}
        hints = {key: placed.get(key, addresses if strict else []) for key in tasks}
        if self._client is not self._connection.client:
            raise self._connection.lost()
        wanted = [keys[key] for key in self._wanted]
        futures, results = self._connection.submit(
            tasks, wanted, self._fetched, workers=hints.get, allow_other_workers=not strict, span=SPAN
        )
        hinted = frozenset(address for hint in hints.values() for address in hint)
        self._copies.append(_Copy(keys, futures, results, hinted, hinted if strict else frozenset()))

    def _await(self) -> _Copy:
        polling: Reply[_View] | None = None
        while True:
            replies = [copy.results for copy in self._copies]
            concurrent.futures.wait(replies, _POLL_SECONDS, concurrent.futures.FIRST_COMPLETED)
            if winner := next((copy for copy in self._copies if copy.results.done()), None):
                return winner
            if self._unwanted():
                raise concurrent.futures.CancelledError
            if self._client is not self._connection.client:
                raise self._connection.lost()
            self._registry.advance()
            if polling and polling.done():
                self._speculate(self._connection.answer(polling))
                polling = None
            self._known.update(worker.address for worker in self._registry.workers())
            polling = polling or self._connection.ask(functools.partial(self._poll, frozenset(self._known)))

    async def _poll(self, known: frozenset[str], client: Any) -> _View:
        ours = {key: task for task, key in self._copies[-1].keys.items()}
        processing = await client.scheduler.processing(workers=None)
        holders = await client.scheduler.who_has(keys=[*ours, *(future.key for future in self._graph.held)])
        running = {at: [ours[key] for key in keys if key in ours] for at, keys in processing.items()}
        dead = {at: self._last_tasks(at, await client.scheduler.events(topic=at)) for at in known - processing.keys()}
        return _View({at: tasks for at, tasks in running.items() if tasks}, holders, dead)

    def _last_tasks(self, address: str, events: Iterable[tuple[float, Any]]) -> list[TaskKey]:
        """From the scheduler's log of a worker that has left: our tasks that it had, unless it was retired."""
        ours, tasks = {key: task for copy in self._copies for task, key in copy.keys.items()}, []
        for at, event in events:
            if isinstance(event, dict) and event.get("expected") is False and (address, at) not in self._counted:
                self._counted.add((address, at))
                tasks += [ours[key] for key in event.get("processing-tasks", ()) if key in ours]
        return tasks

    def _speculate(self, view: _View) -> None:
        self._known.difference_update(view.dead)
        self._failures.clear(task for task, key in self._copies[-1].keys.items() if view.holders.get(key))
        for tasks in view.dead.values():
            self._failures.add(self._graph, tasks)
        workers, now = self._registry.workers(), time.monotonic()
        ready = [worker for worker in workers if worker.status == "ready"]
        silent = {worker.address for worker in workers if worker.status == "silent"}
        # Tasks that were once left with no worker at all wait for the one in their hint, however loose that is.
        needed = self._copies[-1].pinned if view.running else self._copies[-1].hinted
        departed = needed - {worker.address for worker in workers}
        if (silent or departed or not view.running) and self._has_lost_input(view, silent):
            return
        # A worker that is paused or silent may yet finish what it has; with nothing running, nothing will change.
        self._idle_at = math.inf if ready or view.running else min(self._idle_at, now)
        if now - self._idle_at > self._registry.silent_seconds:
            raise codes.CLUSTER_UNAVAILABLE(self._registry.why_idle())
        involved = {*view.running, *(address for holders in view.holders.values() for address in holders)}
        if ready and (silent & involved or departed):
            self._copy(self._graph, view, ready)
        elif ready and (late := self._find_stragglers(view, workers, ready, now)):
            others = [worker for worker in ready if worker.address not in late]
            tasks = [task for address in late for task in view.running[address]]
            log.info("%s on %s fell behind; starting a copy elsewhere", count(len(tasks), "task"), ", ".join(late))
            self._stragglers.update(late)
            self._copy(tasks, view, others)
        elif now - self._reported_at > _REPORT_SECONDS:
            self._reported_at = now
            self._report(view, ready, now)

    def _has_lost_input(self, view: _View, silent: set[str]) -> bool:
        """Whether some persisted input is out of reach, which no copy would fix."""
        holders = ((future, view.holders.get(future.key)) for future in self._graph.held)
        self.lost_inputs = [future for future, addresses in holders if not addresses or silent.intersection(addresses)]
        if self.lost_inputs and time.monotonic() - self._started_at > self._registry.timeout_seconds:
            raise InputLost("earlier results were on a worker that has died or frozen, so they are computed again.")
        return bool(self.lost_inputs)

    def _find_stragglers(
        self, view: _View, workers: Sequence[Worker], ready: Sequence[Worker], now: float
    ) -> list[str]:
        """The workers that the rest have long been waiting for. Each is given up on once."""
        paused = {worker.address for worker in workers if worker.status == "paused"}
        idle = sum(worker.address not in view.running for worker in ready)
        straggling = view.running and idle >= len(view.running) and self._stragglers.isdisjoint(view.running)
        self._straggling_since = min(self._straggling_since, now) if straggling else math.inf
        if straggling and paused.issuperset(view.running):  # Dask starts no task there, perhaps ever again.
            timeout = self.straggler_seconds if self._graph.repeatable else self._registry.silent_seconds
        elif self._longest is not None and not self._stragglers:
            timeout = max(self.straggler_seconds, 2 * self._longest, self._straggling_since - self._started_at)
        else:
            return []
        return sorted(view.running) if now - self._straggling_since > timeout else []

    def _copy(self, tasks: Iterable[TaskKey], view: _View, workers: Sequence[Worker]) -> None:
        last = self._copies[-1].keys
        to_come = _downstream(self._graph, [task for running in view.running.values() for task in running])
        again = repeats(self._graph, tasks, {*to_come, *(task for task in last if view.holders.get(last[task]))})
        keys = {task: (*task, len(self._copies)) if task in again else key for task, key in last.items()}
        self._start(keys, {keys[task]: self._graph[task].substitute(keys, key=keys[task]) for task in again}, workers)
        self._straggling_since = math.inf

    def _report(self, view: _View, ready: Sequence[Worker], now: float) -> None:
        if not ready:
            state = self._registry.why_idle()
        elif view.running:
            kinds = ", ".join(sorted({task[0] for tasks in view.running.values() for task in tasks}))
            state = f"{kinds} still to finish on {', '.join(sorted(view.running)[:3])}"
        else:
            state = "the scheduler has given out none of its tasks; the cluster may be busy with other work"
        log.info("a graph has run for %d s: %s", now - self._started_at, state)


def repeats(graph: Mapping[TaskKey, Any], tasks: Iterable[TaskKey], usable: Collection[TaskKey]) -> set[TaskKey]:
    """What must run again if `tasks` do: all that reads a repeated task, and the inputs that are no longer `usable`."""
    again: set[TaskKey] = set()
    fresh = set(tasks)
    while fresh:
        again |= _downstream(graph, fresh)
        inputs = {key for task in again for key in graph[task].dependencies if key in graph}
        fresh = {key for key in inputs - again if key not in usable}
    return again


def _downstream(graph: Mapping[TaskKey, Any], tasks: Iterable[TaskKey]) -> set[TaskKey]:
    readers = defaultdict(list)
    for key, task in graph.items():
        for dependency in task.dependencies:
            readers[dependency].append(key)
    return set(inputs_first(tasks, readers.__getitem__))
