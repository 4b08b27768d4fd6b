"""Apache Kafka itself, in KRaft mode, on loopback.

`.ci/run` resolves `pom.xml` into `.kafka-libs`. DSTREAM_KAFKA_LIBS names another folder that holds those jars.
"""

import contextlib
import os
import signal
import subprocess
import uuid
from pathlib import Path

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from tests.conftest import free_port, require_program
from tests.kafka.clusters import DEADLINE_S, Cluster, eventually

PLAIN_USER, PLAIN_PASSWORD = "plain", "-".join(["plain", "secret"])

LISTENERS = {
    "OPEN": "PLAINTEXT",
    "CONTROLLER": "PLAINTEXT",
    "PROXIED": "PLAINTEXT",
    "LOGIN": "SASL_PLAINTEXT",
    "TLS": "SASL_SSL",
}
"""Without a login, a client may do anything. PROXIED tells its clients to use the port PROXY, where a test listens."""

SMALL_JVM = ["-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]

SETTINGS = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "OPEN",
    "listener.security.protocol.map": ",".join(map(":".join, LISTENERS.items())),
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",
    "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
    "ssl.keystore.type": "PEM",
    "auto.create.topics.enable": "false",
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "num.network.threads": 1,
    "num.io.threads": 2,
    "log.index.size.max.bytes": 1 << 20,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.retention.ms": -1,
    # What takes minutes by default happens while a test waits.
    "log.cleaner.backoff.ms": 500,
    "log.initial.task.delay.ms": 0,
    "log.retention.check.interval.ms": 500,
    "offsets.retention.check.interval.ms": 1000,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
}
_MODULES = "org.apache.kafka.common.security"
_PLAIN = f'{_MODULES}.plain.PlainLoginModule required user_{PLAIN_USER}="{PLAIN_PASSWORD}";'
_SCRAM = f"{_MODULES}.scram.ScramLoginModule required;"
SETTINGS |= {
    f"listener.name.{listener}.{mechanism}.sasl.jaas.config": module
    for listener in ("login", "tls")
    for mechanism, module in [("plain", _PLAIN), ("scram-sha-256", _SCRAM), ("scram-sha-512", _SCRAM)]
}


def require_kafka():
    """The folder of Kafka's jars. Without it a test is skipped, except in CI, where it fails."""
    folder = Path(os.environ.get("DSTREAM_KAFKA_LIBS") or Path(__file__).parents[2] / ".kafka-libs")
    if not any(folder.glob("kafka_*.jar")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Apache Kafka is not in {folder}")
    return folder


class ApacheKafka(Cluster):
    """Nodes 0, 1 and so on, of which the first is also the controller. `settings` are added to the brokers' own."""

    def __init__(self, folder, brokers=1, settings=None, jvm=SMALL_JVM):
        self._java = [require_program("java"), *jvm, "-cp", f"{require_kafka()}/*"]
        self._folder, self._processes, self._nodes = Path(folder), {}, range(brokers)
        self.ports = [{name: free_port() for name in [*LISTENERS, "PROXY"]} for _ in self._nodes]
        self.certificate = self._make_certificate()
        super().__init__(self.address("OPEN"))
        cluster_id = f"A{uuid.uuid4().hex[:20]}A"
        for node in self._nodes:
            file = self._configure(node, settings or {})
            formatting = ["kafka.tools.StorageTool", "format", "--cluster-id", cluster_id, "--config", file]
            subprocess.run([*self._java, *formatting], check=True, capture_output=True)
        try:
            self.start(*self._nodes)
        except BaseException:
            self.close()
            raise

    def address(self, listener):
        return ",".join(f"127.0.0.1:{ports[listener]}" for ports in self.ports)

    def start(self, *nodes):
        """Returns once they serve clients."""
        for node in nodes:
            with open(self._folder / f"{node}.log", "ab") as log:
                command = [*self._java, "kafka.Kafka", self._folder / f"{node}.properties"]
                self._processes[node] = subprocess.Popen(command, stdout=log, stderr=log, cwd=self._folder)
        for node in nodes:
            admin = AdminClient({**self.settings, "bootstrap.servers": f"127.0.0.1:{self.ports[node]['OPEN']}"})
            eventually(lambda: self._serves(admin, node), 3 * DEADLINE_S)  # noqa: B023

    def stop(self, node, how=signal.SIGKILL):
        """With SIGTERM, it first hands its partitions to other brokers."""
        process = self._processes.pop(node)
        process.send_signal(how)
        process.wait()
        self._producer = None  # It may be backing off.

    def close(self):
        for node in list(self._processes):
            self.stop(node)

    def _serves(self, admin, node):
        assert self._processes[node].poll() is None, (self._folder / f"{node}.log").read_text()
        with contextlib.suppress(KafkaException):
            return node in admin.list_topics(timeout=1).brokers

    def _configure(self, node, given):
        ports, copies = self.ports[node], len(self._nodes)
        listening = {name: ports[name] for name in LISTENERS if node == 0 or name != "CONTROLLER"}
        advertised = {**listening, "PROXIED": ports["PROXY"]}
        settings = {
            **SETTINGS,
            **({"process.roles": "broker"} if node else {}),
            "node.id": node,
            "log.dirs": self._folder / f"data-{node}",
            "controller.quorum.voters": f"0@127.0.0.1:{self.ports[0]['CONTROLLER']}",
            "listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, port in listening.items()),
            "advertised.listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, port in advertised.items()),
            "ssl.keystore.location": self._folder / "keystore.pem",
            "default.replication.factor": copies,
            "offsets.topic.replication.factor": copies,
            "transaction.state.log.replication.factor": copies,
            "transaction.state.log.min.isr": 1,
            **given,
        }
        file = self._folder / f"{node}.properties"
        file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        return file

    def _make_certificate(self):
        key, certificate = self._folder / "key.pem", self._folder / "certificate.pem"
        subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
        request = ["req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", *subject]
        subprocess.run(
            [require_program("openssl"), *request, "-keyout", key, "-out", certificate], check=True, capture_output=True
        )
        (self._folder / "keystore.pem").write_text(key.read_text() + certificate.read_text())
        return certificate
