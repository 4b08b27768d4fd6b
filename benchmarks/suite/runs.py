"""An engine's process: its scratch folder, its peak memory, and its end. Nothing that it started outlives it."""

import contextlib
import dataclasses
import json
import os
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.engines.order import FIGURES, OURS, Order

_ROOT = Path(__file__).resolve().parents[2]
_TIMEOUT_SECONDS = 1200


class RunFailed(Exception):
    """An engine failed, or its result is wrong."""


@contextlib.contextmanager
def new_order(home, engine, task, **fields):
    """Its scratch folder is in the home, not the temporary folder, which may be in memory."""
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=home.folder) as scratch:
        yield Order(task, engine, scratch, **fields)


def command_for(home, order, package="benchmarks.engines"):
    module = "on_dstream" if order.engine in OURS else f"on_{order.engine}"
    return [home.python(order.engine), "-m", f"{package}.{module}", json.dumps(dataclasses.asdict(order))]


def carry_out(home, order, **where):
    """Run an engine to its end, and return its figures."""
    with Run(command_for(home, order, **where), order) as run:
        return run.figures()


class Run:
    """A context manager. Peak memory is the greatest sum of resident sizes over the process and its descendants."""

    def __init__(self, command, order):
        self._log, self._figures = Path(order.scratch, "log"), Path(order.scratch, FIGURES)
        paths = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
        self._peak, self._over, self.began = 0, threading.Event(), time.monotonic()
        with self._log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self._process = psutil.Popen(command, cwd=order.scratch, env={**os.environ, "PYTHONPATH": paths}, **pipes)
        self._family = {self._process}
        self._watcher = threading.Thread(target=self._watch)

    def __enter__(self):
        self._watcher.start()
        return self

    def __exit__(self, *error):
        self._over.set()
        self._watcher.join()
        self._find_family()
        for member in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self._process.stdin.close()
        self._process.wait()
        psutil.wait_procs(self._family - {self._process}, timeout=1)

    def wait_until(self, happened):
        """Returns the time at which it did, to within 2 ms."""
        while not happened():
            self.require_alive()
            time.sleep(0.002)
        return time.monotonic()

    def require_alive(self):
        if self._process.poll() is not None:
            raise self._failure("it ended early")
        if time.monotonic() > self.began + _TIMEOUT_SECONDS:
            raise self._failure("it took too long")

    def figures(self):
        """Dismiss the engine, and wait for its end."""
        self._process.stdin.close()
        try:
            status = self._process.wait(_TIMEOUT_SECONDS)
        except psutil.TimeoutExpired:
            raise self._failure("it took too long") from None
        if status:
            raise self._failure(f"it ended with status {status}")
        return {**json.loads(self._figures.read_text()), "peak_mb": self._peak / 1e6}

    def _failure(self, cause):
        return RunFailed(f"{cause}, saying:\n{self._log.read_text(errors='replace')[-3000:]}")

    def _find_family(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family |= set(self._process.children(recursive=True))

    def _watch(self):
        """Finding descendants costs far more than sizing them, and the engine shares these cores."""
        samples = 0
        while not self._over.wait(0.025) and not self._figures.exists():
            if samples % 20 == 0:
                self._find_family()
            samples, resident = samples + 1, 0
            for member in list(self._family):
                try:
                    resident += member.memory_info().rss
                except psutil.NoSuchProcess:
                    self._family.discard(member)
            self._peak = max(self._peak, resident)
