"""A producer whose messages and marker, which says how far it has sent, are committed together or not at all.

The marker is an offset of the topic's partition 0, in a consumer group that is named like the `transactional.id`.
Connecting fences every earlier producer with that id and ends its open transaction. So the marker that is then read
stays true for as long as this producer can commit anything.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from dstream.connectors.kafka.access import Access
from dstream.connectors.kafka.producers import Message, Sender

UNKNOWN = -1
"""As a marker's `file`: no later batch has been sent, and how much of this one was is not known."""

_TIMEOUT_MS = 60_000
_SETTINGS = {
    "transaction.timeout.ms": _TIMEOUT_MS,
    # A transaction that follows another at once is refused until that has been written, which is soon.
    "retry.backoff.ms": 20,
    # Bootstrapping again makes the library wait for a coordinator that it has dropped. A new producer does as well.
    "metadata.recovery.strategy": "none",
}
_ABORT_S, _FIRST_WAIT_S, _RETRY_S = 1.0, 2.0, 0.1
_PASSING = (
    *("NOT_COORDINATOR", "COORDINATOR_NOT_AVAILABLE", "COORDINATOR_LOAD_IN_PROGRESS", "UNSTABLE_OFFSET_COMMIT"),
    *("_TIMED_OUT", "_TIMED_OUT_QUEUE", "_WAIT_COORD", "_TRANSPORT"),
)


class Marker(NamedTuple):
    """Everything before that row of that staged file of that batch has been sent."""

    batch: int
    file: int
    row: int = 0


class TransactionalSender(Sender):
    """`marker` is the last one that was committed, or `None` if Kafka has none."""

    def __init__(self, access: Access, topic: str, limit_bytes: int, transactional_id: str) -> None:
        super().__init__(access, topic, limit_bytes, {**_SETTINGS, "transactional.id": transactional_id})
        self._part_s = float(access.options.get("transaction.timeout.ms", _TIMEOUT_MS)) / 1000 / 4
        self.chunk_s = min(self.chunk_s, self._part_s / 2)
        self._began: float | None = None
        self._call(self._producer.init_transactions)
        reading = {"group.id": transactional_id, "isolation.level": "read_committed", "enable.auto.commit": False}
        with contextlib.closing(access.connect(self._kafka.Consumer, self._trouble, reading)) as consumer:
            found = self._committed(consumer)
            self._group = consumer.consumer_group_metadata()
        self.marker = Marker(found.offset - 1, *map(int, found.metadata.split())) if found.metadata else None

    @property
    def is_due(self) -> bool:
        """Whether the open transaction must be committed before any more is sent, lest it time out."""
        return self._began is not None and time.monotonic() - self._began >= self._part_s

    def send(self, messages: Iterable[Message], size: int) -> None:
        self._begin()
        super().send(messages, size)

    def prepare(self, marker: Marker) -> None:
        """Add a marker to the transaction."""
        self._begin()
        place = self._kafka.TopicPartition(self._topic, 0, marker.batch + 1, f"{marker.file} {marker.row}")
        self._call(self._producer.send_offsets_to_transaction, [place], self._group)

    def commit(self, marker: Marker) -> None:
        """Show readers what has been sent, which reaches to `marker`."""
        self.prepare(marker)
        self._began = None
        self._call(self._producer.commit_transaction)
        self.marker = marker

    def abandon(self) -> None:
        """An open transaction holds up the topic's readers until it ends, so an abort is worth a try."""
        super().abandon()
        if self._began is not None:
            with contextlib.suppress(self._kafka.KafkaException, TimeoutError):
                _within(_ABORT_S, self._producer.abort_transaction)

    def _committed(self, consumer: Any) -> Any:
        """An admin client could ask too, but the library then crashes while the group is getting a coordinator."""
        deadline, wait_s = time.monotonic() + self._access.timeout_s, _FIRST_WAIT_S
        while (left_s := deadline - time.monotonic()) > 0:
            try:
                [found] = consumer.committed([self._kafka.TopicPartition(self._topic, 0)], min(wait_s, left_s))
                if (error := found.error) is None:
                    return found
            except self._kafka.KafkaException as failure:
                error = failure.args[0]
            if event := consumer.poll(_RETRY_S):  # It hears only here of a group that it may not use.
                error = event.error()
            if error.name() not in _PASSING:
                raise self._refusal(error)
            wait_s = min(2 * wait_s, left_s)
        raise self._silence()

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return _within(self._access.timeout_s, method, *arguments)
        except TimeoutError:
            raise self._silence() from None
        except self._kafka.KafkaException as error:
            with contextlib.suppress(self._kafka.KafkaException):
                self._producer.poll(0)
            self._trouble.check()
            raise self._refusal(error.args[0]) from None

    def _begin(self) -> None:
        if self._began is None:
            try:
                self._producer.begin_transaction()
            except self._kafka.KafkaException as error:
                raise self._refusal(error.args[0]) from None
            self._began = time.monotonic()

    def _cause(self, error: Any) -> Any:
        """Messages of a transaction that has failed are merely purged. Any further call is refused with the reason."""
        try:
            self._producer.begin_transaction()
        except self._kafka.KafkaException as refused:
            return error if refused.args[0].name() == "_STATE" else refused.args[0]
        return error


def _within(timeout_s: float, method: Callable[..., Any], *arguments: Any) -> Any:
    """Call a method whose last argument is a timeout. The library may ignore it once a coordinator has gone."""
    answer = Future[Any]()

    def call() -> None:
        try:
            answer.set_result(method(*arguments, timeout_s))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=call, name="dstream-kafka-transaction", daemon=True).start()
    return answer.result(2 * timeout_s)
