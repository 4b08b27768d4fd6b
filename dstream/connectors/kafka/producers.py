"""An idempotent producer, whose own retries neither repeat nor reorder. After any failure it is of no more use.

Messages go out in chunks, each acknowledged before the next is begun. A chunk's size follows the speed of the link, so
a slow broker shows steady progress, and a failure leaves only one chunk in doubt.
"""

import contextlib
import time
from collections.abc import Iterable, Mapping
from typing import Any

from dstream.connectors.kafka.access import Access, Trouble
from dstream.core import codes

ID_HEADER = "dstream-id"
CLIENT_LIMIT_BYTES = 1_000_000
PARTITIONER = {"partitioner": "murmur2_random"}  # Java's, so that other producers put a key in the same place.

Message = tuple[bytes | None, bytes | None, bytes]
"""A key, a value and an id."""

_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 64 << 10, 8 << 20
_POLL_S = 0.005
_PERMANENT = ("TOO_LARGE", "INVALID_RECORD", "INVALID_TIMESTAMP", "AUTHORIZATION_FAILED", "UNSUPPORTED")
_FENCED = ("_FENCED", "PRODUCER_FENCED", "INVALID_PRODUCER_EPOCH")


class Sender:
    """`chunk_bytes` is how much to give `send` next, so that it takes no longer than `chunk_s`."""

    def __init__(self, access: Access, topic: str, limit_bytes: int, settings: Mapping[str, Any] | None = None) -> None:
        self._access, self._topic, self._trouble, self._kafka = access, topic, Trouble(access), access.library()
        self.chunk_bytes, self.chunk_s = _LEAST_CHUNK_BYTES, access.timeout_s / 4
        self._failures = failures = list[Any]()
        usual = {
            **PARTITIONER,
            "batch.size": min(limit_bytes, CLIENT_LIMIT_BYTES),
            "delivery.report.only.error": True,
            "on_delivery": lambda error, message: failures.append(error),
        }
        self._producer = access.connect(self._kafka.Producer, self._trouble, {**usual, **(settings or {})})
        for _ in range(2):  # The second answer comes from a broker that can give it its id, which spares it a back-off.
            access.introduce(self._producer, topic)

    def send(self, messages: Iterable[Message], size: int) -> None:
        """Returns once every message is acknowledged."""
        began, produce, topic = time.monotonic(), self._producer.produce, self._topic
        try:
            for key, value, identity in messages:
                try:
                    produce(topic, value, key, headers=[(ID_HEADER, identity)])
                except BufferError:
                    self._flush()
                    produce(topic, value, key, headers=[(ID_HEADER, identity)])
            self._flush()
        except self._kafka.KafkaException as error:
            raise self._refusal(self._cause(error.args[0])) from None
        self._trouble.forget()
        if (took_s := time.monotonic() - began) > self.chunk_s:
            self.chunk_bytes = max(self.chunk_bytes // 2, _LEAST_CHUNK_BYTES)
        elif took_s < self.chunk_s / 2:
            self.chunk_bytes = min(max(self.chunk_bytes, 2 * size), _MOST_CHUNK_BYTES)

    def abandon(self) -> None:
        """Send nothing more."""
        with contextlib.suppress(self._kafka.KafkaException):
            self._producer.purge(blocking=False)
            self._producer.poll(0)

    def _flush(self) -> None:
        """The timeout runs from the last acknowledgement, so a slow broker is not taken for one that is down."""
        waiting, deadline = 0, 0.0
        while (left := self._producer.flush(_POLL_S)) and not self._failures:
            self._trouble.check()
            if left != waiting:
                waiting, deadline = left, time.monotonic() + self._access.timeout_s
            elif time.monotonic() > deadline:
                raise self._silence()
        if self._failures:
            raise self._kafka.KafkaException(self._failures[0])

    def _cause(self, error: Any) -> Any:
        """The error to report for messages that failed with `error`."""
        return error

    def _silence(self) -> Exception:
        return self._trouble.silence(f'take messages for topic "{self._topic}"')

    def _refusal(self, error: Any) -> Exception:
        if error.name() in ("_MSG_TIMED_OUT", "_TIMED_OUT"):
            return self._silence()
        said = self._access.say(error)
        if error.name() in _FENCED:
            return codes.PRODUCER_FENCED(
                f'{self._access} has fenced the producer for topic "{self._topic}", since another driver has connected '
                f"or a transaction has timed out: {said}"
            )
        cause = f'{self._access} refused a message for topic "{self._topic}": {said}'
        if any(word in error.name() for word in _PERMANENT):
            return codes.WRITE_FAILED(
                cause, "Have the topic take it. A job with a checkpoint sends it when started again."
            )
        return codes.SERVICE_UNAVAILABLE(cause)
