"""What a source finds out for itself: its schemas and its key, from the registry and the topics' newest messages.

Each finding is saved with the checkpoint. So a job keeps its columns when the topic's schema moves on, and is built
again without asking anyone.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from dstream.checkpoint.records import Json, Saved
from dstream.connectors.kafka import consumers, decoders
from dstream.connectors.kafka.access import Access
from dstream.connectors.kafka.fetching import Fetcher
from dstream.connectors.kafka.metadata import MetadataClient, at_start
from dstream.connectors.kafka.offsets import Span
from dstream.connectors.kafka.registry import Definition, NoSuchSchema, Registry
from dstream.core.errors import InputError
from dstream.formats.records import as_array

_PARTITIONS, _OFFSETS = 8, (50, 5000)


def origin_of(topics: Sequence[str]) -> str:
    """Brokers come and go, so their addresses are no part of what a source is known by. Topics' ids guard it."""
    return f"kafka:{','.join(topics)}"


class Discovery:
    """`saved` gives the steps of the newest commit. `found` has what this run has used."""

    def __init__(self, access: Access, topics: list[str], format: str, saved: Callable[[], Iterable[Saved]]) -> None:
        self.access, self.topics, self._format, self._saved = access, topics, format, saved
        self.found: dict[str, Json] = {}

    def signature(self) -> Json:
        """What the source saves."""
        return {"format": self._format, "found": self.found} if self.found else None

    def once(self, name: str, find: Callable[[], Json]) -> Json:
        """What an earlier run found under this name, or else what `find` does. `None` is looked for again."""
        own = (step.signature for step in self._saved() if step.origins == [origin_of(self.topics)])
        earlier = (one["found"] for one in own if isinstance(one, dict) and one.get("format") == self._format)
        if (value := next((found[name] for found in earlier if name in found), None)) is None:
            with at_start(InputError):
                value = find()
        self.found |= {} if value is None else {name: value}
        return value

    def definition(self, registry: Registry, part: str) -> Definition | None:
        """The schema of the "key" or "value": that of a topic's subject, or else of its newest message that has one."""
        found = None
        for topic in self.topics:
            with contextlib.suppress(NoSuchSchema):
                found = found or registry.latest(f"{topic}-{part}")
        if found is not None and found.kind != "PROTOBUF":
            return found
        for head in decoders.split(self.newest(part), "AVRO")[0].drop_null().unique().to_pylist()[:_PARTITIONS]:
            with contextlib.suppress(NoSuchSchema):
                if (written := decoders.named_by(head, registry)).kind != "PROTOBUF":
                    return found._replace(path=(0,)) if found else written
                heads = decoders.split(self.newest(part), "PROTOBUF")[0].drop_null().to_pylist()
                written = decoders.named_by(
                    next((one for one in heads if one.startswith(head)), head + b"\0"), registry
                )
                name = decoders.parsed(written).descriptor.full_name  # Its place in the file may have changed since.
                path = found and decoders.parsed(found._replace(path=(0,))).path_of(name)
                return found._replace(path=tuple(path)) if found and path else written
        return found and found._replace(path=(0,))

    def newest(self, part: str) -> pa.Array:
        """Some of the last keys or values, the newest first, and none null."""
        return as_array(self._sample[part]).drop_null()

    @functools.cached_property
    def _sample(self) -> pa.Table:
        with contextlib.closing(MetadataClient(self.access)) as client:
            extents = client.extents(self.topics)
        bounds = ((topic, enumerate(zip(e.lows, e.highs, strict=True))) for topic, e in extents.items())
        whole = [Span(topic, n, low, high) for topic, own in bounds for n, (low, high) in own if high > low]
        fetcher, tables = Fetcher(self.access, None, "", -1, frozenset({"key", "timestamp"})), list[pa.Table]()
        try:
            for count in _OFFSETS:  # The last may all be tombstones.
                if whole and all(table["value"].null_count == table.num_rows for table in tables):
                    tables = fetcher.fetch([s._replace(start=max(s.start, s.end - count)) for s in whole[:_PARTITIONS]])
        finally:
            consumers.release(self.access.name)
        if not tables:
            return pa.schema({"key": pa.binary(), "value": pa.binary()}).empty_table()
        return pa.concat_tables(tables).sort_by([("timestamp", "descending"), ("offset", "descending")])
