"""The figures of each run, saved as they come. A run that is repeated replaces its own figures and no others."""

import json
import platform
import time
from importlib.metadata import version

import psutil

from benchmarks.engines.order import CORES
from benchmarks.suite.home import PEERS


class Results:
    """`runs` is by part and then by engine. Each run says when it ended, and on what."""

    def __init__(self, path, scale):
        self.path, self.scale = path, scale
        self.runs = json.loads(path.read_text()) if path.exists() else {}

    def save(self, part, engine, figures):
        software = PEERS.get(engine) or [f"{name}=={version(name)}" for name in ("dask-dstream", "dask", "duckdb")]
        memory_gb = psutil.virtual_memory().total / 1e9
        machine = f"{CORES} {platform.machine()} cores, {memory_gb:.0f} GB, Python {platform.python_version()}"
        about = {"ended": time.strftime("%Y-%m-%d %H:%M"), "machine": machine, "software": software}
        self.runs.setdefault(part, {})[engine] = {**figures, **about}
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(self.runs))
        partial.replace(self.path)

    def of(self, part):
        """The figures of the engines that ran this part and were right."""
        return {engine: run for engine, run in self.runs.get(part, {}).items() if "failure" not in run}
