"""The sink that publishes committed rows to a topic, at least once.

Whatever the topic could never take is found before the commit. A staged file is marked once every message of it has
been acknowledged: that spares a restart the repeat, and tells an older driver that wakes to send no more.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.connectors.kafka.access import Access, Trouble
from dstream.connectors.kafka.encoding import Encoder
from dstream.connectors.kafka.metadata import MetadataClient, at_start
from dstream.connectors.staged import CheckpointSink
from dstream.core import codes
from dstream.core.columns import PREFIX
from dstream.core.durations import Duration
from dstream.core.errors import OutputError
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.rejects import reject_rows

ID_HEADER = "dstream-id"

TRUSTED_S = 0.25
"""For so long after looking at the checkpoint, a driver takes it that no other has sent its messages."""

_KEY, _VALUE = f"{PREFIX}message_key", f"{PREFIX}message_value"
_FIXED = {"enable.idempotence": "true", "acks": "all", "request.required.acks": "all"}
_REFUSED = {
    "transactional.id": "It is at-least-once, and uses no transactions.",
    **dict.fromkeys(["message.timeout.ms", "delivery.timeout.ms"], "Pass timeout=... instead."),
    **dict.fromkeys(["on_delivery", "delivery.report.only.error"], "It checks each delivery itself."),
}
_PARTITIONER = {"partitioner": "murmur2_random"}  # Java's, so that other producers put a key in the same place.
_CLIENT_LIMIT_BYTES = 1_000_000
_OVERHEAD_BYTES = 200
"""More than the header and the framing of a message that is sent alone."""

_CHUNK_ROWS = 10_000
_POLL_S = 0.005
_PERMANENT = ("TOO_LARGE", "INVALID_RECORD", "INVALID_TIMESTAMP", "AUTHORIZATION_FAILED", "UNSUPPORTED")


class KafkaSink(CheckpointSink):
    """What it knows of the topic's limits is learned in `open`, and goes to workers with each batch."""

    def __init__(
        self,
        servers: str | Sequence[str],
        topic: str,
        encoder: Encoder,
        options: Mapping[str, Any] | None,
        timeout: Duration,
    ) -> None:
        fixed = {**_FIXED, **(_PARTITIONER if encoder.updates else {})}
        self._access = Access("toKafka", servers, options, timeout, fixed, _REFUSED)
        self._topic, self._encoder, self._compacted = topic, encoder, False
        self.default_name, self.origin = f"kafka-{topic}", f"kafka://{self._access.servers}/{topic}"
        limit = self._access.options.get("message.max.bytes", _CLIENT_LIMIT_BYTES)
        if not str(limit).isdecimal():
            raise codes.INVALID_ARGUMENT(f"message.max.bytes is a number of bytes, not {limit!r}.")
        self._limit_bytes = int(limit)
        self._sender: _Sender | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sender": None}

    def open(self, job: str, next_batch: int, resumed: bool) -> None:
        with at_start(OutputError), contextlib.closing(MetadataClient(self._access)) as client:
            settings = client.settings(self._topic)
        self._limit_bytes = min(self._limit_bytes, int(settings.get("max.message.bytes") or self._limit_bytes))
        self._compacted = "compact" in (settings.get("cleanup.policy") or "")
        if self._compacted and not self._encoder.has_keys:
            raise codes.INCOMPATIBLE_TARGET(
                f'topic "{self._topic}" is compacted, and takes no message without a key.', "Pass key=..."
            )
        self._sender = self._sender or _Sender(self._access, self._topic, self._limit_bytes)

    def close(self) -> None:
        if self._sender:
            self._sender.abandon()
            self._sender = None

    def screen(self, task: Task, index: int, data: Any) -> pa.Table:
        """Make each row's message, and reject those that the topic would refuse. After the commit it is too late."""
        rows = materialize(data)
        keys, values = self._encoder.keys(rows), self._encoder.values(rows)
        sizes = pc.add(*(pc.fill_null(pc.binary_length(part), 0) for part in (keys, values)))
        rows = rows.append_column(_KEY, keys).append_column(_VALUE, values)
        most = self._limit_bytes - _OVERHEAD_BYTES
        if pc.any(large := pc.greater(sizes, most)).as_py():
            why = f'a message for topic "{self._topic}" can have {most:,} bytes of key and value'
            if self._encoder.updates:  # Without this row, the topic would go on showing the key's older one.
                raise codes.WRITE_FAILED(
                    f"{why}, and key {keys.filter(large)[0].as_py()[:80]!r} needs {sizes.filter(large)[0].as_py():,}.",
                    "Make the row smaller, or raise the topic's max.message.bytes and the option message.max.bytes.",
                )
            reject_rows(task, "malformed", self.default_name, why, rows.filter(large))
            rows = rows.filter(pc.invert(large))
        if self._compacted and rows[_KEY].null_count:
            reject_rows(
                task, "malformed", self.default_name, "a compacted topic needs a key", rows.filter(rows[_KEY].is_null())
            )
            rows = rows.filter(rows[_KEY].is_valid())
        return rows

    def stage(self, rows: pa.Table, task: Task) -> Json:
        return super().stage(pa.table({"key": rows[_KEY], "value": rows[_VALUE]}), task)

    def publish(self, job: str, batch: int, receipts: list[Json]) -> None:
        for receipt in sorted(receipts):
            if not self._checkpoint.exists(_mark(receipt)):
                self._sender = sender = self._sender or _Sender(self._access, self._topic, self._limit_bytes)
                try:
                    self._send(sender, receipt)
                except BaseException:
                    self.close()  # What it still holds must not arrive after a later batch.
                    raise

    def _send(self, sender: "_Sender", receipt: Json) -> None:
        [messages], checked_at = self.staged([receipt]), -TRUSTED_S
        for key, value, identity in _identified(messages, PurePosixPath(receipt[1]).stem):
            while True:
                if time.monotonic() - checked_at >= TRUSTED_S:
                    if self._is_sent(receipt):
                        self.close()
                        return
                    checked_at = time.monotonic()
                if sender.offer(key, value, identity):
                    break
        sender.finish()
        self._checkpoint.write(_mark(receipt), b"", durable=False)  # Losing it only causes a repeat.

    def _is_sent(self, receipt: Json) -> bool:
        """A mark is cleaned away after its file, so one or the other shows that another driver has gone on."""
        if self._checkpoint.exists(_mark(receipt)):
            return True
        if not self._checkpoint.exists(receipt[1]):
            next(self.staged([receipt]))  # It raises what a missing file means.
        return False


class _Sender:
    """An idempotent producer, whose own retries neither repeat nor reorder. After any failure it is of no more use."""

    def __init__(self, access: Access, topic: str, limit_bytes: int) -> None:
        self._access, self._topic, self._trouble, self._kafka = access, topic, Trouble(access), access.library()
        self._failures: list[Any] = []
        failures = self._failures
        settings = {
            **_PARTITIONER,
            "batch.size": min(limit_bytes, _CLIENT_LIMIT_BYTES),
            "message.timeout.ms": max(round(access.timeout_s * 1000), 10),
            # The timeout includes a message's wait in the queue, so a long queue could outlast it on a slow link.
            "queue.buffering.max.kbytes": max(4096, limit_bytes // 512),
            "delivery.report.only.error": True,
            "on_delivery": lambda error, message: failures.append(error),
        }
        self._producer = access.connect(self._kafka.Producer, self._trouble, settings)
        for _ in range(2):  # The second answer comes from a broker that can give it its id, which spares it a back-off.
            access.introduce(self._producer, topic)

    def offer(self, key: bytes | None, value: bytes | None, identity: bytes) -> bool:
        """Queue a message, or else wait a moment for room."""
        try:
            self._producer.produce(self._topic, value, key, headers=[(ID_HEADER, identity)])
        except BufferError:
            self._serve(self._producer.poll)
            return False
        except self._kafka.KafkaException as error:
            raise self._refusal(error.args[0]) from None
        return True

    def finish(self) -> None:
        """Wait until every message is acknowledged. Each fails by itself when its time is up."""
        while self._serve(self._producer.flush):
            pass
        self._trouble.forget()

    def abandon(self) -> None:
        """Send nothing more."""
        with contextlib.suppress(self._kafka.KafkaException):
            self._producer.purge(blocking=False)
            self._producer.poll(0)

    def _serve(self, wait: Any) -> int:
        try:
            left = wait(_POLL_S)
        except self._kafka.KafkaException as error:  # A fatal one.
            raise self._refusal(error.args[0]) from None
        if self._failures:
            raise self._refusal(self._failures[0])
        self._trouble.check()
        return left

    def _refusal(self, error: Any) -> Exception:
        if error.name() == "_MSG_TIMED_OUT":
            return self._trouble.silence(f'take messages for topic "{self._topic}"')
        cause = f'{self._access} refused a message for topic "{self._topic}": {self._access.say(error)}'
        if any(word in error.name() for word in _PERMANENT):
            return codes.WRITE_FAILED(
                cause, "Have the topic take it. A job with a checkpoint sends it when started again."
            )
        return codes.SERVICE_UNAVAILABLE(cause)


def _mark(receipt: Json) -> str:
    return f"{receipt[1]}.sent"


def _identified(messages: pa.Table, stem: str) -> Iterator[tuple[Any, ...]]:
    """The commit names the file, so a row's id is the same whichever driver sends it, and however often."""
    for start in range(0, messages.num_rows, _CHUNK_ROWS):
        chunk = messages.slice(start, _CHUNK_ROWS)
        ids = map(f"{stem}-%d".encode().__mod__, range(start, start + chunk.num_rows))
        yield from zip(chunk["key"].to_pylist(), chunk["value"].to_pylist(), ids, strict=True)
