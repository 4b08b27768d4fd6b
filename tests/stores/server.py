"""A PostgreSQL server of one's own, on loopback, with a password."""

import contextlib
import glob
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

FOLDERS = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
PASSWORD = "s3cret/Word"


class Postgres:
    def __init__(self, initdb, folder, port, settings):
        self._programs, self._data, self.port = Path(initdb).resolve().parent, folder / "data", port
        self.url = f"postgresql://tester:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{port}/postgres"
        # It refuses to run as root.
        self._as = {"cwd": folder, "stdout": subprocess.DEVNULL, "user": "postgres" if os.getuid() == 0 else None}
        if self._as["user"]:
            shutil.chown(folder, "postgres")
        (folder / "password").write_text(PASSWORD)
        (folder / "password").chmod(0o644)
        options = ["-U", "tester", "--pwfile", "password", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run([initdb, "-D", self._data, *options], check=True, **self._as)
        self._settings = ["listen_addresses=127.0.0.1", f"port={port}", "unix_socket_directories=", *settings]
        self.process = None

    def start(self):
        import psycopg

        command = [self._programs / "postgres", "-D", self._data, *(f"--{setting}" for setting in self._settings)]
        self.process, deadline = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as), time.time() + 120
        while True:
            try:
                return self.connect().close()
            except psycopg.OperationalError:
                if self.process.poll() is not None or time.time() > deadline:
                    raise
                time.sleep(0.05)

    def stop(self):
        """At once, as in a crash."""
        if self.process is not None:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()

    def connect(self):
        import psycopg

        return psycopg.connect(self.url, autocommit=True)


@contextlib.contextmanager
def running(initdb, port, *settings):
    with tempfile.TemporaryDirectory(prefix="dstream-postgres-") as folder:
        server = Postgres(initdb, Path(folder), port, settings)
        try:
            server.start()
            yield server
        finally:
            server.stop()
