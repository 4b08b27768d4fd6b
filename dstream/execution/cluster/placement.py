"""Task placement: which worker each task is offered to, so that all finish together. Nothing here does any I/O.

The model is `seconds = work of the partition / speed of the worker`, and both are learnt from tasks' timings. Speeds
are only ever compared within one stage of one graph, so a batch that is larger than the last slows nobody down.
"""

import itertools
import math
import statistics
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dstream.execution.execution import TaskKey, TaskTiming
from dstream.execution.executors import StageShape, Worker

_MOST_STAGES = 256
_MEASURABLE_SECONDS = 0.05
"""Shorter tasks are mostly fixed costs and noise, and say little about speed."""

_GAIN = 0.5
_DRIFT = 0.02
_WORTH_MOVING = 1.1
_WORTH_SPLITTING = 1.2
_FINEST = 4
_TIGHT, _FULL = 0.65, 0.8
"""A worker's weight falls between these shares of its memory limit. At the second, Dask pauses it."""


@dataclass
class _StageHistory:
    """A stage as it last ran: the seconds of a typical task at speed 1, and each partition's share and worker."""

    seconds: float
    log_shares: NDArray[np.float64]
    homes: list[str | None]


class Placement:
    """What has been learnt about one cluster."""

    def __init__(self) -> None:
        self._log_speeds: dict[str, float] = {}
        self._warm: set[str] = set()
        self._has_compared = False
        self._stages: OrderedDict[str, _StageHistory] = OrderedDict()

    def speed(self, address: str) -> float:
        """Of one of a worker's threads; 1 is typical."""
        return math.exp(self._log_speeds.get(address, 0))

    def meet(self, workers: Sequence[Worker]) -> None:
        """Forget workers that have left. A new one starts as typical, or slower if it is short of memory."""
        if self._log_speeds.keys() == {worker.address for worker in workers}:
            return
        rooms = {worker.address: worker.memory_bytes / worker.threads for worker in workers if worker.memory_bytes}
        typical = statistics.median(rooms.values() or [1])
        first = {w.address: math.log(min(1, 2 * rooms.get(w.address, typical) / typical)) for w in workers}
        self._log_speeds = {address: self._log_speeds.get(address, guess) for address, guess in first.items()}
        self._warm &= first.keys()

    def num_partitions(self, workers: Sequence[Worker]) -> int:
        """The fewest equal partitions that keep all `workers` busy to the end: one a thread, if they are alike."""
        speeds = self._slots(workers)[1]
        threads = len(speeds)
        if not threads or speeds.mean() / speeds.min() <= _WORTH_SPLITTING:
            return max(1, threads)
        most = _FINEST * threads
        turns = np.arange(1, math.ceil(most * speeds.max() / speeds.sum()) + 2)
        ends = np.sort((turns / speeds[:, None]).ravel())[threads - 1 : most]
        waste = ends * speeds.sum() / np.arange(threads, most + 1)
        return threads + int(np.argmax(waste <= max(_WORTH_MOVING, waste.min())))

    def place(self, shapes: Sequence[StageShape], workers: Sequence[Worker]) -> dict[TaskKey, str]:
        """A worker for each task, except those that are best left beside a persisted input."""
        addresses, speeds = self._slots(workers)
        placed: dict[TaskKey, str] = {}
        for _, level in itertools.groupby(sorted(shapes, key=lambda shape: shape.depth), lambda shape: shape.depth):
            tasks = []
            for shape in level:
                past = self._stages.get(shape.name)
                for index, key in shape.keys.items():
                    if key not in shape.follows:
                        middle = (2 * index + 1) * len(past.homes if past else ()) // (2 * shape.num_partitions)
                        home = past.homes[middle] if past else None
                    elif (home := placed.get(shape.follows[key])) is None:
                        continue
                    tasks.append((self._work(past, shape, index), key, home))
            tasks.sort(key=lambda task: -task[0])
            slots = _balance([task[0] for task in tasks], [task[2] for task in tasks], addresses, speeds)
            placed.update((key, addresses[slot]) for (_, key, _), slot in zip(tasks, slots, strict=True))
        return placed

    def longest(self, shapes: Sequence[StageShape], placed: dict[TaskKey, str]) -> float | None:
        """The seconds that the longest task should take; `None` if some stage has never run."""
        if any(shape.name not in self._stages for shape in shapes):
            return None
        return max(
            self._work(self._stages[shape.name], shape, index) / self.speed(placed.get(key, ""))
            for shape in shapes
            for index, key in shape.keys.items()
        )

    def learn(self, shape: StageShape, timings: Sequence[TaskTiming]) -> None:
        """Take in one stage's timings."""
        past = self._stages.pop(shape.name, None)
        if past is None or len(past.homes) != shape.num_partitions:
            past = _StageHistory(0, np.zeros(shape.num_partitions), [None] * shape.num_partitions)
        self._stages[shape.name] = past
        if len(self._stages) > _MOST_STAGES:
            self._stages.popitem(last=False)
        for timing in timings:
            past.homes[timing.partition] = timing.worker
        # A worker's first tasks import libraries and fill its cache.
        warm = [timing for timing in timings if timing.worker in self._warm]
        if len(warm) > 1 and statistics.fmean(timing.seconds for timing in warm) > _MEASURABLE_SECONDS:
            self._compare(past, warm)
            self._has_compared = True
        past.seconds = statistics.fmean(
            t.seconds * self.speed(t.worker) / math.exp(past.log_shares[t.partition]) for t in warm or timings
        )

    def warmed(self, timings: Sequence[TaskTiming]) -> None:
        """Note the workers that have now run a graph. Speeds fade while graphs say nothing of them.

        Otherwise one stall, in a job of short tasks, would cost a worker its share for good.
        """
        if timings and not self._has_compared:
            self._log_speeds = {worker: value * (1 - _DRIFT) for worker, value in self._log_speeds.items()}
        self._has_compared = False
        self._warm.update(timing.worker for timing in timings if timing.worker in self._log_speeds)

    def _compare(self, past: _StageHistory, timings: Sequence[TaskTiming]) -> None:
        """What a worker's tasks have in common is put down to the worker, and the rest to their partitions."""
        surprises: dict[str, dict[int, float]] = defaultdict(dict)
        floor = max(timing.seconds for timing in timings) / 20  # An empty partition says nothing of its worker.
        for _, partition, worker, seconds in timings:
            surprises[worker][partition] = (
                math.log(max(seconds, floor) * self.speed(worker)) - past.log_shares[partition]
            )
        common = {worker: statistics.median(found.values()) for worker, found in surprises.items()}
        typical = statistics.median(common.values())
        for worker in list(self._log_speeds):
            if worker not in common:  # It may have recovered, which only another task would show.
                self._log_speeds[worker] -= _DRIFT * (self._log_speeds[worker] - max(self._log_speeds.values()))
                continue
            self._log_speeds[worker] -= _GAIN * min(max(common[worker] - typical, -1), 1)
            for partition, surprise in surprises[worker].items():
                past.log_shares[partition] += _GAIN * (surprise - common[worker])
        middle = statistics.median(self._log_speeds.values())
        self._log_speeds = {worker: value - middle for worker, value in self._log_speeds.items()}
        past.log_shares -= past.log_shares.mean()

    def _slots(self, workers: Sequence[Worker]) -> tuple[list[str], NDArray[np.float64]]:
        """The worker and the weighted speed of each task slot, which is a thread."""
        weights = [self.speed(worker.address) * _headroom(worker) for worker in workers]
        addresses = [worker.address for worker in workers for _ in range(worker.threads)]
        return addresses, np.repeat(np.array(weights, float), [worker.threads for worker in workers])

    @staticmethod
    def _work(past: _StageHistory | None, shape: StageShape, index: int) -> float:
        if past is None:
            return _MEASURABLE_SECONDS
        seconds = max(past.seconds, 1e-4)
        if len(past.homes) != shape.num_partitions:
            return seconds * min(1, len(past.homes) / shape.num_partitions)
        return seconds * math.exp(past.log_shares[index])


def _headroom(worker: Worker) -> float:
    used = worker.used_bytes / worker.memory_bytes if worker.memory_bytes else 0
    return min(1, max(0.1, (_FULL - used) / (_FULL - _TIGHT)))


def _balance(
    works: Sequence[float], homes: Sequence[str | None], addresses: Sequence[str], speeds: NDArray[np.float64]
) -> list[int]:
    """A slot for each of `works`, longest first. A task keeps its worker unless the last would end notably later."""
    slots: dict[int, int] = {}
    ends = np.zeros(len(speeds))

    def put(task: int, among: slice = slice(0, None), by: float = math.inf) -> None:
        slot = among.start + int(np.argmin(ends[among] + works[task] / speeds[among]))
        if (end := ends[slot] + works[task] / speeds[slot]) <= by:
            slots[task], ends[slot] = slot, end

    for task in range(len(works)):
        put(task)
    if any(homes):
        threads = {at: slice(addresses.index(at), addresses.index(at) + addresses.count(at)) for at in {*addresses}}
        freely, bearable = list(slots.values()), ends.max() * _WORTH_MOVING
        slots.clear()
        ends[:] = 0
        for task, home in enumerate(homes):
            if home in threads:
                put(task, threads[home], bearable)
        for task in range(len(works)):
            if task not in slots:
                put(task)
        if ends.max() > bearable * _WORTH_MOVING:
            return freely
    return [slots[task] for task in range(len(works))]
