"""A MariaDB or MySQL server of one's own, on loopback, with a password and the least helpful defaults."""

import contextlib
import getpass
import os
import subprocess
import tempfile
import time
from pathlib import Path

from tests.stores.server import PASSWORD

PROGRAM = os.environ.get("DSTREAM_TEST_MYSQLD", "mariadbd")
FOLDERS = ["/usr/sbin"]
_CARELESS = ["sql-mode=", "default-storage-engine=MyISAM", "character-set-server=latin1", "default-time-zone=+05:00"]


class MySql:
    def __init__(self, program, folder, port, settings):
        self.port, self.url = port, f"mysql://tester:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{port}"
        common = ["--no-defaults", f"--datadir={folder}/data", f"--user={getpass.getuser()}"]
        if Path(program).name == "mariadbd":
            install = ["mariadb-install-db", *common, "--skip-test-db", "--innodb-log-file-size=32M"]
            settings = ["innodb-log-file-size=32M", *settings]
        else:
            install, settings = [program, *common, "--initialize-insecure"], ["mysqlx=off", *settings]
        subprocess.run(install, check=True, capture_output=True)
        (folder / "init.sql").write_text(
            f"CREATE USER IF NOT EXISTS tester@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n"
            "GRANT ALL ON *.* TO tester@'127.0.0.1' WITH GRANT OPTION;\n"
        )
        own = ["bind-address=127.0.0.1", f"port={port}", f"socket={folder}/socket", f"init-file={folder}/init.sql"]
        self._command = [
            program,
            *common,
            *(f"--{each}" for each in [*own, "skip-name-resolve", *_CARELESS, *settings]),
        ]
        self.process = None

    def start(self):
        import pymysql

        self.process, deadline = subprocess.Popen(self._command, stderr=subprocess.DEVNULL), time.time() + 120
        while True:
            try:
                return connect(self.port).close()
            except pymysql.OperationalError:
                if self.process.poll() is not None or time.time() > deadline:
                    raise
                time.sleep(0.05)

    def stop(self):
        """At once, as in a crash."""
        if self.process is not None:
            self.process.kill()
            self.process.wait()


def connect(port, database=None, **options):
    import pymysql

    session = "SET sql_mode = 'ANSI_QUOTES', default_storage_engine = InnoDB, time_zone = '+00:00'"
    login = {"host": "127.0.0.1", "port": port, "user": "tester", "password": PASSWORD, "ssl_disabled": True}
    return pymysql.connect(**login, database=database, autocommit=True, init_command=session, **options)


@contextlib.contextmanager
def running(program, port, *settings):
    with tempfile.TemporaryDirectory(prefix="dstream-mysql-") as folder:
        server = MySql(program, Path(folder), port, settings)
        try:
            server.start()
            yield server
        finally:
            server.stop()
