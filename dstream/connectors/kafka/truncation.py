"""Finds where a log was truncated, as by an unclean leader election, though it may have grown back past that point.

A position has the leader epoch under which its offsets were listed. Once a partition has a newer leader, that leader is
asked where the older epoch ends in its log. Offsets from there on no longer hold the messages that they held then.
"""

import contextlib
import re
import time
from collections.abc import Mapping

from dstream.checkpoint.records import Json
from dstream.connectors.kafka import consumers, offsets
from dstream.connectors.kafka.access import Access
from dstream.connectors.kafka.metadata import Extent
from dstream.core import codes
from dstream.core.messages import log

_PAST_ANY_LOG = 1 << 62
_WAIT_S = 0.1


class Truncations:
    """It remembers the last answers for each topic, since an idle job keeps its position's older epochs."""

    def __init__(self, access: Access, group: str | None) -> None:
        self._access, self._group = access, group
        self._answers: dict[str, tuple[Json, dict[int, int]]] = {}

    def intact(self, topic: str, known: Json, extent: Extent) -> list[int]:
        """For each partition, the offset below which it still has what it had for `known`, a position or a range."""
        pairs = enumerate(zip(known.get("epochs", ()), extent.epochs, strict=False))
        older = {partition: then for partition, (then, now) in pairs if None not in (then, now) and then < now}
        if not older or offsets.is_replaced(known, len(known["epochs"]), extent):
            return extent.highs
        question = [extent.id, older, extent.epochs]
        if topic not in self._answers or self._answers[topic][0] != question:
            self._answers[topic] = question, self._ends(topic, older)
        ends = self._answers[topic][1]
        return [min(high, ends.get(partition, high)) for partition, high in enumerate(extent.highs)]

    def _ends(self, topic: str, epochs: Mapping[int, int]) -> dict[int, int]:
        """The library asks only when it seeks in a partition that it is reading, and tells only in an error's text."""
        access, kafka = self._access, self._access.library()
        consumer, trouble, *_ = consumers.connect(access, self._group)
        unsought, waiting, ends = set(epochs), set(epochs), {}
        with contextlib.closing(consumer):
            access.introduce(consumer, topic)
            consumer.assign([kafka.TopicPartition(topic, partition, kafka.OFFSET_END) for partition in epochs])
            deadline = time.monotonic() + access.timeout_s
            while waiting:
                trouble.check()
                if time.monotonic() > deadline:
                    raise trouble.silence(f'say whether topic "{topic}" was truncated when its leader changed')
                if (event := consumer.poll(_WAIT_S)) is None or (partition := event.partition()) not in waiting:
                    continue
                if partition in unsought:
                    unsought.remove(partition)
                    place = kafka.TopicPartition(topic, partition, _PAST_ANY_LOG, leader_epoch=epochs[partition])
                    try:
                        consumer.seek(place)
                    except kafka.KafkaException as error:
                        raise codes.SERVICE_UNAVAILABLE(f"{access} could not be read: {access.say(error)}") from None
                elif event.error() and event.error().name() == "_AUTO_OFFSET_RESET":
                    waiting.remove(partition)
                    if told := re.search(r"broker end offset is (\d+)", event.error().str()):
                        ends[partition] = int(told[1])
                    else:
                        log.warning("%s cannot tell whether %s[%d] was truncated", access, topic, partition)
                else:
                    continue
                deadline = time.monotonic() + access.timeout_s
        return ends
