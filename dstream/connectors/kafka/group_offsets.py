"""A copy of the committed offsets in a consumer group, for tools that show lag. The job never reads it.

It is written on a thread of its own, so that a broker which is slow or refuses holds up no batch.
"""

import contextlib
import threading

from dstream.connectors.kafka import consumers
from dstream.connectors.kafka.access import Access
from dstream.core.messages import log

_RETRY_S = 5.0
_LAST_WAIT_S = 5.0


class GroupOffsets:
    """Only the newest offsets wait to be written."""

    def __init__(self, access: Access, group: str) -> None:
        self._access, self._group, self._changed = access, group, threading.Condition()
        self._wanted: dict[str, list[int]] = {}
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="dstream-kafka-group-offsets", daemon=True)
        self._thread.start()

    def show(self, offsets: dict[str, list[int]]) -> None:
        """Have the group's offsets set to these."""
        with self._changed:
            self._wanted = offsets
            self._changed.notify()

    def close(self) -> None:
        """Wait a little for the last offsets to be written."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(min(_LAST_WAIT_S, self._access.timeout_s))

    def _run(self) -> None:
        kafka, tried, failing = self._access.library(), dict[str, list[int]](), False
        with contextlib.closing(consumers.connect(self._access, self._group).consumer) as consumer:
            while True:
                with self._changed:
                    if self._wanted == tried and not self._closing:
                        self._changed.wait(_RETRY_S if failing else None)
                    wanted, closing = self._wanted, self._closing
                if wanted != tried or failing:
                    tried = wanted
                    places = [kafka.TopicPartition(t, *at) for t, ends in wanted.items() for at in enumerate(ends)]
                    try:
                        errors = [place.error for place in consumer.commit(offsets=places, asynchronous=False)]
                    except kafka.KafkaException as error:
                        errors = [error]
                    consumer.poll(0)  # Or its events would pile up.
                    if any(errors) and not failing:
                        cause = self._access.say(next(filter(None, errors)))
                        log.warning('could not copy offsets to the group "%s", and goes on: %s', self._group, cause)
                    failing = any(errors)
                if closing:
                    return
