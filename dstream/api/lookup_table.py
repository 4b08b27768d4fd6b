"""`LookupTable`: a table that is reloaded from time to time, for streams to join with."""

from typing import Self

import pyarrow as pa

from dstream.connectors.snapshots import SnapshotSource
from dstream.driver.job import Job
from dstream.expr.schemas import format_schema
from dstream.operators.join.nodes import LookupNode


class LookupTable:
    """What `ssc.table` returns. Any number of joins may use it, and in one batch all see the same rows."""

    def __init__(self, job: Job, source: SnapshotSource) -> None:
        self._job, self._node = job, LookupNode(source.label, source, source.fingerprint)
        self.schema: pa.Schema = source.schema

    def named(self, name: str) -> Self:
        """Name the table, so that its saved snapshot stays its own however the job is edited.

        Args:
            name: A name that no other step of the job has.
        """
        self._node.give_name(name)
        return self

    def __repr__(self) -> str:
        return f"<LookupTable: {format_schema(self.schema)}>"
