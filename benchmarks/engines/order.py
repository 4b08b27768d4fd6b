"""What the suite tells an engine's process, and how that answers. Peers import this, so it needs no library."""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

CORES = 2
OURS = ("threads", "cluster")
PACE_ROWS = 1000
FIGURES = "figures.json"


@dataclass(frozen=True)
class Order:
    """Call the engine's function named `task`. It keeps its checkpoint in `scratch`, and its output in `out`."""

    task: str
    engine: str
    scratch: str
    job: str = ""
    input: str = ""
    campaigns: str = ""
    files_per_batch: int | None = None
    batches: int = 0
    interval_ms: int = 1000
    seconds: float = 0

    @property
    def checkpoint(self):
        return f"{self.scratch}/checkpoint"

    @property
    def out(self):
        return f"{self.scratch}/out"

    def batched_files(self):
        """The paths of each batch's files."""
        files, size = sorted(map(str, Path(self.input).iterdir())), self.files_per_batch
        return [files[batch * size : (batch + 1) * size] for batch in range(self.batches)]

    def answer(self, **figures):
        """Ends the measurement: memory that is used afterwards, to bring out a result, is not counted."""
        Path(self.scratch, FIGURES).write_text(json.dumps(figures))


def obey(*tasks):
    """Carry out the order that is this process's argument."""
    order = Order(**json.loads(sys.argv[1]))
    {task.__name__: task for task in tasks}[order.task](order)


def timed_ms(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - began) * 1000


def await_dismissal():
    """The suite closes this process's input when it has seen enough, or has died."""
    sys.stdin.read()
