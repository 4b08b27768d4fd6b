"""The sink that publishes committed rows to a topic, exactly once or at least once.

Whatever the topic could never take is found before the commit. A staged file is marked once it and those before it
have been sent, which spares a restart the repeat. Exactly once, Kafka's marker settles what those marks leave in doubt.
Kafka lets a marker expire, so each driver writes it before committing a batch. If it is missing when it is needed, it
has therefore been lost, and the job stops.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.connectors.files.sink.formats import Json as JsonLines
from dstream.connectors.kafka.access import Access
from dstream.connectors.kafka.decoders import NULL_KEY
from dstream.connectors.kafka.metadata import MetadataClient, at_start
from dstream.connectors.kafka.producers import CLIENT_LIMIT_BYTES, PARTITIONER, Message, Sender
from dstream.connectors.kafka.transactions import UNKNOWN, Marker, TransactionalSender
from dstream.connectors.staged import CheckpointSink
from dstream.core import codes
from dstream.core.columns import PREFIX
from dstream.core.durations import Duration
from dstream.core.errors import OutputError, Unavailable
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.database import query, quote, quote_all
from dstream.expr.schemas import find_column, format_schema
from dstream.graph.contracts import IS_DELETED
from dstream.graph.rejects import reject_rows

_VALUE_TYPES = {"text": pa.string(), "bytes": pa.binary()}

EXACTLY_ONCE, AT_LEAST_ONCE = "exactly-once", "at-least-once"
ID_PREFIX = "dstream-"

TRUSTED_S = 0.25
"""For so long after looking at the checkpoint, a driver takes it that no newer one has taken over."""

_KEY, _VALUE = f"{PREFIX}message_key", f"{PREFIX}message_value"
_FIXED = {"enable.idempotence": "true", "acks": "all", "request.required.acks": "all"}
_REFUSED = {
    "transactional.id": "It makes its own, from the ids of the job and the sink.",
    **dict.fromkeys(["message.timeout.ms", "delivery.timeout.ms"], "Pass timeout=... instead."),
    **dict.fromkeys(["on_delivery", "delivery.report.only.error"], "It checks each delivery itself."),
}
_OVERHEAD_BYTES = 200
"""More than the header and the framing of a message that is sent alone."""

_USUAL_OVERHEAD_BYTES = 90
_GUARANTEE = b"guarantee"
_DRIVERS_OWN = ("_job", "_sender", "_reached", "_check_epoch")

_Chunk = tuple[Iterator[Message], int, Marker]
"""Messages, their size in bytes, and how far they reach."""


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
            raise codes.INVALID_ARGUMENT(f"toKafka has no format {format!r}.", "It writes json, avro, text and bytes.")
        others = [field for field in schema if field.name not in (self.key or ())] or list(schema)
        if [field.type for field in others] != [_VALUE_TYPES[format]]:
            raise codes.INVALID_SCHEMA(
                f"toKafka with format={format!r} needs one {'varchar' if format == 'text' else 'blob'} column "
                f"besides the key, not ({format_schema(pa.schema(others))}).",
                'Make one with select(), or write them all with format="json".',
            )
        self._value = others[0].name

    def open(self, topic: str) -> None:
        """On the driver, as the job starts."""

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
    """What it knows of the topic's limits is learned in `open`, and goes to workers with each batch.

    `_reached` has how far this driver knows that each job's output was sent, whatever becomes of its producer.
    """

    _guarantee = EXACTLY_ONCE
    _sender: Sender | None = None
    _job: str
    _reached: dict[str, Marker]
    _check_epoch: Callable[[], None]

    def __init__(
        self,
        servers: str | Sequence[str],
        topic: str,
        encoder: Encoder,
        options: Mapping[str, Any] | None,
        timeout: Duration,
        guarantee: str,
    ) -> None:
        if guarantee not in (EXACTLY_ONCE, AT_LEAST_ONCE):
            raise codes.INVALID_ARGUMENT(f'guarantee is "{EXACTLY_ONCE}" or "{AT_LEAST_ONCE}", not {guarantee!r}.')
        fixed = {**_FIXED, **(PARTITIONER if encoder.updates else {})}
        self._access = Access("toKafka", servers, options, timeout, fixed, _REFUSED)
        self._topic, self._encoder, self._compacted, self._guarantee = topic, encoder, False, guarantee
        self.default_name, self.origin = f"kafka-{topic}", f"kafka://{self._access.servers}/{topic}"
        for option in ("message.max.bytes", "transaction.timeout.ms"):
            if not str(value := self._access.options.get(option, 0)).isdecimal():
                raise codes.INVALID_ARGUMENT(f"{option} is a whole number, not {value!r}.")
        self._limit_bytes = int(self._access.options.get("message.max.bytes", CLIENT_LIMIT_BYTES))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _DRIVERS_OWN}

    def fence_with(self, check_epoch: Callable[[], None]) -> None:
        self._check_epoch = check_epoch

    def check(self, job: str, resumed: bool) -> None:
        """It tries a transaction under another id, since the job's own would fence a driver that is running."""
        self._learn_limits()
        if self._guarantee == EXACTLY_ONCE:
            with self._needing_transactions():
                self._connect(f"{job}-check").prepare(Marker(0, UNKNOWN))
            self.close()

    def open(self, job: str, next_batch: int, resumed: bool) -> None:
        self._learn_limits()
        with at_start(OutputError):
            self._encoder.open(self._topic)
        self._job, self._reached = job, {}
        if self._guarantee == EXACTLY_ONCE:
            with self._needing_transactions():
                sender = self._connect(job)
            self._require_newest(sender, job, next_batch - 1)
            self._reached[job] = sender.marker or Marker(next_batch - 1, UNKNOWN)
            with self._needing_transactions():
                sender.commit(self._reached[job])

    def close(self) -> None:
        if self._sender:
            self._sender.abandon()
            self._sender = None

    def screen(self, task: Task, index: int, data: Any) -> pa.Table:
        """Make each row's message, and reject those that the topic would refuse. After the commit it is too late."""
        rows = materialize(data)
        keys, values = self._encoder.keys(rows), self._encoder.values(rows)
        sizes = _sizes(keys, values)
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
        messages = {"key": rows[_KEY], "value": rows[_VALUE]}
        return super().stage(pa.table(messages, metadata={_GUARANTEE: self._guarantee}), task)

    def publish(self, job: str, batch: int, receipts: list[Json]) -> None:
        receipts = sorted(receipts)
        marked = (file for file in range(len(receipts), 0, -1) if self._checkpoint.exists(_mark(receipts[file - 1])))
        if (start := Marker(batch, next(marked, 0))).file == len(receipts):
            return
        send = self._send_exactly_once if self._guarantee == EXACTLY_ONCE else self._send_at_least_once
        with contextlib.ExitStack() as closing:
            closing.callback(self.close)  # After a failure, what it still holds must not arrive after a later batch.
            if job != self._job:  # A savepoint's batch is sent in the name of the job that committed it.
                self.close()
            send(job, start, receipts)
            if job == self._job:
                closing.pop_all()

    def _send_at_least_once(self, job: str, start: Marker, receipts: list[Json]) -> None:
        self._sender = sender = self._sender or Sender(self._access, self._topic, self._limit_bytes)
        for messages, size, reached in self._chunks(sender, max(start, self._reached.get(job, start)), receipts):
            sender.send(self._while_newest(messages), size)
            self._reached[job] = reached
            if not reached.row:
                self._mark_sent(receipts[reached.file - 1])

    def _send_exactly_once(self, job: str, start: Marker, receipts: list[Json]) -> None:
        if not isinstance(sender := self._sender, TransactionalSender):
            self._require_newest(sender := self._connect(job), job, start.batch)
        self._reached[job] = marker = sender.marker or self._reached.get(job, Marker(start.batch, UNKNOWN))
        if marker == Marker(start.batch, UNKNOWN):
            self._require_no_marker(start.batch, receipts[start.file])
        owed = receipts if marker.batch <= start.batch else []
        for messages, size, reached in self._chunks(sender, max(start, marker), owed):
            sender.send(messages, size)
            if reached.file == len(receipts) or sender.is_due:
                del self._reached[job]  # If the commit fails, only Kafka knows whether it has happened.
                sender.commit(reached)
                self._reached[job] = reached
        self._mark_sent(receipts[-1])

    def _chunks(self, sender: Sender, start: Marker, receipts: list[Json]) -> Iterator[_Chunk]:
        """The commit names the file, so a row's id is the same whichever driver sends it, and however often."""
        row = start.row
        for file in range(start.file, len(receipts)):
            [rows], identity = self.staged([receipts[file]]), f"{PurePosixPath(receipts[file][1]).stem}-%d".encode()
            before = np.append(0, np.cumsum(_sizes(rows["key"], rows["value"]).to_numpy() + _USUAL_OVERHEAD_BYTES))
            while row < len(rows):
                end = max(row + 1, int(np.searchsorted(before, before[row] + sender.chunk_bytes, "right")) - 1)
                chunk, ids = rows[row:end], map(identity.__mod__, range(row, end))
                messages = zip(chunk["key"].to_pylist(), chunk["value"].to_pylist(), ids, strict=True)
                reached = Marker(start.batch, file, end) if end < len(rows) else Marker(start.batch, file + 1)
                yield messages, int(before[end] - before[row]), reached
                row = end
            row = 0

    def _while_newest(self, messages: Iterator[Message]) -> Iterator[Message]:
        """Without transactions, no broker stops an older driver that wakes."""
        checked_at = -math.inf
        for message in messages:
            if time.monotonic() - checked_at >= TRUSTED_S:
                self._check_epoch()
                checked_at = time.monotonic()
            yield message

    def _mark_sent(self, receipt: Json) -> None:
        self._checkpoint.write(_mark(receipt), b"", durable=False)  # Losing it loses no row.

    def _learn_limits(self) -> None:
        with at_start(OutputError), contextlib.closing(MetadataClient(self._access)) as client:
            settings = client.settings(self._topic)
        self._limit_bytes = min(self._limit_bytes, int(settings.get("max.message.bytes") or self._limit_bytes))
        self._compacted = "compact" in (settings.get("cleanup.policy") or "")
        if self._compacted and self._encoder.key is None:
            raise codes.INCOMPATIBLE_TARGET(
                f'topic "{self._topic}" is compacted, and takes no message without a key.', "Pass key=..."
            )

    def _connect(self, job: str) -> TransactionalSender:
        self.close()
        self._sender = TransactionalSender(
            self._access, self._topic, self._limit_bytes, f"{ID_PREFIX}{job}-{self.name}"
        )
        return self._sender

    def _require_newest(self, sender: TransactionalSender, job: str, newest_batch: int) -> None:
        """This may be the older driver. The newer one, which it has just fenced, then connects again."""
        self._check_epoch()
        if job == self._job and sender.marker and sender.marker.batch > newest_batch:
            raise codes.STALE_CHECKPOINT(
                f"{self.origin} has this job's output up to batch {sender.marker.batch}, but the checkpoint would go "
                f"on from batch {newest_batch + 1}. It seems to be an old copy.",
                "Use the newest checkpoint. To send those batches again, start from a savepoint of this one.",
            )

    def _require_no_marker(self, batch: int, receipt: Json) -> None:
        """Only a batch that was to be sent at least once can do without."""
        [rows] = self.staged([receipt])
        if (rows.schema.metadata or {}).get(_GUARANTEE) == EXACTLY_ONCE.encode():
            raise codes.OUTPUT_IN_DOUBT(
                f'{self._access} no longer says whether topic "{self._topic}" has batch {batch}. The consumer group '
                "that recorded it has expired or been deleted, or the topic has been recreated.",
                f'To send the batch, though it may be a repeat, run once with guarantee="{AT_LEAST_ONCE}". '
                f"To give it up: {self.reset_flag}",
            )

    @contextlib.contextmanager
    def _needing_transactions(self) -> Iterator[None]:
        """As the job starts. The brokers have just answered, so a failure is no outage."""
        try:
            yield
        except (Unavailable, OutputError) as error:
            self.close()
            if error.code == codes.PRODUCER_FENCED.name:
                raise
            raise codes.TRANSACTIONS_UNAVAILABLE(
                f"toKafka is exactly once by default, and could not run a transaction. {str(error).splitlines()[0]}",
                f'Allow the login to write transactional ids and read groups that start with "{ID_PREFIX}", and to '
                "read the topic. With under three brokers, lower transaction.state.log.replication.factor and "
                f'transaction.state.log.min.isr. Or pass guarantee="{AT_LEAST_ONCE}".',
            ) from None


def _sizes(keys: pa.ChunkedArray, values: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.add(*(pc.fill_null(pc.binary_length(part), 0) for part in (keys, values)))


def _mark(receipt: Json) -> str:
    return f"{receipt[1]}.sent"
