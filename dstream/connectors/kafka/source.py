"""The source that reads topics. The driver fixes each partition's offsets in the plan, and workers fetch just those.

Offsets that have gone stop the job, whether the driver or a worker finds out. Only the user can give them up.
"""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json, decode, encode
from dstream.connectors import first_input
from dstream.connectors.kafka import consumers, offsets
from dstream.connectors.kafka.access import Access
from dstream.connectors.kafka.discovery import origin_of
from dstream.connectors.kafka.fetching import Fetcher
from dstream.connectors.kafka.metadata import Extent, MetadataClient, at_start
from dstream.connectors.kafka.offsets import Span, Start
from dstream.connectors.kafka.payloads import Parser
from dstream.connectors.kafka.truncation import Truncations
from dstream.core import codes
from dstream.core.errors import InputError
from dstream.core.messages import log
from dstream.core.settings import whole
from dstream.core.task import FILES, Task
from dstream.execution.dataset import Dataset, Leaf
from dstream.execution.engine import Scope
from dstream.execution.executors import Executor
from dstream.execution.formats import ROWS, TABLES
from dstream.graph.batch import Batch
from dstream.graph.contracts import Request, RequiredColumns, Slice, SourcePartition
from dstream.graph.graph import digest
from dstream.graph.source_partitions import PartitionedSourceNode

_RETRY_S = 5.0
_LAST_WAIT_S = 5.0
_SIZES = "message sizes"
_SAMPLE_PARTITIONS, _SAMPLE_OFFSETS = 8, 100
_REMEMBERED_MESSAGES = 1000
_UNKNOWN_BYTES = 1000


class GroupOffsets:
    """A copy of the committed offsets in a consumer group, for tools that show lag. The job never reads it.

    A thread of its own writes only the newest offsets, so that a broker which is slow or refuses holds up no batch.
    """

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


class KafkaSource(first_input.RecordSource):
    """Its position also says whether it is `behind`, and whether the last batch was `lossy`, by `acceptLossAt`."""

    schema: pa.Schema
    _discovered: Json = None

    def __init__(
        self,
        access: Access,
        topics: list[str],
        parser: Parser,
        discovered: Json,
        start: Start,
        group: str | None,
        accept_loss_at: int | None,
    ) -> None:
        """What was `discovered` of its schemas is saved for the next run."""
        if group is not None and not (isinstance(group, str) and group):
            raise codes.INVALID_ARGUMENT(f"group is the name of a consumer group, not {group!r}.")
        self._discovered = discovered
        self.access, self._topics, self._parser, self._group = access, topics, parser, group
        self._accepted = None if accept_loss_at is None else whole(accept_loss_at, "acceptLossAt", 0)
        self._start = offsets.check_start(start, topics)
        self.default_name, self.origin, self.schema = f"kafka-{topics[0]}", origin_of(topics), parser.schema
        self.format = parser.format
        self.allow_all_rejected = parser.options.allow_all_rejected or parser.format == "bytes"  # That rejects none.
        self._metadata = MetadataClient(access)
        self._group_offsets: GroupOffsets | None = None
        self._extents: dict[str, Extent] = {}
        self._firsts: dict[str, Json] = {}
        self._sizes: dict[str, tuple[float, float]] = {}
        self._just_planned: Json = None

    def signature(self) -> Json:
        return self._discovered

    def open(self) -> None:
        self._extents, self._just_planned = {}, None
        self._truncations = Truncations(self.access, self._group)

    def check(self, position: Json) -> None:
        with at_start(InputError):
            extents = self._metadata.extents(self._topics)
        for topic in set(self._topics) - set(position["topics"] if position else ()):
            offsets.first_place(topic, extents[topic], self._start)

    def begin(self, position: Json, task: Task) -> None:
        with at_start(InputError):
            self._extents = self._metadata.extents(self._topics)
        self._places(position, task)
        self._extents = {}

    def close(self) -> None:
        self._metadata.close()
        consumers.release(self.access.name)
        if self._group_offsets:
            self._group_offsets.close()
            self._group_offsets = None

    def plan(self, position: Json, request: Request) -> Slice | None:
        if request.stopping:
            return self._only_firsts(position, request.task.batch.number)
        if request.look or not self._extents:
            self._extents = self._metadata.extents(self._topics)
        batch, starts, losses = request.task.batch.number, {}, []
        for topic, place in self._places(position, request.task).items():
            extent = self._extents[topic]
            starts[topic], lost = offsets.resume(topic, place, extent, self._truncations.intact(topic, place, extent))
            losses += lost
        lossy = position is not None and position["lossy"]
        self._give_up(losses, batch, lossy or batch == self._accepted)
        # Even without messages, a first position must be committed, and a watermark must hear of a new partition.
        known = {topic: place["offsets"] for topic, place in position["topics"].items()} if position else {}
        if not (losses or lossy) and all(known.get(t) == starts[t] == self._extents[t].highs for t in self._topics):
            return None
        sizes = {topic: self._message_bytes(topic, starts[topic], batch) for topic in self._topics}
        taken = offsets.cut(batch, starts, self._extents, sizes, request.max_bytes)
        self._just_planned = taken.range
        return dataclasses.replace(taken, continues=position is not None and position["behind"])

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        spans = [span for span in offsets.spans_of(range) if span.end > span.start]
        if spans and not self._is_just_planned(range):
            spans = self._still_there(range, spans)
        shares = offsets.partition_spans(spans, num_partitions)
        return Leaf("kafkaStream", TABLES, shares, self._reading(range, columns))

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        topics = {
            topic: {
                **{key: taken[key] for key in ("cluster", "id", "epochs") if key in taken},
                "offsets": taken["ends"],
            }
            for topic, taken in range["topics"].items()
        }
        moved = {
            "topics": {**(position["topics"] if position else {}), **topics},
            "behind": any(taken["behind"] for taken in range["topics"].values()),
            # A plan from before a loss may end within it. The next plan, which follows at once, gives up the rest.
            "lossy": range["batch"] == self._accepted and not self._is_just_planned(range),
        }
        return first_input.advanced(moved, range)

    def committed(self, position: Json) -> None:
        if self._group:
            self._group_offsets = self._group_offsets or GroupOffsets(self.access, self._group)
            places = position["topics"].items()
            self._group_offsets.show({topic: place["offsets"] for topic, place in places if topic in self._topics})

    def source_partitions(self, range: Json) -> list[SourcePartition]:
        spans = offsets.spans_of(range)
        return [SourcePartition(f"{span.topic}[{span.partition}]", span.end > span.start, span.more) for span in spans]

    def describe(self, range: Json) -> str:
        return offsets.describe(offsets.spans_of(range))

    def learn(self, topic: str, messages: int, size: int) -> None:
        """Take in the size of messages that were read. Those read before count as a small batch at most."""
        before, before_size = self._sizes.get(topic, (0, 0))
        weight = min(1, _REMEMBERED_MESSAGES / max(before, 1))
        self._sizes[topic] = before * weight + messages, before_size * weight + size

    def _is_just_planned(self, range: Json) -> bool:
        return self._just_planned is not None and self._just_planned.items() <= range.items()

    def _reading(self, range: Json, columns: RequiredColumns) -> Callable[[Task, list[Span]], pa.Table]:
        ids = {topic: (taken["id"], len(taken["ends"])) for topic, taken in range["topics"].items()}
        fetcher = self._fetcher(ids, range["batch"], self._parser.fields(columns))
        return functools.partial(_read, fetcher, self._parser, columns)

    def count_rows(self, range: Json, columns: RequiredColumns, task: Task) -> Iterator[int]:
        """A few messages of one partition nearly always settle it."""
        if spans := [span for span in offsets.spans_of(range) if span.end > span.start]:
            middle = min(spans[0].end, spans[0].start + _SAMPLE_OFFSETS)
            rest = [span for span in (spans[0]._replace(start=middle), *spans[1:]) if span.end > span.start]
            read, task_bytes = self._reading(range, columns), task.batch.settings.task_bytes
            shares = offsets.partition_spans(rest, lambda size: math.ceil(size / task_bytes)) if rest else []
            yield from (read(task, share).num_rows for share in ([spans[0]._replace(end=middle)], *shares))

    def _places(self, position: Json, task: Task) -> dict[str, Json]:
        known = position["topics"] if position else {}
        return {topic: known.get(topic) or self._first_place(topic, task) for topic in self._topics}

    def _first_place(self, topic: str, task: Task) -> Json:
        """What is latest is written down at once, since a process that died before its first plan would ask again."""
        place = offsets.first_place(topic, self._extents[topic], self._start)
        if self._start == "earliest" and self.format.startswith("debezium-") and any(place["offsets"]):
            self._require_whole(topic)
        if self._start != "latest":
            return place
        if topic not in self._firsts:
            storage = task.batch.storage
            name = f"{FILES}/{task.batch.number:010}-latest-{digest(topic, str(place['cluster']))}"
            with contextlib.suppress(FileExistsError):
                storage.create(name, encode(place))
            self._firsts[topic] = decode(storage.read(name), f"{storage.url}/{name}")
        return self._firsts[topic]

    def _require_whole(self, topic: str) -> None:
        """Compaction also moves a log's start, but keeps each key's last message."""
        if self._metadata.settings(topic).get("cleanup.policy") != "compact":
            raise codes.DATA_LOSS(
                f'the first messages of topic "{topic}" have expired, so rows of its table may be missing.',
                "Have Debezium take a new snapshot. Then, or to read just what is left, pass "
                f'startingOffsets={{"{topic}": {{}}}}',
            )

    def _only_firsts(self, position: Json, batch: int) -> Slice | None:
        """A job that stops before its first plan may commit a batch, and a restart would seek another file."""
        places = {**self._firsts, **(position["topics"] if position else {})}
        if not self._firsts or (position and position["topics"] == places):
            return None
        read = {topic: place for topic, place in places.items() if topic in self._topics}
        extents = {
            t: Extent(p["cluster"], p["id"], p["offsets"], p["offsets"], p.get("epochs", ())) for t, p in read.items()
        }
        return offsets.cut(batch, {t: e.lows for t, e in extents.items()}, extents, dict.fromkeys(extents, 1), 0)

    def _still_there(self, range: Json, spans: list[Span]) -> list[Span]:
        """Of an older plan. A topic that has been replaced may have the same offsets, with other messages at them."""
        extents, kept = self._metadata.extents(sorted({span.topic for span in spans})), []
        planned = {topic: range["topics"][topic] for topic in extents}
        gone = {t: p["starts"] for t, p in planned.items() if offsets.is_replaced(p, len(p["starts"]), extents[t])}
        losses = [offsets.replaced(topic, starts) for topic, starts in gone.items()]
        truncations = Truncations(self.access, self._group)
        intact = {topic: truncations.intact(topic, taken, extents[topic]) for topic, taken in planned.items()}
        for span in (span for span in spans if span.topic not in gone):
            low, high = extents[span.topic].lows[span.partition], intact[span.topic][span.partition]
            losses += offsets.missing(span, low, high)
            kept.append(span._replace(start=max(span.start, low), end=min(span.end, high)))
        self._give_up(losses, range["batch"], range["batch"] == self._accepted)
        return [span for span in kept if span.end > span.start]

    def _give_up(self, losses: list[str], batch: int, allowed: bool) -> None:
        if losses and not allowed:
            raise offsets.lost(losses, batch)
        for loss in losses:
            log.warning("reading on, as acceptLossAt allows: %s", loss)

    def _message_bytes(self, topic: str, starts: list[int], batch: int) -> int:
        """Brokers do not tell the size of a range, so the first batch's is judged from a sample."""
        if topic not in self._sizes:
            pairs = enumerate(zip(starts, self._extents[topic].highs, strict=True))
            waiting = [Span(topic, n, start, high) for n, (start, high) in pairs if high > start]
            longest = sorted(waiting, key=lambda span: span.start - span.end)[:_SAMPLE_PARTITIONS]
            if sample := [span._replace(end=min(span.end, span.start + _SAMPLE_OFFSETS)) for span in longest]:
                ids = {name: (extent.id, len(extent.highs)) for name, extent in self._extents.items()}
                for table in self._fetcher(ids, batch, self._parser.fields(None)).fetch(sample):
                    self.learn(topic, table.num_rows, table.nbytes)
        messages, size = self._sizes.get(topic, (1, _UNKNOWN_BYTES))
        return math.ceil(size / messages)

    def _fetcher(self, ids: dict[str, Json], batch: int, fields: set[str]) -> Fetcher:
        return Fetcher(self.access, self._group, str(sorted(ids.items())), batch, frozenset(fields))


class KafkaNode(PartitionedSourceNode):
    """It tells its source how large the messages were."""

    source: KafkaSource

    def __init__(self, source: KafkaSource) -> None:
        super().__init__("kafkaStream", source)
        self.fingerprint = f"{source.origin} at {source.access.servers}"

    def save(self, batch: Batch, scope: Scope) -> Json:
        sizes = scope.notes(_SIZES).get(self.source.access.name, [])
        for topic in {topic for topic, _, _ in sizes}:
            self.source.learn(topic, *(sum(one[at] for one in sizes if one[0] == topic) for at in (1, 2)))
        return super().save(batch, scope)


def as_pairs(batch: Batch, messages: Dataset) -> Dataset:
    """Each message as a Python `(key, value)`."""
    return messages.map("", _pairs, ROWS)


def _pairs(task: Task, index: int, messages: pa.Table) -> Iterator[tuple[Any, Any]]:
    for chunk in messages.to_batches():
        yield from zip(chunk["key"].to_pylist(), chunk["value"].to_pylist(), strict=True)


def release_workers(executor: Executor, owner: str) -> None:
    """When a job stops. A worker that cannot be told closes its consumers later, by itself."""
    try:
        executor.on_each_worker(consumers.release, owner)
    except Exception:
        log.debug("could not close the workers' Kafka consumers", exc_info=True)


def _read(fetcher: Fetcher, parser: Parser, columns: RequiredColumns, task: Task, spans: list[Span]) -> pa.Table:
    task.origin, tables = offsets.describe(spans), fetcher.fetch(spans) if spans else []
    for table in tables:
        task.note(_SIZES, fetcher.access.name, (spans[table["span"][0].as_py()].topic, table.num_rows, table.nbytes))
    return parser.parse(task, tables, spans, columns)
