"""Positions and ranges, and the arithmetic between them. Nothing here talks to a broker.

A position has, for each topic, its `cluster`, its `id` and the next `offsets` to read, by partition. A range has its
`batch` and, for each topic, the same two ids, `starts`, `ends`, the partitions left `behind`, and `message_bytes`.
From format 3, both have the leader `epochs` under which the partitions' ends were listed, if the broker tells them.
Offsets have gaps, so a range bounds its messages and does not count them.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from dstream.checkpoint.records import Json
from dstream.connectors.kafka.metadata import Extent
from dstream.core import codes
from dstream.core.errors import InputError
from dstream.core.messages import count
from dstream.graph.contracts import Slice

Start = str | Mapping[str, Mapping[int, int]]

_MOST_NAMED = 5


class Span(NamedTuple):
    """The offsets from `start` up to `end` of one partition, which is that `source_partition` of its range.

    With `more`, the partition has a backlog, so the next batch will start at `end`. No message of the span can
    have a later leader epoch than `epoch`, unless the log has been truncated.
    """

    topic: str
    partition: int
    start: int
    end: int
    source_partition: int = 0
    message_bytes: int = 1
    more: bool = False
    epoch: int | None = None

    def __str__(self) -> str:
        return f"offsets {self.start} to {self.end - 1} of {self.topic}[{self.partition}]"


def check_start(start: Any, topics: list[str]) -> Start:
    """`startingOffsets`, as the user gave it."""
    if isinstance(start, str) and start in ("earliest", "latest"):
        return start
    if isinstance(start, Mapping) and all(topic in topics and isinstance(at, Mapping) for topic, at in start.items()):
        numbers = [number for offsets in start.values() for pair in offsets.items() for number in pair]
        if all(type(number) is int and number >= 0 for number in numbers):
            return {topic: dict(offsets) for topic, offsets in start.items()}
    raise codes.INVALID_ARGUMENT(
        f'startingOffsets is "earliest", "latest" or offsets in the topics that are read, not {start!r}.',
        f'Give offsets by topic and partition: {{"{topics[0]}": {{0: 1200, 1: 950}}}}',
    )


def first_place(topic: str, extent: Extent, start: Start) -> Json:
    """Where a topic that has no position is begun."""
    offsets = list(extent.highs if start == "latest" else extent.lows)
    for partition, offset in ({} if isinstance(start, str) else start.get(topic, {})).items():
        if partition >= len(offsets):
            raise codes.OFFSET_OUT_OF_RANGE(
                f'startingOffsets names partition {partition}, and "{topic}" has only {len(offsets)}.'
            )
        if not (low := extent.lows[partition]) <= offset <= (high := extent.highs[partition]):
            raise codes.OFFSET_OUT_OF_RANGE(
                f"{topic}[{partition}] can be started at an offset from {low} to {high}, not at {offset}."
            )
        offsets[partition] = offset
    return {"cluster": extent.cluster, "id": extent.id, "offsets": offsets, "epochs": list(extent.epochs)}


def is_replaced(known: Json, partitions: int, extent: Extent) -> bool:
    """Whether the topic is no longer the one that a position or a range speaks of."""
    if known["id"] and extent.id:
        return known["id"] != extent.id
    return partitions > len(extent.highs) or len({known["cluster"], extent.cluster} - {None}) > 1


def resume(topic: str, place: Json, extent: Extent, intact: list[int]) -> tuple[list[int], list[str]]:
    """The offsets at which a topic can be read on, and what is lost if they are not those of its position.

    Each partition is the same log as before only below its offset in `intact`.
    """
    if is_replaced(place, len(place["offsets"]), extent):
        return list(extent.lows), [replaced(topic, place["offsets"])]
    starts, losses = [], []
    # A partition that has been added starts at 0, so that what has already expired from it is missed.
    offsets = [*place["offsets"], *[0] * (len(extent.lows) - len(place["offsets"]))]
    for partition, (offset, low, high) in enumerate(zip(offsets, extent.lows, intact, strict=False)):
        losses += missing(Span(topic, partition, offset, max(offset, low)), low, high)
        is_same = place["id"] and extent.id  # Without ids, a log that has shrunk is most likely a new one.
        starts.append(max(offset, low) if offset <= high else max(high, low) if is_same else low)
    return starts, losses


def missing(span: Span, low: int, high: int) -> list[str]:
    """What a partition that holds the offsets from `low` up to `high` lacks of a span."""
    expired = [f"{span._replace(end=min(low, span.end))} have expired"] if span.start < min(low, span.end) else []
    return expired + ([truncated(span._replace(start=high))] if span.end > high else [])


def truncated(span: Span) -> str:
    """What is lost with the end of a log."""
    return f"{span} are gone, as the log was truncated or made anew"


def replaced(topic: str, offsets: list[int]) -> str:
    """What is lost with a topic that has been replaced."""
    unread = _few((f"{topic}[{partition}] from offset {at}" for partition, at in enumerate(offsets)), ", ")
    cause = f'topic "{topic}" was recreated, or this is another cluster'
    return f"{cause}, so what followed in the old one is gone ({unread})"


def lost(losses: list[str], batch: int) -> InputError:
    """The error that stops a job whose input has gone."""
    return codes.DATA_LOSS(
        f"Kafka no longer has input that batch {batch} needs: {_few(losses, '; ')}.",
        f"To give that up and read on from what is left, pass acceptLossAt={batch} to kafkaStream. "
        "It covers this loss only.",
    )


def cut(
    batch: int, starts: Mapping[str, list[int]], extents: Mapping[str, Extent], sizes: Mapping[str, int], most: int
) -> Slice:
    """About `most` bytes. Each partition gives the same part of its backlog, so they stay level in event time."""
    waiting = sum((sum(extents[topic].highs) - sum(offsets)) * sizes[topic] for topic, offsets in starts.items())
    topics, size = {}, 0
    for topic, offsets in starts.items():
        extent = extents[topic]
        ends = [
            high if waiting <= most else start + math.ceil((high - start) * max(most, 1) / waiting)
            for start, high in zip(offsets, extent.highs, strict=True)
        ]
        behind = [partition for partition, end in enumerate(ends) if end < extent.highs[partition]]
        ids = {"cluster": extent.cluster, "id": extent.id, "epochs": list(extent.epochs)}
        topics[topic] = {**ids, "starts": offsets, "ends": ends, "behind": behind, "message_bytes": sizes[topic]}
        size += (sum(ends) - sum(offsets)) * sizes[topic]
    return Slice({"batch": batch, "topics": topics}, size, waiting - size)


def spans_of(range: Json) -> list[Span]:
    """A span for every partition, empty ones included."""
    source_partitions = itertools.count()
    return [
        Span(topic, n, start, end, next(source_partitions), taken["message_bytes"], n in behind, epochs.get(n))
        for topic, taken in sorted(range["topics"].items())
        for behind, epochs in [(set(taken["behind"]), dict(enumerate(taken.get("epochs", ()))))]
        for n, (start, end) in enumerate(zip(taken["starts"], taken["ends"], strict=True))
    ]


def partition_spans(spans: list[Span], num_partitions: Callable[[int], int]) -> list[list[Span]]:
    """The spans in order, as at least one share, each of about the same size. A long span is split among several."""
    total = sum((span.end - span.start) * span.message_bytes for span in spans)
    share_bytes, before, shares = max(1, math.ceil(total / num_partitions(total))), 0, dict[int, list[Span]]()
    for span in spans:
        start = span.start
        while start < span.end:
            end = min(span.end, start + math.ceil((share_bytes - before % share_bytes) / span.message_bytes))
            piece = span._replace(start=start, end=end, more=span.more and end == span.end)
            shares.setdefault(before // share_bytes, []).append(piece)
            before, start = before + (end - start) * span.message_bytes, end
    return list(shares.values()) or [[]]


def describe(spans: Iterable[Span]) -> str:
    return _few((str(span) for span in spans if span.end > span.start), ", ") or "no message"


def _few(texts: Iterable[str], joint: str) -> str:
    listed = list(texts)
    more = f" and {count(len(listed) - _MOST_NAMED, 'other')}" if len(listed) > _MOST_NAMED else ""
    return joint.join(listed[:_MOST_NAMED]) + more
