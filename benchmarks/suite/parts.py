"""The suite's parts. Each measures one engine at a time, in a process of its own, and checks what that wrote."""

import dataclasses
import shutil
from pathlib import Path

from benchmarks.engines.order import OURS
from benchmarks.nexmark.part import Nexmark
from benchmarks.suite import inputs
from benchmarks.suite.checks import check_job, require_batches
from benchmarks.suite.home import files_below
from benchmarks.suite.live import Idle, Latency, Pace, Start
from benchmarks.suite.runs import carry_out, new_order
from benchmarks.suite.targets import batch_ms

ENGINES = (*OURS, "duckdb", "spark", "bytewax")


@dataclasses.dataclass(frozen=True)
class Batches:
    """The time of each batch of a job. `tasks` and `other_inputs` are by engine, for those that differ."""

    job: str
    input: inputs.Input
    engines: tuple[str, ...] = ENGINES
    tasks: dict[str, str] = dataclasses.field(default_factory=dict)
    other_inputs: dict[str, inputs.Input] = dataclasses.field(default_factory=dict)

    def inputs(self, engine):
        return [self.other_inputs.get(engine, self.input)]

    def measure(self, home, engine):
        (wanted,) = self.inputs(engine)
        if engine == "bytewax" and wanted.files_per_batch > 1:
            # It is slow and needs no warming up, so it takes fewer batches, in whichever way turns out faster.
            tries = [self._run(home, engine, wanted, task, 4) for task in ("batches", "batches_in_processes")]
            return min(tries, key=batch_ms)
        return self._run(home, engine, wanted, self.tasks.get(engine, "batches"))

    def _run(self, home, engine, wanted, task, batches=None):
        folder, size = home.cached_input(wanted), wanted.files_per_batch
        files = files_below(folder)[: batches and batches * size]
        fields = {"job": self.job, "files_per_batch": size, "batches": len(files) // size, **_paths(folder)}
        with new_order(home, engine, task, **fields) as order:
            figures = carry_out(home, order)
            require_batches(order, figures["batches_ms"])
            if engine != "duckdb":
                check_job(order, files)
        return {**figures, "task": task}


class Tenfold:
    """Time and memory for a backlog of a job's input, and of ten copies of each of its files."""

    engines = OURS

    def inputs(self, engine):
        return [inputs.WORDS, inputs.ADS]

    def measure(self, home, engine):
        return {
            wanted.name: [self._backlog(home, engine, wanted, copies) for copies in (1, 10)]
            for wanted in self.inputs(engine)
        }

    def _backlog(self, home, engine, wanted, copies):
        folder = home.cached_input(wanted)
        with new_order(home, engine, "backlog", job=wanted.name, **_paths(folder)) as order:
            order = dataclasses.replace(order, input=f"{order.scratch}/in")
            Path(order.input).mkdir()
            for path in files_below(folder):
                for copy in range(copies):
                    shutil.copyfile(path, Path(order.input, f"{copy}-{path.name}"))
            figures = carry_out(home, order)
            check_job(order, files_below(folder), copies)
        return figures


def _paths(folder):
    return {"input": str(folder), "campaigns": str(folder.with_name(inputs.CAMPAIGNS))}


PARTS = {
    "words": Batches("words", inputs.WORDS),
    "ads": Batches("ads", inputs.ADS, tasks=dict.fromkeys(OURS, "batches_as_they_arrive")),
    "lambdas": Batches("lambdas", inputs.WORDS, (*OURS, "spark", "bytewax")),
    "tick": Batches("sums", inputs.TICK),
    "tick-stock": Batches("sums", inputs.TICK, ("spark",), tasks={"spark": "batches_with_stock_checkpoints"}),
    "state": Batches(
        "sums", inputs.STATE, tasks={"spark": "batches_on_rocksdb"}, other_inputs={"bytewax": inputs.SMALLER_STATE}
    ),
    "tail": Batches("sums", inputs.LONG_STATE, OURS),
    "tenfold": Tenfold(),
    "pace": Pace(),
    "idle": Idle(),
    "start": Start(),
    "latency": Latency(),
    "nexmark": Nexmark(),
}
