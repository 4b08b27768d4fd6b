"""What the driver asks a cluster: which partitions a topic has, which offsets they hold, and what it will take.

Every question is answered, or fails as `Unavailable`, within the connector's timeout.
"""

import concurrent.futures
import contextlib
import difflib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dstream.connectors.kafka.access import Access, Trouble
from dstream.core import codes
from dstream.core.errors import DStreamError, Unavailable

_NO_ID = "AAAAAAAAAAAAAAAAAAAAAA"
_POLL_S = 0.1
_PASSING = ("NOT_LEADER_FOR_PARTITION", "LEADER_NOT_AVAILABLE", "OFFSET_NOT_AVAILABLE", "UNKNOWN_TOPIC_OR_PART")
"""What brokers say of a topic that exists, while a partition of it is getting a leader."""


class Extent(NamedTuple):
    """A topic now. `highs` are last stable offsets, below which no transaction is open.

    Old brokers give no `id`, and no leader `epochs`.
    """

    cluster: str | None
    id: str | None
    lows: list[int]
    highs: list[int]
    epochs: Sequence[int | None] = ()


class MetadataClient:
    """It keeps one connection, and makes a new one after any failure."""

    def __init__(self, access: Access) -> None:
        self._access, self._trouble, self._deadline = access, Trouble(access), 0.0
        self._admin: Any = None
        self._wait_s = _POLL_S

    def close(self) -> None:
        self._admin = None

    def extents(self, topics: Sequence[str]) -> dict[str, Extent]:
        with self._asking() as (kafka, admin):
            found = {topic: self._metadata(topic) for topic in topics}
            counts = {topic: len(metadata.topics[topic].partitions) for topic, metadata in found.items()}
            places = [kafka.TopicPartition(topic, n) for topic, count in counts.items() for n in range(count)]
            level, offsets = kafka.IsolationLevel.READ_COMMITTED, []
            for end in (admin.OffsetSpec.earliest(), admin.OffsetSpec.latest()):
                answers = self._ask(self._admin.list_offsets, dict.fromkeys(places, end), isolation_level=level)
                offsets.append({(place.topic, place.partition): info.offset for place, info in answers.items()})
            offsets.append({(place.topic, place.partition): info.leader_epoch for place, info in answers.items()})
            metadata, ids = found[topics[0]], {}
            if metadata.controller_id in metadata.brokers:  # The library asks no other broker for ids.
                described = self._ask(self._admin.describe_topics, kafka.TopicCollection(list(topics)))
                ids = {topic: str(one.topic_id) for topic, one in described.items() if str(one.topic_id) != _NO_ID}
        lists = {topic: [[at[topic, n] for n in range(count)] for at in offsets] for topic, count in counts.items()}
        return {topic: Extent(metadata.cluster_id, ids.get(topic), *own) for topic, own in lists.items()}

    def settings(self, topic: str) -> dict[str, str]:
        """The settings of a topic, which must exist; none if the broker will not tell them."""
        with self._asking() as (kafka, admin):
            metadata = self._metadata(topic)
            if metadata.controller_id not in metadata.brokers:
                return {}
            try:
                [found] = self._ask(self._admin.describe_configs, [admin.ConfigResource("topic", topic)]).values()
            except kafka.KafkaException as error:
                kinds = kafka.KafkaError
                if error.args[0].code() in (kinds._UNSUPPORTED_FEATURE, kinds.TOPIC_AUTHORIZATION_FAILED):
                    return {}
                raise
            return {name: entry.value for name, entry in found.items()}

    @contextlib.contextmanager
    def _asking(self) -> Iterator[tuple[Any, Any]]:
        access, self._deadline = self._access, time.monotonic() + self._access.timeout_s
        kafka, admin = access.library(), access.library("confluent_kafka.admin")
        if self._admin is None:
            self._trouble, self._wait_s = Trouble(access), _POLL_S
            self._admin = access.connect(admin.AdminClient, self._trouble, overrides={"enable.idempotence": False})
        try:
            yield kafka, admin
        except BaseException as error:
            self.close()
            if isinstance(error, kafka.KafkaException):
                raise codes.SERVICE_UNAVAILABLE(f"{access} could not answer: {access.say(error)}") from None
            raise
        self._admin.poll(0)
        self._trouble.forget()

    def _metadata(self, topic: str) -> Any:
        kafka = self._access.library()
        while True:
            try:
                metadata = self._admin.list_topics(topic, timeout=min(self._wait_s, self._left_s()))
            except kafka.KafkaException:
                # The call hears of no refused login, so it is short at first; but a link may be slow.
                self._wait_s *= 2
                continue
            error = metadata.topics[topic].error
            if error is None and metadata.topics[topic].partitions:
                return metadata
            if error is not None and error.code() == kafka.KafkaError.UNKNOWN_TOPIC_OR_PART:
                alike = difflib.get_close_matches(topic, self._admin.list_topics(timeout=self._left_s()).topics, 1)
                remedy = f'Did you mean "{alike[0]}"?' if alike else "Correct the name, or create the topic."
                raise codes.TOPIC_NOT_FOUND(f'{self._access} has no topic "{topic}".', remedy)
            if error is not None and error.code() != kafka.KafkaError.LEADER_NOT_AVAILABLE:
                raise codes.KAFKA_ACCESS_DENIED(
                    f'{self._access} denies access to topic "{topic}": {self._access.say(error)}'
                )
            time.sleep(_POLL_S)

    def _ask(self, request: Callable[..., Mapping[Any, Any]], *given: Any, **named: Any) -> dict[Any, Any]:
        while True:
            futures = request(*given, **named)
            while concurrent.futures.wait(futures.values(), _POLL_S).not_done:
                self._left_s()
            try:
                return {key: future.result() for key, future in futures.items()}
            except self._access.library().KafkaException as error:
                if error.args[0].name() not in _PASSING or time.monotonic() + _POLL_S >= self._deadline:
                    raise
            time.sleep(_POLL_S)

    def _left_s(self) -> float:
        self._admin.poll(0)
        self._trouble.check()
        if (left_s := self._deadline - time.monotonic()) <= 0:
            raise self._trouble.silence("answer")
        return left_s


@contextlib.contextmanager
def at_start(kind: type[DStreamError]) -> Iterator[None]:
    """A job that is starting does not wait for Kafka, since a wrong address, topic or password is as likely."""
    try:
        yield
    except Unavailable as error:
        raise kind(str(error), code=error.code) from None
