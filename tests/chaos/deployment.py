"""MinIO, `dask scheduler`, `dask worker` and `dstream run` as processes on loopback, with their supervisor."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from dstream import Unavailable
from dstream.checkpoint.log import COMMITS, PLANS, Log
from dstream.core.storage import Storage
from tests.chaos.orders import Orders
from tests.conftest import free_port

BUCKET = "s3://chaos"
TAKEOVER_SECONDS, READ_TIMEOUT_SECONDS = 8, 5

_DEADLINE_SECONDS = 300
_FILES_AHEAD = 6
_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Process:
    def __init__(self, log, command, environment):
        self.log, self.is_standby = log, "--standby" in command
        with log.open("wb") as file:
            self.popen = subprocess.Popen(command, env=environment, stdout=file, stderr=file, cwd=log.parent)

    @property
    def alive(self):
        return self.popen.poll() is None

    def said(self, text):
        return text in self.log.read_text(errors="replace")

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    @contextlib.contextmanager
    def paused(self):
        self.popen.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.popen.send_signal(signal.SIGCONT)


class Deployment:
    """Logs and MinIO's data go in `folder`. A driver that ends by itself fails the run, unless it was superseded."""

    def __init__(self, folder, minio_program, seed):
        self.folder, self._minio_program, self._numbers = Path(folder), minio_program, itertools.count()
        self._minio_at, self._port = f"127.0.0.1:{free_port()}", free_port()
        self.options = {"key": "testkey", "secret": "testsecret", "endpoint_url": f"http://{self._minio_at}"}
        s3 = {**self.options, "config_kwargs": {"read_timeout": READ_TIMEOUT_SECONDS}}
        self._environment = {
            **os.environ,
            "MINIO_ROOT_USER": "testkey",
            "MINIO_ROOT_PASSWORD": "testsecret",
            "HOME": str(folder),
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "AWS_EC2_METADATA_DISABLED": "true",
            "DASK_DSTREAM__TAKEOVER_AFTER": f"{TAKEOVER_SECONDS}s",
            "DASK_DSTREAM__RETAIN": "3",
            "DASK_DSTREAM__INLINE_MERGE_SIZE": "20kB",
            "DASK_TEMPORARY_DIRECTORY": str(folder),
            "FSSPEC_S3": json.dumps(s3),
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        self.log = Log(Storage(f"{BUCKET}/checkpoint", self.options))
        self.orders = Orders(Storage(BUCKET, self.options), seed)
        self.worker_count, self.partitions = 2, 2
        self.workers, self.drivers, self._all = [], [], []
        self.committed = self.planned = -1
        self.minio = self.scheduler = None

    def start(self):
        self.start_minio()
        self.orders.storage.fs.mkdir(BUCKET)
        self.start_scheduler()
        self.start_driver()

    def close(self):
        for process in self._all:
            process.kill()

    def start_minio(self):
        self.minio = self._run("minio", self._minio_program, "server", "data", "--address", self._minio_at)
        for _ in self._polls("MinIO to answer"):
            with contextlib.suppress(Unavailable):
                self.log.storage.list()
                return

    def start_scheduler(self):
        self.scheduler = self._run(
            "scheduler", sys.executable, "-m", "dask", "scheduler", "--port", self._port, *_LOOPBACK
        )
        next(None for _ in self._polls("the scheduler to listen") if self.scheduler.said("Scheduler at"))

    def start_driver(self, *flags):
        where = ["--scheduler", f"tcp://127.0.0.1:{self._port}", "--checkpoint", self.log.storage.url]
        command = ["run", Path(__file__).with_name("job.py"), *where, "--partitions", self.partitions, *flags]
        self.drivers.append(self._run("driver", sys.executable, "-m", "dstream", *command, "--", BUCKET))
        return self.drivers[-1]

    def remove(self, driver):
        """It is about to be ended on purpose."""
        self.drivers.remove(driver)
        return driver

    def standbys(self):
        return [driver for driver in self.drivers if driver.is_standby and not driver.said("takes over")]

    def primary(self):
        [driver] = [driver for driver in self.drivers if driver not in self.standbys()]
        return driver

    def until(self, what, condition, *, supervise=True):
        """Keep input waiting, and unless told not to, keep workers and a standby up, until `condition()` holds."""
        for _ in self._polls(what):
            self._check_drivers()
            if supervise:
                self._supervise()
            with contextlib.suppress(Unavailable):
                self.look()
                while self.orders.files < 2 * (self.committed + 1) + _FILES_AHEAD:
                    self.orders.add_file()
                if condition():
                    return

    def until_commits(self, count=1, **how):
        self.until("the checkpoint", lambda: True, **how)
        wanted = self.committed + count
        self.until(f"batch {wanted} to commit", lambda: self.committed >= wanted, **how)

    def is_whole(self, with_standby):
        registered = sum(worker.said("Registered to") for worker in self.workers)
        watching = [driver for driver in self.standbys() if driver.said("standing by")]
        has_primary = len(self.drivers) - len(self.standbys()) == 1
        return registered == self.worker_count and has_primary and (len(watching) == 1 or not with_standby)

    def look(self):
        self.planned, self.committed = (max(self.log.numbers(folder), default=-1) for folder in (PLANS, COMMITS))

    def finish(self):
        """Close every window, with a driver of its own."""
        for driver in list(self.drivers):
            self.remove(driver).kill()
        last = self.remove(self.start_driver("--finish"))
        next(None for _ in self._polls("the job to finish") if not last.alive)
        assert last.popen.returncode == 0, last.log.read_text()

    def _check_drivers(self):
        for driver in [driver for driver in self.drivers if not driver.alive]:
            assert driver.said("Superseded"), f"{driver.log} has ended:\n{driver.log.read_text()[-3000:]}"
            self.remove(driver)

    def _supervise(self):
        self.workers = [worker for worker in self.workers if worker.alive]
        while len(self.workers) < self.worker_count:
            how = [f"tcp://127.0.0.1:{self._port}", "--nthreads", 1, "--no-nanny", *_LOOPBACK]
            self.workers.append(self._run("worker", sys.executable, "-m", "dask", "worker", *how))
        if len(self.drivers) < 2 and not self.standbys() and self.committed >= 0:
            self.start_driver("--standby")

    def _run(self, name, *command):
        log = self.folder / f"{next(self._numbers):03}-{name}.log"
        self._all.append(Process(log, list(map(str, command)), self._environment))
        return self._all[-1]

    def _polls(self, what):
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while time.monotonic() < deadline:
            yield
            time.sleep(0.2)
        raise AssertionError(f"waited {_DEADLINE_SECONDS} s for {what}; the logs are in {self.folder}")
