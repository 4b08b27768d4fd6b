"""A cluster of real `dask scheduler` and `dask worker` processes on loopback, for benchmarks and tests."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
from distributed import Client

_QUIET = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Processes:
    """A context manager that ends all that it started. Each process writes its log in `folder`."""

    def __init__(self, folder):
        self.folder, self._started = Path(folder), []
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        self.address = f"tcp://127.0.0.1:{self._port}"

    def __enter__(self):
        self.start_scheduler()
        return self

    def __exit__(self, *error):
        for process in self._started:
            self.kill(process)

    def start_scheduler(self, **how):
        self.scheduler = self._start("scheduler", "scheduler", ["--port", str(self._port), *_QUIET], **how)

    def start_worker(self, name, *, memory="0", nanny=False, **how):
        """Without a nanny, the process is the worker itself."""
        options = ["--name", name, "--nthreads", "1", "--memory-limit", memory, *_QUIET]
        options += ["--local-directory", str(self.folder), "--nanny" if nanny else "--no-nanny"]
        return self._start("worker", name, [self.address, *options], **how)

    def await_workers(self, *names):
        """The addresses of these workers, once they have joined."""
        deadline = time.monotonic() + 300
        with self.client() as client:
            while True:
                joined = {info["name"]: address for address, info in client.scheduler_info()["workers"].items()}
                if joined.keys() >= set(names):
                    return [joined[name] for name in names]
                if time.monotonic() > deadline:
                    raise TimeoutError(f"only {sorted(joined)} of {names} joined; the logs are in {self.folder}")
                time.sleep(0.2)

    def client(self):
        return Client(self.address, set_as_default=False, timeout=300)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    @staticmethod
    def kill(process):
        if process.poll() is None:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()

    def _start(self, role, name, options, env=(), cwd=None):
        command, env = [sys.executable, "-m", f"distributed.cli.dask_{role}", *options], {**os.environ, **dict(env)}
        with open(self.folder / f"{name}.log", "a") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=env, cwd=cwd or self.folder)
        self._started.append(process)
        return process
