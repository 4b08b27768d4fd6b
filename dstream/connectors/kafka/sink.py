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
from dstream.connectors.files.sink.formats import Json as JsonLines
from dstream.connectors.kafka.access import Access, Trouble
from dstream.connectors.kafka.metadata import MetadataClient, at_start
from dstream.connectors.staged import CheckpointSink
from dstream.core import codes
from dstream.core.columns import PREFIX
from dstream.core.durations import Duration
from dstream.core.errors import OutputError
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.database import query, quote, quote_all
from dstream.expr.schemas import find_column, format_schema
from dstream.graph.contracts import IS_DELETED
from dstream.graph.rejects import reject_rows

NULL_KEY = b"\0"
"""Stands for a null in an updating stream, since a message without a key replaces no other."""

_VALUE_TYPES = {"text": pa.string(), "bytes": pa.binary()}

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


class Encoder:
    """Rows as the keys and values of messages. Equal keys give equal bytes, in every batch and release.

    `own_key` is that of a stream that updates, and `None` for one that appends.
    """

    def __init__(
        self, schema: pa.Schema, format: str, key: str | Sequence[str] | None, own_key: tuple[str, ...] | None
    ) -> None:
        self.updates, self._schema, self.key = own_key is not None, schema, _key_columns(schema, key, own_key)
        self._value: str | None = None
        if format == "json":
            return
        if not isinstance(format, str) or format not in _VALUE_TYPES:
            raise codes.INVALID_ARGUMENT(f"toKafka has no format {format!r}.", "It writes json, text and bytes.")
        others = [field for field in schema if field.name not in (self.key or ())] or list(schema)
        if [field.type for field in others] != [_VALUE_TYPES[format]]:
            raise codes.INVALID_SCHEMA(
                f"toKafka with format={format!r} needs one {'varchar' if format == 'text' else 'blob'} column "
                f"besides the key, not ({format_schema(pa.schema(others))}).",
                'Make one with select(), or write them all with format="json".',
            )
        self._value = others[0].name

    def keys(self, rows: pa.Table) -> pa.ChunkedArray:
        """One column as its text or bytes, and any other number of them as a JSON array."""
        if not self.key:
            key = pa.scalar(None if self.key is None else b"[]", pa.large_binary())
            return pa.chunked_array([pa.repeat(key, rows.num_rows)])
        keys = rows[self.key[0]]
        if len(self.key) > 1 or keys.type not in _VALUE_TYPES.values():
            sql = quote(self.key[0]) if len(self.key) == 1 else f"json_array({quote_all(self.key)})"
            keys = query(f"SELECT {sql}::varchar FROM t", t=rows.select(self.key))[0]
        keys = keys.cast(pa.large_binary())
        return pc.fill_null(keys, NULL_KEY) if self.updates else keys

    def values(self, rows: pa.Table) -> pa.ChunkedArray:
        """Null, a tombstone, for a row that is deleted."""
        shown = rows.select(self._schema.names)
        values = shown[self._value] if self._value else JsonLines(self._schema).render(shown)[0]
        values = values.cast(pa.large_binary())
        return pc.if_else(rows[IS_DELETED], pa.scalar(None, values.type), values) if self.updates else values


def _key_columns(schema: pa.Schema, key: object, own_key: tuple[str, ...] | None) -> list[str] | None:
    if key is None:
        return None if own_key is None else list(own_key)
    listed = [key] if isinstance(key, str) else key
    if not (isinstance(listed, list | tuple) and listed and all(isinstance(name, str) for name in listed)):
        raise codes.INVALID_ARGUMENT(f"toKafka's key is a column's name or a list of names, not {key!r}.")
    names = [find_column(schema, name, "toKafka") for name in listed]
    if own_key is not None and sorted(names) != sorted(own_key):
        raise codes.MISSING_UPSERT_KEY(
            f"this stream's upsert key is ({', '.join(own_key)}), so that must be the key of its messages.",
            "Leave out key=, or call changes() first.",
        )
    return names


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
        if self._compacted and self._encoder.key is None:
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
            keyless = rows.filter(rows[_KEY].is_null())
            reject_rows(task, "malformed", self.default_name, "a compacted topic needs a key", keyless)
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
        self._failures = failures = list[Any]()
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
