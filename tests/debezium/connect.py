"""Debezium's PostgreSQL connector, on a Kafka Connect worker that listens on loopback."""

import os
import subprocess

import pytest

from tests.conftest import free_port, require_program
from tests.kafka.brokers import SMALL_JVM, require_kafka
from tests.stores.server import PASSWORD

JSON = "org.apache.kafka.connect.json.JsonConverter"
WITHOUT_SCHEMAS = {
    **{f"{part}.converter": JSON for part in ("key", "value")},
    **{f"{part}.converter.schemas.enable": "false" for part in ("key", "value")},
}


class Connect:
    """`connectors` maps each one's topic prefix to its settings. A kill loses the offsets of the last `flush_ms`."""

    def __init__(self, folder, kafka, postgres, connectors, flush_ms=60_000):
        libraries = require_kafka() / "connect"
        if not any(libraries.glob("debezium-connector-postgres-*.jar")):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Debezium is not in {libraries}")
        self.offsets, self._log, self._process = folder / "connect.offsets", folder / "connect.log", None
        worker = {
            "bootstrap.servers": kafka.servers,
            "listeners": f"http://127.0.0.1:{free_port()}",
            "plugin.discovery": "service_load",
            "key.converter": JSON,
            "value.converter": JSON,
            "offset.storage.file.filename": self.offsets,
            "offset.flush.interval.ms": flush_ms,
        }
        common = {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "plugin.name": "pgoutput",
            "database.hostname": "127.0.0.1",
            "database.port": postgres.port,
            "database.user": "tester",
            "database.password": PASSWORD,
            "database.dbname": "postgres",
            "poll.interval.ms": 20,
            "topic.creation.default.partitions": 3,
            "topic.creation.default.replication.factor": 1,
        }
        files = {"worker": worker}
        for prefix, settings in connectors.items():
            names = dict.fromkeys(["name", "topic.prefix", "slot.name", "publication.name"], prefix)
            files[prefix] = {**common, **names, "publication.autocreate.mode": "filtered", **settings}
        self._command = [require_program("java"), *SMALL_JVM, "-cp", f"{libraries}/*"]
        self._command.append("org.apache.kafka.connect.cli.ConnectStandalone")
        for name, settings in files.items():
            self._command.append(file := folder / f"{name}.properties")
            file.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def check(self):
        assert self._process.poll() is None, self._log.read_text()
