"""The settings of Kafka's Java clients, as Spark programs give them, in librdkafka's terms."""

import re
from collections.abc import Mapping
from typing import Any

from dstream.spark.errors import IllegalArgumentException, unsupported

_SERVERS = ("bootstrap.servers", "metadata.broker.list")
_RENAMED = {
    "max.request.size": "message.max.bytes",
    "receive.buffer.bytes": "socket.receive.buffer.bytes",
    "send.buffer.bytes": "socket.send.buffer.bytes",
    "fetch.max.wait.ms": "fetch.wait.max.ms",
}
_WITHOUT_EFFECT = re.compile(
    r"(key|value)\.(de)?serializer|max\.poll\..*|max\.block\.ms|buffer\.memory|(request|default\.api)\.timeout\.ms|acks"
    r"|retries|enable\.idempotence|client\.dns\.lookup|(enable\.auto\.commit|auto\.commit\..*)|zookeeper\..*"
    r"|isolation\.level|ssl\.(enabled\.)?protocols?|ssl\.(key|trust)store\.type"
)
"""They tune Java's client, or choose what is fixed here: all replicas confirm, and only committed messages are read."""

_LOGIN = re.compile(r"""\b(username|password)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s;]+))""")


def client_settings(given: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """The brokers, and the other settings. librdkafka refuses any that it does not know."""
    settings = {name.lower(): str(value) for name, value in given.items()}
    if not (servers := [settings.pop(name) for name in _SERVERS if name in settings]):
        raise IllegalArgumentException("Kafka's address is missing.", "Give it as the setting bootstrap.servers.")
    if (jaas := settings.pop("sasl.jaas.config", None)) is not None:
        settings |= _login(jaas)
    if settings.get("ssl.endpoint.identification.algorithm") == "":
        settings["ssl.endpoint.identification.algorithm"] = "none"
    if "ssl.truststore.location" in settings:
        if settings.get("ssl.truststore.type", "").upper() != "PEM":
            raise unsupported("a Java trust store", "Export it as PEM, and give that file as ssl.ca.location.")
        settings["ssl.ca.location"] = settings.pop("ssl.truststore.location")
    return servers[0], {_RENAMED.get(k, k): value for k, value in settings.items() if not _WITHOUT_EFFECT.fullmatch(k)}


def _login(jaas: str) -> dict[str, str]:
    found = {f"sasl.{name}": re.sub(r"\\(.)", r"\1", "".join(value)) for name, *value in _LOGIN.findall(jaas)}
    if len(found) != 2 or not re.search("(Plain|Scram)LoginModule", jaas):
        raise unsupported(
            "a sasl.jaas.config other than a PLAIN or SCRAM login", "Give librdkafka's own sasl.* settings."
        )
    return found
