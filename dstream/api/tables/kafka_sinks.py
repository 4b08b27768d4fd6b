"""The method of `TableStream` that writes to Kafka."""

from collections.abc import Mapping, Sequence
from typing import Any

from dstream.api.tables.sink_base import SinkBase
from dstream.connectors.kafka.access import TIMEOUT, topic_names
from dstream.connectors.kafka.encoding import Encoder
from dstream.connectors.kafka.sink import KafkaSink
from dstream.core.durations import Duration


class KafkaSinks(SinkBase):
    """Output to a topic."""

    def toKafka(
        self,
        servers: str | Sequence[str],
        topic: str,
        key: str | Sequence[str] | None = None,
        format: str = "json",
        *,
        options: Mapping[str, Any] | None = None,
        timeout: Duration = TIMEOUT,
    ) -> None:
        """Publish each committed row as a `json`, `text` or `bytes` message, at least once.

        A repeat has the same `dstream-id` header. `key` names the columns of the message's key. An updating stream
        uses its own key, and deletes with tombstones. `options` are librdkafka's settings.

        >>> stream(city=["Oslo"], n=[1]).toKafka("localhost:9092", "visits", key="city")
        >>> 'sink "kafka-visits"' in ssc.explain()
        True
        """
        [topic] = topic_names("toKafka", [topic])
        sink = KafkaSink(servers, topic, Encoder(self.schema, format, key, self._key("toKafka")), options, timeout)
        self._add_sink("toKafka", sink, sink.screen)
