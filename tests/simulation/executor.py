"""An executor that does, one step at a time and by seed, what a Dask cluster may do when it loses workers."""

import contextlib
import itertools

from dstream.core.clock import Ids
from dstream.core.ordering import inputs_first
from dstream.execution.executors import Executor


class Unreliable(Executor):
    """Runs tasks in any order, some of them twice, and some once more long after their batch has ended."""

    threads = 3
    spills = True

    def __init__(self, rng, ids, twice, fired):
        self.rng, self.ids, self.twice, self.fired = rng, ids, twice, fired
        self.direct_edges = rng.choice([1, 1024, 1024])
        self.stragglers = []

    def run(self, graph, fetch, hold):
        self._run_stragglers()
        results, keys = {}, list(graph)
        self.rng.shuffle(keys)
        for key in inputs_first(keys, lambda key: sorted(graph[key].dependencies)):
            # Each execution gets whichever result of its inputs the scheduler has at that moment.
            inputs = {other: self.rng.choice(results[other]) for other in sorted(graph[key].dependencies)}
            results[key] = [graph[key](inputs)]
            if self.rng.random() < self.twice:
                self.fired["task run twice"] += 1
                results[key].append(graph[key](inputs))
            if self.rng.random() < self.twice:
                self.stragglers.append((graph[key], inputs))
        return tuple([self.rng.choice(results[key]) for key in wanted] for wanted in (fetch, hold))

    def submit(self, fn, *args):
        self.fired["background merge"] += 1
        return _Slow(self.rng, lambda: fn(*args))

    def close(self):
        pass

    def _run_stragglers(self):
        while self.stragglers and self.rng.random() < 0.5:
            task, inputs = self.stragglers.pop(0)
            self.fired["straggler"] += 1
            with contextlib.suppress(Exception):  # Nobody is waiting for it.
                task(inputs)


class _Slow:
    """Background work that writes its files early, and is seen to be done some batches later."""

    def __init__(self, rng, work):
        self.polls_left, self.value, self.error = rng.randrange(5), None, None
        try:
            self.value = work()
        except Exception as error:
            self.error = error

    def done(self):
        self.polls_left -= 1
        return self.polls_left < 0

    def result(self, timeout=None):
        if self.error:
            raise self.error
        return self.value

    def cancel(self):
        pass


class CountedIds(Ids):
    """Ids in sequence, so that a seed replays a run."""

    def __init__(self):
        self._counter = itertools.count(1)

    def draw(self):
        return f"{next(self._counter):016x}"
