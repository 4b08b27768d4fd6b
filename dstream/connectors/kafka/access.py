"""How to reach a cluster: its address and the user's options, of which none may undo a guarantee.

Options can hold passwords, so they are never shown or saved, and the library's messages are scrubbed.
"""

import contextlib
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from dstream.core import codes, secrets
from dstream.core.durations import Duration, format_us, to_us
from dstream.core.errors import Unavailable
from dstream.core.extras import need

TIMEOUT = "10s"

_SECRET = re.compile(r"passw|passphrase|secret|key\.pem|ssl_key|oauthbearer\.config|jaas")
_INSTEAD = {
    "bootstrap.servers": "Pass the address as servers.",
    "metadata.broker.list": "Pass the address as servers.",
    "default.topic.config": "Pass its settings directly in options.",
    "error_cb": "Errors stop the job, or are logged while it waits.",
}
_PROTOCOLS = {"plaintext", "ssl", "sasl_plaintext", "sasl_ssl"}
_SPELLINGS = {"1": "true", "0": "false", "-1": "all"}


class Access:
    """It is pickled for workers. `name` tells this connector's clients from others' in any process.

    `fixed` settings keep a guarantee, and `refused` ones map to what to do instead.
    """

    def __init__(
        self,
        feature: str,
        servers: str | Sequence[str],
        options: Mapping[str, Any] | None,
        timeout: Duration,
        fixed: Mapping[str, str],
        refused: Mapping[str, str],
    ) -> None:
        self.feature, self.name, self.timeout_s = feature, uuid.uuid4().hex, to_us(timeout, "timeout") / 1e6
        self.library()
        self.servers, self._fixed = _address(feature, servers), {**fixed, "allow.auto.create.topics": "false"}
        if not isinstance(options, Mapping | None):
            raise codes.INVALID_ARGUMENT(f"{feature} takes options as a dict of librdkafka's settings.")
        given = options or {}
        for name, value in given.items():
            _check_option(feature, name, value, self._fixed, {**_INSTEAD, **refused})
        self.credentials = {name: value for name, value in given.items() if _SECRET.search(name)}
        self.options = {name: value for name, value in given.items() if name not in self.credentials}
        secrets.declare(options={f"secret {name}": value for name, value in self.credentials.items()})

    def __repr__(self) -> str:
        return f"Kafka at {self.servers}"

    def library(self, module: str = "confluent_kafka") -> Any:
        """confluent-kafka, which only a job that uses Kafka imports."""
        return need(module, "kafka", self.feature)

    def connect(
        self,
        kind: Any,
        trouble: "Trouble",
        defaults: Mapping[str, Any] | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> Any:
        """A consumer, producer or admin client. It connects in the background, and tells `trouble` when polled."""
        quiet = {} if "debug" in self.options else {"log_level": 0}
        usual = {"client.id": "dstream", "reconnect.backoff.max.ms": 1000, **quiet, **(defaults or {})}
        own = {**self._fixed, **(overrides or {}), "bootstrap.servers": self.servers, "error_cb": trouble.hear}
        try:
            return kind({**usual, **self.options, **self.credentials, **own})
        except (self.library().KafkaException, TypeError, ValueError) as error:
            raise codes.INVALID_ARGUMENT(
                f"{self.feature} cannot use its options: {self.say(error)}",
                "They are librdkafka's settings, such as security.protocol, sasl.username and sasl.password.",
            ) from None

    def introduce(self, client: Any, topic: str) -> None:
        """Have a new client look a topic up now, and not at its next scan, a second later. Its use reports failures."""
        with contextlib.suppress(self.library().KafkaException):
            client.list_topics(topic, timeout=min(self.timeout_s, 1) / 2)

    def say(self, error: Any) -> str:
        """The text of a Kafka error or exception, without secrets."""
        error = error.args[0] if isinstance(error, Exception) and error.args else error
        text = error.str() if hasattr(error, "str") else str(error)
        for secret in self.credentials.values():  # A worker has not been told of them.
            text = text.replace(secret, "***") if isinstance(secret, str) and len(secret) > 3 else text
        return secrets.scrub(text)


class Trouble:
    """The last thing that went wrong with one client's connections, which is why a request then times out."""

    def __init__(self, access: Access) -> None:
        self._access, self._codes = access, access.library().KafkaError
        self._last: Any = None
        self._statistics: list[str] = []
        self._compared = True

    def hear(self, error: Any) -> None:
        """The client's error callback."""
        if error.code() != self._codes._ALL_BROKERS_DOWN and not self._denied():
            self._last = error

    def watching(self) -> dict[str, Any]:
        """The settings that `has_received` needs of a consumer. The user's own `stats_cb` is still called."""
        options, needed_ms = self._access.options, max(round(self._access.timeout_s * 250), 50)
        asked = str(options.get("statistics.interval.ms", ""))

        def hear(statistics: str) -> None:
            self._statistics, self._compared = [*self._statistics[-1:], statistics], False
            if "stats_cb" in options:
                options["stats_cb"](statistics)

        interval_ms = min(needed_ms, int(asked) or needed_ms) if asked.isdecimal() else needed_ms
        return {"statistics.interval.ms": interval_ms, "stats_cb": hear}

    def has_received(self) -> bool:
        """Whether new statistics show work that delivers nothing: aborted messages, or an answer that is arriving."""
        if self._compared or len(self._statistics) < 2:
            return False
        self._compared = True
        then, now = map(json.loads, self._statistics)
        return _fetch_offsets(now) != _fetch_offsets(then) or any(
            broker["rx"] == then["brokers"].get(name, {}).get("rx") and 0 <= broker["rxidle"] < now["ts"] - then["ts"]
            for name, broker in now["brokers"].items()
        )

    def forget(self) -> None:
        """After a request has succeeded."""
        self._last = None

    def check(self) -> None:
        """Raise if the login has been refused, which more waiting would not change."""
        if self._denied():
            raise codes.KAFKA_ACCESS_DENIED(
                f"{self._access} refused the login: {self._access.say(self._last)}",
                "Check sasl.mechanism, sasl.username and sasl.password in options.",
            )

    def silence(self, what: str) -> Unavailable:
        """The error for a request that has timed out."""
        cause = f": {self._access.say(self._last)}" if self._last else ""
        return codes.SERVICE_UNAVAILABLE(
            f"{self._access} did not {what} within {format_us(round(self._access.timeout_s * 1e6))}{cause}",
            "Check the address, that the brokers are up, and security.protocol in options. Or pass a longer timeout.",
        )

    def _denied(self) -> bool:
        return self._last is not None and self._last.code() == self._codes._AUTHENTICATION


def _fetch_offsets(statistics: Any) -> list[int]:
    return [place["next_offset"] for topic in statistics["topics"].values() for place in topic["partitions"].values()]


def topic_names(feature: str, topics: str | Sequence[str]) -> list[str]:
    """One name, names separated by commas, or a list of names, in order."""
    names = [name.strip() for name in topics.split(",")] if isinstance(topics, str) else topics
    if not isinstance(names, list | tuple | set) or not names:
        raise codes.INVALID_ARGUMENT(f"{feature} needs a topic's name, not {topics!r}.")
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name):
            raise codes.INVALID_ARGUMENT(
                f"{name!r} cannot name a topic.", "A name has letters, digits and . _ - and is no pattern."
            )
    return sorted(set(names))


def _address(feature: str, servers: str | Sequence[str]) -> str:
    listed = servers.split(",") if isinstance(servers, str) else servers if isinstance(servers, list | tuple) else []
    if not listed or not all(isinstance(one, str) and re.fullmatch(r"\s*[^\s@?]+\s*", one) for one in listed):
        raise codes.INVALID_ARGUMENT(
            f'{feature} needs servers such as "host1:9092,host2:9092".', "A login goes in options."
        )
    if schemes := {one.partition("://")[0].strip().lower() for one in listed if "://" in one} - _PROTOCOLS:
        raise codes.INVALID_ARGUMENT(
            f"{feature} knows no protocol {min(schemes)}://.", 'Give servers such as "host1:9092,host2:9092".'
        )
    return ",".join(sorted(one.strip() for one in listed))


def _check_option(feature: str, name: Any, value: Any, fixed: Mapping[str, str], refused: Mapping[str, str]) -> None:
    if not isinstance(name, str):
        raise codes.INVALID_ARGUMENT(f"the names in {feature}'s options are text, not {name!r}.")
    plain, said = name.removeprefix("topic."), str(value).lower()  # librdkafka takes a topic's settings either way.
    if plain in refused:
        raise codes.INVALID_ARGUMENT(f"{feature} does not take the option {name}.", refused[plain])
    if plain in fixed and fixed[plain] not in (said, _SPELLINGS.get(said)):
        raise codes.INVALID_ARGUMENT(
            f"{feature} keeps its guarantees only with {plain}={fixed[plain]}.", "Leave that option out."
        )
