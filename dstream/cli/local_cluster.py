"""The cluster behind `--workers`: processes on this machine, which listen on loopback only."""

import contextlib
import logging
import os
import signal
from collections.abc import Iterator
from multiprocessing import resource_tracker
from typing import Any

from distributed import Client, WorkerPlugin

from dstream.cli import interrupts


class _OwnProcessGroup(WorkerPlugin):
    """A terminal sends Ctrl-C to the whole process group, and workers must live to finish the batch.

    They still end with the driver, even if it is killed, because each watches a pipe to it.
    """

    def setup(self, worker: Any) -> None:
        if hasattr(os, "setpgrp"):
            os.setpgrp()


@contextlib.contextmanager
def local_cluster(workers: int) -> Iterator[Client]:
    """Single-threaded workers, since Python functions hold the interpreter's lock."""
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with contextlib.ExitStack() as stack:
        with interrupts.deferred(), _not_passing_ctrl_c_on():
            client = Client(n_workers=workers, threads_per_worker=1, silence_logs=logging.ERROR, **loopback)
            stack.enter_context(client).register_plugin(_OwnProcessGroup())
        yield client


@contextlib.contextmanager
def _not_passing_ctrl_c_on() -> Iterator[None]:
    """Threads and processes that start meanwhile inherit a mask, which covers a worker until it has its own group."""
    if os.name != "posix":
        yield
        return
    resource_tracker.ensure_running()  # Starting it would clear the mask.
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
